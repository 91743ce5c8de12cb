"""The user's loggers, and the real `wandb` commands against a mock server on loopback."""

import asyncio
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest
import wandb_server
import yaml

from echo_lightning import workflows
from echo_lightning.errors import UserError
from echo_lightning.training import distributed
from echo_lightning.workflows.config import parse_config
from echo_lightning.workflows.run_directory import RunDirectory
from echo_lightning.workflows.tracking import track_run

pytestmark = pytest.mark.usefixtures("skip_report_figures")

ROOT = Path(__file__).parents[2]
# The `wandb` command, with the agent's five-second heartbeat interval shortened.
WANDB_SCRIPT = """
from wandb.cli.cli import cli
from wandb.wandb_agent import Agent
Agent.POLL_INTERVAL = 0.2
cli(prog_name="wandb")
"""


@pytest.fixture
def server():
    with wandb_server.start_server() as server:
        yield server


def run_in_fork(function):
    """Return the exit code of a forked process, which avoids importing torch again."""
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join(60)
    process.kill()
    return process.exitcode


def test_agent_without_activated_environment_runs_a_trial_and_continues_after_stopping_it(
    server, tiny_model_args, phantoms, tmp_path
):
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv" / "bin").symlink_to(sysconfig.get_path("scripts"))
    environment = server.create_environment(tmp_path) | {
        "PATH": os.defpath,
        "WANDB_AGENT_MAX_INITIAL_FAILURES": "1",  # one failure shuts the agent down
    }
    flags = tiny_model_args["gemtrans"]
    names = [flag.removeprefix("--") for flag in flags[::2]]
    parameters = dict(zip(names, flags[1::2], strict=True)) | {
        "trainer.max_epochs": 9999,
        "data.root": str(phantoms["echonet-dynamic"]),
        "data.fold": None,
        "model": {"lr": 0.002, "weights": None},
    }
    arguments = {name: {"value": value} for name, value in parameters.items()}
    pending_commands = [{"type": "run", "run_id": "trial", "args": arguments}, {"type": "exit"}]

    def schedule_commands(running_run_ids):
        if not running_run_ids:
            program = yaml.safe_load(server.sweep_config)["program"]
            return [pending_commands.pop(0) | {"program": program}]
        runs = [RunDirectory(path.parents[1]) for path in tmp_path.glob("runs/*/*/last.ckpt")]
        # A second epoch shows that the first validation has been logged.
        has_validated = any(len(run.read_epoch_metrics()) > 1 for run in runs)
        return [{"type": "stop", "run_id": "trial"}] if has_validated else []

    def run_wandb(*arguments):
        return subprocess.run(
            [sys.executable, "-c", WANDB_SCRIPT, *arguments],
            cwd=tmp_path,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=200,
        ).stdout

    server.on_heartbeat = schedule_commands
    output = run_wandb("sweep", ROOT / "sweeps" / "ef.yaml")
    output = run_wandb("agent", re.search(r"with: wandb agent (\S+)", output)[1])

    assert re.search(r"Stopped\. .*echo-lightning resume", output)
    assert pending_commands == [], output  # the agent requested another trial
    assert server.exit_codes == {"trial": 0}
    assert any("val/ef_mae" in row for row in server.history)
    assert server.run_config["model.lr"]["value"] == 0.002
    (config_path,) = tmp_path.glob("runs/*/config.yaml")
    settings = parse_config("fit", ["--config", config_path]).get_flat_settings()
    assert settings["model.weights"] is None


@pytest.mark.parametrize(
    ("is_trial", "expected_exit_code"), [(True, 0), (False, 143)], ids=["server stop", "sigterm"]
)
def test_stopped_run_is_finished_before_the_process_ends_by_sigterm(
    is_trial, expected_exit_code, server, tmp_path, monkeypatch
):
    # W&B polls for a stop request every 15 seconds.
    monkeypatch.setattr("wandb.sdk.lib.run_stopping._SLEEP", lambda seconds: asyncio.sleep(0.2))
    config = parse_config("train", ["--config", "gemtrans/demo", "--trainer.logger=WandbLogger"])
    environment = server.create_environment(tmp_path) | {"WANDB_RUN_ID": "run"}
    if is_trial:
        environment["WANDB_SWEEP_ID"] = "sweep"
        server.is_run_stopped = True

    def log_until_stopped():
        os.chdir(tmp_path)
        os.environ.clear()
        os.environ.update(environment)
        with distributed.exit_on_sigterm("Stopped."), track_run(config) as (logger,):
            logger.log_metrics({"val/ef_mae": 7})
            if not is_trial:
                signal.raise_signal(signal.SIGTERM)
            time.sleep(40)

    assert run_in_fork(log_until_stopped) == -signal.SIGTERM
    assert server.exit_codes == {"run": expected_exit_code}
    assert [row["val/ef_mae"] for row in server.history] == [7]


def test_blocked_sigterm_callback_times_out(monkeypatch):
    monkeypatch.setattr(distributed, "SIGTERM_CALLBACK_TIMEOUT_SECONDS", 0.1)

    def receive_sigterm():
        with (
            distributed.exit_on_sigterm("Stopped."),
            distributed.register_sigterm_callback(lambda: time.sleep(600)),
        ):
            signal.raise_signal(signal.SIGTERM)

    assert run_in_fork(receive_sigterm) == -signal.SIGTERM


@pytest.mark.parametrize("logger", ["CSVLogger", "TensorBoardLogger"])
def test_one_command_logs_to_one_version(logger, get_demo_args, tmp_path):
    if logger == "TensorBoardLogger":
        pytest.importorskip("tensorboard")
    arguments = [f"--trainer.logger={logger}", f"--trainer.logger.save_dir={tmp_path}"]
    arguments += ["--trainer.max_epochs=1", "--out", tmp_path / "runs"]
    workflows.fit("--config", *get_demo_args("gemtrans"), *arguments)
    (version_directory,) = (tmp_path / "lightning_logs").iterdir()
    assert "model.lr" in (version_directory / "hparams.yaml").read_text()
    assert any(b"val/ef_mae" in path.read_bytes() for path in version_directory.iterdir())


def test_folds_share_one_logger():
    config = parse_config("train", ["--config", "gemtrans/demo", "--trainer.logger=WandbLogger"])
    fold_logger = config.select_fold(1).build_section("trainer").logger
    assert fold_logger is config.build_section("trainer").logger


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--trainer.logger=TensorBoardLogger", "--trainer.logger.save_dir=logs"], "pip install"),
        (["--trainer.logger=TensorBoardLogger"], "required: save_dir"),
        (["--trainer.callbacks=EarlyStopping"], "required: monitor"),
    ],
)
def test_class_error_reports_its_cause(arguments, message, monkeypatch):
    for name in ("_TENSORBOARD_AVAILABLE", "_TENSORBOARDX_AVAILABLE"):
        monkeypatch.setattr(f"lightning.fabric.loggers.tensorboard.{name}", False)
    with pytest.raises(UserError, match=message):
        parse_config("train", ["--config", "gemtrans/demo", *arguments]).build_section("trainer")
