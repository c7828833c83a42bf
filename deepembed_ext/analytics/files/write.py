"""Writes DataFrames to a file."""

import datetime as dt
import gzip
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pandas.api.types import infer_dtype

from ..._utils.atomic_write import atomic_write, check_writable
from ..._utils.types import StrPath
from ..parsing.dates import parse_dates
from ..parsing.errors import ParseError
from ..parsing.numbers import is_number, match_regex
from ..parsing.text_column import TextColumn
from ..parsing.type_inference import infer_text_type
from .excel import write_excel
from .header_detection import check_unique_names
from .types import PARQUET_SUFFIXES, TEXT_SUFFIXES, Table, format_cell, get_suffix

# Formatting this many rows at a time bounds the memory that a large DataFrame needs.
_ROWS_PER_BLOCK = 1 << 16


def check_output(path: StrPath) -> None:
    """Checks that `write_table` can write to `path`, so that a long computation can fail early.

    Args:
        path: The output file.

    Raises:
        ValueError: The suffix is not supported.
        OSError: The directory is missing or read-only, or `path` is a directory.
    """
    if get_suffix(Path(path)) not in (*TEXT_SUFFIXES, *PARQUET_SUFFIXES, ".xlsx"):
        raise ValueError(
            f"cannot write {path}: its name must end in .csv, .tsv or .txt (also with .gz), "
            ".parquet or .xlsx"
        )
    check_writable(path)


def write_table(path: StrPath, chunks: Iterable[pd.DataFrame], like: Table | None = None) -> None:
    """Writes DataFrames as one table. If an error occurs, `path` is left unchanged.

    Args:
        path: A .csv, .tsv or .txt file (also with .gz), a .parquet file or an .xlsx workbook.
        chunks: DataFrames with the same columns. Their indexes are not written.
        like: A table whose delimiter, decimal mark and encoding a text file takes. The default is
            comma-separated UTF-8 with a decimal point.
    """
    check_output(path)
    suffix = get_suffix(Path(path))
    with atomic_write(path) as temporary_path:
        if suffix in PARQUET_SUFFIXES:
            _write_parquet(temporary_path, _validate_chunks(chunks))
        elif suffix == ".xlsx":
            write_excel(
                temporary_path, (_restore_types(chunk, like) for chunk in _validate_chunks(chunks))
            )
        else:
            like = like or Table(pd.DataFrame(), pd.DataFrame())
            _write_text(temporary_path, _validate_chunks(chunks), suffix, like)


def _validate_chunks(chunks: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    names = None
    for chunk in chunks:
        chunk = chunk.rename(columns=str)
        names = names or list(chunk.columns)
        check_unique_names(names)
        if list(chunk.columns) != names:
            raise ValueError(f"a chunk has the columns {list(chunk.columns)}, not {names}")
        yield chunk
    if not names:
        raise ValueError("there is no table to write")


def _restore_types(chunk: pd.DataFrame, like: Table | None) -> pd.DataFrame:
    """Converts the cells of a text file `like` to numbers and dates, where that loses nothing."""
    if like is None or not like.is_text:
        return chunk
    for name in like.cells:
        if name not in chunk or infer_dtype(chunk[name]) != "string":
            continue
        column = TextColumn(name, pa.array(chunk[name], pa.large_string(), from_pandas=True))
        with suppress(ParseError):
            column_type = infer_text_type(column)
            if column_type == "date":
                values = parse_dates(chunk[name].where(column.is_present[column.codes]))
                if values.dt.tz is None and values.dt.normalize().equals(values):
                    values = values.dt.date
            elif column_type == "number" and not match_regex(column.dictionary, "%").any():
                numbers = column.parse_numbers(None, like.decimal)[column.codes]
                values = chunk[name] if column.units else pd.Series(numbers, chunk.index)
            else:
                continue
            chunk[name] = values.astype(object).where(values.notna(), chunk[name])
    return chunk


def _to_arrow(column: pd.Series, decimal: str = ".") -> pa.ChunkedArray:
    """Converts to Arrow. A column of mixed types, as a spreadsheet can have, becomes text."""
    # Arrow would truncate datetimes that follow a date, and convert TRUE to 1.
    cell_types = set(map(type, column.dropna())) if column.dtype == object else set()
    if cell_types == {dt.date, dt.datetime}:
        return _to_arrow(pd.to_datetime(column))
    if len(cell_types) < 2 or cell_types == {int, float}:
        with suppress(pa.ArrowException, OverflowError):
            array = pa.table([pa.array(column, from_pandas=True)], ["cells"])[0]
            if pa.types.is_dictionary(array.type):
                return array.cast(array.type.value_type)
            return array.cast(pa.string()) if pa.types.is_null(array.type) else array
    return _format_cells(column, decimal)


def _format_cells(column: pd.Series, decimal: str) -> pa.ChunkedArray:
    cells = zip(column.astype(object), column.isna(), strict=True)
    texts = [None if is_missing else format_cell(cell, decimal) for cell, is_missing in cells]
    return pa.chunked_array([texts], "str")


def _write_parquet(path: Path, chunks: Iterator[pd.DataFrame]) -> None:
    tables = (pa.table({name: _to_arrow(chunk[name]) for name in chunk}) for chunk in chunks)
    first_table = next(tables)
    with pq.ParquetWriter(path, first_table.schema) as writer:
        for table in chain([first_table], tables):
            writer.write_table(table.cast(first_table.schema))


def _write_text(path: Path, chunks: Iterator[pd.DataFrame], suffix: str, like: Table) -> None:
    delimiter = "\t" if suffix.startswith(".tsv") else like.delimiter
    with (
        gzip.open(path, "wt", compresslevel=3, encoding=like.encoding, newline="")
        if suffix.endswith(".gz")
        else path.open("w", encoding=like.encoding, newline="")
    ) as file:
        for chunk_index, chunk in enumerate(chunks):
            if chunk_index == 0:
                file.write(
                    _format_lines([_escape_formulas(pa.array([name])) for name in chunk], delimiter)
                )
            for start in range(0, len(chunk), _ROWS_PER_BLOCK):
                block = chunk.iloc[start : start + _ROWS_PER_BLOCK]
                columns = [_format_column(block[name], like.decimal) for name in block]
                file.write(_format_lines(columns, delimiter))


def _format_column(column: pd.Series, decimal: str) -> pa.Array:
    array = _to_arrow(column, decimal)
    arrow_type = array.type
    if (
        pa.types.is_nested(arrow_type)
        or pa.types.is_duration(arrow_type)
        or pa.types.is_binary(arrow_type)
    ):
        array = _format_cells(column, decimal)
    text = array.cast(pa.string()).combine_chunks()
    if pa.types.is_floating(arrow_type) or pa.types.is_decimal(arrow_type):
        return pc.replace_substring(text, ".", decimal)
    if pa.types.is_timestamp(arrow_type) or pa.types.is_time(arrow_type):
        text = pc.replace_substring_regex(text, r"\.0+($|[Z+-])", r"\1")
        is_date_only = pc.all(pc.ends_with(text, " 00:00:00")).as_py()
        return pc.utf8_slice_codeunits(text, 0, 10) if is_date_only else text
    return text if pa.types.is_integer(arrow_type) else _escape_formulas(text)


def _escape_formulas(text: pa.Array) -> pa.Array:
    """Prefixes an apostrophe to text that a spreadsheet would evaluate. A lone dash is safe."""
    is_formula = match_regex(text, r"^\s*(?:[=@]|[+-]+\s*[^\s+-])")
    if not is_formula.any():
        return text
    is_formula = is_formula & ~is_number(pc.utf8_trim_whitespace(text))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)


def _format_lines(columns: list[pa.Array], delimiter: str) -> str:
    """Arrow's own writer quotes every text cell, and pandas' is several times slower."""
    cells = []
    for text in columns:
        text = text.fill_null("")
        # A row of one empty cell is quoted, to distinguish it from a blank line.
        needs_quotes = match_regex(
            text, f'["\r\n{re.escape(delimiter)}]' + "|^$" * (len(columns) == 1)
        )
        if needs_quotes.any():
            quoted = pc.binary_join_element_wise(
                '"', pc.replace_substring(text, '"', '""'), '"', ""
            )
            text = pc.if_else(needs_quotes, quoted, text)
        cells.append(text)
    return "\n".join(pc.binary_join_element_wise(*cells, delimiter).to_pylist()) + "\n"
