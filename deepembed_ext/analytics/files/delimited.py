"""Reads CSV and other delimited text with Arrow."""

import codecs
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from .header_detection import HEADER_HINT, find_body
from .sniffing import FileLayout, sniff_layout
from .types import RawTable, ReadOptions

_QUOTED_CELL = rb'"[^"]*(?:""[^"]*)*"'


def read_delimited(path: Path, options: ReadOptions) -> RawTable:
    """Reads every column of the file at `path` as text."""
    encoding = options.encoding or "utf-8"
    data = _read_as_utf8(path, encoding)
    if data.startswith(codecs.BOM_UTF8):
        data = data.removeprefix(codecs.BOM_UTF8)
        encoding = "utf-8-sig" if encoding == "utf-8" else encoding
    layout = sniff_layout(data, options)
    data = _strip_quote_padding(data[layout.body_offset :], layout.delimiter)
    body = _Body(data, layout)
    column_indices, row_indices = find_body(layout.header, body.table.columns, body.format_location)
    table = body.table.select(list(column_indices.values())).rename_columns(list(column_indices))
    if len(row_indices) < len(table):
        table = table.take(row_indices)
    return RawTable(
        table.to_pandas(),
        lambda row_index: body.format_location(int(row_indices[row_index])),
        dict(zip(column_indices, table.columns, strict=True)),
        delimiter=layout.delimiter,
        encoding=encoding,
    )


def _read_as_utf8(path: Path, encoding: str) -> bytes:
    data = path.read_bytes()
    if path.suffix.lower() == ".gz":
        try:
            with pa.input_stream(pa.py_buffer(data), compression="gzip") as stream:
                data = stream.read()
        except OSError as error:
            raise ValueError(f"it is not a complete gzip file ({error})") from None
    try:
        data = data.decode(encoding).encode()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"line {line} is not {encoding} text; save the file as UTF-8, or pass `encoding` "
            "(Excel on Windows writes cp1252 or utf-16)"
        ) from None
    if b"\0" in data:
        raise ValueError(f"it has NUL bytes, so it is corrupt or not {encoding}; check `encoding`")
    return data


def _strip_quote_padding(data: bytes, delimiter: str) -> bytes:
    """Removes spaces around quoted cells: Arrow recognizes a quote only as a cell's first byte."""
    if delimiter == " " or b'"' not in data:
        return data
    if f'{delimiter} "'.encode() not in data and b'  "' not in data:
        return data
    cell_start = rb"(?<![^%b\r\n])" % re.escape(delimiter.encode())
    return re.sub(cell_start + rb" *(%b) *" % _QUOTED_CELL, rb"\1", data)


def _check_quotes(data: bytes, layout: FileLayout, last_line: int | None = None) -> None:
    """Raises if a quoted cell is not closed at its end, which Arrow accepts without an error."""
    terminators = re.escape(layout.delimiter.encode()) + rb"\r\n"
    valid_cell = rb'(?:%b|(?!")[^%b]*+)(?:[%b]|\Z)' % (_QUOTED_CELL, terminators, terminators)
    valid_prefix = re.match(rb"(?:%b)*+" % valid_cell, data)
    if valid_prefix is None or valid_prefix.end() == len(data):
        return
    line = layout.body_line + len(re.findall(rb"\r\n?|\n", valid_prefix[0]))
    if last_line is None or line <= last_line:
        raise ValueError(
            f"line {line} is badly quoted; close the quotation mark at the end of the cell, "
            'or write one that is part of a value as "" within quotes'
        ) from None


class _Body:
    """The rows below the header as an Arrow table of text, with their line numbers."""

    def __init__(self, data: bytes, layout: FileLayout) -> None:
        self._layout = layout
        # Rows with the wrong cell count, which the table omits. Blank ones are not errors.
        self._skipped_row_indices: list[int] = []
        self._first_ragged_row: pyarrow.csv.InvalidRow | None = None
        try:
            self.table = self._read_table(data)
        except pa.ArrowInvalid:
            _check_quotes(data, layout)
            raise
        if (row := self._first_ragged_row) is not None:
            preceding_row_count = row.number - 1 - len(self._skipped_row_indices)
            line = layout.body_line + row.number - 1 + self._count_line_breaks(preceding_row_count)
            _check_quotes(data, layout, line)
            raise ValueError(
                f"line {line} has {row.actual_columns} cells where {layout.column_count} are "
                f"expected: {row.text[:60]!r}; correct or remove it, or pass `delimiter` if "
                f"{layout.delimiter!r} is not the delimiter ({HEADER_HINT})"
            )
        # An unclosed quotation mark merges the following rows into one multiline cell.
        if b'"' in data and self._count_line_breaks(len(self.table)):
            _check_quotes(data, layout)

    def format_location(self, row_index: int) -> str:
        # The number of table rows that precede each skipped row.
        skip_positions = self._skipped_row_indices - np.arange(len(self._skipped_row_indices))
        skipped_count = np.searchsorted(skip_positions, row_index, "right")
        line_offset = row_index + skipped_count + self._count_line_breaks(row_index)
        return f"line {self._layout.body_line + line_offset}"

    def _read_table(self, data: bytes) -> pa.Table:
        names = [str(index) for index in range(self._layout.column_count)]
        return pyarrow.csv.read_csv(
            pa.BufferReader(data or b"\n"),
            # Arrow reports row numbers only when it uses a single thread.
            pyarrow.csv.ReadOptions(use_threads=False, block_size=1 << 24, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=self._layout.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=self._record_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )

    def _record_invalid_row(self, row: pyarrow.csv.InvalidRow) -> str:
        """Always skips the row, because a ragged row's line number depends on the rows above it."""
        if self._first_ragged_row is None:
            if row.text.replace(self._layout.delimiter, "").strip():
                self._first_ragged_row = row
            else:
                self._skipped_row_indices.append(row.number - 1)
        return "skip"

    def _count_line_breaks(self, row_count: int) -> int:
        """Counts the line breaks inside the cells of the first `row_count` rows."""
        counts = (pc.count_substring(column[:row_count], "\n") for column in self.table.columns)
        return sum(pc.sum(count).as_py() or 0 for count in counts)
