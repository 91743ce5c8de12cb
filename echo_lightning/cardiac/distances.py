"""Distances between the contours of two masks.

They use SciPy's nearest-neighbor search: torchmetrics 1.9 misindexes masks that are not square.
"""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from echo_lightning.cardiac.masks import Mask, find_foreground_pixels

FOUR_NEIGHBORS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


class SurfaceDistances(NamedTuple):
    """Symmetric distances between two contours, in the unit of the pixel spacing.

    Attributes:
        hausdorff: The largest distance from a contour pixel of either mask to the other contour.
        mean: The mean of those distances over both contours (ASSD).
    """

    hausdorff: float
    mean: float


def compute_surface_distances(
    predicted: Mask, target: Mask, spacing: tuple[float, float]
) -> SurfaceDistances:
    """Compute the Hausdorff distance and the mean surface distance of two masks.

    Args:
        predicted: An (H, W) mask.
        target: A mask of the same shape.
        spacing: Pixel spacing (x, y), usually in mm.

    Returns:
        The distances between the centers of contour pixels. If either mask is empty, both are the
        image's diagonal, so that a failure counts as the worst case instead of being omitted.
    """
    if not predicted.any() or not target.any():
        diagonal = float(np.hypot(*np.multiply(target.shape[::-1], spacing)))
        return SurfaceDistances(diagonal, diagonal)
    predicted_points = _find_contour_pixels(predicted) * spacing
    target_points = _find_contour_pixels(target) * spacing
    forward, _ = KDTree(target_points).query(predicted_points)
    backward, _ = KDTree(predicted_points).query(target_points)
    distances = np.concatenate([forward, backward])
    return SurfaceDistances(float(distances.max()), float(distances.mean()))


def _find_contour_pixels(mask: Mask) -> NDArray[np.intp]:
    """Return the (N, 2) (x, y) of the pixels that have a 4-neighbor outside `mask` or the image."""
    interior = cv2.erode(mask.astype(np.uint8), FOUR_NEIGHBORS, borderValue=(0,))
    rows, columns = find_foreground_pixels(mask & (interior == 0))
    return np.column_stack([columns, rows])
