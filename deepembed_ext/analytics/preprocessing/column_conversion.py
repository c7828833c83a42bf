"""Converts a DataFrame column of any dtype to numbers, dates or category labels."""

import datetime as dt
import unicodedata
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import infer_dtype

from ..._utils.types import Array
from ..parsing import dates as text_dates
from ..parsing.dates import parse_dates
from ..parsing.text_column import TextColumn, is_missing_marker
from ..parsing.text_format import TextFormat
from ..parsing.type_inference import ColumnType, infer_text_type
from .size_limits import check_limit

# Results of pandas' infer_dtype.
_NUMBER_DTYPES = ("integer", "floating", "mixed-integer-float", "decimal", "empty")
_DURATION_DTYPES = ("timedelta", "timedelta64")
_DATE_DTYPES = ("datetime64", "datetime", "date", "period")
_TEXT_DTYPES = ("string", "mixed", "mixed-integer")


def infer_column_type(values: pd.Series) -> ColumnType:
    """Returns the type that the dtype of `values` implies. Text follows the rule for files."""
    inferred_dtype = infer_dtype(values, skipna=True)
    if inferred_dtype == "complex":
        raise ValueError(f"column {values.name!r}: Complex data not supported")
    if inferred_dtype in _NUMBER_DTYPES or inferred_dtype in _DURATION_DTYPES:
        return "number"
    if inferred_dtype in _DATE_DTYPES:
        return "date"
    if inferred_dtype in _TEXT_DTYPES:
        return infer_text_type(to_text_column(values))
    return "text"


def has_text_dtype(values: pd.Series) -> bool:
    """Returns whether `values`, or its categories, are strings or a mix of types."""
    is_categorical = isinstance(values.dtype, pd.CategoricalDtype)
    elements = values.cat.categories if is_categorical else values
    return infer_dtype(elements, skipna=True) in _TEXT_DTYPES


def _decode_categorical(values: pd.Series) -> pd.Series:
    return values.astype(object) if isinstance(values.dtype, pd.CategoricalDtype) else values


def to_text_column(values: pd.Series) -> TextColumn:
    """Converts a column of strings, or of mixed types, to text."""
    if infer_dtype(values, skipna=True) == "string":
        return TextColumn(values.name, pa.array(values, pa.large_string(), from_pandas=True))
    label_indices, labels = to_labels(values)
    text = pa.array(labels, pa.large_string()).take(label_indices)
    native_numbers = [
        float(str(value)) if isinstance(value, float | np.floating | Decimal) else np.nan
        for value in values
    ]
    return TextColumn(values.name, text, np.array(native_numbers, np.float64))


def to_numbers(values: pd.Series, text_format: TextFormat | None = None) -> Array:
    """Converts `values` to float64, with NaN where missing and durations in seconds.

    Text is parsed as in a comma-separated file, so "5%" is 0.05 and "$5" is 5. `text_format` is
    that of the training data.
    """
    values = _decode_categorical(values)
    inferred_dtype = infer_dtype(values, skipna=True)
    if inferred_dtype in _DURATION_DTYPES:
        values = pd.to_timedelta(values).dt.total_seconds()
    elif (inferred_dtype in _DATE_DTYPES and values.notna().any()) or inferred_dtype == "complex":
        raise ValueError(f"column {values.name!r} must hold numbers, but holds {values.dtype}")
    elif inferred_dtype not in (*_NUMBER_DTYPES, "boolean"):
        return _parse_text_numbers(to_text_column(values), text_format or TextFormat())
    return values.to_numpy(np.float64, na_value=np.nan)


def _parse_text_numbers(column: TextColumn, text_format: TextFormat) -> Array:
    def parse_remaining_value(text: str) -> float:
        try:
            return parse_label_number(format_label(text))
        except ValueError:
            raise ValueError(
                f"column {column.name!r} must hold numbers, but holds {text!r}: "
                "correct it, or name the column in `categorical`"
            ) from None

    default_decimal = text_format.decimal or (None if column.contains_comma() else ".")
    numbers = column.parse_numbers(None, default_decimal, parse_remaining_value, text_format.unit)
    return numbers[column.codes]


def parse_label_number(label: str) -> float:
    """Converts `label` with float(), except that "" is NaN, "true" is 1 and "false" is 0."""
    return float({"": "nan", "true": "1", "false": "0"}.get(label, label))


def to_dates(
    values: pd.Series,
    timezone: str | None = None,
    day_first: bool | None = None,
    date_format: str | None = None,
) -> pd.DatetimeIndex:
    """Converts `values` to timestamps with microsecond resolution.

    Args:
        values: Dates, periods or text.
        timezone: The time zone to which timezone-aware values are converted.
        day_first: The field order of text whose values do not determine one.
        date_format: The `strptime` format of text that fits it.
    """
    values = _decode_categorical(values)
    inferred_dtype = infer_dtype(values, skipna=True)
    if inferred_dtype == "period":
        dates = pd.PeriodIndex(values).to_timestamp()
    elif inferred_dtype in _DATE_DTYPES:
        first_value = next(iter(values.dropna().iloc[:1]), None)
        # An object column may mix time zones, which pandas accepts only with utc=True.
        use_utc = getattr(first_value, "tzinfo", None) is not None and values.dtype == object
        dates = pd.DatetimeIndex(pd.to_datetime(values, utc=use_utc))
    else:
        label_indices, text = _to_date_labels(values)
        if day_first is not None and (inferred_day_first := infer_day_first(text)) is not None:
            day_first = inferred_day_first
        dates = pd.DatetimeIndex(parse_dates(text, day_first, date_format=date_format))
        dates = dates.take(label_indices)
    return (dates.tz_convert(timezone) if timezone and dates.tz else dates).as_unit("us")


def _to_date_labels(values: pd.Series) -> tuple[Array, pd.Series]:
    """Like `to_labels`, but missing-value markers such as "NA" become blank."""
    label_indices, labels = to_labels(values)
    is_missing = is_missing_marker(pa.array(labels, pa.large_string()))
    return label_indices, pd.Series(labels, name=values.name).mask(is_missing, "")


def infer_day_first(values: pd.Series) -> bool | None:
    """Returns whether the day precedes the month, if `values` is text that parses only one way."""
    if not has_text_dtype(values):
        return None
    return text_dates.infer_day_first(_to_date_labels(values)[1])


def get_timezone_name(dates: pd.DatetimeIndex) -> str | None:
    """Returns the time zone of `dates`, such as "Europe/Oslo" or "+01:00", or None if naive."""
    return pa.timestamp("us", dates.tz).tz


def format_label(value: object) -> str:
    """Returns the dtype-independent label of `value`: 7, 7.0 and " 7" all give "7"."""
    if isinstance(value, str):
        text = unicodedata.normalize("NFC", value.strip())
        return text.lower() if text.lower() in ("true", "false") else text
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float | np.floating | Decimal):
        return str(int(value)) if float(value).is_integer() else str(float(str(value)))
    if isinstance(value, dt.date | np.datetime64):
        return pd.Timestamp(value).isoformat().removesuffix("T00:00:00")
    return format_label(value.decode(errors="replace")) if isinstance(value, bytes) else str(value)


def to_labels(values: pd.Series) -> tuple[Array, list[str]]:
    """Returns each row's index into a list of labels, and that list. Missing values are ""."""
    try:
        codes, distinct_values = pd.factorize(values)
    except (TypeError, pa.ArrowException):  # lists and dicts are not hashable
        codes, distinct_values = pd.factorize(values.map(str, na_action="ignore"))
    check_limit("categories in a column", len(distinct_values), f"drop or group {values.name!r}")
    # tolist() would widen float32, which changes the label of a value such as 0.1.
    is_float = distinct_values.dtype.kind == "f"
    scalars = distinct_values.to_numpy() if is_float else distinct_values.tolist()
    labels = [*map(format_label, scalars), *([""] if (codes < 0).any() else [])]
    return np.where(codes < 0, len(labels) - 1, codes), labels
