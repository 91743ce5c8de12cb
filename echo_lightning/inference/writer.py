"""The output directory of `analyze`. Each result is on disk as soon as it is added."""

import io
import json
import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd

from echo_lightning.errors import require
from echo_lightning.evaluation import prediction_rows
from echo_lightning.inference import studies
from echo_lightning.inference.clips import AnalysisInput
from echo_lightning.inference.discovery import DRAFT_COLUMN, hash_files
from echo_lightning.inference.report import AnalysisReport
from echo_lightning.inference.results import AnalysisResult, Entry, escape_name
from echo_lightning.training.checkpoint import open_atomically

JOURNAL_NAME = ".journal.jsonl"  # the settings, then one entry for each result; `--resume` reads it
DRAFT_STEM = "draft-manifest"
SUMMARY_INTERVAL_SECONDS = 30
MAX_SUMMARY_TIME_FRACTION = 0.05  # lengthens the interval in a large analysis
INTEGER_COLUMNS = ("frames", "ed_frame", "es_frame")


class AnalysisWriter:
    """Writes the tables, the report, each result's files, and the journal.

    Args:
        report: The report, whose directory receives everything.
        settings: The values that determine the results, by their name in error messages. They
            must be unchanged for the analysis to resume.
        ef_margins: The model's margins by protocol, or None to write no `studies.csv`.
        writes_draft: Whether to write a draft manifest.
        resume: Continue the analysis in the directory, if there is one.

    Attributes:
        entries: The results by input name, in the order of the rows.
        studies: The studies, as of the latest `write_summary`.
    """

    def __init__(
        self,
        report: AnalysisReport,
        settings: Mapping[str, Any],
        ef_margins: Mapping[str, float] | None,
        writes_draft: bool,
        resume: bool,
    ) -> None:
        self.report = report
        self.directory = report.directory
        self.table_path = self.directory / "results.csv"
        self.entries: dict[str, Entry] = {}
        self.studies: list[studies.StudyResult] = []
        self._journal_path = self.directory / JOURNAL_NAME
        self._settings = settings
        self._ef_margins = ef_margins
        self._writes_draft = writes_draft
        self._columns: list[str] = []
        self._next_summary_time = time.monotonic() + SUMMARY_INTERVAL_SECONDS
        if resume and self._journal_path.exists():
            self._read_journal()
        else:
            hint = "" if resume else ", or add --resume"
            names = (self.table_path.name, report.path.name, "studies.csv")
            require(
                not any((self.directory / name).exists() for name in names),
                f"{self.directory} contains earlier results; set --out to a new directory{hint}",
            )
        self._previous_draft = _encode_table(self._create_draft())

    def start_analysis(self) -> None:
        """Create the journal of a new analysis, and a report in case the process is killed."""
        if not self.entries:
            with open_atomically(self._journal_path) as file:
                file.write(json.dumps(self._settings).encode() + b"\n")
        self.write_summary(is_complete=False)

    def finish_analysis(self, is_complete: bool) -> None:
        """Write the draft manifest, and the summary for the last time."""
        if self._writes_draft:
            write_table(self._create_draft(), self._find_draft_path())
        self.write_summary(is_complete)

    def add_result(self, item: AnalysisInput, result: AnalysisResult) -> None:
        """Store the result of `item`, replacing any of the same name."""
        for name, content in result.files.items():
            (self.directory / name).parent.mkdir(exist_ok=True)
            (self.directory / name).write_bytes(content)
        previous_entry = self.entries.get(result.file)
        entry = Entry(
            name=result.file,
            number=previous_entry["number"] if previous_entry else len(self.entries) + 1,
            hashes=hash_files(item.paths),
            statement=item.describe_statement(),
            row=result.to_row(),
            clips=result.list_clip_records(),
            has_case=bool(result.pictures or result.cine_figures),
        )
        for clip, record in zip(result.clips, entry["clips"], strict=True):
            if self._writes_draft and clip.screen:
                record["draft_row"] = {
                    "path": _get_relative_path(clip.files[0], self.directory),
                    "study": result.study_name,
                    "view": clip.view,
                    DRAFT_COLUMN: clip.view_confidence,
                }
        if entry["has_case"]:
            self.report.write_case(result, entry["number"])
        with self._journal_path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry, default=lambda value: value.item()) + "\n")
        self.entries[result.file] = entry

        has_new_columns = bool(entry["row"].keys() - self._columns)
        if has_new_columns or (previous_entry and previous_entry["row"] != entry["row"]):
            self._write_table()
        elif not previous_entry:
            prediction_rows.write_csv(self._create_table([entry]), self.table_path, append=True)
        if time.monotonic() > self._next_summary_time:
            self.write_summary(is_complete=False)

    def count_statuses(self) -> dict[str, int]:
        """Return the number of results with each status, in alphabetical order."""
        statuses = (entry["row"]["status"] for entry in self.entries.values())
        return dict(sorted(Counter(statuses).items()))

    def write_summary(self, is_complete: bool) -> None:
        """Replace `studies.csv` and `report.html`."""
        start_time = time.monotonic()
        entries = list(self.entries.values())
        if self._ef_margins is not None:
            self.studies = studies.summarize_studies(entries, self._ef_margins)
            table = pd.DataFrame([study.row for study in self.studies], columns=studies.COLUMNS)
            write_table(table, self.directory / "studies.csv")
        self.report.write_overview(entries, self.studies, self.count_statuses(), is_complete)
        duration = time.monotonic() - start_time
        interval = max(SUMMARY_INTERVAL_SECONDS, duration / MAX_SUMMARY_TIME_FRACTION)
        self._next_summary_time = time.monotonic() + interval

    def _read_journal(self) -> None:
        """Load the stored entries and rewrite the table, if the stored settings are equal."""
        # A killed process can leave an incomplete last line.
        *complete_lines, _ = self._journal_path.read_bytes().split(b"\n")
        stored_settings, *entries = map(json.loads, complete_lines)
        for name, value in self._settings.items():
            require(
                stored_settings.get(name) == value,
                f"the results in {self.directory} come from another {name}; --resume needs the "
                "same one, so set --out to a new directory",
            )
        with self._journal_path.open("r+b") as file:
            file.truncate(sum(len(line) + 1 for line in complete_lines))
        self.entries = {entry["name"]: entry for entry in entries}
        if self.entries:
            self._write_table()

    def _write_table(self) -> None:
        """Replace `results.csv`, with the columns of all entries and `id` last."""
        names = {name: None for entry in self.entries.values() for name in entry["row"]}
        self._columns = sorted(names, key=lambda name: name == "id")
        write_table(self._create_table(list(self.entries.values())), self.table_path)

    def _create_table(self, entries: Sequence[Entry]) -> pd.DataFrame:
        table = pd.DataFrame([entry["row"] for entry in entries], columns=self._columns)
        return table.astype(dict.fromkeys(INTEGER_COLUMNS, "Int64"))

    def _create_draft(self) -> pd.DataFrame:
        clips = (clip for entry in self.entries.values() for clip in entry["clips"])
        rows = [clip["draft_row"] for clip in clips if "draft_row" in clip]
        return pd.DataFrame(rows, columns=["path", "study", "view", DRAFT_COLUMN])

    def _find_draft_path(self) -> Path:
        """Return the first path for the draft at which no edit by the user would be replaced."""
        suffixes = (f"-{number}" if number > 1 else "" for number in count(1))
        paths = (self.directory / f"{DRAFT_STEM}{suffix}.csv" for suffix in suffixes)
        return next(
            path for path in paths if not path.exists() or path.read_bytes() == self._previous_draft
        )


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Replace the CSV file at `path` atomically."""
    with open_atomically(path) as file:
        file.write(_encode_table(table))


def _encode_table(table: pd.DataFrame) -> bytes:
    buffer = io.StringIO()
    prediction_rows.write_csv(table, buffer)
    return buffer.getvalue().encode(errors="backslashreplace")


def _get_relative_path(path: Path, directory: Path) -> str:
    """Return `path` as a manifest in `directory` must give it; absolute on another drive."""
    path = path.parent.resolve() / path.name
    if path.drive != directory.resolve().drive:
        return escape_name(path.as_posix())
    relative_path = Path(os.path.relpath(path, directory.resolve())).as_posix()
    # With a leading dot, a name such as `=1` needs no escaping for spreadsheets.
    return escape_name(relative_path if relative_path.startswith(".") else f"./{relative_path}")
