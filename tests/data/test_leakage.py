"""Copies of a file, and files of one DICOM patient, are never in two splits."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scanner

from echo_lightning import workflows
from echo_lightning.data.datasets.manifest import Manifest
from echo_lightning.data.findings import Findings
from echo_lightning.data.fingerprints import get_fingerprint, hash_file_format_1
from echo_lightning.errors import UserError
from echo_lightning.phantom import Heart, Scan
from echo_lightning.training import checkpoint

pytestmark = pytest.mark.usefixtures("skip_figure_rasterization")

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format1"
SPLITS = ["train"] * 4 + ["val", "test"]


def simulate_frames(seed):
    rng = np.random.default_rng(seed)
    return Scan(Heart.random(rng), "A4C", rng, (48, 48)).render_frames(range(0, 12, 3))


def write_manifest(directory, **columns):
    """Write a manifest with `columns` and an EF for each row, and return `directory`."""
    table = pd.DataFrame(columns)
    table.assign(ef=30 + table.index).to_csv(directory / "manifest.csv", index=False)
    return directory


def write_dicoms(directory, patient_ids):
    """Write a distinct cine for each PatientID, and return the file names."""
    return [
        scanner.write_dicom(
            directory / f"IM{index}", simulate_frames(index), PatientID=patient_id
        ).name
        for index, patient_id in enumerate(patient_ids)
    ]


def list_studies(directory, **settings):
    return Manifest(root=str(directory), **settings).load_studies(Findings())


@pytest.mark.parametrize("copy", ["renamed", "anonymized", "other spelling"])
def test_copy_in_another_split_is_rejected_before_training(copy, tiny_model_args, tmp_path):
    paths = write_dicoms(tmp_path, "abcdef")
    (tmp_path / "copy").mkdir()
    paths[-1] = {"other spelling": "copy/../IM0"}.get(copy, "copy/new")
    shutil.copy(tmp_path / "IM0", tmp_path / "copy/new")
    if copy == "anonymized":
        scanner.write_dicom(tmp_path / "copy/new", simulate_frames(0), PatientID="a much longer id")
    write_manifest(tmp_path, path=paths, patient=list("uvwxyz"), split=SPLITS)

    with pytest.raises(UserError, match=r"IM0 \(train\) and .* \(test\) have identical files"):
        workflows.check("manifest", tmp_path)
    flags = ["--data=manifest", "--data.root", tmp_path, "--out", tmp_path / "runs"]
    with pytest.raises(UserError, match="identical files"):
        workflows.train("gemtrans/demo", *tiny_model_args["gemtrans"], *flags)
    assert not (tmp_path / "runs").exists()


def test_uncompressed_cines_of_same_name_differ(tmp_path):
    paths = []
    for seed in (0, 1):
        (tmp_path / str(seed)).mkdir()
        screens = np.pad(simulate_frames(seed), ((0, 0), (40, 40), (200, 200)))
        paths.append(scanner.write_dicom(tmp_path / f"{seed}/IM_0001", screens))
    assert len({hash_file_format_1(path) for path in paths}) == 1
    assert len({get_fingerprint(path).content for path in paths}) == 2


def test_explicit_split_must_not_divide_dicom_patient(tmp_path):
    paths = write_dicoms(tmp_path, ["MRN-4711", "b", "c", "d", "e", "mrn-4711 "])
    with pytest.raises(UserError, match="the same DICOM PatientID") as error:
        workflows.check("manifest", write_manifest(tmp_path, path=paths, split=SPLITS))
    assert "4711" not in str(error.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    "patient_ids",
    [["", "b", "c", "d", "e", ""], ["ANON", "b", "c", "d", "e", "ANON"], ["export-1"] * 6],
    ids=["blank", "placeholder", "one for all"],
)
def test_placeholder_patient_ids_are_ignored(patient_ids, tmp_path):
    write_manifest(tmp_path, path=write_dicoms(tmp_path, patient_ids), split=SPLITS)
    assert len(workflows.check("manifest", tmp_path)) == 6


@pytest.mark.parametrize("settings", [{}, {"split_seed": 3}, {"folds": 3, "fold": 0}])
def test_generated_split_groups_dicom_patients(settings, tmp_path):
    write_manifest(tmp_path, path=write_dicoms(tmp_path, [f"id{index % 7}" for index in range(21)]))
    splits = np.reshape([study.split for study in list_studies(tmp_path, **settings)], (3, 7))
    assert (splits == splits[0]).all()
    assert set(splits[0]) == {"train", "val", "test"}


def test_mrn_heading_and_unicode_forms_name_one_patient(tmp_path):
    paths = write_dicoms(tmp_path, "abc")
    write_manifest(tmp_path, path=paths, MRN=["Zo\u00eb1", "Zoe\u03081", "Zo\u00eb\uff11\u200b"])
    assert {study.patient for study in list_studies(tmp_path)} == {"Zo\u00eb1"}
    write_manifest(tmp_path, path=paths, patient=list("xyz"), MRN=[1, 2, 3])
    assert [study.patient for study in list_studies(tmp_path)] == list("xyz")


def test_checkpoint_recognizes_renamed_files_and_patients(tiny_model_args, tmp_path):
    paths = write_dicoms(tmp_path, [f"MRN-{index}" for index in range(6)])
    write_manifest(tmp_path, path=paths, split=SPLITS)
    flags = ["--data=manifest", "--data.root", tmp_path, "--out", tmp_path / "runs"]
    run_directory = workflows.fit("--config=gemtrans/demo", *tiny_model_args["gemtrans"], *flags)
    checkpoint_path = run_directory / "checkpoints/best.ckpt"
    patient_digest = get_fingerprint(tmp_path / "IM0").patient
    stored = checkpoint.read_checkpoint(checkpoint_path)[checkpoint.METADATA_KEY]["fingerprints"]
    assert int.from_bytes(patient_digest[:7]) not in stored["train"]
    assert b"MRN-" not in checkpoint_path.read_bytes()

    scanner.write_dicom(tmp_path / "renamed", simulate_frames(0), PatientID="")
    scanner.write_dicom(tmp_path / "follow-up", simulate_frames(50), PatientID="MRN-1")
    write_manifest(tmp_path, path=["renamed", "follow-up", "IM5"], split="test")
    with pytest.raises(UserError, match=r"already seen 2 of .* such as follow-up, renamed;"):
        workflows.test("--ckpt_path", checkpoint_path, *flags)


def test_placeholder_patient_id_is_not_recorded_for_a_small_split(tiny_model_args, tmp_path):
    """The id is on every study, but the validation split alone is too small to show that."""
    write_manifest(tmp_path, path=write_dicoms(tmp_path, ["export-1"] * 6), split=SPLITS)
    flags = ["--data=manifest", "--data.root", tmp_path, "--out", tmp_path / "runs"]
    run_directory = workflows.train("gemtrans/demo", *tiny_model_args["gemtrans"], *flags)
    assert pd.read_csv(run_directory / "predictions.csv").id.tolist() == ["IM5"]


def test_format_1_fingerprints_reject_training_files(tmp_path):
    (tmp_path / "known").write_bytes(bytes(range(256)) * 40)
    assert hash_file_format_1(tmp_path / "known") == 53766580306176863

    write_manifest(tmp_path, path=write_dicoms(tmp_path, "ab"), split="test")
    format_1_checkpoint = checkpoint.read_checkpoint(FORMAT_1 / "gemtrans/best.ckpt")
    format_1_checkpoint[checkpoint.METADATA_KEY]["seen"] = {
        "train": [hash_file_format_1(tmp_path / "IM1")],
        "val": [],
    }
    checkpoint.write_checkpoint(format_1_checkpoint, tmp_path / "old.ckpt")
    flags = ["--data=manifest", "--data.root", tmp_path, "--out", tmp_path / "runs"]
    with pytest.raises(UserError, match=r"already seen 1 of .* such as IM1;"):
        workflows.test("--ckpt_path", tmp_path / "old.ckpt", *flags)
