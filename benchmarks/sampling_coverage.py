"""Measures the coverage of `de.sample`'s central 80% interval, on synthetic data with a known mean.

python benchmarks/sampling_coverage.py
"""

import numpy as np
import pandas as pd

import deepembed_ext as de

GROUP_COUNT, SEED_COUNT = 30, 3


def make_synthetic_data(
    row_count: int, effects: np.ndarray, rng: np.random.Generator, shift: float = 0
):
    """Returns the features, the mean of the outcome, and the outcome."""
    group, (a, b) = rng.integers(GROUP_COUNT, size=row_count), rng.uniform(-2, 2, (2, row_count))
    mean = effects[group] + (a + shift) + np.sin(2 * b)
    features = pd.DataFrame({"group": group, "a": a + shift, "b": b})
    return features, mean, mean + rng.normal(size=row_count)


def main() -> None:
    results = []
    for row_count, seed in (
        (row_count, seed) for row_count in (500, 5000) for seed in range(SEED_COUNT)
    ):
        rng = np.random.default_rng(seed)
        effects = rng.normal(size=GROUP_COUNT)
        features, _, outcome = make_synthetic_data(row_count, effects, rng)
        model = de.Regressor(["group"], seed, quantiles=[0.1, 0.9]).fit(features, outcome)
        for input_range, shift in (("as in training", 0), ("beyond its range", 4)):
            features, mean, outcome = make_synthetic_data(2000, effects, rng, shift)
            sample_interval = np.quantile(de.sample(model, features, seed=seed), [0.1, 0.9], 0)
            checks = {
                "samples cover the mean": (sample_interval, mean),
                "samples cover the outcome": (sample_interval, outcome),
                "quantiles cover the outcome": (model.predict_quantiles(features).T, outcome),
            }
            coverage = {
                name: np.mean((low <= truth) & (truth <= high))
                for name, ((low, high), truth) in checks.items()
            }
            results.append({"rows": row_count, "inputs": input_range, **coverage})
    print(pd.DataFrame(results).groupby(["rows", "inputs"]).mean().round(2).to_string())


if __name__ == "__main__":
    main()
