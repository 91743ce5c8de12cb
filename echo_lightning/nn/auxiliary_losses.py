"""Auxiliary segmentation losses, for training EF regression on a few hundred studies.

That many EF labels are too few to localize the left ventricle, so these losses supervise the
features with its cavity masks. They are not part of any of the original papers.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from echo_lightning.data.study import CAVITY

TYPICAL_CAVITY_FRACTION = 0.08  # of the frame's area; centers the log-area target on zero
MIN_CAVITY_FRACTION = 1e-3  # keeps the log area of an empty mask finite
MASK_CELLS_PER_AXIS = 8  # each feature-map position predicts this many cells, squared


class CavityAuxiliaryLoss(nn.Module):
    """Mask and area losses on the annotated ED and ES frames, for a convolutional network.

    Args:
        in_channels: Number of channels in the feature maps.
        embedding_dim: Length of a frame's embedding.
        mask_weight: Weight of the mask loss. If 0, its head is not created.
        area_weight: Weight of the area loss. If 0, its head is not created.
    """

    def __init__(
        self, in_channels: int, embedding_dim: int, mask_weight: float, area_weight: float
    ) -> None:
        super().__init__()
        self.mask_weight = mask_weight
        self.area_weight = area_weight
        if mask_weight:
            self.mask = nn.Linear(in_channels, MASK_CELLS_PER_AXIS**2)
        if area_weight:
            self.area = nn.Linear(embedding_dim, 1)

    def forward(
        self, feature_maps: Tensor, embeddings: Tensor, batch: Mapping[str, Any]
    ) -> dict[str, Tensor]:
        """Compute the weighted losses.

        Args:
            feature_maps: (N, in_channels, G, G), for all N frames of the batch, including padding.
            embeddings: (N, embedding_dim), for the same frames.
            batch: The batch, with the keys `valid`, `phases`, `traced` and `masks`.

        Returns:
            Scalar losses named `mask` and `area`. A loss whose weight is 0 is omitted.
        """
        if not self.mask_weight and not self.area_weight:
            return {}
        phases = batch["phases"]
        has_mask = batch["traced"] & (phases >= 0)
        feature_maps, embeddings = (
            select_frames(x.unflatten(0, batch["valid"].shape), phases)
            for x in (feature_maps, embeddings)
        )
        losses = {}
        if self.mask_weight:
            logits = self.mask(feature_maps.flatten(-2).mT)
            losses["mask"] = self.mask_weight * compute_mask_loss(logits, batch["masks"], has_mask)
        if self.area_weight:
            areas = self.area(embeddings)[..., 0]
            losses["area"] = self.area_weight * compute_area_loss(areas, batch["masks"], has_mask)
        return losses


def select_frames(values: Tensor, indices: Tensor) -> Tensor:
    """Select frames of each clip.

    Args:
        values: (B, views, T, ...) a value for each frame.
        indices: (B, views, N) positions along T. The -1 of an absent phase selects the first frame.

    Returns:
        (B, views, N, ...).
    """
    batch_size, view_count, frame_count = values.shape[:3]
    clip_starts = frame_count * torch.arange(batch_size * view_count, device=indices.device)
    flat_indices = clip_starts.view(batch_size, view_count, 1) + indices.clamp(min=0)
    return values.flatten(0, 2).index_select(0, flat_indices.flatten()).unflatten(0, indices.shape)


def compute_area_loss(log_areas: Tensor, masks: Tensor, has_mask: Tensor) -> Tensor:
    """Compute the mean absolute error of the predicted log cavity area.

    Args:
        log_areas: (...) predictions of log(cavity fraction / `TYPICAL_CAVITY_FRACTION`).
        masks: (..., S, S) label maps.
        has_mask: (...) bool, the frames to average over. The loss is 0 if there are none.
    """
    cavity_fractions = (masks == CAVITY).float().mean((-2, -1)).clamp(min=MIN_CAVITY_FRACTION)
    targets = (cavity_fractions / TYPICAL_CAVITY_FRACTION).log()
    return compute_masked_mean((log_areas - targets).abs(), has_mask)


def compute_mask_loss(logits: Tensor, masks: Tensor, has_mask: Tensor) -> Tensor:
    """Compute the mean binary cross-entropy of cavity masks that are predicted patch by patch.

    The target of each cell is the fraction of its pixels that lie in the cavity.

    Args:
        logits: (..., G × G, K × K), for a G × G grid of patches with K × K cells in each.
        masks: (..., S, S) label maps.
        has_mask: (...) bool, the frames to average over. The loss is 0 if there are none.
    """
    images = assemble_patches(logits.float())
    cavity_masks = (masks == CAVITY).float().view(-1, *masks.shape[-2:])
    targets = functional.adaptive_avg_pool2d(cavity_masks, images.shape[-1]).view_as(images)
    losses = functional.binary_cross_entropy_with_logits(images, targets, reduction="none")
    return compute_masked_mean(losses.mean((-2, -1)), has_mask)


def assemble_patches(patches: Tensor) -> Tensor:
    """Convert (..., G × G, K × K) row-major `patches` to (..., G K, G K) images."""
    grid_size, cells_per_axis = (round(count**0.5) for count in patches.shape[-2:])
    grid = patches.reshape(-1, grid_size, grid_size, cells_per_axis, cells_per_axis)
    image_size = grid_size * cells_per_axis
    return grid.transpose(2, 3).reshape(*patches.shape[:-2], image_size, image_size)


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` where the bool `mask` of the same shape is True, or else 0."""
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)
