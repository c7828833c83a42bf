"""The options and results of the file readers."""

import datetime as dt
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from ..parsing.date_ambiguity import validate_date_format
from ..parsing.type_inference import ColumnType

TEXT_SUFFIXES = [suffix + gzip for suffix in (".csv", ".tsv", ".txt") for gzip in ("", ".gz")]
PARQUET_SUFFIXES = [".parquet", ".pq"]
EXCEL_SUFFIXES = [".xlsx", ".xlsm", ".xls"]

# Maps a column name to its requested type, or to None if the type is to be inferred.
type ColumnTypeLookup = Callable[[str], ColumnType | None]
# Maps a row index to its location in the file, such as "line 7".
type LocationFormatter = Callable[[int], str]


@dataclass(frozen=True)
class ReadOptions:
    """Resolves ambiguities in a file. An option that is None is detected from the file.

    Attributes:
        delimiter: One ASCII character, or "tab".
        decimal: The decimal mark, "." or ",".
        day_first: Whether "01/02/2024" is 1 February.
        encoding: A text encoding, such as "cp1252". None is UTF-8.
        sheet: A workbook sheet's name, or its number counted from 1.
        skip_rows: The number of rows above the header.
        date_format: A `strptime` format, such as "%y-%m-%d", for the columns that fit it.
        keep_totals: Whether to keep rows that are sums of other rows.
    """

    delimiter: str | None = None
    decimal: str | None = None
    day_first: bool | None = None
    encoding: str | None = None
    sheet: str | int | None = None
    skip_rows: int | None = None
    date_format: str | None = None
    keep_totals: bool = False

    def __post_init__(self) -> None:
        # A tab is hard to type in a shell.
        if self.delimiter in ("tab", r"\t"):
            object.__setattr__(self, "delimiter", "\t")
        delimiter = self.delimiter
        if delimiter is not None and (
            len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0'
        ):
            raise ValueError(
                f"`delimiter` must be 'tab' or a character like ';', not {delimiter!r}"
            )
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"`decimal` must be '.' or ',', not {self.decimal!r}")
        if self.skip_rows is not None and self.skip_rows < 0:
            raise ValueError(f"`skip_rows` must be 0 or more, not {self.skip_rows}")
        if self.date_format is not None:
            validate_date_format(self.date_format)
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(
                f"`encoding` must be a name like cp1252 or utf-16, not {self.encoding!r}"
            ) from None


@dataclass(frozen=True, eq=False)
class Table:
    """A file's rows, and the text format that `write_table(like=table)` reproduces.

    Attributes:
        values: The typed columns.
        cells: The same rows and columns, as they are written in the file.
        delimiter: The file's delimiter, or "," if it is not a text file.
        decimal: The file's decimal mark, or "." if it is not a text file.
        encoding: The file's text encoding.
        dropped_rows: The locations, such as "line 7", of the rows of totals that were dropped.
        is_text: Whether the file is a text file, which stores no types.
    """

    values: pd.DataFrame
    cells: pd.DataFrame
    delimiter: str = ","
    decimal: str = "."
    encoding: str = "utf-8"
    dropped_rows: tuple[str, ...] = ()
    is_text: bool = False


@dataclass
class RawTable:
    """A file's columns before type conversion."""

    cells: pd.DataFrame
    format_location: LocationFormatter
    # Each column is either text that remains to be parsed, or typed by the file format.
    text_columns: dict[str, pa.ChunkedArray]
    typed_columns: dict[str, pd.Series] = field(default_factory=dict)
    # The cells of text_columns that the file stores as numbers, with NaN for the others.
    native_numbers: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    delimiter: str | None = None
    encoding: str = "utf-8"

    def drop_rows(self, row_indices: NDArray[np.intp]) -> "RawTable":
        """Returns a copy without `row_indices`. The other rows keep their locations."""
        rows = np.delete(np.arange(len(self.cells)), row_indices)
        return replace(
            self,
            cells=self.cells.take(rows).reset_index(drop=True),
            format_location=lambda row_index: self.format_location(int(rows[row_index])),
            text_columns={name: text.take(rows) for name, text in self.text_columns.items()},
            typed_columns={
                name: values.take(rows).reset_index(drop=True)
                for name, values in self.typed_columns.items()
            },
            native_numbers={name: values[rows] for name, values in self.native_numbers.items()},
        )


def get_suffix(path: Path) -> str:
    """Returns the lowercase suffix of `path`, such as ".csv" or ".csv.gz"."""
    suffix_count = 2 if path.suffix.lower() == ".gz" else 1
    return "".join(path.suffixes[-suffix_count:]).lower()


def format_cell(cell: object, decimal: str = ".") -> str:
    """Formats a spreadsheet cell as it would appear in a CSV file with the mark `decimal`."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return str(cell).replace(".", decimal)
    if isinstance(cell, dt.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return "" if cell is None else str(cell)
