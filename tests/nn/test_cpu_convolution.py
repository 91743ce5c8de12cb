from copy import deepcopy

import pytest
import torch
from torch import nn

from echo_lightning.nn import cpu_convolution, winograd
from echo_lightning.nn.backbones import Encoder


def compute_step(layer, x):
    """Return the output of `layer`, and the gradients of `x` and of the parameters."""
    output = layer(x)
    output_gradient = torch.linspace(-1, 2, output.numel(), dtype=x.dtype).sin().view(output.shape)
    return output, *torch.autograd.grad(output, [x, *layer.parameters()], output_gradient)


@pytest.fixture
def use_cpu_kernels(monkeypatch):
    """Apply the kernels to small layers on any processor, in several chunks."""
    monkeypatch.setattr(cpu_convolution, "IS_AVX2", True)
    monkeypatch.setattr(cpu_convolution, "MIN_CHANNEL_PRODUCT", 1)
    monkeypatch.setattr(cpu_convolution, "MIN_WINOGRAD_TILE_COUNT", 1)
    monkeypatch.setattr(cpu_convolution, "MIN_FORWARD_CHANNEL_PRODUCTS", {1: 1, 2: 1})
    monkeypatch.setattr(cpu_convolution, "MAX_PATCH_ELEMENTS", 1)
    monkeypatch.setattr(winograd, "CHUNK_ELEMENT_COUNT", 1)
    monkeypatch.setattr(winograd, "MIN_CHUNK_TILE_COUNT", 8)


@pytest.mark.usefixtures("use_cpu_kernels")
@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize(
    ("shape", "kernel_size", "stride"),
    [
        ((8, 8), (3, 3), 1),
        ((5, 10), (3, 3), 1),
        ((1, 1), (3, 3), 1),
        ((7, 8), (3, 3), 2),
        ((3, 6, 8), (1, 3, 3), 1),
        ((4, 3, 5), (3, 1, 1), 1),
        ((5, 1, 1), (3, 1, 1), 1),
        ((5, 3, 2), (3, 1, 1), (2, 1, 1)),
        ((2, 5, 6), (1, 3, 3), (1, 2, 2)),
        ((3, 4, 5), (3, 3, 3), 1),
    ],
)
def test_convolution_matches_torch(shape, kernel_size, stride, is_channels_last):
    torch.manual_seed(0)
    layer_class = nn.Conv2d if len(shape) == 2 else nn.Conv3d
    padding = tuple(size // 2 for size in kernel_size)
    reference = layer_class(4, 6, kernel_size, stride, padding, bias=False)
    x = torch.randn(3, 4, *shape)
    layer = deepcopy(reference)
    if is_channels_last:
        memory_format = torch.channels_last if len(shape) == 2 else torch.channels_last_3d
        x = x.contiguous(memory_format=memory_format)
        layer.to(memory_format=memory_format)
    cpu_convolution.optimize_convolutions(layer)
    actual = compute_step(layer, x.requires_grad_())
    assert actual[0].grad_fn.name() == "_ConvolutionBackward"
    compute_step(layer, 2 * x)  # reuses the buffers, which the results must not share
    torch.testing.assert_close(actual, compute_step(reference, x), rtol=1e-4, atol=2e-4)
    assert torch.equal(layer.eval()(x), layer_class.forward(layer, x))


@pytest.mark.usefixtures("use_cpu_kernels")
@pytest.mark.parametrize(
    "options",
    [{"bias": True}, {"groups": 2}, {"dilation": 2}, {"padding": 0}, {"padding_mode": "reflect"}],
)
def test_unsupported_convolution_is_not_converted(options):
    layer = nn.Conv2d(4, 4, 3, **{"padding": 1, "bias": False} | options)
    cpu_convolution.optimize_convolutions(layer)
    assert type(layer) is nn.Conv2d


def test_batch_norm_is_accurate_over_many_channels_last_positions():
    torch.manual_seed(0)
    layer = nn.BatchNorm3d(8, momentum=0.3)
    nn.init.normal_(layer.weight)
    reference = deepcopy(layer).double()
    cpu_convolution.optimize_convolutions(layer)
    x = torch.randn(2, 8, 32, 56, 56).relu().add(0.7)  # half of it is a constant background
    x = x.contiguous(memory_format=torch.channels_last_3d).requires_grad_()
    actual = compute_step(layer, x)
    expected = compute_step(reference, x.double())
    torch.testing.assert_close(actual[:2], expected[:2], rtol=0, atol=2e-5, check_dtype=False)
    # The parameters' gradients are sums of 200,000 terms, with magnitudes of about 100.
    torch.testing.assert_close(actual[2:], expected[2:], rtol=0, atol=0.1, check_dtype=False)
    torch.testing.assert_close(layer.state_dict(), reference.state_dict(), check_dtype=False)


def test_deferred_stem_activation_changes_no_coarser_map_or_gradient():
    reference = Encoder("resnet18", 2)
    encoder = deepcopy(reference)
    encoder.defer_stem_activation()
    frames = torch.rand(2, 1, 16, 16)
    assert encoder(frames)[0].min() < 0
    assert encoder.state_dict().keys() == reference.state_dict().keys()
    results = []
    for network in (encoder, reference):
        output = network(frames)[1]
        results.append(
            [output, torch.autograd.grad(output.square().sum(), [*network.parameters()])]
        )
    torch.testing.assert_close(*results, rtol=0, atol=0)
