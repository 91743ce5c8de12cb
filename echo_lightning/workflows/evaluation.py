"""The `validate`, `test` and `predict` workflows. Each returns the run directory."""

from dataclasses import replace
from pathlib import Path

from lightning.pytorch import Trainer

from echo_lightning.console import print_rank_zero
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.selection import Mode
from echo_lightning.data.study import Split
from echo_lightning.errors import require
from echo_lightning.training import checkpoint, distributed
from echo_lightning.training.module import EchoModule
from echo_lightning.workflows import artifacts, external, proposals
from echo_lightning.workflows.arguments import Argument
from echo_lightning.workflows.artifacts import EvaluationResult
from echo_lightning.workflows.config import Config, parse_config
from echo_lightning.workflows.factory import create_run_directory, prepare_modules
from echo_lightning.workflows.tracking import track_run
from echo_lightning.workflows.trainer import create_run_trainer, use_scoring_precision


def validate(*arguments: Argument) -> Path:
    """Score `--ckpt_path` on the validation split."""
    return _run_evaluation(parse_config("validate", arguments), "val")


def test(*arguments: Argument) -> Path:
    """Score `--ckpt_path` on the test split of its training dataset, or of an external one."""
    return _run_evaluation(parse_config("test", arguments), "test")


def predict(*arguments: Argument) -> Path:
    """Write the predictions of `--ckpt_path` for `--data.predict_split`; it needs no labels."""
    config = parse_config("predict", arguments)
    splits, mode = config.build_section("data").get_stage_selection("predict")
    model, data = prepare_modules(config, splits, mode)
    run = create_run_directory(config, model, data)
    with distributed.exit_on_sigterm("Stopped."), track_run(config):
        trainer = create_run_trainer(config, run)
        with use_scoring_precision(config, trainer):
            trainer.predict(model, datamodule=data, return_predictions=False)
    artifacts.write_predictions(run, model.task, model.predictions, model.files)
    note = " (synthetic model)" if model.metadata.synthetic else ""
    print_rank_zero(f"Predictions{note}: {run.path / 'predictions.csv'}")
    if data.predict_split == "unlabelled":
        proposals.write_review_files(run, model, data)
    return run.path


def _run_evaluation(config: Config, split: Split) -> Path:
    """Score the checkpoint of `config` on `split`, in a new run directory."""
    fold_configs = _list_fold_configs(config)
    model, data = prepare_modules(fold_configs[0], (split,), Mode.EVALUATE)
    run = create_run_directory(config, model, data)
    results: list[EvaluationResult] = []
    with distributed.exit_on_sigterm("Stopped."), track_run(config) as loggers:
        trainer = create_run_trainer(config, run)
        for fold_config in fold_configs:
            if results:
                model, data = prepare_modules(fold_config, (split,), Mode.EVALUATE)
            results.append(score_split(fold_config, trainer, model, data, split))
        result = results[0] if len(results) == 1 else _merge_fold_results(results, config)
        result.facts["Checkpoint"] = config.values.ckpt_path
        result = external.add_training_provenance(result, model.metadata, data)
        if result.facts["Validation"] == "external":
            print_rank_zero(result.notes[0])
        metrics = artifacts.write_artifacts(run, result, model)
        if len(results) > 1:  # the loggers' latest values are those of the last fold
            for logger in loggers:
                logger.log_metrics({f"{split}/{name}": value for name, value in metrics.items()})
    return run.path


def _list_fold_configs(config: Config) -> list[Config]:
    """Return a config per fold if an external dataset has `folds` and no `fold`, or `[config]`.

    Each study is in the test split of exactly one fold, so together they cover the dataset.
    """
    assert config.checkpoint
    data: EchoDataModule = config.build_section("data")
    trained_on = config.checkpoint[checkpoint.METADATA_KEY]["trained_on"]
    if data.folds and data.fold is None and external.is_different_dataset(trained_on, data):
        return [config.select_fold(fold) for fold in range(data.folds)]
    return [config]


def _merge_fold_results(results: list[EvaluationResult], config: Config) -> EvaluationResult:
    """Merge the results of one checkpoint on all folds into a result for the entire dataset."""
    merged = artifacts.pool_fold_results(results, config)
    fold_notes = [
        f"Fold {fold}: {note}"
        for fold, result in enumerate(results)
        for note in result.notes
        if note not in merged.notes
    ]
    return replace(
        merged,
        protocol=f"{results[0].protocol} The example cases are from fold 0.",
        notes=merged.notes + fold_notes,
        facts=merged.facts | {"Split": f"all {len(results)} folds, scored with one checkpoint"},
    )


def score_split(
    config: Config, trainer: Trainer, model: EchoModule, data: EchoDataModule, split: Split
) -> EvaluationResult:
    """Run the validation or test loop on `split`, and collect its predictions."""
    evaluate = trainer.test if split == "test" else trainer.validate
    previous_predictions = model.predictions
    with use_scoring_precision(config, trainer):
        evaluate(model, datamodule=data, verbose=False)
    # The Evaluator callback replaces the table only if at least one batch ran.
    has_predictions = model.predictions is not previous_predictions and len(model.predictions) > 0
    require(has_predictions, f"--trainer.limit_{split}_batches leaves nothing to score")
    return artifacts.collect_result(config, trainer, model, data, split)
