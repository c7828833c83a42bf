"""Finds columns of dates that have a second plausible reading, and parses an explicit format."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .errors import ParseError

_THREE_FIELDS = r"^(?P<first>\d\d)[-/. ](?P<month>\d\d?|[a-z]{3,})[-/. ](?P<last>\d\d?)\.?$"
_MONTH_AND_NUMBER = r"^(?P<month>[a-z]{3,})\.?-(?P<number>\d\d)$"
_YEAR_DIRECTIVE = re.compile(r"%[YyG]")
_MIN_MONTH_LENGTH = 28
_MIN_COMPACT_DATE_COUNT = 3


def _could_be_days(numbers: NDArray[np.int64]) -> bool:
    return bool(numbers.min() >= 1 and numbers.max() <= 31)


def _is_day_field(numbers: NDArray[np.int64], other_numbers: NDArray[np.int64]) -> bool:
    """Days are all month ends, or they span a month and vary more than the years do."""
    if numbers.min() >= _MIN_MONTH_LENGTH:
        return bool(numbers.max() == 31 and other_numbers.max() < _MIN_MONTH_LENGTH)
    varies_more = len(np.unique(numbers)) >= len(np.unique(other_numbers))
    return bool(numbers.max() >= _MIN_MONTH_LENGTH and np.ptp(numbers) >= 20 and varies_more)


def _extract_fields(dates: pa.Array, pattern: str) -> list[pa.Array] | None:
    """Returns the groups of `pattern`, unless a value with a different layout settles the order."""
    fields = pc.extract_regex(dates, pattern)
    return fields.flatten() if len(dates) and not fields.null_count else None


def check_year_position(dates: pa.Array, column: object, has_day_order: bool) -> None:
    """Raises ParseError if a two-digit field of the distinct, lowercase `dates` may be misread.

    Args:
        dates: The date part of each value.
        column: The column's name.
        has_day_order: Whether the caller gave an order of day and month, so the year is last.
    """
    if not has_day_order and (fields := _extract_fields(dates, _THREE_FIELDS)):
        first, last = (fields[index].cast(pa.int64()).to_numpy() for index in (0, 2))
        months = fields[1].to_pylist()
        if months[0].isalpha():  # spreadsheets write "01-Jan-24", so that is the default
            is_ambiguous = _is_day_field(last, first) and not _is_day_field(first, last)
        else:
            is_month = all(month.isdecimal() and int(month) <= 12 for month in months)
            is_ambiguous = is_month and not _is_day_field(first, last)
        if is_ambiguous and _could_be_days(last):
            separator = dates[0].as_py()[2]
            month = "%b" if months[0].isalpha() else "%m"
            raise ParseError(
                column,
                dates[0].as_py(),
                "could have the year first or last; write dates as 2024-01-31, or parse them with "
                f"`date_format='{separator.join(['%y', month, '%d'])}'` or "
                f"`date_format='{separator.join(['%d', month, '%y'])}'`",
            )
    if fields := _extract_fields(dates, _MONTH_AND_NUMBER):
        numbers = fields[1].cast(pa.int64()).to_numpy()
        # Monthly data has about as many years as months. Daily data has many days in each month.
        has_many_numbers = len(np.unique(numbers)) > 2 * len(fields[0].unique())
        is_month_boundary = numbers.min() >= _MIN_MONTH_LENGTH or numbers.max() <= 7
        if _could_be_days(numbers) and (has_many_numbers or is_month_boundary):
            raise ParseError(
                column,
                dates[0].as_py(),
                "could end in a day or a year; if it is a day, add the year to the dates, "
                "and otherwise parse them with `date_format='%b-%y'`",
            )


def validate_date_format(date_format: str) -> None:
    """Raises ValueError unless `date_format` is a `strptime` format with a year."""
    if not _YEAR_DIRECTIVE.search(date_format):
        raise ValueError(
            f"`date_format` needs a year, as in '%d%m%Y', but is {date_format!r}; "
            "if the dates have none, add it to them"
        )
    try:
        pd.to_datetime(["0"], format=date_format, errors="coerce")
    except (ValueError, re.error) as error:
        raise ValueError(f"`date_format` is invalid: {error}") from None


def parse_with_format(text: pd.Series, date_format: str) -> pd.Series:
    """Parses `text` with the `strptime` format `date_format`. Other values give NaT."""
    if re.fullmatch(r"(%[YymdHMS])+", date_format):
        # Without separators, the width must be exact. A spreadsheet drops one leading zero.
        width = len(date_format) + 2 * date_format.count("%Y")
        text = text.where(text.str.len().between(width - 1, width)).str.zfill(width)
    has_offset = "%z" in date_format or "%Z" in date_format
    dates = pd.to_datetime(text, format=date_format, errors="coerce", utc=has_offset)
    if "%y" in date_format:  # strptime starts two-digit years at 1969
        dates = dates.mask(dates.dt.year >= 2050, dates - pd.DateOffset(years=100))
    return dates.dt.as_unit("us")


def find_compact_format(text: pd.Series, formats: tuple[str, ...]) -> str | None:
    """Returns the first of `formats`, such as "%d%m%Y", in which all of `text` are dates."""
    if len(text) < _MIN_COMPACT_DATE_COUNT or not text.iloc[0].isdecimal():
        return None
    if not text.str.fullmatch(r"[0-9]{5,8}").all():
        return None
    for date_format in formats:
        dates = parse_with_format(text, date_format)
        # Serial numbers such as 10012001, 10012002 and so on would differ only in the year.
        if dates.dt.year.between(1900, 2099).all() and dates.dt.day_of_year.nunique() > 2:
            return date_format
    return None


def check_no_compact_dates(labels: pd.Series) -> None:
    """Raises ParseError if the distinct values of a time column could be dates such as 240131."""
    formats = ("%d%m%Y", "%m%d%Y", "%y%m%d", "%d%m%y", "%m%d%y")
    if date_format := find_compact_format(labels.iloc[:1000], formats):
        # Dates skip numbers at the end of each month, and a step counter does not.
        steps = np.diff(np.sort(labels.iloc[:1000].astype(np.int64)))
        if len(steps) <= 31 or (steps != 1).any():
            raise_compact_date_error(labels, date_format)


def raise_compact_date_error(text: pd.Series, date_format: str) -> None:
    """Raises ParseError for `text`, whose digits could be dates in `date_format`."""
    raise ParseError(
        text.name,
        text.iloc[0],
        f"could be a number or a date; parse a date with `date_format='{date_format}'`",
    )
