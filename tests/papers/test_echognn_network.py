"""EchoGNN's optimized layers, compared with direct implementations of the paper's equations."""

import math
from copy import deepcopy

import pytest
import torch
from torch.nn import functional

from echo_lightning.papers.echognn import EchoGNN
from echo_lightning.papers.echognn.attention import AttentionEncoder
from echo_lightning.papers.echognn.network import FrameGraph, GraphRegressor
from echo_lightning.papers.echognn.video import ResidualBlock, create_positional_encoding


def randomize_state(module):
    """Convert `module` to float64, and randomize its parameters and running statistics."""
    torch.manual_seed(0)
    for name, tensor in module.double().state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if "var" in name else -1, 1)
    return module


def assert_matches_reference(module, run_optimized, run_reference):
    """Compare outputs, gradients and running statistics. The reference runs on a copy."""
    reference = deepcopy(module)
    actual = run_optimized(module)
    expected = run_reference(reference)
    torch.testing.assert_close(actual, expected)
    for outputs in (actual, expected):
        sum((output[output.isfinite()] ** 2).sum() for output in outputs).backward()
    for name, parameter in module.named_parameters():
        expected_gradient = reference.get_parameter(name).grad
        torch.testing.assert_close(
            parameter.grad, expected_gradient, atol=1e-4, rtol=1e-4, msg=name
        )
    for name, buffer in module.named_buffers():
        if "running" in name:
            torch.testing.assert_close(buffer, reference.get_buffer(name))


def test_default_network_matches_paper_parameter_counts():
    model = EchoGNN()
    modules = (model.encoders.video, model.encoders.attention, model.regressor, model)
    counts = [sum(parameter.numel() for parameter in module.parameters()) for module in modules]
    assert counts == [1_286_784, 430_850, 47_061, 1_764_695]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("channels", "frame_count", "height"), [(1, 5, 7), (1, 2, 8), (3, 5, 8), (3, 2, 7)]
)
def test_residual_block_matches_reference(training, channels, frame_count, height):
    block = randomize_state(ResidualBlock(channels, 4, 0)).train(training)
    x = torch.randn(2, channels, frame_count, height, height + 2, dtype=torch.float64) + 0.7

    def run_reference(module):
        features = module.norm(module.convolution(x)) + module.shortcut(x)
        return [functional.elu(functional.avg_pool3d(features, (1, 2, 2)))]

    assert_matches_reference(block, lambda module: [module(x)], run_reference)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("frame_count", [2, 5])
def test_attention_encoder_matches_edge_list_reference(training, frame_count):
    encoder = randomize_state(AttentionEncoder(6, 4, 0)).train(training)
    embeddings = torch.randn(3, frame_count, 6, dtype=torch.float64)
    targets, sources = (~torch.eye(frame_count, dtype=torch.bool)).nonzero().T

    def aggregate_edges(edges):
        sums = [edges[:, targets == node].sum(1) for node in range(frame_count)]
        return torch.stack(sums, 1) / frame_count

    def encode_edges(blocks):
        nodes = blocks[0](embeddings)
        edges = blocks[1](torch.cat([nodes[:, sources], nodes[:, targets]], 2))
        nodes = blocks[2](aggregate_edges(edges))
        return blocks[3](torch.cat([nodes[:, sources], nodes[:, targets], edges], 2))

    def run_reference(module):
        edge_logits = torch.full((3, frame_count, frame_count), -torch.inf)
        edges = encode_edges(module.edge_pairs.units)
        edge_logits[:, targets, sources] = module.edge_head(edges)[..., 0].float()
        nodes = module.node_unit(aggregate_edges(encode_edges(module.node_pairs.units)))
        return module.node_head(nodes)[..., 0].float(), edge_logits

    assert_matches_reference(encoder, lambda module: module(embeddings), run_reference)


@pytest.mark.parametrize("pooling", ["max", "sum"])
def test_regressor_matches_dense_formula(pooling):
    regressor = randomize_state(GraphRegressor(4, (5, 3), 2, 4, 0, pooling)).eval()
    x = torch.randn(1, 4, 5, dtype=torch.float64)
    node_logits = torch.randn(1, 4, dtype=torch.float64)
    edge_logits = torch.randn(1, 4, 4, dtype=torch.float64)
    edge_logits[0].fill_diagonal_(-torch.inf)

    adjacency = (edge_logits[0].sigmoid() / edge_logits.sigmoid().max()).fill_diagonal_(2)
    normalizer = adjacency.sum(1).rsqrt().diag()
    (layer,) = regressor.layers
    convolved = normalizer @ adjacency @ normalizer @ x @ layer.lin.weight.T + layer.bias
    features = functional.elu(regressor.readout(regressor.activations[0](convolved)))
    weights = node_logits[0].sigmoid()
    divisor = weights.sum() if pooling == "sum" else 4 * weights.max()
    pooled = weights @ features / divisor
    expected = (regressor.ef_head(pooled)[:, 0].sigmoid(), regressor.class_head(pooled))
    torch.testing.assert_close(regressor(FrameGraph(x, x, node_logits, edge_logits)), expected)


def test_positional_encoding_interleaves_sines_and_cosines():
    angle = 9 / 10000 ** (4 / 256)
    actual = create_positional_encoding(64, 256)[9, 4:6].tolist()
    assert actual == pytest.approx([math.sin(angle), math.cos(angle)], abs=1e-5)
