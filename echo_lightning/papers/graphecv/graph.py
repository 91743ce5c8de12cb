"""The k-nearest-neighbor graph, and label propagation by Sobolev reconstruction."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch.utilities import move_data_to_device
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator, cg
from torch import Tensor

from echo_lightning.errors import require

MAX_BLOCK_SIZE = 2**24  # the number of pairwise distances in memory at a time
CHECKPOINT_KEYS = {"center": "centre"}  # every other field of `Graph` is stored by its name


@dataclass(frozen=True)
class Graph:
    """The training nodes with their reconstructed signal. It contains no image data.

    The paper's two one-hot columns are solved as their difference, which has the same argmax:
    the signal is positive for ventricle, negative for background, and 0 where no label propagates.
    """

    nodes: Tensor  # (N, F) standardized features
    center: Tensor  # (F,) subtracted from raw features
    scale: Tensor  # (F,) multiplies the centered features
    signal: Tensor  # (N,) z
    residual: Tensor  # (N,) (L + εI) z
    sigma: float  # the width of the edge weights' Gaussian kernel
    k: int  # see `fit` for this and the following fields
    epsilon: float
    alpha: int

    @classmethod
    def fit(
        cls,
        features: Tensor,
        labels: Tensor,
        k: int,
        epsilon: float,
        alpha: int,
        feature_weights: Tensor | float = 1.0,
    ) -> Self:
        """Build the graph and propagate its labels.

        Args:
            features: (N, F) node features.
            labels: (N,) with 1 for ventricle, −1 for background and 0 for unknown.
            k: The number of neighbors of each node.
            epsilon: Added to the Laplacian's diagonal.
            alpha: The power of the Sobolev norm.
            feature_weights: Multiplies the standardized features.
        """
        center = features.mean(0)
        std = features.std(0)
        scale = feature_weights / torch.where(std > 1e-6, std, torch.inf)
        nodes = (features - center) * scale
        k = min(k, len(features) - 1)
        laplacian, sigma = compute_knn_laplacian(nodes, k)
        shifted_laplacian = laplacian + epsilon * sparse.eye_array(len(nodes))
        signal = solve_sobolev(shifted_laplacian, labels.double().numpy(), alpha)
        residual = torch.from_numpy(shifted_laplacian @ signal)
        return cls(
            nodes, center, scale, torch.from_numpy(signal), residual, sigma, k, epsilon, alpha
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the fields by their checkpoint keys."""
        return {CHECKPOINT_KEYS.get(name, name): value for name, value in vars(self).items()}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        """Restore the result of `state_dict` on the CPU, where node features are computed."""
        field_names = {key: name for name, key in CHECKPOINT_KEYS.items()}
        state = move_data_to_device(state, torch.device("cpu"))
        return cls(**{field_names.get(key, key): value for key, value in state.items()})

    def predict_signal(self, features: Tensor) -> Tensor:
        """Return the (Q,) signal at new nodes with (Q, F) `features`.

        Each new node is connected to its k nearest training nodes. Its signal minimizes the same
        Sobolev norm with their values fixed, so a study's result is independent of other studies.
        """
        distance, index = find_nearest_neighbors(
            (features - self.center) * self.scale, self.nodes, self.k
        )
        weights = _compute_edge_weights(distance.double(), self.sigma)
        neighbor_signal = self.signal[index]
        degree = weights.sum(1) + self.epsilon
        weighted_sum = (weights * neighbor_signal).sum(1)
        if self.alpha == 1:
            return weighted_sum / degree
        # ‖(L + εI)z‖²: the new node's row, and its neighbors' rows, which its edges change.
        neighbor_terms = (weights * (self.residual[index] + weights * neighbor_signal)).sum(1)
        return (degree * weighted_sum + neighbor_terms) / (degree**2 + weights.square().sum(1))


def find_nearest_neighbors(queries: Tensor, nodes: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return exact (Q, k) Euclidean distances and indices, nearest first, in bounded memory."""
    node_norms = nodes.square().sum(1)
    block_rows = max(MAX_BLOCK_SIZE // len(nodes), 1)
    scores = queries.new_empty(len(queries), k)  # ‖q − n‖² − ‖q‖², which ranks nodes identically
    indices = torch.empty(len(queries), k, dtype=torch.long)
    buffer = queries.new_empty(min(block_rows, len(queries)), len(nodes))
    blocks = (tensor.split(block_rows) for tensor in (queries, scores, indices))
    for query_block, score_block, index_block in zip(*blocks, strict=True):
        all_scores = buffer[: len(query_block)]
        torch.addmm(node_norms, query_block, nodes.T, alpha=-2, out=all_scores)
        torch.topk(all_scores, k, largest=False, out=(score_block, index_block))
    squared_distances = scores + queries.square().sum(1, keepdim=True)
    return squared_distances.clamp(min=0).sqrt(), indices


def compute_knn_laplacian(nodes: Tensor, k: int) -> tuple[sparse.csr_array, float]:
    """Return L = D − W of the symmetrized k-nearest-neighbor graph, and the kernel width σ."""
    from torch_geometric import utils  # slow to import, and only fitting needs it

    node_count = len(nodes)
    distance, index = find_nearest_neighbors(nodes, nodes, k + 1)
    # A node is its first neighbor, except among duplicates, where it may be later or absent.
    is_self = index == torch.arange(node_count)[:, None]
    is_self[:, -1] |= ~is_self.any(1)
    distance = distance[~is_self].double()
    index = index[~is_self]
    sigma = max(distance.sum().item() / (node_count * (k + 1)), 1e-6)
    edges = torch.stack([torch.arange(node_count).repeat_interleave(k), index])
    edges, weights = utils.to_undirected(
        edges, _compute_edge_weights(distance, sigma), node_count, reduce="max"
    )
    laplacian = utils.get_laplacian(edges, weights, num_nodes=node_count)
    return sparse.csr_array(utils.to_scipy_sparse_matrix(*laplacian, node_count)), sigma


def solve_sobolev(
    shifted_laplacian: sparse.csr_array, labels: np.ndarray, alpha: int
) -> np.ndarray:
    """Minimize zᵀAz, A = `shifted_laplacian`^α, with z fixed at the nonzero `labels`.

    This solves A_uu z_u = −A_ul y. Conjugate gradients need only products with A, so the much
    denser matrix power is not formed.
    """
    power = aslinearoperator(shifted_laplacian) ** alpha
    selection = sparse.eye_array(len(labels), format="csr")[labels == 0]  # the unlabeled rows
    if not selection.shape[0]:
        return labels
    system = aslinearoperator(selection) @ power @ aslinearoperator(selection.T)
    preconditioner = sparse.diags_array((selection @ shifted_laplacian.diagonal()) ** -alpha)
    solution, exit_code = cg(system, -(selection @ (power @ labels)), rtol=1e-12, M=preconditioner)
    require(
        not exit_code,
        f"the graph's solver did not converge in {exit_code} iterations; increase --model.epsilon",
    )
    return labels + selection.T @ solution


def _compute_edge_weights(distance: Tensor, sigma: float) -> Tensor:
    return torch.exp(-((distance / sigma) ** 2))
