"""Temporal resampling of padded clips, so that a short video fills all T positions."""

import torch
from torch import Tensor


def compute_time_indices(valid: Tensor) -> Tensor:
    """Spread each view's valid frames evenly over T positions, repeating frames if necessary.

    Args:
        valid: (N, K, T) bool; False for the padding that follows the frames.

    Returns:
        (N, K, T) int64 positions along T, for `gather_frames`.
    """
    fractions = torch.linspace(0, 1, valid.shape[2], device=valid.device)
    last_indices = (valid.sum(2, keepdim=True) - 1).clamp(min=0)
    return (fractions * last_indices).round().long()


def gather_frames(values: Tensor, time_indices: Tensor) -> Tensor:
    """Index (N, K, T, ...) `values` along T with (N, K, T) `time_indices`."""
    batch_size, view_count, frame_count = time_indices.shape
    clip_offsets = torch.arange(0, time_indices.numel(), frame_count, device=time_indices.device)
    return values.flatten(0, 2)[time_indices + clip_offsets.view(batch_size, view_count, 1)]


def resample_phase_indices(phase_indices: Tensor, valid: Tensor) -> Tensor:
    """Locate the ED and ES frames in the resampled clips.

    Args:
        phase_indices: (N, K, 2) positions of ED and ES along T; -1 if outside the clip.
        valid: (N, K, T) bool; False for padding.

    Returns:
        (N, K, 2) positions after resampling; -1 where `phase_indices` is -1.
    """
    distances = (compute_time_indices(valid)[..., None] - phase_indices[:, :, None]).abs()
    return distances.argmin(2).where(phase_indices >= 0, -1)
