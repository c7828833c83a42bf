import numpy as np
import pandas as pd
import pytest

from deepembed_ext.analytics.files import read_table
from deepembed_ext.analytics.preprocessing.column_conversion import (
    infer_column_type,
    to_dates,
    to_numbers,
)


@pytest.fixture
def read_as_csv(tmp_path):
    def read_as_csv(values):
        values.to_frame().assign(other=1).to_csv(tmp_path / "data.csv", index=False)
        return read_table(tmp_path / "data.csv").values[values.name]

    return read_as_csv


@pytest.mark.parametrize("dtype", [object, "string"])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["5%", "12.5%", None], [0.05, 0.125, np.nan]),
        (["$5", "($7)", "$1,234.50"], [5, -7, 1234.5]),
        (["1.234", "NA", " 2 "], [1.234, np.nan, 2]),
        (["1.234", "0,5"], [1234, 0.5]),
        (["12", "?", "7000"], [12, np.nan, 7000]),
        (["USD 7871.68", "-USD 5", "USD -1,000", "(USD 2)"], [7871.68, -5, -1000, -2]),
        (["12 kr", "1 234,50\u00a0kr.", "kr 7,-", "0"], [12, 1234.5, 7, 0]),
        (["R$ 1.234,56", "R$3"], [1234.56, 3]),
        (["7.5EUR", "€8", "9 €"], [7.5, 8, 9]),
        (["1 month", "36 Months", "NA"], [1, 36, np.nan]),
        (["12.5 m2", "80 m2"], [12.5, 80]),
        (["1.5e3", "2.5e2"], [1500, 250]),
    ],
)
def test_files_and_dataframes_give_the_same_numbers(read_as_csv, cells, expected, dtype):
    values = pd.Series(cells, dtype=dtype, name="x")
    assert infer_column_type(values) == "number"
    np.testing.assert_array_equal(to_numbers(values), expected)
    np.testing.assert_array_equal(read_as_csv(values), expected)


@pytest.mark.parametrize(
    ("cells", "expected_type"),
    [
        (["007", "12"], "text"),
        (["0.5"] * 97 + ["a", "b", "c"], "text"),
        (["true", "false"], "text"),
        (["Store 1", "Store 2"], "text"),
        (["CAD1001", "CAD1002"], "text"),
        ([f"{row}{seat}" for row in range(1, 30) for seat in "ABC"], "text"),
        ([f"{hour} {half}" for hour in range(1, 13) for half in ("AM", "PM")], "text"),
        (["128 GB", "512 GB", "1 TB"], "text"),
        (["2 years", "3 years", "4 years"] * 9 + ["5+ years"], "text"),
        ([f"{number} {'ABCDEFG'[number % 7]}road" for number in range(50)], "text"),
        (["31.01.2024", "NA", "-"], "date"),
    ],
)
def test_files_and_dataframes_infer_the_same_type(read_as_csv, cells, expected_type):
    values = pd.Series(cells, name="x")
    assert infer_column_type(values) == infer_column_type(read_as_csv(values)) == expected_type


def test_digit_only_text_is_numeric_in_files_and_dataframes(read_as_csv):
    values = pd.Series(["1", "-2", "30"], name="x")
    assert infer_column_type(values) == "number"
    assert read_as_csv(values).tolist() == [1, -2, 30]


def test_missing_value_markers_among_dates_become_nat():
    dates = to_dates(pd.Series(["31.01.2024", "NA", None]), day_first=False)
    assert dates[0] == pd.Timestamp("2024-01-31") and dates[1:].isna().all()


def test_a_numeric_column_accepts_booleans_and_python_float_syntax():
    values = pd.Series(["TRUE", False, "1_000", b"2.5", "nan", np.float32(0.1)])
    np.testing.assert_array_equal(to_numbers(values), [1, 0, 1000, 2.5, np.nan, 0.1])


def test_the_decimal_mark_does_not_apply_to_floats_in_a_mixed_column():
    assert to_numbers(pd.Series([1.234, "0,5"])).tolist() == [1.234, 0.5]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,234"], "'1,234' could have a decimal mark"),
        (["$1", "€2"], "'€2' is not in"),
        (["USD 1", "SEK 2"], "'SEK 2' is not in USD"),
        ([f"{number} kg" for number in range(1, 30)] + ["500 g"], "'500 g' is not in kg"),
        (["1000", "2000", "3000", "5k"], "must hold numbers, but holds '5k'"),
        (["1.5", "2.5", "3.5", "4o"], "must hold numbers, but holds '4o'"),
    ],
)
def test_invalid_numeric_text_raises_value_error(cells, message):
    values = pd.Series(cells, name="x")
    assert infer_column_type(values) == "number"
    with pytest.raises(ValueError, match=f"column 'x'.* {message}"):
        to_numbers(values)
