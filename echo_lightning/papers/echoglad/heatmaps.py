"""Decoding of landmark heatmaps, and the losses that train them.

The logits of a grid with G × G cells are (N, 4, G, G), with one heatmap for each landmark. Points
are (N, 4, 2), as (x, y), with the centers of pixels or cells at integer coordinates.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def compute_probabilities(logits: Tensor) -> Tensor:
    """Apply a spatial softmax to each landmark's heatmap."""
    return logits.flatten(2).softmax(2).view_as(logits)


def compute_soft_argmax(logits: Tensor) -> Tensor:
    """Return the (N, 4, 2) expected position of each landmark, in cells."""
    probabilities = compute_probabilities(logits)
    coordinates = torch.arange(logits.shape[2], device=logits.device)
    marginals = torch.stack([probabilities.sum(2), probabilities.sum(3)], dim=2)
    return (marginals * coordinates).sum(3)


def compute_spread(logits: Tensor) -> Tensor:
    """Return the (N, 4) RMS radius, in cells, of a Gaussian with each heatmap's entropy.

    The heatmap's variance would mostly measure the low background probability of distant cells.
    """
    entropy = torch.special.entr(compute_probabilities(logits)).sum((2, 3))
    return (entropy.exp() / (torch.pi * torch.e)).sqrt()


def is_inside_image(points: Tensor, image_size: int) -> Tensor:
    """Return an (N, 4) mask of the points inside the image. It is False for NaN."""
    return ((points >= -0.5) & (points < image_size - 0.5)).all(2)


def compute_paper_losses(
    grid_logits: Sequence[Tensor], points: Tensor, is_absent: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute the paper's losses, which round each landmark to one positive cell in each grid.

    Args:
        grid_logits: The logits of each grid, from coarse to fine.
        points: The labeled landmarks, in pixels. One that is NaN or outside the image is ignored,
            unless it is absent.
        is_absent: (N, 4) mask of the landmarks annotated as not in the image. All their cells are
            negative.

    Returns:
        The weighted binary cross-entropy, averaged over nodes and landmarks; and the squared error
        of the soft argmax relative to the grid size, summed over grids and averaged over images.
    """
    image_size = grid_logits[-1].shape[2]
    node_count = sum(logits[0, 0].numel() for logits in grid_logits)
    positive_weight = node_count / len(grid_logits)
    is_visible = is_inside_image(points, image_size)
    is_supervised = is_visible | is_absent
    cross_entropy = grid_logits[0].new_zeros(())
    squared_error = grid_logits[0].new_zeros(())
    for logits in grid_logits:
        grid_size = logits.shape[2]
        grid_points = _convert_to_grid_coordinates(points, image_size, grid_size)
        cells = grid_points.add(0.5).floor().clamp(0, grid_size - 1)
        cell_indices = (cells[..., 1:] * grid_size + cells[..., :1]).long()
        target_logits = logits.flatten(2).gather(2, cell_indices)[..., 0]
        # Score every cell as a negative, then replace the term of the positive cell.
        positive_loss = positive_weight * functional.softplus(-target_logits)
        correction = positive_loss - functional.softplus(target_logits)
        landmark_losses = functional.softplus(logits).sum((2, 3)) + correction * is_visible
        cross_entropy = cross_entropy + landmark_losses.where(is_supervised, 0).sum()
        offsets = (compute_soft_argmax(logits) - cells) / grid_size
        squared_error = squared_error + offsets.where(is_visible[..., None], 0).square().sum()
    landmark_count = is_supervised.sum().clamp(min=1)
    image_count = is_visible.any(1).sum().clamp(min=1)
    return cross_entropy / (node_count * landmark_count), squared_error / image_count


def compute_softmax_losses(
    grid_logits: Sequence[Tensor], points: Tensor, is_absent: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute losses that keep the labels' subpixel positions. These are not in the paper.

    Args:
        grid_logits: The logits of each grid, from coarse to fine.
        points: The labeled landmarks, in pixels. One that is NaN or outside the image is ignored.
        is_absent: Unused, since a softmax cannot represent an absent landmark.

    Returns:
        The cross-entropy of the spatial softmax with a bilinear target over four cells, averaged
        over grids; and the distance from the finest grid's soft argmax to the label, as a fraction
        of the image size. Both are averaged over landmarks.
    """
    image_size = grid_logits[-1].shape[2]
    is_visible = is_inside_image(points, image_size)
    cross_entropies = []
    for logits in grid_logits:
        grid_size = logits.shape[2]
        grid_points = _convert_to_grid_coordinates(points, image_size, grid_size)
        coordinates = torch.arange(grid_size, device=logits.device)
        cell_distances = (grid_points.clamp(0, grid_size - 1)[..., None] - coordinates).abs()
        x_weights, y_weights = (1 - cell_distances).relu().unbind(2)
        target_logits = ((logits * x_weights[:, :, None]).sum(3) * y_weights).sum(2)
        landmark_losses = logits.logsumexp((2, 3)) - target_logits
        cross_entropies.append(landmark_losses.where(is_visible, 0).sum())
    offsets = compute_soft_argmax(grid_logits[-1]) - points.nan_to_num()
    distance = offsets.where(is_visible[..., None], 0).norm(dim=2).sum() / image_size
    landmark_count = is_visible.sum().clamp(min=1)
    return torch.stack(cross_entropies).mean() / landmark_count, distance / landmark_count


def _convert_to_grid_coordinates(points: Tensor, image_size: int, grid_size: int) -> Tensor:
    """Convert `points` from pixels to cells. NaN is replaced, to keep the gradients finite."""
    return (points.nan_to_num() + 0.5) * grid_size / image_size - 0.5
