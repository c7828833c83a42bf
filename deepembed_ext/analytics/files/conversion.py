"""Converts a file's text columns to typed columns."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..parsing.dates import infer_day_first, is_written_in, parse_dates
from ..parsing.errors import ParseError
from ..parsing.numbers import match_regex
from ..parsing.text_column import EXACT_INTEGER_LIMIT, TextColumn
from ..parsing.text_format import TextFormat, attach_text_formats
from ..parsing.type_inference import infer_text_type
from .totals import TOTAL_WORDS, exclude_aggregate_series, find_total_rows
from .types import ColumnTypeLookup, RawTable, ReadOptions, Table

_SPREADSHEET_EPOCH = pd.Timestamp("1899-12-30")
_DATE_SAMPLE_SIZE = 5000


def convert_table(
    raw: RawTable,
    get_column_type: ColumnTypeLookup,
    options: ReadOptions,
    fitted_formats: Mapping[str, TextFormat],
    series_columns: Sequence[str] = (),
) -> Table:
    """Drops rows of totals, and converts each text column to its requested or inferred type."""
    columns = _create_text_columns(raw)
    dropped_rows: tuple[str, ...] = ()
    if not options.keep_totals:
        total_rows = _find_total_rows(raw, columns, options.decimal, series_columns)
        if len(total_rows):
            dropped_rows = tuple(map(raw.format_location, total_rows.tolist()))
            raw = raw.drop_rows(total_rows)
            columns = _create_text_columns(raw)
        _check_last_row(raw, columns)
    column_types = {
        name: get_column_type(name) or infer_text_type(column, options.date_format)
        for name, column in columns.items()
    }
    required_decimals = {
        decimal
        for name, column in columns.items()
        if column_types[name] == "number"
        for decimal in column.required_decimals
    }
    file_decimal = required_decimals.pop() if len(required_decimals) == 1 else None

    values = dict(raw.typed_columns)
    formats: dict[str, TextFormat] = {}
    for name, column in columns.items():
        fitted = fitted_formats.get(name, TextFormat())
        try:
            if column_types[name] == "text":
                values[name] = column.to_text()
            elif column_types[name] == "date":
                values[name], formats[name] = _convert_dates(column, options, fitted)
            else:
                default_decimal = file_decimal or _select_default_decimal(raw, column, fitted)
                numbers = column.parse_numbers(options.decimal, default_decimal, None, fitted.unit)
                values[name] = _convert_numbers(column, numbers)
                formats[name] = column.get_number_format(options.decimal, default_decimal)
        except ParseError as error:
            message = f"{raw.format_location(column.find_row(error.value))}, {error}"
            if get_column_type(name) is None:
                message += (
                    f"; if the column holds codes, pass `kinds={{{name!r}: 'text'}}` "
                    f"or `categorical=[{name!r}]`"
                )
            raise ValueError(message) from None

    # Semicolon-separated files come from locales that use a decimal comma.
    output_decimal = "," if raw.delimiter == ";" else "."
    if raw.delimiter:
        output_decimal = options.decimal or file_decimal or output_decimal
    frame = pd.DataFrame({name: values[name] for name in raw.cells}, copy=False)
    attach_text_formats(frame, formats)
    return Table(
        frame,
        raw.cells,
        raw.delimiter or ",",
        output_decimal,
        raw.encoding,
        dropped_rows,
        bool(raw.delimiter),
    )


def _create_text_columns(raw: RawTable) -> dict[str, TextColumn]:
    return {
        name: TextColumn(name, text, raw.native_numbers.get(name))
        for name, text in raw.text_columns.items()
    }


def _find_total_rows(
    raw: RawTable,
    columns: dict[str, TextColumn],
    decimal: str | None,
    series_columns: Sequence[str],
) -> NDArray[np.intp]:
    all_columns = [columns.get(name) or raw.typed_columns[name] for name in raw.cells]
    total_rows = find_total_rows(all_columns, decimal or ("," if raw.delimiter == ";" else "."))
    return exclude_aggregate_series(total_rows, raw.cells, series_columns)


def _check_last_row(raw: RawTable, columns: dict[str, TextColumn]) -> None:
    """A last row labeled "Total" may hold averages, or the sums of rows that were filtered out."""
    column = columns.get(raw.cells.columns[0])
    if column is None or raw.cells.shape[1] == 1:
        return
    label = column.dictionary[column.codes[-1]].as_py() or ""
    if TOTAL_WORDS.fullmatch(label.rstrip(":")) and column.find_row(label) == len(raw.cells) - 1:
        raise ValueError(
            f"{raw.format_location(len(raw.cells) - 1)} is a row of totals ({label!r}), but not "
            "the sum of the other rows; remove it, or pass `keep_totals=True`"
        )


def _select_default_decimal(raw: RawTable, column: TextColumn, fitted: TextFormat) -> str | None:
    """Returns the mark of a file without one. In a comma-separated file, 1.234 is a fraction."""
    implies_point = raw.delimiter == "," and not column.contains_comma()
    if implies_point and fitted.decimal == "," and raw.cells.shape[1] > 1:
        return None  # the file and the training data disagree
    return fitted.decimal or ("." if implies_point else None)


def _convert_dates(
    column: TextColumn, options: ReadOptions, fitted: TextFormat
) -> tuple[pd.Series, TextFormat]:
    text = pc.if_else(column.is_present, column.dictionary, None).to_pandas().rename(column.name)
    date_format = options.date_format or fitted.date_format
    if date_format and is_written_in(text, date_format):
        text_format = TextFormat(date_format=date_format)
    else:
        # A spreadsheet date that has lost its format is a serial day number, such as 45322.
        is_serial = match_regex(column.dictionary, r"^[1-6]\d{4}(?:[.,]\d+)?$")
        if is_serial.any():
            days = text[is_serial].str.replace(",", ".").astype(float)
            timestamps = _SPREADSHEET_EPOCH + pd.to_timedelta((days * 86400).round(), "s")
            text[is_serial] = timestamps.astype(str)
        day_first = options.day_first
        if day_first is None:
            # All values are examined only if a fitted order could otherwise override them.
            step = len(text) // _DATE_SAMPLE_SIZE + 1 if fitted.day_first is None else 1
            day_first = infer_day_first(text.iloc[::step])
        text_format = TextFormat(day_first=fitted.day_first if day_first is None else day_first)
    dates = parse_dates(text, text_format.day_first, date_format=text_format.date_format)
    return pd.Series(dates.array.take(column.codes)), text_format


def _convert_numbers(column: TextColumn, numbers: NDArray[np.float64]) -> pd.Series:
    """Returns int64 if every value is an integer, Int64 if some are also missing, else float64."""
    present = numbers[column.is_present]
    if not len(present) or (np.abs(present) >= EXACT_INTEGER_LIMIT).any() or (present % 1).any():
        return pd.Series(numbers[column.codes])
    integers = np.nan_to_num(numbers).astype(np.int64)[column.codes]
    missing_mask = ~column.is_present[column.codes]
    if missing_mask.any():
        return pd.Series(pd.arrays.IntegerArray(integers, missing_mask))
    return pd.Series(integers)
