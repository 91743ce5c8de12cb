"""The GEMTrans encoder, for B studies of K views, T frames and G × G patches."""

from itertools import pairwise
from typing import NamedTuple

from torch import Tensor, nn

from echo_lightning.nn.cpu_layers import SingleSampleBatchNorm
from echo_lightning.papers.gemtrans.spatial import SpatialEncoder
from echo_lightning.papers.gemtrans.transformer import Encoding, SequenceEncoder, TransformerConfig

# Mean gray level up to which a region is black. It exceeds compression noise outside the sector.
BLACK_THRESHOLD = 3


class EncoderOutput(NamedTuple):
    """Embeddings, and the class tokens' attention, which is zero where `valid` is False."""

    study_embedding: Tensor  # (B, width) the input of the heads
    patch_attention: Tensor  # (B, K, T, G, G)
    frame_attention: Tensor  # (B, K, T)
    view_attention: Tensor  # (B, K)
    frame_embeddings: Tensor  # (B, K, T, width)
    patch_tokens: Tensor  # (B, K, T, G × G, width) the fine patches at the last block's input
    coarse_attention: Tensor | None = None  # (B, K, T, C, C) if there are two scales


class GEMTransEncoder(nn.Module):
    """Three transformers that aggregate patches to frames, frames to videos and videos to a study.

    Args:
        spatial: The transformer over patches.
        temporal: Dimensions of the transformer over frames.
        video: Dimensions of the transformer over views.
        view_count: K.
        frame_count: T.
        dropout: Dropout rate of the temporal and video transformers.
        center_frames: Subtract each clip's mean from its frame embeddings.
        normalize_frames: Apply batch normalization to the frame embeddings.
    """

    def __init__(
        self,
        spatial: SpatialEncoder,
        temporal: TransformerConfig,
        video: TransformerConfig,
        view_count: int,
        frame_count: int,
        dropout: float,
        center_frames: bool = False,
        normalize_frames: bool = False,
    ) -> None:
        super().__init__()
        self.spatial = spatial
        self.center_frames = center_frames
        self.norm = (
            SingleSampleBatchNorm(spatial.width, affine=False)
            if normalize_frames
            else nn.Identity()
        )
        self.temporal = SequenceEncoder(spatial.width, frame_count, temporal, dropout)
        self.video = SequenceEncoder(temporal.width, view_count, video, dropout)

    def forward(
        self, frames: Tensor, valid: Tensor, rollout: bool = False, patch_mask: Tensor | None = None
    ) -> EncoderOutput:
        """Encode a batch of studies.

        Args:
            frames: (B, K, T, S, S) standardized clips.
            valid: (B, K, T), False for padded frames and missing views, which have no effect.
            rollout: Return attention rollout instead of the last block's attention.
            patch_mask: (B, K, patches of all scales), False for the patches to skip.
        """
        if patch_mask is not None:
            patch_mask = patch_mask[:, :, None].expand(*valid.shape, -1).flatten(0, 2)
        # Padding is encoded too: selecting the valid frames would make the shapes data-dependent.
        spatial = self.spatial(frames.flatten(0, 2), rollout, patch_mask)
        embeddings, attention, tokens = (x.unflatten(0, valid.shape) for x in spatial)
        videos, study = self.aggregate_frames(embeddings, valid, rollout)
        grid_size = self.spatial.grid_size
        attention = attention * valid[..., None]
        coarse_attention = None
        if coarse_size := self.spatial.coarse_grid_size:
            coarse_attention = attention[..., grid_size**2 :].unflatten(-1, (coarse_size, -1))
        return EncoderOutput(
            study_embedding=study.summary,
            patch_attention=attention[..., : grid_size**2].unflatten(-1, (grid_size, -1)),
            frame_attention=videos.attention.view(valid.shape),
            view_attention=study.attention,
            frame_embeddings=embeddings,
            patch_tokens=tokens[..., : grid_size**2, :],
            coarse_attention=coarse_attention,
        )

    def aggregate_frames(
        self, embeddings: Tensor, valid: Tensor, rollout: bool = False
    ) -> tuple[Encoding, Encoding]:
        """Run the temporal and the video transformer on frame `embeddings` (B, K, T, width).

        Returns:
            The encodings of the B × K videos and of the B studies.
        """
        tokens = self.create_frame_tokens(embeddings, valid)
        videos = self.temporal(tokens.flatten(0, 1), valid.flatten(0, 1), rollout)
        study = self.video(videos.summary.unflatten(0, valid.shape[:2]), valid.any(2), rollout)
        return videos, study

    def create_frame_tokens(self, embeddings: Tensor, valid: Tensor) -> Tensor:
        """Convert `embeddings` (B, K, T, width) to the temporal transformer's inputs.

        The result does not depend on the embeddings where `valid` is False.
        """
        is_valid = valid[..., None]
        if not isinstance(self.norm, nn.Identity):
            embeddings = self._normalize_embeddings(embeddings.flatten(0, 2), valid.flatten())
        tokens = embeddings.view(*valid.shape, self.spatial.width).where(is_valid, 0)
        if not self.center_frames:
            return tokens
        return tokens - tokens.sum(2, keepdim=True) / is_valid.sum(2, keepdim=True).clamp(min=1)

    def _normalize_embeddings(self, embeddings: Tensor, valid: Tensor) -> Tensor:
        """Apply `norm` to (N, width) `embeddings`, with the statistics of the `valid` (N,) rows."""
        if not self.training:
            return self.norm(embeddings)
        # Invalid rows are set to the mean, and the others are scaled to preserve the variance.
        is_valid = valid[:, None]
        valid_fraction = valid.float().mean()
        mean = embeddings.where(is_valid, 0).mean(0) / valid_fraction
        scale = valid_fraction.rsqrt()
        return self.norm(mean + scale * (embeddings - mean).where(is_valid, 0)) / scale


def create_mlp_head(*widths: int, dropout: float) -> nn.Sequential:
    """Create an MLP with the layer sizes `widths`, and ReLU and dropout between its layers."""
    layers: list[nn.Module] = []
    for input_width, output_width in pairwise(widths):
        layers += [nn.Linear(input_width, output_width), nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers[:-2])
