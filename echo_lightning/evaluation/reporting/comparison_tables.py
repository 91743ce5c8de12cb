"""Layout of a comparison between groups of runs: for the terminal, as CSV, or for a paper."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TextIO

import pandas as pd
from rich.console import Console
from rich.table import Table
from rich.text import Text

from echo_lightning.evaluation import prediction_rows
from echo_lightning.evaluation.reporting import markup
from echo_lightning.evaluation.reporting.markup import TextTable
from echo_lightning.evaluation.scores import format_number

DEFAULT_DECIMALS = 3
REDIRECTED_WIDTH = 200  # keeps each row on one line, for grep
MISSING_CELL = "n/a"

Column = dict[str, str]  # the formatted cells by metric name


class GroupDescription(NamedTuple):
    """The name, run directories and evaluated studies of runs that differ only by seed."""

    name: str
    paths: list[str]
    data: str


@dataclass(frozen=True)
class Comparison:
    """The input of every output format.

    Attributes:
        rows: The table that `workflows.compare` returns.
        groups: The groups of runs, in display order.
        decimals: The number of decimals by metric name; `DEFAULT_DECIMALS` where absent.
        by: The metadata name that defines the subgroups, if any.
    """

    rows: pd.DataFrame
    groups: Sequence[GroupDescription]
    decimals: Mapping[str, int]
    by: str | None

    def format_statistic(self, row: Any, column: str) -> str:
        """Format `column` of a row from `rows.itertuples()` with its metric's decimals."""
        value = getattr(row, column)
        decimals = self.decimals.get(row.metric, DEFAULT_DECIMALS)
        return MISSING_CELL if pd.isna(value) else format_number(value, decimals)

    def format_interval(self, row: Any, prefix: str = "") -> str:
        """Format `<prefix>low` and `<prefix>high` as " (low to high)"; empty if undefined."""
        low, high = (self.format_statistic(row, prefix + bound) for bound in ("low", "high"))
        return "" if low == MISSING_CELL else f" ({low} to {high})"

    def format_value(self, row: Any) -> str:
        """Format the value, with its standard deviation if several seeds define it."""
        text = self.format_statistic(row, "value")
        if row.run_count > 1:
            text += f" ± {self.format_statistic(row, 'std')}"
        seed_count = next(len(group.paths) for group in self.groups if group.name == row.name)
        if 0 < row.run_count < seed_count:
            text += f" [{row.run_count} of {seed_count} seeds]"
        return text

    def format_difference(self, row: Any) -> str:
        """Format the paired difference with its interval."""
        return self.format_statistic(row, "difference") + self.format_interval(row, "difference_")


def write_comparison(comparison: Comparison, format: str, file: TextIO) -> None:
    """Write `comparison` to `file` as `table`, `csv`, `markdown` or `latex`."""
    if format == "table":
        _write_console_table(comparison, file)
    elif format == "csv":
        prediction_rows.write_csv(comparison.rows, file)
    elif format == "markdown":
        file.write("\n".join(map(markup.render_markdown, _create_paper_tables(comparison))))
    else:
        floats = map(markup.render_latex, _create_paper_tables(comparison))
        file.write("\n".join([markup.LATEX_PREAMBLE, *floats]))


def _write_console_table(comparison: Comparison, file: TextIO) -> None:
    """Write a numbered list of the groups, then a line for each row of the comparison."""
    console = Console(file=file)
    if not console.is_terminal:
        console.width = REDIRECTED_WIDTH
    group_numbers = {group.name: number for number, group in enumerate(comparison.groups, start=1)}
    for group in comparison.groups:
        seeds = f", {len(group.paths)} seeds" if len(group.paths) > 1 else ""
        heading = f"{group_numbers[group.name]}: {group.name}{seeds}, {group.data}"
        for line in (heading, *(f"   {path}" for path in group.paths)):
            console.print(_create_plain_text(line), soft_wrap=True)

    subgroup_headings = [comparison.by, "n"] if comparison.by else []
    value_headings = ["Value (95% interval)", "Baseline", "Paired difference"]
    table = Table(box=None)
    for heading in ("Metric", *subgroup_headings, "Run", *value_headings):
        table.add_column(_create_plain_text(heading), overflow="fold")
    for row in comparison.rows.itertuples():
        difference = ""
        if pd.notna(row.against_name):
            reference_number = group_numbers[row.against_name]
            difference = f"{comparison.format_difference(row)} from {reference_number}"
        cells = (
            row.metric,
            *([row.subgroup, row.n] if comparison.by else []),
            group_numbers[row.name],
            comparison.format_value(row) + comparison.format_interval(row),
            comparison.format_statistic(row, "baseline"),
            difference,
        )
        table.add_row(*map(_create_plain_text, cells))
    console.print(table)
    if len(comparison.groups) > 1 and comparison.rows["against"].isna().all():
        console.print("These runs were scored on different studies, so none can be paired.")


def _create_plain_text(value: object) -> Text:
    """Convert `value` to text in which neither rich markup nor escape sequences take effect."""
    return Text(markup.replace_control_characters(str(value)))


def _create_paper_tables(comparison: Comparison) -> list[TextTable]:
    """Create the table of values and baselines, and that of paired differences if there are any.

    Both have a row for each metric, and a column for each group and subgroup.
    """
    seed_counts = {group.name: len(group.paths) for group in comparison.groups}
    values: dict[str, Column] = defaultdict(dict)
    differences: dict[str, Column] = defaultdict(dict)
    baselines: dict[str, dict[str, Column]] = defaultdict(lambda: defaultdict(dict))
    for row in comparison.rows.itertuples():
        suffix = f", {row.subgroup} (n = {row.n:,})" if comparison.by else ""
        if seed_counts[row.name] > 1:
            heading = f"{row.name}, {seed_counts[row.name]} seeds{suffix}"
            values[heading][row.metric] = comparison.format_value(row)
        else:
            cell = comparison.format_value(row) + comparison.format_interval(row)
            values[row.name + suffix][row.metric] = cell
        if pd.notna(row.baseline):
            baselines[suffix][row.name][row.metric] = comparison.format_statistic(row, "baseline")
        if pd.notna(row.against_name):
            heading = f"{row.name} minus {row.against_name}{suffix}"
            differences[heading][row.metric] = comparison.format_difference(row)
    for suffix, columns in baselines.items():
        for heading, column in _merge_baselines(columns).items():
            values[heading + suffix] = column

    data = "; ".join(dict.fromkeys(group.data for group in comparison.groups))
    scope = f"{data}, by {comparison.by}" if comparison.by else data
    caption = f"Results on {scope}."
    if max(seed_counts.values()) > 1:
        caption += " Mean ± standard deviation over seeds."
    if min(seed_counts.values()) == 1:
        caption += " In parentheses: 95% bootstrap intervals."
    difference_caption = f"Paired differences on {scope}, with 95% bootstrap intervals."
    metrics = list(comparison.rows["metric"].unique())
    return [
        _create_text_table(text, columns, metrics)
        for text, columns in ((caption, values), (difference_caption, differences))
        if columns
    ]


def _merge_baselines(columns: Mapping[str, Column]) -> dict[str, Column]:
    """Merge the groups' baseline columns that agree on their common metrics, and name them."""
    merged: list[tuple[list[str], Column]] = []
    for name, column in columns.items():
        for names, merged_column in merged:
            if all(merged_column.get(metric, cell) == cell for metric, cell in column.items()):
                names.append(name)
                merged_column.update(column)
                break
        else:
            merged.append(([name], dict(column)))
    if len(merged) == 1:
        return {"Baseline": merged[0][1]}
    return {f"Baseline of {' and '.join(names)}": column for names, column in merged}


def _create_text_table(
    caption: str, columns: Mapping[str, Column], metrics: Sequence[str]
) -> TextTable:
    cells = pd.DataFrame(columns, index=pd.Index(metrics, name="Metric"))
    return TextTable(caption, cells.dropna(how="all").fillna(MISSING_CELL))
