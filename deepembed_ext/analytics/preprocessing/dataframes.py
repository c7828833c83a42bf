"""Converts the DataFrames of any supported library to pandas, and back."""

from collections.abc import Iterable
from typing import Any

import narwhals.stable.v2 as nw
import pandas as pd
import pyarrow as pa
from narwhals.stable.v2.typing import IntoFrame

from ..files.parquet import to_series
from ..parsing.labels import match_names
from .size_limits import check_limit


def is_dataframe(data: object) -> bool:
    """Returns whether `data` is a pandas, Polars, Arrow or other narwhals-supported table."""
    if isinstance(data, pd.DataFrame):
        return True
    return isinstance(nw.from_native(data, pass_through=True), nw.DataFrame | nw.LazyFrame)


def _collect_frame(data: IntoFrame) -> nw.DataFrame[Any]:
    frame = nw.from_native(data)
    return frame.collect() if isinstance(frame, nw.LazyFrame) else frame


def to_pandas(data: IntoFrame | pd.DataFrame, name: str = "the data") -> pd.DataFrame:
    """Converts `data` to pandas, with string column names and a RangeIndex. Errors use `name`."""
    if not isinstance(data, pd.DataFrame):
        if not is_dataframe(data):
            raise TypeError(f"{name} must be a DataFrame, but is a {type(data).__name__}")
        data = from_arrow(_collect_frame(data).to_arrow())
    names = pd.Index([str(column) for column in data.columns], dtype=object)
    if names.has_duplicates:
        raise ValueError(f"{name} has two columns named {names[names.duplicated()][0]!r}")
    check_limit("cells in memory", data.size, "save the table as Parquet, and pass its path")
    return data.set_axis(names, axis=1).reset_index(drop=True)


def to_long_table(
    data: IntoFrame | pd.DataFrame, name: str = "the data", column_names: Iterable[str] = ()
) -> pd.DataFrame:
    """Like `to_pandas`, but named index levels, such as a series' id and time, become columns.

    Other spellings of `column_names` are renamed, as by `match_columns`.
    """
    if isinstance(data, pd.DataFrame):
        data = data.reset_index(
            [level for level in data.index.names if level and level not in data]
        )
    return match_columns(to_pandas(data, name), column_names)


def match_columns(frame: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """Renames the columns of `frame` that differ from one of `names` only in case or padding."""
    renames = match_names(frame.columns, names)
    return frame.rename(columns=renames) if renames else frame


def from_arrow(table: pa.Table | pa.RecordBatch) -> pd.DataFrame:
    """Converts `table` to pandas, keeping integer columns with nulls as integers."""
    columns = {index: to_series(column) for index, column in enumerate(table.columns)}
    return pd.DataFrame(columns, copy=False).set_axis(table.column_names, axis=1)


def convert_to_input_library(
    data: IntoFrame | pd.DataFrame, result: pd.DataFrame
) -> IntoFrame | pd.DataFrame:
    """Converts `result` to the library of `data`, keeping the Date columns of `data` as Date."""
    if isinstance(data, pd.DataFrame):
        return result
    input_frame = _collect_frame(data)
    table = pa.Table.from_pandas(result, preserve_index=False)
    frame = nw.from_arrow(table, backend=input_frame.implementation)
    input_types = dict(input_frame.schema)
    date_columns = [name for name in frame.columns if input_types.get(name) == nw.Date]
    return frame.with_columns(*(nw.col(name).cast(nw.Date) for name in date_columns)).to_native()


def require_columns(frame: pd.DataFrame, names: Iterable[str], data_name: str = "the data") -> None:
    """Raises ValueError if `frame` lacks any of `names`. The message calls it `data_name`."""
    if missing_names := [name for name in names if name not in frame.columns]:
        available_names = ", ".join(map(repr, frame.columns[:12])) + ", ..." * (frame.shape[1] > 12)
        raise ValueError(
            f"{data_name} has no column {', '.join(map(repr, missing_names))}; "
            f"it has {available_names}"
        )


def to_name_list(names: object) -> list[str]:
    """Converts `names`, which is one name, an iterable of names or None, to a list of strings."""
    if isinstance(names, str):
        return [names]
    if isinstance(names, Iterable):
        return list(map(str, names))
    if names is None:
        return []
    raise TypeError(f"expected a column name or a list of names, but got {names!r}")
