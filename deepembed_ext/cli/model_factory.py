"""Creates estimators from parsed command-line arguments."""

from argparse import Namespace
from typing import Any

import pandas as pd

from ..analytics.files import ParquetParts
from ..analytics.forecasting.forecaster import Forecaster
from ..analytics.loading import load
from ..analytics.tabular.estimators import Classifier, Regressor
from ..analytics.tabular.task_inference import infer_task

_SERIES_ARGUMENTS = ("time", "horizon", "id", "static", "future", "past")
_TABLE_ARGUMENTS = ("keep", "keep_rare_categories", "link", "outliers")
_ARCHITECTURE_ARGUMENTS = ("categorical", "quantiles", "task", "season", "frequency", "members")


def _get_training_params(args: Namespace) -> dict[str, Any]:
    """Returns the estimator parameters that apply both to a new model and to --update."""
    return {
        "time_budget": args.time_budget,
        "epochs": args.epochs,
        "device": args.device,
        "checkpoint": args.checkpoint,
        "random_state": args.seed,
        "keep_totals": args.keep_totals,
        "progress": False if args.quiet else None,
    }


def _get_estimator_params(args: Namespace) -> dict[str, Any]:
    return _get_training_params(args) | {
        "categorical": args.categorical,
        "case_sensitive": args.case_sensitive,
        "allow_unknown": getattr(args, "allow_unknown", False),
        "members": args.members,
        "network": args.network,
    }


def load_model_for_update(args: Namespace) -> Classifier | Regressor | Forecaster:
    """Loads the model that --update names. Its architecture and columns cannot be changed."""
    conflicts = [
        name
        for name in (*_ARCHITECTURE_ARGUMENTS, *_TABLE_ARGUMENTS, *_SERIES_ARGUMENTS)
        if getattr(args, name)
    ]
    if args.network != "auto":
        conflicts.append("network")
    if args.case_sensitive is not None:
        conflicts.append("case-sensitive")
    if conflicts:
        raise ValueError(
            f"--{conflicts[0].replace('_', '-')} cannot be changed by --update: "
            "omit it, or fit a new model"
        )
    # None means that the flag was omitted, except for progress, where it means "on a terminal".
    overrides = {
        name: value
        for name, value in _get_training_params(args).items()
        if value is not None or name == "progress"
    }
    model = load(args.update)
    if args.missing and isinstance(model, Forecaster):
        overrides["missing"] = args.missing
    return model.set_params(**overrides)


def has_series_arguments(args: Namespace) -> bool:
    """Returns whether any flag selects a Forecaster rather than a tabular model."""
    return any(getattr(args, name) for name in _SERIES_ARGUMENTS)


def create_tabular_model(
    args: Namespace, data: pd.DataFrame | ParquetParts
) -> Classifier | Regressor:
    """Creates the estimator that --task names, or else the one that suits the target in `data`."""
    if not args.target:
        raise ValueError("name the column to predict with --target")
    task = args.task or infer_task(data, args.target, has_quantiles=bool(args.quantiles))
    table_params = {"keep": args.keep, "keep_rare_categories": args.keep_rare_categories}
    regression_params = {
        name: value for name in ("quantiles", "link", "outliers") if (value := getattr(args, name))
    }
    if task == "regress":
        return Regressor(**table_params, **regression_params, **_get_estimator_params(args))
    if regression_params:
        raise ValueError(f"--{next(iter(regression_params))} needs --task regress")
    return Classifier(**table_params, **_get_estimator_params(args))


def create_forecaster(args: Namespace) -> Forecaster:
    """Creates an unfitted Forecaster."""
    if not (args.time and args.horizon and len(args.target) == 1):
        raise ValueError("time series need --time, --horizon and one --target")
    if any(getattr(args, name, None) for name in ("weight", "task", "ignore")):
        raise ValueError("--weight, --task and --ignore are not for time series")
    for name in ("groups", "eval_set", *_TABLE_ARGUMENTS):
        if getattr(args, name, None):
            raise ValueError(f"--{name.replace('_', '-')} is not for time series")
    names = ("id", "time", "static", "future", "past", "season", "frequency", "quantiles")
    series_params = {name: getattr(args, name) for name in names}
    series_params["missing"] = args.missing or "auto"
    return Forecaster(
        args.horizon, target=args.target[0], **series_params, **_get_estimator_params(args)
    )
