"""Linear measurements of the ventricle: septum (IVS), cavity (LVID) and posterior wall (LVPW)."""

import numpy as np
from numpy.typing import NDArray

from echo_lightning.cardiac import contours
from echo_lightning.cardiac.contours import Points
from echo_lightning.cardiac.masks import Mask, MeasurementError, get_dominant_component
from echo_lightning.cardiac.volumes import Cavity

# (3, 2, 2): both endpoints of each of `CALIPER_NAMES`, as (x, y) in pixels, ordered from the
# septum to the posterior wall. An endpoint is NaN if it is unknown, and infinite if it is known to
# be outside the image.
Calipers = NDArray[np.float64]
CALIPER_NAMES = ("ivs", "lvid", "lvpw")
LANDMARK_NAMES = ("ivs_top", "ivs_bottom", "lvpw_top", "lvpw_bottom")
ENDPOINT_LANDMARKS = np.array([0, 1, 1, 2, 2, 3])  # landmark index of each of the six endpoints
MEASUREMENT_LEVEL = 1 / 3  # fraction of the long axis from the base, used by `from_masks`


def from_landmarks(points: Points) -> Calipers:
    """Convert (4, 2) points in the order of `LANDMARK_NAMES` to (3, 2, 2) calipers."""
    return points[ENDPOINT_LANDMARKS].reshape(3, 2, 2)


def to_landmarks(calipers: Calipers) -> Points:
    """Convert (3, 2, 2) calipers to (4, 2) points in the order of `LANDMARK_NAMES`.

    A landmark that two calipers have in common is the mean of their finite endpoints. A landmark
    without a finite endpoint is NaN.
    """
    endpoints = calipers.reshape(6, 2)
    is_finite = np.isfinite(endpoints).all(1)
    counts = np.bincount(ENDPOINT_LANDMARKS, is_finite)
    sums = np.column_stack(
        [
            np.bincount(ENDPOINT_LANDMARKS, np.where(is_finite, coordinates, 0))
            for coordinates in endpoints.T
        ]
    )
    return sums / np.where(counts, counts, np.nan)[:, None]


def find_absent_landmarks(calipers: Calipers) -> NDArray[np.bool_]:
    """Return a (4,) mask of the landmarks that are known to be outside the image."""
    return np.bincount(ENDPOINT_LANDMARKS, np.isinf(calipers).any(2).ravel()) > 0


def compute_lengths(
    calipers: Calipers, spacing: tuple[float, float] | None = None
) -> NDArray[np.float64]:
    """Compute the length of each caliper.

    Args:
        calipers: (3, 2, 2) endpoints in pixels.
        spacing: Pixel spacing (x, y) in mm.

    Returns:
        (3,) lengths in mm, or in pixels without `spacing`. NaN unless both endpoints are finite.
    """
    endpoints = np.where(np.isfinite(calipers), calipers, np.nan)
    return np.linalg.norm((endpoints[:, 1] - endpoints[:, 0]) * (spacing or 1), axis=1)


def compute_lv_mass(ivs: float, lvid: float, lvpw: float) -> float:
    """Compute the LV mass in grams from end-diastolic lengths in mm (Devereux's formula)."""
    return 0.8 * 1.04 * ((ivs + lvid + lvpw) ** 3 - lvid**3) / 1000 + 0.6


def compute_relative_wall_thickness(lvid: float, lvpw: float) -> float:
    """Compute 2 × `lvpw` / `lvid`, or NaN if `lvid` is 0."""
    return 2 * lvpw / lvid if lvid else np.nan


def from_masks(cavity: Mask, wall: Mask, spacing: tuple[float, float] | None = None) -> Calipers:
    """Derive calipers along the line perpendicular to the long axis at `MEASUREMENT_LEVEL`.

    Args:
        cavity: (H, W) mask of the cavity.
        wall: (H, W) mask of the myocardium.
        spacing: Pixel spacing (x, y) in mm.

    Returns:
        (3, 2, 2) calipers in pixels, ordered from the left or the top of the image. The outer
        endpoint of a wall that is thinner than one pixel is NaN.

    Raises:
        MeasurementError: If a mask is empty or fragmented, or the long axis is outside the cavity.
    """
    geometry = Cavity.from_mask(cavity, spacing)
    long_axis = geometry.apex - geometry.base
    center = geometry.base + MEASUREMENT_LEVEL * long_axis
    direction = long_axis[::-1] * (1, -1) / geometry.length
    direction *= np.sign(direction[np.abs(direction).argmax()])  # rightward or downward

    def find_edge_offsets(mask: Mask) -> NDArray[np.float64]:
        """Return the signed distances from `center` to the nearest edge in both directions."""
        outline = contours.trace_outline(get_dominant_component(mask)) * geometry.spacing
        offsets = contours.find_line_intersections(outline, center, direction)
        if not (offsets < 0).any() or not (offsets > 0).any():
            raise MeasurementError("the long axis passes outside the cavity")
        return np.array([offsets[offsets < 0][-1], offsets[offsets > 0][0]])

    inner_offsets = find_edge_offsets(cavity)
    outer_offsets = find_edge_offsets(cavity | wall)
    outer_offsets[np.abs(outer_offsets - inner_offsets) < min(geometry.spacing)] = np.nan
    landmark_offsets = [outer_offsets[0], *inner_offsets, outer_offsets[1]]
    return from_landmarks((center + np.outer(landmark_offsets, direction)) / geometry.spacing)
