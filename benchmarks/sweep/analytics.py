"""python -m benchmarks.sweep.analytics

Times the estimators, `explain` and the command line on synthetic data of random sizes. Baselines
fit different models, so each time is reported with its score. CatBoost runs if it is installed.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.inspection import permutation_importance

import deepembed_ext as de
from benchmarks.accuracy.baselines import run_catboost, run_lightgbm
from benchmarks.accuracy.tasks import Task, compute_scores, run_deepembed
from deepembed_ext.bench.report import describe_machine
from examples.support.data import SeriesTask, TableTask

from .draws import sample_log_uniform

Result = dict[str, Any]
# The pandas equivalent of `deepembed predict`.
PANDAS_SCRIPT = """
import sys, pandas as pd, deepembed_ext as de
model, rows = de.load(sys.argv[1]), pd.read_csv(sys.argv[2])
probabilities = model.predict_proba(rows)
rows = rows.assign(prediction=probabilities.argmax(1))
rows.assign(p0=probabilities[:, 0], p1=probabilities[:, 1]).to_csv(sys.argv[3])
"""


def make_table_task(row_count: int, column_count: int, cardinality: int) -> TableTask:
    """Half of the columns are categorical. A column's effect decreases with its index."""
    rng, features, logit = np.random.default_rng(0), {}, np.zeros(row_count)
    for index in range(column_count):
        if index % 2:
            features[f"x{index}"] = rng.normal(size=row_count)
            logit += np.sin(2 * features[f"x{index}"]) / (1 + index / 4)
        else:
            category_count = max(cardinality // (1 + index) ** 2, 3)
            codes = rng.zipf(1.3, row_count) % category_count
            features[f"x{index}"] = np.char.add("c", codes.astype(str))
            logit += rng.normal(size=category_count)[codes] / (1 + index / 4)
    target = pd.Series(logit + rng.logistic(size=row_count) > np.median(logit)).astype(int)
    return TableTask(pd.DataFrame(features), target, list(features)[::2])


def make_series_task(series_count: int, day_count: int) -> SeriesTask:
    rng, dates = np.random.default_rng(0), pd.date_range("2022-01-01", periods=day_count)
    frame = pd.DataFrame(
        {"id": np.arange(series_count).repeat(day_count), "day": np.tile(dates, series_count)}
    )
    frame["promo"] = rng.integers(2, size=len(frame))
    level = np.exp(
        rng.normal(5, 0.5, (series_count, 1))
        + rng.normal(0, 0.02, (series_count, day_count)).cumsum(1)
    )
    weekly_factor = 1 + 0.3 * np.sin(frame["day"].dt.day_of_week + frame["id"])
    frame["y"] = rng.poisson(level.ravel() * weekly_factor * (1 + 0.2 * frame["promo"]))
    return SeriesTask(frame, dates[day_count * 9 // 10], 1, "day", "y", "id", future=["promo"])


def time_functions(**functions: Callable[[], Any]) -> tuple[dict[str, float], dict[str, Any]]:
    seconds, results = {}, {}
    for name, run in functions.items():
        start_time = time.perf_counter()
        results[name] = run()
        seconds[name] = round(time.perf_counter() - start_time, 2)
    return seconds, results


def measure_fit(task: Task, **baselines: Callable[..., Any]) -> Result:
    seconds, results = time_functions(
        **{
            name: partial(fit_predict, task, 0)
            for name, fit_predict in {"deepembed": run_deepembed, **baselines}.items()
        }
    )
    scores = {
        name: next(iter(compute_scores(task, result).items())) for name, result in results.items()
    }
    return {
        "seconds": seconds,
        "scores": {name: f"{metric} {value:.4g}" for name, (metric, value) in scores.items()},
    }


def make_python_runner(*arguments: str | Path) -> Callable[[], Any]:
    return partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)


def measure_inference(task: TableTask) -> Iterator[tuple[str, Result]]:
    model = de.Classifier(random_state=0, epochs=1).fit(task.features, task.target)
    X, y = task.features[:2000], task.target[:2000]
    seconds, _ = time_functions(
        deepembed=lambda: de.explain(model, X, y).importance(repeats=5),
        sklearn=lambda: permutation_importance(model, X, y, scoring="neg_log_loss", n_repeats=5),
    )
    yield "explain/importance", {"seconds": seconds}
    with tempfile.TemporaryDirectory() as directory:
        model_path, input_path, output_path = (
            Path(directory, name) for name in ("model", "rows.csv", "out.csv")
        )
        model.save(model_path)
        task.features.to_csv(input_path, index=False)
        seconds, _ = time_functions(
            deepembed=make_python_runner(
                "-m", "deepembed_ext", "predict", model_path, input_path, "--out", output_path
            ),
            pandas=make_python_runner("-c", PANDAS_SCRIPT, model_path, input_path, output_path),
        )
    yield "command/predict", {"seconds": seconds}


def iterate_results(rng: Random, draw_count: int) -> Iterator[Result]:
    run_deepembed(make_table_task(200, 2, 5), 0)  # imports, before the clock starts
    for index in range(draw_count):
        # One draw from each range of sizes, so that small and large both occur.
        low, high = (round(500 * 600 ** (step / draw_count)) for step in (index, index + 1))
        row_count = sample_log_uniform(rng, low, high)
        shape = {
            "rows": row_count,
            "columns": sample_log_uniform(rng, 2, min(200, 4_000_000 // row_count)),
        }
        shape["cardinality"] = sample_log_uniform(rng, 3, row_count // 5)
        task = make_table_task(*shape.values())
        baselines = {"LightGBM": run_lightgbm} | (
            {"CatBoost": run_catboost} if find_spec("catboost") else {}
        )
        yield {"workload": "classifier", "shape": shape, **measure_fit(task, **baselines)}
        yield from (
            {"workload": name, "shape": shape, **result} for name, result in measure_inference(task)
        )
        day_count = sample_log_uniform(rng, 100, min(row_count, 2000))
        shape = {"series": math.ceil(row_count / day_count), "days": day_count}
        yield {
            "workload": "forecaster",
            "shape": shape,
            **measure_fit(make_series_task(*shape.values()), LightGBM=run_lightgbm),
        }


def measure_startup() -> dict[str, float]:
    """Returns the minimum of five runs, in milliseconds."""
    timing_script = (
        "import time, torch; t = time.perf_counter(); {}; print(time.perf_counter() - t)"
    )
    imports = {
        "import": "import deepembed_ext",
        "import and first layer": "import deepembed_ext as de; de.nn.LSTM",
    }
    seconds = {
        name: min(
            float(make_python_runner("-c", timing_script.format(code))().stdout) for _ in range(5)
        )
        for name, code in imports.items()
    }
    show_help = make_python_runner("-m", "deepembed_ext", "--help")
    seconds["--help"] = min(time_functions(run=show_help)[0]["run"] for _ in range(5))
    return {name: round(value * 1e3, 1) for name, value in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=4)
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    content = {
        "machine": describe_machine(torch.device("cpu")),
        "startup": measure_startup(),
        "results": [],
    }
    print(content["startup"])
    for result in iterate_results(Random(args.seed), args.draws):
        print(*result.values(), flush=True)
        content["results"].append(result)
    if args.json:
        args.json.write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    main()
