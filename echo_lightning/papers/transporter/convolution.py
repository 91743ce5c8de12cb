"""The Transporter's `Conv2d`, which selects faster CPU kernels for training on large images.

NNPACK's tiled FFT computes the 7 × 7 convolutions, and `nn.cpu_convolution` the others. The results
differ from oneDNN's only by rounding.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from echo_lightning.nn import cpu_convolution

FFT_KERNEL_SIZE = 7
FFT_TILE_SIZE = 16  # NNPACK's largest transform
MIN_FFT_IMAGE_SIZE = 3 * FFT_TILE_SIZE  # the tiles of a smaller image are largely padding
MIN_TILED_ELEMENT_COUNT = 2**18  # per image; oneDNN is faster on one that fits the CPU cache


class LargeImageConv2d(cpu_convolution.CpuOptimizedConv2d):
    """A square convolution with an odd `kernel_size`, padded by `kernel_size // 2`.

    It is a plain `nn.Conv2d` in eval mode, under autocast or `torch.compile`, and on any device
    but an AVX2 processor.
    """

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2)

    def forward(self, x: Tensor) -> Tensor:
        if cpu_convolution.is_cpu_training(self, x) and cpu_convolution.IS_AVX2:
            if self.kernel_size[0] != FFT_KERNEL_SIZE:
                if x[0].numel() >= MIN_TILED_ELEMENT_COUNT:
                    return super().forward(x)
            elif (
                self.stride[0] == 1
                and min(x.shape[2:]) >= MIN_FFT_IMAGE_SIZE
                and torch.backends.nnpack.is_available()
            ):
                return _FftConvolution.apply(x, self.weight, self.bias)
        return nn.Conv2d.forward(self, x)


class _FftConvolution(torch.autograd.Function):
    """A convolution with a stride of 1, whose output and gradients are all computed by NNPACK."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        x = x.contiguous()
        context.save_for_backward(x, weight)
        output = _convolve_by_fft(x, weight, bias, weight.shape[2] // 2)
        return output.contiguous(memory_format=torch.channels_last)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        x, weight = context.saved_tensors
        kernel_size = weight.shape[2]
        gradient = gradient.contiguous()
        input_gradient = None
        if context.needs_input_grad[0]:
            transposed_weight = weight.transpose(0, 1).flip(2, 3)
            input_gradient = _convolve_by_fft(gradient, transposed_weight, None, kernel_size // 2)
            input_gradient = input_gradient.contiguous(memory_format=torch.channels_last)
        # The weight gradient correlates each tile of the output gradient with the input around it,
        # and sums over the tiles. That is a convolution whose input channels are the tiles.
        input_tiles = _extract_tiles(x, kernel_size, kernel_size // 2)
        gradient_tiles = _extract_tiles(gradient, kernel_size, 0)
        weight_gradient = _convolve_by_fft(input_tiles, gradient_tiles, None, 0).transpose(0, 1)
        return input_gradient, weight_gradient, gradient.sum((0, 2, 3))


def _convolve_by_fft(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """Compute `functional.conv2d` with NNPACK, for a kernel of up to `FFT_TILE_SIZE` pixels."""
    return torch.ops.aten._nnpack_spatial_convolution(
        x.contiguous(), weight.contiguous(), bias, [padding, padding]
    )


def _extract_tiles(images: Tensor, kernel_size: int, margin: int) -> Tensor:
    """Split (N, C, H, W) `images` into zero-padded square tiles, as (C, tiles, size, size).

    The tiles are `FFT_TILE_SIZE - kernel_size + 1` pixels apart, and extend `margin` pixels into
    their neighbors.
    """
    step = FFT_TILE_SIZE - kernel_size + 1
    height, width = images.shape[2:]
    padding = (margin, margin + -width % step, margin, margin + -height % step)
    size = step + 2 * margin
    tiles = functional.pad(images, padding).unfold(2, size, step).unfold(3, size, step)
    return tiles.transpose(0, 1).flatten(1, 3)
