"""Conversion of manifest rows to recordings, with their masks, calipers and pixel spacing."""

from typing import Any

import numpy as np

from echo_lightning import media
from echo_lightning.cardiac import calipers
from echo_lightning.data import manifest_rows
from echo_lightning.data.manifest_rows import COORDINATE_COLUMNS, ManifestRow
from echo_lightning.data.masks import load_mask_file
from echo_lightning.data.study import MaskFile, Recording
from echo_lightning.data.tables import Table
from echo_lightning.errors import UserError, require
from echo_lightning.media import matlab, still


def get_consistent_value(table: Table, rows: list[ManifestRow], column: str, subject: str) -> Any:
    """Return the value of `column` that `rows` have in common, and report any conflict.

    Args:
        table: The manifest, which collects the problems.
        rows: The rows that must agree. Those with an empty cell in `column` are ignored.
        column: The column name.
        subject: What the rows describe, for the message, such as "its video".

    Returns:
        The first value, or None if every cell is empty.
    """
    filled_rows = [row for row in rows if column in row.cells]
    if not filled_rows:
        return None
    first_row, *other_rows = filled_rows
    value = first_row.cells[column]
    for row in other_rows:
        if row.cells[column] != value:
            conflict = f"{value} on line {table.get_line_number(first_row.row_index)}"
            table.report_problem(
                row.row_index, f"{subject} has {column} {row.cells[column]} here, but {conflict}"
            )
    return value


def create_video_recording(view: str, row: ManifestRow, table: Table) -> Recording:
    """Create the recording of a row without a phase: a video or a single still."""
    cells = row.cells
    ed = int(cells["ed"]) if "ed" in cells else None
    es = int(cells["es"]) if "es" in cells else None
    try:
        masks = _list_masks(cells, ed, es)
    except UserError as error:
        table.report_problem(row.row_index, str(error))
        masks = {}
    return Recording(
        view,
        (cells["path"],),
        ed=ed,
        es=es,
        masks=masks,
        calipers=_create_calipers(cells, ed or 0),
        structure_labels_path=cells.get("structures"),
        spacing=_get_spacing(cells),
    )


def _list_masks(cells: dict[str, Any], ed: int | None, es: int | None) -> dict[int, MaskFile]:
    """Return a row's masks by frame index. The blank frames of a label volume are unlabeled."""
    masks = {}
    if "mask" in cells:
        content = load_mask_file(cells["mask"], cells["path"])
        mask_count = content.frame_count
        frame_count = media.read_header(cells["path"]).frame_count
        require(
            mask_count == frame_count,
            f"mask has {mask_count} frames and path has {frame_count}; use ed_mask and es_mask "
            "for single frames",
        )
        indices = [0]
        if frame_count > 1:
            indices = content.list_annotated_frames()
            require(indices, f"all {frame_count} frames of mask are blank")
        masks = {index: _create_mask_file(cells, "mask", index) for index in indices}

    for frame_index, column in ((ed, "ed_mask"), (es, "es_mask")):
        if frame_index is None or column not in cells:
            continue
        mask_path = cells[column]
        mask_count = 1
        if not still.can_read(mask_path):
            mask_count = load_mask_file(mask_path, cells["path"]).frame_count
        if mask_count > 1:
            frame_count = media.read_header(cells["path"]).frame_count
            require(
                mask_count == frame_count,
                f"{column} has {mask_count} frames; it must have 1, or the {frame_count} of path",
            )
        masks[frame_index] = _create_mask_file(cells, column, frame_index if mask_count > 1 else 0)
    return masks


def _create_mask_file(cells: dict[str, Any], column: str, index: int = 0) -> MaskFile:
    """Return a reference to frame `index` of the mask file in `column`.

    MATLAB masks follow HMC-QU, which stretches every frame to a square.
    """
    path = cells[column]
    return MaskFile(path, index, cells.get("mask_of"), is_stretched=matlab.can_read(path))


def create_stills_recording(view: str, rows: list[ManifestRow], table: Table) -> Recording:
    """Combine a study's ED and ES stills of one view into a recording of two frames."""
    rows = sorted(rows, key=lambda row: row.cells["phase"])
    phase_indices = {row.cells["phase"]: index for index, row in enumerate(rows)}
    if len(phase_indices) < len(rows):
        table.report_problem(
            rows[-1].row_index, f"its study has two {view} stills of one phase; keep one"
        )
    masks = {}
    frame_calipers: dict[int, calipers.Calipers] = {}
    for index, row in enumerate(rows):
        if "mask" in row.cells:
            masks[index] = _create_mask_file(row.cells, "mask")
        frame_calipers |= _create_calipers(row.cells, index)
    spacing_cells = {}
    for column in manifest_rows.SPACING_COLUMNS:
        if value := get_consistent_value(table, rows, column, "its video"):
            spacing_cells[column] = value
    return Recording(
        view,
        tuple(row.cells["path"] for row in rows),
        ed=phase_indices.get("ED"),
        es=phase_indices.get("ES"),
        masks=masks,
        calipers=frame_calipers,
        spacing=_get_spacing(spacing_cells),
    )


def _get_spacing(cells: dict[str, Any]) -> tuple[float, float] | None:
    """Return the (x, y) millimeters per pixel, or None unless both are set."""
    x_spacing = cells.get("spacing_x", cells.get("spacing"))
    y_spacing = cells.get("spacing_y", cells.get("spacing"))
    return (x_spacing, y_spacing) if x_spacing and y_spacing else None


def _create_calipers(cells: dict[str, Any], frame_index: int) -> dict[int, calipers.Calipers]:
    """Return a row's calipers keyed by `frame_index`, or an empty dict if it has no landmarks."""
    if cells.keys().isdisjoint(COORDINATE_COLUMNS):
        return {}
    landmarks = np.reshape([cells.get(name, np.nan) for name in COORDINATE_COLUMNS], (4, 2))
    return {frame_index: calipers.from_landmarks(landmarks)}
