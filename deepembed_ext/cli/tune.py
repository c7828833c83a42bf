"""`deepembed tune`: searches for hyperparameters, and optionally saves the best model."""

from argparse import Namespace

from ..analytics.forecasting.forecaster import Forecaster
from ..analytics.forecasting.splitting import split_history_and_future
from ..analytics.tabular.estimators import Classifier, Regressor
from ..analytics.tuning.search import tune
from .input_files import read_series_table, read_tabular_data
from .model_factory import create_forecaster, create_tabular_model, has_series_arguments
from .output import check_model_output


def run(**options: object) -> int:
    """Runs the command with the parsed `options`, and returns its exit code."""
    args = Namespace(**options)
    if args.out:
        check_model_output(args.out, args.data)
        if args.storage and args.storage.resolve() == args.out.resolve():
            raise ValueError("--out and --storage must be different files")
    model: Classifier | Regressor | Forecaster
    if has_series_arguments(args):
        model = create_forecaster(args)
        frame = read_series_table(args, model, args.data).values
        data = [split_history_and_future(frame, model.get_roles())[0]]
    else:
        table = read_tabular_data(args)
        model = create_tabular_model(args, table)
        data = [table, args.target[0] if len(args.target) == 1 else args.target]
    option_names = ("trials", "time_budget", "folds", "metric", "storage", "seed", "groups")
    result = tune(
        model.set_params(time_budget=None),
        *data,
        **{name: getattr(args, name) for name in option_names},
        sample_weight=args.weight,
        refit=bool(args.out),
        progress=model.progress,
    )
    print(result.trials.to_string(na_rep="", float_format="{:.5g}".format))
    settings = ", ".join(f"{name}={value:.4g}" for name, value in result.settings.items())
    print(f"Best {result.metric}: {result.score:.5g}, with {settings}")
    if args.out:
        result.model.save(args.out)
        print(f"Saved a {type(model).__name__} to {args.out}")
    return 0
