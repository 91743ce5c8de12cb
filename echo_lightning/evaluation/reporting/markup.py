"""Rendering of text tables as Markdown and LaTeX, with every cell escaped."""

import html
import math
import re
import unicodedata
from dataclasses import dataclass

import pandas as pd

LATEX_PREAMBLE = r"% Requires \usepackage{booktabs,tabularx}"
# These limits fit the text block of the `article` class. A larger table is split into several.
MAX_LATEX_ROWS = 56
MAX_LATEX_ROWS_AT_8_PT = 40  # longer tables are set in 7 pt
MAX_LATEX_LINE_CHARACTERS = 66  # over the value columns of one row
MAX_LATEX_COLUMNS = 5
LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#{}"},
    # Braces prevent ligatures, and a preceding command from reading an optional argument.
    **{character: f"{{{character}}}" for character in "[]*`"},
    "_": r"\_\allowbreak{}",
    "=": r"=\allowbreak{}",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
}
# pdfLaTeX's default font encoding has these, and Latin letters with any accent but the ogonek.
LATEX_LETTERS = "ßØøÆæŒœŁł"
OGONEK = "\u0328"


@dataclass(frozen=True)
class TextTable:
    """A table of unescaped strings, whose index holds the row headings."""

    caption: str
    cells: pd.DataFrame


def render_markdown(table: TextTable) -> str:
    """Render `table` as a caption paragraph and a pipe table."""
    cells = table.cells
    rows = [[cells.index.name, *cells.columns], *cells.itertuples()]
    lines = [f"| {' | '.join(map(escape_markdown, row))} |" for row in rows]
    lines.insert(1, "|:---|" + "---:|" * len(cells.columns))
    return "\n".join([escape_markdown(table.caption), "", *lines, ""])


def render_latex(table: TextTable) -> str:
    """Render `table` as one or more `table` floats, each of which fits a page."""
    cells = table.cells
    cell_width = max(len(cell) for cell in cells.to_numpy().flat)
    max_columns = min(max(MAX_LATEX_LINE_CHARACTERS // cell_width, 1), MAX_LATEX_COLUMNS)
    parts = [
        cells.iloc[row_slice, column_slice]
        for column_slice in _split_evenly(len(cells.columns), max_columns)
        for row_slice in _split_evenly(len(cells), MAX_LATEX_ROWS)
    ]
    floats = []
    for number, part in enumerate(parts, start=1):
        suffix = f" Part {number} of {len(parts)}." if len(parts) > 1 else ""
        floats.append(_render_latex_float(TextTable(table.caption + suffix, part)))
    return "\n".join(floats)


def replace_control_characters(text: str) -> str:
    """Replace each line break, tab or other unprintable character with a space."""
    return "".join(character if character.isprintable() else " " for character in text)


def escape_markdown(text: str) -> str:
    """Escape Markdown and HTML syntax. An underscore inside a word is not syntax."""
    text = html.escape(replace_control_characters(text), quote=False)
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def escape_latex(text: str) -> str:
    """Escape `text` for pdfLaTeX. A character that it cannot typeset becomes its code point."""
    text = unicodedata.normalize("NFC", replace_control_characters(text))
    escaped = "".join(map(_escape_latex_character, text))
    escaped = re.sub(r"(?<![^ (])-(?=\d)", "$-$", escaped)  # a minus sign
    return re.sub(r"-(?=-)", "-{}", escaped)  # not a dash ligature


def _escape_latex_character(character: str) -> str:
    if character in LATEX_ESCAPES:
        return LATEX_ESCAPES[character]
    decomposed = unicodedata.normalize("NFD", character)
    has_supported_accent = decomposed[0].isascii() and OGONEK not in decomposed
    is_accented_letter = "À" <= character <= "ž" and has_supported_accent
    if character.isascii() or character in LATEX_LETTERS or is_accented_letter:
        return character
    return rf"(U+{ord(character):04X})\allowbreak{{}}"


def _render_latex_float(table: TextTable) -> str:
    cells = table.cells
    font_size = 8 if len(cells) <= MAX_LATEX_ROWS_AT_8_PT else 7
    heading_column = r">{\raggedright\arraybackslash}p{0.25\linewidth}"
    value_columns = rf"*{{{len(cells.columns)}}}{{>{{\raggedleft\arraybackslash}}X}}"
    rows = [[cells.index.name, *cells.columns], *cells.itertuples()]
    header, *body = (" & ".join(map(escape_latex, row)) + r" \\" for row in rows)
    lines = [
        r"\begin{table}[tbp]",
        rf"\caption{{{escape_latex(table.caption)}}}",
        rf"\smallskip\fontsize{{{font_size}}}{{{font_size + 1}}}\selectfont",
        r"\setlength{\tabcolsep}{2pt}",
        rf"\begin{{tabularx}}{{\linewidth}}{{{heading_column}{value_columns}}}",
        r"\toprule",
        header,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabularx}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _split_evenly(length: int, max_size: int) -> list[slice]:
    """Split `range(length)` into the fewest slices of at most `max_size`, of similar sizes."""
    size = math.ceil(length / math.ceil(length / max_size))
    return [slice(start, start + size) for start in range(0, length, size)]
