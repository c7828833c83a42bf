"""Active learning: select which bank customers to label, to predict who subscribes.

    python examples/active_learning.py --data DIR [--quick]

Compares labeling the rows with the highest Monte Carlo dropout variance against random rows.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))  # for examples.support

import deepembed_ext as de
from examples.support import data
from examples.support.arguments import parse_args

CANDIDATE_COUNT, SAMPLE_COUNT = 5000, 30


def compute_learning_curve(
    task: data.TableTask, by_variance: bool, batch_size: int, batch_count: int, seed: int
) -> pd.DataFrame:
    """Returns test scores by label count, over `batch_count` batches of `batch_size` labels.

    The first batch is random. Later ones are selected by variance if `by_variance`.
    """
    pool, test = task.split()
    rng = np.random.default_rng(seed)
    labeled_rows, scores = rng.choice(len(pool.target), batch_size, replace=False), {}
    for remaining_batches in reversed(range(batch_count)):
        model = de.Classifier(task.categorical, seed, members=3)
        model.fit(pool.take(labeled_rows).features, pool.take(labeled_rows).target)
        test_scores = model.scores(test.features, test.target)
        scores[len(labeled_rows)] = {name: pair[0] for name, pair in test_scores.items()}
        if remaining_batches:
            unlabeled_rows = np.delete(np.arange(len(pool.target)), labeled_rows)
            rows = rng.permutation(unlabeled_rows)[:CANDIDATE_COUNT]
            if by_variance:
                samples = de.sample(model, pool.take(rows).features, SAMPLE_COUNT, seed=seed)
                rows = rows[np.argsort(-samples.var(0).sum(1))]
            labeled_rows = np.concatenate([labeled_rows, rows[:batch_size]])
    return pd.DataFrame(scores).T.rename_axis("labels")


def main() -> None:
    args = parse_args(__doc__)
    task = data.load_bank(args.data)
    seed_count, batch_count = (2, 2) if args.quick else (5, 4)
    curves = {
        (name, seed): compute_learning_curve(task, name == "variance", 400, batch_count, seed)
        for name in ("random", "variance")
        for seed in range(seed_count)
    }
    scores = pd.concat(curves, names=["choice", "seed"])
    print(f"Test scores: the mean of {seed_count} seeds")
    print(scores.groupby(["labels", "choice"]).mean().unstack().round(4).to_string())
    gains = (scores.loc["variance"] - scores.loc["random"]).groupby("labels").agg(["mean", "sem"])
    print(f"\nVariance minus random, with its standard error\n{gains.round(4).to_string()}")


if __name__ == "__main__":
    main()
