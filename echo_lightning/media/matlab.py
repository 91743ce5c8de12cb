"""Reader and writer for MATLAB files that contain one (T, H, W) array of binary masks."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import scipy.io
from numpy.typing import NDArray

from echo_lightning.errors import UserError, require
from echo_lightning.media.header import Frame, Header, validate_size

# HMC-QU's name for the array. It is required only if the file has several variables.
MASK_VARIABLE_NAME = "predicted"


def can_read(path: Path) -> bool:
    return path.suffix.lower() == ".mat"


def read_header(path: Path) -> Header:
    """Load and validate the masks, and return their size."""
    header, _ = _load_packed_masks(path, path.stat().st_mtime_ns)
    return header


def iter_frames(path: Path, indices: Sequence[int], color: bool = False) -> Iterator[Frame]:
    """Yield the masks at `indices`, with values 0 and 1. `color` has no effect."""
    header, packed_masks = _load_packed_masks(path, path.stat().st_mtime_ns)
    return map(Frame, np.unpackbits(packed_masks[list(indices)], axis=2, count=header.width))


def write_masks(path: Path, masks: np.ndarray) -> None:
    """Write (T, H, W) binary masks in HMC-QU's format."""
    scipy.io.savemat(path, {MASK_VARIABLE_NAME: masks.astype(np.uint8)}, do_compression=True)


@lru_cache(maxsize=1024)
def _load_packed_masks(path: Path, mtime_ns: int) -> tuple[Header, NDArray[np.uint8]]:
    """Load all masks and cache them at one bit per pixel, since the format has no random access.

    Args:
        path: The MATLAB file.
        mtime_ns: Its modification time, which is used only as part of the cache key.

    Returns:
        The header, and the (T, H, ceil(W / 8)) bit-packed masks.
    """
    try:
        for _, shape, _ in scipy.io.whosmat(path):
            height, width = (1, *shape)[-2:]
            validate_size(path, math.prod(shape[:-2]), height, width)
        variables = {
            name: value for name, value in scipy.io.loadmat(path).items() if name[0] != "_"
        }
    except UserError:
        raise
    except Exception as error:  # a damaged file can raise almost any exception type
        raise UserError(
            f"{path}: the file is damaged or in MATLAB's 7.3 format; replace it, or save it again "
            "with -v7"
        ) from error

    if len(variables) == 1:
        (masks,) = variables.values()
    else:
        masks = variables.get(MASK_VARIABLE_NAME)
    require(
        isinstance(masks, np.ndarray) and masks.ndim == 3 and masks.dtype.kind in "buif",
        f"{path} must contain a numeric array `{MASK_VARIABLE_NAME}` of frames × rows × columns",
    )
    is_foreground = masks > 0
    is_binary = np.all((masks == 0) | (is_foreground & (masks == masks.max(initial=0))))
    require(is_binary, f"{path}: a mask must contain 0 and 1 only")
    return Header(*masks.shape), np.packbits(is_foreground, axis=2)
