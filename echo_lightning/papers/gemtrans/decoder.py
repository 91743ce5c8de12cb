"""The decoder of masked pretraining, for B studies of K views and T frames, V of them encoded.

It predicts standardized frames at a resolution of R × R. It is shallow, so that the encoder does
most of the work, and so that it costs less than the masked patches would.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from echo_lightning.nn.auxiliary_losses import assemble_patches
from echo_lightning.papers.gemtrans.masking import MaskedEncoding
from echo_lightning.papers.gemtrans.network import GEMTransEncoder
from echo_lightning.papers.gemtrans.transformer import Encoding

HEAD_WIDTH = 32  # of an attention head
MLP_RATIO = 4  # hidden width of the MLPs that predict whole frames, in decoder widths


class Decoding(NamedTuple):
    """The predictions of the patch level, the frame level and, twice, the view level."""

    frames: Tensor  # (B, K, V, R, R) the encoded frames, minus the mean image
    motion: Tensor  # (B, K, T, R, R) each frame, minus the mean of its clip
    clip_mean: Tensor  # (B, K, R, R) the mean of each clip over time, minus the mean image
    activity: Tensor  # (B, K, G, G) how much each patch varies over time, minus its mean


class MaskedDecoder(nn.Module):
    """A decoder for each level of `encoder`, which is read for its dimensions only.

    Args:
        encoder: The encoder to pretrain.
        view_count: K.
        width: Width of the cross-attention. It must be a multiple of `HEAD_WIDTH`.
        resolution: R, a multiple of the number of fine patches along an axis.
    """

    def __init__(
        self, encoder: GEMTransEncoder, view_count: int, width: int, resolution: int
    ) -> None:
        super().__init__()
        self.view_count = view_count
        self.resolution = resolution
        spatial_width = encoder.spatial.width
        grid_size = encoder.spatial.grid_size
        self.grid_size = grid_size
        hidden_width = MLP_RATIO * width
        self.queries = nn.Parameter(torch.randn(grid_size**2, width))
        self.key_value = nn.Sequential(
            nn.LayerNorm(spatial_width), nn.Linear(spatial_width, 2 * width)
        )
        self.patch_mlp = _create_mlp(width, width, (resolution // grid_size) ** 2)
        self.frame_mlp = _create_mlp(spatial_width, hidden_width, resolution**2)
        self.motion_mlp = _create_mlp(encoder.temporal.width, hidden_width, resolution**2)
        self.mean_mlp = _create_mlp(encoder.video.width, hidden_width, view_count * resolution**2)
        self.activity_mlp = _create_mlp(
            encoder.video.width, hidden_width, view_count * grid_size**2
        )

    def forward(self, encoding: MaskedEncoding) -> Decoding:
        """Decode each level's tokens. The temporal tokens of masked frames hold only a position."""
        frames, videos, studies = encoding
        shape = (studies.summary.shape[0], self.view_count, -1, self.resolution, self.resolution)
        return Decoding(
            self._decode_frames(frames).view(shape),
            self.motion_mlp(videos.tokens + videos.summary[:, None]).view(shape),
            self.mean_mlp(studies.summary).view(shape)[:, :, 0],
            self.activity_mlp(studies.summary).view(*shape[:2], self.grid_size, self.grid_size),
        )

    def _decode_frames(self, encoding: Encoding) -> Tensor:
        """Decode N frames to (N, R × R), with a query per patch that attends to the visible ones.

        The class token predicts the whole frame too. It is all that the next level receives, and
        reconstruction from the patch tokens alone would leave it untrained.
        """
        key_values = self.key_value(encoding.tokens).unflatten(2, (2, -1, HEAD_WIDTH))
        keys, values = key_values.permute(2, 0, 3, 1, 4)
        queries = self.queries.unflatten(1, (-1, HEAD_WIDTH)).transpose(0, 1)
        context = functional.scaled_dot_product_attention(
            queries.expand(keys.shape[0], -1, -1, -1), keys, values
        )
        patches = self.patch_mlp(self.queries + context.transpose(1, 2).flatten(2))
        return assemble_patches(patches).flatten(1) + self.frame_mlp(encoding.summary)


def _create_mlp(input_width: int, hidden_width: int, output_width: int) -> nn.Sequential:
    """Create an MLP whose initial output is zero, so that training starts at the mean image."""
    output_layer = nn.Linear(hidden_width, output_width)
    nn.init.zeros_(output_layer.weight)
    nn.init.zeros_(output_layer.bias)
    return nn.Sequential(
        nn.LayerNorm(input_width), nn.Linear(input_width, hidden_width), nn.GELU(), output_layer
    )
