"""The flags of the commands that read users' tables. Nothing here imports torch or pandas."""

import argparse
from pathlib import Path
from typing import Any


def parse_positive_int(text: str) -> int:
    """Parses `text` as an integer of at least 1, for argparse."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _add_columns_argument(group: argparse._ArgumentGroup, flag: str, help_text: str) -> None:
    group.add_argument(
        flag, nargs="+", action="extend", default=[], metavar="COLUMN", help=help_text
    )


def _add_missing_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--missing",
        choices=["zero", "unknown"],
        help="the value of a time series at a time without a row",
    )


def _add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="a CSV, Parquet or Excel file")
    group = parser.add_argument_group("file format (detected by default)")
    group.add_argument("--delimiter", help="a character, or tab")
    group.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="a point or a comma")
    group.add_argument("--dates", choices=["day-first", "month-first"])
    group.add_argument("--date-format", metavar="FORMAT", help="such as %%y-%%m-%%d or %%d%%m%%Y")
    group.add_argument(
        "--keep-totals", action="store_true", help="keep rows that are sums of other rows"
    )
    group.add_argument("--encoding", help="UTF-8 by default")
    group.add_argument("--sheet", help="a name, or a number from 1")
    group.add_argument("--skip-rows", type=int, metavar="N", help="rows above the header")


def _add_model_arguments(parser: argparse.ArgumentParser, is_tabular: bool = True) -> None:
    group = parser.add_argument_group("model")
    _add_columns_argument(group, "--target", "the columns to predict")
    _add_columns_argument(group, "--categorical", "columns whose numbers are codes")
    group.add_argument(
        "--case-sensitive",
        action=argparse.BooleanOptionalAction,
        help="whether labels that differ in letter case are distinct; by default only in codes",
    )
    group.add_argument(
        "--quantiles", nargs="+", type=float, metavar="LEVEL", help="such as 0.1 0.9"
    )
    if is_tabular:
        _add_columns_argument(group, "--ignore", "columns to exclude from training")
        group.add_argument("--weight", metavar="COLUMN", help="the column of sample weights")
        group.add_argument(
            "--groups", metavar="COLUMN", help="validate on whole groups, such as patients"
        )
        _add_columns_argument(group, "--keep", "features that look like a row id or the target")
        group.add_argument(
            "--keep-rare-categories",
            action="store_true",
            help="store categories with under 3 distinct rows, which can identify individuals",
        )
        group.add_argument(
            "--link", choices=["identity", "log"], help="by default, log for a long-tailed target"
        )
        group.add_argument(
            "--outliers", choices=["drop", "keep"], help="by default, drop isolated target values"
        )
        group.add_argument(
            "--task",
            choices=["classify", "regress"],
            help="by default, classify if the target is text or has two values",
        )

    group = parser.add_argument_group("time series")
    group.add_argument("--time", metavar="COLUMN", help="dates or integers")
    group.add_argument("--horizon", type=parse_positive_int, metavar="STEPS")
    _add_columns_argument(group, "--id", "columns that identify a series")
    _add_columns_argument(group, "--static", "columns with one value for each series")
    _add_columns_argument(group, "--future", "covariates that are known in advance")
    _add_columns_argument(group, "--past", "covariates that are known only for the past")
    group.add_argument("--season", type=parse_positive_int, metavar="STEPS")
    group.add_argument(
        "--frequency", help="a pandas offset, such as h, B or SMS; by default from the data"
    )
    _add_missing_argument(group)

    group = parser.add_argument_group("training")
    group.add_argument("--members", type=parse_positive_int, metavar="N", help="the ensemble size")
    group.add_argument("--time-budget", type=float, metavar="SECONDS")
    group.add_argument("--epochs", type=float, help="by default, set by early stopping")
    group.add_argument("--network", choices=["auto", "plain"], default="auto")
    group.add_argument("--seed", type=int, default=0)
    group.add_argument("--device", help="cpu or cuda")
    group.add_argument(
        "--checkpoint", type=Path, metavar="DIR", help="save checkpoints here, and resume from them"
    )
    group.add_argument("--quiet", action="store_true", help="show no progress")


def add_table_commands(commands: "argparse._SubParsersAction[Any]") -> None:
    """Adds fit, tune, predict, forecast, backtest and explain to `commands`."""
    fit = commands.add_parser("fit", help="train a model on a table or on time series")
    _add_data_arguments(fit)
    fit.add_argument("--out", type=Path, required=True, metavar="MODEL")
    fit.add_argument("--update", type=Path, metavar="MODEL", help="continue training this model")
    fit.add_argument(
        "--eval-set", type=Path, metavar="FILE", help="validate on these rows, not on random ones"
    )
    _add_model_arguments(fit)

    tune = commands.add_parser(
        "tune", help="search for the best hyperparameters, and train with them"
    )
    _add_data_arguments(tune)
    tune.add_argument("--out", type=Path, metavar="MODEL", help="train with the best, and save")
    group = tune.add_argument_group("search", "--time-budget limits the entire search.")
    group.add_argument(
        "--trials", type=parse_positive_int, metavar="N", help="30, unless time is limited"
    )
    group.add_argument("--folds", type=parse_positive_int, default=3, metavar="N")
    group.add_argument("--metric", help="one of the metrics that fit prints")
    group.add_argument("--storage", type=Path, metavar="FILE", help="store trials here, and resume")
    _add_model_arguments(tune)

    predict = commands.add_parser("predict", help="add a saved model's predictions to a table")
    predict.add_argument("model", type=Path)
    forecast = commands.add_parser("forecast", help="train on time series, and forecast them")
    backtest = commands.add_parser("backtest", help="score forecasts from rolling cutoffs")
    _add_missing_argument(predict)
    predict.add_argument(
        "--min-history",
        type=int,
        metavar="STEPS",
        help="the history that a known time series needs; by default 21 steps or two seasons",
    )
    for parser in (predict, forecast, backtest):
        _add_data_arguments(parser)
        parser.add_argument("--out", type=Path, required=parser is not backtest, metavar="FILE")
    for parser in (predict, forecast):
        parser.add_argument(
            "--future-data",
            type=Path,
            metavar="FILE",
            help="the rows to forecast; by default, the data's last rows that have no target",
        )
    for parser in (predict, forecast, backtest):
        parser.add_argument(
            "--allow-unknown",
            action="store_true",
            help="accept a needed column that is wholly empty or unknown",
        )
    backtest.add_argument(
        "--start", required=True, metavar="TIME", help="the first time to forecast"
    )
    backtest.add_argument(
        "--step", type=parse_positive_int, help="steps between cutoffs; by default the horizon"
    )
    for parser in (forecast, backtest):
        parser.add_argument("--plot", type=Path, metavar="FILE", help="plot the first series")
        _add_model_arguments(parser, is_tabular=False)

    explain = commands.add_parser("explain", help="write a report on what a saved model learned")
    explain.add_argument("model", type=Path)
    _add_data_arguments(explain)
    explain.add_argument("--out", type=Path, required=True, metavar="REPORT", help="an HTML file")
    explain.add_argument("--of", metavar="NAME", help="the class, or the target, to explain")
    explain.add_argument(
        "--start", metavar="TIME", help="the first time at which to evaluate a Forecaster"
    )
    explain.add_argument(
        "--rows", type=parse_positive_int, default=2000, metavar="N", help="rows to sample"
    )
    explain.add_argument("--seed", type=int, default=0)
