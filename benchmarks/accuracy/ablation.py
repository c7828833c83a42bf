"""python -m benchmarks.accuracy.ablation --data DIR [TASK ...]

Disables one preprocessing step at a time, and scores the model on a split of the training rows.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

from deepembed_ext.analytics.forecasting import features, sampler
from deepembed_ext.analytics.forecasting.covariates import Covariates
from deepembed_ext.analytics.forecasting.time_grid import Calendar
from deepembed_ext.analytics.preprocessing import category_masking, numeric_encoding
from deepembed_ext.analytics.tabular import encoder, target_encoding
from examples.support.data import TableTask

from .tasks import TASKS, compute_scores, make_validation_task, run_deepembed

UNREACHABLE_LIMIT = 10**12
# Each step maps to the arguments of mock.patch.object that disable it.
TABLE_STEPS = {
    "soft clipping": (numeric_encoding, "_SOFT_LIMIT", UNREACHABLE_LIMIT),
    "bins": (
        numeric_encoding.Knots,
        "assign_bins",
        lambda _, values: np.ones(len(values), np.int32),
    ),
    "target encoding": (encoder, "_MIN_TARGET_ENCODING_ROWS", UNREACHABLE_LIMIT),
    "recurring numbers": (encoder, "_ROWS_PER_RECURRING_VALUE", UNREACHABLE_LIMIT),
    "high-cardinality pairs": (target_encoding, "_MAX_HIGH_CARDINALITY_PAIRS", 0),
    "screened pairs": (target_encoding, "_MAX_SCREENED_PAIRS", 0),
    "category masking": (
        encoder,
        "compute_mask_rates",
        lambda counts: 0 * category_masking.compute_mask_rates(counts),
    ),
}
SERIES_STEPS = {
    "noise": (features, "_HISTORY_NOISE_STD", 0.0),
    "recency": (sampler, "_RECENCY_HALF_LIFE", 1e6),
    "weights by scale": (sampler, "_WEIGHT_EXPONENT", 0.0),
    "Fourier terms": (Calendar, "compute_fourier_terms", lambda *_: []),
    "id embeddings": (
        Covariates,
        "get_embedding_mask",
        lambda covariates, id_index: np.zeros(len(covariates.ids[id_index]), bool),
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--steps", nargs="+", choices=["nothing", *TABLE_STEPS, *SERIES_STEPS, "plain"]
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--members", type=int)
    parser.add_argument("--epochs", type=float)
    args = parser.parse_args()
    settings = {"members": args.members, "epochs": args.epochs}
    for name in args.tasks:
        task = make_validation_task(TASKS[name](args.data))
        steps = TABLE_STEPS if isinstance(task, TableTask) else SERIES_STEPS
        applicable = ["nothing", *steps, "plain"]
        selected_steps = [step for step in args.steps or applicable if step in applicable]
        for step in selected_steps:
            with mock.patch.object(*steps[step]) if step in steps else nullcontext():
                settings["network"] = "plain" if step == "plain" else "auto"
                runs = [
                    compute_scores(task, run_deepembed(task, seed, **settings))
                    for seed in range(args.seeds)
                ]
            means = pd.DataFrame(runs).mean()
            scores = ", ".join(f"{key} {value:.6g}" for key, value in means.items())
            print(f"{name:12}{step:24}{scores}", flush=True)


if __name__ == "__main__":
    main()
