import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from echo_lightning.data.findings import Findings
from echo_lightning.data.tables import Table
from echo_lightning.errors import UserError


def create_table(directory, text, encoding="utf-8", columns=("FileName", "EF")) -> Table:
    path = directory / "t.csv"
    path.write_bytes(text.encode(encoding))
    return Table(path, columns, Findings())


@given(
    separator=st.sampled_from(",;\t"),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    preamble=st.sampled_from([[], ["sep=;"], ["Échos exportés, EF en %", ""]]),
    convert_case=st.sampled_from([str, str.upper, str.lower]),
    cell_format=st.sampled_from(["{}", " {} ", '"{}"']),
    ef=st.sampled_from(["55.5", "55,5", "55.5%", "55,5 %", "5.55E+01"]),
    has_empty_rows=st.booleans(),
)
def test_table_values_are_independent_of_csv_format(
    tmp_path_factory,
    separator,
    newline,
    encoding,
    preamble,
    convert_case,
    cell_format,
    ef,
    has_empty_rows,
):
    if separator in ef:
        cell_format = '"{}"'
    header = [convert_case(name) for name in ("Age", "EF", "File Name")]
    rows = [header, ["9", ef, "007"], ["", "60", "NA"]]
    lines = [separator.join(map(cell_format.format, row)) for row in rows]
    if has_empty_rows:
        lines[2:2] = ["", separator * 2]
    table = create_table(tmp_path_factory.mktemp("table"), newline.join(preamble + lines), encoding)
    assert table.get_column("FileName") == ["007", "NA"]
    assert table.parse_floats("EF").tolist() == [55.5, 60]
    assert table.findings.problems == []


def test_invalid_cells_are_reported_with_line_numbers(tmp_path):
    table = create_table(tmp_path, "Title\nFileName,EF\n\na,high\nb,55,5\nc,\nd,inf\n")
    assert np.isnan(table.parse_floats("EF")).all()
    problems = sorted(problem.partition("t.csv ")[2] for problem in table.findings.problems)
    assert [problem.partition(";")[0] for problem in problems] == [
        "line 4: EF is 'high', which is not a number",
        "line 5: more cells than the 2 columns of the header",
        "line 7: EF is 'inf', which is not a number",
    ]


def test_integer_column_rejects_ambiguous_and_fractional_values(tmp_path):
    table = create_table(tmp_path, "Frame\n1.000\n2.5\n40.0\n", columns=["Frame"])
    np.testing.assert_equal(table.parse_integers("Frame"), [np.nan, np.nan, 40])
    assert len(table.findings.problems) == 2


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [("FileName,LVEF\na,1", "no EF column"), ("FileName,EF,ef\n", "two EF"), ("", "no FileName")],
)
def test_invalid_header_error_names_column(tmp_path, text, expected_message):
    with pytest.raises(UserError, match=expected_message):
        create_table(tmp_path, text)
