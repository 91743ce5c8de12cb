"""Masking of a batch's frames for figures, which must not show text outside the sector."""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from echo_lightning.data.study import Recording

BatchT = TypeVar("BatchT", bound=Mapping[str, Any])


def mask_batch_for_display(batch: BatchT) -> BatchT:
    """Return a shallow copy of `batch` for `explain`, with `frames` set to 0 outside the sector.

    No figure can then show the text of a screen capture. The original frames are stored as
    `model_frames`.
    """
    frames = batch["frames"]
    masks = torch.zeros_like(frames[:, :, :1], device="cpu")
    for (sample_index, view_index), recording in np.ndenumerate(batch["recordings"]):
        if recording is not None:
            affine = batch["placement"][sample_index, view_index].cpu().double().numpy()
            mask = warp_display_mask(recording, affine, frames.shape[-1])
            masks[sample_index, view_index] = torch.from_numpy(mask)
    masked_frames = frames * masks.to(frames.device)
    return cast(BatchT, {**batch, "frames": masked_frames, "model_frames": frames})


def get_model_frames(batch: Mapping[str, Any]) -> torch.Tensor:
    """Return the frames that the model received, whether or not `batch` is masked for display."""
    return batch.get("model_frames", batch["frames"])


def warp_display_mask(
    recording: Recording, affine: np.ndarray, image_size: int
) -> NDArray[np.uint8]:
    """Transform `recording.display_mask` to the coordinates of a sample.

    Args:
        recording: The recording of one view of the sample.
        affine: (2, 3) transform from recording to sample pixels: the sample's `placement`.
        image_size: Height and width of the sample, in pixels.

    Returns:
        An (image_size, image_size) mask that is 1 for the pixels that a figure may show.
    """
    output_size = (image_size, image_size)
    mask = cv2.warpAffine(recording.display_mask, affine, output_size, flags=cv2.INTER_NEAREST)
    return np.asarray(mask, np.uint8)
