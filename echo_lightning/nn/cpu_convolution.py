"""Convolution layers that train faster on a CPU, with torch's parameters and state-dict keys.

With AVX2, oneDNN's weight gradient of a channels-last convolution takes up to seven times as long
as its forward pass. These layers compute it with matrix products, by Winograd's algorithm where
the kernel allows it. The results differ from torch's by rounding.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from echo_lightning.nn import winograd
from echo_lightning.nn.cpu_batch_norm import normalize_batch

Convolution = nn.Conv2d | nn.Conv3d
IS_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"  # the thresholds were measured on it
# Below these sizes, rearranging the tensors costs more than it saves.
MIN_CHANNEL_PRODUCT = 32 * 64
MIN_WINOGRAD_TILE_COUNT = 64
MIN_FORWARD_CHANNEL_PRODUCTS = {1: 128 * 128, 2: 64 * 64}  # by the number of transformed axes
MAX_PATCH_ELEMENTS = 2**20  # per chunk of samples, unless one sample has more


class _CpuOptimizedConvolution(nn.Module):
    """Selects the CPU kernels in float32 training, and the next base class's code otherwise."""

    def forward(self: Any, x: Tensor) -> Tensor:
        if not (is_cpu_training(self, x) and IS_AVX2):
            return super().forward(x)
        output = _Convolution.apply(x, self.weight, self.stride)
        return output if self.bias is None else output + self.bias.view(-1, *[1] * (x.ndim - 2))


class _AccurateBatchNorm(nn.Module):
    """Selects `normalize_batch` in float32 training on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        if is_cpu_training(self, x) and x.numel() > x.shape[1]:
            return normalize_batch(x, self)
        return super().forward(x)


class CpuOptimizedConv2d(_CpuOptimizedConvolution, nn.Conv2d):
    """An `nn.Conv2d` that `optimize_convolutions` has converted."""


class CpuOptimizedConv3d(_CpuOptimizedConvolution, nn.Conv3d):
    """An `nn.Conv3d` that `optimize_convolutions` has converted."""


class AccurateBatchNorm2d(_AccurateBatchNorm, nn.BatchNorm2d):
    """An `nn.BatchNorm2d` that `optimize_convolutions` has converted."""


class AccurateBatchNorm3d(_AccurateBatchNorm, nn.BatchNorm3d):
    """An `nn.BatchNorm3d` that `optimize_convolutions` has converted."""


def optimize_convolutions(network: nn.Module) -> None:
    """Convert the wide convolutions and the BatchNorms of a channels-last `network` in place.

    They behave as before in eval mode, under autocast or `torch.compile`, and on a GPU. The
    convolutions also do so unless AVX2 is the processor's widest instruction set.
    """
    norm_classes = {nn.BatchNorm2d: AccurateBatchNorm2d, nn.BatchNorm3d: AccurateBatchNorm3d}
    layer: Any
    for layer in network.modules():
        if isinstance(layer, Convolution) and _is_supported(layer):
            layer.__class__ = CpuOptimizedConv2d if layer.weight.ndim == 4 else CpuOptimizedConv3d
        elif type(layer) in norm_classes and all(
            (layer.affine, layer.track_running_stats, layer.momentum)
        ):
            layer.__class__ = norm_classes[type(layer)]


def is_cpu_training(layer: nn.Module, x: Tensor) -> bool:
    """Return whether `layer` is training eagerly on a nonempty float32 CPU tensor `x`."""
    return (
        not torch.compiler.is_compiling()
        and layer.training
        and x.is_cpu
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and len(x) > 0
    )


def _is_supported(layer: Convolution) -> bool:
    """Return whether `_Convolution` computes the output of `layer`, and can do so faster."""
    return (
        type(layer).forward in (nn.Conv2d.forward, nn.Conv3d.forward)
        and layer.in_channels * layer.out_channels >= MIN_CHANNEL_PRODUCT
        and set(layer.kernel_size) in ({3}, {1, 3})
        and layer.padding == _get_padding(layer.weight)
        and layer.padding_mode == "zeros"
        and max(layer.groups, *layer.dilation) == 1
        and layer.bias is None
    )


class _Convolution(torch.autograd.Function):
    """Convolves (N, C, ...) `x` with an (O, C, ...) `weight`, padded by half of its size."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, stride: tuple[int, ...]) -> Tensor:
        context.save_for_backward(x, weight)
        context.stride = stride
        axis_count = weight.shape[2:].count(winograd.KERNEL_SIZE)
        if (
            _uses_winograd(x, weight, stride)
            and math.prod(weight.shape[:2]) >= MIN_FORWARD_CHANNEL_PRODUCTS[axis_count]
        ):
            return winograd.compute_convolution(x, weight)
        return torch.convolution(x, weight, None, *_get_torch_arguments(weight, stride))

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = context.saved_tensors
        stride = context.stride
        if _uses_winograd(x, weight, stride):
            return *winograd.compute_gradients(x, weight, gradient), None
        input_gradient, _, _ = torch.ops.aten.convolution_backward(
            gradient, x, weight, None, *_get_torch_arguments(weight, stride), [True, False, False]
        )
        return input_gradient, _compute_weight_gradient(x, weight, gradient, stride), None


def _uses_winograd(x: Tensor, weight: Tensor, stride: tuple[int, ...]) -> bool:
    axis_count = weight.shape[2:].count(winograd.KERNEL_SIZE)
    tile_count = len(x) * math.prod(
        math.ceil(size / winograd.OUTPUT_TILE_SIZE) if kernel_size > 1 else size
        for size, kernel_size in zip(x.shape[2:], weight.shape[2:], strict=True)
    )
    return max(stride) == 1 and axis_count <= 2 and tile_count >= MIN_WINOGRAD_TILE_COUNT


def _get_padding(weight: Tensor) -> tuple[int, ...]:
    return tuple(size // 2 for size in weight.shape[2:])


def _get_torch_arguments(weight: Tensor, stride: tuple[int, ...]) -> tuple[Any, ...]:
    """Return the arguments of `torch.convolution` that follow the bias."""
    # Dilating an axis of size 1 changes no result. It keeps torch from choosing its slower native
    # kernel instead of oneDNN, as it does for a 3 × 1 × 1 kernel on one thread.
    dilation = [2 if size == 1 else 1 for size in weight.shape[2:]]
    return stride, _get_padding(weight), dilation, False, [0] * len(stride), 1


def _compute_weight_gradient(
    x: Tensor, weight: Tensor, gradient: Tensor, stride: tuple[int, ...]
) -> Tensor:
    """Return the gradient of `weight`, as the product of `gradient` with the patches of `x`."""
    patch_size = weight[0].numel()
    chunk_size = max(MAX_PATCH_ELEMENTS // (gradient[0, 0].numel() * patch_size), 1)
    padding = [size for size in reversed(_get_padding(weight)) for _ in range(2)]
    total = x.new_zeros(len(weight), patch_size)
    for inputs, gradients in zip(x.split(chunk_size), gradient.split(chunk_size), strict=True):
        patches = functional.pad(inputs, padding)
        for axis, step in enumerate(stride, 2):
            patches = patches.unfold(axis, weight.shape[axis], step)
        rows = patches.movedim(1, -1).reshape(-1, patch_size)
        total.addmm_(gradients.movedim(1, -1).flatten(0, -2).T, rows)
    return total.view(weight.movedim(1, -1).shape).movedim(-1, 1)
