"""The two representations of a frame's segmentation mask: a polygon, or a label image file."""

import zlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from echo_lightning.cardiac import contours
from echo_lightning.cardiac.masks import ATRIUM, CAVITY
from echo_lightning.data.transforms import resize_masks
from echo_lightning.media.labels import read_masks

MAX_ASPECT_ERROR = 0.01  # relative error that rounding a scaled mask's size can cause
MASK_CACHE_SIZE = 1024  # files; a compressed 800 × 600 label map takes about 3 kB
MIN_SCALE_CHANGE = 0.05  # a smaller size difference is not treated as scaling


@dataclass(frozen=True, eq=False)
class Outline:
    """A cavity mask stored as a polygon.

    Attributes:
        points: (N, 2) vertices as (x, y), in the video's pixel coordinates.
    """

    points: contours.Points
    label = CAVITY

    def render_labels(
        self, shape: tuple[int, int], image_path: Path | None = None
    ) -> NDArray[np.uint8]:
        """Rasterize the polygon at `shape`, (H, W). `image_path` is unused."""
        return contours.fill_outline(self.points, shape)


@dataclass(frozen=True)
class MaskFile:
    """A mask stored as one frame of a label image or volume.

    Attributes:
        path: The label file.
        index: The mask's frame index in that file.
        label: The single structure to read, as from a binary mask. None reads all labels.
        expected_frame_count: The number of frames that the file must have, if known.
        is_stretched: Whether the mask is known to span the full image, at any resolution and
            aspect ratio.
    """

    path: Path
    index: int = 0
    label: int | None = None
    expected_frame_count: int | None = None
    is_stretched: bool = False

    def render_labels(
        self, shape: tuple[int, int], image_path: Path | None = None
    ) -> NDArray[np.uint8]:
        """Read the mask's labels.

        Args:
            shape: The image's (H, W).
            image_path: The image file, to whose orientation and geometry the mask is aligned.

        Returns:
            A 2D label map. A uniformly scaled mask is resized to `shape`, unless `is_stretched`
            is set. Any other mask keeps its size.
        """
        content = load_mask_file(self.path, image_path)
        labels = content.decode_frame(self.index)
        if self.label is not None:
            # The threshold for a binary mask removes the artifacts of lossy compression.
            mask = labels == self.label if content.is_label_map else labels > labels.max() / 2
            labels = mask * np.uint8(self.label)
        scale = labels.shape[0] / shape[0]
        has_same_aspect = abs(labels.shape[1] / (scale * shape[1]) - 1) <= MAX_ASPECT_ERROR
        if has_same_aspect and abs(scale - 1) > MIN_SCALE_CHANGE and not self.is_stretched:
            return resize_masks(labels[None], shape)[0]
        return labels


@dataclass(frozen=True)
class MaskFileContent:
    """The frames of a mask file, compressed separately so that each can be read by itself.

    Attributes:
        shape: The (H, W) of a frame.
        compressed_frames: The zlib data of each frame; empty for a blank frame.
        is_label_map: Whether the file has several structures, as opposed to a binary mask.
    """

    shape: tuple[int, ...]
    compressed_frames: tuple[bytes, ...]
    is_label_map: bool

    @property
    def frame_count(self) -> int:
        """The number of frames, including the blank ones."""
        return len(self.compressed_frames)

    def list_annotated_frames(self) -> list[int]:
        """Return the indices of the frames that are not blank."""
        return [index for index, data in enumerate(self.compressed_frames) if data]

    def decode_frame(self, index: int) -> NDArray[np.uint8]:
        """Return a new (H, W) array of the values of frame `index`."""
        if data := self.compressed_frames[index]:
            return np.frombuffer(zlib.decompress(data), np.uint8).reshape(self.shape).copy()
        return np.zeros(self.shape, np.uint8)


def load_mask_file(path: Path, image_path: Path | None) -> MaskFileContent:
    """Return a mask file's frames, aligned with `image_path`. The result is cached."""
    statuses = [file.stat() for file in (path, image_path or path) if file.exists()]
    versions = tuple((status.st_mtime_ns, status.st_size) for status in statuses)
    return _read_mask_file(path, image_path, versions)


@lru_cache(maxsize=MASK_CACHE_SIZE)
def _read_mask_file(
    path: Path, image_path: Path | None, versions: tuple[tuple[int, int], ...]
) -> MaskFileContent:
    """Decode a mask file. `versions` invalidates the cached result when either file changes."""
    label_maps = read_masks(path, image_path)
    max_value = int(label_maps.max())
    is_label_map = max_value <= ATRIUM and any(
        np.any((labels > 0) & (labels < max_value)) for labels in label_maps
    )
    frames = tuple(_compress_frame(labels) if labels.any() else b"" for labels in label_maps)
    return MaskFileContent(label_maps.shape[1:], frames, is_label_map)


def _compress_frame(labels: NDArray[np.uint8]) -> bytes:
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    return compressor.compress(labels.tobytes()) + compressor.flush()
