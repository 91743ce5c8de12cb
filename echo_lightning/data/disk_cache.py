"""A directory of cached arrays with a size limit, shared by all of a user's processes.

An entry is one file of equally long rows, such as frames, each followed by a CRC-32. The checksum
makes an unwritten, truncated or corrupt row a cache miss, so reading and writing need no lock.
Rows are not memory-mapped, because a truncated file or a full disk would then kill the process.
"""

import os
import re
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import platformdirs
from filelock import AcquireReturnProxy, FileLock
from numpy.typing import NDArray

DIRECTORY_VARIABLE = "ECHO_FRAME_CACHE"
ENTRY_SUFFIX = ".entry"
ENTRY_NAME_PATTERN = re.compile(r"[0-9a-f]{64}\.entry")  # no other file is ever deleted
USAGE_FILE_NAME = "entries.bytes"  # an upper bound of the total size, which avoids most scans
LOCK_FILE_NAME = "entries.lock"
FILE_MODE = 0o600
DIRECTORY_MODE = 0o700
CHECKSUM_BYTES = 4

LOCK_TIMEOUT_SECONDS = 10
LOCK_POLL_SECONDS = 0.002
MIN_FREE_DISK_BYTES = 5 * 2**30  # left for checkpoints
EVICTION_TARGET_FRACTION = 0.9  # of the limit, so that one scan makes room for many entries
RETRY_INTERVAL_SECONDS = 60  # without writes, after one has failed or did not fit

Rows = NDArray[np.uint8]  # (N, row_bytes)


class _Entry(NamedTuple):
    last_use_ns: int
    size: int
    path: Path


def get_cache_directory() -> Path:
    """Return `$ECHO_FRAME_CACHE`, or else `frames` in the user's cache directory."""
    if directory := os.environ.get(DIRECTORY_VARIABLE):
        return Path(directory).expanduser().absolute()
    return platformdirs.user_cache_path("echo_lightning") / "frames"


class DiskCache:
    """Entries by key, a SHA-256 in hexadecimal. An I/O error is a cache miss, and is not raised.

    To make room, the least recently used entries are evicted, but none that any process has used
    since this object was created. If a dataset exceeds the limit, its first entries therefore stay:
    with epochs in random order, replacing them could not raise the hit rate.

    Args:
        directory: The directory of the entries, which is created on the first write.
        max_bytes: Maximum total size of the entries. With 0, entries are read but not written.
    """

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self.directory = directory
        self.max_bytes = max_bytes
        self._start_time_ns = time.time_ns()
        self._retry_time = 0.0

    def read_rows(self, key: str, row_indices: Sequence[int], row_bytes: int) -> Rows | None:
        """Return the rows of an entry at `row_indices`, or None if any is missing or corrupt."""
        rows = np.empty((len(row_indices), row_bytes), np.uint8)
        try:
            with self._get_path(key).open("rb", buffering=0) as file:
                for row_index, row in zip(row_indices, rows, strict=True):
                    file.seek(row_index * (row_bytes + CHECKSUM_BYTES))
                    file.readinto(row.data)
                    if file.read(CHECKSUM_BYTES) != _compute_checksum(key, row_index, row):
                        return None
        except OSError:
            return None
        self._mark_used(key)
        return rows

    def allocate_entry(self, key: str, row_count: int, row_bytes: int) -> bool:
        """Create an entry with unwritten rows unless it exists, and return whether it fits."""
        size = row_count * (row_bytes + CHECKSUM_BYTES)
        if size > self.max_bytes or time.monotonic() < self._retry_time:
            return False
        with suppress(OSError), self._acquire_lock(), _open_private(self._get_path(key)) as file:
            self._mark_used(key)
            growth = size - file.seek(0, os.SEEK_END)
            if growth <= 0 or self._reserve_bytes(growth):
                file.truncate(size)  # a concurrent scan now counts the entry at its full size
                self._mark_used(key)
                return True
        self._abort_write(key)
        return False

    def write_rows(self, key: str, rows: Rows) -> None:
        """Write all rows of an allocated entry. Concurrent writers write the same bytes."""
        try:
            with self._get_path(key).open("r+b") as file:  # fails if the entry has been evicted
                for row_index, row in enumerate(rows):
                    file.write(row.data)
                    file.write(_compute_checksum(key, row_index, row))
        except OSError:
            self._abort_write(key)
        self._mark_used(key)

    def get_values(self, key: str, compute_values: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the cached float64 vector of `key`, calling `compute_values` on a cache miss."""
        with suppress(OSError):
            row_bytes = self._get_path(key).stat().st_size - CHECKSUM_BYTES
            if row_bytes >= 0 and (rows := self.read_rows(key, [0], row_bytes)) is not None:
                return np.frombuffer(rows.tobytes(), np.float64)
        values = np.ascontiguousarray(compute_values(), np.float64)
        if self.allocate_entry(key, 1, values.nbytes):
            self.write_rows(key, values.view(np.uint8)[None])
        return values

    def retain_entries(self, keys: Iterable[str]) -> None:
        """Protect the entries of `keys` from eviction, and shrink a cache that exceeds the limit.

        A run calls this first. It would otherwise evict entries that it reads later in the epoch.
        """
        if not self.max_bytes:
            return
        for key in keys:
            self._mark_used(key)
        with suppress(OSError), self._acquire_lock():
            self._reserve_bytes(0)

    def _get_path(self, key: str) -> Path:
        return self.directory / f"{key}{ENTRY_SUFFIX}"

    def _mark_used(self, key: str) -> None:
        """Set the modification time, from the same clock as `_start_time_ns`."""
        now_ns = time.time_ns()
        with suppress(OSError):
            os.utime(self._get_path(key), ns=(now_ns, now_ns))

    def _abort_write(self, key: str) -> None:
        """Delete an incomplete entry, and pause writes so that callers decode no extra frames."""
        self._retry_time = time.monotonic() + RETRY_INTERVAL_SECONDS
        with suppress(OSError):
            self._get_path(key).unlink()

    def _acquire_lock(self) -> AcquireReturnProxy:
        """Lock the total size, or raise `OSError`. The result is a context manager."""
        self.directory.mkdir(DIRECTORY_MODE, parents=True, exist_ok=True)
        lock = FileLock(self.directory / LOCK_FILE_NAME, mode=FILE_MODE)
        try:
            return lock.acquire(timeout=LOCK_TIMEOUT_SECONDS, poll_interval=LOCK_POLL_SECONDS)
        except NotImplementedError as error:
            raise OSError("the file system does not support locks") from error

    def _reserve_bytes(self, byte_count: int) -> bool:
        """Add `byte_count` to the total size if eviction can make room. The lock must be held."""
        with _open_private(self.directory / USAGE_FILE_NAME) as file:
            text = file.read()
            total_bytes = int(text) if text.isdigit() else None
            spare_bytes = shutil.disk_usage(self.directory).free - MIN_FREE_DISK_BYTES
            if total_bytes is None:
                total_bytes = sum(entry.size for entry in self._list_entries())
            limit = min(self.max_bytes, total_bytes + spare_bytes)
            if total_bytes + byte_count > limit:
                total_bytes, limit = self._evict_entries(byte_count, spare_bytes)
            is_within_limit = total_bytes + byte_count <= limit
            if is_within_limit:
                total_bytes += byte_count
            file.seek(0)
            file.write(str(total_bytes).encode())
            file.truncate()
        return is_within_limit

    def _evict_entries(self, byte_count: int, spare_bytes: int) -> tuple[int, int]:
        """Evict entries to make room for `byte_count`, given `spare_bytes` of usable disk space.

        Returns:
            The total size of the remaining entries, and the limit on it.
        """
        entries = sorted(self._list_entries())
        total_bytes = sum(entry.size for entry in entries)
        limit = min(self.max_bytes, total_bytes + spare_bytes)
        for entry in entries:
            is_in_use = entry.last_use_ns >= self._start_time_ns
            # An entry in use is evicted only to meet a limit that has been lowered.
            target = self.max_bytes if is_in_use else EVICTION_TARGET_FRACTION * limit - byte_count
            if total_bytes <= target:
                break
            entry.path.unlink(missing_ok=True)
            total_bytes -= entry.size
        return total_bytes, limit

    def _list_entries(self) -> list[_Entry]:
        entries = []
        for path in self.directory.iterdir():
            if ENTRY_NAME_PATTERN.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    entries.append(_Entry(status.st_mtime_ns, status.st_size, path))
        return entries


def _open_private(path: Path) -> BinaryIO:
    """Open `path` for reading and writing. A new file is accessible only to its owner."""
    flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0)
    return os.fdopen(os.open(path, flags, FILE_MODE), "r+b")


def _compute_checksum(key: str, row_index: int, row: np.ndarray) -> bytes:
    """Return a CRC-32 that includes the key and the index, so that a misplaced row is invalid."""
    checksum = zlib.crc32(row.data, zlib.crc32(f"{key} {row_index}".encode()))
    return checksum.to_bytes(CHECKSUM_BYTES)
