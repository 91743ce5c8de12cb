"""The manifest dataset: table parsing, generated splits and parity with built-in datasets."""

import os
from collections import Counter
from typing import NamedTuple

import numpy as np
import openpyxl
import pandas as pd
import pytest

from echo_lightning import workflows
from echo_lightning.cardiac import calipers
from echo_lightning.data.datasets.manifest import Manifest
from echo_lightning.data.findings import Findings
from echo_lightning.data.manifest_rows import COORDINATE_COLUMNS
from echo_lightning.data.sampling import Inputs
from echo_lightning.errors import UserError

pytestmark = pytest.mark.usefixtures("skip_figure_rasterization")

CANONICAL_CSV = """path,patient,study,view,split,ef,category,spacing
v/a.avi,007,007-1,A4C,train,55.5,mild,0.25
v/b.avi,007,007-1,A2C,train,,,
v/c.avi,p2,p2-1,A4C,val,60,severe,
"""
# The same studies with a title, aliases, semicolons, decimal commas and inconsistent letter case.
IRREGULAR_CSV = """Our echoes, 2026;;;;;;;

File Name;Patient ID;STUDY;View;Split;EF (%);Grade;Spacing (mm);Notes
v\\a.avi;007;007-1;4ch;Training;55,5%; Mild;0,25;fine
;;;;;;;
v/b.avi;007;007-1;a2c;;55,5;MILD;n/a;
v/c.avi;p2;p2-1;;Validation;60 %;Severe;;
"""


class StudySummary(NamedTuple):
    """The fields of a `Study` in a form that compares by value."""

    id: str
    patient: str
    split: str | None
    ef: float | None
    category: str | None
    recordings: list[tuple]  # (view, files, spacing)


def summarize_study(study):
    recordings = [
        (recording.view, recording.files, recording.spacing) for recording in study.recordings
    ]
    return StudySummary(study.id, study.patient, study.split, study.ef, study.category, recordings)


@pytest.fixture
def parse_manifest(tmp_path):
    """A function that returns a manifest's study summaries, and its problems without the path."""
    (tmp_path / "v").mkdir()
    for stem in "abcd":
        (tmp_path / "v" / f"{stem}.avi").touch()

    def parse_table(text=None, file_name="t.csv", **options):
        path = tmp_path / file_name
        if text:
            path.write_text(text)
        findings = Findings()
        studies = Manifest(root=str(path), **options).list_studies(tmp_path, findings)
        problems = [problem.partition(f"{file_name} ")[2] for problem in findings.problems]
        return list(map(summarize_study, studies)), problems

    return parse_table


def test_irregular_csv_and_formatted_workbook_match_canonical_csv(parse_manifest, tmp_path):
    expected, problems = parse_manifest(CANONICAL_CSV)
    assert problems == []
    assert expected[0][:5] == ("007-1", "007", "train", 55.5, "mild")
    assert expected[0].recordings[0] == ("A4C", (tmp_path / "v" / "a.avi",), (0.25, 0.25))
    assert parse_manifest(IRREGULAR_CSV) == (expected, [])

    workbook = openpyxl.Workbook()
    for line in ["A title", *CANONICAL_CSV.splitlines()]:
        workbook.active.append(line.split(","))
    numeric_cells = [("B3", 7, "000"), ("F3", 0.555, "0.0%"), ("F5", 60, "General")]
    for coordinate, value, number_format in numeric_cells:
        workbook.active[coordinate].value = value
        workbook.active[coordinate].number_format = number_format
    workbook.save(tmp_path / "t.xlsx")
    assert parse_manifest(file_name="t.xlsx") == (expected, [])


@pytest.mark.parametrize(
    ("row", "expected_prefix"),
    [
        ("v/x.avi,p3,s3,A4C,test,50,,", "line 5: path is 'v/x.avi'; there is no file"),
        ("./v/c.avi,p3,s3,A4C,test,50,,", "line 5: line 4 lists the same file"),
        ("v/d.avi,p2,p2-1,A2C,val,61,,", "line 5: study p2-1 has ef 61.0 here, but 60.0 on line 4"),
        ("v/d.avi,p2,p2-1,A2C,val,,mild,", "line 5: study p2-1 has category mild here, but severe"),
        (
            "v/d.avi,P2,s3,A4C,test,50,,",
            "line 5: patient p2 has split test here, but val on line 4",
        ),
        ("v/d.avi,7,s3,A4C,test,50,,", "line 5: is patient 7 the same as 007 on line 2?"),
        ("v/d.avi,p3,p2-1,A4C,val,,,", "line 5: study p2-1 has patient p3 here"),
        ("v/d.avi,,s3,A4C,test,50,,", "line 5: patient is empty"),
        ("v/d.avi,p3,s3,A4C,,50,,", "line 5: split is empty"),
        ("v/d.avi,p3,s3,A4C,test,0.55,,", "line 5: EF is 0.55; give it in percent"),
        ("v/d.avi,p3,s3,A4C,test,55-60,,", "line 5: ef is '55-60', which is not a number"),
        ("v/d.avi,p3,s3,A4C,test,50,,300", "line 5: spacing is 300; give it in mm"),
    ],
)
def test_invalid_or_ambiguous_row_is_reported_with_line_number(
    parse_manifest, row, expected_prefix
):
    _, problems = parse_manifest(CANONICAL_CSV + row)
    assert problems[0].startswith(expected_prefix)


@pytest.mark.usefixtures("parse_manifest")  # creates the video files
def test_unclosed_quote_is_reported(tmp_path):
    (tmp_path / "t.csv").write_text(CANONICAL_CSV.replace("mild", '"mild'))
    findings = Findings()
    Manifest(root=str(tmp_path / "t.csv")).list_studies(tmp_path, findings)
    assert "is never closed" in findings.problems[0]


def test_generated_split_is_by_patient_stratified_seeded_and_independent_of_row_order(
    tmp_path, parse_manifest
):
    rows = []
    for index in range(140):
        (tmp_path / f"{index}.avi").touch()
        category = "ill" if index < 28 else "well"
        rows.append(f"{index}.avi,p{index // 2},{category}")

    def generate_split(rows, **options):
        studies, _ = parse_manifest("\n".join(["path,patient,class", *rows]), **options)
        return {(study.id, study.patient, study.split, study.category) for study in studies}

    assignments = generate_split(rows)
    assert generate_split(rows[::-1]) == assignments
    assert generate_split(rows, split_seed=1) != assignments
    assert len({(patient, split) for _, patient, split, _ in assignments}) == 70
    counts = Counter((split, category) for _, _, split, category in assignments)
    assert [counts[split, "ill"] for split in ("train", "val", "test")] == [20, 4, 4]


def read_patient_rows(run_directory):
    """Return the (patient, split, file hashes) rows of a run's `patients.csv`."""
    return set(pd.read_csv(run_directory / "patients.csv", dtype=str).itertuples(index=False))


def test_run_keeps_its_split_when_manifest_grows(copy_phantoms, tiny_model_args, tmp_path):
    manifest_path = copy_phantoms("manifest") / "manifest.csv"
    rows = pd.read_csv(manifest_path, dtype=str)
    manifest_path.with_name("phantoms.json").unlink()  # the leakage check skips phantoms
    rows[rows.patient > "00001"].to_csv(manifest_path, index=False)
    train_args = [*tiny_model_args["gemtrans"], "--data.root", manifest_path, "--out", tmp_path]
    train_args += ["--model.prototype_epochs", 0]
    run_directory = workflows.train("gemtrans/stenosis-demo", *train_args, "--no-test")

    rows.to_csv(manifest_path, index=False)
    checkpoint_path = run_directory / "checkpoints" / "best.ckpt"
    evaluation_args = ["--config", run_directory / "config.yaml", "--ckpt_path", checkpoint_path]
    test_directory = workflows.test(*evaluation_args)
    original_patients = read_patient_rows(run_directory)
    extended_patients = read_patient_rows(test_directory)
    assert len(original_patients) == 10
    assert original_patients < extended_patients
    assert {split for _, split, _ in extended_patients - original_patients} == {"test"}

    # No edit of the manifest allows evaluation on a file that the model was trained on.
    for edited_rows, split_from in [
        (rows, "null"),
        (rows.assign(patient="x" + rows.patient), run_directory / "patients.csv"),
        (rows.assign(split="test"), "null"),
    ]:
        edited_rows.to_csv(manifest_path, index=False)
        with pytest.raises(UserError, match=r"already seen \d+ of these test studies"):
            workflows.test(*evaluation_args, "--data.split_from", split_from)
    rows.to_csv(manifest_path, index=False)
    fine_tuning_args = ["--init-from", checkpoint_path, "--data.split_seed", 1]
    with pytest.raises(UserError, match="already seen"):
        workflows.train("gemtrans/stenosis-demo", *train_args, *fine_tuning_args)

    rows[:4][["path", "view"]].to_csv(manifest_path, index=False)
    predictions = pd.read_csv(workflows.predict(*evaluation_args) / "predictions.csv")
    assert predictions.category.notna().tolist() == [True] * 4


def write_manifest(studies, directory):
    """Write a `manifest.csv` that describes `studies`, and return `directory`."""
    rows = []
    for study in studies:
        for recording in study.recordings:
            common_cells = {
                "study": study.id,
                "patient": study.patient,
                "split": study.split,
                "ef": study.ef,
                "view": recording.view,
                "ef_method": study.ef_method,
            }
            rows += [common_cells | row for row in create_recording_rows(recording, directory)]
    pd.DataFrame(rows).to_csv(directory / "manifest.csv", index=False)
    return directory


def create_recording_rows(recording, directory):
    """Return one row for a video, or two for ED and ES stills, with masks relative to directory."""
    mask_paths = {
        frame_index: os.path.relpath(mask.path, directory)
        for frame_index, mask in recording.masks.items()
    }
    if len(recording.files) == 2:
        return [
            {
                "path": path,
                "phase": recording.get_phase(frame_index),
                "mask": mask_paths[frame_index],
            }
            for frame_index, path in enumerate(recording.files)
        ]
    row = {"path": recording.files[0]}
    for phase, frame_index in (("ed", recording.ed), ("es", recording.es)):
        if frame_index is not None:
            row |= {phase: frame_index, f"{phase}_mask": mask_paths[frame_index]}
    for endpoints in recording.calipers.values():
        row |= dict(zip(COORDINATE_COLUMNS, calipers.to_landmarks(endpoints).ravel(), strict=True))
        row["spacing_x"], row["spacing_y"] = recording.spacing
    return [row]


def test_manifest_of_real_camus_lists_same_studies(real_data_directory, list_studies, tmp_path):
    def summarize_annotations(study):
        recordings = []
        for recording in study.recordings:
            mask_paths = {index: mask.path.resolve() for index, mask in recording.masks.items()}
            recordings.append(
                (recording.view, recording.files, recording.ed, recording.es, mask_paths)
            )
        return study.id, study.patient, study.split, study.ef, study.ef_method, recordings

    expected, _ = list_studies("camus", (real_data_directory / "camus").resolve())
    actual, findings = list_studies("manifest", write_manifest(expected, tmp_path))
    assert findings.problems == []
    assert list(map(summarize_annotations, actual)) == list(map(summarize_annotations, expected))


def test_manifest_sample_has_same_landmarks_and_spacing_as_unity(
    list_studies, prepare_datamodule, phantoms, tmp_path
):
    inputs = Inputs(("PLAX",), 32, 1, sampling="marked", labels=("landmarks",))
    studies, _ = list_studies("unity", phantoms["unity"])
    root = write_manifest(studies, tmp_path)
    actual = prepare_datamodule("manifest", root, inputs).create_evaluation_dataset("train")[1]
    expected = prepare_datamodule("unity", phantoms["unity"], inputs).create_evaluation_dataset(
        "train"
    )[1]
    np.testing.assert_allclose(actual["landmarks"], expected["landmarks"])
    expected_spacing = expected["recordings"][0].header.spacing
    assert actual["recordings"][0].header.spacing == pytest.approx(expected_spacing)


@pytest.mark.parametrize(
    "paper", ["gemtrans", "echognn", "pulseheart", "echoglad", "graphecv", "mi"]
)
def test_model_trains_from_manifest(paper, list_studies, phantoms, tiny_model_args, tmp_path):
    studies, _ = list_studies("camus", phantoms["camus"])
    root = write_manifest(studies, tmp_path)
    args = [
        "--data",
        "manifest",
        "--data.root",
        root,
        *tiny_model_args[paper],
        "--trainer.max_epochs",
        1,
    ]
    run_directory = workflows.fit("--config", f"{paper}/camus-cpu", *args, "--out", tmp_path)
    assert np.isfinite(pd.read_csv(run_directory / "metrics.csv")["train/loss"].max())
