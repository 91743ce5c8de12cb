"""The outputs of an evaluation: `predictions.csv`, `metrics.json` and `report.html`."""

import json
from dataclasses import dataclass, field, replace

import pandas as pd
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_only

from echo_lightning.console import print_rank_zero
from echo_lightning.data.dataset import EvaluationDataset
from echo_lightning.data.findings import Findings
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.study import Split
from echo_lightning.evaluation import conformal, prediction_rows
from echo_lightning.evaluation.bootstrap import compute_scores, save_resamples
from echo_lightning.evaluation.pictures import Picture
from echo_lightning.evaluation.reporting.report import Case, Report, render_template
from echo_lightning.evaluation.scores import Score, format_number
from echo_lightning.evaluation.subgroups import compute_subgroups, flatten_scores
from echo_lightning.evaluation.task import BASELINE_SUFFIX, Metric, Task
from echo_lightning.training import distributed
from echo_lightning.training.callbacks.figures import explain_sample, index_first_samples
from echo_lightning.training.module import EchoModule
from echo_lightning.workflows.config import Config
from echo_lightning.workflows.published_metrics import get_published_metrics
from echo_lightning.workflows.run_directory import (
    RunDirectory,
    describe_hardware,
    describe_software,
)

SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}
VIDEO_SUFFIX = "_video"  # of the per-video metrics and predictions file


@dataclass
class EvaluationResult:
    """A model's predictions for one split, with the context that its report shows.

    Attributes:
        videos: One row per video, with the baseline's outputs as `<output>_baseline`.
        files: File contents, such as masks, by their path in the run directory.
        dataset: The dataset's name.
        split: The evaluated split.
        synthetic_data: Whether the evaluated studies are phantoms.
        published: The paper's metric values. Empty unless the run is comparable with them.
        protocol: A description of how the predictions were made.
        config: The run's configuration.
        notes: Remarks on the data and the run.
        facts: Label and text of each entry under "About this run".
        cases: The explained example studies; empty except on rank 0.
        curves: The learning curves.
    """

    videos: pd.DataFrame
    files: dict[str, bytes]
    dataset: str
    split: Split
    synthetic_data: bool
    published: dict[str, float]
    protocol: str
    config: Config
    notes: list[str]
    facts: dict[str, str]
    cases: list[Case]
    curves: list[Picture] = field(default_factory=list)


def collect_result(
    config: Config, trainer: Trainer, model: EchoModule, data: EchoDataModule, split: Split
) -> EvaluationResult:
    """Collect the predictions and context of the evaluation of `split` that `trainer` just ran."""
    studies = model.task.aggregate_studies(model.predictions)
    dataset = data.create_evaluation_dataset(split)
    protocol = model.describe_protocol()
    if model.metadata.ef_margins:
        protocol += f" {model.describe_model()['Interval']}"

    # The float 1.0 means every batch, but the integer 1 means one batch.
    batch_limit = config.values.trainer[f"limit_{split}_batches"]
    uses_all_batches = batch_limit is None or (isinstance(batch_limit, float) and batch_limit == 1)
    is_limited = bool(trainer.fast_dev_run) or not uses_all_batches  # type: ignore[attr-defined]
    if is_limited:
        protocol += " The trainer was limited to some of the batches."
    is_full_test_split = split == "test" and data.folds is None and not (is_limited or data.exclude)
    is_synthetic = data.synthetic or model.metadata.synthetic
    is_comparable = is_full_test_split and not (is_synthetic or model.metadata.fine_tuned)

    notes = list_notes(model, data)
    if model.metadata.fine_tuned:
        notes.append("The model was initialized from another run's weights")
    hardware = describe_hardware(trainer.strategy.root_device, trainer.world_size)
    return EvaluationResult(
        videos=model.predictions,
        files=model.files,
        dataset=data.name,
        split=split,
        synthetic_data=data.synthetic,
        published=get_published_metrics(model, data) if is_comparable else {},
        protocol=protocol,
        config=config,
        notes=notes,
        facts={
            "Model": describe_model(model),
            "Data": describe_data(data),
            "Split": data.describe_split(),
            "Hardware": f"{hardware}, precision {trainer.precision}",
            "Software": describe_software(),
        },
        cases=_explain_cases(model, studies, dataset) if trainer.is_global_zero else [],
    )


def pool_fold_results(folds: list[EvaluationResult], config: Config) -> EvaluationResult:
    """Concatenate the folds' results, so that each study has its out-of-fold prediction."""
    first_fold = folds[0]
    return replace(
        first_fold,
        videos=pd.concat([fold.videos for fold in folds]),
        files={name: content for fold in folds for name, content in fold.files.items()},
        protocol=f"Pooled over {len(folds)} folds by patient, each with its own report; the cases "
        f"shown are from fold 0. In that fold: {first_fold.protocol}",
        notes=[note for note in first_fold.notes if all(note in fold.notes for fold in folds)],
        config=config,
        facts={name: first_fold.facts[name] for name in ("Model", "Split", "Hardware", "Software")},
        curves=[],
    )


def write_artifacts(
    run: RunDirectory, result: EvaluationResult, model: EchoModule
) -> dict[str, float]:
    """Write the predictions, metrics and report of `result`, and print a summary.

    Returns:
        The value of each defined metric, by name; empty except on rank 0.
    """
    if not distributed.is_global_zero():
        return {}
    task = model.task
    write_predictions(run, task, result.videos, result.files)
    tables = _get_prediction_tables(task, result.videos)
    studies = tables[""]
    if model.inputs.max_pairings:  # the rows are pairings of views, which are never used alone
        tables = {"": studies}
    scores = {
        name + suffix: score
        for suffix, table in tables.items()
        for name, score in compute_scores(task, table).items()
    }
    subgroups, subgroup_notes = compute_subgroups(task, studies)
    report = Report(
        model=type(model).__name__,
        dataset=result.dataset,
        split=SPLIT_NAMES[result.split],
        study_count=len(studies),
        patient_count=studies["patient"].nunique(),
        synthetic=result.synthetic_data or model.metadata.synthetic,
        real_images=not result.synthetic_data,
        task=task,
        scores=scores,
        protocol=result.protocol,
        plots=task.create_plots(studies),
        published=result.published,
        curves=result.curves,
        cases=result.cases,
        notes=result.notes + _list_warning_notes(studies) + subgroup_notes,
        run_details=result.facts,
        config=_unwrap_lines(result.config.to_yaml()),
        subgroups=subgroups,
    )
    _write_metrics(run, report, model.name, result.split)
    # Written last, because `resume` treats a fold that has a report as finished.
    run.write_text("report.html", render_template("report.html", **vars(report)))
    _print_summary(report)
    print_rank_zero(f"Report: {run.path / 'report.html'}")
    return {name: score.value for name, score in scores.items() if score.value is not None}


@rank_zero_only
def write_predictions(
    run: RunDirectory, task: Task, videos: pd.DataFrame, files: dict[str, bytes]
) -> None:
    """Write `predictions.csv`, `files`, and `predictions_video.csv` if a study has several."""
    for suffix, table in _get_prediction_tables(task, videos).items():
        metadata = table[prediction_rows.list_subgroup_columns(table)]
        outputs = table.drop(columns=metadata.columns)
        outputs = outputs.loc[:, ~outputs.columns.str.endswith(BASELINE_SUFFIX)]
        outputs = conformal.add_interval_bounds(task.format_rows(outputs))
        outputs = outputs.assign(**{name: metadata[name].to_numpy() for name in metadata})
        prediction_rows.write_csv(outputs, run.path / f"predictions{suffix}.csv")
    for relative_path, content in files.items():
        path = run.path / relative_path
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)


@rank_zero_only
def write_table(run: RunDirectory, name: str, table: pd.DataFrame) -> None:
    """Write `table` as the CSV file `name` in the run directory."""
    prediction_rows.write_csv(table, run.path / name)


def list_notes(model: EchoModule, data: EchoDataModule) -> list[str]:
    """Return the notes on the data, and on the hyperparameters that were inferred from it."""
    settings = model.inferred_settings.items()
    return data.notes + [
        f"Inferred from the data: --model.{name} {value}" for name, value in settings
    ]


def describe_data(data: EchoDataModule) -> str:
    """Return the dataset's name and the study count of each prepared split."""
    name = f"{data.name} phantoms" if data.synthetic else data.name
    counts = [f"{len(studies):,} {SPLIT_NAMES[split]}" for split, studies in data.studies.items()]
    description = f"{name}; {', '.join(counts)} studies"
    if data.unlabeled_studies:
        description += f", and {len(data.unlabeled_studies):,} unlabelled"
    return description


def describe_model(model: EchoModule) -> str:
    """Return the model's class name and parameter count."""
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    return f"{type(model).__name__}, {parameter_count:,} parameters"


def _write_metrics(run: RunDirectory, report: Report, paper: str, split: Split) -> None:
    """Write `metrics.json`, and the bootstrap resamples that `compare` pairs."""
    subgroups = {
        name: {
            subgroup.label: {"n": subgroup.study_count, "metrics": _get_statistics(subgroup.scores)}
            for subgroup in column_subgroups
        }
        for name, column_subgroups in report.subgroups.items()
    }
    summary = {
        "n": report.study_count,
        "synthetic": report.synthetic,
        "metrics": _get_statistics(report.scores),
        "paper": paper,
        "dataset": report.dataset,
        "split": split,
        "protocol": report.protocol,
        "notes": report.notes,
        "run": report.run_details,
        "decimals": {name: metric.digits for name, metric in _get_scored_metrics(report).items()},
        "subgroups": subgroups,
    }
    run.write_text("metrics.json", json.dumps(summary, indent=2, ensure_ascii=False) + "\n")
    save_resamples(report.scores | flatten_scores(report.subgroups), run.path)


def _get_statistics(scores: dict[str, Score]) -> dict[str, dict[str, float | None]]:
    return {name: score.statistics for name, score in scores.items()}


def _print_summary(report: Report) -> None:
    """Print a line for each score, except those of metrics with `is_detail`."""
    synthetic_suffix = " (synthetic)" if report.synthetic else ""
    print_rank_zero(f"\n{report.study_count:,} {report.split} studies{synthetic_suffix}")
    metrics = _get_scored_metrics(report)
    names = [name for name, metric in metrics.items() if not metric.is_detail]
    name_width = max(map(len, names), default=0)
    for name in names:
        value, low, high, baseline = (
            format_number(statistic, metrics[name].digits)
            for statistic in report.scores[name].statistics.values()
        )
        interval = f"95% interval {low} to {high}"
        print_rank_zero(f"  {name:<{name_width}}  {value:>6}   {interval}   baseline {baseline}")


def _get_scored_metrics(report: Report) -> dict[str, Metric]:
    """Return the metric of each name in `report.scores`, including the per-video names."""
    metrics = {metric.name: metric for metric in report.task.metrics}
    return {
        name: metrics.get(name) or metrics[name.removesuffix(VIDEO_SUFFIX)]
        for name in report.scores
    }


def _get_prediction_tables(task: Task, videos: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the study rows, and the video rows if a study has several, by name suffix."""
    tables = {"": task.aggregate_studies(videos)}
    if len(videos) > len(tables[""]):
        tables[VIDEO_SUFFIX] = videos
    return tables


def _unwrap_lines(config: str) -> str:
    """Put each YAML value on one line, so that the report can redact all of a long path."""
    return yaml.safe_dump(yaml.safe_load(config), sort_keys=False, allow_unicode=True, width=2**20)


def _list_warning_notes(studies: pd.DataFrame) -> list[str]:
    """Return a note that counts the studies with a nonempty `reason`, if there are any."""
    findings = Findings()
    if "reason" in studies:
        flagged = studies[studies["reason"] != ""]
        warnings = [f"{row.id}: {row.reason}" for row in flagged.itertuples()]
        findings.add_note(warnings, "Studies with a warning in predictions.csv")
    return findings.notes


def _explain_cases(
    model: EchoModule, studies: pd.DataFrame, dataset: EvaluationDataset
) -> list[Case]:
    """Explain the best, median and worst study, each on its first clip."""
    errors = model.task.compute_errors(studies).dropna()
    ranked_studies = studies.loc[errors.sort_values(kind="stable").index]
    if ranked_studies.empty:
        return []
    # With fewer than three studies the indices coincide, and the later name takes precedence.
    rank_names = {len(errors) // 2: "median", len(errors) - 1: "worst", 0: "best"}
    sample_indices = index_first_samples(dataset)

    cases = []
    for rank, rank_name in sorted(rank_names.items()):
        row = ranked_studies.iloc[rank]
        pictures = explain_sample(model, dataset[sample_indices[row["id"]]])
        cases.append(Case(rank_name, row["id"], model.task.describe_prediction(row), pictures))
    return cases
