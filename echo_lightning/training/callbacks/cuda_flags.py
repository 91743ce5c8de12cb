"""Torch's global CUDA flags: fast kernels for training, and IEEE float32 for scoring.

TF32 is switched with `allow_tf32`. Lightning reads that flag, and torch raises an error on such a
read after `fp32_precision` alone has enabled TF32.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.backends import cuda, cudnn


class FastCudaKernels(Callback):
    """Enable TF32 matrix products and cuDNN autotuning on a CUDA device, until the last epoch ends.

    A matrix-product precision that the caller has set is kept.

    Args:
        benchmark: The Trainer's `benchmark` argument. Autotuning is enabled only if it is None,
            and deterministic algorithms are disabled.
    """

    def __init__(self, benchmark: bool | None = None) -> None:
        self.benchmark = benchmark
        self._restore_stack = ExitStack()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.strategy.root_device.type != "cuda":
            return
        if cuda.matmul.fp32_precision == "none":  # the default
            self._restore_stack.callback(setattr, cuda.matmul, "fp32_precision", "none")
            self._restore_stack.callback(setattr, cuda.matmul, "allow_tf32", False)
            cuda.matmul.allow_tf32 = True
        is_deterministic = torch.are_deterministic_algorithms_enabled() or cudnn.deterministic
        if self.benchmark is None and not is_deterministic:
            self._restore_stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            cudnn.benchmark = True

    def on_fit_end(self, *_: Any) -> None:
        self._restore_stack.close()  # before the model's callbacks run the post-fit stages

    def on_exception(self, *_: Any) -> None:
        self._restore_stack.close()


@contextmanager
def disable_convolution_tf32() -> Iterator[None]:
    """Compute float32 convolutions exactly, as a CPU does. By default cuDNN rounds to TF32."""
    if cudnn.conv.fp32_precision != "tf32":  # type: ignore[attr-defined]
        yield
        return
    cudnn.allow_tf32 = False
    try:
        yield
    finally:
        cudnn.allow_tf32 = True
