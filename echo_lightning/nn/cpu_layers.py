"""Drop-in replacements for torch layers: faster on CPU, or tolerant of a batch of one sample."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

# From this many multiplications, the setup cost of a convolution is a small part of its run time.
CONVOLUTION_MIN_MULTIPLICATIONS = 5e8


class SingleSampleBatchNorm(nn.BatchNorm1d):
    """`BatchNorm1d` that uses its running statistics if the input has one value per channel.

    The last batch of an epoch can hold a single sample, which has no batch variance.
    """

    def forward(self, x: Tensor) -> Tensor:
        if torch.onnx.is_in_onnx_export() or x.numel() > self.num_features:
            return super().forward(x)
        return functional.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `functional.linear`, as a 1 × 1 convolution if `x` is large and on the CPU.

    The convolution reads the same memory, but runs in oneDNN instead of MKL, which takes up to
    twice as long on AMD processors.

    Args:
        x: (..., in_features).
        weight: (out_features, in_features).
        bias: (out_features,), or None.

    Returns:
        (..., out_features).
    """
    if (
        not x.is_cpu
        or torch.onnx.is_in_onnx_export()  # a condition on the size would restrict the batch axis
        or torch.compiler.is_compiling()
        or x.numel() * len(weight) < CONVOLUTION_MIN_MULTIPLICATIONS
    ):
        return functional.linear(x, weight, bias)
    channels_last_image = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    output = functional.conv2d(channels_last_image, weight[..., None, None], bias)
    return output.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def apply_linear_batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, batch_norm: nn.BatchNorm1d
) -> Tensor:
    """Apply a linear layer followed by batch normalization, fused in evaluation mode.

    Args:
        x: (N, in_features).
        weight: (out_features, in_features).
        bias: (out_features,).
        batch_norm: Layer to apply to the output. In evaluation mode, its running statistics are
            folded into `weight` and `bias`.

    Returns:
        (N, out_features).
    """
    mean = batch_norm.running_mean
    variance = batch_norm.running_var
    if batch_norm.training or mean is None or variance is None:
        return batch_norm(apply_linear(x, weight, bias))
    scale = batch_norm.weight * (variance + batch_norm.eps).rsqrt()
    return apply_linear(x, weight * scale[:, None], (bias - mean) * scale + batch_norm.bias)


class CpuOptimizedLinear(nn.Linear):
    """`nn.Linear` that is faster for large inputs on CPU. See `apply_linear`."""

    @classmethod
    def from_linear(cls, layer: nn.Linear) -> Self:
        """Create a replacement for `layer` that shares its parameters."""
        replacement = cls(layer.in_features, layer.out_features, device="meta")
        replacement.weight = layer.weight
        replacement.bias = layer.bias
        return replacement

    def forward(self, x: Tensor) -> Tensor:
        return apply_linear(x, self.weight, self.bias)


class CpuOptimizedDropout(nn.Dropout):
    """`nn.Dropout` that generates a quarter as many random numbers on CPU.

    On CPU, sampling the mask costs more than the adjacent layers, so each random 64-bit integer
    is split into four 16-bit samples.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.p or not x.is_cpu or torch.compiler.is_compiling():
            return super().forward(x)
        int64_count = (x.numel() + 3) // 4
        random_bits = torch.empty(int64_count, dtype=torch.int64).random_(-(2**63), None)
        samples = random_bits.view(torch.int16)[: x.numel()]  # uniform in [-2**15, 2**15)
        keep_mask = samples >= int(self.p * 2**16) - 2**15
        return _ApplyDropoutMask.apply(x, keep_mask.view(torch.uint8).view(x.shape), 1 - self.p)


class _ApplyDropoutMask(torch.autograd.Function):
    """Computes `x * keep_mask / keep_probability`.

    It saves one byte per element for the backward pass, where autograd would save a float.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, keep_mask: Tensor, keep_probability: float) -> Tensor:
        context.save_for_backward(keep_mask)
        context.keep_probability = keep_probability
        return keep_mask.to(x.dtype).div_(keep_probability).mul_(x)

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, None, None]:
        (keep_mask,) = context.saved_tensors
        gradient = _ApplyDropoutMask.apply(output_gradient, keep_mask, context.keep_probability)
        return gradient, None, None
