"""EchoGLAD's network: node features, message passing, and a heatmap for each landmark."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from echo_lightning.cardiac.calipers import LANDMARK_NAMES
from echo_lightning.nn.cpu_layers import CpuOptimizedDropout, apply_linear_batch_norm
from echo_lightning.papers.echoglad.features import FeatureExtractor
from echo_lightning.papers.echoglad.graph import GridHierarchy, ResidualGraphLayer


class LandmarkNetwork(nn.Module):
    """A graph network that classifies every node of `hierarchy` for each landmark.

    Args:
        extractor: Computes the feature maps. Only those of the grids in `hierarchy` are used.
        project_features: Whether to project each map to `width` channels. If False, the maps must
            already have that width.
        hierarchy: The graph.
        width: The number of features of each node.
        layer_count: The number of graph convolutions; 0 disables message passing.
        dropout: The dropout probability in the graph layers and the heads.
    """

    def __init__(
        self,
        extractor: FeatureExtractor,
        project_features: bool,
        hierarchy: GridHierarchy,
        width: int,
        layer_count: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.features = extractor
        self.hierarchy = hierarchy
        self.projections = nn.ModuleList(
            nn.Sequential(nn.Linear(channels, width), nn.ReLU())
            if project_features
            else nn.Identity()
            for channels in extractor.out_channels[-len(hierarchy.grid_sizes) :]
        )
        self.layers = nn.Sequential(
            *(
                ResidualGraphLayer(hierarchy, width, dropout, use_relu=index < layer_count - 1)
                for index in range(layer_count)
            )
        )
        self.heads = LandmarkHeads(width, dropout)

    def forward(self, frames: Tensor) -> list[Tensor]:
        """Map (N, 1, S, S) frames in [0, 1] to float32 (N, 4, G, G) logits for each grid."""
        feature_maps = self.features(frames)[-len(self.projections) :]
        # The layout is (nodes, N, width), so that one sparse product covers the entire batch.
        nodes = torch.cat(
            [
                projection(feature_map.flatten(2).permute(2, 0, 1).contiguous())
                for projection, feature_map in zip(self.projections, feature_maps, strict=True)
            ]
        )
        node_logits = self.heads(self.layers(nodes)).permute(1, 2, 0).float().contiguous()
        grid_logits = node_logits.split(self.hierarchy.node_counts, dim=2)
        return [
            logits.unflatten(2, (size, size))
            for logits, size in zip(grid_logits, self.hierarchy.grid_sizes, strict=True)
        ]


class LandmarkHeads(nn.Module):
    """An independent MLP for each landmark, all computed together as grouped layers.

    The layers of each have `width / 4`, `width / 8` and 1 outputs: 32, 16 and 1 in the paper.
    """

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        head_count = len(LANDMARK_NAMES)
        first_width = max(width // 4, 1)
        second_width = max(width // 8, 1)
        self.layers = nn.Sequential(
            nn.Linear(width, head_count * first_width),
            nn.BatchNorm1d(head_count * first_width),
            nn.ReLU(inplace=True),
            CpuOptimizedDropout(dropout),
            GroupedLinear(head_count, first_width, second_width),
            nn.BatchNorm1d(head_count * second_width),
            nn.ReLU(inplace=True),
            CpuOptimizedDropout(dropout),
            GroupedLinear(head_count, second_width, 1),
        )

    def forward(self, nodes: Tensor) -> Tensor:
        """Map (nodes, N, width) features to (nodes, N, 4) logits."""
        layers: Any = self.layers
        linear, norm = layers[:2]
        x = apply_linear_batch_norm(nodes.flatten(0, 1), linear.weight, linear.bias, norm)
        return layers[2:](x).unflatten(0, nodes.shape[:2])


class GroupedLinear(nn.ModuleList):
    """Linear layers that each map one group of `in_features` channels to `out_features`."""

    def __init__(self, group_count: int, in_features: int, out_features: int) -> None:
        super().__init__(nn.Linear(in_features, out_features) for _ in range(group_count))

    def forward(self, x: Tensor) -> Tensor:
        weight = torch.block_diag(*(layer.weight for layer in self))
        bias = torch.cat([layer.get_parameter("bias") for layer in self])
        return functional.linear(x, weight, bias)
