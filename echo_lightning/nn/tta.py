"""Test-time augmentation of segmentation networks by rotation and scaling."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

Segmenter = Callable[[Tensor], Tensor]  # (N, 1, S, S) images in 0-1 to (N, classes, S, S) logits
TTA_TRANSFORMS = ((6, 0.92), (-6, 0.92), (6, 1.08), (-6, 1.08))  # (degrees, scale)


def predict_mean_logits(
    network: Segmenter, images: Tensor, transforms: Sequence[tuple[float, float]]
) -> Tensor:
    """Average the logits of `images` and of their transformed copies, in one forward pass.

    Args:
        network: The segmentation network.
        images: (N, 1, S, S) images in 0-1.
        transforms: The (degrees, scale) of each copy, which is inverted on the copy's logits.

    Returns:
        (N, classes, S, S) float32 logits.
    """
    copies = [rotate_and_scale(images, degrees, scale, "zeros") for degrees, scale in transforms]
    original_logits, *copy_logits = network(torch.cat([images, *copies])).float().split(len(images))
    aligned_logits = [
        rotate_and_scale(logits, -degrees, 1 / scale, "border")
        for logits, (degrees, scale) in zip(copy_logits, transforms, strict=True)
    ]
    # One class at a time, so that the rounding of the mean does not depend on the class count.
    by_class = zip(*(x.split(1, dim=1) for x in (original_logits, *aligned_logits)), strict=True)
    return torch.stack([torch.cat(logits, 1).mean(1) for logits in by_class], dim=1)


def rotate_and_scale(images: Tensor, degrees: float, scale: float, padding_mode: str) -> Tensor:
    """Resample (N, C, S, S) `images` on a grid that is rotated and scaled about the center."""
    cos = scale * math.cos(math.radians(degrees))
    sin = scale * math.sin(math.radians(degrees))
    matrix = images.new_tensor([[cos, -sin, 0], [sin, cos, 0]]).expand(len(images), 2, 3)
    with torch.autocast(images.device.type, enabled=False):  # bfloat16 would round coordinates
        grid = functional.affine_grid(matrix, list(images.shape), align_corners=False)
        return functional.grid_sample(images, grid, padding_mode=padding_mode, align_corners=False)
