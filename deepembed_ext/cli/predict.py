"""`deepembed predict`: applies a saved model to a file."""

from argparse import Namespace
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from ..analytics.files import ColumnType, Table, is_parquet, write_table
from ..analytics.forecasting.forecaster import Forecaster
from ..analytics.loading import load
from ..analytics.preprocessing.column_coverage import ColumnCoverage
from ..analytics.preprocessing.dataframes import require_columns
from ..analytics.tabular.estimators import Classifier, Regressor
from .error_messages import format_error
from .forecast_io import run_forecast
from .input_files import (
    open_parquet_input,
    read_input_table,
    select_input_columns,
    select_text_columns,
)
from .output import check_output_arguments, print_scores

# Only the first rows are scored, so that memory stays bounded.
_MAX_SCORED_ROWS = 200_000


def run(**options: object) -> int:
    """Runs the command with the parsed `options`, and returns its exit code."""
    args = Namespace(**options)
    check_output_arguments(args)
    model = load(args.model)
    model.set_params(
        allow_unknown=args.allow_unknown or model.allow_unknown, keep_totals=args.keep_totals
    )
    if isinstance(model, Forecaster):
        model.set_params(missing=args.missing or model.missing)
        if args.min_history is not None:
            model.set_params(min_history=args.min_history)
        run_forecast(args, model)
    else:
        _print_prediction_scores(args, model, _write_predictions(args, model))
    return 0


def _predict_columns(
    model: Classifier | Regressor, features: pd.DataFrame, coverage: ColumnCoverage
) -> pd.DataFrame:
    chunks = model.encode_rows(features, coverage)
    predictions = np.concatenate([model.predict_encoded(columns) for columns in chunks])
    if isinstance(model, Classifier):
        columns = {"prediction": model.classes_[predictions.argmax(1)]}
        for class_index, label in enumerate(model.classes_):
            columns[f"probability_{label}"] = predictions[:, class_index]
        return pd.DataFrame(columns)
    suffixes = [f"_{name}" for name in model.target_names_] if predictions.shape[1] > 1 else [""]
    output_names = ["prediction", *model.target_.quantiles.column_names]
    return pd.DataFrame(
        {
            name + suffix: predictions[:, target_index, output_index]
            for target_index, suffix in enumerate(suffixes)
            for output_index, name in enumerate(output_names)
        }
    )


def _write_predictions(args: Namespace, model: Classifier | Regressor) -> pd.DataFrame:
    """Writes the input's cells with the predictions appended, and returns the rows to score."""
    column_types = {
        name: model.encoder_.schema.column_types[name] for name in select_input_columns(model)
    }
    target_types: dict[str, ColumnType] = dict.fromkeys(model.target_names_, "text")
    tables: Iterable[Table]
    if is_parquet(args.data):
        text_columns, names = select_text_columns(column_types), [*column_types, *target_types]
        tables = parquet_input = open_parquet_input(args, [], text_columns, names)
        input_table, row_count = None, parquet_input.row_count
    else:
        input_table = read_input_table(
            args, args.data, target_types | column_types, "text", model.text_formats_
        )
        tables, row_count = [input_table], len(input_table.values)
    scored_chunks: list[pd.DataFrame] = []
    coverage = ColumnCoverage(model.encoder_.schema, reports_all=True)

    def generate_chunks() -> Iterator[pd.DataFrame]:
        with tqdm(total=row_count, unit="row", unit_scale=True, disable=None, delay=1) as progress:
            for table in tables:
                require_columns(table.values, column_types, str(args.data))
                predictions = _predict_columns(model, table.values[list(column_types)], coverage)
                if duplicates := [name for name in predictions if name in table.cells]:
                    raise ValueError(
                        f"{args.data} already has a column {duplicates[0]!r}: rename it"
                    )
                if (remaining_count := _MAX_SCORED_ROWS - sum(map(len, scored_chunks))) > 0:
                    scored_chunks.append(table.values.iloc[:remaining_count])
                yield pd.concat([table.cells, predictions], axis=1)
                progress.update(len(table.values))
        if not model.allow_unknown:
            coverage.check_columns()

    write_table(args.out, generate_chunks(), input_table)
    print(f"Wrote {row_count:,} predictions to {args.out}")
    return pd.concat(scored_chunks)


def _print_prediction_scores(
    args: Namespace, model: Classifier | Regressor, frame: pd.DataFrame
) -> None:
    """Scores `frame` if it has the targets. An invalid target does not fail the command."""
    target_names = model.target_names_
    if not set(target_names) <= set(frame):
        return
    try:
        if isinstance(model, Regressor) and not is_parquet(args.data):
            # The targets were read as text, so that an invalid one could not prevent prediction.
            table = read_input_table(
                args, args.data, dict.fromkeys(target_names, "number"), "text", model.text_formats_
            )
            frame[target_names] = table.values[target_names].iloc[: len(frame)]
        frame = frame.dropna(subset=target_names)
        model.set_params(allow_unknown=True)  # already reported
        scores = model.scores(frame[select_input_columns(model)], frame[target_names])
        print_scores(scores, f"{len(frame):,} rows with a target", model.BASELINE_NAME)
    except ValueError as error:
        print(f"Not scored: {format_error(error)}")
