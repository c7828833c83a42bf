"""Applies the size limits to a file before it is read."""

from pathlib import Path

from ..._utils.types import StrPath
from ..files import ReadOptions, is_parquet
from ..files.shape import estimate_shape
from .size_limits import check_limit


def check_file_size(path: StrPath, options: ReadOptions, unused_column_count: int | None) -> None:
    """Raises ValueError if the file is over a limit.

    Args:
        path: The file.
        options: How to read it.
        unused_column_count: The most columns that may be other than features, or None if the
            features are selected by name, so that any number of columns is valid.
    """
    if is_parquet(path) and unused_column_count is None:
        return
    row_count, column_count = estimate_shape(Path(path), options)
    if unused_column_count is not None:
        check_limit("columns", column_count - unused_column_count, "select the columns that matter")
    if not is_parquet(path):
        check_limit("cells in memory", row_count * column_count, "save the table as Parquet")
