"""Measures a file from its first bytes or its metadata, so that limits apply before reading."""

import gzip
from pathlib import Path

from .excel import count_workbook_columns
from .parquet import open_parquet
from .read import is_parquet
from .sniffing import sniff_layout
from .types import TEXT_SUFFIXES, ReadOptions, get_suffix

_HEAD_SIZE = 1 << 20


def estimate_shape(path: Path, options: ReadOptions) -> tuple[int, int]:
    """Returns the row count and the column count. A count that needs a full read is 0.

    A text file's row count is extrapolated from its first lines. Errors are left to `read_table`.
    """
    try:
        if is_parquet(path):
            dataset, _ = open_parquet(path)
            return dataset.count_rows(), len(dataset.schema)
        if get_suffix(path) in TEXT_SUFFIXES:
            return _estimate_text_shape(path, options)
        if get_suffix(path) in (".xlsx", ".xlsm"):
            return 0, count_workbook_columns(path, options)
    except (EOFError, OSError, ValueError):
        pass
    return 0, 0


def _estimate_text_shape(path: Path, options: ReadOptions) -> tuple[int, int]:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        head = file.read(_HEAD_SIZE)
    text = head.decode(options.encoding or "utf-8", "ignore")
    layout = sniff_layout(text.encode(), options)
    column_count = sum(bool(name.strip()) for name in layout.header)
    return text.count("\n") * (path.stat().st_size // len(head)), column_count
