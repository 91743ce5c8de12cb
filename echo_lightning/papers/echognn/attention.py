"""The attention encoder, which predicts a weight for each frame and each ordered pair of frames.

The graph is complete, so it needs no edge index. Edge features are (N, T, T − 1, width), where
[:, i, k] is the edge between frame i and frame j = (i + k + 1) mod T.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from echo_lightning.nn.cpu_layers import CpuOptimizedDropout, SingleSampleBatchNorm


class AttentionEncoder(nn.Module):
    """Two networks with separate parameters: one predicts edge weights, the other node weights."""

    def __init__(self, in_features: int, width: int, dropout: float) -> None:
        super().__init__()
        self.edge_pairs = EdgeEncoder(in_features, width, dropout)
        self.node_pairs = EdgeEncoder(in_features, width, dropout)
        self.node_unit = MLPBlock(width, width, dropout)
        self.edge_head = nn.Linear(width, 1)
        self.node_head = nn.Linear(width, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_normal_(layer.weight)
                nn.init.constant_(layer.bias, 0.1)

    def forward(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Predict the graph's weights from (N, T, in_features) frame embeddings.

        Returns:
            float32 node logits (N, T), and edge logits (N, T, T) with −∞ on the diagonal.
        """
        clip_count, frame_count, _ = embeddings.shape
        node_features = self.node_unit(self.node_pairs(embeddings).sum(2) / frame_count)
        node_logits = self.node_head(node_features)[..., 0]
        edge_logits = self.edge_head(self.edge_pairs(embeddings))[..., 0].float()

        indices = torch.arange(frame_count, device=embeddings.device)
        neighbor_indices = ((indices[:, None] + indices[1:]) % frame_count).expand_as(edge_logits)
        edge_matrix = edge_logits.new_full((clip_count, frame_count, frame_count), -torch.inf)
        return node_logits.float(), edge_matrix.scatter(2, neighbor_indices, edge_logits)


class EdgeEncoder(nn.Module):
    """Message passing from nodes to edges, back to nodes, and to edges again."""

    def __init__(self, in_features: int, width: int, dropout: float) -> None:
        super().__init__()
        self.units = nn.ModuleList(
            MLPBlock(block_features, width, dropout)
            for block_features in (in_features, 2 * width, width, 3 * width)
        )

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map (N, T, in_features) frame embeddings to (N, T, T − 1, width) edge features."""
        input_block, edge_block, node_block, output_block = self.units
        edges = edge_block(input_block(embeddings), pairwise=True)
        nodes = node_block(edges.sum(2) / embeddings.shape[1])
        return output_block(nodes, pairwise=True, skip=edges)


class MLPBlock(nn.Module):
    """Linear, ELU, dropout, linear, ELU, and batch normalization over all nodes or all edges."""

    def __init__(self, in_features: int, width: int, dropout: float) -> None:
        super().__init__()
        self.first = nn.Linear(in_features, width)
        self.second = nn.Linear(width, width)
        self.dropout = CpuOptimizedDropout(dropout)
        self.norm = SingleSampleBatchNorm(width)

    def forward(self, x: Tensor, pairwise: bool = False, skip: Tensor | None = None) -> Tensor:
        """Apply the block to each node, or to each edge.

        Args:
            x: (N, T, C) node features.
            pairwise: Whether to apply the block to the concatenation [x_j, x_i] of each edge.
            skip: (N, T, T − 1, C) edge features to append to that concatenation.

        Returns:
            (N, T, T − 1, width) if `pairwise`, and otherwise (N, T, width).
        """
        x = self._project_pairs(x, skip) if pairwise else self.first(x)
        x = self.dropout(functional.elu(x))
        x = functional.elu(self.second(x))
        return self.norm(x.flatten(0, -2)).view(x.shape)

    def _project_pairs(self, x: Tensor, skip: Tensor | None) -> Tensor:
        """Apply the first linear layer to [x_j, x_i, skip], without building the concatenation.

        The result is a sum of one projection for each part, so each node is projected only once.
        """
        frame_count = x.shape[1]
        weights = self.first.weight.split(x.shape[2], dim=1)
        sources = functional.linear(x, weights[0])
        targets = functional.linear(x, weights[1], self.first.bias)
        # Window i of the cyclic sequence contains frames i + 1 to i + T − 1, modulo T.
        cyclic_sources = torch.cat([sources[:, 1:], sources[:, :-1]], dim=1)
        neighbors = cyclic_sources.unfold(1, frame_count - 1, 1).mT
        edges = (neighbors + targets[:, :, None]).contiguous()
        return edges if skip is None else edges + functional.linear(skip, weights[2])
