"""`echo-lightning sweep`: run a W&B sweep file locally with Optuna."""

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import optuna
import yaml
from optuna.samplers import RandomSampler, TPESampler
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState

from echo_lightning.console import print_rank_zero
from echo_lightning.errors import UserError, require
from echo_lightning.evaluation.migrations import migrate_metric_name
from echo_lightning.evaluation.reporting import sweep_report
from echo_lightning.training import distributed
from echo_lightning.workflows.config import parse_config
from echo_lightning.workflows.experiments import find_sweep
from echo_lightning.workflows.run_directory import RunDirectory
from echo_lightning.workflows.run_state import RUN_STATE_FILE
from echo_lightning.workflows.sweep_file import SweepFile, format_flags, list_choices

JOURNAL_FILE = "sweep.journal"
TRIAL_OUTPUT_FILE = "output.txt"
TRIAL_DIRECTORY_KEY = "home"  # the user attribute that names a trial's directory in the journal
CLASS_METRIC_PATTERN = re.compile("accuracy|auc|precision|recall|f1|sensitivity|specificity")
POLL_INTERVAL_SECONDS = 0.5
STATE_NAMES = {
    TrialState.COMPLETE: "finished",
    TrialState.PRUNED: "pruned",
    TrialState.FAIL: "failed",
}


def sweep(
    file: str | Path, *overrides: object, count: int | None = None, out: str | Path | None = None
) -> Path:
    """Run a hyperparameter sweep, or resume the one in `out`.

    Args:
        file: A W&B sweep file, or a bundled one such as `sweeps/ef.yaml`.
        overrides: Flags of `train` for every trial.
        count: The total number of trials; by default the file's `run_cap`, or the grid's size.
        out: The output directory; by default `runs/sweep-<file stem>`.

    Returns:
        The output directory.

    Raises:
        UserError: If the file or the flags are invalid, `out` has other content, or no trial
            finishes.
    """
    sweep_file = SweepFile.from_path(find_sweep(file))
    output_directory = Path(out or Path("runs", f"sweep-{Path(file).stem}")).expanduser()
    grid = _list_grid_points(sweep_file) if sweep_file.method == "grid" else []
    require(count is None or count > 0, f"--count must be at least 1, got {count}")
    trial_count = count or sweep_file.run_cap or len(grid)
    require(trial_count, f"{file} has no run_cap, so set the number of trials with --count")
    if grid:
        trial_count = min(trial_count, len(grid))
    command = _validate_command(sweep_file, [*sweep_file.command, *map(str, overrides)])

    is_empty = not any(output_directory.glob("[!.]*"))
    require(
        is_empty or (output_directory / JOURNAL_FILE).exists(),
        f"{output_directory} contains other files; set --out to a new directory",
    )
    output_directory.mkdir(parents=True, exist_ok=True)
    with (
        RunDirectory(output_directory).lock_directory(),
        distributed.exit_on_sigterm("Stopped. Run the same command to resume."),
    ):
        study = _open_study(output_directory, sweep_file, command)
        for trial_index in range(len(_list_ended_trials(study)), trial_count):
            if _is_target_met(sweep_file, study):
                break
            trial = _sample_trial(study, sweep_file, grid, trial_index)
            print_rank_zero(f"Trial {trial_index}: {' '.join(format_flags(trial.params))}")
            trial_directory = output_directory / f"trial-{trial_index:03}"
            _run_trial(study, trial, sweep_file, command, trial_directory)
            _write_report(output_directory, sweep_file, study)
        _write_report(output_directory, sweep_file, study)
    require(
        study.get_trials(states=[TrialState.COMPLETE]),
        f"no trial finished; {output_directory / 'trials.csv'} has the reasons",
    )
    best_flags = " ".join(format_flags(study.best_params))
    print_rank_zero(f"Best {sweep_file.metric}: {study.best_value:.4g}, with {best_flags}")
    print_rank_zero(f"Report: {output_directory / 'report.html'}")
    return output_directory


def _list_grid_points(sweep_file: SweepFile) -> list[dict[str, Any]]:
    """Return every combination of parameter values, each by flag name."""
    combinations = product(*map(list_choices, sweep_file.space.values()))
    return [dict(zip(sweep_file.space, values, strict=True)) for values in combinations]


def _validate_command(sweep_file: SweepFile, command: list[str]) -> list[str]:
    """Reject flags that would fail or be ignored in every trial, and append `--no-test`."""
    for argument in command[1:]:
        name = argument.removeprefix("--").partition("=")[0]
        require(
            name not in sweep_file.space,
            f"--{name} is swept; remove it from the sweep file or the flags",
        )
    first_flags = format_flags(
        {name: list_choices(distribution)[0] for name, distribution in sweep_file.space.items()}
    )
    command = [argument for argument in command if argument != "--no-test"]
    config = parse_config("train", ["--config", *command, *first_flags])
    data = config.build_section("data")
    require(
        data.folds is None or data.fold is not None,
        f"a sweep over all {data.folds} folds would use every test patient for validation; "
        "select one fold with --data.fold 0",
    )
    metric_names = [f"val/{metric.name}" for metric in config.build_section("model").task.metrics]
    # A model that takes its classes from the data has no classification metrics before setup.
    has_unknown_classes = config.get_flat_settings().get("model.classes", ()) is None
    is_data_dependent = has_unknown_classes and CLASS_METRIC_PATTERN.search(sweep_file.metric)
    require(
        sweep_file.metric in metric_names or is_data_dependent,
        f"metric.name must be one of {', '.join(metric_names)}, got {sweep_file.metric}",
    )
    return [*command, "--no-test"]


def _open_study(output_directory: Path, sweep_file: SweepFile, command: list[str]) -> optuna.Study:
    """Create or load the study, and enqueue the trials that were interrupted."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    pruner: optuna.pruners.BasePruner = optuna.pruners.NopPruner()
    if sweep_file.pruning:
        min_resource, reduction_factor = sweep_file.pruning
        pruner = optuna.pruners.SuccessiveHalvingPruner(
            min_resource=min_resource, reduction_factor=reduction_factor
        )
    backend = JournalFileBackend(str(output_directory / JOURNAL_FILE))
    study = optuna.create_study(
        storage=optuna.storages.JournalStorage(backend),
        pruner=pruner,
        study_name="sweep",
        direction="minimize" if sweep_file.minimize else "maximize",
        load_if_exists=True,
    )
    identity = repr(
        (sweep_file.method, sweep_file.metric, sweep_file.minimize, sweep_file.space, command)
    )
    stored_identity = study.user_attrs.get("identity", identity)
    if migrate_metric_name(stored_identity) != migrate_metric_name(identity):
        raise UserError(
            f"{output_directory} contains a sweep with another file or other flags; "
            "set --out to a new directory"
        )
    study.set_user_attr("identity", identity)
    for trial in study.get_trials(states=[TrialState.RUNNING]):
        study.tell(trial.number, state=TrialState.FAIL)
        if TRIAL_DIRECTORY_KEY in trial.user_attrs:
            study.enqueue_trial(trial.params)
    return study


def _list_ended_trials(study: optuna.Study) -> list[FrozenTrial]:
    """Return the finished, pruned and failed trials, excluding interrupted ones."""
    return [
        trial
        for trial in study.trials
        if trial.state.is_finished() and "reason" in trial.user_attrs
    ]


def _is_target_met(sweep_file: SweepFile, study: optuna.Study) -> bool:
    """Return whether a finished trial has reached the file's `metric.target`."""
    if sweep_file.target is None or not study.get_trials(states=[TrialState.COMPLETE]):
        return False
    if sweep_file.minimize:
        return study.best_value <= sweep_file.target
    return study.best_value >= sweep_file.target


def _sample_trial(
    study: optuna.Study, sweep_file: SweepFile, grid: Sequence[dict[str, Any]], trial_index: int
) -> optuna.Trial:
    """Return the interrupted trial if there is one, or else the next grid point or sample."""
    if grid and not study.get_trials(states=[TrialState.WAITING]):
        study.enqueue_trial(grid[trial_index])
    # A seed per trial keeps a resumed sweep from repeating its samples.
    sampler_class = TPESampler if sweep_file.method == "bayes" else RandomSampler
    study.sampler = sampler_class(seed=trial_index)
    return study.ask(sweep_file.space)


def _run_trial(
    study: optuna.Study,
    trial: optuna.Trial,
    sweep_file: SweepFile,
    command: list[str],
    trial_directory: Path,
) -> None:
    """Run one trial in a subprocess, so that its failure cannot end the sweep, and record it."""
    trial_directory.mkdir(exist_ok=True)
    trial.set_user_attr(TRIAL_DIRECTORY_KEY, trial_directory.name)
    arguments = ["train", *command, *format_flags(trial.params), "--out", str(trial_directory)]
    if existing_run := _find_run(trial_directory):
        # A run that is still locked is an error of the sweep, not of the trial.
        with existing_run.lock_directory():
            arguments = ["resume", str(existing_run.path)]
    output_path = trial_directory / TRIAL_OUTPUT_FILE
    with output_path.open("a") as output:
        process = distributed.start_process(
            [sys.executable, "-m", "echo_lightning", *arguments], output
        )
        with distributed.terminate_on_parent_exit(process):
            is_pruned, exit_code = _monitor_trial(
                trial, sweep_file.metric, trial_directory, process
            )

    value = None
    reason = ""
    run = _find_run(trial_directory)
    if exit_code == 0 and run:
        value = _record_scores(trial, sweep_file.metric, run)
        if value is None:
            reason = f"{sweep_file.metric} is undefined"
    elif not is_pruned and exit_code > 0:
        reason = output_path.read_text(errors="replace").strip().rpartition("\n")[2]  # last line
    elif not is_pruned:
        reason = f"killed by signal {-exit_code}, possibly out of memory"
    trial.set_user_attr("reason", reason)
    if reason:
        state = TrialState.FAIL
    elif value is None:
        state = TrialState.PRUNED
    else:
        state = TrialState.COMPLETE
    study.tell(trial, value, state)
    print_rank_zero(f"  {STATE_NAMES[state]}: {reason or study.trials[trial.number].value}")


def _record_scores(trial: optuna.Trial, metric: str, run: RunDirectory) -> float | None:
    """Copy the baseline and synthetic flag of `run` to `trial`. Return the value of `metric`."""
    scores = json.loads((run.path / "metrics.json").read_text(encoding="utf-8"))
    metrics = {migrate_metric_name(name): entry for name, entry in scores["metrics"].items()}
    score = metrics.get(metric.removeprefix("val/"), {})
    trial.set_user_attr("synthetic", scores["synthetic"])
    trial.set_user_attr("baseline", score.get("baseline"))
    return score.get("value")


def _monitor_trial(
    trial: optuna.Trial, metric: str, trial_directory: Path, process: subprocess.Popen
) -> tuple[bool, int]:
    """Report each validation to the pruner. Return whether it pruned, and the exit code."""
    reported_count = 0
    try:
        while True:
            with suppress(subprocess.TimeoutExpired):
                return False, process.wait(POLL_INTERVAL_SECONDS)
            run = _find_run(trial_directory)
            if run is None:
                continue
            history = run.read_epoch_metrics()
            if metric not in history:
                continue
            for value in history[metric].dropna().iloc[reported_count:]:
                reported_count += 1
                trial.report(value, reported_count)
                if trial.should_prune():
                    process.terminate()
                    return True, process.wait()
    finally:
        process.terminate()


def _find_run(trial_directory: Path) -> RunDirectory | None:
    """Return the run in `trial_directory`, or None if the trial has not created it yet."""
    state_path = next(trial_directory.glob(f"*/{RUN_STATE_FILE}"), None)
    return RunDirectory(state_path.parent) if state_path else None


def _create_report_row(trial: FrozenTrial, output_directory: Path) -> sweep_report.Trial:
    run = _find_run(output_directory / trial.user_attrs[TRIAL_DIRECTORY_KEY])
    flags = format_flags(trial.params)
    return sweep_report.Trial(
        state=STATE_NAMES[trial.state],
        value=trial.value,
        settings=dict(flag.removeprefix("--").split("=", 1) for flag in flags),
        curve=list(trial.intermediate_values.values()),
        run=run.path.relative_to(output_directory).as_posix() if run else "",
        reason=trial.user_attrs["reason"],
        baseline=trial.user_attrs.get("baseline"),
        synthetic=trial.user_attrs.get("synthetic", False),
    )


def _write_report(output_directory: Path, sweep_file: SweepFile, study: optuna.Study) -> None:
    """Write `trials.csv`, `report.html` and the best trial's configuration, `best.yaml`."""
    rows = [_create_report_row(trial, output_directory) for trial in _list_ended_trials(study)]
    best_trial = sweep_report.write_sweep_report(
        output_directory, sweep_file.metric, sweep_file.minimize, rows
    )
    if best_trial:
        config_path = output_directory / best_trial.run / "config.yaml"
        config = yaml.safe_load(config_path.read_text(encoding="utf-8"))
        config["trainer"]["default_root_dir"] = "runs"  # instead of the trial's directory
        content = yaml.safe_dump(config, sort_keys=False)
        RunDirectory(output_directory).write_text("best.yaml", content)
