"""Polygon and polyline geometry. Points are (x, y), with pixel centers at integer coordinates."""

from typing import cast

import contourpy
import cv2
import numpy as np
from numpy.typing import NDArray
from skimage.draw import polygon

Points = NDArray[np.float64]  # (N, 2)


def convert_chords_to_outline(chords: NDArray[np.float64]) -> Points:
    """Convert (N, 2, 2) chords to a (2N, 2) outline: first endpoints, then second ones reversed."""
    return np.concatenate([chords[:, 0], chords[::-1, 1]])


def compute_area(outline: Points) -> float:
    """Compute the area that an (N, 2) outline encloses, with the shoelace formula."""
    x, y = (outline - outline[0]).T  # relative to the first point, the closing term is 0
    return abs(float(x[:-1] @ y[1:] - x[1:] @ y[:-1])) / 2


def fill_outline(outline: Points, shape: tuple[int, int]) -> NDArray[np.uint8]:
    """Rasterize an outline as EchoNet does: round to integer pixels, fill, and clip to the image.

    Args:
        outline: (N, 2) vertices in pixels.
        shape: Image shape (H, W).

    Returns:
        (H, W) mask that is 1 inside the outline.
    """
    mask = np.zeros(shape, np.uint8)
    x, y = np.rint(outline).T
    mask[polygon(y, x, shape)] = 1
    return mask


def trace_outline(mask: NDArray[np.bool_]) -> Points:
    """Trace the outer contour of a mask, half a pixel outside the centers of its edge pixels.

    Args:
        mask: (H, W) mask with one 8-connected component.

    Returns:
        (N, 2) closed outline in pixels. It starts and ends at the rightmost of its bottom points.
    """
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    # Trace the background, so that diagonally adjacent foreground pixels stay connected.
    background = np.ones((height + 2, width + 2))
    background[1:-1, 1:-1] -= mask[y : y + height, x : x + width]
    lines = cast(list[Points], contourpy.contour_generator(z=background).lines(0.5))
    outline = max(lines, key=compute_area)[:0:-1] + np.array([x - 1, y - 1])
    start_index = np.argmax(outline @ (1, 4 * width))  # largest y, with ties broken by largest x
    return np.concatenate([outline[start_index:], outline[: start_index + 1]])


def compute_arc_lengths(path: Points) -> NDArray[np.float64]:
    """Compute the (N,) cumulative arc length at each point of an (N, 2) path, starting at 0."""
    return np.concatenate([[0], np.hypot(*(path[1:] - path[:-1]).T).cumsum()])


def interpolate_path(path: Points, fractions: NDArray[np.float64]) -> Points:
    """Interpolate an (N, 2) path at (M,) fractions of its arc length, giving (M, 2) points."""
    arc_lengths = compute_arc_lengths(path)
    distances = fractions * arc_lengths[-1]
    return np.array([np.interp(distances, arc_lengths, coordinates) for coordinates in path.T]).T


def find_line_intersections(
    outline: Points, origin: Points, direction: Points
) -> NDArray[np.float64]:
    """Intersect a line with a closed outline.

    Args:
        outline: (N, 2) vertices.
        origin: (2,) point on the line.
        direction: (2,) unit vector along the line.

    Returns:
        Signed distances of the intersections from `origin`, in ascending order.
    """
    relative_outline = outline - origin
    positions = relative_outline @ direction
    normal_offsets = relative_outline @ (direction[::-1] * (1, -1))
    is_crossing = (normal_offsets <= 0) != np.roll(normal_offsets <= 0, -1)
    start_offsets = normal_offsets[is_crossing]
    end_offsets = np.roll(normal_offsets, -1)[is_crossing]
    steps = (np.roll(positions, -1) - positions)[is_crossing]
    return np.sort(positions[is_crossing] + steps * start_offsets / (start_offsets - end_offsets))


def compute_affine(source: Points, target: Points) -> NDArray[np.float64]:
    """Compute the (2, 3) affine matrix that maps (3, 2) `source` points to `target` points."""
    return target.T @ np.linalg.inv(np.vstack([source.T, np.ones(3)]))


def apply_affine(points: Points, affine: NDArray[np.float64]) -> Points:
    """Transform (..., 2) points by a (2, 3) affine matrix."""
    return points @ affine[:, :2].T + affine[:, 2]


def apply_inverse_affine(points: Points, affine: NDArray[np.float64]) -> Points:
    """Transform (..., 2) points by the inverse of a (2, 3) affine matrix."""
    return (points - affine[:, 2]) @ np.linalg.inv(affine[:, :2]).T
