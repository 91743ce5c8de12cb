"""Conversion of stored arrays to 8-bit frames."""

from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from echo_lightning.errors import require
from echo_lightning.media.header import Frame


def convert_to_uint8(pixels: np.ndarray, path: Path) -> NDArray[np.uint8]:
    """Convert pixels to uint8, rounding values in 0-255 and scaling fractional values in 0-1.

    Args:
        pixels: An array of any shape and numeric type.
        path: Its file, for the error message.

    Raises:
        UserError: If a value is outside 0-255.
    """
    if pixels.dtype == np.uint8:
        return pixels
    minimum = pixels.min()
    maximum = pixels.max()
    require(
        minimum > -1 and maximum < 256,
        f"{path}: the value range is {minimum:g} to {maximum:g}; rescale to 0-255",
    )
    # Interpolation can overshoot 1. Integer values are not scaled, since they may be labels.
    if maximum < 1.5 and np.any(pixels % 1):
        pixels = pixels * 255
    return pixels.round().clip(0, 255).astype(np.uint8)


def create_frame(pixels: NDArray[np.uint8]) -> Frame:
    """Create a frame from gray (H, W), gray-alpha (H, W, 2), RGB or RGBA pixels, without alpha."""
    if pixels.ndim == 2:
        return Frame(pixels)
    if pixels.shape[2] < 3:
        return Frame(np.ascontiguousarray(pixels[..., 0]))
    rgb = np.ascontiguousarray(pixels[..., :3])
    return Frame(np.asarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), np.uint8), rgb)
