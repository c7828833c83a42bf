import pandas as pd
import pytest

from deepembed_ext.analytics.parsing.dates import infer_day_first, looks_like_dates, parse_dates


def make_column(*cells, dtype=None):
    return pd.Series(cells, name="when", dtype=dtype)


TEXTS_BY_TIMESTAMP = {
    "2024-01-31": [
        *("2024-01-31", "2024/01/31", "2024-1-31", "31.01.2024", "31.01.24", "31/1/2024"),
        *("1/31/24", "31-Jan-24", "31JAN2024", "Jan 31, 2024", "31st January 2024", "20240131"),
        *("Wednesday, January 31, 2024", " 2024-01-31 ", "1/31/2024 12:00 AM", "2024年1月31日"),
        "2024-01-30 24:00",
    ],
    "2024-04-01": ["2024-04", "Apr 2024", "Apr-24", "04/2024", "2024Q2", "Q2 2024", "2024-W14"],
    "2024-01-31 14:00": [
        *("2024-01-31T14:00:00", "31.01.2024 14:00", "1/31/24 2:00:00 PM", "20240131T140000"),
        *("Jan 31, 2024, 2:00\u202fp.m.", "Jan 31, 2024 at 2pm"),
    ],
    "2024-01-31 12:30:05.25": ["31/01/2024 12:30:05,25", "1/31/2024 12:30:05.250000000 PM"],
    "1955-12-31": ["12/31/55"],
    "1950-01-31": ["31-Jan-50"],
    "2049-01-31": ["31.01.49"],
    "2020-12-28": ["2020W53"],
}


@pytest.mark.parametrize(
    ("text", "expected"),
    [(text, date) for date, texts in TEXTS_BY_TIMESTAMP.items() for text in texts],
)
def test_supported_formats(text, expected):
    assert looks_like_dates(make_column(text))
    assert parse_dates(make_column(text))[0] == pd.Timestamp(expected)


@pytest.mark.parametrize("dtype", [None, object, "category", "string"])
@pytest.mark.parametrize("first", ["2024-02-13", "13/02/2024"])
def test_missing_values_duplicates_and_index_are_preserved(first, dtype):
    text = make_column(" ", first, None, "2024-02-01 06:00", "", f" {first}", dtype=dtype)
    text.index = list("abcdef")
    expected = [None, "2024-02-13", None, "2024-02-01 06:00", None, "2024-02-13"]
    expected = pd.Series(expected, text.index, "datetime64[us]", "when")
    pd.testing.assert_series_equal(parse_dates(text), expected)


@pytest.mark.parametrize("text", [make_column(), make_column(None, None), make_column("")])
def test_a_column_without_values(text):
    assert not looks_like_dates(text)
    assert parse_dates(text).dtype == "datetime64[us]"
    assert parse_dates(text).isna().all()


def test_the_column_or_the_caller_determines_the_order():
    assert parse_dates(make_column("01/02/2024", "13/02/2024"))[0].month == 2
    assert parse_dates(make_column("01/02/2024", "02/13/2024"))[0].month == 1
    assert parse_dates(make_column("01/02/2024"), day_first=True)[0].month == 2
    assert parse_dates(make_column("01/02/2024"), day_first=False)[0].month == 1
    assert parse_dates(make_column("2024/01/02"), day_first=True)[0].month == 1
    assert parse_dates(make_column("02/02/2024"))[0].month == 2


@pytest.mark.parametrize(
    ("cells", "day_first", "message"),
    [
        (["01/01/2024", "01/02/2024", "2024-01-31"], None, "'01/02/2024' could .* `day_first="),
        (["13/01/2024", "01/13/2024"], None, "'01/13/2024' .* as '13/01/2024' does"),
        (["13/01/2024"], False, "'13/01/2024' does not have the month first"),
        (["2024-01-31", "2023-02-29"], None, "'2023-02-29' is not a date"),
        (["2024-01-31 25:00"], None, "'2024-01-31 25:00' is not a date"),
        (["2024-01-31 10:00 EST"], None, "'2024-01-31 10:00 EST' is not a date"),
        (["2024-01-31 13:00 PM"], None, "'2024-01-31 13:00 PM' is not a date"),
        (["2024-01-31 10:00:60"], None, "'2024-01-31 10:00:60' is not a date"),
        (["2024-W53"], None, "'2024-W53' is not a date"),
        (["today"], None, "'today' is not a date"),
        (["2024-01-31 10:00Z", "2024-01-31 11:00"], None, "'2024-01-31 11:00' lacks"),
    ],
)
def test_errors_name_the_column_and_the_value(cells, day_first, message):
    with pytest.raises(ValueError, match=f"column 'when': {message}"):
        parse_dates(make_column(*cells), day_first)


def test_offsets():
    across_dst = parse_dates(make_column("2024-03-31T01:00:00+01:00", "2024-03-31 03:00+0200"))
    assert across_dst.astype(str).tolist() == [
        "2024-03-31 00:00:00+00:00",
        "2024-03-31 01:00:00+00:00",
    ]
    for offset, expected in [("-03:30", "-03:30"), ("+09", "+09:00"), ("Z", "+00:00")]:
        dates = parse_dates(make_column(f"2024-01-01 00:00{offset}", None))
        assert str(dates[0]) == f"2024-01-01 00:00:00{expected}"


@pytest.mark.parametrize(
    "cells",
    [
        ["1", "2.5"],
        ["2023", "2024"],
        ["202401"],
        ["2024.01"],
        ["20240131"] * 20 + ["20240199"],
        ["Jan", "May"],
        ["A-12", "1001-01"],
        ["1.2.3", "1.10.12"],
        ["1.2.10"],
        ["10-19", "1-5"],
        ["10:30"],
        ["two\nlines"],
    ],
)
def test_codes_and_numbers_are_not_dates(cells):
    assert not looks_like_dates(make_column(*cells))


DAYS = pd.date_range("2024-01-01", periods=70)
MONTHS = pd.date_range("2019-01-01", periods=70, freq="MS")


@pytest.mark.parametrize(
    ("dates", "date_format"),
    [
        *((DAYS, text) for text in ("%y-%m-%d", "%y/%m/%d", "%y.%m.%d %H:%M", "%y-%b-%d")),
        *((DAYS, text) for text in ("%d%m%Y", "%m%d%Y")),
        (DAYS[13:20], "%y-%m-%d"),
        (MONTHS, "%y-%m-%d"),
        (MONTHS + pd.offsets.MonthEnd(), "%y/%m/%d"),
    ],
)
def test_ambiguous_dates_need_a_format(dates, date_format):
    text = make_column(*dates.strftime(date_format))
    assert looks_like_dates(text) and infer_day_first(text) is None
    with pytest.raises(ValueError, match=r"column 'when'.*`date_format="):
        parse_dates(text)
    assert parse_dates(text, date_format=date_format).tolist() == dates.tolist()


@pytest.mark.parametrize(
    ("dates", "date_format"),
    [
        *((DAYS, text) for text in ("%d-%m-%y", "%d.%m.%y", "%m/%d/%y", "%d-%b-%y")),
        *((MONTHS, text) for text in ("%b-%y", "%d-%b-%y")),
        (MONTHS + pd.offsets.MonthEnd(), "%d/%m/%y"),
    ],
)
def test_conventional_two_digit_years_need_no_format(dates, date_format):
    assert parse_dates(make_column(*dates.strftime(date_format))).tolist() == dates.tolist()


@pytest.mark.parametrize("dates", [DAYS, DAYS[::7], DAYS[:5], MONTHS[:12]])
def test_dates_without_a_year_raise_value_error(dates):
    text = make_column(*dates.strftime("%b-%d"))
    with pytest.raises(ValueError, match="a day or a year"):
        parse_dates(text)
    with pytest.raises(ValueError, match="needs a year"):
        parse_dates(text, date_format="%b-%d")


def test_a_format_applies_only_to_columns_that_are_written_in_it():
    assert parse_dates(make_column("2024-01-31"), date_format="%d%m%Y")[0].day == 31
    assert parse_dates(make_column("1022024"), date_format="%d%m%Y")[0].month == 2
    with pytest.raises(ValueError, match="'32012024' does not fit"):
        parse_dates(make_column(*DAYS.strftime("%d%m%Y"), "32012024"), date_format="%d%m%Y")
    assert not looks_like_dates(make_column(*map(str, range(10012001, 10012050))))
