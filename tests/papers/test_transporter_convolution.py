"""The Transporter's CPU convolution kernels, compared with torch's in float64."""

import pytest
import torch
from torch.nn import functional

from echo_lightning.nn import cpu_convolution, winograd
from echo_lightning.papers.transporter import convolution
from echo_lightning.papers.transporter.convolution import LargeImageConv2d

pytestmark = pytest.mark.skipif(not torch.backends.nnpack.is_available(), reason="requires NNPACK")


@pytest.fixture(autouse=True)
def enable_optimized_kernels(monkeypatch):
    monkeypatch.setattr(cpu_convolution, "IS_AVX2", True)
    monkeypatch.setattr(cpu_convolution, "MIN_WINOGRAD_TILE_COUNT", 0)
    monkeypatch.setattr(convolution, "MIN_TILED_ELEMENT_COUNT", 0)
    monkeypatch.setattr(convolution, "MIN_FFT_IMAGE_SIZE", 0)


@pytest.mark.parametrize("chunk_element_count", [1, 1000, 10**6])
@pytest.mark.parametrize(
    ("shape", "out_channels", "kernel_size", "stride", "expected_function"),
    [
        ((3, 10, 24, 17), 4, 7, 1, "_FftConvolution"),
        ((1, 4, 8, 8), 10, 7, 1, "_FftConvolution"),
        ((3, 5, 20, 8), 6, 3, 1, "_Convolution"),
        ((2, 128, 8, 12), 64, 3, 1, "_Convolution"),
        ((3, 5, 10, 6), 6, 3, 1, "_Convolution"),
        ((3, 5, 20, 9), 6, 3, 2, "_Convolution"),
    ],
)
def test_output_and_gradients_match_conv2d(
    monkeypatch, chunk_element_count, shape, out_channels, kernel_size, stride, expected_function
):
    monkeypatch.setattr(winograd, "CHUNK_ELEMENT_COUNT", chunk_element_count)
    layer = LargeImageConv2d(shape[1], out_channels, kernel_size, stride)
    layer.to(memory_format=torch.channels_last)
    x = torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_()
    inputs = (x, layer.weight, layer.bias)
    output = layer(x)
    functions = (output.grad_fn, output.grad_fn.next_functions[0][0])  # with or before the bias
    assert f"{expected_function}Backward" in {function.name() for function in functions}
    assert output.is_contiguous(memory_format=torch.channels_last)

    reference = functional.conv2d(*(value.double() for value in inputs), stride, kernel_size // 2)
    gradient = torch.randn_like(output)
    actual_values = (output, *torch.autograd.grad(output, inputs, gradient))
    expected_values = (reference, *torch.autograd.grad(reference, inputs, gradient.double()))
    for actual, expected in zip(actual_values, expected_values, strict=True):
        assert (actual - expected).abs().max() < 1e-4 * expected.abs().max()


def test_eval_mode_and_autocast_use_torch_kernel():
    layer = LargeImageConv2d(2, 2, 7, 1)
    x = torch.randn(1, 2, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    assert torch.equal(layer.eval()(x), functional.conv2d(x, layer.weight, layer.bias, padding=3))
