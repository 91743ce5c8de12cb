"""An interrupted and resumed run gives the same results as an uninterrupted one."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pandas as pd
import pytest
import torch

from echo_lightning import workflows
from echo_lightning.errors import UserError
from echo_lightning.nn.weights import read_weights_file
from echo_lightning.training import checkpoint
from echo_lightning.workflows import run_directory
from echo_lightning.workflows.run_directory import RunDirectory

pytestmark = pytest.mark.usefixtures("skip_report_figures")

EARLY_STOPPING = (
    "{class_path: EarlyStopping, init_args: {monitor: val/ef_mae, min_delta: 99, patience: 2}}"
)
CASES = {  # each has state that a resume could lose
    "plateau": (
        "gemtrans",
        "--model.dropout=0.2 --model.schedule=plateau --model.patience=0 "
        "--model.prototype_epochs=2 --trainer.max_epochs=4 --data.num_workers=1",
    ),
    "pretraining": (
        "echognn",
        "--model.pretrain_epochs=2 --model.dropout=0.3 --trainer.max_epochs=9 "
        "--trainer.check_val_every_n_epoch=1 --data.root=phantoms:24",
    ),
    "masking": (
        "gemtrans",
        "--model.pretrain_epochs=2 --model.coarse_patch_size=16 --model.normalise_frames=true "
        "--data.labelled_fraction=0.5",
    ),
    "teacher": ("graphecv", "--trainer.max_epochs=3 --data.num_workers=1"),
    "folds": (
        "echognn",
        "--data.folds=3 --trainer.max_epochs=1",
    ),
}


class Killed(BaseException):
    pass


def assert_runs_equal(first, second):
    for path in first.glob("**/best.ckpt"):
        expected, actual = (
            checkpoint.read_checkpoint(run / path.relative_to(first)) for run in (first, second)
        )
        assert actual["epoch"] == expected["epoch"]
        tensors = [
            {k: v for k, v in x["state_dict"].items() if torch.is_tensor(v)}
            for x in (actual, expected)
        ]
        torch.testing.assert_close(*tensors, atol=0, rtol=0)
    scores = [json.loads((run / "metrics.json").read_text())["metrics"] for run in (first, second)]
    assert scores[0] == scores[1]


@pytest.mark.parametrize("case", CASES)
def test_interrupting_after_every_checkpoint_changes_nothing(
    case, get_demo_args, tmp_path, monkeypatch
):
    paper, flags = CASES[case]
    arguments = [
        *get_demo_args(paper),
        *flags.split(),
        *([f"--trainer.callbacks+={EARLY_STOPPING}"] if case == "pretraining" else []),
    ]
    uninterrupted = workflows.train(*arguments, "--out", tmp_path / "alone")
    write = checkpoint.write_checkpoint
    interruptions = set()

    def write_and_raise(content, path):
        write(content, path)
        if (
            interruption := (path, content.get("epoch"))
        ) not in interruptions and path.name != "best.ckpt":
            interruptions.add(interruption)
            raise Killed

    monkeypatch.setattr(checkpoint, "write_checkpoint", write_and_raise)
    with pytest.raises(Killed):
        workflows.train(*arguments, "--out", tmp_path / "stopped")
    (resumed_directory,) = (tmp_path / "stopped").iterdir()
    while not (resumed_directory / "report.html").exists():
        with suppress(Killed):
            workflows.resume(resumed_directory)

    assert len(interruptions) >= 3
    assert_runs_equal(uninterrupted, resumed_directory)
    assert not list(resumed_directory.glob("**/stage-*"))
    assert (resumed_directory / "pretraining.csv").exists() == (case == "masking")
    last_checkpoints = [
        checkpoint.read_checkpoint(max(directory.glob("**/last.ckpt")))
        for directory in (uninterrupted, resumed_directory)
    ]
    assert [last["epoch"] for last in last_checkpoints] == [last_checkpoints[0]["epoch"]] * 2
    assert last_checkpoints[0]["lr_schedulers"] == last_checkpoints[1]["lr_schedulers"]
    curves = [
        RunDirectory(directory).read_epoch_metrics().filter(like="val/").dropna(how="all")
        for directory in (uninterrupted, resumed_directory)
    ]
    pd.testing.assert_frame_equal(*curves)


def start_training(arguments, out):
    """Start `train`, wait for its first checkpoint, and return the process and run directory."""
    command = [sys.executable, "-m", "echo_lightning", "train", *map(str, arguments), "--out", out]
    process = subprocess.Popen(command, start_new_session=True, stderr=subprocess.PIPE, text=True)
    while not (paths := list(out.glob("*/checkpoints/last.ckpt"))):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    return process, paths[0].parents[1]


def test_sigkill_loses_nothing_and_running_run_is_not_resumed(
    trained_run_directory, tmp_path, monkeypatch
):
    arguments = [
        trained_run_directory / "config.yaml",
        "--trainer.max_epochs=20",
        "--model.dropout=0.1",
    ]
    process, resumed_directory = start_training(arguments, tmp_path / "killed")
    process.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(run_directory, "LOCK_TIMEOUT_SECONDS", 0)
    try:
        with pytest.raises(UserError, match="still running"):
            workflows.resume(resumed_directory)
    finally:
        process.kill()
    assert process.wait() == -signal.SIGKILL
    with pytest.raises(UserError, match="resume does not take --model"):
        workflows.resume(resumed_directory, "--model.lr=1")
    moved = resumed_directory.rename(tmp_path / "moved")
    assert_runs_equal(
        workflows.train(*arguments, "--out", tmp_path / "alone"), workflows.resume(moved)
    )
    report = (moved / "report.html").stat().st_mtime_ns
    assert (workflows.resume(moved) / "report.html").stat().st_mtime_ns == report


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["the first rank", "every rank"])
def test_sigterm_ends_every_rank_with_a_usable_checkpoint(send, trained_run_directory, tmp_path):
    arguments = [
        trained_run_directory / "config.yaml",
        "--trainer.max_epochs=9999",
        "--trainer.devices=2",
    ]
    process, resumed_directory = start_training([*arguments, "--data.num_workers=1"], tmp_path)
    try:
        send(process.pid, signal.SIGTERM)
        errors = process.communicate(timeout=60)[1]  # it ends when no process holds the pipe
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == -signal.SIGTERM
    assert f"echo-lightning resume {resumed_directory}" in errors
    flags = [
        "--config",
        trained_run_directory / "config.yaml",
        "--ckpt_path",
        RunDirectory(resumed_directory).last_checkpoint_path,
        "--out",
        tmp_path,
    ]
    assert pd.read_csv(workflows.test(*flags) / "predictions.csv").ef.notna().all()


def test_full_disk_leaves_previous_checkpoint_intact(tmp_path):
    checkpoint.write_checkpoint({"epoch": 0}, path := tmp_path / "last.ckpt")
    if not os.access("/dev/full", os.W_OK):
        pytest.skip("there is no device that is always full")
    path.with_suffix(".partial").symlink_to("/dev/full")
    with pytest.raises(UserError, match=os.strerror(errno.ENOSPC)):
        checkpoint.write_checkpoint({"weights": torch.zeros(10**6)}, path)
    assert read_weights_file(path) == {"epoch": 0}
    assert list(tmp_path.iterdir()) == [path]
