"""HMC-QU (Degerli et al., IEEE Access 2021): one cardiac cycle per video, with infarct labels."""

import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from echo_lightning.cardiac.wall import SEGMENTS
from echo_lightning.data import synthetic
from echo_lightning.data.findings import Findings
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.study import DIAGNOSES, WALL, MaskFile, Recording, Study
from echo_lightning.data.tables import Table
from echo_lightning.errors import require
from echo_lightning.media import matlab, video
from echo_lightning.phantom.infarct import Infarct, InfarctScan, steady_heart

View = Literal["A4C", "A2C"]

MASK_DIRECTORY_NAME = "LV Ground-truth Segmentation Masks"
# Names differ between releases. The first candidate that exists is used.
WORKBOOK_NAMES = {"A4C": ("A4C.xlsx", "HMC_QU.xlsx"), "A2C": ("A2C.xlsx",)}
VIDEO_DIRECTORY_NAMES = {
    "A4C": ("HMC-QU/A4C", "HMC-QU Echos/HMC-QU Echos", "HMC-QU Echos"),
    "A2C": ("HMC-QU/A2C",),
}
# The cardiac cycle's frame numbers, which are one-based and inclusive.
FIRST_FRAME_COLUMN = "Reference Frame"
LAST_FRAME_COLUMN = "End of Cycle"
MAX_CYCLE_FRAME_COUNT = 1000
# The Wingdings font renders these as a check mark and a cross.
MASK_AVAILABLE_SYMBOL = "ü"
MASK_UNAVAILABLE_SYMBOL = "û"
# The number in the 17-segment model of each entry of `SEGMENTS`, as in the workbook headers.
SEGMENT_NUMBERS: dict[View, tuple[int, ...]] = {
    "A4C": (3, 9, 14, 16, 12, 6),
    "A2C": (4, 10, 15, 13, 7, 1),
}


@dataclass(kw_only=True, eq=False)
class HmcQu(EchoDataModule):
    """HMC-QU, with one study per recording, because each view has a separate diagnosis.

    Args:
        folds: The number of patient-level cross-validation folds. The dataset has no split.
    """

    folds: int | None = 5

    name = "hmc-qu"
    layout = f"A4C.xlsx, with HMC-QU/A4C/ or {MASK_DIRECTORY_NAME}/"

    @classmethod
    def holds(cls, directory: Path) -> bool:
        return _find_workbook(directory, "A4C") is not None

    def list_studies(self, directory: Path, findings: Findings) -> list[Study]:
        require(self.folds, "hmc-qu has no published split; set --data.folds 5")
        studies: list[Study] = []
        mask_files = _FileIndex(directory / MASK_DIRECTORY_NAME, ".mat")
        for view in WORKBOOK_NAMES:
            video_files = _find_video_files(directory, view)
            if workbook_path := _find_workbook(directory, view):
                studies += _read_studies(workbook_path, view, video_files, mask_files, findings)
            if view == "A4C" and not video_files:
                message = f"There are no videos in {VIDEO_DIRECTORY_NAMES[view][0]}/"
                if mask_files:
                    findings.notes.append(f"{message}, so only the wall masks can be used")
                else:
                    findings.problems.append(
                        f"{message}, and no masks in {MASK_DIRECTORY_NAME}/; restore either"
                    )
        return studies

    @classmethod
    def write_phantoms(cls, directory: Path, study_count: int, seed: int) -> None:
        """Write phantoms: half have an infarct, 1 in 5 lacks masks, and 1 in 10 has an A2C view."""
        rows_by_view: dict[View, list[list[Any]]] = {"A4C": [], "A2C": []}
        for name in (
            MASK_DIRECTORY_NAME,
            VIDEO_DIRECTORY_NAMES["A4C"][0],
            VIDEO_DIRECTORY_NAMES["A2C"][0],
        ):
            (directory / name).mkdir(parents=True)
        for index, _, _, rng in synthetic.simulate_patients(study_count, seed):
            heart = steady_heart(rng)
            infarct = Infarct.create_random(rng) if index % 2 else None
            infarcted_segment = infarct.segment if infarct else None
            labels = [DIAGNOSES[segment == infarcted_segment] for segment in SEGMENTS]
            name_infix = (" ", "", " N")[index % 3]  # real file names are this irregular
            views: list[View] = ["A4C", "A2C"] if index % 20 < 2 else ["A4C"]
            for view in views:
                name = f"ES000{index + 1}{name_infix}_{view[1]}CH_1"
                # A copy of the generator gives the same scan at the resolution of the masks.
                mask_scan = InfarctScan(heart, infarct, view, deepcopy(rng), (224, 224))
                scan = InfarctScan(heart, infarct, view, rng, (128, 160))
                video_path = directory / VIDEO_DIRECTORY_NAMES[view][0] / f"{name}.avi"
                video.write_video(video_path, scan.render_frames(), scan.fps)

                cycle = range(scan.ed, scan.ed + scan.period)
                name_cell = f"{name}*" if view == "A2C" else name
                row = [name_cell, *labels, cycle.start + 1, cycle.stop]
                if view == "A4C":
                    has_masks = index % 5 < 4
                    row.append(MASK_AVAILABLE_SYMBOL if has_masks else MASK_UNAVAILABLE_SYMBOL)
                    if has_masks:
                        masks = np.stack([mask_scan.labels(frame) == WALL for frame in cycle])
                        matlab.write_masks(
                            directory / MASK_DIRECTORY_NAME / f"Mask_{name}.mat", masks
                        )
                rows_by_view[view].append(row)
        for view, rows in rows_by_view.items():
            _write_workbook(directory / WORKBOOK_NAMES[view][0], view, rows)


class _FileIndex:
    """Maps a name to its file in one directory, ignoring letter case and whitespace.

    The index is falsy if the directory is missing or has no file with `suffix`.
    """

    def __init__(self, directory: Path, suffix: str) -> None:
        self._directory = directory
        self._suffix = suffix
        paths = sorted(directory.iterdir()) if directory.is_dir() else []
        self._paths = {
            _normalize_name(path.stem): path for path in paths if path.suffix.lower() == suffix
        }

    def __bool__(self) -> bool:
        return bool(self._paths)

    def __getitem__(self, name: str) -> Path:
        """Return the path of the file `name`, or its expected path if the file is missing."""
        exact_path = self._directory / f"{name}{self._suffix}"
        if exact_path.exists():
            return exact_path
        return self._paths.get(_normalize_name(name), exact_path)


def _normalize_name(name: str) -> str:
    return "".join(name.split()).casefold()


def _find_workbook(directory: Path, view: str) -> Path | None:
    paths = (directory / name for name in WORKBOOK_NAMES[view])
    return next((path for path in paths if path.is_file()), None)


def _find_video_files(directory: Path, view: str) -> _FileIndex | None:
    """Index the first candidate directory of `view` that contains videos, if there is one."""
    for name in VIDEO_DIRECTORY_NAMES[view]:
        if video_files := _FileIndex(directory / name, ".avi"):
            return video_files
    return None


def _read_studies(
    workbook_path: Path,
    view: str,
    video_files: _FileIndex | None,
    mask_files: _FileIndex,
    findings: Findings,
) -> Iterator[Study]:
    """Yield a study for each valid row of one view's workbook, and report the invalid rows."""
    required_columns = ["ECHO", FIRST_FRAME_COLUMN, LAST_FRAME_COLUMN]
    table = Table(workbook_path, required_columns, findings, header_row_count=2)
    # Releases number the segments differently, so their columns are identified by their order.
    segment_columns = [
        index for index, key in enumerate(table.column_keys) if key.startswith("seg")
    ]
    require(
        len(segment_columns) == len(SEGMENTS),
        f"{workbook_path} must have six SEG columns, ordered from base to base, "
        f"got {len(segment_columns)}",
    )
    first_frames = table.parse_integers(FIRST_FRAME_COLUMN)
    last_frames = table.parse_integers(LAST_FRAME_COLUMN)
    # A dataset with videos and no masks at all is valid: a trained model can still use it.
    are_masks_required = bool(mask_files) or not video_files

    for row, name_cell in enumerate(table.get_column("ECHO")):
        if name_cell.startswith("*"):  # the footnote that explains the asterisks after names
            continue
        name = name_cell.rstrip("* ")
        first_frame = first_frames[row]
        last_frame = last_frames[row]
        if not name or not 1 <= first_frame < last_frame < first_frame + MAX_CYCLE_FRAME_COUNT:
            cells = ", ".join(repr(table.get_column(column)[row]) for column in required_columns)
            table.report_problem(
                row,
                f"it needs an ECHO name, a {FIRST_FRAME_COLUMN} of at least 1 and a later "
                f"{LAST_FRAME_COLUMN}, got {cells}",
            )
            continue
        cycle = range(int(first_frame) - 1, int(last_frame))

        mask_path = mask_files[f"Mask_{name}"]
        masks = {}
        if mask_path.exists() or (are_masks_required and _is_mask_listed(table, row)):
            masks = {
                frame: MaskFile(mask_path, frame, WALL, len(cycle), is_stretched=True)
                for frame in range(len(cycle))
            }
        video_paths = (video_files[name],) if video_files else ()
        recording = Recording(view, video_paths, masks=masks, cycle=cycle)

        segments = _parse_infarcted_segments(table, row, segment_columns)
        category = None if segments is None else DIAGNOSES[bool(segments)]
        patient_match = re.match(r"(?i)ES\d+", name)
        patient = patient_match[0].upper() if patient_match else name
        yield Study(name, patient, None, (recording,), category=category, infarcted=segments)


def _is_mask_listed(table: Table, row: int) -> bool:
    """Return whether the optional column after `LAST_FRAME_COLUMN` marks a mask as available."""
    column = table.get_column_index(LAST_FRAME_COLUMN) + 1
    if column >= len(table.column_keys):
        return False
    return table.get_column(column)[row].casefold() == MASK_AVAILABLE_SYMBOL


def _parse_infarcted_segments(
    table: Table, row: int, segment_columns: list[int]
) -> tuple[int, ...] | None:
    """Return the entries of `SEGMENTS` that a row labels MI, or None if the row has no labels."""
    labels = [table.get_column(column)[row] for column in segment_columns]
    if not any(labels):
        return None
    infarcted_segments = []
    for segment, label in zip(SEGMENTS, labels, strict=True):
        normalized_label = "".join(filter(str.isalnum, label)).casefold()
        if normalized_label == "mi":
            infarcted_segments.append(segment)
        elif normalized_label != "nonmi":
            table.report_problem(row, f"a segment is {label!r}; it must be MI or non-MI")
    return tuple(infarcted_segments)


def _write_workbook(path: Path, view: View, rows: list[list[Any]]) -> None:
    """Write `rows` below the dataset's two header rows."""
    upper_header = ["ECHO", "LABEL", "", "", "", "", "", "One cardiac-cycle frames", ""]
    segment_names = [f"SEG{number}" for number in SEGMENT_NUMBERS[view]]
    lower_header = ["", *segment_names, FIRST_FRAME_COLUMN, LAST_FRAME_COLUMN]
    if view == "A4C":
        upper_header.append("LV Wall Ground-truth Segmentation Masks")
        lower_header.append(
            f"Available: {MASK_AVAILABLE_SYMBOL} Not Available: {MASK_UNAVAILABLE_SYMBOL}"
        )
    pd.DataFrame([upper_header, lower_header, *rows]).to_excel(path, header=False, index=False)
