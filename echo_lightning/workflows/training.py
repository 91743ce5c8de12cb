"""The `train`, `fit` and `resume` workflows. Each returns the run directory.

Arguments are those of the command line: `train("gemtrans/demo", "--model.lr", "3e-4")`.
"""

import json
import math
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import overload

import pandas as pd

from echo_lightning.console import print_rank_zero
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.selection import Mode
from echo_lightning.data.study import Split
from echo_lightning.errors import require
from echo_lightning.evaluation.reporting.learning_curves import plot_learning_curves
from echo_lightning.nn.weights import read_weights_file
from echo_lightning.training import checkpoint, distributed
from echo_lightning.training.module import EchoModule
from echo_lightning.weights import resolve_checkpoint_path
from echo_lightning.workflows import artifacts, fitting, lineage, snapshot
from echo_lightning.workflows.arguments import Argument
from echo_lightning.workflows.artifacts import EvaluationResult
from echo_lightning.workflows.batch_size import copy_batch_settings
from echo_lightning.workflows.comparison import compare
from echo_lightning.workflows.config import Config, get_named_class, parse_config
from echo_lightning.workflows.evaluation import score_split
from echo_lightning.workflows.experiments import is_checkpoint
from echo_lightning.workflows.factory import create_run_directory, prepare_modules
from echo_lightning.workflows.model_class import format_model_flag
from echo_lightning.workflows.run_directory import RunDirectory
from echo_lightning.workflows.run_state import RUN_STATE_FILE, read_run_state
from echo_lightning.workflows.seeds import extract_seeds, validate_seeds
from echo_lightning.workflows.tracking import track_run
from echo_lightning.workflows.trainer import create_trainer

FINE_TUNING_LR_FACTOR = 0.1  # of the checkpoint's learning rate
FINE_TUNING_EPOCHS = 20
# Flags that `resume` accepts: hardware and paths may change, but hyperparameters may not.
RESUME_FLAGS = (
    "--trainer.accelerator",
    "--trainer.devices",
    "--trainer.num_nodes",
    "--trainer.enable_progress_bar",
    "--data.root",
    "--data.split_from",
    "--data.exclude",
    "--data.num_workers",
    "--data.cache_gb",
    "--data.disk_cache_gb",
    "--data.transform_on_device",
)


@overload
def train(experiment: str | Path, *arguments: Argument) -> Path: ...
@overload
def train(experiment: str | Path, *arguments: Argument, seeds: Sequence[int]) -> list[Path]: ...
def train(
    experiment: str | Path, *arguments: Argument, seeds: Sequence[int] | None = None
) -> Path | list[Path]:
    """Fit every stage, score the test split (validation with `--no-test`) and write a report.

    Args:
        experiment: A bundled `PAPER/NAME`, a YAML file, or a checkpoint to fine-tune.
        arguments: Command-line flags and their values.
        seeds: Train one run per seed, and print their comparison. Equivalent to `--seeds`.

    Returns:
        The run directory; with several seeds, a list of them in the order of the seeds.
    """
    flag_seeds, flags = extract_seeds(arguments)
    require(seeds is None or flag_seeds is None, "pass either seeds or --seeds, not both")
    seeds = flag_seeds if seeds is None else list(seeds)
    if seeds is not None:
        return _train_seeds(experiment, seeds, flags)
    overrides = [flag for flag in flags if flag != "--no-test"]
    config = parse_config("train", [*_expand_experiment(experiment, overrides), *overrides])
    return _run_training(config, "val" if "--no-test" in flags else "test")


def fit(*arguments: Argument) -> Path:
    """Fit every stage without scoring a split."""
    return _run_training(parse_config("fit", arguments), None)


def resume(run_directory: str | Path, *arguments: Argument) -> Path:
    """Resume an interrupted `train` or `fit` in `run_directory`. Only `RESUME_FLAGS` may be set."""
    run = RunDirectory(Path(run_directory).expanduser())
    run_state = read_run_state(run_directory)
    for flag in (str(flag) for flag in arguments if str(flag).startswith("--")):
        require(
            flag.partition("=")[0] in RESUME_FLAGS,
            f"resume does not take {flag}; it takes only {', '.join(RESUME_FLAGS)}",
        )
    if run_state["finished"]:
        print_rank_zero(f"{run_directory} has already finished")
        return run.path
    config = parse_config("train", ["--config", run.path / "config.yaml", *arguments])
    return _run_training(config, run_state["split"], run)


def _train_seeds(experiment: str | Path, seeds: Sequence[int], flags: list[Argument]) -> list[Path]:
    """Train one run per seed and print their comparison. No data split depends on the seed."""
    validate_seeds(seeds, flags)
    run_paths = []
    for run_number, seed in enumerate(seeds, start=1):
        if "--print_config" not in flags:  # its output must remain valid YAML
            print_rank_zero(f"Seed {seed} (run {run_number} of {len(seeds)})")
        run_paths.append(train(experiment, *flags, f"--seed_everything={seed}"))
        print_rank_zero("")
    if distributed.is_global_zero():
        compare(*run_paths)
    command = shlex.join(["echo-lightning", "compare", *map(str, run_paths)])
    print_rank_zero(f"To repeat this comparison: {command}")
    return run_paths


def _expand_experiment(experiment: str | Path, overrides: list[Argument]) -> list[Argument]:
    """Return the flags for an experiment, or those that fine-tune a bare checkpoint."""
    if not is_checkpoint(experiment):
        return ["--config", experiment]
    content = checkpoint.read_checkpoint(resolve_checkpoint_path(experiment))
    settings = dict(content["hyper_parameters"])
    if "lr" in settings:
        settings["lr"] *= FINE_TUNING_LR_FACTOR
    return [
        format_model_flag(content | {"hyper_parameters": settings}, get_named_class(overrides)),
        f"--init-from={experiment}",
        f"--trainer.max_epochs={FINE_TUNING_EPOCHS}",
    ]


def _run_training(
    config: Config, split: Split | None, resumed_run: RunDirectory | None = None
) -> Path:
    """Train one model, or one per fold, and return the run directory.

    Args:
        config: The parsed command line.
        split: The split to score, or None to skip scoring.
        resumed_run: The directory of an interrupted run. By default a new one is created.
    """
    splits: tuple[Split, ...] = ("train", "val", split or "val")
    folds = _list_folds(config) if split else [None]
    fold_config = _get_fold_config(config, resumed_run, folds[0])
    model, data = prepare_modules(fold_config, splits, Mode.TRAIN)
    config.values.model = fold_config.values.model  # every fold has the first one's classes
    copy_batch_settings(fold_config.values, config.values)
    if resumed_run:
        run = resumed_run
    else:
        run = create_run_directory(config, model, data)
        fold_config = fitting.copy_resume_checkpoints(fold_config, run, model)
        run.write_text(RUN_STATE_FILE, json.dumps({"split": split, "finished": False}))

    stop_message = f"Stopped. To go on: echo-lightning resume {shlex.quote(str(run.path))}"
    with (
        distributed.exit_on_sigterm(stop_message),
        run.lock_directory(),
        track_run(config) as loggers,
    ):
        results = []
        for fold in folds:
            fold_run = run.get_fold_directory(fold)
            if fold is not None:
                print_rank_zero(f"Fold {fold} of 0 to {len(folds) - 1}")
                if fold > 0:
                    fold_config = _get_fold_config(config, resumed_run, fold)
                    model, data = prepare_modules(fold_config, splits, Mode.TRAIN)
                fold_run.write_text("config.yaml", fold_config.to_yaml())
            resume_checkpoint = fold_config.checkpoint if resumed_run else None
            snapshot.record_or_verify_studies(fold_run, data, model, resume_checkpoint)
            if split:
                results.append(_fit_and_score(fold_config, fold_run, model, data, split))
            else:
                fitting.fit_model(fold_config, run, model, data)
                print_rank_zero(f"Checkpoints: {run.checkpoint_directory}")
        if len(results) > 1:
            print_rank_zero(f"All {len(folds)} folds")
            pooled_result = artifacts.pool_fold_results(results, config)
            metrics = artifacts.write_artifacts(run, pooled_result, model)
            for logger in loggers:  # a sweep reads the last logged values as the trial's scores
                logger.log_metrics({f"{split}/{name}": value for name, value in metrics.items()})
        distributed.barrier()
        run.write_text(RUN_STATE_FILE, json.dumps({"split": split, "finished": True}))
    if distributed.is_global_zero():
        for stage_path in run.path.glob("**/stage-*.ckpt"):
            stage_path.unlink()
    return run.path


def _list_folds(config: Config) -> list[int | None]:
    """Return the fold indices to train, or `[None]` for a single model."""
    data: EchoDataModule = config.build_section("data")
    if data.folds is None or data.fold is not None:
        return [None]
    require(not config.checkpoint, "--ckpt_path resumes one fold: name it with --data.fold")
    require(not data.accepted, "--data.accepted belongs to one fold: name it with --data.fold")
    if source := config.values.init_from:  # reject a mismatch before any fold trains
        lineage.require_same_split(read_weights_file(source), data, source)
    return list(range(data.folds))


def _get_fold_config(config: Config, resumed_run: RunDirectory | None, fold: int | None) -> Config:
    """Return the config of `fold`, with its last checkpoint attached if `resumed_run` has one."""
    fold_config = config if fold is None else config.select_fold(fold)
    if resumed_run:
        checkpoint_path = resumed_run.get_fold_directory(fold).last_checkpoint_path
        if checkpoint_path.exists():
            return fold_config.attach_checkpoint(checkpoint_path)
    return fold_config


def _fit_and_score(
    config: Config, run: RunDirectory, model: EchoModule, data: EchoDataModule, split: Split
) -> EvaluationResult:
    """Fit `model`, score `split` and write the artifacts. A finished fold is only rescored."""
    is_finished = distributed.broadcast_object((run.path / "report.html").exists())
    if is_finished:
        model = config.attach_checkpoint(run.best_checkpoint_path).restore_model()
        trainer = create_trainer(config, enable_progress_bar=False)
        return score_split(config, trainer, model, data, split)
    start_time = time.perf_counter()
    trainer = fitting.fit_model(config, run, model, data)
    best = checkpoint.read_checkpoint(run.best_checkpoint_path)
    # Epochs count from 1, and 0 stands for the initial weights. A checkpoint that was saved after
    # the fit had ended already counts its epoch.
    best_epoch = min(best["epoch"] + 1, trainer.current_epoch) if best["global_step"] else 0
    minutes = (time.perf_counter() - start_time) / 60
    history = run.read_epoch_metrics()
    result = score_split(config, trainer, model, data, split)
    if math.isnan(best[checkpoint.METADATA_KEY]["score"] or 0):
        result.notes.append(
            f"{model.optimisation.monitor_key} is undefined, so the last epoch was kept"
        )
    suffix = " since it was resumed" if config.checkpoint else ""
    selection = f"epoch {best_epoch} was kept" if best_epoch else "the starting weights were kept"
    result.facts["Training"] = f"{minutes:.1f} minutes{suffix}; {selection}"
    initial_score = model.metadata.initial_score
    if initial_score is not None:
        key = model.optimisation.monitor_key
        history = pd.concat([pd.DataFrame({key: [initial_score]}), history])
        outcome = (
            f"epoch {best_epoch} improved on that"
            if best_epoch
            else "no epoch improved on that, so they were kept"
        )
        result.notes.append(f"The starting weights scored {key} {initial_score:.4g}; {outcome}")
    result.curves = plot_learning_curves(history, model.task, best_epoch) + model.stage_pictures
    artifacts.write_artifacts(run, result, model)
    return result
