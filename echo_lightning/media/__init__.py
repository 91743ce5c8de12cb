"""Readers that decode images, videos and volumes to grayscale frames and calibration.

Each format module defines `read_header` and `iter_frames`. All but `video`, the fallback, also
define `can_read`. The functions here dispatch to the module that matches a file.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

import numpy as np

from echo_lightning.errors import require
from echo_lightning.media import dicom, matlab, still, tiff, video, volume
from echo_lightning.media.header import Frame, Frames, Header
from echo_lightning.media.video import Decoder

__all__ = ["Decoder", "Frame", "Frames", "Header", "iter_frames", "read_frames", "read_header"]


def read_header(path: Path) -> Header:
    """Read a file's header and verify that the file is complete, without decoding every frame.

    Raises:
        UserError: If the file is missing, damaged, unsupported or exceeds the size limits.
    """
    require(path.is_file(), f"{path}: the file is missing")
    return _select_reader(path).read_header(path)


def iter_frames(
    path: Path, indices: Sequence[int], decoder: Decoder = "pyav", color: bool = False
) -> Iterator[Frame]:
    """Decode frames one at a time, so that memory use does not depend on the file's length.

    Args:
        path: A file in any supported format.
        indices: Frame indices, in strictly increasing order.
        decoder: The library that decodes video containers.
        color: Whether to also decode RGB pixels, if the file has them.
    """
    reader = _select_reader(path)
    if reader is video and decoder == "decord":
        return video.iter_frames_with_decord(path, indices)
    return reader.iter_frames(path, indices, color)


def read_frames(path: Path, indices: Sequence[int], decoder: Decoder = "pyav") -> Frames:
    """Decode the frames at `indices` into one array.

    Args:
        path: A file in any supported format.
        indices: T frame indices, which may repeat and be in any order.
        decoder: The library that decodes video containers.

    Returns:
        (T, H, W) uint8 grayscale frames, in the order of `indices`.
    """
    unique_indices = sorted(set(indices))
    frames = dict(zip(unique_indices, iter_frames(path, unique_indices, decoder), strict=True))
    return np.array([frames[index].gray for index in indices])


def _select_reader(path: Path) -> ModuleType:
    """Return the first format module that can read `path`, or `video` if none can."""
    for reader in (volume, matlab, still, tiff, dicom):
        if reader.can_read(path):
            return reader
    return video
