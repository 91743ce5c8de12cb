"""A U-Net with a timm encoder."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from echo_lightning.errors import require
from echo_lightning.nn.backbones import Encoder


class UNet(nn.Module):
    """Maps (N, 1, S, S) frames in [0, 1] to (N, num_classes, S, S) logits.

    The decoder can stop below the input resolution, and the logits are upsampled bilinearly from
    there. Chamber contours are smooth, so the finest scales, which cost the most, add little.

    Args:
        backbone: Name of a convolutional timm model.
        encoder_depth: Number of the backbone's scales to use, from the finest.
        decoder_widths: Output channels of each decoder block, from coarse to fine. Each block
            upsamples by one scale, so there can be at most `encoder_depth - 1`.
        num_classes: Number of output channels.
    """

    def __init__(
        self, backbone: str, encoder_depth: int, decoder_widths: Sequence[int], num_classes: int
    ) -> None:
        super().__init__()
        require(
            0 < len(decoder_widths) < encoder_depth and min(decoder_widths) > 0,
            f"--model.decoder_widths must be from 1 to {encoder_depth - 1} positive numbers, "
            f"got {list(decoder_widths)}",
        )
        self.encoder = Encoder(backbone, encoder_depth)
        if len(decoder_widths) < encoder_depth - 1:  # the finest scale is not a skip connection
            self.encoder.defer_stem_activation()
        *skip_widths, in_channels = self.encoder.feature_channels
        self.stages = nn.ModuleList()
        for out_channels, skip_channels in zip(decoder_widths, reversed(skip_widths), strict=False):
            self.stages.append(_DecoderBlock(in_channels, skip_channels, out_channels))
            in_channels = out_channels
        self.head = nn.Conv2d(in_channels, num_classes, 1)

    def forward(self, frames: Tensor) -> Tensor:
        *skip_features, x = self.encoder(frames)
        for block in self.stages:
            x = block(x, skip_features.pop())
        return functional.interpolate(self.head(x).float(), frames.shape[-2:], mode="bilinear")


class _DecoderBlock(nn.Module):
    """Upsamples coarse features to the size of a skip connection and fuses the two.

    The attribute names are state-dict keys. `below` and `skip` project the coarse and the skip
    features to `out_channels` first, which keeps the 3 × 3 convolutions of `mix` cheap.
    """

    def __init__(self, in_channels: int, skip_channels: int, out_channels: int) -> None:
        super().__init__()
        self.below = _build_conv_block(in_channels, out_channels, kernel_size=1)
        self.skip = _build_conv_block(skip_channels, out_channels, kernel_size=1)
        self.mix = nn.Sequential(
            _build_conv_block(2 * out_channels, out_channels, kernel_size=3),
            _build_conv_block(out_channels, out_channels, kernel_size=3),
        )

    def forward(self, x: Tensor, skip_features: Tensor) -> Tensor:
        x = functional.interpolate(self.below(x), skip_features.shape[-2:], mode="bilinear")
        return self.mix(torch.cat([x, self.skip(skip_features)], dim=1))


def _build_conv_block(in_channels: int, out_channels: int, kernel_size: int) -> nn.Sequential:
    """Build a size-preserving convolution followed by batch normalization and ReLU."""
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )
