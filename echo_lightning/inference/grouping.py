"""Grouping of files into studies with pseudonyms."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

import pandas as pd

from echo_lightning.errors import UserError
from echo_lightning.media import dicom

PSEUDONYM_PATTERN = re.compile(r"study-(?P<number>\d+)(-stage-(\d+|(?P<letter>.)))?")
STAGE_KEYWORDS = ("StageNumber", "StageName")
# The columns of `identifiers.csv`, by DICOM keyword
IDENTIFIER_COLUMNS = {
    "StudyInstanceUID": "study_instance_uid",
    "PatientID": "patient_id",
    "PatientName": "patient_name",
    "AccessionNumber": "accession_number",
    "StudyDate": "study_date",
    "StageName": "stage_name",
}


def assign_study_names(
    paths: Mapping[str, Path], previous_names: Mapping[str, str]
) -> dict[str, str]:
    """Name the study of each file, as `study-001`, or `study-001-stage-2` in a stress exam.

    A file belongs to its `StudyInstanceUID`, or else to its directory and `StudyDate`. Files with
    different values of `PatientID` are never grouped, since some anonymizers write one UID for all.

    Args:
        paths: The files, by display name. Studies are numbered in this order, those with a UID
            first.
        previous_names: Study names from an interrupted analysis, which are kept.

    Returns:
        The study name of each display name.
    """
    tags_by_name = {name: read_study_tags(path) for name, path in paths.items()}
    exam_keys = {
        name: (
            tags.get("StudyInstanceUID")
            or (paths[name].parent.resolve(), tags.get("StudyDate", "")),
            tags.get("PatientID", ""),
        )
        for name, tags in tags_by_name.items()
    }
    stages = {name: _get_stage(tags) for name, tags in tags_by_name.items()}

    numbers = {}
    # Header text is not written, so a stage that has only a name gets a letter.
    letters: dict[object, dict[object, str]] = defaultdict(dict)
    for name, key in exam_keys.items():
        if match := PSEUDONYM_PATTERN.fullmatch(previous_names.get(name, "")):
            numbers[key] = int(match["number"])
            if match["letter"]:
                letters[key][stages[name]] = match["letter"]
    used_numbers = set(numbers.values())
    new_numbers = (number for number in count(1) if number not in used_numbers)

    study_names = {}
    for name in sorted(paths, key=lambda name: not tags_by_name[name].get("StudyInstanceUID")):
        key, stage = exam_keys[name], stages[name]
        if key not in numbers:
            numbers[key] = next(new_numbers)
        if isinstance(stage, str):
            new_letters = (chr(code) for code in count(ord("a")))
            new_letter = next(text for text in new_letters if text not in letters[key].values())
            stage = letters[key].setdefault(stage, new_letter)
        suffix = "" if stage is None else f"-stage-{stage}"
        study_names[name] = f"study-{numbers[key]:03}{suffix}"
    return {name: study_names[name] for name in paths}


def has_identifier(path: Path) -> bool:
    """Return whether a file has a study UID or a patient ID."""
    tags = read_study_tags(path)
    return bool(tags.get("StudyInstanceUID") or tags.get("PatientID"))


def create_identifier_table(study_paths: Sequence[tuple[str, Path]]) -> pd.DataFrame:
    """Map study names to the DICOM identifiers or the directories of their files.

    Args:
        study_paths: The study name and path of each file.
    """
    rows = []
    for study_name, path in study_paths:
        tags = read_study_tags(path)
        directory = "" if tags.get("StudyInstanceUID") else str(path.parent.resolve())
        identifiers = [tags.get(keyword, "") for keyword in IDENTIFIER_COLUMNS]
        rows.append((study_name, *identifiers, directory))
    columns = ["study", *IDENTIFIER_COLUMNS.values(), "directory"]
    return pd.DataFrame(rows, columns=columns).drop_duplicates()


def read_study_tags(path: Path) -> dict[str, str]:
    """Return a file's identifiers and stage by DICOM keyword; none if it is not readable DICOM."""
    with suppress(OSError, UserError):  # the file's row gives the cause
        if path.is_file() and dicom.can_read(path):
            return dicom.read_text_tags(path, [*IDENTIFIER_COLUMNS, *STAGE_KEYWORDS])
    return {}


def _get_stage(tags: Mapping[str, str]) -> int | str | None:
    """Return the stress stage's number, or else its name, or None if the file has neither."""
    number, name = (tags.get(keyword, "") for keyword in STAGE_KEYWORDS)
    return int(number) if number.isdecimal() else name.casefold() or None
