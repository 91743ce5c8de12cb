"""No training step makes the host wait for the device."""

import traceback
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from training_steps import CASES, build_modules, run_epoch

from echo_lightning.nn import transfer
from echo_lightning.papers.transporter.feature_cache import FeatureMapCache

SYNCHRONIZING_OPERATORS = ("_local_scalar_dense", "nonzero.", "masked_select", "unique", "equal.")
HOST_TRANSFERS = (Tensor.cpu, Tensor.numpy, Tensor.tolist, Tensor.new_tensor, Tensor.__array__)
AUXILIARY_LOSSES = "--model.mask_weight 1 --model.area_weight 1"
STEP_CASES = CASES | {
    "echognn-all-losses": (
        "echognn",
        "demo",
        "--model.marking_weight 1 --model.node_sparsity 1 --model.edge_sparsity 1 "
        "--data.root phantoms:30",  # so that a validation video has a labeled systole
    ),
    "echognn-auxiliary": ("echognn", "demo", AUXILIARY_LOSSES),
    "gemtrans-targets": ("gemtrans", "pretrain-demo", "--model.target [ef,segmentation]"),
    "gemtrans-stenosis": ("gemtrans", "stenosis-demo", ""),
    "gemtrans-all-losses": ("gemtrans", "demo", f"{AUXILIARY_LOSSES} --model.class_weight 1"),
    "pulseheart-auxiliary": ("pulseheart", "demo", AUXILIARY_LOSSES),
    "pulseheart-cached": (
        "pulseheart",
        "demo",
        "--model.backbone movinet-a0 --model.encoder_depth null --model.frozen true "
        "--data.augment.flip 0",
    ),
    "r2plus1d-two-views": (
        "r2plus1d",
        "demo",
        "--data echonet-pediatric --data.root phantoms:12 --model.views [A4C,PSAX]",
    ),
}


def describe_call(function):
    """Return `function` with the innermost line of the package that called it."""
    frames = [frame for frame in traceback.extract_stack() if "echo_lightning/" in frame.filename]
    return f"{function} at {frames[-1].filename}:{frames[-1].lineno}" if frames else str(function)


class OperatorRecorder(TorchDispatchMode):
    """Records reads of tensor values, and operators whose output shape depends on values."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = str(operator)
        has_boolean_index = name.startswith(("aten.index.", "aten.index_put")) and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if has_boolean_index or any(part in name for part in SYNCHRONIZING_OPERATORS):
            self.calls.append(describe_call(operator))
        return operator(*args, **(kwargs or {}))


class TransferRecorder(TorchFunctionMode):
    """Records the calls that would be blocking copies between the host and a device."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_upload = function in (torch.tensor, torch.as_tensor) and kwargs.get("device")
        has_list_index = function is Tensor.__getitem__ and isinstance(args[1], list | np.ndarray)
        if is_upload or has_list_index or function in HOST_TRANSFERS:
            self.calls.append(describe_call(function))
        return function(*args, **kwargs)


@contextmanager
def record_synchronizations(calls):
    with OperatorRecorder(calls), TransferRecorder(calls):
        yield


@contextmanager
def raise_on_cuda_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class StepContext(Callback):
    """Enter a context for the forward pass, logging and backward pass of each step but the first.

    The first step may fill caches. A DataModule's batch transfer is outside the context.
    """

    def __init__(self, create_context):
        self.create_context = create_context
        self.stack = ExitStack()
        self.step_count = 0

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx:
            self.step_count += 1
            self.stack.enter_context(self.create_context())

    def on_after_backward(self, trainer, pl_module):
        self.stack.close()

    def on_exception(self, trainer, pl_module, exception):
        self.stack.close()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0],
        lambda x: bool(x.any()),
        lambda x: x.equal(x),
        lambda x: x.cpu(),
        lambda x: x.tolist(),
        lambda x: x.new_tensor([1]),
        lambda x: torch.tensor([1], device=x.device),
        lambda x: transfer.get_host_mask(x > 0),
    ],
)
def test_recorder_detects_synchronization(function):
    calls = []
    with record_synchronizations(calls):
        function(torch.ones(3))
    assert calls


@pytest.mark.parametrize("case", STEP_CASES)
def test_training_step_does_not_synchronize(case, get_demo_args, monkeypatch):
    # The Transporter's cache hashes CPU tensors only. On a device, it always computes the maps.
    monkeypatch.setattr(
        FeatureMapCache, "_get_cpu_maps", lambda cache, frames, _: list(cache.compute_maps(frames))
    )
    calls = []
    callback = StepContext(partial(record_synchronizations, calls))
    run_epoch(case, *build_modules(get_demo_args, *STEP_CASES[case]), callback)
    assert callback.step_count
    assert not calls, "\n".join(sorted(set(calls)))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize("case", STEP_CASES)
def test_training_step_does_not_synchronize_on_cuda(case, get_demo_args):
    callback = StepContext(raise_on_cuda_synchronization)
    run_epoch(case, *build_modules(get_demo_args, *STEP_CASES[case]), callback, "cuda")
    assert callback.step_count


@pytest.mark.parametrize("mask", [[[1, 0], [1, 1]], [[1, 1], [1, 1]], [[0, 0], [0, 0]]])
def test_row_selection_equals_boolean_indexing(mask):
    values = torch.randn(2, 2, 3)
    host_mask = np.array(mask, bool)
    rows = transfer.select_rows(values, host_mask)
    assert torch.equal(rows, values[host_mask])
    expected = values * torch.from_numpy(host_mask)[..., None]
    assert torch.equal(transfer.scatter_rows(rows, host_mask), expected)


def test_host_mask_is_available_without_reading_the_device():
    valid = torch.tensor([True, False])
    batch = transfer.transfer_batch({"valid": valid}, torch.device("meta"))  # it has no values
    assert transfer.get_host_mask(batch["valid"]).tolist() == [True, False]
