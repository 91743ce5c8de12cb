import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import scipy.io

from echo_lightning import media
from echo_lightning.data.datasets.hmc_qu import MASK_DIRECTORY_NAME
from echo_lightning.data.filters import RecordingFilter
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.splits import assign_cross_validation_splits
from echo_lightning.data.study import Study
from echo_lightning.errors import UserError

WALL_INPUTS = Inputs(("A4C",), 32, 2, sampling="traced", labels=("wall",), accepts_mask_only=True)
FIRST_STUDY_ID = "ES0001 _4CH_1"


def edit_workbook(directory, transform):
    """Replace the cells of `A4C.xlsx`, header rows included, with `transform(cells)`."""
    path = directory / "A4C.xlsx"
    cells = pd.read_excel(path, header=None, dtype=object)
    transform(cells).to_excel(path, header=False, index=False)


def summarize_studies(studies: list[Study]):
    """Return the values that the reader takes from a workbook, for equality comparison."""
    return [
        (
            study.id,
            study.patient,
            study.infarcted,
            study.recordings[0].cycle,
            study.has_label("wall"),
        )
        for study in studies
    ]


def index_studies_by_id(datamodule: EchoDataModule) -> dict[str, Study]:
    """Return the studies of every split, including the unlabeled ones."""
    groups = (*datamodule.studies.values(), datamodule.unlabeled_studies)
    return {study.id: study for studies in groups for study in studies}


def count_infarcts(studies: list[Study]):
    return sum(study.category == "MI" for study in studies)


def test_real_workbooks_give_published_counts_and_stratified_folds(
    real_data_directory, list_studies
):
    studies: list[Study]
    studies, findings = list_studies("hmc-qu", real_data_directory / "hmc_qu")
    (problem,) = findings.problems
    assert "no videos" in problem
    a4c_studies = [study for study in studies if study.get_recordings("A4C")]
    a2c_studies = [study for study in studies if study.get_recordings("A2C")]
    studies_with_masks = [study for study in a4c_studies if study.has_label("wall")]
    assert (len(a4c_studies), count_infarcts(a4c_studies)) == (162, 93)
    assert (len(studies_with_masks), count_infarcts(studies_with_masks)) == (109, 72)
    assert (len(a2c_studies), count_infarcts(a2c_studies)) == (160, 80)
    assert {study.patient for study in a2c_studies} <= {study.patient for study in a4c_studies}
    assert not any("*" in study.id for study in a2c_studies)
    assert (a4c_studies[0].id, a4c_studies[0].infarcted) == (FIRST_STUDY_ID, (1, 2, 3, 5, 6))
    assert a4c_studies[0].recordings[0].cycle == range(20)
    for fold in range(5):
        category_counts = Counter(
            study.category
            for study in assign_cross_validation_splits(studies, fold, 5)
            if study.split == "test" and study.has_label("wall")
        )
        assert category_counts == pytest.approx({"MI": 14.4, "non-MI": 7.4}, abs=1.5)


def test_recording_is_trimmed_to_cycle_and_aligned_with_masks(prepare_datamodule, phantoms):
    directory = phantoms["hmc-qu"]
    study = index_studies_by_id(prepare_datamodule("hmc-qu", directory, WALL_INPUTS, fold=0))[
        FIRST_STUDY_ID
    ]
    (recording,) = study.recordings
    first_frame, last_frame = pd.read_excel(directory / "A4C.xlsx").iloc[1].iloc[7:9]  # one-based
    assert first_frame > 1
    assert recording.header.frame_count == len(recording.masks) == last_frame - first_frame + 1
    expected_frames = media.read_frames(recording.files[0], [first_frame - 1, last_frame - 1])
    assert np.array_equal(recording.read_frames([0, last_frame - first_frame]), expected_frames)
    binary_masks = scipy.io.loadmat(directory / MASK_DIRECTORY_NAME / f"Mask_{FIRST_STUDY_ID}.mat")[
        "predicted"
    ]
    assert np.array_equal(recording.read_mask(5), 2 * binary_masks[5])


def test_older_layout_and_reformatted_workbook_give_same_studies(
    list_studies, phantoms, copy_phantoms
):
    def reformat_cells(cells):
        cells.iloc[1, 1:7] = [f"Seg {segment}" for segment in (1, 2, 3, 5, 6, 7)]
        labels = cells.iloc[2:, 1:7]
        cells.iloc[2:, 1:7] = labels.map(lambda label: f" {label.lower().replace('-', ' ')}")
        cells.iloc[2:, 7] = cells.iloc[2:, 7].map(str)
        cells.insert(0, "notes", None)
        preamble = pd.DataFrame({0: ["Read in 2021", None]})
        empty_row = preamble[1:]
        return pd.concat([cells[:0], preamble, cells[:5], empty_row, cells[5:], empty_row])

    directory = copy_phantoms("hmc-qu")
    edit_workbook(directory, reformat_cells)
    (directory / "A4C.xlsx").rename(directory / "HMC_QU.xlsx")
    video_directory = directory / "HMC-QU Echos" / "HMC-QU Echos"
    video_directory.parent.mkdir()
    (directory / "HMC-QU" / "A4C").rename(video_directory)
    (video_directory / f"{FIRST_STUDY_ID}.avi").rename(video_directory / "es0001_4ch_1.AVI")

    actual, findings = list_studies("hmc-qu", directory)
    expected, _ = list_studies("hmc-qu", phantoms["hmc-qu"])
    assert summarize_studies(actual) == summarize_studies(expected)
    assert findings.problems == []
    assert all(study.recordings[0].files[0].exists() for study in actual)


def test_one_error_lists_all_problems(prepare_datamodule, copy_phantoms):
    def corrupt_cells(cells):
        cells.iloc[2, 8] -= 1  # the cycle is shorter than its mask file
        cells.iloc[3, 2] = "akinetic"
        cells.iloc[4, 7] = 0  # frame numbers are one-based
        cells.iloc[6, 8] = 500  # beyond the end of the video
        return cells

    directory = copy_phantoms("hmc-qu")
    edit_workbook(directory, corrupt_cells)
    mask_directory = directory / MASK_DIRECTORY_NAME
    (mask_directory / "Mask_ES0004 _4CH_1.mat").unlink()
    (mask_directory / "Mask_ES0007 _4CH_1.mat").write_bytes(b"MATLAB 5.0")
    non_binary_masks = np.random.default_rng(0).random((9, 4, 4))
    scipy.io.savemat(mask_directory / "Mask_ES0008_4CH_1.mat", {"predicted": non_binary_masks})
    with pytest.raises(UserError, match="7 problems") as error:
        prepare_datamodule("hmc-qu", directory, WALL_INPUTS, fold=0)
    for expected_message in (
        f"Mask_{FIRST_STUDY_ID}.mat holds",
        "line 4: a segment is 'akinetic'",
        "line 5: it needs",
        "cycle ends at frame 500",
        "ES0004 _4CH_1.mat: the file is missing",
        "damaged",
        "0 and 1 only",
    ):
        assert expected_message in str(error.value)


def test_dataset_without_videos_supports_only_mask_inputs(prepare_datamodule, copy_phantoms):
    directory = copy_phantoms("hmc-qu")
    unfiltered = prepare_datamodule("hmc-qu", directory, WALL_INPUTS, fold=0)
    filtered = prepare_datamodule(
        "hmc-qu", directory, WALL_INPUTS, fold=0, only=RecordingFilter(traced=True)
    )
    expected_splits = {
        study.id: study.split
        for study in index_studies_by_id(unfiltered).values()
        if study.has_label("wall")
    }

    shutil.rmtree(directory / "HMC-QU")
    without_videos = prepare_datamodule("hmc-qu", directory, WALL_INPUTS, fold=0)
    assert "only the wall masks" in without_videos.notes[0]
    for datamodule in (filtered, without_videos):
        studies = index_studies_by_id(datamodule).values()
        assert {study.id: study.split for study in studies} == expected_splits
    with pytest.raises(UserError, match="no study with an A4C video"):
        prepare_datamodule("hmc-qu", directory, Inputs(("A4C",), 32, 2), fold=0)


@pytest.mark.parametrize(("dataset", "label"), [("hmc-qu", "cavity"), ("echonet-dynamic", "wall")])
def test_wall_and_cavity_masks_are_not_interchangeable(
    prepare_datamodule, phantoms, dataset, label
):
    inputs = Inputs(("A4C",), 32, 2, sampling="traced", labels=(label,))
    with pytest.raises(UserError, match=f"has no {label} masks"):
        prepare_datamodule(dataset, phantoms[dataset], inputs, folds=5, fold=0)
