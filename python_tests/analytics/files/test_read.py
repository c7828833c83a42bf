import datetime as dt
import gzip
import subprocess
import sys
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from deepembed_ext.analytics.files import ReadOptions, read_table

CLEAN_CSV = "code,region,amount,day\n007,NA,1234.5,2024-01-31\n12,,-2,2024-02-01\n13,Köln,,\n"
EXPECTED = {
    "code": ["007", "12", "13"],
    "region": ["NA", None, "Köln"],
    "amount": [1234.5, -2, None],
    "day": [pd.Timestamp("2024-01-31"), pd.Timestamp("2024-02-01"), None],
}
HEADER, BODY = CLEAN_CSV.split("\n", 1)


def to_column_lists(frame):
    return {name: [None if pd.isna(value) else value for value in frame[name]] for name in frame}


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, kinds=None, name="t.csv", others=None, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, kinds, ReadOptions(**options), others=others)

    return read_content


@pytest.fixture
def read_column(read_content):
    def read_column(cells, column_type=None, **options):
        text = "id;x\n" + "".join(f"{index};{cell}\n" for index, cell in enumerate(cells))
        return read_content(text, column_type and {"x": column_type}, **options).values[["x"]]

    return read_column


VARIANTS = {
    "clean": CLEAN_CSV,
    "byte-order mark": "\ufeff" + CLEAN_CSV,
    "crlf": CLEAN_CSV.replace("\n", "\r\n"),
    "cr": CLEAN_CSV.replace("\n", "\r"),
    "no last newline": CLEAN_CSV[:-1],
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "german": CLEAN_CSV.replace(",", ";").replace("1234.5", "1.234,5"),
    "sep line": "sep=:\n" + CLEAN_CSV.replace(",", ":"),
    "thousands": CLEAN_CSV.replace("1234.5", '"1,234.5"'),
    "padded": CLEAN_CSV.replace(",", " , ").replace("1234.5", '"1,234.5"'),
    "blank rows": "\n" + CLEAN_CSV.replace("\n", "\n\n  \n,,,\n,\n"),
    "trailing delimiters": CLEAN_CSV.replace("\n", ",,\n"),
    "trailing delimiter in the header": f"{HEADER},\n{BODY}",
    "trailing delimiter in the rows": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "title": "Sales report\n" + CLEAN_CSV,
    "padded titles": "Sales,,,\nExported:,2024-03-01,,\n,,,\n" + CLEAN_CSV,
    "wide title": "Sales, by, region, 2024\n\n" + CLEAN_CSV,
    "title of two lines": '"Sales\nreport"\n' + CLEAN_CSV,
    "other dates": CLEAN_CSV.replace("2024-01-31", "31.01.24").replace("2024-02-01", "01.02.24"),
    "missing-value markers": CLEAN_CSV.replace("Köln,,", "Köln,#N/A,-"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_give_the_clean_result(read_content, variant):
    table = read_content(VARIANTS[variant])
    assert to_column_lists(table.values) == EXPECTED
    assert table.values.index.equals(pd.RangeIndex(3))
    assert table.cells.index.equals(pd.RangeIndex(3))


def test_options_and_compression(read_content):
    assert (
        to_column_lists(read_content(gzip.compress(CLEAN_CSV.encode()), name="t.CSV.gz").values)
        == EXPECTED
    )
    for encoding in ("cp1252", "utf-16"):
        assert (
            to_column_lists(read_content(CLEAN_CSV.encode(encoding), encoding=encoding).values)
            == EXPECTED
        )
    assert to_column_lists(read_content("a,b,c,d\n" + CLEAN_CSV, skip_rows=1).values) == EXPECTED
    assert (
        to_column_lists(read_content(CLEAN_CSV.replace(",", "~"), delimiter="~").values) == EXPECTED
    )
    assert to_column_lists(read_content("0.5,1.5\n1,2\n", skip_rows=0).values) == {
        "0.5": [1],
        "1.5": [2],
    }
    assert read_content("a,b\n01/02/2024,1\n", day_first=True).values["a"][0].month == 2


@pytest.mark.parametrize(
    "option", [{"delimiter": ";;"}, {"decimal": "x"}, {"encoding": "hex"}, {"skip_rows": -1}]
)
def test_invalid_option_error_names_the_parameter(option):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}`"):
        ReadOptions(**option)


def test_long_multiline_cell_is_read(read_content):
    cell = "x" * 200_000 + "\ny"
    assert read_content(f'a,b\n1,z\n2,"{cell}"\n').values["b"][1] == cell


def test_cells_are_as_written(read_content):
    cells = read_content('a;b;c\n 007 ;1.234,50;"x;\n""y"""\nNA;NA;\n').cells
    assert to_column_lists(cells) == {
        "a": [" 007 ", "NA"],
        "b": ["1.234,50", "NA"],
        "c": ['x;\n"y"', None],
    }


def test_edge_case_layouts(read_content):
    assert to_column_lists(read_content("y\n1\n\n3\n\n").values) == {"y": [1, None, 3]}
    assert to_column_lists(read_content("y\n1,5\n2,5\n", delimiter=";").values) == {"y": [1.5, 2.5]}
    assert to_column_lists(read_content(",y\n0,a\n1,b\n").values) == {
        "Unnamed: 0": [0, 1],
        "y": ["a", "b"],
    }
    assert to_column_lists(read_content("a,b\n\nx,y\n\nz,w\n").values) == {
        "a": ["x", "z"],
        "b": ["y", "w"],
    }
    assert to_column_lists(read_content("a, kg;b\n1,5;2\n").values) == {"a, kg": [1.5], "b": [2]}


@pytest.mark.parametrize(
    ("cells", "expected", "dtype"),
    [
        (["1", "2.0", "3e2"], [1, 2, 300], "int64"),
        (["1", "NA", "", "null", "-"], [1, None, None, None, None], "Int64"),
        (["1.234", "0.5", "-inf"], [1.234, 0.5, -np.inf], "float64"),
        (["1.234", "0,5"], [1234, 0.5], "float64"),
        (["1 234,5", "1'000", "1.234.567"], [1234.5, 1000, 1234567], "float64"),
        (["12,34,567", "1,234"], [1234567, 1234], "int64"),
        (["($5.50)", "-$1", "$-2", "3-", "\u22124", "+5"], [-5.5, -1, -2, -3, -4, 5], "float64"),
        (["50%", "1e-2", "-1e-2"], [0.5, 0.01, -0.01], "float64"),
        (["", ""], [None, None], "float64"),
        (["20240131"], [pd.Timestamp("2024-01-31")], "datetime64[us]"),
    ],
)
def test_inferred_values(read_column, cells, expected, dtype):
    values = read_column(cells)
    assert to_column_lists(values) == {"x": expected}
    assert values["x"].dtype == dtype


@pytest.mark.parametrize(
    "cells",
    [
        ["1", "007", "NA"],
        ["9007199254740993", "1"],
        ["true", "FALSE"],
        ["NA", "None"],
        ["0"] * 97 + ["a", "b", "c"],
        ["1.2.3", "1.10.2"],
    ],
)
def test_inferred_text(read_column, cells):
    assert to_column_lists(read_column(cells)) == {"x": cells}


def test_explicit_column_types(read_content, read_column):
    assert to_column_lists(read_column(["1", "1.0", "NA", ""], "text")) == {
        "x": ["1", "1.0", "NA", None]
    }
    assert to_column_lists(read_column(["007"], "number")) == {"x": [7]}
    days = [pd.Timestamp("2024-01-31 06:00"), None, pd.Timestamp("2024-01-01")]
    assert to_column_lists(read_column(["45322,25", "NA", "2024"], "date")) == {"x": days}
    table = read_content("a,b\n1,01/02/2024\n", {"a": "number", "absent": "date"}, others="text")
    assert to_column_lists(table.values) == {"a": [1], "b": ["01/02/2024"]}


def test_the_decimal_mark_comes_from_the_option_or_the_file(read_content, read_column):
    assert read_column(["1.234"], decimal=",")["x"][0] == 1234
    assert read_column(["1.234"], decimal=".")["x"][0] == 1.234
    assert read_content("a;b\n1.234;0,5\n").values["a"][0] == 1234
    assert read_content("a,b\n1.234,5\n").values["a"][0] == 1.234


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b\n1;1\n1.234;2\n", "line 3, column 'a': '1.234' could have .* `decimal="),
        ('a,b\n"1,234",2\n', "line 2, column 'a': '1,234' could have"),
        ("a;b\n1,5;1\n2.5;1\n3,5;1\n", "line 3, column 'a': '2.5' does not fit"),
        ("a,b\n$1,1\n€2,1\n", "line 3, column 'a': '€2' is not in"),
        ('a,b\n1,"x\ny"\n\n \n2,x\n3,x\n4o,x\n', "line 8, column 'a': '4o' .* `categorical="),
        ("a,b\n1,1\n2,1\n3,1\n0x1F,1\n", "line 5, column 'a': '0x1F'"),
        ("a,b\n01/02/2024,1\n", "line 2, column 'a': '01/02/2024' could .* `day_first="),
        (
            "a,b\n" + "".join(f"2024-02-{day},1\n" for day in range(26, 31)),
            "line 6, column 'a': '2024-02-30' is not a date",
        ),
        ("a,b, a\n1,2,3\n", "2 columns are named 'a'"),
        ("a,b\n1,2\n\n3\n5,6\n", "line 4 has 1 cells where 2"),
        ('a,b\n1,"x\ny"\n3,4,5\n5,6\n', "line 4 has 3 cells where 2"),
        ("a,b\n1,2,3\n4,5,6\n", "line 2: '3' is in column 3, which has no name"),
        ("a,b\nx,y,z\nu,value,w\nu,value,w\n", "line 2: 'z' is in column 3"),
        ("y\n1,5\n2,5\n", "line 2 has 2 cells .* `delimiter`"),
        ('a,b\n\n,,\n1,"x\ny"\n3,4,5\n6,"u\nv"\n7,8\n', "line 6 has 3 cells where 2"),
        ('a,b\n1,x\n"2,y\n3,z\n', "line 3 is badly quoted"),
        ('a,b\n1,x\n2,"y\n3,z\n', "line 3 is badly quoted"),
        ('a,b\n1,"x\n2,y\n3,"z"\n', "line 2 is badly quoted"),
        ("a,b\nx,y\na,b\nx,y\n", "line 3 repeats the header"),
        ("a,b\nx,1\ny,2\nTotal,5\n", "line 4 is a row of totals.*`keep_totals=True`"),
        ("1.5,2\n3.5,4\n", "numbers where column names belong"),
        ("", "no table"),
        ("a,b", "no rows"),
        (CLEAN_CSV.encode("cp1252"), "line 4 is not utf-8 .* `encoding`"),
        ("a,b\n1,2\n".encode("utf-16-le"), "`encoding`"),
    ],
)
def test_errors_name_the_location_and_the_cause(read_content, content, message):
    with pytest.raises(ValueError, match=rf"t\.csv: .*{message}") as error:
        read_content(content)
    assert "\n" not in str(error.value)


def test_cell_of_the_wrong_type_raises_value_error(read_content):
    with pytest.raises(ValueError, match="line 2, column 'day': '2024-01-31' is not a number"):
        read_content(CLEAN_CSV, {"day": "number"})
    with pytest.raises(ValueError, match="line 2, column 'code': '007' is not a date"):
        read_content(CLEAN_CSV, {"code": "date"})


@pytest.mark.parametrize(
    ("name", "cause"), [("t.csv.gz", "gzip"), ("t.parquet", "Parquet"), ("t.xlsx", "Excel")]
)
def test_corrupt_files_raise_value_error(read_content, tmp_path, name, cause):
    frame, path = pd.DataFrame({"a": range(500), "b": 1}), tmp_path / name
    {"gzip": frame.to_csv, "Parquet": frame.to_parquet, "Excel": frame.to_excel}[cause](path)
    complete_content = path.read_bytes()
    for content in (complete_content[:-40], b"a,b\n1,2\n"):
        with pytest.raises(ValueError, match=cause):
            read_content(content, name=name)


def test_unsupported_and_missing_files_raise(read_content, tmp_path):
    with pytest.raises(ValueError, match="must end in"):
        read_content(CLEAN_CSV, name="t.json")
    with pytest.raises(FileNotFoundError, match="no such file"):
        read_table(tmp_path / "absent.csv")


def write_workbook(path, merged_range=None, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    if merged_range:
        sheet.merge_cells(merged_range)
    workbook.save(path)
    return path


def test_excel(tmp_path):
    rows = [
        ["Sales report"],
        [],
        [None, "code", "region", " amount", "day"],
        [None, "007", "NA", "1.234,5", dt.date(2024, 1, 31)],
        [None, 12, None, -2, "Feb 1, 2024"],
        [],
        [None, 13, "Köln ", "#N/A", None],
    ]
    path = write_workbook(tmp_path / "t.xlsx", notes=[["See the next sheet"]], data=rows)
    table = read_table(path)
    assert to_column_lists(table.values) == EXPECTED
    assert table.cells["code"].tolist() == ["007", 12, 13]
    with pytest.raises(ValueError, match="row 7, column 'region': 'Köln' is not a number"):
        read_table(path, {"region": "number"})


def test_excel_sheets_merged_cells_and_native_numbers(tmp_path):
    rows = [["a", "b", "c"], ["x", 1.234, True], [None, 2.345, False]]
    path = write_workbook(tmp_path / "t.xlsx", "A2:A3", one=[["p", "q"], [1, 2]], two=rows)
    for sheet in ("two", "3", 3):
        values = read_table(path, options=ReadOptions(sheet=sheet, decimal=",")).values
        assert to_column_lists(values) == {
            "a": ["x", "x"],
            "b": [1.234, 2.345],
            "c": ["TRUE", "FALSE"],
        }
    with pytest.raises(ValueError, match=r"'one', 'two'.* `sheet`"):
        read_table(path)
    with pytest.raises(ValueError, match="no sheet 'three'"):
        read_table(path, options=ReadOptions(sheet="three"))


def test_parquet_keeps_its_types_unless_others_are_requested(tmp_path):
    columns = {
        "id": [2**60 + 1, None],
        "text": ["1", "NA"],
        "code": [7e10, float("nan")],
        "flag": [True, False],
        "price": [Decimal("1.10"), None],
        "day": [dt.date(2024, 1, 31), None],
    }
    pq.write_table(pa.table(columns), path := tmp_path / "t.parquet")
    table = read_table(path)
    converted_columns = {"code": [7e10, None], "price": [1.1, None], "day": EXPECTED["day"][::2]}
    assert to_column_lists(table.values) == columns | converted_columns
    assert table.cells["price"][0] == Decimal("1.10")
    values = read_table(path, {"id": "text", "text": "number", "code": "text"}).values
    assert to_column_lists(values[["id", "text", "code"]]) == {
        "id": [str(2**60 + 1), None],
        "text": [1, None],
        "code": ["70000000000", None],
    }
    with pytest.raises(ValueError, match="row 1, column 'flag'"):
        read_table(path, {"flag": "date"})


def test_partitioned_parquet_directory(tmp_path):
    for store, columns in [("007", {"a": [1]}), ("012", {"a": [2.5], "b": ["x"]})]:
        (tmp_path / f"store={store}").mkdir()
        pq.write_table(pa.table(columns), tmp_path / f"store={store}" / "part.parquet")
    (tmp_path / "_SUCCESS").touch()
    expected = {"a": [1, 2.5], "b": [None, "x"], "store": ["007", "012"]}
    assert to_column_lists(read_table(tmp_path).values) == expected


def test_a_random_table_is_read_exactly(tmp_path):
    rng, row_count = np.random.default_rng(0), 2000
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=row_count) * 10.0 ** rng.integers(-20, 20, row_count),
            "n": rng.integers(-50, 50, row_count),
            "text": rng.choice(['say "hi"', "a;b", "two\nlines", "NA", 'a; "b"'], row_count),
            "time": pd.to_datetime(rng.integers(0, 2 * 10**9, row_count), unit="s"),
        }
    )
    path = tmp_path / "t.csv"
    frame.to_csv(path, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M:%S", index=False)
    assert to_column_lists(read_table(path).values) == to_column_lists(frame)


@pytest.mark.slow
def test_torch_is_not_imported():
    code = "import sys, deepembed_ext.analytics.files; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
