"""Detects a delimited file's delimiter, header and column count from its first rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from .header_detection import SAMPLE_ROW_COUNT, find_header
from .types import ReadOptions

# In order of preference: a comma is the likeliest to occur inside a value.
_DELIMITERS = "\t;|,"
_MIN_CONSISTENCY = 0.25
_DELIMITER_DECLARATION = re.compile(rb'"?sep=([ -~\t])"?[,;\t]*[\r\n]', re.IGNORECASE)


class FileLayout(NamedTuple):
    """The structure of a delimited file. The body is the rows below the header."""

    delimiter: str
    header: list[str]
    column_count: int
    body_line: int  # counted from 1
    body_offset: int  # in bytes


class _Sample(NamedTuple):
    delimiter: str
    rows: list[list[str]]
    end_lines: list[int]  # the line on which each row ends, counted from 1


def sniff_layout(data: bytes, options: ReadOptions) -> FileLayout:
    """Detects the layout of the UTF-8 text `data`, where `options` does not specify it."""
    declaration = _DELIMITER_DECLARATION.match(data)
    skipped_line_count = max(options.skip_rows or 0, 1 if declaration else 0)
    if delimiter := options.delimiter or (declaration[1].decode() if declaration else None):
        sample = _read_sample(data, delimiter, skipped_line_count)
    else:
        samples = {
            candidate: _read_sample(data, candidate, skipped_line_count)
            for candidate in _DELIMITERS
        }
        sample = max(samples.values(), key=_measure_consistency)
        if _measure_consistency(sample) <= _MIN_CONSISTENCY:
            sample = samples[","]

    header_index = find_header(sample.rows, options.skip_rows)
    header, header_end_line = sample.rows[header_index], sample.end_lines[header_index]
    column_count = _infer_column_count(header, sample.rows[header_index + 1 :])
    body_offset = sum(len(line.encode()) for line in islice(_iterate_lines(data), header_end_line))
    return FileLayout(sample.delimiter, header, column_count, header_end_line + 1, body_offset)


def _iterate_lines(data: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")


def _read_sample(data: bytes, delimiter: str, skipped_line_count: int) -> _Sample:
    """Uses the csv module, because Arrow cannot return rows of different lengths."""
    lines = islice(_iterate_lines(data), skipped_line_count, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
    sample = _Sample(delimiter, [], [])
    # The csv module raises on a very long cell. The rows before it are a sufficient sample.
    with suppress(csv.Error):
        for row in islice(reader, SAMPLE_ROW_COUNT):
            sample.rows.append(row)
            sample.end_lines.append(skipped_line_count + reader.line_num)
    return sample


def _count_rows_by_width(rows: list[list[str]]) -> Counter[int]:
    return Counter(len(row) for row in rows if "".join(row).strip())


def _measure_consistency(sample: _Sample) -> float:
    """Returns the largest fraction of non-blank rows that have one width of two or more cells."""
    row_counts = _count_rows_by_width(sample.rows)
    fractions = (count / row_counts.total() for width, count in row_counts.items() if width > 1)
    return max(fractions, default=0)


def _infer_column_count(header: list[str], rows: list[list[str]]) -> int:
    """Allows for trailing delimiters after either the header or the rows."""
    named_width = max(position for position, name in enumerate(header, 1) if name.strip())
    row_counts = _count_rows_by_width(rows)
    common_width = max(
        row_counts, key=lambda width: (row_counts[width], width == len(header)), default=0
    )
    return common_width if common_width >= named_width > 1 else len(header)
