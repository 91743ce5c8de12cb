"""ONNX translations of the torch operators that the exporter lacks, or computes differently.

This module requires the `onnx` extra. Only the batch axis of a tensor may be dynamic.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from onnxscript import ir, opset18

op: Any = opset18  # its annotations describe scripted functions, not traced ones


def translate_adaptive_max_pool(x: Any, output_size: Sequence[int]) -> tuple[Any, Any]:
    """Pool (N, C, H, W) `x` one axis at a time, with windows that may overlap."""
    for axis, input_size, window_count in zip((2, 3), x.shape[2:], output_size, strict=True):
        bounds = np.arange(window_count + 1) * input_size
        first = bounds[:-1, None] // window_count
        last = (bounds[1:, None] - 1) // window_count
        # A shorter window repeats its last element.
        indices = np.minimum(first + np.arange((last - first).max() + 1), last)
        windows = op.Gather(x, op.Constant(value=ir.tensor(indices)), axis=axis)
        x = op.ReduceMax(windows, [axis + 1], keepdims=False)
    return x, op.Cast(x, to=ir.DataType.INT64)  # a placeholder for the unused indices


def translate_median(x: Any, dim: int, keepdim: bool = False) -> tuple[Any, ...]:
    """Return the lower median along `dim`, as torch does, and its index."""
    count = (x.shape[dim] + 1) // 2
    results = op.TopK(x, [count], axis=dim, largest=False, sorted=True)
    return tuple(op.Gather(result, [-1] if keepdim else -1, axis=dim) for result in results)


def translate_hypot(x: Any, y: Any) -> Any:
    """Return √(x² + y²), computed in float64 so that the squares do not underflow."""
    wide_x, wide_y = (op.Cast(value, to=ir.DataType.DOUBLE) for value in (x, y))
    return op.CastLike(op.Sqrt(op.Add(op.Mul(wide_x, wide_x), op.Mul(wide_y, wide_y))), x)


def translate_linspace(
    start: float,
    end: float,
    steps: int,
    dtype: int = ir.DataType.FLOAT,
    layout: str = "",
    device: str = "",
    pin_memory: bool = False,
) -> Any:
    """Store torch's values, since a difference in the last bit can change a rounded index."""
    values = op.Constant(value=ir.tensor(torch.linspace(start, end, steps).numpy()))
    return values if dtype == -1 else op.Cast(values, to=dtype)


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.ops.aten.adaptive_max_pool2d.default: translate_adaptive_max_pool,
    torch.ops.aten.median.dim: translate_median,
    torch.ops.aten.hypot.default: translate_hypot,
    torch.ops.aten.linspace.default: translate_linspace,
}
