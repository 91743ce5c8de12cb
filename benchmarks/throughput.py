"""Training throughput through the Trainer and loaders of `echo-lightning fit`, on phantoms.

A GPU runs each paper's published recipe with random weights, and a CPU runs the demos.
"""

import gc
import statistics
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from timing import DEVICE, Timings, time_median
from torch.utils.flop_counter import FlopCounterMode

from echo_lightning.data.selection import Mode
from echo_lightning.nn import cpu_convolution
from echo_lightning.papers.gemtrans import GEMTrans
from echo_lightning.training.module import EchoModule
from echo_lightning.workflows.config import Config, parse_config
from echo_lightning.workflows.factory import prepare_modules
from echo_lightning.workflows.run_directory import RunDirectory
from echo_lightning.workflows.trainer import create_run_trainer, create_trainer

EPOCH_COUNT = 3  # the first fills the frame cache, autotunes and compiles, and is not reported
CPU_PHANTOM_COUNT = 40
# {experiment: (phantom count, flags)}
GPU_RECIPES = {
    "gemtrans/echonet-dynamic": (600, ""),
    "echognn/echonet-dynamic": (600, ""),
    "r2plus1d/echonet-dynamic": (600, ""),
    "pulseheart/echonet-dynamic": (600, "--data.only.min_frames=1 --model.cache=false"),
    "echoglad/unity": (200, ""),
    "graphecv/camus": (200, ""),
    "unet/camus": (200, ""),
    "mi/hmc-qu": (250, "--data.fold=0"),
    "transporter/pocus": (100, "--data.fold=0"),
}
COMMON_FLAGS = f"""--trainer.accelerator={DEVICE.type} --trainer.devices=1 --trainer.logger=false
--trainer.max_epochs={EPOCH_COUNT} --trainer.limit_val_batches=0 --trainer.callbacks=null
--trainer.enable_progress_bar=false"""
# So that every measured step belongs to the main fit, at the full image size.
PAPER_FLAGS = {"echognn": "--model.pretrain_epochs=0", "unet": "--model.start_size=null"}
MATRIX_SIZE = 8192 if DEVICE.type == "cuda" else 1024
MATRIX_PRODUCT_COUNT = 20 if DEVICE.type == "cuda" else 2  # in each timed call


class _MeasurementFinishedError(Exception):
    """Ends the fit before its post-fit stages."""


class _ThroughputRecorder(Callback):
    """Count the operations of the first epoch's last step, and collect the later speeds."""

    def __init__(self) -> None:
        self.rates: list[float] = []
        self.wait_fractions: list[float] = []
        self.flops_per_sample = 0.0
        self._counter = FlopCounterMode(display=False)
        self._stack = ExitStack()

    def on_train_batch_start(self, trainer: Trainer, _: Any, batch: Any, batch_idx: int) -> None:
        if trainer.current_epoch == 0 and trainer.is_last_batch:
            # Count the operations of torch's own eager convolutions.
            self._stack.enter_context(torch.compiler.set_stance("force_eager"))
            self._stack.enter_context(patch.object(cpu_convolution, "IS_AVX2", False))
            self._stack.enter_context(self._counter)

    def on_train_batch_end(
        self, trainer: Trainer, _: Any, outputs: Any, batch: Any, *args: Any
    ) -> None:
        if trainer.current_epoch == 0 and trainer.is_last_batch:
            self._stack.close()
            self.flops_per_sample = self._counter.get_total_flops() / len(batch["study"])

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch:
            self.rates.append(float(trainer.callback_metrics["speed/studies_per_second"]))
            self.wait_fractions.append(float(trainer.callback_metrics["speed/waiting_for_data"]))
        if trainer.current_epoch + 1 == EPOCH_COUNT:
            raise _MeasurementFinishedError


def benchmark_throughput(*flags: str) -> Timings:
    """Yield each paper's seconds per sample, with its rate, data wait and fraction of the peak."""
    peak_flops = None
    for recipe, (phantom_count, recipe_flags) in GPU_RECIPES.items():
        paper = recipe.partition("/")[0]
        arguments = [f"--config={recipe}", f"--data.root=phantoms:{phantom_count}"]
        arguments += recipe_flags.split()
        if DEVICE.type != "cuda":
            arguments = [f"--config={paper}/demo", f"--data.root=phantoms:{CPU_PHANTOM_COUNT}"]
        arguments += [*COMMON_FLAGS.split(), *PAPER_FLAGS.get(paper, "").split(), *flags]
        config = parse_config("fit", arguments)
        if peak_flops is None:
            trainer = create_trainer(config)
            peak_flops = measure_peak_flops(trainer)
            label = f"a {MATRIX_SIZE}² matrix product in {trainer.precision}"
            yield label, 2 * MATRIX_SIZE**3 / peak_flops, {"tflops": peak_flops / 1e12}
        recorder = _fit_epochs(config)
        gc.collect()  # frees the model's device memory before the next one is probed
        torch.cuda.empty_cache()
        rate = statistics.mean(recorder.rates)
        yield (
            f"{arguments[0].partition('=')[2]}: one sample",
            1 / rate,
            {
                "samples_per_second": rate,
                "data_wait_fraction": statistics.mean(recorder.wait_fractions),
                "peak_fraction": rate * recorder.flops_per_sample / peak_flops,
                "batch_size": config.values.data.init_args.batch_size,
            },
        )


def measure_peak_flops(trainer: Trainer) -> float:
    """Return the operations per second of a large matrix product, in the Trainer's precision."""
    dtypes = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
    dtype = dtypes.get(trainer.precision, torch.float32)
    left, right, output = torch.randn(3, MATRIX_SIZE, MATRIX_SIZE, device=DEVICE, dtype=dtype)

    def multiply_matrices() -> None:
        for _ in range(MATRIX_PRODUCT_COUNT):
            torch.mm(left, right, out=output)

    return MATRIX_PRODUCT_COUNT * 2 * MATRIX_SIZE**3 / time_median(multiply_matrices, repeats=9)


def _fit_epochs(config: Config) -> _ThroughputRecorder:
    """Train the model of `config` for `EPOCH_COUNT` epochs, without pretrained weights."""
    recorder = _ThroughputRecorder()
    with (
        patch.object(EchoModule, "initialize_weights"),
        patch.object(GEMTrans, "initialize_weights"),
        TemporaryDirectory() as directory,
        suppress(_MeasurementFinishedError),
    ):
        model, data = prepare_modules(config, ("train", "val"), Mode.TRAIN)
        trainer = create_run_trainer(config, RunDirectory(Path(directory)))
        trainer.callbacks.append(recorder)
        trainer.fit(model, datamodule=data)
    return recorder
