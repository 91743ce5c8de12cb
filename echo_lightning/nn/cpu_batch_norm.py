"""Batch normalization of channels-last tensors, with accurate statistics on a CPU.

Torch's CPU kernel for that memory format sums each channel sequentially in float32. Over the
200,000 positions of two video clips, its output has a relative error of 3e-4 instead of 4e-8.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

CHUNK_ELEMENT_COUNT = 2**17  # for each thread, so that the deviations stay in the CPU cache


def normalize_batch(x: Tensor, layer: Any) -> Tensor:
    """Apply an affine BatchNorm `layer` in training mode to (N, C, ...) `x`, and update it."""
    with torch.no_grad():
        rows = x.movedim(1, -1).flatten(0, -2)
        row_count, channel_count = rows.shape
        mean = rows.mean(0)
        chunks = rows.split(CHUNK_ELEMENT_COUNT * torch.get_num_threads() // channel_count)
        square_sums = [(chunk - mean).square_().sum(0) for chunk in chunks]
        variance = torch.stack(square_sums).sum(0) / row_count
        layer.running_mean.lerp_(mean, layer.momentum)
        layer.running_var.lerp_(variance * row_count / (row_count - 1), layer.momentum)
        layer.num_batches_tracked += 1
    return _Normalization.apply(x, layer.weight, layer.bias, mean, variance, layer.eps)


class _Normalization(torch.autograd.Function):
    """Torch's kernels for training mode, given the `mean` and `variance` of `x`."""

    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        eps: float,
    ) -> Tensor:
        context.save_for_backward(x, weight, mean, (variance + eps).rsqrt())
        context.eps = eps
        return functional.batch_norm(x, mean, variance, weight, bias, eps=eps)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_std = context.saved_tensors
        gradients = torch.ops.aten.native_batch_norm_backward(
            gradient, x, weight, None, None, mean, inverse_std, True, context.eps, [True] * 3
        )
        return *gradients, None, None, None
