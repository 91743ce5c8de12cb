"""Feature extractors, which compute the input features of the graph's nodes.

Each maps (N, 1, S, S) frames in [0, 1] to one (N, C, G, G) feature map for each G in `grid_sizes`,
from coarse to fine. The last grid size is S; the others double from 2. The attribute
`out_channels` lists the C of each map.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from echo_lightning.nn.backbones import Encoder


class Stem(nn.Module):
    """A residual block that expands a grayscale frame to `width` channels at full resolution."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(1, width, 3, padding=1)
        self.norm = nn.BatchNorm2d(width)
        self.shortcut = nn.Conv2d(1, width, 1)
        self.dropout = nn.Dropout2d(dropout)

    def forward(self, frames: Tensor) -> Tensor:
        x = self.norm(self.convolution(frames)) + self.shortcut(frames)
        return self.dropout(x.relu()).contiguous(memory_format=torch.channels_last)


class UNetExtractor(nn.Module):
    """The paper's U-Net. The width doubles at each scale; a stage's input is its skip feature."""

    def __init__(self, grid_sizes: Sequence[int], stem_width: int, dropout: float) -> None:
        super().__init__()
        self.grid_sizes = grid_sizes
        encoder_channels = [stem_width * 2**level for level in range(len(grid_sizes))]
        self.out_channels = encoder_channels[::-1]
        self.stem = Stem(stem_width, dropout)
        self.down = nn.ModuleList(
            nn.Sequential(_create_conv_block(narrow, wide), _create_conv_block(wide, wide))
            for narrow, wide in pairwise(encoder_channels)
        )
        decoder_channels = list(pairwise(self.out_channels))
        self.up = nn.ModuleList(_create_conv_block(*channels) for channels in decoder_channels)
        # These fuse the upsampled features with the skip features.
        self.join = nn.ModuleList(_create_conv_block(*channels) for channels in decoder_channels)

    def forward(self, frames: Tensor) -> list[Tensor]:
        skips = [self.stem(frames)]
        for stage, grid_size in zip(self.down, reversed(self.grid_sizes[:-1]), strict=True):
            skips.append(functional.adaptive_max_pool2d(stage(skips[-1]), grid_size))
        feature_maps = [skips.pop()]
        for up_block, fusion_block, skip in zip(self.up, self.join, reversed(skips), strict=True):
            upsampled = up_block(functional.interpolate(feature_maps[-1], skip.shape[2:]))
            feature_maps.append(fusion_block(torch.cat([upsampled, skip], 1)))
        return feature_maps


class PoolingExtractor(nn.Module):
    """The paper's two ablations of the U-Net, which downsample the output of a wide stem.

    With `use_convolutions`, each coarser map comes from a residual block and max pooling.
    Otherwise it is the stem's output after average pooling.
    """

    def __init__(
        self, grid_sizes: Sequence[int], width: int, dropout: float, use_convolutions: bool
    ) -> None:
        super().__init__()
        self.grid_sizes = grid_sizes
        self.out_channels = [width] * len(grid_sizes)
        self.stem = Stem(width, dropout)
        block_count = len(grid_sizes) - 1 if use_convolutions else 0
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width))
            for _ in range(block_count)
        )

    def forward(self, frames: Tensor) -> list[Tensor]:
        x = self.stem(frames)
        if not self.blocks:
            return [functional.adaptive_avg_pool2d(x, grid_size) for grid_size in self.grid_sizes]
        feature_maps = [x]
        for block, grid_size in zip(self.blocks, reversed(self.grid_sizes[:-1]), strict=True):
            x = functional.adaptive_max_pool2d(block(x) + x, grid_size).relu()
            feature_maps.append(x)
        return feature_maps[::-1]


class FeaturePyramidExtractor(nn.Module):
    """Not in the paper: a feature pyramid on a timm encoder. Each grid uses the nearest scale."""

    def __init__(self, grid_sizes: Sequence[int], backbone: str, depth: int, width: int) -> None:
        super().__init__()
        self.grid_sizes = grid_sizes
        self.out_channels = [width] * len(grid_sizes)
        self.encoder = Encoder(backbone, depth)
        # The pyramid's 1×1 lateral blocks and 3×3 output blocks, from coarse to fine.
        self.narrow = nn.ModuleList(
            _create_conv_block(in_channels, width, kernel_size=1)
            for in_channels in self.encoder.feature_channels[::-1]
        )
        self.mix = nn.ModuleList(_create_conv_block(width, width) for _ in range(depth))

    def forward(self, frames: Tensor) -> list[Tensor]:
        skips = self.encoder(frames)[::-1]
        pyramid: list[Tensor] = []
        for lateral_block, output_block, skip in zip(self.narrow, self.mix, skips, strict=True):
            x = lateral_block(skip)
            if pyramid:
                x = x + _resize_feature_map(pyramid[-1], skip.shape[2])
            pyramid.append(output_block(x))
        return [_resize_nearest_scale(pyramid, grid_size) for grid_size in self.grid_sizes]


FeatureExtractor = UNetExtractor | PoolingExtractor | FeaturePyramidExtractor


def _resize_nearest_scale(pyramid: Sequence[Tensor], size: int) -> Tensor:
    """Return the map of `pyramid` whose resolution is nearest to `size`, resized to `size`."""
    nearest = min(pyramid, key=lambda feature_map: abs(feature_map.shape[2] - size))
    return _resize_feature_map(nearest, size)


def _resize_feature_map(feature_map: Tensor, size: int) -> Tensor:
    if feature_map.shape[2] == size:
        return feature_map
    mode = "area" if feature_map.shape[2] > size else "bilinear"
    return functional.interpolate(feature_map, size, mode=mode)


def _create_conv_block(in_channels: int, out_channels: int, kernel_size: int = 3) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2)
    return nn.Sequential(convolution, nn.ReLU(inplace=True), nn.BatchNorm2d(out_channels))
