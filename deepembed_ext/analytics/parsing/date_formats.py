"""Parses the date, the time of day and the UTC offset of a timestamp, each from lowercase text."""

import datetime as dt
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MONTH_NUMBERS = {
    name[:length]: number
    for number, name in enumerate(_MONTH_NAMES, 1)
    for length in (3, 4, len(name))
}

# The formats describe the output of _normalize_date, which writes "jan" as "<1>". %b and %p are
# not used, because they follow the process's locale.
_MONTH_FIRST_FORMATS = {"%d-%m-%Y": "%m-%d-%Y", "%d-%m-%y": "%m-%d-%y"}  # by day-first format
# These resemble numeric codes, so they accept only years from _MIN_YEAR to _MAX_YEAR.
_CODE_LIKE_FORMATS = ("%Y%m%d", "%Y%m", "%Y", "%Y-%m", "%m-%Y", "%Ym%m", "%Y-m%m")
_DATE_FORMATS = (
    *("%Y-%m-%d", "%Y年%m月%d日", "%Y年%m月"),
    *("%d<%m>%Y", "%d<%m>%y", "<%m>%d-%Y", "<%m>%d-%y", "%Y<%m>%d", "%Y<%m>", "<%m>%Y", "<%m>'%y"),
    *_MONTH_FIRST_FORMATS,
    *_CODE_LIKE_FORMATS,
)
_TIME_FORMATS = ("%H", "%H:%M", "%H:%M:%S", "%H%M%S")
_MIN_YEAR, _MAX_YEAR = 1800, 2199
_MAX_TWO_DIGIT_YEAR = 2049
_END_OF_DAY = ("24:00", "24:00:00", "240000")

_IGNORED_WORDS = re.compile(
    r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? |(?<=\d)(?:st|nd|rd|th)|of (?=[a-z])"
)
_SEPARATOR = re.compile(r"[-/ ]|\. ?")
_NAMED_MONTH = re.compile(r"(?:(\d+)[-/.]? ?)?([a-z]{3,})\.?,?([-/.]? ?)(.*)")
_QUARTER = re.compile(r"(\d{4})[-/.]? ?q([1-4])|q([1-4])[-/.]? ?(\d{4})")
_ISO_WEEK = re.compile(r"(\d{4})-?w(\d\d)")
_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)


def _compute_signature(text: str) -> str:
    """Reduces text to its layout: both "1-2-2024" and "31-12-1999" give "00-00-0000"."""
    return re.sub(r"(?<!0)0(?!0)", "00", text.translate(_DIGITS_TO_ZERO))


def _index_by_signature(formats: Sequence[str]) -> dict[str, str]:
    return {
        _compute_signature(re.sub(r"%\w", "00", text_format.replace("%Y", "0000"))): text_format
        for text_format in formats
    }


_DATE_FORMATS_BY_SIGNATURE = _index_by_signature(_DATE_FORMATS)
_TIME_FORMATS_BY_SIGNATURE = _index_by_signature(_TIME_FORMATS)


def _group_by_format(
    texts: Sequence[str], formats_by_signature: Mapping[str, str]
) -> Iterator[tuple[str, list[int], list[str]]]:
    """Yields each applicable format, with the indices and the texts that have its layout.

    Trying every format in turn would cost milliseconds for each column that holds no dates.
    """
    indices_by_layout = defaultdict(list)
    for index, text in enumerate(texts):
        indices_by_layout[text.translate(_DIGITS_TO_ZERO)].append(index)
    indices_by_format: dict[str, list[int]] = defaultdict(list)
    for layout, indices in indices_by_layout.items():
        if text_format := formats_by_signature.get(_compute_signature(layout)):
            indices_by_format[text_format] += indices
    for text_format, indices in indices_by_format.items():
        yield text_format, indices, [texts[index] for index in indices]


def _normalize_period(text: str) -> str | None:
    """Rewrites a quarter or an ISO week as its first day, and returns None for other text."""
    if quarter := _QUARTER.fullmatch(text):
        return f"{quarter[1] or quarter[4]}-{3 * int(quarter[2] or quarter[3]) - 2}"
    if (week := _ISO_WEEK.fullmatch(text)) and _MIN_YEAR <= int(week[1]) <= _MAX_YEAR:
        with suppress(ValueError):
            return dt.date.fromisocalendar(int(week[1]), int(week[2]), 1).isoformat()
    return None


def _normalize_date(text: str) -> str:
    """Removes weekdays and ordinal suffixes, unifies separators, and numbers a named month."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)  # full-width digits
    if text.islower():  # False for text without letters
        if period := _normalize_period(text):
            return period
        text = _IGNORED_WORDS.sub("", text)
        if (match := _NAMED_MONTH.fullmatch(text)) and match[2] in _MONTH_NUMBERS:
            prefix, month_name, separator, suffix = match.groups("")
            if not prefix and separator == "-" and len(suffix) == 2:
                suffix = f"'{suffix}"  # "apr-24" is April 2024, but "apr 24" has no year
            suffix = _SEPARATOR.sub("-", suffix.replace(", ", ",")).replace(",", "-")
            return f"{prefix}<{_MONTH_NUMBERS[month_name]}>{suffix}"
    fields = _SEPARATOR.split(text.removesuffix("."))
    # With two fields, a period is a decimal mark and a space is a thousands separator.
    return "-".join(fields) if len(fields) == 3 else text.replace("/", "-")


def _parse_with_format(texts: list[str], text_format: str) -> NDArray[np.datetime64]:
    dates = pd.to_datetime(texts, format=text_format, errors="coerce", cache=False)
    if "%y" in text_format and (is_too_late := dates.year > _MAX_TWO_DIGIT_YEAR).any():
        dates = dates.where(~is_too_late, dates - pd.DateOffset(years=100))
    is_code_like = text_format in _CODE_LIKE_FORMATS
    min_year, max_year = (_MIN_YEAR, _MAX_YEAR) if is_code_like else (dt.MINYEAR, dt.MAXYEAR)
    years = dates.year.to_numpy()
    is_in_range = (years >= min_year) & (years <= max_year)
    return np.where(is_in_range, dates.to_numpy("datetime64[us]"), np.datetime64("NaT", "us"))


def parse_calendar_dates(texts: Sequence[str]) -> NDArray[np.datetime64]:
    """Returns shape [text, 2]: the date with the day first, then with the month first, or NaT."""
    dates = np.full((len(texts), 2), "NaT", "datetime64[us]")
    normalized = [_normalize_date(text) for text in texts]
    for date_format, indices, group in _group_by_format(normalized, _DATE_FORMATS_BY_SIGNATURE):
        dates[indices] = _parse_with_format(group, date_format)[:, None]
        if month_first_format := _MONTH_FIRST_FORMATS.get(date_format):
            dates[indices, 1] = _parse_with_format(group, month_first_format)
    return dates


def parse_times_of_day(texts: Sequence[str]) -> NDArray[np.timedelta64]:
    """Returns the time since midnight, or NaT. "" is midnight. A suffix "a" or "p" is AM or PM."""
    times = np.full(len(texts), "NaT", "timedelta64[us]")
    clocks = [text.rstrip("ap ") for text in texts]
    for time_format, indices, group in _group_by_format(clocks, _TIME_FORMATS_BY_SIGNATURE):
        times[indices] = _parse_with_format(group, time_format) - np.datetime64("1900-01-01")
    text_array, hour = np.array(texts, str), np.timedelta64(1, "h")
    for suffix, start_hour in (("a", 0), ("p", 12)):
        has_suffix = np.char.endswith(text_array, suffix)
        is_valid = has_suffix & (times < 13 * hour)
        times[is_valid] = times[is_valid] % (12 * hour) + start_hour * hour
        times[has_suffix & ~is_valid] = np.timedelta64("NaT", "us")
    times[text_array == ""] = 0 * hour
    times[np.isin(text_array, _END_OF_DAY)] = 24 * hour  # common in meter readings
    return times


def parse_utc_offsets(texts: Sequence[str]) -> NDArray[np.timedelta64]:
    """Returns the offset of text such as "z", "utc+1" or "-03:30". "" gives NaT."""
    offsets = np.full(len(texts), "NaT", "timedelta64[us]")
    for index, text in enumerate(texts):
        if match := re.search(r"([+-])(\d\d??):?(\d\d)?$", text):
            sign, hours, minutes = match.groups("0")
            if int(hours) < 24:
                offsets[index] = np.timedelta64(int(f"{sign}{60 * int(hours) + int(minutes)}"), "m")
        elif text:
            offsets[index] = np.timedelta64(0, "m")
    return offsets
