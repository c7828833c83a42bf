"""`deepembed fit`: trains a model, or continues training one, and saves it."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from ..analytics.files import ParquetParts
from ..analytics.forecasting.forecaster import Forecaster
from ..analytics.forecasting.splitting import split_history_and_future
from ..analytics.tabular.estimators import Regressor
from .column_report import print_column_report
from .input_files import read_eval_data, read_series_table, read_tabular_data
from .model_factory import (
    create_forecaster,
    create_tabular_model,
    has_series_arguments,
    load_model_for_update,
)
from .output import check_model_output, print_scores


@contextmanager
def _join_process_group(args: Namespace) -> Iterator[bool]:
    """Joins the process group if torchrun started several processes, and yields whether it did."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield False
        return
    if args.device == "cuda":
        args.device = f"cuda:{os.environ['LOCAL_RANK']}"
    dist.init_process_group("nccl" if str(args.device).startswith("cuda") else "gloo")
    try:
        yield True
    finally:
        dist.destroy_process_group()


def run(**options: object) -> int:
    """Runs the command with the parsed `options`, and returns its exit code."""
    args = Namespace(**options)
    check_model_output(args.out, args.data, args.eval_set)
    with _join_process_group(args) as is_distributed:
        model = load_model_for_update(args) if args.update else None
        if isinstance(model, Forecaster) or (model is None and has_series_arguments(args)):
            model = model or create_forecaster(args)
            table = read_series_table(args, model, args.data)
            file_columns = list(table.values)
            history, _ = split_history_and_future(table.values, model.get_roles())
            model.set_params(distributed=is_distributed).partial_fit(history)
        else:
            args.target = args.target or (model.target_names_ if model else [])
            fitted_state = (model.get_column_types(), model.text_formats_) if model else ()
            data = read_tabular_data(args, *fitted_state)
            file_columns = data.column_names if isinstance(data, ParquetParts) else list(data)
            file_columns = [*file_columns, *args.ignore]
            model = model or create_tabular_model(args, data)
            target = args.target[0] if len(args.target) == 1 else args.target
            model.set_params(distributed=is_distributed)
            eval_set = (read_eval_data(args, data), target) if args.eval_set else None
            model.partial_fit(
                data, target, sample_weight=args.weight, groups=args.groups, eval_set=eval_set
            )
        if not is_distributed or dist.get_rank() == 0:
            model.save(args.out)
            if isinstance(model, Regressor) and (outlier_count := model.target_.outlier_count):
                print(f"Dropped {outlier_count:,} rows with an outlying target (see --outliers)")
            print_scores(model.held_out_scores_, "held-out rows", model.BASELINE_NAME)
            print_column_report(model, file_columns)
            print(f"Saved a {type(model).__name__} to {args.out}")
    return 0
