"""Overlap and connected components of binary masks."""

import cv2
import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
LabelMap = NDArray[np.uint8]  # (H, W) values of the next three, and 0 for background
CAVITY = 1
WALL = 2
ATRIUM = 3

MIN_PIXEL_COUNT = 25  # rounding error dominates the outline of a smaller mask
MIN_COMPONENT_FRACTION = 0.9  # of a mask's pixels that must be in its largest component


class MeasurementError(Exception):
    """A mask cannot be measured. The message is shown to the user in the `reason` column."""


def compute_dice(predicted: Mask, target: Mask) -> float:
    """Compute the Dice score, 2TP / (2TP + FP + FN). An empty prediction always scores 0."""
    total_area = int(np.count_nonzero(predicted) + np.count_nonzero(target))
    return 2 * int(np.count_nonzero(predicted & target)) / max(total_area, 1)


def find_foreground_pixels(mask: Mask) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the rows and columns that `mask.nonzero()` returns, several times faster."""
    return np.divmod(np.flatnonzero(mask), mask.shape[1])


def get_largest_component(mask: Mask) -> Mask:
    """Return the largest 8-connected component of an (H, W) mask, which may be empty."""
    pixels = mask.astype(np.uint8)
    left, top, width, height = cv2.boundingRect(pixels)
    # Most masks have one component, which is several times faster to verify in its bounding box.
    if not width or cv2.connectedComponents(pixels[top : top + height, left : left + width])[0] < 3:
        return mask
    labels = cv2.connectedComponents(pixels)[1]
    return labels == np.bincount(labels[mask]).argmax()


def get_dominant_component(mask: Mask) -> Mask:
    """Return the largest component of an (H, W) mask, provided that it represents the mask.

    Raises:
        MeasurementError: If the component has less than `MIN_COMPONENT_FRACTION` of the mask's
            pixels, or fewer than `MIN_PIXEL_COUNT` pixels.
    """
    component = get_largest_component(mask)
    component_area = np.count_nonzero(component)
    total_area = np.count_nonzero(mask)
    if component_area < MIN_COMPONENT_FRACTION * total_area:
        # Stored predictions are compared with this exact text.
        raise MeasurementError(
            f"the mask is fragmented (its largest piece is {component_area / total_area:.0%})"
        )
    if component_area == 0:
        raise MeasurementError("the mask is empty")
    if component_area < MIN_PIXEL_COUNT:
        raise MeasurementError(
            f"the mask is nearly empty ({component_area} pixels, minimum {MIN_PIXEL_COUNT})"
        )
    return component
