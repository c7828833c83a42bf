"""`deepembed forecast`: trains a Forecaster, and writes its forecasts."""

from argparse import Namespace

from .forecast_io import run_forecast
from .model_factory import create_forecaster
from .output import check_output_arguments


def run(**options: object) -> int:
    """Runs the command with the parsed `options`, and returns its exit code."""
    args = Namespace(**options)
    check_output_arguments(args)
    run_forecast(args, create_forecaster(args))
    return 0
