"""Reads the input files that the command-line arguments name."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from ..analytics.files import (
    ColumnType,
    ParquetParts,
    ReadOptions,
    Table,
    is_parquet,
    parse_dates,
    read_table,
)
from ..analytics.forecasting.forecaster import Forecaster
from ..analytics.parsing.text_format import TextFormat, get_text_formats
from ..analytics.preprocessing.column_conversion import infer_column_type
from ..analytics.preprocessing.dataframes import match_columns, require_columns, to_name_list
from ..analytics.preprocessing.file_limits import check_file_size
from ..analytics.tabular.estimators import Classifier, Regressor

# The name of the index column that pandas writes.
_INDEX_COLUMN = "Unnamed: 0"


def _get_day_first(args: Namespace) -> bool | None:
    return None if args.dates is None else args.dates == "day-first"


def parse_start_time(args: Namespace) -> str | pd.Timestamp | None:
    """Parses --start as --dates or --date-format says. Without them, the model parses it."""
    if args.start is None or (args.dates is None and args.date_format is None):
        return args.start
    return parse_dates(
        pd.Series([args.start], name="--start"), _get_day_first(args), date_format=args.date_format
    )[0]


def select_input_columns(model: Classifier | Regressor) -> list[str]:
    """A model that was fitted on an array matches by position, so it needs every column."""
    required_names = set(model.encoder_.schema.required_columns) if model.is_named_ else None
    return [name for name in model.columns_ if not required_names or name in required_names]


def select_text_columns(column_types: Mapping[str, ColumnType]) -> list[str]:
    """Returns the names of the columns of type "text"."""
    return [name for name, column_type in column_types.items() if column_type == "text"]


def open_parquet_input(
    args: Namespace, excluded_columns: list[str], text_columns: list[str], names: list[str]
) -> ParquetParts:
    """Opens the data file for reading in chunks. `text_columns` are never parsed as dates."""
    if args.decimal:
        raise ValueError("--decimal is not for Parquet, whose columns keep their types")
    return ParquetParts(
        args.data, excluded_columns, _get_day_first(args), text_columns, names, args.date_format
    )


def read_input_table(
    args: Namespace,
    path: Path,
    column_types: Mapping[str, ColumnType | None],
    default_type: ColumnType | None = None,
    text_formats: Mapping[str, TextFormat] | None = None,
    series_columns: Sequence[str] = (),
) -> Table:
    """Reads `path` with the file options in `args`. A type of None is inferred."""
    options = _get_read_options(args)
    check_file_size(path, options, None)
    return read_table(
        path,
        column_types,
        options,
        others=default_type,
        text_formats=text_formats,
        series_columns=series_columns,
    )


def _get_read_options(args: Namespace) -> ReadOptions:
    return ReadOptions(
        delimiter=args.delimiter,
        decimal=args.decimal,
        day_first=_get_day_first(args),
        encoding=args.encoding,
        sheet=args.sheet,
        skip_rows=args.skip_rows,
        date_format=args.date_format,
        keep_totals=args.keep_totals,
    )


def read_tabular_data(
    args: Namespace,
    fitted_types: Mapping[str, ColumnType] | None = None,
    text_formats: Mapping[str, TextFormat] | None = None,
) -> pd.DataFrame | ParquetParts:
    """Reads a tabular model's training data. `fitted_types` are those of the model to update."""
    fitted_types = fitted_types or {}
    named_columns = [*args.target, *args.ignore, *args.categorical, *args.keep]
    named_columns += filter(None, [args.weight, args.groups])
    excluded_columns = [*args.ignore, *([] if _INDEX_COLUMN in named_columns else [_INDEX_COLUMN])]
    if not fitted_types:
        unused_names = {*args.target, *args.ignore, *filter(None, [args.weight, args.groups])}
        check_file_size(args.data, _get_read_options(args), len(unused_names))
    if is_parquet(args.data):
        header = pd.DataFrame(columns=ParquetParts(args.data).column_names)
        require_columns(match_columns(header, named_columns), named_columns, str(args.data))
        text_columns = [*args.categorical, *select_text_columns(fitted_types)]
        return open_parquet_input(
            args, excluded_columns, text_columns, [*named_columns, *fitted_types]
        )
    column_types: dict[str, ColumnType | None] = dict.fromkeys(named_columns)
    column_types |= dict.fromkeys([*args.categorical, *args.ignore], "text")
    if args.task == "regress":
        column_types |= dict.fromkeys(args.target, "number")
    frame = read_input_table(
        args, args.data, {**column_types, **fitted_types}, None, text_formats
    ).values
    require_columns(frame, named_columns, str(args.data))
    return frame.drop(columns=excluded_columns, errors="ignore")


def read_eval_data(
    args: Namespace, training_data: pd.DataFrame | ParquetParts
) -> pd.DataFrame | ParquetParts:
    """Reads --eval-set, with the column types of `training_data`."""
    column_types: dict[str, ColumnType] = {}
    text_formats = None
    if isinstance(training_data, pd.DataFrame):
        text_formats = get_text_formats(training_data)
        column_types = {name: infer_column_type(training_data[name]) for name in training_data}
    overrides: dict[str, object] = {
        "data": args.eval_set,
        "ignore": [],
        "weight": None,
        "groups": None,
    }
    return read_tabular_data(Namespace(**vars(args) | overrides), column_types, text_formats)


def read_series_table(args: Namespace, model: Forecaster, path: Path) -> Table:
    """Reads `path` with a fitted model's column types, or infers those of the columns in use."""
    series_columns = [model.time, *to_name_list(model.id)]
    if hasattr(model, "ensemble_"):
        return read_input_table(
            args, path, model.get_column_types(), "text", model.text_formats_, series_columns
        )
    inferred_columns = [model.time, *model.static, *model.future, *model.past]
    column_types: dict[str, ColumnType | None] = dict.fromkeys(inferred_columns)
    column_types |= dict.fromkeys([*model.id, *model.categorical], "text")
    column_types[model.target] = "number"
    return read_input_table(args, path, column_types, "text", None, series_columns)
