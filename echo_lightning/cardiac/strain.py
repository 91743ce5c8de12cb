"""Longitudinal strain from the length of the endocardium between the mitral hinge points.

A mask's basal corners are its least reliable part: a network rounds them, and a hinge point that
slides along the outline changes the length by the same distance. The hinge points are therefore
constructed as the intersections of both walls with a line fitted to the mitral valve.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d

from echo_lightning.cardiac import contours, temporal
from echo_lightning.cardiac.beats import Beat
from echo_lightning.cardiac.contours import Points
from echo_lightning.cardiac.masks import (
    ATRIUM,
    CAVITY,
    WALL,
    LabelMap,
    MeasurementError,
    get_dominant_component,
)
from echo_lightning.cardiac.volumes import OUTLINE_POINT_COUNT, Cavity

OVERSAMPLING = 4  # of the outline before it is smoothed, so that pixel steps are not aliased
SMOOTHING_SIGMA = 1.5  # in outline points; about 2.5 mm in an adult
# Distances as fractions of the cavity's length.
NEIGHBOR_DISTANCES = np.array([0.03, 0.06])  # outside the outline, where labels are sampled
VALVE_TOLERANCE = 0.04  # scale of the weight of a point's distance from the valve line
CORNER_HEIGHT = 0.06  # above the valve line; below it, each wall is extrapolated
TANGENT_HEIGHT = 0.14  # a wall's direction is measured between `CORNER_HEIGHT` and this
BASAL_FRACTION = 0.35  # without an atrium, the valve is searched in this part of the cavity

VALVE_ANGLE_TOLERANCE = np.radians(20)  # scale of the weight of the outline's angle to the line
VALVE_ITERATION_COUNT = 3
MIN_VALVE_POINT_COUNT = 5
MAX_WALL_SLOPE = 1.0  # of the extrapolation, relative to the valve line's normal


@dataclass(frozen=True, eq=False)
class Endocardium:
    """The cavity's smooth contour in one frame. Points are (x, y), scaled by the pixel spacing.

    Attributes:
        path: (N, 2) points from one hinge point, over the apex, to the other.
        cavity: The closed outline, with the base midway between the hinge points.
    """

    path: Points
    cavity: Cavity

    @classmethod
    def from_labels(
        cls, label_map: LabelMap, spacing: tuple[float, float], valve_normal: Points
    ) -> "Endocardium":
        """Trace the endocardium, in any orientation.

        Args:
            label_map: (H, W) labels. The myocardium and the atrium are optional.
            spacing: Pixel spacing (x, y).
            valve_normal: The result of `estimate_valve_normal` for any frame of the video. It is
                used only if no atrium borders the cavity.

        Raises:
            MeasurementError: If the cavity is empty or fragmented, or has no valve.
        """
        outline = trace_smooth_outline(label_map == CAVITY, spacing)
        normals = _compute_normals(outline)
        size = float(np.ptp(outline @ valve_normal))
        neighbors = _sample_neighbor_labels(label_map, outline / spacing, size * normals / spacing)
        is_valve = _select_valve_points(outline, normals, neighbors, valve_normal)
        origin, normal = _fit_valve_line(outline, normals, is_valve, size)
        path = _cut_at_valve(outline, origin, normal)
        base = (path[0] + path[-1]) / 2
        return cls(path, Cavity.from_outline(outline, base, spacing))

    @property
    def length(self) -> float:
        """The arc length of `path`."""
        return float(contours.compute_arc_lengths(self.path)[-1])


def trace_smooth_outline(mask: NDArray[np.bool_], spacing: tuple[float, float]) -> Points:
    """Trace an (H, W) mask as (OUTLINE_POINT_COUNT, 2) points without pixel steps.

    Raises:
        MeasurementError: If the mask is empty or fragmented.
    """
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    component = get_dominant_component(mask[y : y + max(height, 1), x : x + max(width, 1)])
    # Several times faster than `contours.trace_outline`, but through the edge pixels' centers.
    (pixels, *_), _ = cv2.findContours(
        component.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=(x, y)
    )
    contour = np.concatenate([pixels[:, 0], pixels[:1, 0]]) * np.array(spacing, float)
    point_count = OVERSAMPLING * OUTLINE_POINT_COUNT
    points = contours.interpolate_path(contour, np.arange(point_count) / point_count)
    outline = _build_outline_filter() @ points
    # On average, those centers are half a pixel inside the edge along the nearest image axis.
    normals = _compute_normals(outline)
    return outline + normals * np.maximum(*np.abs(normals * spacing).T)[:, None] / 2


def estimate_valve_normal(cavity: Cavity) -> Points:
    """Return the outward unit normal of the outline of `cavity` around its base."""
    base_index = np.linalg.norm(cavity.outline - cavity.base, axis=1).argmin()
    indices = base_index + np.arange(-MIN_VALVE_POINT_COUNT, MIN_VALVE_POINT_COUNT + 1)
    normal = _compute_normals(cavity.outline).take(indices, axis=0, mode="wrap").sum(0)
    return normal / np.linalg.norm(normal)


def compute_strain_curve(
    lengths: NDArray[np.float64], beats: Sequence[Beat], fps: float | None
) -> NDArray[np.float64]:
    """Compute the Lagrangian strain, 100 × (L − L_ED) / L_ED, after smoothing L over time.

    Args:
        lengths: (T,) endocardial lengths, with NaN for invalid or absent masks.
        beats: The beats. Between two beats, L_ED is interpolated.
        fps: Frames per second.

    Returns:
        (T,) strain in percent. It is NaN where `lengths` is, or everywhere without a valid ED.
    """
    frames = np.flatnonzero(~np.isnan(lengths))
    smoothed = lengths.copy()
    if len(frames) >= temporal.MIN_FRAME_COUNT:
        smoothed[frames] = temporal.build_smoothing_matrix(frames, fps) @ lengths[frames]
    ed_lengths = {frame: smoothed[beat.ed] for beat in beats for frame in beat}
    return 100 * (smoothed / interpolate_frames(ed_lengths, len(lengths)) - 1)


def interpolate_frames(values: Mapping[int, float], frame_count: int) -> NDArray[np.float64]:
    """Interpolate `values` by frame index linearly, ignoring NaN, to a (frame_count,) curve."""
    frames = sorted(frame for frame, value in values.items() if not np.isnan(value))
    if not frames:
        return np.full(frame_count, np.nan)
    return np.interp(np.arange(frame_count), frames, [values[frame] for frame in frames])


@cache
def _build_outline_filter() -> NDArray[np.float64]:
    """Build the matrix that smooths and decimates an oversampled closed outline.

    A Gaussian filter G shrinks a curved outline, and more so at ES. 2G − G² does not.
    """
    identity = np.eye(OVERSAMPLING * OUTLINE_POINT_COUNT)
    gaussian = gaussian_filter1d(identity, OVERSAMPLING * SMOOTHING_SIGMA, mode="wrap")
    return gaussian[::OVERSAMPLING] @ (2 * identity - gaussian)


def _compute_normals(outline: Points) -> Points:
    """Compute the (N, 2) outward unit normals of a closed outline."""
    padded = np.concatenate([outline[-1:], outline, outline[:1]])
    normals = (padded[2:] - padded[:-2])[:, ::-1] * (1, -1)
    orientation = np.sign(np.vdot(normals, outline))  # the sign of the enclosed area
    return normals * (orientation / np.maximum(np.hypot(*normals.T), 1e-9))[:, None]


def _sample_neighbor_labels(label_map: LabelMap, points: Points, vectors: Points) -> LabelMap:
    """Return the (2, N) labels at `NEIGHBOR_DISTANCES` times `vectors` from (N, 2) pixels."""
    x, y = np.rint(points + NEIGHBOR_DISTANCES[:, None, None] * vectors).astype(int).T
    return label_map.take(np.ravel_multi_index((y.T, x.T), label_map.shape, mode="clip"))


def _select_valve_points(
    outline: Points, normals: Points, neighbors: LabelMap, valve_normal: Points
) -> NDArray[np.bool_]:
    """Select the outline points that border the atrium, or else the basal ones without a wall."""
    is_wall = (neighbors == WALL).any(0)
    is_valve = (neighbors == ATRIUM).any(0) & ~is_wall
    if np.count_nonzero(is_valve) >= MIN_VALVE_POINT_COUNT:
        return is_valve
    depths = outline @ valve_normal
    is_valve = depths > depths.max() - BASAL_FRACTION * np.ptp(depths)
    is_valve &= normals @ valve_normal > np.cos(2 * VALVE_ANGLE_TOLERANCE)
    if np.count_nonzero(is_valve & ~is_wall) >= MIN_VALVE_POINT_COUNT:
        return is_valve & ~is_wall
    if np.count_nonzero(is_valve) < MIN_VALVE_POINT_COUNT:
        raise MeasurementError("the mitral valve was not found")
    return is_valve


def _fit_valve_line(
    outline: Points, normals: Points, is_valve: NDArray[np.bool_], size: float
) -> tuple[Points, Points]:
    """Fit a line by iteratively reweighted least squares, starting from the points `is_valve`.

    The weights exclude rounded corners. They also make the line independent of the exact initial
    points, so that it does not move when a neighboring label flickers.

    Returns:
        A point on the line, and its unit normal that points out of the cavity.
    """
    origin = outline[is_valve].mean(0)
    normal = normals[is_valve].sum(0)
    normal /= max(np.hypot(*normal), 1e-9)
    for _ in range(VALVE_ITERATION_COUNT):
        distances = (outline - origin) @ normal / (VALVE_TOLERANCE * size)
        squared_angles = 2 * (1 - normals @ normal) / VALVE_ANGLE_TOLERANCE**2
        weights = np.exp(-(distances**2) - squared_angles) + 1e-12
        origin = weights @ outline / weights.sum()
        tangent = normal[::-1] * (1, -1)
        centered = outline - origin
        positions = centered @ tangent
        slope = (weights * positions) @ (centered @ normal) / (weights @ positions**2 + 1e-12)
        normal = (normal - slope * tangent) / np.hypot(1, slope)
    return origin, normal


def _cut_at_valve(outline: Points, origin: Points, normal: Points) -> Points:
    """Return the part of `outline` above the valve line, with both walls extended to that line."""
    heights = (origin - outline) @ normal
    apex_index = int(heights.argmax())
    if heights.min() >= CORNER_HEIGHT * heights[apex_index] or heights[apex_index] <= 0:
        raise MeasurementError("the mitral valve was not found")
    # Both walls run from the apex, in opposite directions around the outline.
    steps = np.arange(len(outline))
    first_wall, second_wall = (
        _extend_wall(outline[indices], heights[indices], normal)
        for indices in ((apex_index + sign * steps) % len(outline) for sign in (1, -1))
    )
    return np.concatenate([first_wall[::-1], second_wall[1:]])


def _extend_wall(points: Points, heights: NDArray[np.float64], normal: Points) -> Points:
    """Follow `points` from the apex to `CORNER_HEIGHT`, and then straight to the valve line."""

    def find_crossing(height: float) -> tuple[int, Points]:
        index = int((heights <= height).argmax())
        fraction = (height - heights[index]) / (heights[index - 1] - heights[index])
        return index, points[index] + fraction * (points[index - 1] - points[index])

    corner_height = CORNER_HEIGHT * heights[0]
    tangent_height = TANGENT_HEIGHT * heights[0]
    corner_index, corner = find_crossing(corner_height)
    _, upper_point = find_crossing(tangent_height)
    tangent = normal[::-1] * (1, -1)
    slope = (corner - upper_point) @ tangent / (tangent_height - corner_height)
    slope = min(max(slope, -MAX_WALL_SLOPE), MAX_WALL_SLOPE)
    hinge = corner + corner_height * (normal + slope * tangent)
    return np.concatenate([points[:corner_index], [corner, hinge]])
