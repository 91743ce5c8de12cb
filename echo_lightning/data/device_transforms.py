"""Augmentation and enlargement of a batch's frames with torch, for an accelerator.

A loader worker converts each clip's `ClipTransform` to small arrays, the parameters of up to four
steps, and sends them with the frames at their cached size. Masks and points do not take this
path, so they equal those of the CPU path.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from echo_lightning.data.batch import Batch, Sample, collate_samples
from echo_lightning.data.transforms import ClipTransform, resize_frames

# The parameters of one clip, in the order of their steps. C is the size of the frames that are
# sent, and S the model's image size. A step that changes nothing is left out.
CROP_KEY = "crop_coordinates"  # (2, C) source x of each column, and source y of each row
WARP_KEY = "inverse_affine"  # (2, 3) map from output to source pixels
LUT_KEY = "gray_lut"  # (256,) uint8
RESIZE_KEY = "resize_coordinates"  # (2, S), as for `CROP_KEY`
PARAMETER_KEYS = (CROP_KEY, WARP_KEY, LUT_KEY, RESIZE_KEY)

OUTSIDE_COORDINATE = -2  # samples only the zeros around an image


class DeferredSample(Sample):
    """A sample with (K, T, C, C) `frames`, and the result of `compute_parameters` for each view."""

    frame_parameters: list[dict[str, np.ndarray]]


def compute_parameters(
    transform: ClipTransform, clip_size: int, padded_size: int, image_size: int
) -> dict[str, np.ndarray]:
    """Convert the augmentation and enlargement of one clip to arrays for `transform_frames`.

    Args:
        transform: The augmentation. Its `scanner_rng` is ignored.
        clip_size: The height and width of the cached frames.
        padded_size: The size C to which they are padded with zeros, at the right and the bottom.
        image_size: The size S of the output.

    Returns:
        The parameters of each step that changes the clip, by key of `PARAMETER_KEYS`.
    """
    parameters: dict[str, np.ndarray] = {}
    if transform.crops or transform.flip:
        # Cropping and flipping images of pixel coordinates gives the source of each pixel.
        crop_and_flip = ClipTransform(transform.crops, transform.flip)
        images = _create_coordinate_images(clip_size)
        images, _, _ = crop_and_flip(images, images[:0], np.empty((0, 2)))
        coordinates = np.full((2, padded_size), OUTSIDE_COORDINATE, np.float32)
        coordinates[:, :clip_size] = _get_axis_coordinates(images)
        parameters[CROP_KEY] = coordinates
    if transform.affine is not None:
        inverse = np.linalg.inv(np.vstack([transform.affine, (0, 0, 1)]))
        parameters[WARP_KEY] = inverse[:2].astype(np.float32)
    if transform.gray_lut is not None:
        parameters[LUT_KEY] = transform.gray_lut
    if clip_size != image_size:
        parameters[RESIZE_KEY] = _compute_resize_coordinates(clip_size, image_size)
    return parameters


def collate_deferred_samples(samples: Sequence[DeferredSample]) -> Batch:
    """Collate samples for `transform_frames`.

    The batch has an (N, K, ...) tensor for each of `PARAMETER_KEYS` that any of its clips has.
    """
    padded_size = samples[0]["frames"].shape[-1]
    image_size = samples[0]["masks"].shape[-1]
    identities = {
        CROP_KEY: _compute_resize_coordinates(padded_size, padded_size),
        WARP_KEY: np.eye(2, 3, dtype=np.float32),
        LUT_KEY: np.arange(256, dtype=np.uint8),
        RESIZE_KEY: _compute_resize_coordinates(padded_size, image_size),
    }
    keys = {key for sample in samples for clip in sample["frame_parameters"] for key in clip}
    rows: list[dict[str, Any]] = [dict(sample) for sample in samples]
    for row in rows:
        clips = row.pop("frame_parameters")
        row |= {key: np.stack([clip.get(key, identities[key]) for clip in clips]) for key in keys}
    return collate_samples(rows)


def transform_frames(batch: Mapping[str, Any], device: torch.device) -> Batch:
    """Move the frames of a result of `collate_deferred_samples` to `device`, and transform them.

    Each step rounds to whole gray levels, as the CPU path does. Nothing synchronizes with the host.

    Returns:
        The batch that `Batch` documents. Only its `frames` are on `device`.
    """
    # As in Lightning, since an asynchronous copy to an MPS device has a race condition.
    non_blocking = device.type == "cuda"
    tensors = {
        key: batch[key].to(device, non_blocking=non_blocking).flatten(0, 1)
        for key in ("frames", *PARAMETER_KEYS)
        if key in batch
    }
    frames = tensors["frames"]  # (N * K, T, C, C)
    if CROP_KEY in tensors:
        frames = _resample_axes(frames, tensors[CROP_KEY])
    if WARP_KEY in tensors:
        frames = _warp_frames(frames, tensors[WARP_KEY])
    if LUT_KEY in tensors:
        frames = tensors[LUT_KEY].gather(1, frames.flatten(1).long()).view(frames.shape)
    if RESIZE_KEY in tensors:
        frames = _resample_axes(frames, tensors[RESIZE_KEY])
    result: Any = {key: value for key, value in batch.items() if key not in PARAMETER_KEYS}
    result["frames"] = frames.unflatten(0, batch["frames"].shape[:2])
    return result


def _create_coordinate_images(size: int) -> np.ndarray:
    """Return (2, size, size) float32 images of the x and the y coordinate of each pixel."""
    return np.indices((size, size), np.float32)[::-1]


def _get_axis_coordinates(images: np.ndarray) -> NDArray[np.float32]:
    """Return the (2, S) x of each column and y of each row, of (2, S, S) coordinate images."""
    return np.stack([images[0, 0], images[1, :, 0]])


@cache
def _compute_resize_coordinates(source_size: int, target_size: int) -> NDArray[np.float32]:
    """Return the (2, target_size) source coordinates at which `resize_frames` samples."""
    images = _create_coordinate_images(source_size)
    return _get_axis_coordinates(resize_frames(images, (target_size, target_size)))


def _resample_axes(frames: Tensor, coordinates: Tensor) -> Tensor:
    """Sample (B, T, C, C) frames at the (B, 2, S) source x of each column and y of each row."""
    x, y = torch.broadcast_tensors(coordinates[:, 0, None, :], coordinates[:, 1, :, None])
    return _sample_frames(frames, torch.stack([x, y], -1))


def _warp_frames(frames: Tensor, inverse_affine: Tensor) -> Tensor:
    """Sample (B, T, C, C) frames through (B, 2, 3) maps from output to source pixels."""
    pixels = torch.arange(frames.shape[-1], dtype=torch.float32, device=frames.device)
    x_step, y_step, origin = inverse_affine[:, None, None].unbind(-1)
    # `affine_grid` multiplies matrices, which TF32 would round to a twentieth of a pixel.
    return _sample_frames(
        frames, pixels[:, None] * x_step + pixels[:, None, None] * y_step + origin
    )


def _sample_frames(frames: Tensor, source_points: Tensor) -> Tensor:
    """Interpolate (B, T, C, C) uint8 frames bilinearly at (B, S, S, 2) pixels, with 0 outside."""
    grid = (2 * source_points + 1) / frames.shape[-1] - 1
    levels = functional.grid_sample(frames.float(), grid, align_corners=False)
    return levels.round_().to(torch.uint8)
