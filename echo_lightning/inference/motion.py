"""Model-independent checks, based only on pixels, that a cine shows smooth motion."""

import cv2
import numpy as np
from numpy.typing import NDArray

from echo_lightning.media.sector import Sector

THUMBNAIL_SIZE = 32  # averaging to this size removes speckle and noise
MIN_SECTOR_COVERAGE = 250  # out of 255, for a thumbnail pixel to count as inside the sector
# The ratio of temporal to spatial standard deviation, which exceeds 0.3 in real cardiac cines
MIN_AMPLITUDE = 0.06
# The ratio of frame-to-frame variance to total variance: 1 for shuffled frames, below 0.5 in cines
MAX_ROUGHNESS = 0.7
MIN_FRAMES_FOR_ROUGHNESS = 8
MIN_SECONDS_FOR_PERIOD = 2.5
# The distance between frames one beat apart, relative to the largest distance at shorter lags
MAX_RECURRENCE_DISTANCE = 0.9


def create_thumbnail(screen: NDArray[np.uint8], sector: Sector) -> NDArray[np.uint8]:
    """Downsample the sector's crop box in an (H, W) screen to a `THUMBNAIL_SIZE` square."""
    left, top, right, bottom = sector.crop_box
    size = (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    return np.asarray(
        cv2.resize(screen[top:bottom, left:right], size, interpolation=cv2.INTER_AREA)
    )


def select_sector_pixels(thumbnails: NDArray[np.uint8], sector: Sector) -> NDArray[np.float32]:
    """Select the N thumbnail pixels that lie inside the sector.

    Args:
        thumbnails: T stacked results of `create_thumbnail`.
        sector: The sector that they were created with.

    Returns:
        (T, N) gray levels.
    """
    is_inside = create_thumbnail(255 * sector.mask, sector) > MIN_SECTOR_COVERAGE
    return thumbnails[:, is_inside].astype(np.float32)


def check_motion(pixels: NDArray[np.float32], fps: float | None, is_cardiac: bool) -> str:
    """Check for a frozen image, shuffled frames and non-periodic motion.

    Args:
        pixels: (T, N) gray levels, from `select_sector_pixels`.
        fps: The frame rate, if known.
        is_cardiac: Whether large, periodic motion is expected. A lung may be nearly static.

    Returns:
        A warning that names the likely cause, or an empty string if all checks pass.
    """
    variances = pixels.var(0, ddof=1)
    # The upper quartile ignores a cursor or a clock, which changes few pixels.
    temporal_std = np.sqrt(np.quantile(variances, 0.75))
    spatial_std = pixels.mean(0).std()
    if temporal_std < MIN_AMPLITUDE * spatial_std:
        return "the tissue is nearly static, so the image is probably frozen" if is_cardiac else ""

    roughness = np.square(np.diff(pixels, axis=0)).mean() / (2 * variances.mean())
    if len(pixels) >= MIN_FRAMES_FOR_ROUGHNESS and roughness > MAX_ROUGHNESS:
        return (
            "consecutive frames are uncorrelated, so they are probably out of order, or a frozen "
            "image with noise"
        )

    if is_cardiac and fps and len(pixels) >= MIN_SECONDS_FOR_PERIOD * fps:
        lags = range(1, round(0.8 * MIN_SECONDS_FOR_PERIOD * fps) + 1)
        distances = np.array([np.square(pixels[lag:] - pixels[:-lag]).mean() for lag in lags])
        if np.all(distances > MAX_RECURRENCE_DISTANCE * np.maximum.accumulate(distances)):
            return "the motion is not periodic, which suggests probe motion or a non-cardiac scan"
    return ""
