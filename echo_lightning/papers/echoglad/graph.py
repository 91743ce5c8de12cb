"""The hierarchical graph, which is the same for every image, and its message-passing layers."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_undirected

from echo_lightning.nn.cpu_layers import CpuOptimizedDropout, apply_linear_batch_norm

ParentAssignment = Literal["aligned", "release"]


@dataclass(frozen=True)
class GridHierarchy:
    """A graph over square grids. Nodes are ordered by grid, then in row-major order.

    Each node is connected to its four neighbors, and to its parent in the next coarser grid.

    Attributes:
        grid_sizes: The number of cells along each axis of each grid, from coarse to fine. The
            last grid has one node for each pixel.
        parent_assignment: With `aligned`, a node's parent is the cell that contains it. With
            `release`, 2×2 blocks of pixels map to the central cells, as in the authors' code.
    """

    grid_sizes: tuple[int, ...]
    parent_assignment: ParentAssignment = "aligned"

    @property
    def node_counts(self) -> list[int]:
        return [size * size for size in self.grid_sizes]

    def create_edge_index(self) -> Tensor:
        """Return (2, E) node indices, with each undirected edge in both directions."""
        node_indices = torch.arange(sum(self.node_counts)).split(self.node_counts)
        grids = [
            indices.view(size, size)
            for indices, size in zip(node_indices, self.grid_sizes, strict=True)
        ]
        endpoints = [(grid[:-1], grid[1:]) for grid in grids]
        endpoints += [(grid[:, :-1], grid[:, 1:]) for grid in grids]
        for coarse, fine in pairwise(grids):
            rows = torch.arange(len(fine))
            if self.parent_assignment == "release" and fine is grids[-1]:
                margin = (len(coarse) - (len(fine) + 1) // 2) // 2
                parent_rows = margin + rows // 2
            else:
                parent_rows = rows * len(coarse) // len(fine)
            # The grids are square, so columns map in the same way as rows.
            endpoints.append((coarse[parent_rows[:, None], parent_rows], fine))
        return to_undirected(torch.cat([torch.stack(pair).flatten(1) for pair in endpoints], dim=1))


@cache
@torch.inference_mode(False)  # training reuses the cached tensor
def get_normalized_adjacency(
    hierarchy: GridHierarchy, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """Return D^-½ (A + I) D^-½ as a cached sparse CSR matrix with int32 indices."""
    node_count = sum(hierarchy.node_counts)
    edge_index, weights = gcn_norm(hierarchy.create_edge_index(), num_nodes=node_count, dtype=dtype)
    shape = (node_count, node_count)
    with warnings.catch_warnings(action="ignore"):  # torch warns that CSR tensors are in beta
        matrix = torch.sparse_coo_tensor(edge_index, weights, shape).to_sparse_csr()
        row_offsets = matrix.crow_indices().int()
        column_indices = matrix.col_indices().int()
        matrix = torch.sparse_csr_tensor(row_offsets, column_indices, matrix.values(), shape)
        return matrix.to(device)


@cache
def get_neighbor_tables(hierarchy: GridHierarchy) -> list[tuple[Tensor, Tensor]]:
    """Return the normalized adjacency matrix as padded rows, since ONNX has no sparse product.

    Returns:
        For each grid, the (nodes, D) indices of its nodes' neighbors and their (nodes, 1, D)
        weights. D is the grid's maximum degree, and padding has weight 0.
    """
    matrix = get_normalized_adjacency(hierarchy, torch.device("cpu"), torch.float32)
    row_offsets = matrix.crow_indices().long()
    grid_starts = row_offsets[:-1, None].split(hierarchy.node_counts)
    grid_stops = row_offsets[1:, None].split(hierarchy.node_counts)
    tables = []
    for starts, stops in zip(grid_starts, grid_stops, strict=True):
        offsets = starts + torch.arange(int((stops - starts).max()))
        entries = offsets.minimum(stops - 1)
        weights = matrix.values()[entries] * (offsets < stops)
        tables.append((matrix.col_indices()[entries].long(), weights[:, None]))
    return tables


class GraphConvolution(nn.Linear):
    """torch-geometric's `GCNConv` on one fixed graph, for (nodes, batch, width) features."""

    def __init__(self, hierarchy: GridHierarchy, width: int) -> None:
        super().__init__(width, width)
        self.hierarchy = hierarchy
        nn.init.xavier_uniform_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.aggregate_neighbors(x))

    def aggregate_neighbors(self, x: Tensor) -> Tensor:
        """Return the weighted sum of each node's features and those of its neighbors."""
        if torch.onnx.is_in_onnx_export():
            features = x.flatten(1)
            tables = get_neighbor_tables(self.hierarchy)
            sums = [
                weights @ functional.embedding(indices, features) for indices, weights in tables
            ]
            return torch.cat(sums).view(x.shape)
        dtype = torch.promote_types(x.dtype, torch.float32)  # sparse kernels lack half precision
        with torch.autocast(x.device.type, enabled=False):
            aggregated = _multiply_adjacency(
                x.flatten(1).to(dtype), self.hierarchy.grid_sizes, self.hierarchy.parent_assignment
            )
        return aggregated.view(x.shape).to(x.dtype)


class ResidualGraphLayer(nn.Module):
    """x + ReLU(dropout(BN(convolution(x)))), with batch statistics over all grids and images."""

    def __init__(
        self, hierarchy: GridHierarchy, width: int, dropout: float, use_relu: bool
    ) -> None:
        super().__init__()
        self.use_relu = use_relu
        self.convolution = GraphConvolution(hierarchy, width)
        self.norm = nn.BatchNorm1d(width)
        self.dropout = CpuOptimizedDropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        aggregated = self.convolution.aggregate_neighbors(x).flatten(0, 1)
        residual = apply_linear_batch_norm(
            aggregated, self.convolution.weight, self.convolution.bias, self.norm
        )
        residual = self.dropout(residual)
        if self.use_relu:
            residual = functional.relu(residual, inplace=True)
        return x + residual.view(x.shape)


@torch.library.custom_op("echo_lightning::multiply_adjacency", mutates_args=())
def _multiply_adjacency(x: Tensor, grid_sizes: Sequence[int], parent_assignment: str) -> Tensor:
    """Multiply the normalized adjacency matrix of a `GridHierarchy` by (nodes, C) `x`.

    It is a custom operator because `torch.compile` cannot trace sparse tensors.
    """
    hierarchy = GridHierarchy(tuple(grid_sizes), cast(ParentAssignment, parent_assignment))
    matrix = get_normalized_adjacency(hierarchy, x.device, x.dtype)
    result = x.new_empty(x.shape)  # an uninitialized output saves a zero fill and a copy
    return torch.addmm(result, matrix, x.contiguous(), beta=0, out=result)


def _save_hierarchy(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.hierarchy_fields = inputs[1:]


def _compute_input_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
    """The matrix is symmetric, so the backward pass needs no transpose."""
    return _multiply_adjacency(gradient, *ctx.hierarchy_fields), None, None


_multiply_adjacency.register_fake(lambda x, *_: x.new_empty(x.shape))
_multiply_adjacency.register_autograd(_compute_input_gradient, setup_context=_save_hierarchy)
