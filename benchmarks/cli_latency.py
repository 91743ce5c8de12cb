"""End-to-end latency of the CLI commands, at two dataset sizes a factor of ten apart."""

import contextlib
import io
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from timing import Timings, time_call, time_median

from echo_lightning import workflows
from echo_lightning.evaluation.bootstrap import compute_scores
from echo_lightning.evaluation.ef import EF
from echo_lightning.papers.pulseheart import metrics
from echo_lightning.workflows.run_directory import RunDirectory

COMMAND = (sys.executable, "-m", "echo_lightning")
ECHONET_TEST_STUDY_COUNT = 1277


def benchmark_commands() -> Timings:
    """Time the commands, start-up included, on GEMTrans's demo with two epochs."""
    yield "import torch", time_median(partial(_run_command, sys.executable, "-c", "import torch"))
    yield "--help", time_median(partial(_run_command, *COMMAND, "--help"))
    for study_count in (200, 2000):
        with tempfile.TemporaryDirectory() as temporary_directory:
            for label, seconds in _time_commands(Path(temporary_directory), study_count):
                yield f"{study_count:,} studies: {label}", seconds
    for row_count in (ECHONET_TEST_STUDY_COUNT, 10 * ECHONET_TEST_STUDY_COUNT):
        for label, seconds in _time_reporting(row_count):
            yield f"{row_count:,} rows: {label}", seconds


def _time_reporting(row_count: int) -> Timings:
    """Time the bootstrap and the report's plots on `row_count` random predictions."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"id": range(row_count), "patient": range(row_count), "balanced": 1})
    rows[["ef", "ef_true", "ef_baseline"]] = rng.uniform(20, 70, (row_count, 3))
    rows[["ef_class_score", "ef_class_score_baseline"]] = rng.random((row_count, 2))
    rows["ef_class_true"] = rows["ef_true"] < metrics.REDUCED_EF_THRESHOLD
    for name, task in (("EF", EF), ("PulseHeart", metrics.create_task("reduced"))):
        yield f"bootstrap, {name}", time_call(partial(compute_scores, task, rows))
    pictures = EF.create_plots(rows)
    yield "plots", time_call(lambda: [picture.to_data_uri() for picture in pictures])


def _time_commands(directory: Path, study_count: int) -> Timings:
    """Time each command from `synth` to `analyze`, writing all outputs under `directory`."""
    data_directory = directory / "data"
    output_directory = directory / "runs"
    dataset_args = ["echonet-dynamic", data_directory]
    yield "synth", _time_command(*COMMAND, "synth", *dataset_args, "--studies", study_count)
    yield "check", _time_command(*COMMAND, "check", *dataset_args)

    variables = [f"PY={sys.executable}", f"DATA={data_directory}", f"OUT={output_directory}"]
    variables += ["EXPERIMENT=demo", "ARGS=--trainer.max_epochs 2"]
    yield "make train", _time_command("make", "train-gemtrans", *variables)
    run = RunDirectory(next(output_directory.iterdir()))
    train_study_count = (pd.read_csv(run.path / "split.csv")["split"] == "train").sum()
    for epoch, rate in run.read_epoch_metrics()["speed/studies_per_second"].dropna().items():
        yield f"of which epoch {epoch:.0f}", train_study_count / rate

    test_args = ["--config", run.path / "config.yaml", "--ckpt_path", run.best_checkpoint_path]
    yield "test", _time_command(*COMMAND, "test", *test_args)
    with contextlib.redirect_stdout(io.StringIO()):
        seconds = time_call(lambda: workflows.test(*test_args))
    yield "test, from Python", seconds

    video_paths = sorted((data_directory / "Videos").iterdir())[: study_count // 20]
    analyze_args = [run.best_checkpoint_path, *video_paths, "--out", directory / "results"]
    yield "analyze a twentieth", _time_command(*COMMAND, "analyze", *analyze_args)


def _time_command(*command: object) -> float:
    return time_call(partial(_run_command, *command))


def _run_command(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
