"""Construction of prediction rows from a batch, and CSV output."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd

AGGREGATION_DESCRIPTION = (
    "Outputs are averaged over each video's clips, then over the study's videos."
)
# Starts the columns of `Study.metadata`. The dot separates them from every output's name.
SUBGROUP_PREFIX = "subgroup."
# Matches the start of a cell that a spreadsheet would evaluate as a formula.
FORMULA_START_PATTERN = r"^(?=[=+\-@\t\r])"


def create_clip_rows(
    batch: Mapping[str, Any],
    outputs: Mapping[str, list[Any]],
    labels: Sequence[str],
    baseline: Mapping[str, Any],
) -> pd.DataFrame:
    """Create one prediction row for each clip in `batch`.

    Args:
        batch: A batch of N clips.
        outputs: N model outputs for each column name.
        labels: `Study` fields to add as `<label>_true` columns; NaN where a study has none.
        baseline: The task's baseline. Each float becomes a constant `<name>_baseline` column.

    Returns:
        N rows, identified by the columns `id`, `patient`, `video` and `clip`. Each entry of
        `Study.metadata` is a text column `subgroup.<name>`.
    """
    studies = batch["study"]
    columns: dict[str, Any] = {
        "id": [study.id for study in studies],
        "patient": [study.patient for study in studies],
        "video": batch["video"].tolist(),
        "clip": batch["clip"].tolist(),
        **outputs,
    }
    for label in labels:
        columns[f"{label}_true"] = [
            getattr(study, label) if study.has_label(label) else np.nan for study in studies
        ]
    for name, value in baseline.items():
        if isinstance(value, float):
            columns[f"{name}_baseline"] = value
    for name in dict.fromkeys(name for study in studies for name in study.metadata):
        texts = [str(study.metadata.get(name, "")) for study in studies]
        columns.setdefault(SUBGROUP_PREFIX + name, texts)
    return pd.DataFrame(columns)


def list_subgroup_columns(rows: pd.DataFrame) -> list[str]:
    """Return the names of the columns of `rows` that hold study metadata."""
    return [column for column in rows if column.startswith(SUBGROUP_PREFIX)]


def write_csv(rows: pd.DataFrame, path: Path | TextIO, append: bool = False) -> None:
    """Write `rows` with four decimals, prefixing formula-like text with an apostrophe.

    Args:
        rows: The table to write. Its index is omitted.
        path: The output file or text stream.
        append: Whether to append to an existing file, without a header line.
    """
    escaped = rows.replace(FORMULA_START_PATTERN, "'", regex=True)
    escaped.to_csv(
        path, mode="a" if append else "w", header=not append, index=False, float_format="%.4f"
    )
