"""Extraction of the evaluation clips from a sample that contains full videos."""

import numpy as np
import torch
from torch import Tensor

from echo_lightning.data.batch import Batch
from echo_lightning.data.sampling import Inputs


def extract_clips(batch: Batch, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Split the first sample of `batch` into N clips. A sample that is a clip is returned as is.

    Returns:
        The (N, K, T, S, S) frames, and their (N, K, T) indices in the videos. An index of -1 marks
        padding, whose frame has arbitrary content.
    """
    if not batch["whole"][0]:
        return batch["frames"][:1], batch["index"][:1]
    sampler = inputs.frame_sampler
    recordings = batch["recordings"][0]
    clip_count = max(sampler.count_clips(recording) for recording in recordings if recording)
    padded_indices = np.full((clip_count, len(recordings), inputs.frames), -1)
    for clip, view in np.ndindex(clip_count, len(recordings)):
        if recording := recordings[view]:
            start = sampler.get_evaluation_start(recording, clip)
            indices = sampler.select_frames(recording, start)
            padded_indices[clip, view, : len(indices)] = indices
    frame_indices = torch.as_tensor(padded_indices, device=batch["frames"].device)
    view_indices = torch.arange(len(recordings))[:, None]
    return batch["frames"][0, view_indices, frame_indices], frame_indices
