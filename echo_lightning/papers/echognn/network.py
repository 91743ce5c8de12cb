"""EchoGNN's network: an encoder from clips to a weighted graph of frames, and a graph regressor."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import DenseGCNConv

from echo_lightning.nn.cpu_layers import CpuOptimizedDropout, SingleSampleBatchNorm
from echo_lightning.papers.echognn.attention import AttentionEncoder
from echo_lightning.papers.echognn.video import VideoEncoder

Pooling = Literal["max", "sum"]
EPSILON = 1e-12  # the minimum of every divisor, since a sigmoid can underflow to 0


class FrameGraph(NamedTuple):
    """Complete graphs for N clips of K views with T frames each. Nodes are ordered by view.

    Attributes:
        embeddings: (N, K·T, width) node features.
        feature_maps: (N, K·T, C, G, G) output of the video encoder's last block.
        node_logits: (N, K·T) logits of the frame weights.
        edge_logits: (N, K·T, K·T) logits of the edge weights; −∞ on the diagonal.
    """

    embeddings: Tensor
    feature_maps: Tensor
    node_logits: Tensor
    edge_logits: Tensor

    def compute_adjacency(self) -> Tensor:
        """Return the edge weights divided by each graph's maximum, with a zero diagonal."""
        weights = self.edge_logits.sigmoid()
        return weights / weights.amax((1, 2), keepdim=True).clamp(min=EPSILON)


class GraphEncoder(nn.Module):
    """The video and attention encoders, which are the part of the network that is pretrained.

    `mean` and `std` standardize gray levels in [0, 1].
    """

    def __init__(
        self, video: VideoEncoder, attention: AttentionEncoder, mean: float, std: float
    ) -> None:
        super().__init__()
        self.video = video
        self.attention = attention
        self.mean = mean
        self.std = std

    def forward(self, frames: Tensor, valid: Tensor) -> FrameGraph:
        """Build the graph of each clip.

        Args:
            frames: (N, K, T, S, S) uint8 gray levels.
            valid: (N, K, T) mask. Other frames are 0 after standardization, and remain nodes.
        """
        clips = frames.to(self.video.project.weight.dtype).sub_(255 * self.mean)
        clips = clips.mul_(valid[..., None, None] / (255 * self.std)).flatten(0, 1)
        embeddings, feature_maps = self.video(clips)
        embeddings = embeddings.reshape(frames.shape[0], -1, *embeddings.shape[2:])
        feature_maps = feature_maps.reshape(frames.shape[0], -1, *feature_maps.shape[2:])
        return FrameGraph(embeddings, feature_maps, *self.attention(embeddings))


class GraphRegressor(nn.Module):
    """Graph convolutions, pooling weighted by the frame weights, and two heads.

    Args:
        node_count: The number of nodes of every graph, K·T.
        widths: The width of the embeddings, then the output width of each graph convolution.
        head_width: The hidden width of both heads.
        class_count: The number of EF ranges.
        dropout: The dropout probability after each hidden layer.
        pooling: Divide the weighted sum of the nodes by `node_count` times the `max` weight, or by
            the `sum` of the weights.
    """

    def __init__(
        self,
        node_count: int,
        widths: Sequence[int],
        head_width: int,
        class_count: int,
        dropout: float,
        pooling: Pooling,
    ) -> None:
        super().__init__()
        self.pooling = pooling
        width = widths[-1]

        def create_activation(channels: int) -> nn.Sequential:
            return nn.Sequential(
                SingleSampleBatchNorm(channels), nn.ELU(), CpuOptimizedDropout(dropout)
            )

        def create_head(out_features: int) -> nn.Sequential:
            return nn.Sequential(
                nn.Linear(width, head_width),
                create_activation(head_width),
                nn.Linear(head_width, out_features),
            )

        # `improved` sets the diagonal of the adjacency matrix to 2.
        self.layers = nn.ModuleList(
            DenseGCNConv(in_channels, out_channels, improved=True)
            for in_channels, out_channels in pairwise(widths)
        )
        # Before pooling, batch normalization treats the node axis as its channel axis.
        self.activations = nn.ModuleList(create_activation(node_count) for _ in self.layers)
        self.readout = nn.Sequential(
            nn.Linear(width, width), create_activation(node_count), nn.Linear(width, width)
        )
        self.ef_head = create_head(1)
        self.class_head = create_head(class_count)

    def forward(self, graph: FrameGraph) -> tuple[Tensor, Tensor]:
        """Return the (N,) EF in [0, 1], and the (N, class_count) logits of the EF ranges."""
        # bfloat16 would quantize EF to 0.4 percentage points, and this part costs little.
        with torch.autocast(graph.node_logits.device.type, enabled=False):
            parameter = next(self.parameters())
            x = graph.embeddings.to(parameter)
            adjacency = graph.compute_adjacency().to(parameter)
            weights = graph.node_logits.sigmoid().to(parameter)
            for layer, activation in zip(self.layers, self.activations, strict=True):
                x = activation(layer(x, adjacency))
            divisor = weights.sum(1) if self.pooling == "sum" else weights.amax(1) * x.shape[1]
            weighted_sum = (functional.elu(self.readout(x)) * weights[..., None]).sum(1)
            pooled = weighted_sum / divisor.clamp(min=EPSILON)[:, None]
            return self.ef_head(pooled)[:, 0].sigmoid(), self.class_head(pooled)
