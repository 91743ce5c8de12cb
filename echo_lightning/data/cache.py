"""A cache of decoded frames with a size limit, shared by all DataLoader workers."""

import math
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from echo_lightning.media import Frames

SHARED_MEMORY_DIRECTORY = Path("/dev/shm")
# Containers have little shared memory, and the batches of DataLoader workers need it too.
MAX_SHARED_MEMORY_FRACTION = 0.25


def clip_to_shared_memory(max_bytes: int) -> int:
    """Return `max_bytes`, limited to the part of the free shared memory that a cache may use."""
    if not SHARED_MEMORY_DIRECTORY.is_dir():
        return max_bytes
    return min(
        max_bytes, int(shutil.disk_usage(SHARED_MEMORY_DIRECTORY).free * MAX_SHARED_MEMORY_FRACTION)
    )


class _Offsets(NamedTuple):
    """The start of a cache entry in the pixel buffer, and in the buffer of per-frame flags."""

    pixel: int
    frame: int


class FrameCache:
    """Preallocated uint8 frames, each of which is loaded on first access.

    Nothing is evicted: an epoch visits recordings in random order, so no eviction policy would
    have a higher hit rate. There is no lock: workers that load the same frame write the same bytes.

    Args:
        shapes: The (T, H, W) of each entry. Entries are allocated in this order, and one that does
            not fit is never cached.
        max_bytes: Maximum total size of the frames.
        use_shared_memory: Whether to allocate in shared memory, for DataLoader workers.

    Attributes:
        is_file_backed: Whether `map_to_file` was called.
    """

    def __init__(
        self, shapes: Sequence[tuple[int, int, int]], max_bytes: int, use_shared_memory: bool
    ) -> None:
        self._shapes = shapes
        self.is_file_backed = False
        if use_shared_memory:
            max_bytes = clip_to_shared_memory(max_bytes)
        pixel_count, frame_count = self._assign_offsets(max_bytes)
        self._pixels = torch.empty(pixel_count, dtype=torch.uint8)
        self._is_loaded = torch.zeros(frame_count, dtype=torch.bool)
        if use_shared_memory:
            self._pixels.share_memory_()
            self._is_loaded.share_memory_()

    @property
    def nbytes(self) -> int:
        """The size of the pixel buffer."""
        return self._pixels.numel()

    def map_to_file(self, path: Path, max_bytes: int) -> None:
        """Discard the buffers and use a memory-mapped file, which other processes can share.

        Args:
            path: The file, which is created if it does not exist.
            max_bytes: Maximum total size of the frames. It and the shapes must be equal in all
                processes that map `path`.
        """
        pixel_count, frame_count = self._assign_offsets(max_bytes)
        path.touch(0o600)
        file_bytes = pixel_count + frame_count + 1  # An empty file cannot be mapped.
        buffer = torch.from_file(str(path), shared=True, size=file_bytes, dtype=torch.uint8)
        self._pixels = buffer[:pixel_count]
        self._is_loaded = buffer[pixel_count:].view(torch.bool)
        self.is_file_backed = True

    def get_frames(
        self,
        entry_index: int,
        indices: NDArray[np.int64],
        load_frames: Callable[[list[int]], Frames],
    ) -> Frames:
        """Return frames of one entry, loading those that are not cached.

        Args:
            entry_index: The index of the entry in `shapes`.
            indices: N frame indices within the entry.
            load_frames: Returns the frames at the indices passed to it.

        Returns:
            (N, H, W) frames, which do not share memory with the cache.
        """
        offsets = self._offsets.get(entry_index)
        if offsets is None:
            return load_frames(indices.tolist())
        shape = self._shapes[entry_index]
        pixels = self._pixels.numpy()[offsets.pixel : offsets.pixel + math.prod(shape)]
        frames = pixels.reshape(shape)
        is_loaded = self._is_loaded.numpy()[offsets.frame : offsets.frame + shape[0]]
        missing_indices = indices[~is_loaded[indices]]
        if len(missing_indices):
            frames[missing_indices] = load_frames(missing_indices.tolist())
            is_loaded[missing_indices] = True
        return frames[indices]

    def _assign_offsets(self, max_bytes: int) -> tuple[int, int]:
        """Assign offsets to the entries that fit, and return their total pixel and frame counts."""
        self._offsets: dict[int, _Offsets] = {}
        pixel_count = 0
        frame_count = 0
        for entry_index, shape in enumerate(self._shapes):
            entry_pixel_count = math.prod(shape)
            if pixel_count + entry_pixel_count <= max_bytes:
                self._offsets[entry_index] = _Offsets(pixel_count, frame_count)
                pixel_count += entry_pixel_count
                frame_count += shape[0]
        return pixel_count, frame_count
