"""python -m benchmarks.scale [STORES ...]

Processor time and peak memory on synthetic daily sales of 912 days. 1,115 stores are Rossmann's
size. Each workload runs in a separate process, with one network and one epoch.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import deepembed_ext as de
from deepembed_ext.cli import main as run_command

SINGLE_EPOCH_SETTINGS = {"members": 1, "epochs": 1, "random_state": 0}


def write_sales(path: Path, store_count: int) -> None:
    rng, dates = np.random.default_rng(0), pd.date_range("2013-01-01", periods=912)
    sales = pd.DataFrame(
        {"store": np.arange(store_count).repeat(912), "date": np.tile(dates, store_count)}
    )
    sales["store_type"] = pd.Categorical.from_codes(sales["store"] % 4, list("abcd"))
    sales["promo"] = rng.integers(2, size=len(sales))
    level = rng.uniform(3000, 9000, store_count)[sales["store"]]
    sales["sales"] = rng.poisson(level * (1 + 0.3 * sales["promo"] + sales["date"].dt.day / 99))
    sales.to_parquet(path)


def backtest_forecaster(path: Path) -> None:
    sales = pd.read_parquet(path)
    model = de.Forecaster(
        7, "store", "date", "sales", ["store_type"], ["promo"], **SINGLE_EPOCH_SETTINGS
    )
    model.backtest(sales, "2015-06-01")


def fit_in_memory(path: Path) -> None:
    de.Regressor(["store"], **SINGLE_EPOCH_SETTINGS).fit(pd.read_parquet(path), "sales")


def fit_streamed(path: Path) -> None:
    de.Regressor(["store"], **SINGLE_EPOCH_SETTINGS).fit(path, "sales").save(
        path.with_name("model")
    )


def predict_streamed(path: Path) -> None:
    if run_command(["predict", str(path.with_name("model")), str(path), f"--out={path}.parquet"]):
        raise SystemExit(1)


def measure_workload(workload: Callable[[Path], None], path: Path, store_count: int) -> None:
    de.load  # noqa: B018  (imports, before the clock starts)
    start_time = time.process_time()
    workload(path)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    seconds = time.process_time() - start_time
    print(
        f"{workload.__name__:20}{store_count * 912:12,} rows{seconds:8.1f} s{gigabytes:6.1f} GB",
        flush=True,
    )


def run_in_subprocess(function: Callable[..., None], *arguments: object) -> None:
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"a subprocess exited with status {process.exitcode}")


if __name__ == "__main__":
    for store_count in map(int, sys.argv[1:] or ["1115", "11150"]):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "sales.parquet"
            run_in_subprocess(write_sales, path, store_count)
            for workload in (backtest_forecaster, fit_in_memory, fit_streamed, predict_streamed):
                run_in_subprocess(measure_workload, workload, path, store_count)
