import shutil

import numpy as np
import pytest

from echo_lightning import media
from echo_lightning.cardiac.masks import ATRIUM, CAVITY
from echo_lightning.data import validation
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import Recording
from echo_lightning.errors import UserError
from echo_lightning.media import volume

PHASE_INPUTS = Inputs(("A2C", "A4C"), 32, 2, sampling="phases", labels=("ef",))


def assert_samples_equal(actual_samples, expected_samples):
    for actual, expected in zip(actual_samples, expected_samples, strict=True):
        for key in ("frames", "masks", "ef"):
            assert np.array_equal(actual[key], expected[key])


def count_cavity_pixels(recording: Recording, frame):
    return (recording.read_mask(frame) == CAVITY).sum()


def convert_to_2019_layout(source_directory, output_directory, include_masks):
    """Copy one patient of the NIfTI release, with the 2019 release's names and file format."""
    output_directory.mkdir(parents=True)
    for path in source_directory.glob("*.cfg"):
        (output_directory / path.name).write_text(path.read_text().replace("EF:", "LVef:"))
    for path in source_directory.glob("*.nii.gz"):
        if "sequence_gt" in path.name or ("_gt" in path.name and not include_masks):
            continue
        name = path.name.replace(source_directory.name, output_directory.name)
        name = name.replace("half_", "").replace(".nii.gz", ".mhd")
        pixels = media.read_frames(path, range(media.read_header(path).frame_count))
        volume.write_volume(output_directory / name, pixels, (0.308, 0.154))


def test_sequences_run_from_ed_to_es_in_either_storage_order(phantoms, prepare_datamodule):
    studies = prepare_datamodule("camus", phantoms["camus"], PHASE_INPUTS).studies["train"]
    recordings: list[Recording] = [recording for study in studies for recording in study.recordings]
    assert {recording.is_reversed for recording in recordings} == {True, False}
    for recording in recordings:
        assert (recording.ed, recording.es) == (0, recording.header.frame_count - 1)
        sequence_path = recording.files[0]
        ed_path = sequence_path.with_name(sequence_path.name.replace("half_sequence", "ED"))
        assert np.array_equal(
            recording.read_frames([recording.ed]), media.read_frames(ed_path, [0])
        )
        ed_area = count_cavity_pixels(recording, recording.ed)
        assert ed_area > count_cavity_pixels(recording, recording.es)


@pytest.mark.parametrize("deleted_pattern", ["*half_sequence*", "*CH_E[DS]*"])
def test_stills_and_sequences_give_equal_phase_samples(
    phantoms, copy_phantoms, prepare_datamodule, deleted_pattern
):
    directory = copy_phantoms("camus")
    for path in list(directory.rglob(deleted_pattern)):
        path.unlink()
    expected = prepare_datamodule(
        "camus", phantoms["camus"], PHASE_INPUTS
    ).create_evaluation_dataset("train")
    actual = prepare_datamodule("camus", directory, PHASE_INPUTS).create_evaluation_dataset("train")
    assert_samples_equal(actual, expected)


def test_2019_release_gives_same_samples_as_nifti_release(phantoms, tmp_path, prepare_datamodule):
    patient_directories = sorted((phantoms["camus"] / "database_nifti").iterdir())
    for source in patient_directories[:10]:
        convert_to_2019_layout(source, tmp_path / "training" / source.name, include_masks=True)
    for patient_number, source in enumerate(patient_directories[10:], start=1):
        output_directory = tmp_path / "testing" / f"patient{patient_number:04}"
        convert_to_2019_layout(source, output_directory, include_masks=False)
    (tmp_path / "training" / "patient0011").mkdir()

    release_2019 = prepare_datamodule("camus", tmp_path, PHASE_INPUTS)
    release_nifti = prepare_datamodule("camus", phantoms["camus"], PHASE_INPUTS)
    expected_samples = [
        *release_nifti.create_evaluation_dataset("train"),
        release_nifti.create_evaluation_dataset("val")[1],
    ]
    assert_samples_equal(release_2019.create_evaluation_dataset("train"), expected_samples)
    test_ids = [study.id for study in release_2019.studies["test"]]
    assert test_ids == ["testing-patient0001", "testing-patient0002"]
    recording: Recording = release_2019.studies["val"][0].recordings[0]
    assert recording.header.spacing == pytest.approx((0.308, 0.154))
    assert not release_2019.create_evaluation_dataset("test")[0]["traced"].any()
    assert "Empty patient directories, skipped: 1 (patient0011)" in release_2019.notes


def test_one_error_lists_all_problems(copy_phantoms, prepare_datamodule):
    directory = copy_phantoms("camus")
    database = directory / "database_nifti"
    with (directory / "database_split" / "subgroup_testing.txt").open("a") as file:
        file.write("patient0001\n")
    shutil.rmtree(database / "patient0002")
    (database / "patient0003" / "Info_2CH.cfg").write_text("ED: 1\nES: 5\nEF: 99\n")
    (database / "patient0004" / "Info_4CH.cfg").unlink()
    (database / "patient0005" / "patient0005_2CH_half_sequence.nii.gz").write_bytes(b"oops")
    wrong_size_path = database / "patient0006" / "patient0006_4CH_ED_gt.nii.gz"
    volume.write_volume(wrong_size_path, np.ones((5, 5)), (1, 1))
    wrong_label_path = database / "patient0007" / "patient0007_4CH_ED_gt.nii.gz"
    volume.write_volume(wrong_label_path, np.full((128, 144), 255.0), (1, 1))
    with pytest.raises(UserError) as error:
        prepare_datamodule("camus", directory, PHASE_INPUTS)
    for expected_message in (
        "patient0001 is in both training and testing",
        "no directory for 'patient0002'",
        "patient0003: the Info files disagree about EF",
        "Info_4CH.cfg: the file is missing",
        "patient0005_2CH_half_sequence.nii.gz: the image is damaged",
        "patient0006_4CH_ED_gt.nii.gz: the mask's size",
        "patient0007_4CH_ED_gt.nii.gz: a mask must hold a cavity",
    ):
        assert expected_message in str(error.value)


def test_patient_with_conflicting_ef_can_be_excluded(copy_phantoms, prepare_datamodule, tmp_path):
    directory = copy_phantoms("camus")
    info_path = directory / "database_nifti" / "patient0003" / "Info_2CH.cfg"
    info_path.write_text("ED: 1\nES: 5\nEF: 99\n")
    exclude_path = tmp_path / "exclude.txt"
    exclude_path.write_text("patient0003\n")
    studies = prepare_datamodule(
        "camus", directory, PHASE_INPUTS, exclude=str(exclude_path)
    ).studies["train"]
    assert [study.id for study in studies[:3]] == ["patient0001", "patient0002", "patient0004"]


def test_real_dataset_has_expected_split_sizes_and_ef_deviation(
    real_data_directory, prepare_datamodule
):
    studies = prepare_datamodule("camus", real_data_directory / "camus", PHASE_INPUTS).studies
    assert [len(split) for split in studies.values()] == [350, 50, 50]
    ef_values = np.array([study.ef for split in studies.values() for study in split])
    assert np.abs(ef_values - ef_values.mean()).mean() == pytest.approx(9.4, abs=0.05)


@pytest.mark.parametrize(
    ("release", "ef", "frame_counts", "spacing"),
    [("nifti", 54, [18, 20], (0.308, 0.308)), ("mhd", 63.2, [2, 2], (0.308, 0.154))],
)
def test_real_patient_loads_from_each_release(
    real_data_directory, list_studies, release, ef, frame_counts, spacing
):
    studies, findings = list_studies(
        "camus", real_data_directory / "camus_originals" / release, folds=3
    )
    (study,) = validation.inspect_files(studies, findings)
    assert study.ef == ef
    assert findings.problems == []
    assert [recording.header.frame_count for recording in study.recordings] == frame_counts
    for recording in study.recordings:
        assert recording.header.spacing == pytest.approx(spacing, abs=1e-3)
        ed_area = count_cavity_pixels(recording, recording.ed)
        assert ed_area > count_cavity_pixels(recording, recording.es)
        mask = recording.read_mask(recording.ed)
        cavity_rows, _ = (mask == CAVITY).nonzero()
        atrium_rows, _ = (mask == ATRIUM).nonzero()
        assert cavity_rows.mean() < atrium_rows.mean()  # the apex is at the top
