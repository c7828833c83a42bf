"""Reads a Parquet file, or a directory of them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from ..parsing.type_inference import ColumnType
from .header_detection import check_unique_names
from .types import ColumnTypeLookup, RawTable


def read_parquet(path: Path, make_type_lookup: Callable[[list[str]], ColumnTypeLookup]) -> RawTable:
    """Reads the whole dataset at `path`."""
    dataset, partition_keys = open_parquet(path)
    get_column_type = make_type_lookup(dataset.schema.names)
    with _translate_arrow_errors():
        return to_raw_table(dataset.to_table(), partition_keys, get_column_type)


@contextmanager
def _translate_arrow_errors() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"it is not readable as Parquet ({error})") from None


def read_batches(dataset: ds.Dataset, names: list[str], batch_size: int) -> Iterator[pa.Table]:
    """Yields the rows in order, `batch_size` at a time. Arrow's scanner has unbounded readahead."""
    pending_batches: list[pa.RecordBatch] = []
    fields = [dataset.schema.field(name) for name in names]
    with _translate_arrow_errors():
        for fragment in dataset.get_fragments():
            partition_keys = ds.get_partition_keys(fragment.partition_expression)
            with pq.ParquetFile(fragment.path, buffer_size=1 << 20, pre_buffer=False) as file:
                for batch in file.iter_batches(batch_size, columns=names):
                    columns = [
                        batch[field.name].cast(field.type)
                        if field.name in batch.schema.names
                        else pa.repeat(
                            pa.scalar(partition_keys.get(field.name), field.type), len(batch)
                        )
                        for field in fields
                    ]
                    pending_batches.append(pa.record_batch(columns, names))
                    if sum(map(len, pending_batches)) >= batch_size:
                        yield pa.Table.from_batches(pending_batches)
                        pending_batches = []
    if pending_batches:
        yield pa.Table.from_batches(pending_batches)


def to_raw_table(
    table: pa.Table,
    partition_keys: list[str],
    get_column_type: ColumnTypeLookup,
    first_row_index: int = 0,
) -> RawTable:
    """Keeps each column's type, or casts it to text if another type is requested."""
    cells = table.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
    raw = RawTable(cells, lambda row_index: f"row {first_row_index + row_index + 1}", {})
    for name, column in zip(table.column_names, table.columns, strict=True):
        column_type = get_column_type(name)
        if name not in partition_keys and column_type in (None, _classify_arrow_type(column.type)):
            raw.typed_columns[name] = to_series(column)
            continue
        if pa.types.is_floating(column.type):
            column = pc.if_else(pc.is_nan(column), None, column)
            # Arrow formats a large float as 1e+10, which would not match the code 10000000000.
            with suppress(pa.ArrowInvalid):
                column = column.cast(pa.int64())
        try:
            raw.text_columns[name] = column.cast(pa.large_string())
        except pa.ArrowException:
            raise ValueError(f"column {name!r} holds {column.type}, not {column_type}") from None
    return raw


@_translate_arrow_errors()
def open_parquet(path: Path) -> tuple[ds.Dataset, list[str]]:
    """Returns the dataset, and the columns that come from directory names such as store=007."""
    fragments = list(ds.dataset(path).get_fragments())
    schemas = [fragment.physical_schema for fragment in fragments]
    if not schemas:
        raise ValueError("there are no Parquet files in it")
    check_unique_names(schemas[0].names)
    # Arrow alone would drop the columns that the first file lacks, and read 007 as 7.
    stored_schema = pa.unify_schemas(schemas, promote_options="permissive")
    # Only directories below `path` count. Polars also stores the keys in the files.
    directories = {
        os.path.dirname(os.path.relpath(fragment.path, path)): None for fragment in fragments
    }
    keys = [
        unquote(part.partition("=")[0])
        for directory in directories
        for part in Path(directory).parts
        if "=" in part
    ]
    partition_keys = [key for key in dict.fromkeys(keys) if key not in stored_schema.names]
    partition_schema = pa.schema(dict.fromkeys(partition_keys, pa.string()))
    # pandas stores the index of a filtered DataFrame under this name.
    fields = [
        field
        for field in (*stored_schema, *partition_schema)
        if not field.name.startswith("__index_level_")
    ]
    schema = pa.schema(fields)
    partitioning = ds.partitioning(partition_schema, flavor="hive") if partition_keys else None
    dataset = ds.dataset(path, schema, partitioning=partitioning)
    if not dataset.count_rows():
        raise ValueError("there are no rows in it")
    return dataset, partition_keys


def _classify_arrow_type(arrow_type: pa.DataType) -> ColumnType | None:
    if pa.types.is_dictionary(arrow_type):
        return "text" if _classify_arrow_type(arrow_type.value_type) == "text" else None
    if (
        pa.types.is_integer(arrow_type)
        or pa.types.is_floating(arrow_type)
        or pa.types.is_decimal(arrow_type)
    ):
        return "number"
    if pa.types.is_timestamp(arrow_type) or pa.types.is_date(arrow_type):
        return "date"
    return (
        "text" if pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type) else None
    )


def to_series(column: pa.Array | pa.ChunkedArray) -> pd.Series:
    """Converts to pandas. Integers with nulls stay integers, as float64 would round large codes."""
    if pa.types.is_decimal(column.type):
        # Arrow's direct cast can be off in the last digit.
        column = column.cast(pa.string()).cast(pa.float64())
    if pa.types.is_integer(column.type) and column.null_count:
        nullable_dtype = pd.UInt64Dtype() if column.type == pa.uint64() else pd.Int64Dtype()
        return column.to_pandas(types_mapper=lambda _: nullable_dtype)
    return column.to_pandas(date_as_object=False)
