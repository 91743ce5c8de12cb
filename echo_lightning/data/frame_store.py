"""Frames and masks at their cached size, from memory, from the disk cache or from their files."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Literal

import numpy as np

from echo_lightning.data.cache import FrameCache
from echo_lightning.data.cache_keys import compute_cache_key
from echo_lightning.data.disk_cache import DiskCache
from echo_lightning.data.frame_samplers import FrameIndices
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import Recording
from echo_lightning.data.transforms import crop_frames, resize_frames, resize_masks
from echo_lightning.errors import UserError
from echo_lightning.media import Decoder, Frames

# A recording's cache entries. The memory cache admits the small and frequently read types first.
EntryType = Literal["masks", "fixed", "candidates"]
FRAME_ENTRY_TYPES: tuple[EntryType, ...] = ("fixed", "candidates")


def get_cached_shape(recording: Recording, inputs: Inputs) -> tuple[int, int]:
    """Return the (H, W) at which the frames of `recording` are cached and augmented.

    Large frames are downsampled before those steps, and small frames are upsampled after them,
    which minimizes both memory and time.
    """
    image_size = min(inputs.size, inputs.crop_size or max(recording.header.shape))
    return image_size, image_size


def resize_for_model(frame: Frames, recording: Recording, inputs: Inputs) -> Frames:
    """Crop one (H, W) frame of `recording` to `inputs.crop_size`; resize it to the cached shape."""
    frames = frame[None]
    if inputs.crop_size:
        frames = crop_frames(frames, (inputs.crop_size, inputs.crop_size))
    return resize_frames(frames, get_cached_shape(recording, inputs))[0]


class FrameStore:
    """Loads frames and masks through the caches. The result does not depend on their state.

    Args:
        recordings: All recordings that will be read. Earlier ones have priority in memory.
        inputs: The input specification of the model.
        decoder: The library that decodes videos.
        cache_bytes: Maximum size of the memory cache.
        use_shared_memory: Whether DataLoader workers share the memory cache.
        disk_cache: The cache of the frames that are not in memory, or None. It holds no masks.

    Attributes:
        max_size: The largest height and width of the cached frames of any recording.
    """

    def __init__(
        self,
        recordings: Sequence[Recording],
        inputs: Inputs,
        decoder: Decoder,
        cache_bytes: int,
        use_shared_memory: bool,
        disk_cache: DiskCache | None,
    ) -> None:
        self.inputs = inputs
        self.decoder = decoder
        self.disk_cache = disk_cache
        shapes = {
            (recording, entry_type): (frame_count, *get_cached_shape(recording, inputs))
            for entry_type in ("masks", *FRAME_ENTRY_TYPES)
            for recording in recordings
            if (frame_count := len(self._list_entry_frames(recording, entry_type)))
        }
        self.max_size = max((shape[1] for shape in shapes.values()), default=inputs.size)
        self._entry_indices = {entry: index for index, entry in enumerate(shapes)}
        self.memory_cache = FrameCache([*shapes.values()], cache_bytes, use_shared_memory)
        if disk_cache:
            keys = (
                self._compute_disk_key(recording, self._list_entry_frames(recording, entry_type))
                for recording, entry_type in shapes
                if entry_type in FRAME_ENTRY_TYPES
            )
            disk_cache.retain_entries(filter(None, keys))

    def load_frames(self, recording: Recording, indices: FrameIndices) -> Frames:
        """Return the (T, H, W) frames at `indices` in the cached shape, decoding cache misses."""
        is_fixed = set(indices) <= set(self._list_entry_frames(recording, "fixed"))
        entry_type: EntryType = "fixed" if is_fixed else "candidates"
        entry_frames = self._list_entry_frames(recording, entry_type)
        get_frames = partial(
            self.memory_cache.get_frames,
            self._entry_indices[recording, entry_type],
            load_frames=partial(self._read_entry, recording, entry_frames),
        )
        positions = entry_frames.searchsorted(indices)
        if self.inputs.frame_sampler.decodes_all_candidates:
            return get_frames(np.arange(len(entry_frames)))[positions]
        return get_frames(positions)

    def load_masks(self, recording: Recording, mask_frames: Sequence[int | None]) -> Frames:
        """Return (M, H, W) masks in the cached shape; all 0 for a frame that has no mask."""
        entry_frames = list(recording.masks)
        shape = get_cached_shape(recording, self.inputs)

        def render_missing(missing_positions: list[int]) -> Frames:
            originals = (
                recording.read_mask(entry_frames[position]) for position in missing_positions
            )
            return np.concatenate([resize_masks(mask[None], shape) for mask in originals])

        masks = np.zeros((len(mask_frames), *shape), np.uint8)
        positions_by_mask_index = {
            mask_index: entry_frames.index(frame_index)
            for mask_index, frame_index in enumerate(mask_frames)
            if frame_index in entry_frames
        }
        if positions_by_mask_index:
            entry_index = self._entry_indices[recording, "masks"]
            positions = np.array(list(positions_by_mask_index.values()))
            annotated_masks = self.memory_cache.get_frames(entry_index, positions, render_missing)
            masks[list(positions_by_mask_index)] = annotated_masks
        return masks

    def _list_entry_frames(self, recording: Recording, entry_type: EntryType) -> FrameIndices:
        """Return the index in `recording` of each frame or mask of a cache entry."""
        if entry_type == "masks":
            return np.array(list(recording.masks), np.int64)
        if entry_type == "fixed":
            return self.inputs.frame_sampler.list_fixed_frames(recording)
        return self.inputs.frame_sampler.list_candidate_frames(recording)

    def _compute_disk_key(self, recording: Recording, entry_frames: FrameIndices) -> str | None:
        shape = get_cached_shape(recording, self.inputs)
        settings = shape, self.inputs.crop_size, self.decoder, entry_frames.tolist()
        return compute_cache_key(recording, "frames", *settings)

    def _read_entry(
        self, recording: Recording, entry_frames: FrameIndices, positions: list[int]
    ) -> Frames:
        """Return the frames at `entry_frames[positions]`, from the disk cache or else the files.

        A miss decodes the whole entry if the disk cache has room, since later epochs draw other
        clips. Otherwise only the requested frames are decoded.
        """
        if self.disk_cache and (key := self._compute_disk_key(recording, entry_frames)):
            shape = get_cached_shape(recording, self.inputs)
            frame_bytes = math.prod(shape)
            rows = self.disk_cache.read_rows(key, positions, frame_bytes)
            if rows is not None:
                return rows.reshape(-1, *shape)
            if self.disk_cache.allocate_entry(key, len(entry_frames), frame_bytes):
                with suppress(UserError):  # a damaged frame matters only if it is requested
                    frames = self._decode_frames(recording, entry_frames.tolist())
                    self.disk_cache.write_rows(key, frames.reshape(-1, frame_bytes))
                    return frames[positions]
        return self._decode_frames(recording, entry_frames[positions].tolist())

    def _decode_frames(self, recording: Recording, indices: list[int]) -> Frames:
        if recording.resized_frames is not None:
            return recording.resized_frames[indices]
        frames = {
            index: resize_for_model(frame, recording, self.inputs)
            for index, frame in recording.iter_frames(indices, self.decoder)
        }
        return np.array([frames[index] for index in indices])
