"""The paper's encoder-decoder, as a standard U-Net because its layer table is unavailable."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


class EncoderDecoder(nn.Module):
    """Map (N, 1, S, S) frames in 0-1 to (N, classes, S, S) logits.

    Args:
        widths: The channel count of each scale, from the finest to the bottleneck.
        class_count: The number of output channels.
        batch_norm: Whether batch normalization follows each 3×3 convolution.
    """

    def __init__(self, widths: Sequence[int], class_count: int, batch_norm: bool) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            _create_conv_block(in_channels, out_channels, batch_norm)
            for in_channels, out_channels in pairwise([1, *widths])
        )
        self.up = nn.ModuleList(
            _create_conv_block(coarse_channels + skip_channels, skip_channels, batch_norm)
            for coarse_channels, skip_channels in pairwise(widths[::-1])
        )
        self.head = nn.Conv2d(widths[0], class_count, 1)

    def forward(self, frames: Tensor) -> Tensor:
        skips = [self.down[0](frames)]
        for block in list(self.down)[1:]:
            skips.append(block(functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for block, skip in zip(self.up, reversed(skips), strict=True):
            upsampled = functional.interpolate(x, skip.shape[-2:])
            x = block(torch.cat([upsampled, skip], dim=1))
        return self.head(x).float()


def _create_conv_block(in_channels: int, out_channels: int, batch_norm: bool) -> nn.Sequential:
    """Create two 3×3 convolutions, each with optional batch normalization and a ReLU."""
    layers: list[nn.Module] = []
    for channels in (in_channels, out_channels):
        layers += [
            nn.Conv2d(channels, out_channels, 3, padding=1, bias=not batch_norm),
            nn.BatchNorm2d(out_channels) if batch_norm else nn.Identity(),
            nn.ReLU(inplace=True),
        ]
    return nn.Sequential(*layers)
