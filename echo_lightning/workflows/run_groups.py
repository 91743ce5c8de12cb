"""Reading of scored runs, and their grouping into experiments that differ only by seed."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any
from zipfile import BadZipFile

import numpy as np
import yaml

from echo_lightning.errors import UserError, require
from echo_lightning.evaluation.migrations import migrate_metric_name
from echo_lightning.evaluation.scores import RESAMPLES_FILE, Score, Subgroup, get_resamples_prefix

SEED_SETTING = "seed_everything"
# Outputs, logging, the pinned split and hardware. Each entry includes its nested settings.
IGNORED_SETTINGS = (
    SEED_SETTING,
    "compile",
    "log_figures",
    "trainer.default_root_dir",
    "trainer.logger",
    "trainer.log_every_n_steps",
    "trainer.enable_progress_bar",
    "trainer.enable_model_summary",
    "trainer.profiler",
    "trainer.accelerator",
    "trainer.devices",
    "trainer.num_nodes",
    "trainer.strategy",
    "data.num_workers",
    "data.cache_gb",
    "data.disk_cache_gb",
    "data.transform_on_device",
    "data.split_from",
    "data.subgroups",
    "data.predict_split",
)
OUTPUT_PATH_ARGUMENTS = ("dirpath", "save_dir")  # of callbacks, at any depth
MAX_NAME_SETTINGS = 3  # a name has more only if they are needed to make it unique


@dataclass(frozen=True, eq=False)
class ScoredRun:
    """The stored results of one run.

    Attributes:
        path: The run directory.
        summary: The content of `metrics.json`.
        scores: The results over all studies, by current metric name.
        subgroups: The results by the metadata name passed to `read_run`; empty if it has none.
        seed: None if the run has no `config.yaml`.
        settings: The values of `config.yaml` by flag name, without `IGNORED_SETTINGS`.
    """

    path: Path
    summary: dict[str, Any]
    scores: dict[str, Score]
    subgroups: list[Subgroup]
    seed: int | None
    settings: dict[str, Any]

    @property
    def model_name(self) -> str:
        """The model's class name, or its paper if the run has no `config.yaml`."""
        return self.settings.get("model.class_path", self.summary["paper"]).rpartition(".")[2]

    @property
    def subgroup_names(self) -> list[str]:
        """The metadata names by which the run has metrics."""
        return list(self.summary.get("subgroups", {}))

    @property
    def data_description(self) -> str:
        """The evaluated studies, such as "50 camus test studies"."""
        summary = self.summary
        suffix = " (synthetic)" if summary["synthetic"] else ""
        return f"{summary['n']:,} {summary['dataset']} {summary['split']} studies{suffix}"


def read_run(path: Path, by: str | None = None) -> ScoredRun:
    """Read the results of a run.

    Args:
        path: The run directory.
        by: The metadata name whose subgroups to read. The others, which hold most of the arrays
            of `resamples.npz`, are not decompressed.

    Raises:
        UserError: If the directory has no valid results.
    """
    for name in ("metrics.json", RESAMPLES_FILE):
        require(
            (path / name).is_file(), f"{path} has no {name}; pass the directory of a scored run"
        )
    try:
        summary = json.loads((path / "metrics.json").read_text("utf-8"))
        with np.load(path / RESAMPLES_FILE) as arrays:
            scores = _read_scores(summary["metrics"], arrays)
            subgroups = _read_subgroups(summary.get("subgroups", {}), arrays, by)
        config_path = path / "config.yaml"
        config = yaml.safe_load(config_path.read_text("utf-8")) if config_path.is_file() else {}
        settings = dict(_flatten_settings(config))
        # The config of a `test` run names only the dataset that it scored.
        if training_dataset := summary.get("run", {}).get("Trained on"):
            settings["trained_on"] = training_dataset
        return ScoredRun(path, summary, scores, subgroups, config.get(SEED_SETTING), settings)
    except (ValueError, KeyError, AttributeError, EOFError, BadZipFile, yaml.YAMLError) as error:
        raise UserError(
            f"{path} has an invalid metrics.json, {RESAMPLES_FILE} or config.yaml: {error}"
        ) from error


def group_runs_by_seed(runs: Sequence[ScoredRun]) -> list[list[ScoredRun]]:
    """Group the runs that have equal settings and studies but distinct seeds, in input order.

    Runs with equal seeds are never pooled: they are repetitions, or evaluations of different
    checkpoints, which `config.yaml` does not record.
    """
    groups: list[list[ScoredRun]] = []
    for run in runs:
        for group in groups:
            if all(_differs_only_by_seed(run, member) for member in group):
                group.append(run)
                break
        else:
            groups.append([run])
    return groups


def create_group_names(runs: Sequence[ScoredRun]) -> list[str]:
    """Create a unique name for each group, such as "UNet (lr=0.01)", from its first run."""
    names = describe_groups(runs)
    name_counts = Counter(names)
    return [
        name if name_counts[name] == 1 else f"{name} #{number}"
        for number, name in enumerate(names, start=1)
    ]


def describe_groups(runs: Sequence[ScoredRun]) -> list[str]:
    """Name each of `runs` by its model, and by the settings and data that vary among them."""
    names = []
    for run in runs:
        same_model_runs = [other for other in runs if other.model_name == run.model_name]
        details = _describe_differing_settings(run, same_model_runs)
        for key in ("dataset", "split"):
            if len({other.summary[key] for other in runs}) > 1:
                details.append(run.summary[key])
        names.append(f"{run.model_name} ({', '.join(details)})" if details else run.model_name)
    return names


def _read_scores(statistics: dict[str, Any], arrays: Any, prefix: str = "") -> dict[str, Score]:
    """Join the `statistics` of `metrics.json` with the `arrays` of `resamples.npz`."""
    return {
        migrate_metric_name(name): Score(
            **values,
            resamples=arrays[prefix + name],
            studies_digest=str(arrays[f"{prefix}{name}:studies"]),
        )
        for name, values in statistics.items()
    }


def _read_subgroups(entries: dict[str, Any], arrays: Any, by: str | None) -> list[Subgroup]:
    """Join the entry `by` of `subgroups` in `metrics.json` with the `arrays` of `resamples.npz`."""
    if by is None or by not in entries:
        return []
    column_index = list(entries).index(by)
    subgroups = []
    for subgroup_index, (label, entry) in enumerate(entries[by].items()):
        prefix = get_resamples_prefix(column_index, subgroup_index)
        scores = _read_scores(entry["metrics"], arrays, prefix)
        subgroups.append(Subgroup(label, entry["n"], scores))
    return subgroups


def _flatten_settings(node: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the flag name and value of each setting in the config tree `node`, unless ignored."""
    if name in IGNORED_SETTINGS or name.rpartition(".")[2] in OUTPUT_PATH_ARGUMENTS:
        return
    if isinstance(node, list) and any(isinstance(item, dict) for item in node):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        yield name, node
        return
    for key, value in node.items():
        child_name = name if key == "init_args" else f"{name}.{key}".removeprefix(".")
        yield from _flatten_settings(value, child_name)


def _differs_only_by_seed(run: ScoredRun, other: ScoredRun) -> bool:
    # Generated splits can differ under equal settings, so the studies are compared too. One equal
    # digest suffices, since some metrics exclude the studies that have no prediction.
    has_same_studies = any(
        score.studies_digest == other.scores[name].studies_digest
        for name, score in run.scores.items()
        if name in other.scores
    )
    return (
        run.seed != other.seed
        and run.settings == other.settings
        and run.data_description == other.data_description
        and has_same_studies
    )


def _describe_differing_settings(run: ScoredRun, runs: Sequence[ScoredRun]) -> list[str]:
    """Return `name=value` for the settings of `run` that vary among `runs`, the model's first."""
    common_names = [
        name
        for name in runs[0].settings
        if name != "data.class_path" and all(name in other.settings for other in runs)
    ]
    common_names.sort(key=lambda name: not name.startswith("model."))

    def count_distinct_runs(names: Sequence[str]) -> int:
        return len({repr([other.settings[name] for name in names]) for other in runs})

    differing_names = [name for name in common_names if count_distinct_runs([name]) > 1]
    selected_names = differing_names[:MAX_NAME_SETTINGS]
    for name in differing_names[MAX_NAME_SETTINGS:]:
        if count_distinct_runs([*selected_names, name]) > count_distinct_runs(selected_names):
            selected_names.append(name)
    details = [
        f"{name.removeprefix('model.')}={_format_setting(run.settings[name])}"
        for name in selected_names
    ]
    return details if selected_names == differing_names else [*details, "..."]


def _format_setting(value: Any) -> str:
    """Format `value` as on the command line. An absolute path is reduced to its last component."""
    if isinstance(value, list):
        return f"[{','.join(map(_format_setting, value))}]"
    if isinstance(value, str):
        return PurePath(value).name if PurePath(value).is_absolute() else value
    return json.dumps(value, default=str)
