"""Reader for PNG, JPEG and BMP still images, based on OpenCV."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from PIL.BmpImagePlugin import BmpImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from echo_lightning.errors import require
from echo_lightning.media.header import Frame, Header, validate_size


def can_read(path: Path) -> bool:
    return path.suffix.lower() in (".png", ".jpg", ".jpeg", ".bmp")


def read_header(path: Path) -> Header:
    """Validate the declared size, then decode the image to verify that it is complete."""
    # Errors from a damaged file are suppressed here, because `_decode_image` reports them.
    with suppress(OSError, ValueError), path.open("rb") as file:
        # `Image.open` would apply Pillow's size limit first, so each format is tried directly.
        for image_class in (PngImageFile, JpegImageFile, BmpImageFile):
            with suppress(SyntaxError):  # raised for a file in another format
                file.seek(0)
                width, height = image_class(file).size
                validate_size(path, 1, height, width)
    height, width = _decode_image(path, cv2.IMREAD_GRAYSCALE).shape
    return Header(1, height, width)


def iter_frames(path: Path, indices: Sequence[int], color: bool = False) -> Iterator[Frame]:
    """Yield the image as frame 0, which is the only valid index."""
    rgb = _decode_image(path, cv2.IMREAD_COLOR)[..., ::-1] if color else None
    frames = [Frame(_decode_image(path, cv2.IMREAD_GRAYSCALE), rgb)]
    return (frames[index] for index in indices)


def encode_png(pixels: np.ndarray) -> bytes:
    """Encode grayscale (H, W) or RGB (H, W, 3) pixels as PNG."""
    if pixels.ndim == 3:
        pixels = pixels[..., ::-1]  # OpenCV expects BGR
    _, buffer = cv2.imencode(".png", pixels)
    return buffer.tobytes()


def _decode_image(path: Path, flags: int) -> np.ndarray:
    """Decode a file with the `cv2.IMREAD_*` `flags`, or raise `UserError` if it is damaged."""
    buffer = np.fromfile(path, np.uint8)
    image = cv2.imdecode(buffer, flags) if len(buffer) else None
    hint = "replace it or remove it from the dataset"
    require(image is not None, f"{path}: the image is damaged; {hint}")
    return np.asarray(image)
