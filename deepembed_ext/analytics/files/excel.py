"""Reads and writes workbooks. The Excel libraries are imported only when one is used."""

import datetime as dt
import io
import math
import re
import zipfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa

from .header_detection import SAMPLE_ROW_COUNT, find_body, find_header
from .types import RawTable, ReadOptions, format_cell

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

_MAX_ROWS, _MAX_COLUMNS, _MAX_CHARACTERS = 1_048_576, 16_384, 32_767
# Excel reads "_x0041_" as "A", unless its first underscore is itself escaped.
_ESCAPE_START = re.compile(r"_(?=x[0-9A-Fa-f]{4}_)")


def read_excel(path: Path, options: ReadOptions) -> RawTable:
    """Reads one sheet of the workbook at `path`."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with path.open("rb") as file:
            sheet = _select_sheet(CalamineWorkbook.from_filelike(file), options.sheet)
        rows = sheet.to_python(skip_empty_area=False)
    except CalamineError as error:
        raise ValueError(f"it is not a readable Excel workbook ({error})") from None
    # A cell that is merged over several rows applies to each of them.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]

    skipped_count = options.skip_rows or 0
    sample = [list(map(format_cell, row)) for row in rows[skipped_count:][:SAMPLE_ROW_COUNT]]
    header_index = find_header(sample, options.skip_rows)
    header, body_start = sample[header_index], skipped_count + header_index + 1
    columns = [
        [_normalize_cell(row[index]) for row in rows[body_start:]] for index in range(len(header))
    ]
    texts = [pa.chunked_array([map(format_cell, column)], pa.large_string()) for column in columns]

    def format_location(body_row_index: int) -> str:
        return f"row {body_start + body_row_index + 1}"

    column_indices, row_indices = find_body(header, texts, format_location)
    cells = pd.DataFrame(
        {name: pd.Series(columns[index], dtype=object) for name, index in column_indices.items()}
    )
    cells = cells.take(row_indices).reset_index(drop=True)
    return RawTable(
        cells,
        lambda row_index: format_location(int(row_indices[row_index])),
        {name: texts[index].take(row_indices) for name, index in column_indices.items()},
        native_numbers={
            name: np.array(
                [cell if type(cell) in (int, float) else np.nan for cell in cells[name]], float
            )
            for name in column_indices
        },
    )


def count_workbook_columns(path: Path, options: ReadOptions) -> int:
    """Returns the most filled cells in the first rows of a workbook's only sheet, or else 0.

    Calamine would load the whole sheet first.
    """
    with suppress(zipfile.BadZipFile, zlib.error), zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if re.fullmatch(r"xl/worksheets/[^/]+", name)]
        if len(names) == 1 and not options.skip_rows:
            with archive.open(names[0]) as sheet:
                rows = sheet.read(1 << 21).split(b"</row>")
            return max(row.count(b"</c>") for row in rows)
    return 0


def _select_sheet(workbook: "CalamineWorkbook", requested: str | int | None) -> "CalamineSheet":
    from python_calamine import SheetVisibleEnum

    names = workbook.sheet_names
    load_sheet = partial(workbook.get_sheet_by_name, load_merged_cells=True)
    if requested is not None:
        names_by_number = {str(number): name for number, name in enumerate(names, 1)}
        name = str(requested) if requested in names else names_by_number.get(str(requested))
        if name is None:
            raise ValueError(f"it has no sheet {requested!r}, only {', '.join(map(repr, names))}")
        return load_sheet(name)
    visible_sheets = [
        load_sheet(metadata.name)
        for metadata in workbook.sheets_metadata
        if metadata.visible == SheetVisibleEnum.Visible
    ]
    filled_sheets = [sheet for sheet in visible_sheets if sheet.height]
    # A sheet with a single row or column, such as a cover page, is used only if it has to be.
    tables = [sheet for sheet in filled_sheets if min(sheet.height, sheet.width) > 1]
    tables = tables or filled_sheets
    if not tables:
        raise ValueError("there is no table in it")
    if len(tables) > 1:
        table_names = ", ".join(repr(sheet.name) for sheet in tables)
        raise ValueError(f"it has several sheets ({table_names}); choose one with `sheet`")
    return tables[0]


def _normalize_cell(cell: object) -> object:
    """Restores integers, which Excel stores as floats, and maps an empty cell to None."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**63:
        return int(cell)
    return None if cell == "" else cell


def write_excel(path: Path, chunks: Iterable[pd.DataFrame]) -> None:
    """Writes `chunks` to `path` as one sheet."""
    # Imported here because it is slow to load.
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("Sheet1")

    def to_cell(value: object) -> object:
        if isinstance(value, np.generic):
            value = value.item()
        if not _is_representable(value):
            text = format_cell(value)
            if len(text) > _MAX_CHARACTERS or ILLEGAL_CHARACTERS_RE.search(text):
                raise ValueError(
                    f"{text[:60]!r} is too long for Excel or holds a control character; "
                    "write .csv or .parquet instead"
                )
            text = _ESCAPE_START.sub("_x005F_", text)
            # openpyxl would interpret these as a formula or an error value.
            if text.startswith(("=", "#")):
                cell = WriteOnlyCell(sheet, text)
                cell.data_type, cell.quotePrefix = "s", True
                return cell
            return text
        return value

    # Every cell is checked before openpyxl opens its temporary file, which an error would leak.
    rows: list[list[object]] = []
    for chunk in chunks:
        rows = rows or [[to_cell(name) for name in chunk.columns]]
        if len(rows) + len(chunk) > _MAX_ROWS or chunk.shape[1] > _MAX_COLUMNS:
            raise ValueError(
                f"a sheet holds {_MAX_ROWS:,} rows and {_MAX_COLUMNS:,} columns at most; "
                "write .csv or .parquet instead"
            )
        # Converted through text, so that float32's 0.1 does not show as 0.100000001490116.
        if float32_names := list(chunk.select_dtypes("float32")):
            chunk = chunk.astype(dict.fromkeys(float32_names, str))
            chunk = chunk.astype(dict.fromkeys(float32_names, float))
        for name, times in chunk.select_dtypes("datetime").items():
            if times.dt.normalize().equals(times):
                chunk = chunk.assign(**{str(name): times.dt.date})
        values = chunk.astype(object).where(chunk.notna(), None).to_numpy()
        rows += ([to_cell(value) for value in row] for row in values)
    try:
        for row in rows:
            sheet.append(row)
        sheet.close()
    except OSError:
        # The sheet has two nested generators, which would print tracebacks when collected.
        for _ in range(2):
            with suppress(Exception):
                sheet.close()
        raise
    workbook.save(archive := io.BytesIO())  # and so would a ZipFile that failed to write
    path.write_bytes(archive.getbuffer())


def _is_representable(value: object) -> bool:
    """Excel stores at most 15 digits, and no time zone or date before 1900."""
    if isinstance(value, int):
        return abs(value) < 10**15
    if isinstance(value, float | Decimal):
        return math.isfinite(value)
    if isinstance(value, dt.date | dt.time):
        return getattr(value, "tzinfo", None) is None and getattr(value, "year", 1900) >= 1900
    return value is None or isinstance(value, dt.timedelta)
