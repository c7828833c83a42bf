"""`deepembed explain`: writes an HTML report on a saved model."""

from argparse import Namespace
from importlib.util import find_spec

from ..analytics.explanation import explain
from ..analytics.explanation.shapley import SHAP_MISSING_MESSAGE
from ..analytics.files import ColumnType
from ..analytics.forecasting.forecaster import Forecaster
from ..analytics.loading import load
from ..analytics.preprocessing.dataframes import require_columns
from ..analytics.tabular.estimators import Regressor
from .input_files import parse_start_time, read_input_table, select_input_columns
from .output import check_output_path


def run(**options: object) -> int:
    """Runs the command with the parsed `options`, and returns its exit code."""
    args = Namespace(**options)
    check_output_path(args.out, args.data, args.model)
    if args.out.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--out must end in .html, but is {args.out}")
    model, start = load(args.model), parse_start_time(args)
    column_types = model.get_column_types()
    target_types: dict[str, ColumnType] = dict.fromkeys(
        model.target_names_ if isinstance(model, Regressor) else [], "number"
    )
    series_columns = [model.time, *model.get_roles().ids] if isinstance(model, Forecaster) else []
    all_types = column_types | target_types
    data = read_input_table(
        args, args.data, all_types, "text", model.text_formats_, series_columns
    ).values
    if isinstance(model, Forecaster):
        require_columns(data, column_types, str(args.data))
    else:
        require_columns(data, select_input_columns(model), str(args.data))
        # A model that was fitted on an array accepts no extra columns.
        target_names = [
            name for name in model.target_names_ if name in data and name not in column_types
        ]
        data = data.reindex(columns=[*column_types, *target_names])
    explanation = explain(
        model, data, start=start, output=args.of, rows=args.rows, random_state=args.seed
    )
    explanation.report(args.out)
    print(f"Wrote the report to {args.out}")
    if find_spec("shap") is None:
        print(SHAP_MISSING_MESSAGE)
    return 0
