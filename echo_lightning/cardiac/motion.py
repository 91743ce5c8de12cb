"""Motion of each wall segment over one beat, relative to the beat's first frame."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from echo_lightning.cardiac.masks import Mask, MeasurementError, find_foreground_pixels
from echo_lightning.cardiac.wall import SEGMENT_COUNT, SEGMENT_RATIOS, SEGMENTS, Wall

Normalization = Literal["echo", "length", "none"]
SegmentSignal = NDArray[np.float64]  # (T, 6), in the order of `SEGMENTS`
FEATURE_GROUPS = (
    "boundary",
    "centre",
    "area",
)  # prefixes of the feature columns in predictions.csv
POINTS_PER_SEGMENT = 5

# A smaller relative change of the cavity area is drift or noise.
MIN_CAVITY_AREA_CHANGE = 0.03
# Physiological limits on boundary lengths, which are relative to the first frame.
BOUNDARY_LENGTH_RANGE = (0.5, 1.3)
MAX_SIDE_LENGTH_RATIO = 1.3  # between the left and right sides
MAX_SIDE_LENGTH_JUMP = 0.1  # between a frame and both adjacent frames
MIN_JUMP_CHECK_FRAME_COUNT = 8  # with fewer frames, adjacent frames differ too much in phase


@dataclass(frozen=True, eq=False)
class Motion:
    """Per-segment motion signals. Displacements are L1 distances in mm, or pixels if uncalibrated.

    Attributes:
        walls: The wall in each of the T frames.
        segment_labels: (T, H, W) segment number of each pixel, and 0 outside the wall.
        boundary_displacement: (T, 6) mean displacement of each segment's boundary points.
        centroid_displacement: (T, 6) displacement of each segment's centroid.
        segment_area: (T, 6) area of each segment in pixels.
        overlap_area: (T, 6) area in pixels of each segment's intersection with itself in frame 0.
    """

    walls: list[Wall]
    segment_labels: NDArray[np.uint8]
    boundary_displacement: SegmentSignal
    centroid_displacement: SegmentSignal
    segment_area: SegmentSignal
    overlap_area: SegmentSignal

    @classmethod
    def of(
        cls,
        masks: Iterable[Mask],
        spacing: tuple[float, float] | None = None,
        points_per_segment: int = POINTS_PER_SEGMENT,
        ratios: Sequence[float] = SEGMENT_RATIOS,
    ) -> "Motion":
        """Measure the wall motion in one beat.

        Args:
            masks: (T, H, W) masks of the wall in an apical view.
            spacing: Pixel spacing (x, y) in mm.
            points_per_segment: Number of boundary points to track on each segment.
            ratios: Relative lengths of the basal, mid, apical and cap parts of each side.

        Raises:
            MeasurementError: If the wall does not move, or if any mask is invalid. An invalid
                frame cannot be skipped, because it may be the frame of peak displacement.
        """
        walls = [_create_wall(mask, spacing, index) for index, mask in enumerate(masks)]
        _validate_beat(walls)
        # (T, 6, points_per_segment, 2)
        tracks = np.stack(
            [wall.sample_segment_points(points_per_segment, ratios) for wall in walls]
        )
        boundary_displacement = np.abs(tracks - tracks[0]).sum(3).mean(2)

        labels = np.stack([wall.compute_segment_labels(ratios) for wall in walls])
        sums = [_compute_segment_sums(frame_labels, labels[0]) for frame_labels in labels]
        segment_area, overlap_area, x_sums, y_sums = np.stack(sums, axis=1)
        if not segment_area.all():
            frame_index, segment_index = np.argwhere(segment_area == 0)[0]
            raise MeasurementError(
                f"frame {frame_index}: segment {SEGMENTS[segment_index]} has no pixels"
            )
        centroids = np.stack([x_sums, y_sums], axis=2) / segment_area[..., None] * walls[0].spacing
        centroid_displacement = np.abs(centroids - centroids[0]).sum(2)
        return cls(
            walls, labels, boundary_displacement, centroid_displacement, segment_area, overlap_area
        )

    @property
    def peak_displacement_percent(self) -> float:
        """The mean peak displacement of the segments, in percent of the boundary length."""
        return float(100 * self.boundary_displacement.max(0).mean() / self.walls[0].length)

    @property
    def fractional_area_change(self) -> float:
        """The range of the cavity area as a fraction of its maximum."""
        areas = [wall.cavity_area for wall in self.walls]
        return 1 - min(areas) / max(areas)

    @property
    def least_mobile(self) -> int:
        """The number of the segment with the smallest peak boundary displacement."""
        return SEGMENTS[self.boundary_displacement.max(0).argmin()]

    def features(self, normalization: Normalization = "echo") -> NDArray[np.float64]:
        """Compute the motion features of each segment.

        Args:
            normalization: The divisor of the two displacements. `echo` is their maximum over the
                segments, which hides global hypokinesis; `length` is the boundary length; `none`
                leaves them unscaled.

        Returns:
            (3, 6) features, indexed by `FEATURE_GROUPS` and `SEGMENTS`: peak boundary displacement,
            peak centroid displacement, and minimum overlap fraction (larger for less motion).
        """
        peaks = np.stack([self.boundary_displacement.max(0), self.centroid_displacement.max(0)])
        if normalization == "echo":
            peaks /= np.maximum(peaks.max(1, keepdims=True), 1e-9)
        elif normalization == "length":
            peaks /= self.walls[0].length
        return np.vstack([peaks, self.overlap_area.min(0) / self.overlap_area[0]])


def _create_wall(mask: Mask, spacing: tuple[float, float] | None, frame_index: int) -> Wall:
    """Call `Wall.from_mask`, adding `frame_index` to the message of any `MeasurementError`."""
    try:
        return Wall.from_mask(mask, spacing)
    except MeasurementError as error:
        raise MeasurementError(f"frame {frame_index}: {error}") from error


def _validate_beat(walls: list[Wall]) -> None:
    """Raise `MeasurementError` unless the walls change as they do in a heartbeat."""
    if len(walls) < 2:
        raise MeasurementError(f"wall motion requires at least 2 frames, got {len(walls)}")
    _validate_side_lengths(np.array([wall.side_lengths for wall in walls]))
    areas = np.array([wall.cavity_area for wall in walls])
    if np.ptp(areas) < MIN_CAVITY_AREA_CHANGE * areas.max():
        raise MeasurementError(
            "the wall does not move inward (the cavity area changes by less than "
            f"{MIN_CAVITY_AREA_CHANGE:.0%}), so the video may be frozen"
        )


def _validate_side_lengths(side_lengths: NDArray[np.float64]) -> None:
    """Raise `MeasurementError` if the (T, 2) left and right boundary lengths change implausibly.

    This detects an incomplete mask that is still U-shaped.
    """
    relative_totals = side_lengths.sum(1) / side_lengths[0].sum()
    relative_lengths = side_lengths / side_lengths[0]
    is_invalid = (
        (relative_totals < BOUNDARY_LENGTH_RANGE[0])
        | (relative_totals > BOUNDARY_LENGTH_RANGE[1])
        | (relative_lengths.max(1) > MAX_SIDE_LENGTH_RATIO * relative_lengths.min(1))
    )
    if len(side_lengths) >= MIN_JUMP_CHECK_FRAME_COUNT:
        current = relative_lengths[1:-1]
        adjacent = np.stack([relative_lengths[:-2], relative_lengths[2:]])
        jumps = np.maximum(adjacent.min(0) - current, current - adjacent.max(0))
        is_invalid[1:-1] |= (jumps > MAX_SIDE_LENGTH_JUMP).any(1)
    if is_invalid.any():
        frame_index = is_invalid.argmax()
        left, right = relative_lengths[frame_index]
        raise MeasurementError(
            f"frame {frame_index}: the left and right walls are {left:.0%} and {right:.0%} as long "
            "as in frame 0, so a mask is invalid"
        )


def _compute_segment_sums(
    labels: NDArray[np.uint8], reference_labels: NDArray[np.uint8]
) -> NDArray[np.float64]:
    """Sum over the pixels of each segment in the (H, W) `labels`.

    Returns:
        (4, 6) array whose rows are the area, the area of overlap with the same segment in
        `reference_labels`, the sum of x, and the sum of y.
    """
    y, x = find_foreground_pixels(labels > 0)
    pixel_labels = labels[y, x]
    is_overlap = pixel_labels == reference_labels[y, x]
    sums = [
        np.bincount(pixel_labels, weights, minlength=SEGMENT_COUNT + 1)
        for weights in (None, is_overlap, x, y)
    ]
    return np.array(sums, float)[:, SEGMENTS]
