"""Study pseudonyms from DICOM tags and directories."""

import numpy as np
import scanner

from echo_lightning.inference import grouping

FRAMES = np.zeros((2, 8, 8), np.uint8)


def write_files(directory, tags_by_name):
    return {
        name: scanner.write_dicom(directory / name, FRAMES, **tags)
        for name, tags in tags_by_name.items()
    }


def test_studies_are_split_by_uid_patient_and_stage(tmp_path):
    paths = write_files(
        tmp_path,
        {
            "rest": {"StudyInstanceUID": "1.1", "StageNumber": 1},
            "same_uid": {"StudyInstanceUID": "1.1", "PatientID": "another"},
            "peak": {"StudyInstanceUID": "1.1", "StageNumber": 4, "StageName": "Peak"},
            "named": {"StudyInstanceUID": "1.2", "StageName": "Rest"},
            "named_later": {"StudyInstanceUID": "1.2", "StageName": "Peak"},
            "named_again": {"StudyInstanceUID": "1.2", "StageName": "REST"},
        },
    )
    assert list(grouping.assign_study_names(paths, {}).values()) == [
        "study-001-stage-1",
        "study-002",
        "study-001-stage-4",
        "study-003-stage-a",
        "study-003-stage-b",
        "study-003-stage-a",
    ]


def test_files_without_a_uid_are_grouped_by_directory_and_patient(tmp_path):
    for name in ("x", "y"):
        (tmp_path / name).mkdir()
    (tmp_path / "DICOMDIR").write_text("damaged")
    tags_by_name = {
        "x/a": {},
        "y/a": {"StudyInstanceUID": ""},
        "x/b": {},
        "x/c": {"PatientID": "another"},
        "x/d": {"StudyInstanceUID": "1.1"},
    }
    paths = {"DICOMDIR": tmp_path / "DICOMDIR"} | write_files(tmp_path, tags_by_name)
    names = grouping.assign_study_names(paths, {})
    assert list(names.values()) == [f"study-00{number}" for number in (2, 3, 4, 3, 5, 1)]


def test_previous_names_are_kept(tmp_path):
    tags_by_name = {
        "new": {"StudyInstanceUID": "1.1"},
        "new_stage": {"StudyInstanceUID": "1.2", "StageName": "Peak"},
        "old": {"StudyInstanceUID": "1.2", "StageName": "Rest"},
    }
    paths = write_files(tmp_path, tags_by_name)
    names = grouping.assign_study_names(paths, {"old": "study-001-stage-a"})
    assert list(names.values()) == ["study-002", "study-001-stage-b", "study-001-stage-a"]
