"""python -m benchmarks.accuracy --data DIR [TASK ...]

Seconds are for fitting and predicting, on all cores. Each seed runs every model in turn.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import pandas as pd

from deepembed_ext._utils.atomic_write import atomic_write
from examples.support.data import SeriesTask

from .baselines import get_baselines
from .tasks import TASKS, compute_scores, run_deepembed

MODELS = ["deepembed", "deepembed+quantiles", "LightGBM", "CatBoost", "NHITS"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--json", type=Path, metavar="FILE", help="update the runs in this file")
    args = parser.parse_args()

    runs = json.loads(args.json.read_text()) if args.json and args.json.exists() else {}
    for name in args.tasks:
        task = TASKS[name](args.data)
        models = {"deepembed": run_deepembed, **get_baselines(task)}
        if isinstance(task, SeriesTask):
            models["deepembed+quantiles"] = partial(run_deepembed, quantiles=[0.1, 0.9])
        selected_models = [model for model in args.models or models if model in models]
        for seed in range(args.seeds):
            for model in selected_models:
                start_time = time.perf_counter()
                result = models[model](task, seed)
                run = {"seconds": time.perf_counter() - start_time, **compute_scores(task, result)}
                run = {key: round(float(value), 5) for key, value in run.items()}
                print(name, model, seed, run, flush=True)
                runs[f"{name} {model} {seed}"] = run
                if args.json:
                    with atomic_write(args.json) as temporary_path:
                        temporary_path.write_text(json.dumps(runs, indent=1, sort_keys=True) + "\n")
    table = pd.DataFrame(runs.values(), [key.rpartition(" ")[0] for key in runs])
    print(table.groupby(level=0).mean().to_string(na_rep="", float_format="{:.6g}".format))


if __name__ == "__main__":
    main()
