"""Pixel-based detection of recordings that are not a single B-mode image."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.signal import find_peaks

from echo_lightning.media.sector import Sector

SUBSAMPLED_SIZE = 256  # approximate length in pixels of the sector's longer edge after subsampling
LUMA_BIN_WIDTH = 8
MIN_CHROMA_DEVIATION = 20  # from the B-mode tint, in 8-bit Cb and Cr levels
MIN_DOPPLER_FRACTION = 0.002  # of the sector's area, in any one frame
MIN_STATIC_COLOR_FRACTION = 0.02  # of the sector's area; less static color may be a logo
MIN_PANE_EXTENT = 0.85  # fraction of the mask's extent along the notch
MIN_NOTCH_DEPTH = 0.5  # fraction of the mask's extent along the notch
MIN_PANE_DISTANCE = 0.35  # fraction of the mask's extent across the notch


def has_doppler_color(rgb_frames: Sequence[NDArray[np.uint8]], sector: Sector) -> bool:
    """Return whether color, power or tissue Doppler covers part of the sector in any frame.

    In a tinted B-mode image, chroma is a function of luma. Doppler color deviates from it.

    Args:
        rgb_frames: (H, W, 3) uncropped frames.
        sector: Their sector. Color outside it, and thin lines such as an ECG, are ignored.
    """
    stride = max(max(sector.shape) // SUBSAMPLED_SIZE, 1)
    sector_mask = sector.mask[::stride, ::stride] > 0
    sector_area = sector_mask.sum()
    subsampled_frames = (np.ascontiguousarray(frame[::stride, ::stride]) for frame in rgb_frames)
    ycrcb_pixels = np.array(  # (T, N, 3)
        [cv2.cvtColor(frame, cv2.COLOR_RGB2YCrCb)[sector_mask] for frame in subsampled_frames]
    )
    luma_bins = ycrcb_pixels[..., 0] // LUMA_BIN_WIDTH
    chroma = ycrcb_pixels[..., 1:]
    median_chroma = np.zeros((256 // LUMA_BIN_WIDTH, 2), np.float32)  # the tint of each luma bin
    for luma_bin in np.flatnonzero(np.bincount(luma_bins.ravel())):
        median_chroma[luma_bin] = np.median(chroma[luma_bins == luma_bin], axis=0)

    chroma_deviation = np.linalg.norm(chroma - median_chroma[luma_bins], axis=2)
    color_masks = np.zeros((len(ycrcb_pixels), *sector_mask.shape), np.uint8)
    color_masks[:, sector_mask] = chroma_deviation > MIN_CHROMA_DEVIATION
    kernel = np.ones((5, 5), np.uint8)  # the opening removes thin lines
    color_masks = np.array([cv2.morphologyEx(mask, cv2.MORPH_OPEN, kernel) for mask in color_masks])
    is_static = color_masks.all(0)
    if is_static.sum() < MIN_STATIC_COLOR_FRACTION * sector_area:
        color_masks[:, is_static] = 0
    return bool(color_masks.sum((1, 2)).max() > MIN_DOPPLER_FRACTION * sector_area)


def has_multiple_panes(tissue_mask: NDArray[np.uint8]) -> bool:
    """Return whether a deep notch divides an (H, W) tissue mask into adjacent or stacked images.

    The notch must be open at the top, or at both the left and the right. An acoustic shadow starts
    below the skin and an effusion ends inside the sector, so neither produces such a notch.
    """
    x, y, width, height = cv2.boundingRect(tissue_mask)
    mask = tissue_mask[y : y + height, x : x + width] > 0
    column_heights = np.where(mask.any(0), 1 - mask.argmax(0) / height, 0)
    row_margins = mask.argmax(1) + mask[:, ::-1].argmax(1)
    row_widths = np.where(mask.any(1), 1 - row_margins / width, 0)
    for profile in (column_heights, row_widths):
        peaks, _ = find_peaks(
            np.pad(profile, 1),
            height=MIN_PANE_EXTENT,
            prominence=MIN_NOTCH_DEPTH,
            distance=max(MIN_PANE_DISTANCE * len(profile), 1),
        )
        if len(peaks) > 1 and profile[peaks[0] : peaks[-1]].min() < 1 - MIN_NOTCH_DEPTH:
            return True
    return False
