"""Reads a file as a typed table."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
from pandas.api.types import infer_dtype

from ..._utils.data_warning import DataWarning
from ..._utils.types import StrPath
from ..parsing.dates import looks_like_dates
from ..parsing.labels import match_names
from ..parsing.text_format import TextFormat, attach_text_formats, get_text_formats
from ..parsing.type_inference import ColumnType
from .conversion import convert_table
from .delimited import read_delimited
from .excel import read_excel
from .parquet import open_parquet, read_batches, read_parquet, to_raw_table, to_series
from .types import (
    EXCEL_SUFFIXES,
    PARQUET_SUFFIXES,
    TEXT_SUFFIXES,
    ColumnTypeLookup,
    ReadOptions,
    Table,
    get_suffix,
)

_DEFAULT_OPTIONS = ReadOptions()


def read_table(
    path: StrPath,
    kinds: Mapping[str, ColumnType | None] | None = None,
    options: ReadOptions = _DEFAULT_OPTIONS,
    *,
    others: ColumnType | None = None,
    text_formats: Mapping[str, TextFormat] | None = None,
    series_columns: Sequence[str] = (),
) -> Table:
    """Reads a CSV, Parquet or Excel file into memory.

    Args:
        path: A .csv, .tsv or .txt file (also with .gz), a .parquet file or a directory of them, or
            an .xlsx, .xlsm or .xls workbook.
        kinds: Column types by name: "number", "text", "date", or None to infer the type. A name
            also matches a header in another letter case, and `values` then has that name.
        options: Resolves ambiguities, such as the decimal mark.
        others: The type of the columns that `kinds` omits. None infers them. With "text", an
            invalid value in a column that the caller does not use raises no error.
        text_formats: A model's `text_formats_`, which decide what the file leaves ambiguous.
        series_columns: The time column and the id columns of a long table. A series that is the
            sum of other series is then data, not a row of totals.

    Returns:
        The typed columns in `values`, and the cells as written in `cells`.

    Raises:
        ValueError: The file is malformed or ambiguous. The message names the location and value.
    """
    path = Path(path)
    kinds = kinds or {}

    def make_type_lookup(names: Iterable[str]) -> ColumnTypeLookup:
        renames = match_names(names, kinds)
        return lambda name: kinds.get(renames.get(name, name), others)

    with _add_path_to_errors(path):
        suffix = get_suffix(path)
        if is_parquet(path):
            raw = read_parquet(path, make_type_lookup)
        elif suffix in EXCEL_SUFFIXES:
            raw = read_excel(path, options)
        elif suffix in TEXT_SUFFIXES:
            raw = read_delimited(path, options)
        else:
            raise ValueError(
                "its name must end in .csv, .tsv or .txt (also with .gz), .parquet, .xlsx or .xls"
            )
        headers = {name: header for header, name in match_names(raw.cells, kinds).items()}
        table = convert_table(
            raw,
            make_type_lookup(raw.cells),
            options,
            {headers.get(name, name): entry for name, entry in (text_formats or {}).items()},
            [headers.get(name, name) for name in series_columns],
        )
    if locations := table.dropped_rows:
        location_list = ", ".join(locations[:5]) + ", ..." * (len(locations) > 5)
        warnings.warn(
            f"{path}: dropped rows of totals ({location_list}), "
            "which are sums of other rows; to keep them, pass `keep_totals=True`",
            DataWarning,
            stacklevel=2,
        )
    return _rename_values(table, kinds)


def _rename_values(table: Table, names: Iterable[str]) -> Table:
    """Gives the columns of `table.values` the spellings in `names`. The cells stay as written."""
    if not (renames := match_names(table.values, names)):
        return table
    values, formats = table.values.rename(columns=renames), get_text_formats(table.values)
    attach_text_formats(values, {renames.get(name, name): formats[name] for name in formats})
    return replace(table, values=values)


def is_parquet(path: StrPath) -> bool:
    """Returns whether `path` is read as Parquet: a .parquet or .pq file, or a directory."""
    return Path(path).is_dir() or get_suffix(Path(path)) in PARQUET_SUFFIXES


class ParquetParts:
    """Iterates over a Parquet dataset as Tables of bounded size, rereading it on each pass.

    Columns keep their stored types. Partition keys are text, because no chunk has all their values.

    Args:
        path: A Parquet file, or a directory of them.
        excluded_columns: Columns not to read.
        day_first: If not None, string columns that hold dates are parsed in this field order.
        text_columns: String columns that are never parsed as dates.
        expected_names: Names that replace other spellings of them in each chunk's `values`.
        date_format: If not None, string columns that fit this `strptime` format are parsed with it.

    Attributes:
        column_names: The names of the columns that are read.
        row_count: The total row count.
    """

    MAX_CHUNK_CELLS = 2_000_000

    def __init__(
        self,
        path: StrPath,
        excluded_columns: Collection[str] = (),
        day_first: bool | None = None,
        text_columns: Collection[str] = (),
        expected_names: Collection[str] = (),
        date_format: str | None = None,
    ) -> None:
        self._path, self._expected_names = Path(path), expected_names
        self._options = ReadOptions(day_first=day_first, date_format=date_format, keep_totals=True)
        with _add_path_to_errors(self._path):
            self._dataset, self._partition_keys = open_parquet(self._path)
            names = self._dataset.schema.names
            renames = match_names(names, [*excluded_columns, *text_columns, *expected_names])
        self._text_columns = [name for name in names if renames.get(name, name) in text_columns]
        self.column_names: list[str] = [
            name for name in names if renames.get(name, name) not in excluded_columns
        ]
        self.row_count: int = self._dataset.count_rows()

    def __iter__(self) -> Iterator[Table]:
        column_types: dict[str, ColumnType] = dict.fromkeys(self._partition_keys, "text")
        rows_per_chunk = self.MAX_CHUNK_CELLS // len(self.column_names) + 1
        rows_processed, options = 0, self._options
        with _add_path_to_errors(self._path):
            for chunk in read_batches(self._dataset, self.column_names, rows_per_chunk):
                if not rows_processed and (options.day_first is not None or options.date_format):
                    column_types |= dict.fromkeys(self._find_date_columns(chunk), "date")
                raw = to_raw_table(chunk, self._partition_keys, column_types.get, rows_processed)
                table = convert_table(raw, column_types.get, options, {})
                yield _rename_values(table, self._expected_names)
                rows_processed += len(chunk)

    def _find_date_columns(self, chunk: pa.Table) -> Iterator[str]:
        for name in chunk.column_names:
            if name not in self._text_columns:
                values = to_series(chunk[name])
                if infer_dtype(values) == "string" and looks_like_dates(
                    values, self._options.date_format
                ):
                    yield name


@contextmanager
def _add_path_to_errors(path: Path) -> Iterator[None]:
    if not path.exists():
        raise FileNotFoundError(f"cannot read {path}: there is no such file")
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {' '.join(str(error).splitlines())}") from None
