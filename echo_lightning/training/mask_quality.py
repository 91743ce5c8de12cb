"""Quality signals from the uncertainty and the consistency of a segmenter's masks."""

import torch
from torch import Tensor

from echo_lightning.nn.tta import Segmenter, rotate_and_scale
from echo_lightning.training import quality

QUALITY_FRAME_COUNT = 4
QUALITY_ANGLE = 10  # degrees
MIN_LOG_ARGUMENT = 1e-3  # keeps the signals of a perfect mask finite


def compute_mask_signals(
    network: Segmenter, images: Tensor, checks_orientation: bool = True
) -> dict[str, float]:
    """Compute the quality signals of (N, 1, S, S) `images` in 0-1, from one recording.

    On the anatomy that it was trained on, a segmenter gives sharp boundaries, and nearly the same
    masks for a slightly rotated image. On another view it does neither. On a mirrored image it is
    less certain than on the same image mirrored back.

    Args:
        network: Maps images to (N, classes, S, S) logits.
        images: Frames of one recording.
        checks_orientation: Whether to include `MIRRORED` and `INVERTED`, which double the time.

    Returns:
        Each signal by its name in `quality`, on a log scale. Higher values indicate a problem.
    """
    logits = _segment_rotations(network, images)
    upright, *rotations = logits.chunk(3)
    dice_errors = torch.cat(
        [_compute_dice_error(upright > 0, rotated > 0) for rotated in rotations]
    )
    disagreement = dice_errors.mean(0).clamp(min=MIN_LOG_ARGUMENT).log().mean().item()
    uncertainty = _compute_log_uncertainty(upright)
    signals = {
        quality.INSTABILITY: (disagreement + uncertainty) / 2,
        quality.DISAGREEMENT: disagreement,
    }
    if not checks_orientation:
        return signals
    mirrored = _segment_rotations(network, images.flip(3))
    inverted = network(images.flip(2)).float()
    return signals | {
        quality.MIRRORED: _compute_log_uncertainty(logits) - _compute_log_uncertainty(mirrored),
        quality.INVERTED: uncertainty - _compute_log_uncertainty(inverted),
    }


def _segment_rotations(network: Segmenter, frames: Tensor) -> Tensor:
    """Return the (3N, classes, S, S) logits of N frames, then of each rotation, rotated back."""
    logits = [network(frames).float()]
    for angle in (QUALITY_ANGLE, -QUALITY_ANGLE):
        rotated_logits = network(rotate_and_scale(frames, angle, 1, "zeros")).float()
        logits.append(rotate_and_scale(rotated_logits, -angle, 1, "border"))
    return torch.cat(logits)


def _compute_dice_error(first: Tensor, second: Tensor) -> Tensor:
    """Return the (N, classes) values of 1 - Dice between two (N, classes, S, S) masks."""
    total_area = first.sum((2, 3)) + second.sum((2, 3))
    return 1 - 2 * (first & second).sum((2, 3)) / total_area.clamp(min=1)


def _compute_log_uncertainty(logits: Tensor) -> float:
    """Return the log of each class's uncertain area over its area, averaged over the classes."""
    probabilities = logits.sigmoid()
    uncertain_area = (4 * probabilities * (1 - probabilities)).sum((2, 3))
    ratios = uncertain_area / probabilities.sum((2, 3)).clamp(min=1)
    return ratios.mean(0).clamp(min=MIN_LOG_ARGUMENT).log().mean().item()
