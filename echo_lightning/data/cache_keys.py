"""Keys of the disk cache, which change with a recording's files and with their preprocessing."""

import hashlib
import platform
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import cv2
import numpy as np

from echo_lightning.data.disk_cache import DiskCache
from echo_lightning.data.study import Recording
from echo_lightning.media import volume

# The source files and the libraries, besides OpenCV, that determine cached values
SOURCE_PATTERNS = (
    "media/*.py",
    "data/frame_store.py",
    "data/image_statistics.py",
    "data/sector_crop.py",
    "data/study.py",
    "data/transforms.py",
)
LIBRARIES = (
    "av",
    "decord",
    "numpy",
    "pillow",
    "pydicom",
    "pyjpegls",
    "pylibjpeg-openjpeg",
    "python-gdcm",
    "scipy",
    "simpleitk",
)


def compute_cache_key(recording: Recording, *settings: object) -> str | None:
    """Hash everything that determines a value that is computed from the frames of `recording`.

    Args:
        recording: A recording with its header.
        settings: The name of the value, and its parameters. Their `repr` is hashed.

    Returns:
        The key, or None if a change to the pixels could not be detected from `recording.files`.
    """
    if not recording.files or recording.decoded_frames is not None:
        return None
    file_identities = []
    for path in recording.files:
        if path.suffix.lower() in volume.DETACHABLE_SUFFIXES:
            return None
        try:
            status = path.stat()
        except OSError:  # the reader reports it
            return None
        # Unlike the modification time, the status change time cannot be restored after an edit.
        times = status.st_mtime_ns, status.st_ctime_ns
        file_identities.append((str(path.resolve()), status.st_ino, status.st_size, times))
    values = _hash_implementation(), file_identities, recording.describe_preprocessing(), settings
    return hashlib.sha256(repr(values).encode()).hexdigest()


def get_measurement(
    disk_cache: DiskCache | None, recording: Recording, measure: Callable[[Recording], np.ndarray]
) -> np.ndarray:
    """Return the float64 vector `measure(recording)`, from `disk_cache` if possible.

    `measure` must be defined in one of `SOURCE_PATTERNS`.
    """
    if disk_cache and (key := compute_cache_key(recording, measure.__qualname__)):
        return disk_cache.get_values(key, lambda: measure(recording))
    return measure(recording)


@cache
def _hash_implementation() -> str:
    """Hash the preprocessing code, the versions of its libraries and the processor architecture."""
    hasher = hashlib.sha256(f"{platform.machine()} {cv2.__version__}".encode())
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            hasher.update(f"{library} {metadata.version(library)}".encode())
    for pattern in SOURCE_PATTERNS:
        for path in sorted(Path(__file__).parents[1].glob(pattern)):
            hasher.update(path.read_bytes())
    return hasher.hexdigest()
