"""A tolerant reader for CSV files and Excel workbooks exported from spreadsheet programs."""

import csv
import io
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import islice, product, zip_longest
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import openpyxl
import pandas as pd
from numpy.typing import NDArray

from echo_lightning.data.findings import Findings
from echo_lightning.errors import UserError, require

SEPARATORS = ",;\t|"
HEADER_SEARCH_LINE_COUNT = 50
# The encodings that spreadsheet programs write. More candidates cause misdetections.
ENCODINGS = ["utf_8", "utf_16", "cp1252"]

RowIterator = Iterator[tuple[int, list[str]]]  # yields a one-based line number and the cells
RowReader = Callable[[int], RowIterator]  # takes the number of leading lines to skip


def read_text(path: Path) -> str:
    """Read a text file in any of `ENCODINGS`. Return an empty string if none can decode it."""
    require(path.is_file(), f"{path}: the file is missing")
    return str(charset_normalizer.from_path(path, cp_isolation=ENCODINGS).best() or "")


def normalize_id(text: str) -> str:
    """Apply NFKC and remove NUL and format characters, so that identical-looking ids are equal."""
    if text.isascii() and text.isprintable():
        return text
    normalized = unicodedata.normalize("NFKC", text).replace("\0", "")
    return "".join(char for char in normalized if unicodedata.category(char) != "Cf").strip()


def parse_numbers(cells: Sequence[str]) -> NDArray[np.float64]:
    """Parse cells such as `55.5`, `55,5` and `55.5%`. A cell with no finite number gives NaN."""
    normalized_cells = [cell.replace(",", ".").removesuffix("%") for cell in cells]
    values = np.array(pd.to_numeric(normalized_cells, errors="coerce"), np.float64)
    return np.where(np.isfinite(values), values, np.nan)


class Table:
    """The cells of a CSV file, or of the first sheet of an `.xlsx` workbook, as strings.

    The separator is detected. Letter case and punctuation in column names, padding, empty rows and
    lines above the header are ignored. An invalid cell is reported to `findings` with its line
    number, and parsing continues. Row indices start at 0 with the first data row.

    Args:
        path: The file to read.
        columns: The required columns. The first one identifies a row for `--data.exclude`.
        findings: Collects the problems.
        header_row_count: The number of header rows. A column takes its lowest non-empty name.
        aliases: Maps alternative names, in lower case and without spaces, to column names.

    Attributes:
        column_keys: The name of each column of the file, case-folded and alphanumeric only.

    Raises:
        UserError: If the file is unreadable, or a required column is missing or duplicated.
    """

    def __init__(
        self,
        path: Path,
        columns: Sequence[str],
        findings: Findings,
        header_row_count: int = 1,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        self.path = path
        self.required_columns = columns
        self.findings = findings
        self._aliases = {
            alias: _normalize_column_name(column) for alias, column in (aliases or {}).items()
        }
        self.column_keys, data_rows = self._find_header(_create_row_readers(path), header_row_count)
        self._line_numbers: list[int] = []
        self._rows: list[tuple[str, ...]] = []
        self._column_cache: dict[int, list[str]] = {}
        self._column_indices = {column: self.get_column_index(column) for column in columns}
        self._load_rows(data_rows)

    def __contains__(self, column: str) -> bool:
        return _normalize_column_name(column) in self.column_keys

    def get_column_index(self, column: str) -> int:
        """Return the index of `column`, which must occur exactly once in the header."""
        key = _normalize_column_name(column)
        require(
            self.column_keys.count(key) == 1,
            f"{self.path} has two {column} columns; remove or rename one",
        )
        return self.column_keys.index(key)

    def get_column(self, column: str | int) -> list[str]:
        """Return the stripped cells of a column, by name or index; all empty if it is absent."""
        if isinstance(column, str) and column not in self._column_indices:
            if column not in self:
                return [""] * len(self._rows)
            self._column_indices[column] = self.get_column_index(column)
        index = self._column_indices[column] if isinstance(column, str) else column
        if index not in self._column_cache:
            self._column_cache[index] = [row[index].strip() for row in self._rows]
        return self._column_cache[index]

    def find_incomplete_rows(self) -> list[int]:
        """Return the indices of the rows that have an empty cell in a required column."""
        rows = zip(*map(self.get_column, self.required_columns), strict=True)
        return [row for row, cells in enumerate(rows) if "" in cells]

    def parse_floats(
        self, column: str, ignored_rows: NDArray[np.bool_] | None = None
    ) -> NDArray[np.float64]:
        """Parse a column as floats, and report its non-numeric cells.

        Args:
            column: The column name.
            ignored_rows: (N,) mask of the rows whose non-numeric cells are not reported.

        Returns:
            (N,) values, NaN where a cell is empty or invalid.
        """
        cells = self.get_column(column)
        values = parse_numbers(cells)
        for row in np.flatnonzero(np.isnan(values)):
            if cells[row] and (ignored_rows is None or not ignored_rows[row]):
                self.report_problem(row, f"{column} is {cells[row]!r}, which is not a number")
        return values

    def parse_integers(
        self, column: str, ignored_rows: NDArray[np.bool_] | None = None
    ) -> NDArray[np.float64]:
        """Parse a column like `parse_floats`, and also reject values that are not integers.

        `1,000` and `1.000` are rejected as ambiguous: each can mean one or one thousand. The
        result has a float dtype, so that it can hold NaN.
        """
        values = self.parse_floats(column, ignored_rows)
        cells = self.get_column(column)
        is_ambiguous = np.array([cell[-4:-3] in (",", ".") for cell in cells], bool)
        is_fractional = values % 1 > 0
        for row in np.flatnonzero((is_fractional | is_ambiguous) & ~np.isnan(values)):
            self.report_problem(
                row, f"{column} is {cells[row]!r}; it must be an integer without separators"
            )
            values[row] = np.nan
        return values

    def get_line_number(self, row: int) -> int:
        """Return the one-based line number in the file of the row with index `row`."""
        return self._line_numbers[row]

    def report_problem(self, row: int | np.integer, description: str) -> None:
        """Add a problem to `findings`, with the path, line number and ids of row index `row`."""
        message = f"{self.path} line {self._line_numbers[row]}: {description}"
        self.findings.problems.append(message)
        id_columns = (self.required_columns[0], "study")
        self.findings.row_ids[message] = {self.get_column(column)[row] for column in id_columns}

    def _find_header(
        self, row_readers: Iterable[RowReader], header_row_count: int
    ) -> tuple[list[str], RowIterator]:
        """Find the first line, and the reader, that give a header with every required column.

        Returns:
            The normalized column names, and an iterator over the rows below the header.
        """
        fewest_missing = list(self.required_columns)
        for start, read_rows in product(range(HEADER_SEARCH_LINE_COUNT), row_readers):
            rows = read_rows(start)
            keys = _merge_header_rows([cells for _, cells in islice(rows, header_row_count)])
            keys = [self._aliases.get(key, key) for key in keys]
            missing = [
                column
                for column in self.required_columns
                if _normalize_column_name(column) not in keys
            ]
            if not missing:
                return keys, rows
            fewest_missing = min(fewest_missing, missing, key=len)
        raise UserError(
            f"{self.path} has no {' or '.join(fewest_missing)} column; "
            f"its header must contain {', '.join(self.required_columns)}"
        )

    def _load_rows(self, rows: RowIterator) -> None:
        """Store the non-empty rows, padded to the header's length, and report malformed rows."""
        column_count = len(self.column_keys)
        for line_number, cells in rows:
            if "".join(cells[column_count:]).strip():
                self.findings.problems.append(
                    f"{self.path} line {line_number}: more cells than the {column_count} columns "
                    "of the header; quote any value that contains the separator"
                )
            elif any(_has_embedded_rows(cell, column_count) for cell in cells if "\n" in cell):
                self.findings.problems.append(
                    f"{self.path}: a quote before line {line_number} is never closed"
                )
            elif "".join(cells).strip():
                padding = [""] * (column_count - len(cells))
                self._rows.append((*cells, *padding))
                self._line_numbers.append(line_number)


def _merge_header_rows(header_rows: list[list[str]]) -> list[str]:
    """Return the lowest non-empty normalized name of each column, or an empty string."""
    keys = []
    for column_cells in zip_longest(*header_rows, fillvalue=""):
        candidates = map(_normalize_column_name, reversed(column_cells))
        keys.append(next((key for key in candidates if key), ""))
    return keys


def _has_embedded_rows(cell: str, column_count: int) -> bool:
    """Return whether a multi-line cell contains a complete row, as an unclosed quote causes."""
    return any(
        line.count(separator) >= column_count - 1
        for line in cell.splitlines()[1:]
        for separator in SEPARATORS
    )


def _create_row_readers(path: Path) -> list[RowReader]:
    """Return the candidate readers: one for a workbook, or one per separator for a CSV file."""
    if path.suffix.lower() == ".xlsx":
        sheet_rows = list(enumerate(_read_first_sheet(path), start=1))
        return [lambda start: islice(sheet_rows, start, None)]
    lines = io.StringIO(read_text(path), newline=None).readlines()

    def read_csv_rows(separator: str, start: int) -> RowIterator:
        reader = csv.reader(islice(lines, start, None), delimiter=separator, skipinitialspace=True)
        try:
            yield from ((start + reader.line_num, cells) for cells in reader)
        except csv.Error as error:
            raise UserError(
                f"{path} is not valid CSV ({error}); check for an unclosed quote"
            ) from error

    return [partial(read_csv_rows, separator) for separator in SEPARATORS]


def _read_first_sheet(path: Path) -> list[list[str]]:
    require(path.is_file(), f"{path}: the file is missing")
    try:
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
            return [list(map(_format_cell, row)) for row in workbook.worksheets[0].iter_rows()]
    except Exception as error:  # a damaged archive can raise almost any exception type
        raise UserError(f"{path} is damaged or not a workbook; save it again as .xlsx") from error


def _format_cell(cell: Any) -> str:
    """Return an openpyxl cell as displayed: a workbook stores 55% as 0.55, and 007 can be 7."""
    if cell.data_type == "n" and cell.value is not None:
        if "%" in cell.number_format:
            return f"{round(100 * cell.value, 10)}%"
        if set(cell.number_format) == {"0"}:
            return str(cell.value).zfill(len(cell.number_format))
    return "" if cell.value is None else str(cell.value)


def _normalize_column_name(name: str) -> str:
    return "".join(filter(str.isalnum, name)).casefold()
