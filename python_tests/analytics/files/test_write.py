import datetime as dt

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from deepembed_ext.analytics.files import ReadOptions, check_output, read_table, write_table

from .test_read import to_column_lists, write_workbook

SUFFIXES = [".csv", ".tsv", ".csv.gz", ".parquet", ".xlsx"]
FRAME = pd.DataFrame(
    {
        "code": [None, "007", 'a,"b"\nc'],
        "label": pd.Categorical(["x", None, "y"]),
        "x": [0.25, np.nan, -1e-9],
        "n": pd.array([1, None, 3], "Int64"),
        "time": pd.to_datetime(["2024-01-31 00:00", None, "2024-02-01 06:30"]),
    }
)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_chunks_round_trip(tmp_path, suffix):
    path = tmp_path / f"out{suffix}"
    write_table(path, (FRAME[start:stop] for start, stop in [(0, 0), (0, 1), (1, 3)]))
    assert to_column_lists(read_table(path).values) == to_column_lists(FRAME)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("input_suffix", [".csv", ".parquet", ".xlsx"])
def test_cells_of_any_format_are_written_to_any_other(tmp_path, input_suffix, suffix):
    write_table(input_path := tmp_path / f"in{input_suffix}", [FRAME])
    table = read_table(input_path)
    write_table(path := tmp_path / f"out{suffix}", [table.cells], table)
    column_types = {"x": "number", "n": "number", "time": "date"}
    assert to_column_lists(read_table(path, column_types).values) == to_column_lists(FRAME)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_csv_output_keeps_the_input_format(tmp_path, encoding):
    input_path, path = tmp_path / "in.csv", tmp_path / "out.csv"
    input_path.write_bytes("städte;x\n007;-1.234,50\n".encode(encoding))
    table = read_table(input_path, options=ReadOptions(encoding=encoding.removesuffix("-sig")))
    new_columns = {"p": np.float32(-0.1), "day": pd.Timestamp("2024-01-31")}
    write_table(path, [table.cells.assign(**new_columns)], table)
    assert path.read_bytes() == "städte;x;p;day\n007;-1.234,50;-0,1;2024-01-31\n".encode(encoding)


FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "--A1"]
NON_FORMULAS = ["-3.5", "+1e-3", "-5%", "-", "a=b", "#N/A"]


def test_formulas_are_escaped_in_csv(tmp_path):
    write_table(path := tmp_path / "out.csv", [pd.DataFrame({"=h": FORMULAS + NON_FORMULAS})])
    assert (
        path.read_text().splitlines() == ["'" + text for text in ["=h", *FORMULAS]] + NON_FORMULAS
    )


def test_text_stays_text_in_a_workbook(tmp_path):
    write_table(path := tmp_path / "out.xlsx", [pd.DataFrame({"=h": FORMULAS + NON_FORMULAS})])
    cells = [(cell.value, cell.data_type) for cell in openpyxl.load_workbook(path).active["A"]]
    assert cells == [(text, "s") for text in ["=h", *FORMULAS, *NON_FORMULAS]]


def test_values_that_excel_cannot_represent_become_text(tmp_path):
    row = {"id": 2**60, "x": np.inf, "at": pd.Timestamp("2024-01-31T06:00Z"), "p": np.float32(0.1)}
    write_table(
        path := tmp_path / "out.xlsx",
        [pd.DataFrame({name: [value] for name, value in row.items()})],
    )
    values = [cell.value for cell in openpyxl.load_workbook(path).active[2]]
    assert values == [str(2**60), "inf", "2024-01-31 06:00:00+00:00", 0.1]


def test_mixed_cells_keep_their_values(tmp_path):
    rows = [["a", "b"], [1.5, dt.date(2024, 1, 31)], ["-", dt.datetime(2024, 2, 1, 6)]]
    cells = read_table(write_workbook(tmp_path / "in.xlsx", data=rows)).cells
    write_table(path := tmp_path / "out.parquet", [cells])
    days = [dt.datetime(2024, 1, 31), dt.datetime(2024, 2, 1, 6)]
    assert pq.read_table(path).to_pydict() == {"a": ["1.5", "-"], "b": days}


def test_parquet_columns_pass_through(tmp_path):
    columns = {"day": [dt.date(2024, 1, 31), None], "tags": [[1, 2], None], "on": [True, None]}
    pq.write_table(pa.table(columns), input_path := tmp_path / "in.parquet")
    for suffix in SUFFIXES:
        write_table(tmp_path / f"out{suffix}", [read_table(input_path).cells])
    assert pq.read_table(tmp_path / "out.parquet").equals(pa.table(columns))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_error_leaves_the_old_file(tmp_path, suffix):
    (path := tmp_path / f"out{suffix}").write_text("old")
    with pytest.raises(ValueError, match="a chunk has the columns"):
        write_table(path, [FRAME, FRAME[["x"]]])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("cells", [["a\x01"], ["a" * 40_000], np.zeros(1 << 20)])
def test_exceeding_workbook_limits_raises_value_error(tmp_path, cells):
    with pytest.raises(ValueError, match=r"write \.csv or \.parquet"):
        write_table(tmp_path / "out.xlsx", [pd.DataFrame({"a": cells})])
    assert not list(tmp_path.iterdir())


def test_check_output(tmp_path):
    check_output(tmp_path / "v1.2.CSV")
    with pytest.raises(ValueError, match="must end in"):
        check_output(tmp_path / "out.xls")
    with pytest.raises(FileNotFoundError, match="no directory"):
        check_output(tmp_path / "absent" / "out.csv")
    assert not list(tmp_path.iterdir())
