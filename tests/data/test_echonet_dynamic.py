import re

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

from echo_lightning.data import synthetic
from echo_lightning.data.study import Recording, Study
from echo_lightning.errors import UserError
from echo_lightning.phantom import Scan

DATASET_NAME = "echonet-dynamic"
ROWS_PER_TRACING = 21


def edit_csv(path, transform, **to_csv_options):
    transform(pd.read_csv(path)).to_csv(path, index=False, **to_csv_options)


def summarize_studies(studies: list[Study]):
    """Return the values that the reader takes from the tables, for equality comparison."""
    return [
        {
            "id": study.id,
            "split": study.split,
            "ef": study.ef,
            "file_name": recording.files[0].name,
            "ed": recording.ed,
            "es": recording.es,
            "ed_outline": recording.masks[recording.ed].points.tolist(),
        }
        for study in studies
        for recording in study.recordings
    ]


@pytest.fixture
def expected_summary(phantoms, list_studies):
    """The summary of the unmodified phantom dataset."""
    studies, _ = list_studies(DATASET_NAME, phantoms[DATASET_NAME])
    return summarize_studies(studies)


def test_studies_match_phantom_ground_truth(phantoms, prepare_datamodule):
    datamodule = prepare_datamodule(DATASET_NAME, phantoms[DATASET_NAME])
    studies: list[Study] = [study for split in datamodule.studies.values() for study in split]
    for study, (_, split, heart, rng) in zip(
        studies, synthetic.simulate_patients(12, 0), strict=True
    ):
        scan = Scan(heart, "A4C", rng)
        (recording,) = study.recordings
        assert (study.split, study.ef) == (split, heart.ef)
        assert (recording.ed, recording.es) == (scan.ed, scan.es)
        assert recording.header.frame_count == scan.frame_count
        assert np.abs(recording.read_frames([5]).astype(int) - scan.render_frames([5])).mean() < 3
        actual_mask = recording.read_mask(scan.ed)
        expected_mask = scan.labels(scan.ed) == 1
        dice = 2 * (actual_mask & expected_mask).sum() / (actual_mask.sum() + expected_mask.sum())
        assert dice > 0.92


@pytest.mark.parametrize("file_list_suffix", ["", ".avi"])
@pytest.mark.parametrize("tracings_suffix", ["", ".avi"])
def test_video_names_match_with_or_without_suffix(
    copy_phantoms, list_studies, expected_summary, file_list_suffix, tracings_suffix
):
    def set_suffix(path, suffix):
        edit_csv(path, lambda table: table.assign(FileName=table.FileName.str[:18] + suffix))

    directory = copy_phantoms(DATASET_NAME)
    set_suffix(directory / "FileList.csv", file_list_suffix)
    set_suffix(directory / "VolumeTracings.csv", tracings_suffix)
    studies, _ = list_studies(DATASET_NAME, directory)
    assert summarize_studies(studies) == expected_summary


def test_european_csv_format_gives_same_studies(copy_phantoms, list_studies, expected_summary):
    def change_letter_case(table):
        return table.assign(Split=table.Split.str.title(), FileName=table.FileName.str.lower())

    directory = copy_phantoms(DATASET_NAME)
    edit_csv(directory / "FileList.csv", change_letter_case)
    for path in directory.glob("*.csv"):
        edit_csv(path, lambda table: table.rename(columns=str.lower), sep=";", decimal=",")
        path.write_text(f"Export;;\n\n{path.read_text()};;;\n", "utf-8-sig", newline="\r\n")
    studies, findings = list_studies(DATASET_NAME, directory)
    assert summarize_studies(studies) == expected_summary
    assert findings.problems == []


def test_error_for_parent_directory_names_path_layout_and_correct_root(
    copy_phantoms, prepare_datamodule
):
    directory = copy_phantoms(DATASET_NAME)
    with pytest.raises(UserError) as error:
        prepare_datamodule(DATASET_NAME, directory.parent)
    for expected_message in (
        f"{directory.parent} is not",
        "FileList.csv",
        f"Did you mean {directory}?",
    ):
        assert expected_message in str(error.value)


def test_error_for_other_dataset_names_that_dataset(phantoms, prepare_datamodule):
    with pytest.raises(UserError, match="It looks like camus"):
        prepare_datamodule(DATASET_NAME, phantoms["camus"])


def test_second_tracing_of_frame_is_ignored_and_reported(
    copy_phantoms, prepare_datamodule, expected_summary
):
    def insert_second_tracing(table):
        first_tracing = table[:ROWS_PER_TRACING]
        second_tracing = first_tracing.assign(X1=table.X1 + 40, X2=table.X2 + 40)
        return pd.concat([first_tracing, second_tracing, table[ROWS_PER_TRACING:]])

    directory = copy_phantoms(DATASET_NAME)
    edit_csv(directory / "VolumeTracings.csv", insert_second_tracing)
    datamodule = prepare_datamodule(DATASET_NAME, directory)
    recording: Recording = datamodule.studies["train"][0].recordings[0]
    _, component_count = ndimage.label(recording.read_mask(min(recording.masks)))
    assert component_count == 1
    assert summarize_studies(datamodule.studies["train"][:1]) == expected_summary[:1]
    assert any(re.match(r"Irregular tracings.*: 1 \(", note) for note in datamodule.notes)


def test_larger_tracing_is_ed_in_either_row_order(phantoms, list_studies):
    studies, _ = list_studies(DATASET_NAME, phantoms[DATASET_NAME])
    recordings: list[Recording] = [study.recordings[0] for study in studies]
    # Rows are sorted by frame index, so both row orders occur.
    assert {recording.ed < recording.es for recording in recordings} == {True, False}
    for recording in recordings:
        ed_area = recording.masks[recording.ed].render_labels((112, 112)).sum()
        es_area = recording.masks[recording.es].render_labels((112, 112)).sum()
        assert ed_area > es_area


def test_untraced_video_is_kept_and_table_frame_size_is_ignored(copy_phantoms, prepare_datamodule):
    directory = copy_phantoms(DATASET_NAME)
    edit_csv(directory / "VolumeTracings.csv", lambda table: table[: -2 * ROWS_PER_TRACING])
    edit_csv(
        directory / "FileList.csv", lambda table: table.assign(FrameHeight=768, NumberOfFrames=5)
    )
    datamodule = prepare_datamodule(DATASET_NAME, directory)
    assert len(datamodule.studies["test"]) == 2
    assert datamodule.studies["test"][1].recordings[0].header.height == 112
    assert not datamodule.create_evaluation_dataset("test")[-1]["traced"].any()


def test_one_error_lists_all_problems(copy_phantoms, prepare_datamodule):
    def corrupt_file_list(table):
        table = table.astype({"EF": object})
        table.loc[2:5, "EF"] = [155, 0.55, "n/a", None]
        table.loc[6, "Split"] = "TRAINN"
        return pd.concat([table, table[7:8].assign(Split="TEST")])

    def corrupt_last_tracing(table):
        is_last_tracing = table.index >= len(table) - ROWS_PER_TRACING
        return table.assign(Frame=table.Frame.mask(is_last_tracing, 999))

    directory = copy_phantoms(DATASET_NAME)
    videos = sorted((directory / "Videos").iterdir())
    videos[0].unlink()
    videos[1].write_bytes(videos[1].read_bytes()[:20_000])
    edit_csv(directory / "FileList.csv", corrupt_file_list)
    edit_csv(directory / "VolumeTracings.csv", corrupt_last_tracing)
    with pytest.raises(UserError) as error:
        prepare_datamodule(DATASET_NAME, directory)
    for expected_message in (
        f"{videos[0]}: the file is missing",
        f"{videos[1]}: the video is damaged",
        f"{videos[2].stem}: EF is 155",
        f"{videos[3].stem}: EF is 0.55",
        "line 6: EF is 'n/a'",
        f"{videos[5].stem} has no ef label",
        "line 8: Split is 'TRAINN'",
        f"{videos[7].stem} is listed 2 times",
        f"{videos[7].stem} is in test and train",
        f"{videos[11]}: frame 999 is labelled",
    ):
        assert expected_message in str(error.value)


@pytest.mark.parametrize(
    ("transform", "expected_message"),
    [
        (lambda table: table.assign(EF=table.EF / 100), "give EF in percent"),
        (lambda table: table.assign(EF=None), "train split has no ef labels"),
        (lambda table: table.assign(Split="TRAIN"), "val split has no study"),
        (lambda table: table[:0], "train split has no study"),
    ],
)
def test_problem_in_every_row_is_reported_once(
    copy_phantoms, prepare_datamodule, transform, expected_message
):
    directory = copy_phantoms(DATASET_NAME)
    edit_csv(directory / "FileList.csv", transform)
    with pytest.raises(UserError, match=expected_message) as error:
        prepare_datamodule(DATASET_NAME, directory)
    assert len(str(error.value).splitlines()) <= 4
