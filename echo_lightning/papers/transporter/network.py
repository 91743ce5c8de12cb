"""The Transporter's networks, in plain torch.

Input maps are (N, 10, S, S), unless `map_count` adds one. Features and heatmaps lie on a G × G
grid, where G is S / 4.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from timm.layers.cbam import CbamModule
from torch import Tensor, nn

from echo_lightning.papers.transporter.convolution import LargeImageConv2d
from echo_lightning.papers.transporter.physics import MAP_COUNT

Attention = Literal["sigma", "strength", "none"]

ENCODER_STRIDE = 4
INITIAL_SIGMA = 0.1  # in coordinates that span [-1, 1]
TYPICAL_MAP_RMS = 0.02  # the root mean square of an input map
CBAM_REDUCTION = 16


class EncoderOutput(NamedTuple):
    """The features and the K keypoints of N frames."""

    features: Tensor  # (N, C, G, G)
    points: Tensor  # (N, K, 2) as (x, y), from -1 at the first pixel to 1 at the last
    heatmaps: Tensor  # (N, K, G, G)


class TransporterNetwork(nn.Module):
    """The paper's FF-CNN (`features`), KeyNet (`keynet`, `key_head`) and RefineNet (`refine`).

    Args:
        widths: The number of channels at full, half and quarter resolution.
        keypoint_count: The number K of keypoints.
        attention: The heatmap parameter that each keypoint learns: its width `sigma`, its
            amplitude `strength`, or `none`.
        use_cbam: Append channel and spatial attention (CBAM) to both encoders.
        map_count: The number of input and output maps.
        use_sqrt: Both encoders take the square root of their input.
    """

    def __init__(
        self,
        widths: Sequence[int],
        keypoint_count: int,
        attention: Attention,
        use_cbam: bool,
        map_count: int = MAP_COUNT,
        use_sqrt: bool = False,
    ) -> None:
        super().__init__()
        self.features = _create_encoder(widths, use_cbam, map_count, use_sqrt)
        self.keynet = _create_encoder(widths, use_cbam, map_count, use_sqrt)
        self.key_head = nn.Conv2d(widths[-1], keypoint_count, 1)
        self.refine = _create_decoder(widths, map_count)
        log_sigma = torch.full((keypoint_count,), math.log(INITIAL_SIGMA))
        self.log_sigma = nn.Parameter(log_sigma, requires_grad=attention == "sigma")
        strength = torch.ones(keypoint_count)
        self.strength = nn.Parameter(strength, requires_grad=attention == "strength")
        self.to(memory_format=torch.channels_last)

    @property
    def sigma(self) -> Tensor:
        """The (K,) heatmap widths, in coordinates that span [-1, 1]."""
        return self.log_sigma.exp()

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """Reconstruct `target` from `source` and from the target's features at its keypoints.

        Args:
            source: (N, 10, S, S) maps of the earlier frames. No gradient flows through them.
            target: (N, 10, S, S) maps of the later frames.

        Returns:
            The (N, 10, S, S) reconstruction.
        """
        return self.reconstruct_target(source, target)[0]

    def reconstruct_target(self, source: Tensor, target: Tensor) -> tuple[Tensor, EncoderOutput]:
        """Return the result of `forward`, and the target's features and keypoints."""
        with torch.no_grad():
            encoded_source = self.encode_maps(source)
        encoded_target = self.encode_maps(target)
        return self.refine(transport_features(encoded_source, encoded_target)), encoded_target

    def encode_maps(self, maps: Tensor) -> EncoderOutput:
        """Compute the features, keypoints and Gaussian heatmaps of (N, 10, S, S) `maps`."""
        logits = self.key_head(self.keynet(maps))
        points = compute_soft_argmax(logits)
        coordinates = torch.linspace(-1, 1, logits.shape[2], device=maps.device)
        # The 2D Gaussian is separable, so it is the outer product of two 1D Gaussians.
        scaled_offsets = (coordinates - points[..., None]) / self.sigma[:, None, None]
        gaussian_x, gaussian_y = (-scaled_offsets.square()).exp().unbind(2)
        heatmaps = self.strength[:, None, None] * gaussian_y[..., None] * gaussian_x[:, :, None]
        return EncoderOutput(self.features(maps), points, heatmaps)

    def locate_keypoints(self, maps: Tensor) -> Tensor:
        """Return the (N, K, 2) keypoints of (N, 10, S, S) `maps`, as (x, y) in [-1, 1]."""
        return compute_soft_argmax(self.key_head(self.keynet(maps)))


def compute_soft_argmax(logits: Tensor) -> Tensor:
    """Compute the expected position under a spatial softmax.

    Args:
        logits: (N, K, G, G), with one map per keypoint.

    Returns:
        (N, K, 2) float32 positions, as (x, y) in [-1, 1].
    """
    probabilities = logits.float().flatten(2).softmax(2).unflatten(2, logits.shape[2:])
    coordinates = torch.linspace(-1, 1, logits.shape[2], device=logits.device)
    marginals = torch.stack([probabilities.sum(2), probabilities.sum(3)], dim=2)
    return (marginals * coordinates).sum(3)


def transport_features(source: EncoderOutput, target: EncoderOutput) -> Tensor:
    """Replace the source's features with the target's around the target's keypoints.

    With features Ψ and heatmaps Φ, start from F = Ψ(source), and for each keypoint update
    F ← (1 − Φ(source)) · (1 − Φ(target)) · F + Φ(target) · Ψ(target). F is always a weighted sum
    of the two frames' features, so the loop updates only the two single-channel weights.

    Returns:
        F, with shape (N, C, G, G).
    """
    source_weight = torch.ones_like(target.heatmaps[:, 0])
    target_weight = torch.zeros_like(target.heatmaps[:, 0])
    heatmap_pairs = zip(source.heatmaps.unbind(1), target.heatmaps.unbind(1), strict=True)
    for source_heatmap, target_heatmap in heatmap_pairs:
        background = (1 - source_heatmap) * (1 - target_heatmap)
        source_weight = background * source_weight
        target_weight = background * target_weight + target_heatmap
    return source.features * source_weight[:, None] + target.features * target_weight[:, None]


class _SqrtSequential(nn.Sequential):
    """A `Sequential` of the input's square root. A layer for it would shift the state dict keys."""

    def forward(self, maps: Tensor) -> Tensor:
        return super().forward(maps.sqrt())


def _create_encoder(
    widths: Sequence[int], use_cbam: bool, map_count: int, use_sqrt: bool
) -> nn.Sequential:
    """Create six blocks that convert (N, 10, S, S) maps to (N, widths[2], G, G) features."""
    width_1, width_2, width_3 = widths
    cbam_channels = max(width_3 // CBAM_REDUCTION, 1)
    container = _SqrtSequential if use_sqrt else nn.Sequential
    return container(
        _create_conv_block(map_count, width_1, kernel_size=7),
        _create_conv_block(width_1, width_1),
        _create_conv_block(width_1, width_2, stride=2),
        _create_conv_block(width_2, width_2),
        _create_conv_block(width_2, width_3, stride=2),
        _create_conv_block(width_3, width_3),
        CbamModule(width_3, rd_channels=cbam_channels) if use_cbam else nn.Identity(),
    )


def _create_decoder(widths: Sequence[int], map_count: int) -> nn.Sequential:
    """Create six blocks that convert (N, widths[2], G, G) features to (N, 10, S, S) maps."""
    width_1, width_2, width_3 = widths
    decoder = nn.Sequential(
        _create_conv_block(width_3, width_3),
        _create_conv_block(width_3, width_2),
        nn.UpsamplingBilinear2d(scale_factor=2),
        _create_conv_block(width_2, width_2),
        _create_conv_block(width_2, width_1),
        nn.UpsamplingBilinear2d(scale_factor=2),
        _create_conv_block(width_1, width_1),
        _create_conv_block(width_1, map_count, kernel_size=7),
    )
    # With the last BatchNorm's default scale of 1, the output is so much larger than the maps
    # that training collapses to all zeros.
    nn.init.constant_(decoder[-1].get_parameter("1.weight"), TYPICAL_MAP_RMS)
    return decoder


def _create_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Sequential:
    return nn.Sequential(
        LargeImageConv2d(in_channels, out_channels, kernel_size, stride),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )
