"""Reader for TIFF files, based on Pillow. Each page is a frame."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL.TiffImagePlugin import IMAGEDESCRIPTION, X_RESOLUTION, Y_RESOLUTION, TiffImageFile

from echo_lightning.errors import UserError, require
from echo_lightning.media import dicom
from echo_lightning.media.header import SPATIAL_VOLUME_MESSAGE, Frame, Header, validate_size
from echo_lightning.media.pixels import convert_to_uint8, create_frame

MILLIMETERS_PER_UNIT = {"mm": 1.0, "cm": 10.0}
SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # TIFF and BigTIFF, in both byte orders


def can_read(path: Path) -> bool:
    """Detect TIFF by content, excluding DICOM files whose preamble is a TIFF header."""
    with path.open("rb") as file:
        is_tiff = file.read(4) in SIGNATURES
    return is_tiff and not dicom.can_read(path)


def read_header(path: Path) -> Header:
    """Read the size and calibration, and verify that the last page is complete.

    Only ImageJ metadata gives a calibration. Without it, the resolution tags are a print size.
    """
    with _open_tiff(path) as image:
        width, height = image.size
        validate_size(path, image.n_frames, height, width)
        description = str(image.tag_v2.get(IMAGEDESCRIPTION))
        metadata = dict(re.findall(r"^(\w+)=(.*)$", description, re.MULTILINE))
        is_4d = int(metadata.get("slices", 1)) > 1 and int(metadata.get("frames", 1)) > 1
        require(not is_4d, f"{path}: {SPATIAL_VOLUME_MESSAGE}")

        x_resolution = image.tag_v2.get(X_RESOLUTION)  # pixels per unit
        y_resolution = image.tag_v2.get(Y_RESOLUTION)
        unit_mm = MILLIMETERS_PER_UNIT.get(metadata.get("unit", ""))
        spacing = None
        if unit_mm and x_resolution and y_resolution:
            spacing = unit_mm / float(x_resolution), unit_mm / float(y_resolution)
        # ImageJ writes `tunit` only if the time unit is not seconds.
        interval_seconds = float(metadata.get("finterval", 0)) if "tunit" not in metadata else 0
        fps = 1 / interval_seconds if interval_seconds else None
        header = Header(image.n_frames, height, width, fps, spacing)
    next(iter_frames(path, [header.frame_count - 1]))  # a truncated file has no last page
    return header


def iter_frames(path: Path, indices: Sequence[int], color: bool = False) -> Iterator[Frame]:
    """Decode the pages at `indices`. 16-bit pages with values above 255 are reduced to 8 bits."""
    with _open_tiff(path) as image:
        expected_size = image.size
        for index in indices:
            image.seek(index)
            require(
                image.size == expected_size,
                f"{path}: page {index} has size {image.size}, but page 0 has size {expected_size}",
            )
            is_grayscale = image.mode == "L" or image.mode.startswith(("I", "F"))
            pixels = np.array(image if is_grayscale else image.convert("RGB"))
            if image.mode.startswith("I;16") and pixels.max() > 255:
                pixels = pixels >> 8
            yield create_frame(convert_to_uint8(pixels, path))


@contextmanager
def _open_tiff(path: Path) -> Iterator[TiffImageFile]:
    """Open the file, and convert any exception inside the context to a `UserError`."""
    try:
        with TiffImageFile(path) as image:
            yield image
    except (UserError, MemoryError):
        raise
    except Exception as error:  # a damaged file can raise almost any exception type
        raise UserError(
            f"{path}: the TIFF file is damaged or has an unsupported pixel type; save it again "
            "with 8-bit pixels"
        ) from error
