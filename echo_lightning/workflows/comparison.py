"""The `compare` workflow: the metrics of several runs, pooled over seeds, with paired tests."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from echo_lightning.errors import require
from echo_lightning.evaluation.prediction_rows import SUBGROUP_PREFIX
from echo_lightning.evaluation.reporting import comparison_tables
from echo_lightning.evaluation.reporting.comparison_tables import Comparison, GroupDescription
from echo_lightning.evaluation.scores import Score, Subgroup, compute_percentile_interval
from echo_lightning.workflows.run_groups import (
    ScoredRun,
    create_group_names,
    describe_groups,
    group_runs_by_seed,
    read_run,
)

FORMATS = ("table", "csv", "markdown", "latex")
PLOT_SUFFIXES = (".png", ".pdf", ".svg")
FRACTION_SETTING = "data.labelled_fraction"
COLUMNS = (
    "metric",
    "run",
    "data",
    "value",
    "low",
    "high",
    "baseline",
    "difference",
    "difference_low",
    "difference_high",
    "against",
    "name",
    "against_name",
    "std",
    "run_count",
    "subgroup",
    "n",
)


def compare(
    *runs: str | Path,
    format: str = "table",
    by: str | None = None,
    out: str | Path | None = None,
    plot: str | Path | None = None,
) -> pd.DataFrame:
    """Tabulate the metrics of `runs`, pooling those that differ only by seed into one group.

    Args:
        runs: Directories of scored runs.
        format: `table` for the terminal, `csv`, `markdown` or `latex`.
        by: A metadata name, such as `sex`, for the metrics of each of its subgroups.
        out: The file to write. The default is standard output.
        plot: A PNG, PDF or SVG file for a figure of the first metric against
            `--data.labelled_fraction`, with a line for each combination of the other settings.

    Returns:
        One row per metric, subgroup and group, with `COLUMNS`, which docs/tables.md describes.
        `difference` is from the first group that was scored on the same studies.

    Raises:
        UserError: If `format` is unknown, a run has no results, or no run has metrics by `by`.
    """
    require(runs, "runs is empty; pass the directories of the runs to compare")
    require(format in FORMATS, f"format must be one of {', '.join(FORMATS)}, got {format!r}")
    require(not (plot and by), "pass either plot or by, not both")
    if by is not None:
        by = by.removeprefix(SUBGROUP_PREFIX)
    scored_runs = [read_run(Path(run).expanduser(), by) for run in runs]
    if by is not None:
        scored_runs = _select_runs_with_subgroups(scored_runs, by)
    groups = group_runs_by_seed(scored_runs)
    names = create_group_names([group[0] for group in groups])
    groups_by_name = dict(zip(names, groups, strict=True))

    rows = [
        row for name, group in groups_by_name.items() for row in _create_group_rows(name, group, by)
    ]
    _add_paired_differences(rows)
    metrics = list(dict.fromkeys(row["metric"] for row in rows))
    subgroup_labels = list(dict.fromkeys(row["subgroup"] for row in rows))
    rows.sort(
        key=lambda row: (metrics.index(row["metric"]), subgroup_labels.index(row["subgroup"]))
    )
    table = pd.DataFrame(rows, columns=COLUMNS)
    if plot:
        _write_label_plot(table, groups_by_name, Path(plot).expanduser())

    descriptions = [
        GroupDescription(name, [str(run.path) for run in group], group[0].data_description)
        for name, group in groups_by_name.items()
    ]
    decimals = {
        name: count
        for run in scored_runs
        for name, count in run.summary.get("decimals", {}).items()
    }
    comparison = Comparison(table, descriptions, decimals, by)
    if out is None:
        comparison_tables.write_comparison(comparison, format, sys.stdout)
    else:
        output_path = Path(out).expanduser()
        require(not output_path.is_dir(), f"out must be a file, got the directory {output_path}")
        output_path.parent.mkdir(parents=True, exist_ok=True)
        with output_path.open("w", encoding="utf-8", newline="") as file:
            comparison_tables.write_comparison(comparison, format, file)
    return table


def _write_label_plot(table: pd.DataFrame, groups: dict[str, list[ScoredRun]], path: Path) -> None:
    """Plot the first metric in `table` against the labeled fraction of `groups`, keyed by name."""
    # Deferred, because importing matplotlib takes as long as the comparison.
    from echo_lightning.evaluation.reporting.label_efficiency import plot_label_efficiency

    require(
        path.suffix.lower() in PLOT_SUFFIXES,
        f"plot must end in one of {', '.join(PLOT_SUFFIXES)}, got {path}",
    )
    metric = table["metric"].iloc[0]
    points = table[table["metric"] == metric]
    runs = [groups[name][0] for name in points["name"]]
    fractions = [run.settings.get(FRACTION_SETTING, 1.0) for run in runs]
    require(
        len(set(fractions)) > 1,
        f"plot needs runs with several values of --{FRACTION_SETTING}, got only {fractions[0]}",
    )
    other_settings = [replace(run, settings=run.settings | {FRACTION_SETTING: 1}) for run in runs]
    points = points.assign(fraction=fractions, series=describe_groups(other_settings))
    title = "; ".join(dict.fromkeys(run.data_description for run in runs))
    path.parent.mkdir(parents=True, exist_ok=True)
    plot_label_efficiency(points, metric, title).savefig(path, dpi=150)


def _select_runs_with_subgroups(runs: Sequence[ScoredRun], by: str) -> list[ScoredRun]:
    """Return the runs that have metrics by `by`, and name the others on standard error."""
    available_names = list(dict.fromkeys(name for run in runs for name in run.subgroup_names))
    require(
        by in available_names,
        f"no run has metrics by {by!r}; available: {', '.join(available_names) or 'none'}. "
        "Score the checkpoint again with `test`; for a manifest, add --data.subgroups",
    )
    for run in runs:
        if by not in run.subgroup_names:
            print(f"{run.path} has no metrics by {by!r}, and is omitted", file=sys.stderr)
    return [run for run in runs if by in run.subgroup_names]


def _create_group_rows(
    name: str, runs: Sequence[ScoredRun], by: str | None
) -> Iterator[dict[str, Any]]:
    """Yield a row for each metric and subgroup, with the statistics pooled over `runs`."""
    scores: dict[tuple[str, str, int], list[Score]] = defaultdict(list)
    for run in runs:
        all_studies = Subgroup("", run.summary["n"], run.scores)
        for subgroup in [all_studies] if by is None else run.subgroups:
            for metric, score in subgroup.scores.items():
                scores[metric, subgroup.label, subgroup.study_count].append(score)

    summary = runs[0].summary
    for (metric, label, study_count), seed_scores in scores.items():
        values = [score.value for score in seed_scores if score.value is not None]
        pooled = _pool_scores(seed_scores)
        statistics = {
            key: np.nan if value is None else value for key, value in pooled.statistics.items()
        }
        yield statistics | {
            "metric": metric,
            "run": str(runs[0].path),
            "data": f"{summary['paper']}, {runs[0].data_description}",
            "name": name,
            "std": np.std(values, ddof=1) if len(values) > 1 else np.nan,
            "run_count": len(values),
            "subgroup": label,
            "n": study_count,
            "score": pooled,
            "dataset": (summary["dataset"], summary["synthetic"]),
        }


def _pool_scores(scores: Sequence[Score]) -> Score:
    """Average one metric over the seeds for which it is defined.

    Runs on the same studies draw the same patients in each resample, so the mean of their resamples
    is a bootstrap of the mean. If their studies differ, the result has no interval and no digest.
    """
    scores = [score for score in scores if score.value is not None] or scores[:1]
    if len(scores) == 1:
        return scores[0]
    baselines = [score.baseline for score in scores if score.baseline is not None]
    pooled = replace(
        scores[0],
        value=float(np.mean([score.value for score in scores if score.value is not None])),
        baseline=float(np.mean(baselines)) if baselines else None,
    )
    if len({score.studies_digest for score in scores}) > 1:
        return replace(pooled, low=None, high=None, studies_digest="")
    resamples = np.mean([score.resamples for score in scores], axis=0)
    low, high = compute_percentile_interval(resamples)
    return replace(pooled, low=low, high=high, resamples=resamples)


def _add_paired_differences(rows: Sequence[dict[str, Any]]) -> None:
    """Add to each row its difference from the first row with the same metric and studies."""
    references: dict[tuple, dict[str, Any]] = {}
    for row in rows:
        score = row["score"]
        key = (row["metric"], row["subgroup"], row["dataset"], score.studies_digest)
        reference = references.setdefault(key, row)
        if reference is row or not score.studies_digest:
            continue
        row["against"] = reference["run"]
        row["against_name"] = reference["name"]
        row["difference"] = row["value"] - reference["value"]
        differences = score.resamples - reference["score"].resamples
        row["difference_low"], row["difference_high"] = compute_percentile_interval(differences)
