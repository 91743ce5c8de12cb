import pandas as pd
import pytest

from echo_lightning.data.sampling import Inputs
from echo_lightning.errors import UserError

DATASET_NAME = "echonet-pediatric"
TWO_VIEW_INPUTS = Inputs(("A4C", "PSAX"), 32, 8, 2, labels=("ef",))


def list_views(study):
    return [recording.view for recording in study.recordings]


def list_patient_indices(studies):
    return [int(study.patient[-5:]) for study in studies]


def test_videos_are_grouped_by_visit(phantoms, list_studies):
    studies, _ = list_studies(DATASET_NAME, phantoms[DATASET_NAME])
    study_by_id = {study.id: study for study in studies}
    assert len(study_by_id) == 12
    assert list_views(study_by_id["P0x00002-V1"]) == ["A4C", "A4C", "PSAX"]
    assert list_views(study_by_id["P0x00006-V1"]) == ["PSAX"]
    assert study_by_id["P0x00002-V1"].patient == "P0x00002"


@pytest.mark.parametrize(
    ("fold", "expected_test", "expected_val"), [(None, [0, 10], [1, 11]), (9, [9], [0, 10])]
)
def test_selected_fold_is_test_split_and_next_fold_is_val_split(
    phantoms, prepare_datamodule, fold, expected_test, expected_val
):
    studies = prepare_datamodule(
        DATASET_NAME, phantoms[DATASET_NAME], TWO_VIEW_INPUTS, fold=fold
    ).studies
    assert list_patient_indices(studies["test"]) == expected_test
    assert list_patient_indices(studies["val"]) == expected_val


def test_missing_diastole_marker_makes_remaining_tracing_es(copy_phantoms, list_studies):
    directory = copy_phantoms(DATASET_NAME)
    path = directory / "A4C" / "VolumeTracings.csv"
    lines = path.read_text().splitlines()
    video_name, *_, es_frame = lines[1].split(",")
    # After the header, the first video has 40 ES points and then 40 ED points.
    path.write_text("\n".join([*lines[:41], f"{video_name},,,No Diastolic", *lines[81:]]))
    studies, findings = list_studies(DATASET_NAME, directory)
    recording = studies[0].recordings[0]
    assert (recording.ed, recording.es) == (None, int(es_frame))
    assert findings.problems == []


def test_conflicting_rows_of_one_patient_are_rejected(copy_phantoms, prepare_datamodule):
    directory = copy_phantoms(DATASET_NAME)
    path = directory / "PSAX" / "FileList.csv"
    table = pd.read_csv(path)
    table.loc[0, "EF"] += 1
    table.loc[1, "Split"] = 5
    pd.concat([table, table[2:3]]).to_csv(path, index=False)
    with pytest.raises(UserError, match=r"(?s)another video of the visit.*two folds.*listed twice"):
        prepare_datamodule(DATASET_NAME, directory, TWO_VIEW_INPUTS)


def test_missing_required_view_is_reported(phantoms, prepare_datamodule):
    directory = phantoms[DATASET_NAME]
    assert "no A4C video, left out: 1" in " ".join(
        prepare_datamodule(DATASET_NAME, directory).notes
    )
    with pytest.raises(UserError, match=r"no study has the A2C view.*\[A4C,PSAX\]"):
        prepare_datamodule(DATASET_NAME, directory, Inputs(("A2C", "A4C"), 32, 8))


def test_evaluation_uses_every_video_and_masks_missing_view(phantoms, prepare_datamodule):
    inputs = Inputs(TWO_VIEW_INPUTS.views, 32, 8, 2, max_clips=1)
    samples = list(
        prepare_datamodule(DATASET_NAME, phantoms[DATASET_NAME], inputs).create_evaluation_dataset(
            "train"
        )
    )
    video_indices = [sample["video"] for sample in samples if sample["study"].id == "P0x00002-V1"]
    assert video_indices == [0, 1]
    (single_view_sample,) = [sample for sample in samples if sample["study"].id == "P0x00003-V1"]
    assert single_view_sample["valid"].any(axis=1).tolist() == [True, False]
