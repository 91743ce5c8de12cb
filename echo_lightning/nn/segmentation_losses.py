"""Losses between (N, classes, S, S) logits and binary targets, with one sigmoid for each class.

The first class has weight 1, and each auxiliary class has weight 0.5.
"""

import torch
from torch import Tensor
from torch.nn import functional

IGNORED_LOGIT = -30  # gives a negligible loss against a target of 0
CROSS_ENTROPY_WEIGHT = 3


def encode_one_hot(masks: Tensor, labels: tuple[int, ...]) -> Tensor:
    """Convert (N, S, S) label maps to (N, len(labels), S, S) float targets."""
    return torch.stack([masks == label for label in labels], dim=1).float()


def ignore_unannotated_classes(logits: Tensor, targets: Tensor) -> Tensor:
    """Return logits that give no loss for a class whose target is empty in that frame."""
    return logits.where(targets.amax((2, 3), keepdim=True) > 0, IGNORED_LOGIT)


def compute_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the pixelwise binary cross-entropy."""
    losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return _reduce_losses(losses)


def compute_balanced_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Weight each frame's foreground and background equally, by n / (2 · n_class) per pixel."""
    foreground_fraction = targets.mean((2, 3), keepdim=True)
    weights = 0.5 / torch.where(targets > 0.5, foreground_fraction, 1 - foreground_fraction)
    losses = functional.binary_cross_entropy_with_logits(logits, targets, weights, reduction="none")
    return _reduce_losses(losses)


def compute_dice_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the soft Dice loss of each frame and class, plus cross-entropy for stability."""
    probabilities = logits.sigmoid()
    intersection = (probabilities * targets).sum((2, 3))
    dice = (2 * intersection + 1) / ((probabilities + targets).sum((2, 3)) + 1)
    return _reduce_losses(1 - dice) + CROSS_ENTROPY_WEIGHT * compute_cross_entropy(logits, targets)


def _reduce_losses(losses: Tensor) -> Tensor:
    """Sum (N, classes, ...) `losses` with the class weights, and average over the other axes.

    N = 0 gives 0, so that a batch without annotations still gives every parameter a gradient.
    """
    return (losses.sum() + losses[:, 0].sum()) / 2 / max(losses[:, 0].numel(), 1)
