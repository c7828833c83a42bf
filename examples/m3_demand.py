"""Goyal et al.'s LSTM for each monthly M3 series, against its baselines and PyTorch.

    python examples/m3_demand.py --data DIR [--quick]

DIR contains m3_monthly.csv. --quick takes every 40th series.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))  # for examples.support

import deepembed_ext as de
from deepembed_ext import metrics
from deepembed_ext.bench.measure import retain_freed_memory
from examples.support import data
from examples.support.arguments import parse_args
from examples.support.cpu_timer import CpuTimer
from examples.support.m3 import series_networks as networks
from examples.support.m3 import smoothing
from examples.support.m3.decomposition import Decomposition

LAG_COUNTS = (6, 20)  # the paper gives both
STEP_COUNT = 100
GROUP_SIZE = 32  # the PyTorch baseline is fastest with about this many series per batch
REFERENCE_METHOD = "LSTM, 6 lags"
SeriesByName = dict[str, np.ndarray]


def split_by_series(rows: pd.DataFrame, column: str) -> SeriesByName:
    return {
        name: values.to_numpy() for name, values in rows.sort_values("t").groupby("series")[column]
    }


def group_by_length(histories: SeriesByName) -> Iterator[list[str]]:
    """Yields names of equal-length series, whose networks can train together without padding."""
    by_length = defaultdict(list)
    for name, history in histories.items():
        by_length[len(history)].append(name)
    for names in by_length.values():
        yield from (names[start : start + GROUP_SIZE] for start in range(0, len(names), GROUP_SIZE))


def forecast_group(
    histories: np.ndarray, season: int, horizon: int, timer: CpuTimer
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each per-series method's forecasts. Interleaving them equalizes background load."""
    series_count = len(histories)
    with timer("STL alone"):
        decomposition = Decomposition(histories, season, horizon)
    yield "STL alone", decomposition.baseline

    for lag_count in LAG_COUNTS:
        inputs, targets = decomposition.make_windows(lag_count)
        lstm = networks.ReluLSTM(series_count, horizon)
        feed_forward = networks.FeedForward(series_count, lag_count, horizon)
        implementations = {
            "LSTM": (lstm, networks.train),
            "PyTorch LSTM": (networks.TorchReluLSTM(lstm), networks.train_with_torch),
            "feed-forward": (feed_forward, networks.train),
        }
        for method_name, (network, train) in implementations.items():
            with timer(name := f"{method_name}, {lag_count} lags"):
                train(network, inputs, targets, STEP_COUNT)
            yield name, decomposition.forecast(network, lag_count)
        # All series in the group have the same shape, so time one and scale by series_count.
        single_network = networks.TorchReluLSTM(networks.ReluLSTM(1, horizon))
        with timer(f"one by one, {lag_count} lags", weight=series_count):
            networks.train_with_torch(single_network, inputs[:, :1], targets[:, :1], STEP_COUNT)

    classical = {
        "Theta": smoothing.forecast_theta,
        "exponential smoothing": smoothing.forecast_exponential_smoothing,
    }
    for name, method in classical.items():
        with timer(name):
            forecasts = np.array([method(history, season, horizon) for history in histories])
        yield name, forecasts


def compute_scores(
    forecasts: SeriesByName, actual: SeriesByName, histories: SeriesByName, season: int
) -> pd.DataFrame:
    """Returns MAPE, sMAPE and MASE, with one row per series."""
    return pd.DataFrame(
        {
            "MAPE": 100 * np.mean(np.abs(forecasts[name] / values - 1)),
            "sMAPE": metrics.smape(values, forecasts[name]),
            "MASE": metrics.mase(values, forecasts[name], histories[name], season),
        }
        for name, values in actual.items()
    )


def main() -> None:
    args = parse_args(__doc__)
    torch.manual_seed(0)
    torch.set_num_threads(1)  # statsmodels is single-threaded
    torch.optim.Adam([torch.zeros(1)])  # triggers Adam's lazy imports before any timing
    task = data.load_m3(args.data)
    if args.quick:
        task.table = task.table[task.table["series"].isin(task.table["series"].unique()[::40])]
    is_test = task.table["t"] >= task.start
    histories, actual = (split_by_series(task.table[rows], "value") for rows in (~is_test, is_test))

    timer = CpuTimer()
    forecasts: dict[str, SeriesByName] = defaultdict(dict)
    for names in tqdm(list(group_by_length(histories)), unit="group", disable=None):
        group = np.array([histories[name] for name in names])
        for method, values in forecast_group(group, task.season, task.horizon, timer):
            forecasts[method].update(zip(names, values, strict=True))
    with timer("Forecaster"):
        forecaster = de.Forecaster(**task.get_forecaster_args(), random_state=0)
        backtest = forecaster.backtest(task.table, task.start)
    forecasts["Forecaster"] = split_by_series(backtest, "forecast")

    scores = {
        name: compute_scores(method_forecasts, actual, histories, task.season)
        for name, method_forecasts in forecasts.items()
    }
    table = pd.DataFrame({name: rows.mean() for name, rows in scores.items()}).T
    table["median MAPE"] = [rows["MAPE"].median() for rows in scores.values()]
    table["p"] = [
        metrics.paired_test(rows["sMAPE"], scores[REFERENCE_METHOD]["sMAPE"]).p_value
        for rows in scores.values()
    ]
    table["seconds"] = pd.Series(timer.seconds)
    print(f"{len(actual):,} series, on one thread. p tests sMAPE against '{REFERENCE_METHOD}'.")
    print(table.to_string(float_format="{:.3f}".format))
    print("Published MAPE: LSTM 20, feed-forward 19, exponential smoothing 21.")
    for lag_count in LAG_COUNTS:
        fused_seconds, batched_seconds, single_seconds = (
            timer.seconds[f"{method_name}, {lag_count} lags"]
            for method_name in ("LSTM", "PyTorch LSTM", "one by one")
        )
        print(
            f"{lag_count} lags: {batched_seconds / fused_seconds:.1f}x as fast as PyTorch "
            "with series batched, and "
            f"{single_seconds / fused_seconds:.1f}x as fast as PyTorch one by one "
            f"(about {single_seconds:.0f} s)."
        )


if __name__ == "__main__":
    retain_freed_memory()  # the malloc settings under which PyTorch is fastest
    main()
