"""The bundled sweep files, the arguments of `wandb agent`, and `echo-lightning sweep`."""

import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import sysconfig
import time
import tomllib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import filelock
import numpy as np
import pandas as pd
import pytest
import scanner
import yaml
from packaging.requirements import Requirement
from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args

from echo_lightning import workflows
from echo_lightning.errors import UserError
from echo_lightning.phantom import Heart, Scan
from echo_lightning.training import distributed
from echo_lightning.workflows import sweeping
from echo_lightning.workflows.config import parse_config
from echo_lightning.workflows.sweep_file import SweepFile

ROOT = Path(__file__).parents[2]
SWEEP_PATHS = sorted((ROOT / "sweeps").glob("*.yaml"))


@pytest.fixture(autouse=True)
def _detach_wandb_service(monkeypatch):
    """Keep subprocesses from logging through the service of an earlier test's W&B run."""
    monkeypatch.delenv("WANDB_SERVICE", raising=False)


@pytest.mark.parametrize("path", SWEEP_PATHS, ids=lambda path: path.stem)
def test_bundled_sweep_parses_and_optimizes_a_validation_metric(path):
    sweep = yaml.safe_load(path.read_text())
    train_arguments = sweep["command"][sweep["command"].index("train") + 1 :]
    experiment, *fixed_flags, last_argument = train_arguments
    assert last_argument == "${args}"
    fixed_flags.remove("--no-test")
    assert SweepFile.from_path(path).space.keys() == sweep["parameters"].keys()
    choices = {
        name: parameter.get("values") or [parameter["min"], parameter["max"]]
        for name, parameter in sweep["parameters"].items()
    }
    for index in range(max(map(len, choices.values()))):
        trial = {name: values[index % len(values)] for name, values in choices.items()}
        trial_flags = [f"--{name}={value}" for name, value in trial.items()]
        config = parse_config("train", ["--config", experiment, *fixed_flags, *trial_flags])
        settings = config.get_flat_settings()
        assert {name: settings[name] for name in trial} == trial
        metrics = [f"val/{metric.name}" for metric in config.build_section("model").task.metrics]
        assert sweep["metric"]["name"] in metrics


def read_setting(config_path, name):
    return parse_config("fit", ["--config", config_path]).get_flat_settings()[name]


def test_offline_logger_receives_no_name_from_paths_or_headers(tiny_model_args, tmp_path):
    rng = np.random.default_rng(0)
    names = [f"{scanner.PATIENT_NAME}-{index}" for index in range(7)]
    for name in names:
        frames = Scan(Heart.random(rng), "A4C", rng).render_frames(range(0, 24, 3))
        scanner.write_dicom(tmp_path / name, scanner.create_screens(frames, (160, 220), (40, 24)))
    pd.DataFrame({"path": names, "ef": range(40, 47)}).to_csv(tmp_path / "manifest.csv")
    command = [sys.executable, "-m", "echo_lightning", "train", "gemtrans/demo"]
    command += [*tiny_model_args["gemtrans"], "--data=manifest", "--data.root=."]
    command += ["--trainer.logger=WandbLogger", "--trainer.logger.offline=true"]
    # If `offline` were ignored, this mode would write nothing and send nothing.
    environment = os.environ | {"WANDB_MODE": "disabled"}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=200)

    (wandb_directory,) = tmp_path.glob("wandb/offline-*")
    logged_paths = [*wandb_directory.glob("*.wandb"), *wandb_directory.glob("files/*.*")]
    logged_bytes = b"".join(path.read_bytes() for path in logged_paths)
    assert b"val/ef_mae" in logged_bytes
    assert scanner.PATIENT_NAME.encode() not in logged_bytes


def test_agent_trials_log_settings_and_metric_but_no_identifiers(
    trained_run_directory, copy_phantoms, tmp_path, monkeypatch
):
    """Build each command as the agent does, run it, and inspect W&B's offline log."""
    sweep = yaml.safe_load((ROOT / "sweeps" / "ef.yaml").read_text())
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)  # activation
    working_directory = copy_phantoms("echonet-dynamic").rename(tmp_path / "Quillfeather")
    overrides = ["--config", str(trained_run_directory / "config.yaml")]
    overrides += [f"--data.root={working_directory}", "--out=runs"]
    learning_rates = [0.001, 0.002]
    for learning_rate in learning_rates:
        trial = {"args": {"model.lr": {"value": learning_rate}}}
        macros = {
            "${program}": [sweep["program"]],
            "${env}": ["/usr/bin/env"],
            "${args}": create_sweep_command_args(trial)["args"],
        }
        template = create_sweep_command(sweep["command"])
        command = [argument for token in template for argument in macros.get(token, [token])]
        subprocess.run([*command, *overrides], cwd=working_directory, check=True, timeout=200)

    config_paths = sorted(working_directory.glob("runs/*/config.yaml"))
    assert [read_setting(path, "model.lr") for path in config_paths] == learning_rates
    log_paths = sorted(working_directory.glob("wandb/offline-*/*.wandb"))
    for path, learning_rate in zip(log_paths, learning_rates, strict=True):
        logged_bytes = path.read_bytes()
        assert re.search(rb"model\.lr.{,9}" + str(learning_rate).encode(), logged_bytes, re.DOTALL)
        assert b"data.batch_size" in logged_bytes
        assert sweep["metric"]["name"].encode() in logged_bytes
        for excluded in (b"Quillfeather", b"0X0000", b"test/ef"):
            assert excluded not in logged_bytes
    assert not list(working_directory.glob("wandb/offline-*/files/*"))


def replace_trial_program(monkeypatch, script):
    """Make each trial run the Python source `script` instead of `-m echo_lightning`."""
    start_process = distributed.start_process

    def start_script(command, output):
        return start_process([command[0], "-c", script, *command[3:]], output)

    monkeypatch.setattr(distributed, "start_process", start_script)
    monkeypatch.setattr(sweeping, "POLL_INTERVAL_SECONDS", 0.1)


def write_sweep_file(tmp_path, **changes):
    """Write `sweeps/ef.yaml` with the top-level keys in `changes` replaced."""
    sweep = yaml.safe_load((ROOT / "sweeps" / "ef.yaml").read_text()) | changes
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(sweep))
    return tmp_path / "sweep.yaml"


def test_local_sweep_records_a_failure_and_resumes(trained_run_directory, tmp_path):
    file = write_sweep_file(
        tmp_path, method="grid", parameters={"model.lr": {"values": [-1, 1e-5, 0.1]}}
    )
    flags = ["--config", trained_run_directory / "config.yaml"]
    out = tmp_path / "out"
    with pytest.raises(UserError, match="must be greater than 0"):
        workflows.sweep(file, *flags, out=out)
    file = write_sweep_file(
        tmp_path, method="grid", parameters={"model.lr": {"values": [1e-5, -1, 0.1]}}
    )
    workflows.sweep(file, *flags, count=1, out=out)
    modification_time = (out / "trial-000" / "output.txt").stat().st_mtime_ns
    workflows.sweep(file, *flags, count=2, out=out)

    trials = pd.read_csv(out / "trials.csv")
    assert trials.state.tolist() == ["finished", "failed"]
    assert trials["model.lr"].tolist() == [1e-5, -1]
    assert "--model.lr must be greater than 0" in trials.reason[1]
    assert (out / "trial-000" / "output.txt").stat().st_mtime_ns == modification_time
    scores = json.loads((out / trials.run[0] / "metrics.json").read_text())
    assert scores["split"] == "val"
    assert trials["val/ef_mae"][0] == pytest.approx(scores["metrics"]["ef_mae"]["value"], abs=1e-4)
    assert read_setting(out / "best.yaml", "model.lr") == 1e-5
    assert "Synthetic." in (out / "report.html").read_text()
    with pytest.raises(UserError, match="other flags"):
        workflows.sweep(file, *flags, "--trainer.max_epochs=3", out=out)


# Replaces `train`: the error equals the learning rate, and a rate above 2 runs until pruned.
PRUNABLE_TRIAL = """
import json, pathlib, sys, time
rate = float(sys.argv[-3].partition("=")[2])
run = pathlib.Path(sys.argv[-1], "run")
run.mkdir()
for name in ("run.json", "config.yaml"):
    (run / name).write_text('{"trainer": {}}')
(run / "metrics.csv").write_text(f"epoch,step,val/ef_mae\\n0,0,{rate}\\n1,1,{rate}\\n")
time.sleep(600 if rate > 2 else 1)
scores = {"synthetic": True, "metrics": {"ef_mae": {"value": rate, "baseline": 9}}}
(run / "metrics.json").write_text(json.dumps(scores))
"""


def test_sweep_prunes_a_trial_with_a_worse_metric(tmp_path, monkeypatch):
    replace_trial_program(monkeypatch, PRUNABLE_TRIAL)
    early_terminate = {"type": "hyperband", "min_iter": 1}
    file = write_sweep_file(
        tmp_path,
        method="grid",
        parameters={"model.lr": {"values": [2, 3, 1]}},
        early_terminate=early_terminate,
    )
    trials = pd.read_csv(workflows.sweep(file, out=tmp_path / "out") / "trials.csv")
    assert trials.state.tolist() == ["finished", "pruned", "finished"]


@pytest.mark.parametrize(("goal", "values"), [("minimize", [2, 1, 0.5]), ("maximize", [0.5, 1, 2])])
def test_sweep_stops_at_its_target(goal, values, tmp_path, monkeypatch):
    replace_trial_program(monkeypatch, PRUNABLE_TRIAL.replace("else 1)", "else 0)"))
    file = write_sweep_file(
        tmp_path,
        method="grid",
        metric={"name": "val/ef_mae", "goal": goal, "target": 1},
        parameters={"model.lr": {"values": values}},
    )
    trials = pd.read_csv(workflows.sweep(file, out=tmp_path / "out") / "trials.csv")
    assert trials["model.lr"].tolist() == values[:2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scheduler": {}}, "scheduler cannot be used"),
        ({"metric": {"name": "test/ef_mae"}}, "must begin with val/"),
        ({"metric": {"name": "val/dice_lv"}}, "must be one of val/ef_mae"),
        ({"parameters": {"model.lrr": {"value": 1}}}, "did you mean --model.lr"),
        ({"parameters": {"model.lr": {"values": [1], "probabilities": [1]}}}, "lr.probabilities"),
        ({"parameters": {"model.lr": {"distribution": "beta", "min": 0, "max": 1}}}, "beta cannot"),
        ({"early_terminate": {"type": "hyperband", "strict": True}}, "early_terminate.strict"),
        ({"method": "grid"}, "a grid needs parameters.model.lr"),
    ],
)
def test_unsupported_sweep_keys_are_rejected_by_name(changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        workflows.sweep(write_sweep_file(tmp_path, **changes), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        (
            {"data.fold": None, "model.weights": None, "model.views": ["A4C"], "model.lr": "1e-4"},
            {"data.fold": None, "model.weights": None, "model.views": ("A4C",), "model.lr": 1e-4},
        ),
        (
            {"data": {"fold": None, "augment": {"zoom": "1e-1"}}, "model": {"weights": None}},
            {"data.fold": None, "data.augment.zoom": 0.1, "model.weights": None}
            | {"data.augment.flip": 0.3, "model.size": 48},  # from the experiment
        ),
    ],
    ids=["flat", "nested"],
)
def test_agent_arguments_parse_to_their_values(parameters, expected):
    trial = {"args": {name: {"value": value} for name, value in parameters.items()}}
    arguments = ["--data.fold=1", "--model.weights=a.pt", *create_sweep_command_args(trial)["args"]]
    settings = parse_config("train", ["--config", "gemtrans/demo", *arguments]).get_flat_settings()
    assert {name: settings[name] for name in expected} == expected


def test_misspelled_nested_argument_suggests_the_setting():
    with pytest.raises(UserError, match=r"--model\.lrr is not a setting; did you mean --model\.lr"):
        parse_config("train", ["--config", "gemtrans/demo", "--model={'lrr': 0.1}"])


def test_nested_parameters_equal_dotted_parameters(tmp_path):
    zoom = {"values": [0.0, None]}
    lr = {"min": 0.1, "max": 0.2}
    dotted = SweepFile.from_path(
        write_sweep_file(tmp_path, parameters={"data.augment.zoom": zoom, "model.lr": lr})
    )
    nested = {
        "data": {"parameters": {"augment": {"parameters": {"zoom": zoom}}}},
        "model": {"parameters": {"lr": lr}},
    }
    assert SweepFile.from_path(write_sweep_file(tmp_path, parameters=nested)) == dotted


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"parameters": {"lr": {"value": 1}}}, "parameters defines model.lr twice"),
        ({"parameters": {}}, "parameters.model.parameters is empty"),
        ({"parameters": {"size": {"value": 1}}, "value": 1}, "model.value cannot be combined"),
        ({"parameters": {"size": {"mu": 1}}}, "parameters.model.parameters.size.mu cannot"),
    ],
)
def test_invalid_nested_parameters_are_rejected_by_key(model, message, tmp_path):
    with pytest.raises(UserError, match=message):
        SweepFile.from_path(
            write_sweep_file(tmp_path, parameters={"model": model, "model.lr": {"value": 1}})
        )


# Replaces the CLI: `train` locks its run directory until it is killed, and `resume` finishes it.
RESUMABLE_TRIAL = """
import json, os, pathlib, sys, time
import filelock
is_resumed = sys.argv[1] == "resume"
directory = pathlib.Path(sys.argv[-1], "" if is_resumed else "run")
with filelock.FileLock(directory / ".lock", timeout=1):
    for name in ("run.json", "config.yaml"):
        (directory / name).write_text('{"trainer": {}}')
    (directory / "pid.partial").write_text(str(os.getpid()))
    (directory / "pid.partial").rename(directory / "pid")
    time.sleep(0 if is_resumed else 600)
    scores = {"synthetic": True, "metrics": {"ef_mae": {"value": 1, "baseline": 9}}}
    (directory / "metrics.json").write_text(json.dumps(scores))
"""


def test_sigkill_of_a_sweep_terminates_its_trial_which_then_resumes(tmp_path, monkeypatch):
    replace_trial_program(monkeypatch, RESUMABLE_TRIAL)
    monkeypatch.chdir(tmp_path)  # has no sweeps directory, so the bundled file is used
    sweep_file = "sweeps/ef.yaml"
    options = {"count": 1, "out": tmp_path / "out"}
    run_directory = tmp_path / "out" / "trial-000" / "run"
    sweep_process = multiprocessing.get_context("fork").Process(
        target=workflows.sweep, args=[ROOT / sweep_file], kwargs=options
    )
    sweep_process.start()
    deadline = time.monotonic() + 60
    while not (run_directory / "pid").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    sweep_process.kill()
    sweep_process.join()
    trial_pid = int((run_directory / "pid").read_text())
    lock = filelock.FileLock(run_directory / ".lock")
    try:
        lock.acquire(timeout=10)  # succeeds only after the trial has exited
    except filelock.Timeout:
        with suppress(ProcessLookupError):
            os.kill(trial_pid, signal.SIGKILL)
        pytest.fail("the trial outlived its sweep")

    with monkeypatch.context() as patch:
        patch.setattr("echo_lightning.workflows.run_directory.LOCK_TIMEOUT_SECONDS", 0)
        with pytest.raises(UserError, match="is still running"):
            workflows.sweep(sweep_file, **options)
    lock.release()
    trials = pd.read_csv(workflows.sweep(sweep_file, **options) / "trials.csv")
    assert trials[["state", "run"]].to_numpy().tolist() == [["finished", "trial-000/run"]]


def test_sweep_stored_with_an_earlier_metric_name_reopens(tmp_path):
    sweep_file = SweepFile.from_path(write_sweep_file(tmp_path, metric={"name": "val/log_loss"}))
    assert sweep_file.metric == "val/balanced_log_loss"
    sweeping._open_study(tmp_path, replace(sweep_file, metric="val/log_loss"), [])
    study = sweeping._open_study(tmp_path, sweep_file, [])
    assert "val/balanced_log_loss" in study.user_attrs["identity"]


def test_missing_sweep_file_lists_the_bundled_files(tmp_path):
    with pytest.raises(UserError, match=r"does not exist; the bundled .* sweeps/ef\.yaml"):
        workflows.sweep(tmp_path / "ef.yaml")


def test_wheel_and_docker_build_include_the_sweep_files():
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    included = pyproject["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    assert included["sweeps"] == "echo_lightning/sweeps"
    dockerfile = (ROOT / "Dockerfile").read_text()
    assert all(f"COPY {directory} {directory}\n" in dockerfile for directory in included)


@pytest.mark.parametrize(("package", "version"), [("pydicom", "3.0.0"), ("wandb", "0.28.0")])
def test_lower_bounds_exclude_faulty_releases(package, version):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    specifiers = {item.name: item.specifier for item in map(Requirement, dependencies)}
    assert version not in specifiers[package]
