"""Kraus et al.'s table 5 and figures 6 and 7: day-ahead sales of the Rossmann stores.

    python examples/sales_forecasting.py --data DIR [--out DIR] [--quick]

DIR contains Kaggle's "Rossmann Store Sales" files: train.csv saved as rossmann_sales.csv.gz (or
.csv), and store.csv saved as rossmann_stores.csv. --quick takes the first 30 stores.
"""

import sys
from functools import partial
from pathlib import Path

import pandas as pd
from matplotlib.ticker import StrMethodFormatter

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))  # for examples.support

import deepembed_ext as de
from deepembed_ext.bench.measure import retain_freed_memory
from examples.support import data
from examples.support.arguments import parse_args
from examples.support.kraus.model_comparison import FOREST, MODELS, PROPOSED, ForecastComparison
from examples.support.kraus.scoring import print_scores

UNSOLD_COST, UNMET_COST = 0.5, 1.0
ARMA_ORDER = 49  # with the moving average, the paper's 50 parameters
TRAIN_FRACTIONS = (0.003, 0.01, 0.03, 0.1)
UNFUSED = "The same in PyTorch"


def compute_errors_by_size(comparison: ForecastComparison) -> pd.DataFrame:
    """Returns test MSE by training set size, for random subsets and then the full set."""
    samples, actual = comparison.inputs.samples, comparison.test["Sales"].to_numpy()
    errors: dict[str, dict[int, float]] = {FOREST: {}, PROPOSED: {}}
    for name, model_errors in errors.items():
        for fraction in TRAIN_FRACTIONS:
            subset = samples.subsample(max(50, round(fraction * len(samples.train))))
            model_errors[len(subset.train)] = (
                (comparison.forecast(MODELS[name], subset) - actual) ** 2
            ).mean()
        model_errors[len(samples.train)] = ((comparison.predictions[name] - actual) ** 2).mean()
    return pd.DataFrame(errors).rename_axis("Training samples")


def save_figures(
    comparison: ForecastComparison, errors: pd.DataFrame, output_directory: Path
) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    ax = errors.plot(logx=True, marker="o", ylabel="Test MSE", figsize=(6.4, 4))
    ax.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    ax.figure.savefig(output_directory / "sales_by_training_size.png", dpi=100, bbox_inches="tight")

    explanation = de.explain(
        comparison.forecaster, comparison.task.table, start=comparison.task.start
    )
    ax = explanation.embedding_map("Store").plot()
    ax.figure.savefig(output_directory / "sales_store_map.png", dpi=100, bbox_inches="tight")


def main() -> None:
    args = parse_args(__doc__)
    task = data.load_sales(args.data)
    if args.quick:
        task.table = task.table[task.table["Store"].isin(task.table["Store"].unique()[:30])]

    comparison = ForecastComparison(task, args.quick)
    comparison.run(ARMA_ORDER)
    run_unfused = partial(MODELS[PROPOSED], unfused=True)
    comparison.run_model(UNFUSED, comparison.forecast, run_unfused, comparison.inputs.samples)
    scores = comparison.compute_scores(over=UNSOLD_COST, under=UNMET_COST)
    print_scores(f"{len(comparison.test):,} test days. p is against '{PROPOSED}'.", scores)
    print("Published MSE: mean 9,979,310, default DNN 1,348,398, deep-embedded 1,055,439.")
    speed_up = scores["seconds"][UNFUSED] / scores["seconds"][PROPOSED]
    print(f"The deep-embedded LSTM was {speed_up:.1f}x as fast as in PyTorch.")

    errors = compute_errors_by_size(comparison)
    print_scores("Test MSE by the size of the training set", errors)
    if args.out:
        save_figures(comparison, errors, args.out)


if __name__ == "__main__":
    retain_freed_memory()  # the malloc settings under which PyTorch is fastest
    main()
