import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from echo_lightning.papers.graphecv import graph
from echo_lightning.papers.graphecv.graph import Graph


@pytest.fixture
def labeled_points():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(60, 5, generator=generator, dtype=torch.float64) * torch.arange(1, 6)
    return features, features[:, 0].sign() * (torch.arange(60) % 4 == 0)


def compute_dense_weights(nodes, k):
    """Return the (N, N) weights of the symmetrized k-nearest-neighbor graph, and σ."""
    distance = cdist(nodes, nodes)
    is_neighbor = np.zeros(distance.shape, bool)
    np.put_along_axis(is_neighbor, distance.argsort(1)[:, 1 : k + 1], True, axis=1)
    sigma = distance[is_neighbor].sum() / (len(nodes) * (k + 1))
    return np.exp(-((distance / sigma) ** 2)) * (is_neighbor | is_neighbor.T), sigma


def solve_dense(weights, is_labeled, labels, epsilon, alpha):
    """Evaluate Z = A⁻¹Sᵀ(SA⁻¹Sᵀ)⁻¹Y, where A = (L + εI)^α and S selects the labeled nodes."""
    shifted_laplacian = np.diag(weights.sum(1) + epsilon) - weights
    inverse = np.linalg.inv(np.linalg.matrix_power(shifted_laplacian, alpha))
    selection = np.eye(len(is_labeled))[is_labeled]
    return inverse @ selection.T @ np.linalg.inv(selection @ inverse @ selection.T) @ labels


@pytest.mark.parametrize("alpha", [1, 2])
@pytest.mark.parametrize(("k", "epsilon"), [(5, 0.2), (30, 0.1), (10, 20)])
def test_sparse_solution_matches_dense_formula(labeled_points, monkeypatch, k, epsilon, alpha):
    monkeypatch.setattr(graph, "MAX_BLOCK_SIZE", 7 * 60)  # several blocks, the last one short
    features, labels = labeled_points
    weights, _ = compute_dense_weights((features - features.mean(0)) / features.std(0), k)
    is_labeled = (labels != 0).numpy()
    one_hot = np.eye(2)[(labels[is_labeled] > 0).long()]
    background, ventricle = solve_dense(weights, is_labeled, one_hot, epsilon, alpha).T
    signal = Graph.fit(features, labels, k, epsilon, alpha).signal
    assert signal.numpy() == pytest.approx(ventricle - background, abs=1e-9)


@pytest.mark.parametrize("alpha", [1, 2])
def test_new_node_signal_matches_dense_formula(labeled_points, alpha):
    features, labels = labeled_points
    fitted = Graph.fit(features[:50], labels[:50], 6, 0.2, alpha)
    training_weights, sigma = compute_dense_weights(fitted.nodes, 6)
    queries = features[50:]
    for query, signal in zip(queries, fitted.predict_signal(queries), strict=True):
        standardized = (query - features[:50].mean(0)) / features[:50].std(0)
        distance = cdist(standardized[None], fitted.nodes)[0]
        weights = np.pad(training_weights, (0, 1))
        edges = np.exp(-((distance / sigma) ** 2)) * (distance <= np.sort(distance)[5])
        weights[-1, :-1] = weights[:-1, -1] = edges
        expected = solve_dense(weights, np.arange(51) < 50, fitted.signal.numpy(), 0.2, alpha)
        assert signal == pytest.approx(expected[-1], abs=1e-9)


def test_labels_propagate_only_within_clusters():
    features = torch.randn(90, 2, generator=torch.Generator().manual_seed(0))
    features += torch.tensor([[0, 0], [50, 0], [0, 50]]).repeat_interleave(30, 0)
    labels = torch.zeros(90)
    labels[0] = 1
    labels[30] = -1
    signal = Graph.fit(features, labels, 8, 0.2, 1).signal
    assert signal.sign().tolist() == [1] * 30 + [-1] * 30 + [0] * 30


@pytest.mark.parametrize("k", [2, 30])
def test_graph_handles_duplicates_constant_columns_and_few_nodes(k):
    features = torch.tensor([[0.0, 7]] * 5 + [[1.0, 7]] * 5)
    fitted = Graph.fit(features, torch.tensor([1.0, 0, 0, 0, 0, -1, 0, 0, 0, 0]), k, 0.2, 1)
    assert fitted.k == min(k, 9)
    assert fitted.signal.isfinite().all()
    laplacian, _ = graph.compute_knn_laplacian(fitted.nodes, fitted.k)
    assert laplacian.sum(1) == pytest.approx(0)
    assert (laplacian.diagonal() >= min(k, 4)).all()
