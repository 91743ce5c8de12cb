"""Augmentation of feature maps. Unlike augmentation of the frames, it keeps their cache valid."""

import torch
from torch import Tensor
from torch.nn import functional

# The limits at a strength of 1, in either direction.
MAX_ROTATION = 0.15  # radians
MAX_LOG_SCALE = 0.3
MAX_LOG_ASPECT_RATIO = 0.15
MAX_SHIFT = 0.15  # in coordinates that span [-1, 1]
MAX_LOG_GAIN = 0.8  # the maps are proportional to about the square of the frame's intensity


def add_noise(maps: Tensor, std: float) -> Tensor:
    """Add Gaussian noise to `maps` and clamp them to [0, 1], unless `std` is 0."""
    return (maps + std * torch.randn_like(maps)).clamp(0, 1) if std else maps


def augment_pairs(source: Tensor, target: Tensor, strength: float) -> tuple[Tensor, Tensor]:
    """Apply a random horizontal flip, affine transform and gain, equally to both maps of a pair.

    Args:
        source: (N, C, S, S) maps.
        target: (N, C, S, S) maps.
        strength: The multiplier of each limit. The flip's probability is always 0.5.

    Returns:
        The augmented source and target, in channels-last format.
    """
    samples = strength * (2 * torch.rand(7, len(source), device=source.device) - 1)
    rotation, log_scale, log_aspect_ratio, shift_x, shift_y, log_gain, flip = samples
    cosine = (MAX_ROTATION * rotation).cos()
    sine = (MAX_ROTATION * rotation).sin()
    scale = (MAX_LOG_SCALE * log_scale).exp()
    scale_x = scale.copysign(flip)
    scale_y = scale * (MAX_LOG_ASPECT_RATIO * log_aspect_ratio).exp()
    row_x = torch.stack([scale_x * cosine, -scale_y * sine, MAX_SHIFT * shift_x], 1)
    row_y = torch.stack([scale_x * sine, scale_y * cosine, MAX_SHIFT * shift_y], 1)
    gain = (MAX_LOG_GAIN * log_gain).exp()[:, None, None, None]
    with torch.autocast(source.device.type, enabled=False):  # bfloat16 would misplace the grid
        grid = functional.affine_grid(torch.stack([row_x, row_y], 1), list(source.shape), False)
        source, target = (
            gain * functional.grid_sample(maps, grid, align_corners=False)
            for maps in (source, target)
        )
    memory_format = torch.channels_last
    return source.to(memory_format=memory_format), target.to(memory_format=memory_format)
