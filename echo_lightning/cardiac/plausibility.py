"""Anatomical and physiological limits on measurements.

Each check yields a warning that names the likely cause, or nothing if the measurement is plausible.
"""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from echo_lightning.cardiac import calipers
from echo_lightning.cardiac.beats import Beat
from echo_lightning.cardiac.contours import Points
from echo_lightning.cardiac.volumes import Cavity

# The ranges include children and severe disease: a value outside them is a measurement error.
EF_RANGE = (8, 85)  # percent
LONG_AXIS_RANGE = (20, 140)  # mm
HEART_RATE_RANGE = (20, 250)  # beats per minute
CALIPER_RANGES = {"ivs": (2, 35), "lvid": (10, 100), "lvpw": (2, 35)}  # mm
WALL_TO_CAVITY_RANGE = (0.04, 2)  # wall thickness divided by LVID
MIN_CALIPER_FRACTION = 0.04  # LVID divided by the smaller image dimension
MAX_CALIPER_ANGLE = 45  # degrees between a wall's caliper and the cavity's

MAX_TILT = 60  # degrees between the long axis and the vertical
MIN_ELONGATION = 1.1  # length divided by width; the minimum in the CAMUS tracings is 1.12
APEX_DEPTH_RANGE = (0.05, 0.42)  # of the sector's depth
MIN_CROPPED_APEX_DEPTH = 0.14  # the lower limit if the top of the sector is cropped
MAX_TIP_WIDTH = 0.33  # of the sector's width; a wider top edge has been cropped
MAX_EDGE_FRACTION = 0.25  # of the outline points that may lie on the sector's edge
EDGE_WIDTH = 0.01  # of the smaller image dimension


def check_ef(ef: float) -> Iterator[str]:
    """Check an EF in percent. NaN passes."""
    minimum, maximum = EF_RANGE
    if ef < minimum or ef > maximum:
        yield (
            f"EF {ef:.0f}% is outside {minimum} to {maximum}%, so the measured structure is "
            "probably not a beating ventricle"
        )


def check_heart_rate(beats: Sequence[Beat], fps: float | None) -> Iterator[str]:
    """Check the median ED-to-ED heart rate. Passes without `fps` or with fewer than two beats."""
    if not fps or len(beats) < 2:
        return
    heart_rate = 60 * fps / np.median(np.diff([beat.ed for beat in beats]))
    if not HEART_RATE_RANGE[0] <= heart_rate <= HEART_RATE_RANGE[1]:
        yield (
            f"the heart rate is {heart_rate:.0f} beats per minute, so the frame rate is wrong, or "
            "the motion is probably not a heartbeat"
        )


def check_long_axis(cavity: Cavity, is_calibrated: bool) -> Iterator[str]:
    """Check the direction of an apical view's long axis, and its length if it is in mm."""
    tilt = np.degrees(np.arccos(cavity.direction[1]))
    if tilt > MAX_TILT:
        yield (
            f"the cavity's long axis is {tilt:.0f} degrees from the vertical, so it is probably "
            "not an apical view"
        )
    elif is_calibrated and not LONG_AXIS_RANGE[0] <= cavity.length <= LONG_AXIS_RANGE[1]:
        yield (
            f"the cavity is {cavity.length:.0f} mm long, so the pixel spacing is probably wrong, "
            "or it is not a ventricle"
        )


def check_elongation(ed_cavity: Cavity) -> Iterator[str]:
    """Check that an apical view's cavity is longer than it is wide at end-diastole."""
    if ed_cavity.length < MIN_ELONGATION * ed_cavity.compute_diameters().max():
        yield "the cavity is round, as in a short-axis view, so it is probably not an apical view"


def check_inside_sector(outline: Points, sector_mask: NDArray[np.uint8]) -> Iterator[str]:
    """Check that the cavity lies inside the sector, at the depth expected in an apical view.

    Args:
        outline: (N, 2) evenly spaced points on the cavity's outline, in pixels.
        sector_mask: (H, W), 1 inside the sector.
    """
    _, top, width, depth = cv2.boundingRect(sector_mask)
    margin = max(EDGE_WIDTH * min(sector_mask.shape), 1)
    # In a cropped sector, a model predicts a false apex slightly below the top edge.
    is_cropped = sector_mask[top + depth // 50].sum() > MAX_TIP_WIDTH * width
    min_apex_depth = MIN_CROPPED_APEX_DEPTH if is_cropped else APEX_DEPTH_RANGE[0]
    apex_row = outline[:, 1].min()
    base_row = outline[:, 1].max()
    if apex_row < top + min_apex_depth * depth:
        yield "the cavity reaches the top of the image, so a zoom probably cuts off the apex"
    elif apex_row > top + APEX_DEPTH_RANGE[1] * depth:
        yield "the cavity lies far from the probe, so it is probably not an apical view"
    elif base_row > top + depth - 1 - margin:
        yield "the cavity reaches the bottom of the image, so the depth probably cuts off the base"
    elif np.mean(measure_edge_distances(outline, sector_mask) < 2 * margin) > MAX_EDGE_FRACTION:
        yield "the cavity runs along the sector's edge, so a wall is probably outside the image"


def check_calipers(
    points: Points,
    pixel_size: tuple[float, float],
    is_calibrated: bool,
    sector_mask: NDArray[np.uint8],
) -> Iterator[str]:
    """Check the four landmarks across the ventricle.

    Args:
        points: (4, 2) in pixels, in the order of `calipers.LANDMARK_NAMES`.
        pixel_size: Pixel width and height.
        is_calibrated: Whether `pixel_size` is in mm.
        sector_mask: (H, W), 1 inside the sector.
    """
    cause = "the landmarks were probably not found; check the view"
    vectors = np.diff(points * pixel_size, axis=0)
    lengths = np.linalg.norm(vectors, axis=1)
    for name, length in zip(calipers.CALIPER_NAMES, lengths, strict=True):
        minimum, maximum = CALIPER_RANGES[name]
        if is_calibrated and not minimum <= length <= maximum:
            yield f"{name.upper()} {length:.3g} mm is outside {minimum} to {maximum} mm, so {cause}"
            return
    wall_thicknesses = lengths[[0, 2]]
    lvid = lengths[1]
    is_proportionate = (
        lvid > MIN_CALIPER_FRACTION * min(sector_mask.shape) * min(pixel_size)
        and wall_thicknesses.min() > WALL_TO_CAVITY_RANGE[0] * lvid
        and wall_thicknesses.max() < WALL_TO_CAVITY_RANGE[1] * lvid
    )
    if not is_proportionate:
        yield f"the walls and the cavity are out of proportion, so {cause}"
        return
    cosines = vectors @ vectors[1] / lengths / lvid
    if cosines.min() < np.cos(np.radians(MAX_CALIPER_ANGLE)):
        yield f"the three calipers are not collinear, so {cause}"
    elif measure_edge_distances(points, sector_mask).min() == 0:
        yield f"a landmark lies outside the sector, so {cause}"


def measure_edge_distances(points: Points, sector_mask: NDArray[np.uint8]) -> np.ndarray:
    """Return each point's distance from the sector's edge in pixels; 0 outside the sector."""
    distances = cv2.distanceTransform(np.pad(sector_mask, 1), cv2.DIST_L2, 3)
    max_coordinates = np.array(distances.shape[::-1]) - 1
    x, y = np.rint(points + 1).astype(int).clip(0, max_coordinates).T  # + 1 for the padding
    return distances[y, x]
