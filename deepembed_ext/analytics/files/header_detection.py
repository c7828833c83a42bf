"""Finds the table in a grid of text: its header, its columns and its rows."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..parsing.dates import looks_like_dates
from ..parsing.numbers import is_number
from .types import LocationFormatter

# The number of leading rows from which the header and the delimiter are detected.
SAMPLE_ROW_COUNT = 200
HEADER_HINT = "if titles come before the header, pass `skip_rows`"


def find_header(rows: Sequence[Sequence[str]], skip_rows: int | None) -> int:
    """Returns the header's index in `rows`, the first rows after any `skip_rows`."""
    filled_columns = [[index for index, cell in enumerate(row) if cell.strip()] for row in rows]
    row_indices = [index for index, columns in enumerate(filled_columns) if columns]
    if not row_indices:
        raise ValueError("there is no table" + (" after `skip_rows`" if skip_rows else " in it"))
    if skip_rows is not None:
        return row_indices[0]
    fill_counts = Counter(index for columns in filled_columns for index in columns)
    table_width = sum(count > 1 for count in fill_counts.values())

    def is_title(row_index: int, following: list[int]) -> bool:
        columns = filled_columns[row_index]
        # A header may lack only its first cell: pandas leaves its index column unnamed.
        if not following or (columns == filled_columns[following[0]][1:] and columns[0] == 1):
            return False
        if len(columns) < table_width and len(columns) <= max(2, table_width / 2):
            return True
        # A wide row is a title if a blank row, a row of names and rows of values follow it.
        return (
            following[0] > row_index + 1
            and len(filled_columns[following[0]]) >= max(len(columns), 2)
            and not _has_number_or_date(rows[following[0]])
            and len(following) > 1
            and all(_has_number_or_date(rows[index]) for index in following[1:10])
        )

    title_count = 0
    while is_title(row_indices[title_count], row_indices[title_count + 1 :]):
        title_count += 1
    header_index = row_indices[title_count]
    if title_count:
        title_indices, body_indices = row_indices[:title_count], row_indices[title_count + 1 :]
        is_confirmed = not _has_number_or_date(rows[header_index]) and (
            all(len(filled_columns[index]) == 1 for index in title_indices)
            or header_index > title_indices[-1] + 1
            or any(_has_number_or_date(rows[index]) for index in body_indices[:2])
        )
        if not is_confirmed:
            # The first row remains the header, and rows that do not match it raise later.
            return row_indices[0]
    if any(re.fullmatch(r"-?\d+[.,]\d+", cell.strip()) for cell in rows[header_index]):
        raise ValueError(
            "the first row holds numbers where column names belong; "
            f"add a header, or pass `skip_rows={header_index}` if these are the names"
        )
    return header_index


def _has_number_or_date(row: Sequence[str]) -> bool:
    cells = [cell.strip() for cell in row]
    return bool(is_number(pa.array(cells, pa.string())).any()) or any(
        looks_like_dates(pd.Series([cell])) for cell in cells if re.search(r"\d\d", cell)
    )


def check_unique_names(names: Sequence[str]) -> None:
    """Raises ValueError if a column name occurs twice in `names`."""
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} columns are named {name!r}; rename or remove the others")


def find_body(
    header: Sequence[str], columns: Sequence[pa.ChunkedArray], format_location: LocationFormatter
) -> tuple[dict[str, int], NDArray[np.intp]]:
    """Returns the index of each of the table's columns by name, and its non-blank row indices."""
    named_columns: list[tuple[str, int]] = []
    is_row_filled = np.zeros(len(columns[0]), bool)
    repeats_header = np.ones(len(is_row_filled), bool)
    for column_index, column in enumerate(columns):
        name = " ".join(header[column_index].split()) if column_index < len(header) else ""
        text = pc.utf8_trim_whitespace(column).fill_null("")
        is_filled = np.asarray(pc.not_equal(text, ""))
        if not name and not is_filled.any():
            continue
        if not name and named_columns:
            row_index = int(is_filled.argmax())
            raise ValueError(
                f"{format_location(row_index)}: {text[row_index].as_py()[:60]!r} is in column "
                f"{column_index + 1}, which has no name; name the column or correct the row "
                f"({HEADER_HINT})"
            )
        named_columns.append((name or f"Unnamed: {column_index}", column_index))
        is_row_filled |= is_filled
        repeats_header &= np.asarray(pc.equal(text, name))
    check_unique_names([name for name, _ in named_columns])
    row_indices = np.flatnonzero(is_row_filled)
    if not len(row_indices):
        raise ValueError("there are no rows below the header")
    last_row_index = int(row_indices[-1])
    if len(named_columns) == 1:
        # In a table of one column, a blank row is a missing value.
        return dict(named_columns), np.arange(last_row_index + 1)
    if repeats_header.any():
        location = format_location(int(repeats_header.argmax()))
        raise ValueError(f"{location} repeats the header; remove it")
    return dict(named_columns), row_indices
