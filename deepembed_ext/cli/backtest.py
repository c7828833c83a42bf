"""`deepembed backtest`: rolling forecasts from a model trained on the rows before --start."""

from argparse import Namespace

from ..analytics.core.checkpoints import delete_finished_checkpoint
from .forecast_io import write_forecasts
from .input_files import parse_start_time, read_series_table
from .model_factory import create_forecaster
from .output import check_output_arguments, print_scores


def run(**options: object) -> int:
    args = Namespace(**options)
    check_output_arguments(args)
    model = create_forecaster(args)
    table = read_series_table(args, model, args.data)
    forecasts = model.create_backtest_forecasts(table.values, parse_start_time(args), args.step)
    result = forecasts.to_frame(include_actuals=True)
    write_forecasts(args, model, table, result)
    delete_finished_checkpoint(model.checkpoint, forecasts.ensemble)
    print_scores(forecasts.compute_scores(), f"{len(result):,} forecasts", model.BASELINE_NAME)
    return 0
