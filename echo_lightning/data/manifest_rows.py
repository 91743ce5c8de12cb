"""Parsing and validation of individual manifest rows. `Manifest` checks across rows."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from echo_lightning.cardiac.calipers import LANDMARK_NAMES
from echo_lightning.cardiac.volumes import VOLUME_METHODS
from echo_lightning.cardiac.wall import SEGMENTS
from echo_lightning.data.findings import Findings
from echo_lightning.data.splits import SPLIT_NAMES
from echo_lightning.data.study import DIAGNOSES, PHASES, STRUCTURES
from echo_lightning.data.tables import Table, normalize_id
from echo_lightning.errors import require

FILE_COLUMNS = ("path", "mask", "ed_mask", "es_mask", "structures")
COORDINATE_COLUMNS = [f"{landmark}_{axis}" for landmark in LANDMARK_NAMES for axis in "xy"]
SPACING_COLUMNS = ("spacing", "spacing_x", "spacing_y")
FRAME_INDEX_COLUMNS = ("ed", "es")
ID_COLUMNS = ("patient", "study")
TEXT_COLUMNS = (*ID_COLUMNS, "view", "category", "infarcted", "severity", "source")
# For each enumerated column, the parsed value of each case-folded spelling.
CHOICES_BY_COLUMN: dict[str, dict[str, Any]] = {
    "split": dict(SPLIT_NAMES),
    "phase": {phase.casefold(): phase for phase in PHASES},
    "mask_of": dict(STRUCTURES),
    "ef_method": {method: method for method in VOLUME_METHODS},
}
COLUMN_ALIASES = {
    **dict.fromkeys(("file", "filename", "filepath", "video", "image"), "path"),
    **dict.fromkeys(("class", "label", "grade", "diagnosis"), "category"),
    "patientid": "patient",
    "studyid": "study",
    "lvef": "ef",
    "spacingmm": "spacing",
}
VIEW_ALIASES = {
    **dict.fromkeys(("4CH", "AP4", "A4CH"), "A4C"),
    **dict.fromkeys(("2CH", "AP2", "A2CH"), "A2C"),
}
DIAGNOSIS_ALIASES = {diagnosis.casefold(): diagnosis for diagnosis in DIAGNOSES}
MISSING_VALUES = ("na", "n/a", "nan", "#n/a", "-", "?", "unknown")
MAX_SPACING_MM = 5
METADATA_KEY = "subgroup {}"  # of a metadata value in `ManifestRow.cells`, by its name


class ManifestRow(NamedTuple):
    """One parsed manifest row.

    Attributes:
        row_index: Zero-based index among the table's data rows.
        cells: Parsed values by column name. Empty and unparsable cells are absent.
    """

    row_index: int
    cells: dict[str, Any]


def read_rows(
    path: Path, findings: Findings, metadata_names: Sequence[str] = ()
) -> tuple[Table, list[ManifestRow]]:
    """Read a manifest, and parse and validate each row.

    Args:
        path: A CSV file or a workbook. Relative paths in its cells start at its directory.
        findings: Receives a problem for each invalid cell, and a note on unused columns.
        metadata_names: Columns to read as text too, into the cells that `METADATA_KEY` names.

    Returns:
        The table, for reporting further problems by line number, and the rows whose `path` is an
        existing file.
    """
    table = Table(path, ["path"], findings, aliases=COLUMN_ALIASES)
    if "patient" not in table and "mrn" in table:  # an alias only if there is no patient column
        table.column_keys[table.get_column_index("mrn")] = "patient"
    numeric_columns = _read_numeric_columns(table)
    string_columns = [
        column for column in (*FILE_COLUMNS, *CHOICES_BY_COLUMN, *TEXT_COLUMNS) if column in table
    ]
    metadata_columns = {name: _find_metadata_column(table, name) for name in metadata_names}
    used_columns = (*numeric_columns, *string_columns, *metadata_columns.values())
    used_indices = {table.get_column_index(column) for column in used_columns}
    unused_columns = [
        heading
        for column_index, heading in enumerate(table.column_keys)
        if heading and column_index not in used_indices
    ]
    findings.add_note(unused_columns, "Columns that are not read")

    path_texts = table.get_column("path")
    rows = [ManifestRow(row_index, {}) for row_index in range(len(path_texts))]
    for column, values in numeric_columns.items():
        for row_index in np.flatnonzero(~np.isnan(values)).tolist():
            rows[row_index].cells[column] = values[row_index].item()
    for column in string_columns:
        for row, text in zip(rows, table.get_column(column), strict=True):
            if _has_value(column, text):
                try:
                    row.cells[column] = _parse_cell(column, text, path.parent)
                except ValueError as error:
                    table.report_problem(row.row_index, f"{column} is {text!r}; {error}")
    for name, column in metadata_columns.items():
        _add_metadata_cells(rows, METADATA_KEY.format(name), table.get_column(column))
    for row, path_text in zip(rows, path_texts, strict=True):
        for problem in _find_row_problems(row.cells, path_text):
            table.report_problem(row.row_index, problem)
    return table, [row for row in rows if "path" in row.cells]


def _find_metadata_column(table: Table, name: str) -> str:
    """Return the column of `table` that `name` denotes, directly or as an alias."""
    key = "".join(filter(str.isalnum, name)).casefold()
    column = COLUMN_ALIASES.get(key, name)
    require(
        key and column in table,
        f"{table.path} has no column {name!r}, which --data.subgroups names; its columns are "
        f"{', '.join(filter(None, table.column_keys))}",
    )
    return column


def _add_metadata_cells(rows: list[ManifestRow], key: str, texts: list[str]) -> None:
    """Store each non-missing text under `key`. Letter case follows a value's first occurrence."""
    spellings: dict[str, str] = {}
    for row, text in zip(rows, texts, strict=True):
        value = normalize_id(" ".join(text.split()))
        if _has_value(key, value):
            row.cells[key] = spellings.setdefault(value.casefold(), value)


def _read_numeric_columns(table: Table) -> dict[str, NDArray[np.float64]]:
    """Parse the numeric columns that the table has. Missing and invalid cells are NaN."""
    columns = {}
    for column in ("ef", *SPACING_COLUMNS, *COORDINATE_COLUMNS):
        if column in table:
            columns[column] = table.parse_floats(column, _find_missing_values(table, column))
    for column in FRAME_INDEX_COLUMNS:
        if column in table:
            columns[column] = table.parse_integers(column, _find_missing_values(table, column))
    return columns


def _find_missing_values(table: Table, column: str) -> NDArray[np.bool_]:
    """Return a mask of the rows whose cell in `column` is one of `MISSING_VALUES`."""
    return np.array([text.casefold() in MISSING_VALUES for text in table.get_column(column)], bool)


def _has_value(column: str, text: str) -> bool:
    """Return whether a cell is neither empty nor a missing-value marker for its column."""
    if not text:
        return False
    if column == "view":  # an "unknown" view must not fall back to the default view
        return True
    if column in ID_COLUMNS and text.casefold() == "na":  # may be a patient's initials
        return True
    return text.casefold() not in MISSING_VALUES


def _parse_cell(column: str, text: str, base_directory: Path) -> Any:
    """Convert a non-numeric cell to its column's type, or raise `ValueError` with the cause."""
    if column in FILE_COLUMNS:
        path = base_directory / Path(text.replace("\\", "/")).expanduser()
        if not path.is_file():
            raise ValueError(f"there is no file {path}")
        return path
    if column in CHOICES_BY_COLUMN:
        return _parse_choice(text, CHOICES_BY_COLUMN[column])
    if column == "infarcted":
        segments = [] if text.casefold() == "none" else re.split(r"[\s,;.]+", text)
        if not set(segments) <= set(map(str, SEGMENTS)):
            raise ValueError("it must be none, or segments from 1, 2, 3, 5, 6 and 7")
        return tuple(sorted(set(map(int, segments))))
    if column == "severity":
        if not re.fullmatch(r"\d\d?([.,]0)?", text):
            raise ValueError("it must be an integer from 0 (healthy) to 99")
        return int(re.split("[.,]", text)[0])
    if column in ID_COLUMNS:
        return normalize_id(text)
    if column == "source":
        return text.casefold()
    if column == "view":
        return VIEW_ALIASES.get(text.upper(), text.upper())
    if column == "category":
        category = " ".join(text.casefold().split())
        return DIAGNOSIS_ALIASES.get(category.replace(" ", "-"), category)
    return text


def _parse_choice(text: str, choices: dict[str, Any]) -> Any:
    """Look up `text` in `choices`, or raise `ValueError` with the canonical spellings."""
    if text.casefold() not in choices:
        spellings = [value if isinstance(value, str) else key for key, value in choices.items()]
        raise ValueError(f"it must be {' or '.join(dict.fromkeys(spellings))}")
    return choices[text.casefold()]


def _find_row_problems(cells: dict[str, Any], path_text: str) -> Iterator[str]:
    """Yield a problem for an empty path, each out-of-range value and each column conflict."""
    if not _has_value("path", path_text):
        yield "path is empty"
    if "ef" in cells and not 1 < cells["ef"] <= 100:
        yield f"EF is {cells['ef']:g}; give it in percent, such as 55"
    for column in SPACING_COLUMNS:
        if column in cells and not 0 < cells[column] <= MAX_SPACING_MM:
            yield f"{column} is {cells[column]:g}; give it in mm per pixel, such as 0.3"
    has_only_one_axis = ("spacing_x" in cells) != ("spacing_y" in cells)
    if has_only_one_axis or cells.keys() >= set(SPACING_COLUMNS):
        yield "set either spacing, or both spacing_x and spacing_y"
    for column in FRAME_INDEX_COLUMNS:
        if f"{column}_mask" in cells and column not in cells:
            yield f"{column}_mask requires its frame index in the {column} column"
        if column in cells and "phase" in cells:
            yield f"phase is for a still and {column} for a video; set only one of them"
