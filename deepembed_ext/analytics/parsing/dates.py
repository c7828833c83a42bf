"""Parses a column of text as dates.

Without a format, pandas guesses the order of day and month for each value. Here the whole column,
or the caller, determines one order.
"""

import datetime as dt
import re
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .date_ambiguity import (
    check_year_position,
    find_compact_format,
    parse_with_format,
    raise_compact_date_error,
    validate_date_format,
)
from .date_formats import parse_calendar_dates, parse_times_of_day, parse_utc_offsets
from .errors import ParseError

_TIMESTAMP_PATTERN = (
    r"^(?P<date>.*?)(?:(?:t|,? (?:at )?)"
    r"(?P<clock>\d\d?:\d\d(?::[0-5]\d)?|\d\d? ?[ap]\.?m\.?|\d{4}[0-5]\d)"
    r"(?:[.,](?P<fraction>\d+))? ?(?:(?P<meridiem>[ap])\.?m\.?)?"
    r" ?(?P<offset>z|utc|gmt|(?:utc|gmt)?[+-]\d\d?(?::?[0-5]\d)?)?)?$"
)
# Years, months such as 202401 and versions such as 1.2.10 are never inferred to be dates.
_NUMBER_OR_VERSION = re.compile(r"\d{4}|\d{6}|\d\.\d\d?\.\d\d|\d\d\.\d\.\d\d")
_YEAR_LAST_FORMATS = ("%d%m%Y", "%m%d%Y")
_SAMPLE_SIZE = 100
_MIN_DATE_FRACTION = 0.75


def parse_dates(
    text: pd.Series, day_first: bool | None = None, *, date_format: str | None = None
) -> pd.Series:
    """Parses text such as "2024-01-31", "31.01.24 14:30", "Jan 2024", "Q1 2024" or "2024-W05".

    Args:
        text: The strings to parse. Null and blank values become NaT.
        day_first: Whether "01/02/2024" is 1 February. If None, the other values determine it.
        date_format: A `strptime` format, such as "%y-%m-%d". It applies if `text` is written in
            it, so that one format can be given for a file whose other dates are ISO 8601.

    Returns:
        A datetime64[us] Series with the index and name of `text`. Values that share one UTC offset
        keep it as their time zone; values with different offsets are converted to UTC.

    Raises:
        ValueError: A value is not a date, or the order of the fields is ambiguous or mixed.
    """
    codes, distinct_values = pd.factorize(text)
    values = pc.utf8_trim_whitespace(pa.array(distinct_values.astype(str), pa.large_string()))
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    values = pc.if_else(pc.equal(values, ""), None, values)
    if date_format is not None:
        validate_date_format(date_format)
        distinct_text = values.to_pandas()
        if is_written_in(distinct_text, date_format):
            parsed = parse_with_format(distinct_text, date_format)
            for value in distinct_text[parsed.isna()].dropna()[:1]:
                raise ParseError(text.name, value, f"does not fit `date_format={date_format!r}`")
            return pd.Series(parsed.array.take(codes, allow_fill=True), text.index, name=text.name)
    try:
        # ISO 8601 without an offset is the common case, and Arrow parses it directly.
        dates = pd.DatetimeIndex(values.cast(pa.timestamp("us")).to_pandas())
    except pa.ArrowInvalid:
        indices = pc.index_in(values, values.drop_null()).fill_null(-1).to_numpy()
        codes = np.concatenate([indices, [-1]])[codes]
        dates = _parse_timestamps(values.drop_null(), text.name, day_first)
    return pd.Series(dates.array.take(codes, allow_fill=True), text.index, name=text.name)


def infer_day_first(text: pd.Series) -> bool | None:
    """Returns whether the day precedes the month, if the values of `text` determine that."""
    if not text.str.contains(r"^\s*(?:[^\W\d]+\.?,? )?\d\d?[-/. ]+\d").any():
        return None
    values = pa.array(text.dropna().str.strip(), pa.large_string())
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    dates = _split_timestamps(values.filter(pc.not_equal(values, ""))).field("date").unique()
    try:
        check_year_position(dates, text.name, has_day_order=False)
    except ParseError:
        return None
    fails_day_first, fails_month_first = np.isnat(parse_calendar_dates(dates.to_pylist())).any(0)
    return None if fails_day_first == fails_month_first else bool(fails_month_first)


def _sample_values(text: pd.Series) -> pd.Series:
    non_null = text.dropna()
    sample = non_null.iloc[:: len(non_null) // _SAMPLE_SIZE + 1].astype(str).str.strip()
    return sample[sample != ""]


def is_written_in(text: pd.Series, date_format: str) -> bool:
    """Returns whether 75% of a sample of the non-blank values fit the format `date_format`."""
    dates = parse_with_format(_sample_values(text), date_format)
    return bool(dates.notna().mean() >= _MIN_DATE_FRACTION)


def looks_like_dates(text: pd.Series, date_format: str | None = None) -> bool:
    """Returns whether 75% of a sample of the non-blank values are dates, in either field order."""
    sample = _sample_values(text)
    if sample.empty:
        return False
    if date_format and is_written_in(sample, date_format):
        return True
    if find_compact_format(sample, _YEAR_LAST_FORMATS):
        return True  # so that parsing asks for the format
    date_texts = _split_timestamps(pa.array(sample.tolist())).field("date").to_pylist()
    candidates = [date for date in date_texts if not _NUMBER_OR_VERSION.fullmatch(date)]
    date_count = (~np.isnat(parse_calendar_dates(candidates))).any(axis=1).sum()
    # Eight-digit values are numbers, unless every one of them is a valid date.
    min_fraction = 1 if sample.str.isdigit().all() else _MIN_DATE_FRACTION
    return bool(date_count >= min_fraction * len(sample))


def _split_timestamps(values: pa.Array) -> pa.StructArray:
    normalized = pc.replace_substring_regex(pc.utf8_lower(values), r"[\s\p{Z}]+", " ")
    return pc.extract_regex(normalized, _TIMESTAMP_PATTERN)


def _parse_distinct[Scalar: np.generic](
    texts: pa.Array, parse: Callable[[Sequence[str]], NDArray[Scalar]]
) -> NDArray[Scalar]:
    encoded = texts.dictionary_encode()
    return parse(encoded.dictionary.to_pylist()).take(encoded.indices.to_numpy(), axis=0)


def _parse_timestamps(values: pa.Array, column: object, day_first: bool | None) -> pd.DatetimeIndex:
    """Parses date, time and offset separately, because each has few distinct values."""
    fields = _split_timestamps(values)

    def check_values(is_invalid: NDArray[np.bool_], problem: str) -> None:
        if is_invalid.any():
            raise ParseError(column, values[int(is_invalid.argmax())].as_py(), problem)

    sample = _sample_values(values[: 10 * _SAMPLE_SIZE].to_pandas().rename(column))
    if compact_format := find_compact_format(sample, _YEAR_LAST_FORMATS):
        raise_compact_date_error(sample, compact_format)
    day_first_dates, month_first_dates = _parse_distinct(
        fields.field("date"), parse_calendar_dates
    ).T
    clocks = pc.binary_join_element_wise(
        pc.ascii_rtrim(fields.field("clock"), "m."),
        fields.field("meridiem"),
        pa.scalar("", values.type),
    )
    times = _parse_distinct(clocks, parse_times_of_day)
    is_not_day_first, is_not_month_first = np.isnat(day_first_dates), np.isnat(month_first_dates)
    check_values(
        (is_not_day_first & is_not_month_first) | np.isnat(times),
        "is not a date; write it as 2024-01-31 or 2024-01-31 14:30, leave the cell empty, "
        "or parse it with `date_format`",
    )
    check_year_position(fields.field("date").unique(), column, day_first is not None)
    if day_first is None:
        is_unambiguous = is_not_day_first | is_not_month_first
        if not is_unambiguous.any():
            check_values(
                day_first_dates != month_first_dates,
                "could have the day or the month first; write dates as 2024-01-31, "
                "or parse them with `day_first=True` or `day_first=False`",
            )
        deciding_index = int(is_unambiguous.argmax())
        day_first = bool(is_not_month_first[deciding_index])
        reason = f"{values[deciding_index].as_py()!r} does"
    else:
        reason = "`day_first` or the model's training data requires"
    dates = day_first_dates if day_first else month_first_dates
    check_values(
        np.isnat(dates),
        f"does not have the {'day' if day_first else 'month'} first, as {reason}; "
        "use one order throughout",
    )

    fraction_digits = pc.utf8_slice_codeunits(pc.utf8_rpad(fields.field("fraction"), 6, "0"), 0, 6)
    microseconds = fraction_digits.cast(pa.int64()).to_numpy().astype("timedelta64[us]")
    local_times = pd.DatetimeIndex(dates + times + microseconds)
    offsets = _parse_distinct(fields.field("offset"), parse_utc_offsets)
    if np.isnat(offsets).all():
        return local_times
    check_values(np.isnat(offsets), "lacks a valid UTC offset, which other values have; add one")
    timezone = dt.timezone(offsets[0].item()) if (offsets == offsets[0]).all() else "UTC"
    return (local_times - offsets).tz_localize("UTC").tz_convert(timezone)
