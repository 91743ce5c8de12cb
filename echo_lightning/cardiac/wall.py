"""The ventricular wall in an apical view: its endocardial boundary and its seven segments.

The wall mask is an inverted U. A "side" is its left or right half, from the base to the apex.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d

from echo_lightning.cardiac import contours
from echo_lightning.cardiac.contours import Points
from echo_lightning.cardiac.masks import (
    MIN_COMPONENT_FRACTION,
    Mask,
    MeasurementError,
    find_foreground_pixels,
    get_dominant_component,
)

# Segments are numbered from the base on the image's left, over the apex, to the base on its right.
SEGMENT_NAMES = {
    1: "basal septal",
    2: "mid septal",
    3: "apical septal",
    4: "apical cap",
    5: "apical lateral",
    6: "mid lateral",
    7: "basal lateral",
}
SEGMENT_COUNT = len(SEGMENT_NAMES)
APICAL_CAP = 4
SEGMENTS = (1, 2, 3, 5, 6, 7)  # the measured segments; the apical cap has little inward motion
SEGMENT_RATIOS = (
    2.0,
    2.0,
    1.0,
    2.0,
)  # relative lengths of the basal, mid, apical and cap parts of a side

POINTS_PER_SIDE = 70  # ten for each seventh of a side
SMOOTHING_SIGMA = 2.0  # in points
BASAL_CORNER_ANGLE = np.radians(45)
CORNER_SEARCH_POINT_COUNT = 40
MAX_CORNER_SEARCH_FRACTION = 0.25  # of the concavity's arc length
APEX_DISTANCE_FRACTION = 0.97  # of the maximum distance from the base
NOISE_AREA_FRACTION = 0.01  # of the wall's pixels; a smaller component is noise
NEIGHBORHOOD_RADIUS = 0.08  # around the largest component, relative to the larger image dimension
MIN_CONCAVITY_POINT_COUNT = 10
MIN_DEPTH_RATIO = 0.4  # cavity depth divided by the width of its opening
MIN_SIDE_LENGTH_RATIO = 0.6  # shorter side divided by longer side


def clean_mask(mask: Mask) -> Mask:
    """Apply a 3×3 morphological opening to an (H, W) wall mask, and remove small components.

    A component is removed if it has under 1% of the pixels, or under 10% if it is far from the
    largest component. Any other may be part of the wall: removing it would make a fragmented wall
    appear complete.
    """
    opened = cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
    label_count, labels = cv2.connectedComponents(opened)
    if label_count <= 2:  # the background and at most one component
        return opened > 0
    area_fractions = np.bincount(labels[opened > 0]) / np.count_nonzero(opened)
    is_outside_largest = labels != area_fractions.argmax()
    distances = cv2.distanceTransform(is_outside_largest.astype(np.uint8), cv2.DIST_L2, 3)
    nearby_labels = labels[distances < NEIGHBORHOOD_RADIUS * max(mask.shape)]
    is_nearby = np.isin(np.arange(label_count), nearby_labels)
    min_fractions = np.where(is_nearby, NOISE_AREA_FRACTION, 1 - MIN_COMPONENT_FRACTION)
    return np.isin(labels, np.flatnonzero(area_fractions >= min_fractions))


def compute_segment_intervals(ratios: Sequence[float] = SEGMENT_RATIOS) -> NDArray[np.float64]:
    """Compute where the basal, mid and apical segments of a side start and end.

    Args:
        ratios: Relative lengths of the basal, mid, apical and cap parts of a side.

    Returns:
        (3, 2) fractions of the side's length, from 0 at the base to 1 at the apex.
    """
    edges = np.cumsum([0, *ratios]) / sum(ratios)
    return np.column_stack([edges[:3], edges[1:4]])


@dataclass(frozen=True, eq=False)
class Wall:
    """The wall in one frame. Points are (x, y) in mm, or in pixels if uncalibrated.

    Attributes:
        mask: (H, W) largest component of the wall mask.
        left: (POINTS_PER_SIDE + 1, 2) endocardial boundary of the left side, from base to apex.
        right: The same for the right side.
        spacing: Pixel spacing (x, y) by which the points were scaled.
    """

    mask: Mask
    left: Points
    right: Points
    spacing: tuple[float, float]

    @classmethod
    def from_mask(cls, mask: Mask, spacing: tuple[float, float] | None = None) -> "Wall":
        """Find the endocardial boundary and split it at the apex.

        Args:
            mask: (H, W) mask of the wall.
            spacing: Pixel spacing (x, y) in mm.

        Raises:
            MeasurementError: If the mask is not a connected, approximately symmetric U.
        """
        spacing = spacing or (1.0, 1.0)
        component = get_dominant_component(mask)
        if np.count_nonzero(component) <= (1 - NOISE_AREA_FRACTION) * np.count_nonzero(mask):
            raise MeasurementError("the wall has a gap")
        boundary = _find_endocardial_boundary(contours.trace_outline(component) * spacing)
        starts_on_left = boundary[0, 0] < boundary[-1, 0]
        boundary = _smooth_path(boundary if starts_on_left else boundary[::-1])

        left_fraction = _find_apex_fraction(boundary)
        right_fraction = 1 - left_fraction
        shorter, longer = sorted((left_fraction, right_fraction))
        if shorter < MIN_SIDE_LENGTH_RATIO * longer:
            raise MeasurementError(
                f"one side of the wall is only {shorter / longer:.0%} as long as the other"
            )
        fractions = np.linspace(0, 1, POINTS_PER_SIDE + 1)
        left = contours.interpolate_path(boundary, fractions * left_fraction)
        right = contours.interpolate_path(boundary, 1 - fractions * right_fraction)
        return cls(component, left, right, spacing)

    @property
    def boundary(self) -> Points:
        """The endocardial boundary from the left base, over the apex, to the right base."""
        return np.concatenate([self.left, self.right[-2::-1]])

    @cached_property
    def side_lengths(self) -> tuple[float, float]:
        """The arc lengths of `left` and `right`."""
        left_length = contours.compute_arc_lengths(self.left)[-1]
        right_length = contours.compute_arc_lengths(self.right)[-1]
        return left_length, right_length

    @property
    def length(self) -> float:
        """The arc length of `boundary`."""
        return float(sum(self.side_lengths))

    @property
    def cavity_area(self) -> float:
        """The area that `boundary` encloses."""
        return contours.compute_area(self.boundary)

    def sample_segment_points(
        self, count: int, ratios: Sequence[float] = SEGMENT_RATIOS
    ) -> NDArray[np.float64]:
        """Sample evenly spaced boundary points on each segment.

        Args:
            count: Number of points per segment.
            ratios: Relative lengths of the basal, mid, apical and cap parts of a side.

        Returns:
            (6, count, 2) points in the order of `SEGMENTS`. Within a segment, from base to apex.
        """
        starts, ends = compute_segment_intervals(ratios).T[..., None]
        fractions = (starts + (ends - starts) * (np.arange(count) + 0.5) / count).ravel()
        left_points = contours.interpolate_path(self.left, fractions).reshape(3, count, 2)
        right_points = contours.interpolate_path(self.right, fractions).reshape(3, count, 2)
        return np.concatenate([left_points, right_points[::-1]])

    def compute_segment_labels(self, ratios: Sequence[float] = SEGMENT_RATIOS) -> NDArray[np.uint8]:
        """Label each wall pixel with the segment of its nearest boundary point.

        Args:
            ratios: Relative lengths of the basal, mid, apical and cap parts of a side.

        Returns:
            (H, W) segment numbers from 1 to 7, and 0 outside the wall.
        """
        fractions = (np.arange(POINTS_PER_SIDE) + 0.5) / POINTS_PER_SIDE
        left_labels = 1 + compute_segment_intervals(ratios)[:, 1].searchsorted(fractions)
        point_labels = np.concatenate([left_labels, SEGMENT_COUNT + 1 - left_labels])
        boundary_points = np.concatenate(
            [contours.interpolate_path(path, fractions) for path in (self.left, self.right)]
        )
        # The point p nearest to a pixel x maximizes x·p − p·p/2, which is one matrix product in
        # homogeneous coordinates. After centering, float32 is sufficiently precise.
        center = boundary_points.mean(0)
        centered_points = boundary_points - center
        weights = np.vstack([centered_points.T, -(centered_points**2).sum(1) / 2])
        rows, columns = find_foreground_pixels(self.mask)
        pixels = np.ones((len(rows), 3), np.float32)
        pixels[:, :2] = np.column_stack([columns, rows]) * self.spacing - center
        nearest_indices = (pixels @ weights.astype(np.float32)).argmax(1)

        labels = np.zeros(self.mask.shape, np.uint8)
        labels[rows, columns] = point_labels[nearest_indices]
        return labels


def _find_largest_concavity(outline: Points) -> Points:
    """Return the arc of a closed outline that encloses the largest area with a convex hull edge."""
    hull_indices = cv2.convexHull(outline.astype(np.float32), returnPoints=False)
    starts = np.sort(hull_indices.ravel()).astype(int)
    ends = np.append(starts[1:], starts[0] + len(outline))
    repeated_outline = np.concatenate([outline, outline])  # so that the last arc can wrap around
    # The shoelace formula for all arcs at once, each closed by its hull edge.
    x, y = repeated_outline.T
    cumulative_terms = np.concatenate([[0], (x[:-1] * y[1:] - x[1:] * y[:-1]).cumsum()])
    closing_terms = x[ends] * y[starts] - x[starts] * y[ends]
    doubled_areas = np.abs(cumulative_terms[ends] - cumulative_terms[starts] + closing_terms)
    largest_index = doubled_areas.argmax()
    return repeated_outline[starts[largest_index] : ends[largest_index] + 1]


def _find_endocardial_boundary(outline: Points) -> Points:
    """Return evenly spaced points on the inner edge of a U-shaped outline, from base to base.

    The convex hull may touch a base at its outer corner. The largest concavity then includes the
    edge across the wall's thickness, which is not endocardium and is trimmed.

    Raises:
        MeasurementError: If the outline has no sufficiently deep concavity.
    """
    concavity = _find_largest_concavity(outline)
    opening = concavity[-1] - concavity[0]
    # The concavity's depth multiplied by the width of its opening.
    scaled_depth = np.abs((concavity - concavity[0]) @ (opening[1], -opening[0])).max()
    is_shallow = scaled_depth <= MIN_DEPTH_RATIO * (opening @ opening)
    if len(concavity) < MIN_CONCAVITY_POINT_COUNT or is_shallow:
        raise MeasurementError("the wall is not a U shape around a cavity")
    wall_thickness = 2 * contours.compute_area(outline) / contours.compute_arc_lengths(outline)[-1]
    concavity_length = contours.compute_arc_lengths(concavity)[-1]
    search_fraction = min(2 * wall_thickness / concavity_length, MAX_CORNER_SEARCH_FRACTION)
    start = _find_basal_corner(concavity, search_fraction)
    end = 1 - _find_basal_corner(concavity[::-1], search_fraction)
    return contours.interpolate_path(concavity, np.linspace(start, end, 2 * POINTS_PER_SIDE))


def _find_basal_corner(concavity: Points, search_fraction: float) -> float:
    """Locate the inner corner of the base at the start of `concavity`.

    The search runs from `search_fraction` of the arc length back to the start. The corner is where
    the path has turned away from the cavity by `BASAL_CORNER_ANGLE`.

    Returns:
        The corner's position as a fraction of the arc length, or 0 if there is no corner.
    """
    fractions = np.linspace(search_fraction, 0, CORNER_SEARCH_POINT_COUNT)
    dx, dy = np.diff(_smooth_path(contours.interpolate_path(concavity, fractions)), axis=0).T
    x, y = (concavity - concavity[0]).T
    orientation = np.sign(x[:-1] @ y[1:] - x[1:] @ y[:-1])  # the sign of the enclosed area
    headings = orientation * np.unwrap(np.arctan2(dy, dx))
    turn_angles = np.maximum.accumulate(headings - np.minimum.accumulate(headings))
    midpoints = (fractions[1:] + fractions[:-1]) / 2
    return float(np.interp(BASAL_CORNER_ANGLE, turn_angles, midpoints, right=0))


def _smooth_path(path: Points) -> Points:
    """Apply a Gaussian filter to an (N, 2) path, keeping its endpoints fixed."""
    return _build_smoothing_matrix(len(path)) @ path


@cache
def _build_smoothing_matrix(point_count: int) -> NDArray[np.float64]:
    """Build a Gaussian filter as a square matrix. Odd reflection keeps both endpoints fixed."""
    radius = round(4 * SMOOTHING_SIGMA)
    padded = np.pad(np.eye(point_count), ((radius, radius), (0, 0)), "reflect", reflect_type="odd")
    return gaussian_filter1d(padded, SMOOTHING_SIGMA, axis=0)[radius:-radius]


def _find_apex_fraction(boundary: Points) -> float:
    """Locate the apex, the point farthest from the center of the base, as a fraction of arc length.

    On a blunt apex the single farthest point varies between frames, which would be measured as
    motion. The result is therefore a weighted mean over points within 3% of the maximum distance.
    """
    distances = np.linalg.norm(boundary - (boundary[0] + boundary[-1]) / 2, axis=1)
    weights = np.maximum(distances - APEX_DISTANCE_FRACTION * distances.max(), 0)
    arc_lengths = contours.compute_arc_lengths(boundary)
    return float(np.average(arc_lengths, weights=weights) / arc_lengths[-1])
