"""Input and output of the commands that write forecasts."""

from argparse import Namespace

import pandas as pd

from .._utils.atomic_write import atomic_write
from ..analytics.core.checkpoints import delete_finished_checkpoint
from ..analytics.files import Table, write_table
from ..analytics.forecasting.forecaster import Forecaster
from ..analytics.forecasting.splitting import split_history_and_future
from .input_files import read_series_table
from .output import print_scores


def write_forecasts(
    args: Namespace, model: Forecaster, input_table: Table, forecasts: pd.DataFrame
) -> None:
    """Writes --plot and --out, the latter in the formatting of `input_table`."""
    if plot_path := getattr(args, "plot", None):
        with atomic_write(plot_path) as temporary_path:
            figure = model.plot(input_table.values, forecasts).get_figure(root=True)
            assert figure is not None
            figure.savefig(temporary_path, format=plot_path.suffix[1:].lower())
    if args.out:
        write_table(args.out, [forecasts], input_table)
        print(f"Wrote {len(forecasts):,} forecasts to {args.out}")


def run_forecast(args: Namespace, model: Forecaster) -> None:
    """Reads the data, fits `model` if it is not fitted, and writes its forecasts."""
    table, roles = read_series_table(args, model, args.data), model.get_roles()
    history, future = split_history_and_future(table.values, roles)
    if roles.future and future.empty and not args.future_data:
        raise ValueError(
            f"{roles.future} must be known for the times to forecast: add rows with an "
            "empty target for them, or pass --future-data"
        )
    if needs_fit := not model.__sklearn_is_fitted__():
        if args.future_data:
            read_series_table(args, model, args.future_data)  # report errors before training
        model.fit(history)
        print_scores(model.held_out_scores_, "held-out rows", model.BASELINE_NAME)
    if args.future_data:
        future = read_series_table(args, model, args.future_data).values
    forecasts: pd.DataFrame = model.predict(history, None if future.empty else future)
    write_forecasts(args, model, table, forecasts)
    if needs_fit:
        delete_finished_checkpoint(model.checkpoint, model.ensemble_)
    if (unused_count := len(future) - len(forecasts)) > 0:
        print(
            f"{unused_count:,} future rows are beyond horizon={model.horizon}, or at times of the "
            "day, week or year without history, and were not forecast"
        )
