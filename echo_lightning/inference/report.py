"""The HTML pages of an analysis: `report.html`, and one page for each case."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from echo_lightning.evaluation.reporting.report import render_template
from echo_lightning.inference.results import AnalysisResult, Entry
from echo_lightning.inference.studies import StudyResult
from echo_lightning.training.checkpoint import open_atomically

CASE_DIRECTORY_NAME = "cases"
MAX_EMBEDDED_BYTES = 8_000_000  # of cases in report.html itself, which links to the others
# The heading and decimals of the columns that a clinical reader needs
MEASUREMENTS = {
    "ef": ("EF (%)", 0),
    "edv_ml": ("EDV (mL)", 0),
    "esv_ml": ("ESV (mL)", 0),
    "sv_ml": ("SV (mL)", 0),
    "la_volume_ml": ("LA (mL)", 0),
    "gls": ("GLS (%)", 1),
    "strain": ("Strain (%)", 1),
    "heart_rate": ("HR (bpm)", 0),
}


class AnalysisReport:
    """Writes the pages of an analysis.

    Args:
        directory: The output directory.
        template_variables: The `model_description` and the `synthetic` flag.
        summary_columns: The outputs to show for a case that is not a measured cine.
    """

    def __init__(
        self, directory: Path, template_variables: Mapping[str, Any], summary_columns: Sequence[str]
    ) -> None:
        self.directory = directory
        self.path = directory / "report.html"
        self._variables = {
            **template_variables,
            "summary_columns": summary_columns,
            "measurements": MEASUREMENTS,
        }

    def write_case(self, result: AnalysisResult, row_number: int) -> None:
        """Write the page of a result that has figures."""
        page = render_template(
            "case.html", **self._variables, result=result, row=result.to_row(), number=row_number
        )
        path = self.directory / _get_case_path(row_number)
        path.parent.mkdir(exist_ok=True)
        path.write_text(page, encoding="utf-8")

    def write_overview(
        self,
        entries: Sequence[Entry],
        studies: Sequence[StudyResult],
        counts: Mapping[str, int],
        is_complete: bool,
    ) -> None:
        """Write `report.html` atomically. Unless `is_complete`, it tells the user to resume."""
        selected_entries = [entry for study in studies for entry in study.selected_entries]
        cases = self._read_cases([*selected_entries, *entries])
        links = {
            entry["number"]: f"#case-{entry['number']}"
            if entry["number"] in cases
            else _get_case_path(entry["number"])
            for entry in entries
            if entry["has_case"]
        }
        entries_by_study = defaultdict(list)
        for entry in sorted(entries, key=lambda entry: entry["row"]["study"]):
            entries_by_study[entry["row"]["study"]].append(entry)
        selected_numbers = {entry["number"] for entry in selected_entries}
        columns = [
            name for name in MEASUREMENTS if any(pd.notna(study.row.get(name)) for study in studies)
        ]
        page = render_template(
            "analysis.html",
            **self._variables,
            is_incomplete=not is_complete,
            counts=counts,
            studies=studies,
            columns=columns,
            entries_by_study=entries_by_study,
            selected_numbers=selected_numbers,
            links=links,
            cases=cases,
            other_cases=[html for number, html in cases.items() if number not in selected_numbers],
        )
        with open_atomically(self.path) as file:
            file.write(page.encode())

    def _read_cases(self, entries: Sequence[Entry]) -> dict[int, str]:
        """Return the HTML of the first cases, up to `MAX_EMBEDDED_BYTES`, by row number."""
        cases = {}
        byte_count = 0
        for entry in entries:
            path = self.directory / _get_case_path(entry["number"])
            if byte_count >= MAX_EMBEDDED_BYTES:
                break
            if entry["has_case"] and entry["number"] not in cases and path.is_file():
                page = path.read_text(encoding="utf-8")
                cases[entry["number"]] = page.partition("<main>")[2].partition("</main>")[0]
                byte_count += len(cases[entry["number"]])
        return cases


def _get_case_path(row_number: int) -> str:
    return f"{CASE_DIRECTORY_NAME}/{row_number}.html"
