"""The types that every reader returns, and the size limits that every reader enforces."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from echo_lightning.errors import require
from echo_lightning.media.orientation import Orientation

Frames = NDArray[np.uint8]  # (T, H, W) gray levels or labels, apex up
Box = tuple[int, int, int, int]  # left, top, right and bottom; right and bottom are exclusive

MAX_FRAMES = 10_000
MAX_FRAME_PIXELS = 4096**2
MAX_TOTAL_PIXELS = 2**31

COLOR_DOPPLER_MESSAGE = (
    "the image contains color Doppler, and the model measures only B-mode images"
)
MULTIPLE_PANES_MESSAGE = (
    "the screen shows more than one picture (a dual, biplane or quad layout); export each loop "
    "as a separate file"
)
SPATIAL_VOLUME_MESSAGE = "the file is a 3D or 4D volume, not a 2D cine; export one plane over time"


class Frame(NamedTuple):
    """One decoded frame.

    Attributes:
        gray: (H, W) grayscale pixels.
        rgb: (H, W, 3) pixels, if color was requested and the file has it.
    """

    gray: NDArray[np.uint8]
    rgb: NDArray[np.uint8] | None = None


@dataclass(frozen=True)
class Header:
    """The size and calibration of a file, in its displayed orientation.

    Attributes:
        frame_count: The number of frames; 1 for a still image.
        height: The frame height in pixels.
        width: The frame width in pixels.
        fps: The frame rate, or None if the file does not state it.
        spacing: The (x, y) pixel spacing in mm, or None if the file does not state it.
        region: The scanner's bounding box of the ultrasound image, if the file states it.
        warning: Evidence in the header that this is not a plain B-mode recording, or "".
        pixel_aspect: Pixel width divided by pixel height. `spacing` takes precedence.
        trim: The frame indices that the operator selected, or None for all frames.
        orientation: The transform that the reader applies to the stored pixels.
    """

    frame_count: int
    height: int
    width: int
    fps: float | None = None
    spacing: tuple[float, float] | None = None
    region: Box | None = None
    warning: str = ""
    pixel_aspect: float = 1.0
    trim: range | None = None
    orientation: Orientation = field(default_factory=Orientation)

    @property
    def shape(self) -> tuple[int, int]:
        """The frame shape, (H, W)."""
        return self.height, self.width

    @property
    def pixel_size(self) -> tuple[float, float]:
        """Pixel width and height: in mm, or in pixel heights if `spacing` is unknown."""
        return self.spacing or (self.pixel_aspect, 1.0)


def validate_size(path: Path, frame_count: int, height: int, width: int) -> None:
    """Raise `UserError` if a file's declared size exceeds the limits. Call it before decoding."""
    max_pixels = min(MAX_FRAME_PIXELS, MAX_TOTAL_PIXELS / max(frame_count, 1))
    require(
        frame_count <= MAX_FRAMES and height * width <= max_pixels,
        f"{path}: the header declares {frame_count:,} frames of {width:,}×{height:,}, which "
        f"exceeds the limit of {MAX_FRAMES:,} frames, {MAX_FRAME_PIXELS:,} pixels per frame and "
        f"{MAX_TOTAL_PIXELS:,} pixels in total; trim or downscale the file",
    )
