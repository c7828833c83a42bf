"""Reading and writing users' CSV, Parquet and Excel files."""

from ..parsing.dates import parse_dates
from ..parsing.type_inference import ColumnType
from .read import ParquetParts, is_parquet, read_table
from .types import ReadOptions, Table
from .write import check_output, write_table

__all__ = [
    "ColumnType",
    "ParquetParts",
    "ReadOptions",
    "Table",
    "check_output",
    "is_parquet",
    "parse_dates",
    "read_table",
    "write_table",
]
