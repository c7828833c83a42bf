"""`de.tune`'s Gaussian process against random search, on a subset of the bank task.

    python -m benchmarks.tuning --data DIR [--quick]

Both start from the same settings, with the same pruning and trial count. Seconds are CPU time.
"""

import time

import numpy as np
import pandas as pd

import deepembed_ext as de
from examples.support import data
from examples.support.arguments import parse_args

ROW_COUNT, TRIAL_COUNT = 2000, 20


def main() -> None:
    args = parse_args(__doc__)
    pool, test = data.load_bank(args.data).split()
    results = []
    for seed in range(1 if args.quick else 5):
        train = pool.take(np.random.default_rng(seed).permutation(len(pool.target))[:ROW_COUNT])
        model = de.Classifier(train.categorical, seed, members=1, epochs=8, learning_rate=3e-3)
        for name, sampler, trial_count in (
            ("no search", "random", 1),
            ("random search", "random", TRIAL_COUNT),
            ("Gaussian process", "gp", TRIAL_COUNT),
        ):
            start_time = time.process_time()
            result = de.tune(
                model, train.features, train.target, trials=trial_count, sampler=sampler, seed=seed
            )
            seconds, fit_count = time.process_time() - start_time, result.trials["folds"].sum()
            score = result.model.scores(test.features, test.target)[result.metric][0]
            results.append((name, seed, result.score, score, fit_count, seconds))
    columns = ["search", "seed", "validation", "test", "fits", "seconds"]
    table = pd.DataFrame(results, columns=columns).set_index(["search", "seed"])
    print(f"Log loss, mean over seeds\n{table.groupby('search').mean().round(4)}")
    differences = (table.loc["Gaussian process"] - table.loc["random search"])[
        ["validation", "test"]
    ]
    print(f"\nGaussian process minus random search\n{differences.agg(['mean', 'sem']).round(4)}")


if __name__ == "__main__":
    main()
