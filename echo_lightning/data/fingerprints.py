"""Hashes that identify a file's content and patient, regardless of its name or directory."""

import hashlib
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from echo_lightning import media
from echo_lightning.errors import UserError
from echo_lightning.media import dicom

# Checkpoints store these hashes, so a change to any of the next four values invalidates them.
BLOCK_BYTES = 4096
BLOCK_COUNT = 16
HASH_BYTES = 7
INVERSE_GOLDEN_RATIO = 0.6180339887  # its multiples modulo 1 are evenly spread but not periodic

DETACHED_HEADER_SUFFIXES = (".mhd", ".nhdr")  # formats that store the pixels in a second file


class Fingerprint(NamedTuple):
    """The identity of a file.

    Attributes:
        content: A 56-bit hash of the content; 0 for an empty file, which identifies nothing.
        patient: A digest of the DICOM PatientID, or None. It is unsalted, so it must never be
            written to disk.
    """

    content: int
    patient: bytes | None


def get_fingerprint(path: Path) -> Fingerprint:
    """Return the file's fingerprint, cached until its size or modification time changes."""
    file_status = path.stat()
    return _compute_fingerprint(path, file_status.st_size, file_status.st_mtime_ns)


def hash_file(path: Path, start_offset: int = 0) -> int:
    """Hash a file's size and `BLOCK_COUNT` sampled blocks, or every byte if the file is small.

    The block offsets are irregular, because regular ones can all fall on the black margins of an
    uncompressed cine.

    Args:
        path: The file to hash.
        start_offset: The number of leading bytes to ignore.

    Returns:
        A 56-bit hash.
    """
    with path.open("rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END) - start_offset
        hasher = hashlib.sha256(str(size).encode())
        if size <= BLOCK_COUNT * BLOCK_BYTES:
            file.seek(start_offset)
            hasher.update(file.readall())
        else:
            for block_index in range(BLOCK_COUNT):
                relative_offset = (block_index * INVERSE_GOLDEN_RATIO) % 1
                file.seek(start_offset + int(relative_offset * (size - BLOCK_BYTES)))
                hasher.update(file.read(BLOCK_BYTES))
    return _truncate_digest(hasher.digest())


def hash_file_format_1(path: Path) -> int:
    """Hash a file's name, size and middle block, as format-1 checkpoints store it."""
    with path.open("rb") as file:
        middle_offset = file.seek(path.stat().st_size // 2)
        hasher = hashlib.sha256(f"{path.name} {middle_offset}".encode() + file.read(4096))
    return _truncate_digest(hasher.digest())


def _truncate_digest(digest: bytes) -> int:
    return int.from_bytes(digest[:HASH_BYTES])


@lru_cache(maxsize=2**18)
def _compute_fingerprint(path: Path, size: int, modification_time: int) -> Fingerprint:
    """Compute a fingerprint. `modification_time` is only part of the cache key.

    The content hash skips a DICOM header, because anonymizing a copy changes the header.
    """
    if not size:
        return Fingerprint(content=0, patient=None)
    start_offset = 0
    patient_digest = None
    if dicom.can_read(path):
        with suppress(UserError):  # `validation.inspect_files` reports a corrupt file
            start_offset, patient_digest = dicom.read_identity(path)
    if path.suffix.lower() in DETACHED_HEADER_SUFFIXES:
        with suppress(UserError):
            hasher = hashlib.sha256(media.read_frames(path, [0]).tobytes())
            return Fingerprint(content=_truncate_digest(hasher.digest()), patient=None)
    return Fingerprint(content=hash_file(path, start_offset), patient=patient_digest)
