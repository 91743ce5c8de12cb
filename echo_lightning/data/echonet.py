"""Helpers shared by the EchoNet datasets: video names, `Videos/` and `VolumeTracings.csv`."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from echo_lightning.cardiac import contours
from echo_lightning.data.study import Outline, Recording
from echo_lightning.data.tables import Table
from echo_lightning.errors import require

VIDEO_SUFFIX = ".avi"
FILE_LIST_NAME = "FileList.csv"
TRACINGS_FILE_NAME = "VolumeTracings.csv"
ENDPOINT_COLUMNS = ["X1", "Y1", "X2", "Y2"]  # the two endpoints of a line segment, in pixels

Outlines = dict[int, contours.Points]  # the (N, 2) cavity outlines of one video, by frame index


def normalize_video_name(name: str) -> str:
    """Return the lookup key of a video: its case-folded name without the `.avi` suffix.

    Whether names include the suffix differs between tables and between releases.
    """
    return _remove_video_suffix(name).casefold()


def _remove_video_suffix(name: str) -> str:
    return name[: -len(VIDEO_SUFFIX)] if name.lower().endswith(VIDEO_SUFFIX) else name


class VideoIndex:
    """Maps a video name from a table to its file, ignoring letter case and the `.avi` suffix."""

    def __init__(self, directory: Path) -> None:
        require(directory.is_dir(), f"{directory}: the video directory is missing")
        self._directory = directory
        self._paths = {normalize_video_name(path.name): path for path in directory.iterdir()}

    def __getitem__(self, name: str) -> Path:
        """Return the path of the video `name`, or its expected path if the file is missing."""
        if path := self._paths.get(normalize_video_name(name)):
            return path
        return self._directory / f"{_remove_video_suffix(name)}{VIDEO_SUFFIX}"


def group_tracing_rows(
    table: Table, coordinates: NDArray[np.float64], ignored_rows: NDArray[np.bool_] | None = None
) -> dict[str, dict[int, list[int]]]:
    """Group the valid rows of a tracings table by video and frame, and report empty cells.

    Args:
        table: A `VolumeTracings.csv` table of N rows.
        coordinates: (N, K) coordinates of each row, NaN where a cell is empty or invalid.
        ignored_rows: (N,) mask of the rows whose empty or non-numeric cells are not reported.

    Returns:
        Row indices in table order, by normalized video name and then by frame index.
    """
    frame_indices = table.parse_integers("Frame", ignored_rows)
    for row in table.find_incomplete_rows():
        if ignored_rows is None or not ignored_rows[row]:
            table.report_problem(
                row, "a required cell is empty; enter its value or remove the tracing"
            )

    is_valid = ~np.isnan(frame_indices) & ~np.isnan(coordinates).any(axis=1)
    valid_rows = np.flatnonzero(is_valid)
    valid_frames = frame_indices[valid_rows].astype(int)
    names = table.get_column("FileName")
    video_keys = {name: normalize_video_name(name) for name in set(names)}
    rows_by_video: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row, frame in zip(valid_rows.tolist(), valid_frames.tolist(), strict=True):
        rows_by_video[video_keys[names[row]]][frame].append(row)
    return dict(rows_by_video)


def create_recording(view: str, path: Path, outlines: Mapping[int, contours.Points]) -> Recording:
    """Create a recording whose ED frame has the largest outline and ES frame the smallest.

    Area is used because neither row order nor frame index identifies the phase.

    Args:
        view: The view name, such as `A4C`.
        path: The video file.
        outlines: (N, 2) cavity outlines as (x, y) in pixels, by frame index. With fewer than
            two, ED and ES are None.
    """
    ed_frame = es_frame = None
    if len(outlines) > 1:
        frames_by_area = sorted(outlines, key=lambda frame: contours.compute_area(outlines[frame]))
        ed_frame = frames_by_area[-1]
        es_frame = frames_by_area[0]
    masks = {frame: Outline(points) for frame, points in outlines.items()}
    return Recording(view, (path,), ed=ed_frame, es=es_frame, masks=masks)
