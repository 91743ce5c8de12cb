"""Random masks over patches, frames and views, for B studies of K views and T frames."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from echo_lightning.nn.auxiliary_losses import select_frames
from echo_lightning.papers.gemtrans.network import GEMTransEncoder
from echo_lightning.papers.gemtrans.transformer import Encoding


class Visibility(NamedTuple):
    """The part of a batch that the encoder receives. A pixel is visible if both masks say so."""

    frame_indices: Tensor  # (B, K, V) the frames to encode; fewer than V may be visible
    token_indices: Tensor  # (B, K, M) the visible patches of all scales, in every frame of a clip
    frames: Tensor  # (B, K, T) bool; False for masked frames, masked views and padding
    patches: Tensor  # (B, K, G, G) bool, at the fine scale


class MaskedEncoding(NamedTuple):
    """The output of each level of the encoder, for the visible part of a batch."""

    frames: Encoding  # B × K × V sequences of M patches
    videos: Encoding  # B × K sequences of T frames
    studies: Encoding  # B sequences of K views


@dataclass(frozen=True)
class Masking:
    """Tube masking of patches, and masking of whole frames and views.

    The masks do not depend on the pixels, and the shapes depend only on the settings. At least one
    patch and one frame of a clip, and one view of a study, are visible.

    Attributes:
        grid_sizes: `SpatialEncoder.grid_sizes`. Whole patches of the coarsest scale are masked,
            because each scale would otherwise reveal what the other has to reconstruct.
        patch_ratio: Fraction of the patches to mask, at the same positions in a clip's frames.
        frame_ratio: Fraction of a clip's frames to mask, rounded down. Padding counts as masked.
        view_probability: Probability of masking one view of a study that has several.
    """

    grid_sizes: tuple[int, ...]
    patch_ratio: float
    frame_ratio: float
    view_probability: float

    def sample_visibility(
        self, valid: Tensor, generator: torch.Generator | None = None
    ) -> Visibility:
        """Draw masks for a batch's `valid` (B, K, T), with `generator` or the global one."""

        def sample_uniform(*shape: int) -> Tensor:
            return torch.rand(shape, generator=generator, device=valid.device)

        batch_size, view_count, frame_count = valid.shape
        has_view = valid.any(2)
        masked_view = (sample_uniform(batch_size, view_count) + has_view).argmax(1, keepdim=True)
        masks_view = sample_uniform(batch_size, 1) < self.view_probability
        masks_view &= has_view.sum(1, keepdim=True) > 1
        is_view_visible = torch.ones_like(has_view).scatter(1, masked_view, ~masks_view)

        visible_frame_count = frame_count - int(self.frame_ratio * frame_count)
        frame_indices = (sample_uniform(*valid.shape) + valid).topk(visible_frame_count).indices
        frames = torch.zeros_like(valid).scatter(2, frame_indices, True)
        frames &= valid & is_view_visible[..., None]

        grid_size = self.grid_sizes[0]
        coarsest_size = self.grid_sizes[-1]
        visible_count = max(round((1 - self.patch_ratio) * coarsest_size**2), 1)
        noise = sample_uniform(batch_size, view_count, coarsest_size**2)
        coarsest_indices = noise.topk(visible_count).indices
        token_indices = self._list_fine_indices(coarsest_indices)
        patches = valid.new_zeros(batch_size, view_count, grid_size**2)
        patches = patches.scatter(2, token_indices, True).unflatten(2, (grid_size, grid_size))
        if len(self.grid_sizes) > 1:
            token_indices = torch.cat([token_indices, grid_size**2 + coarsest_indices], 2)
        return Visibility(frame_indices, token_indices, frames, patches)

    def _list_fine_indices(self, coarsest_indices: Tensor) -> Tensor:
        """Return the indices of the fine patches that lie within the coarsest scale's patches."""
        grid_size = self.grid_sizes[0]
        factor = grid_size // self.grid_sizes[-1]
        grid = torch.arange(grid_size**2, device=coarsest_indices.device).view(1, grid_size, -1)
        fine_indices = functional.pixel_unshuffle(grid, factor).flatten(1).T
        return fine_indices[coarsest_indices].flatten(2)


def encode_visible(
    encoder: GEMTransEncoder, frames: Tensor, visibility: Visibility
) -> MaskedEncoding:
    """Encode the visible patches of standardized `frames` (B, K, T, S, S)."""
    frames = select_frames(frames, visibility.frame_indices)
    token_indices = visibility.token_indices[:, :, None].expand(*frames.shape[:3], -1)
    spatial = encoder.spatial(frames.flatten(0, 2), token_indices=token_indices.flatten(0, 2))
    summary = spatial.summary.unflatten(0, frames.shape[:3])
    embeddings = summary.new_zeros(*visibility.frames.shape, summary.shape[-1]).scatter(
        2, visibility.frame_indices[..., None].expand_as(summary), summary
    )
    return MaskedEncoding(spatial, *encoder.aggregate_frames(embeddings, visibility.frames))
