"""Each demo's training step with `--compile true`, checked and timed against eager mode.

The reference is eager mode in float64, because eager float32 can be less exact than inductor.
"""

import time
import warnings
from copy import deepcopy
from functools import partial

import torch
from models import build_modules, compare_steps, concatenate_gradients
from timing import DEVICE, Timings, time_against_reference
from torch import Tensor

from echo_lightning import papers
from echo_lightning.data.batch import Batch
from echo_lightning.training.callbacks.cuda_flags import disable_convolution_tf32
from echo_lightning.training.compilation import GraphBreakWarning
from echo_lightning.training.module import EchoModule

# Inductor draws other random numbers, so these disable the random layers. GraphECV's teacher needs
# a Trainer.
PAPER_FLAGS = {
    "echognn": "--model.pretrain_epochs=0 --model.marking_weight=0",
    "graphecv": "--model.unlabelled_weight=0",
    "pulseheart": "--model.dropout=0 --model.balance=none",
}


def benchmark_inductor() -> Timings:
    warnings.simplefilter("error", GraphBreakWarning)
    for paper in papers.list_models():
        yield from time_compiled_step(paper)


def time_compiled_step(paper: str) -> Timings:
    """Compare the loss and gradients on two batch sizes, and time the larger one."""
    flags = ["--data.batch_size=4", *PAPER_FLAGS.get(paper, "").split()]
    model, data = build_modules(f"{paper}/demo", *flags)
    model.to(DEVICE)
    eager_model = deepcopy(model)
    model.compile_submodules()
    batch = model.move_batch_to_device(next(iter(data.train_dataloader())))
    start_time = time.perf_counter()
    result = _run_step(model, batch)
    compile_seconds = time.perf_counter() - start_time
    errors = compare_steps(result, _run_float64_step(eager_model, batch))
    data.batch_size = 3
    small_batch = model.move_batch_to_device(next(iter(data.train_dataloader())))
    with torch.compiler.set_stance("fail_on_recompile"):
        compare_steps(_run_step(model, small_batch), _run_float64_step(eager_model, small_batch))
    (label, seconds), (_, eager_seconds) = time_against_reference(
        f"{paper}/demo: compiled forward and backward pass",
        partial(_run_step, model, batch),
        partial(_run_step, eager_model, batch),
    )
    details = {"speedup": eager_seconds / seconds, "compile_seconds": compile_seconds}
    yield label, seconds, details | errors


def _run_float64_step(model: EchoModule, batch: Batch) -> tuple[Tensor, Tensor]:
    """Apply `_run_step` to a float64 copy of `model`."""
    torch.set_default_dtype(torch.float64)  # the dtype of `frames / 255`
    try:
        return _run_step(deepcopy(model).double(), batch)
    finally:
        torch.set_default_dtype(torch.float32)


def _run_step(model: EchoModule, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the loss and the gradients, without TF32."""
    torch.manual_seed(0)
    model.zero_grad()
    with disable_convolution_tf32():
        loss = torch.stack(list(model.losses(batch).values())).sum()
        loss.backward()
    return loss.detach(), concatenate_gradients(model)
