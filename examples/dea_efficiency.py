"""Makropoulos's task: LSTMs learn the efficiency scores of data envelopment analysis (DEA).

    python examples/dea_efficiency.py --data DIR [--quick]

The networks train on synthetic sets. DIR contains dea_schools.csv and dea_schools_scores.csv, which
check the linear program that labels them.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))  # for examples.support

import deepembed_ext as de
from examples.support import data
from examples.support.arguments import parse_args
from examples.support.cpu_timer import CpuTimer
from examples.support.dea import dea, dea_networks

UNIT_COUNT, INPUT_COUNT, COLUMN_COUNT, HIDDEN_SIZE = 10, 2, 4, 48
MIN_VALUE, MAX_VALUE = 2, 10
Scorer = Callable[[np.ndarray], np.ndarray]

# The thesis's figures 17 and 18: two inputs, two outputs and the CRS score.
THESIS_EXAMPLE = np.array(
    [
        [4.9487, 3.4842, 7.7614, 8.5665, 0.5438],
        [4.4340, 7.1173, 3.2959, 3.2885, 0.2210],
        [7.8897, 6.8959, 5.5536, 8.3286, 0.3024],
        [8.1568, 2.4635, 7.2917, 3.1917, 0.6797],
        [2.6819, 2.0710, 9.0181, 9.3634, 1.0000],
        [5.4079, 5.4853, 9.6336, 4.1499, 0.5298],
        [5.0103, 9.6377, 5.9249, 2.7694, 0.3517],
        [6.8168, 4.0635, 2.2476, 3.2598, 0.1774],
        [7.3843, 6.2674, 2.3436, 6.5444, 0.2538],
        [7.7922, 3.0143, 3.3176, 5.2596, 0.3859],
    ]
)


def compute_exact_scores(sets: np.ndarray) -> np.ndarray:
    return dea.compute_efficiency(sets[..., :INPUT_COUNT], sets[..., INPUT_COUNT:])


def compute_solver_errors(directory: Path) -> dict[str, float]:
    """Returns the maximum absolute difference from each set of published scores."""
    schools = data.read_csv(directory, "dea_schools", sep=";")
    published = data.read_csv(directory, "dea_schools_scores")
    x, y = (schools.filter(regex=rf"^{prefix}\d") for prefix in "xy")
    differences = {
        "thesis, input CRS": compute_exact_scores(THESIS_EXAMPLE[:, :-1]) - THESIS_EXAMPLE[:, -1],
        "schools, input CRS": dea.compute_efficiency(x, y) - 1 / published["crs"],
        "schools, output CRS": dea.compute_efficiency(x, y, "crs", "output") - published["crs"],
        "schools, output VRS": dea.compute_efficiency(x, y, "vrs", "output") - published["vrs"],
    }
    return {name: np.abs(values).max() for name, values in differences.items()}


def compute_features(sets: np.ndarray) -> np.ndarray:
    """Returns logs scaled to [-2, 2]: efficiency depends on ratios, which become differences."""
    return 4 * np.log(sets.astype(np.float32) / MIN_VALUE) / np.log(MAX_VALUE / MIN_VALUE) - 2


def train_scorer(
    network: torch.nn.Module, sets: np.ndarray, scores: np.ndarray, epochs: int
) -> Scorer:
    de.fit(
        network,
        compute_features(sets),
        scores,
        loss="mae",
        epochs=epochs,
        batch_size=128,
        lr=1e-2,
        schedule="one_cycle",
        replay=True,
    )
    return lambda new_sets: (
        de.predict(network, compute_features(new_sets), batch_size=256).numpy().clip(0, 1)
    )


def run_study(set_count: int, epochs: int) -> None:
    sets = np.random.default_rng(0).uniform(
        MIN_VALUE, MAX_VALUE, (set_count, UNIT_COUNT, COLUMN_COUNT)
    )
    test, train = np.split(sets, [set_count // 10])
    labels = compute_exact_scores(train)
    networks = {
        "stacked LSTM": dea_networks.Stacked(UNIT_COUNT, COLUMN_COUNT, HIDDEN_SIZE),
        "encoder-decoder": dea_networks.EncoderDecoder(UNIT_COUNT, COLUMN_COUNT, HIDDEN_SIZE),
        "bidirectional": dea_networks.Bidirectional(COLUMN_COUNT, HIDDEN_SIZE),
        "attention": dea_networks.Attention(COLUMN_COUNT, HIDDEN_SIZE),
    }
    scorers: dict[str, Scorer] = {"linear program": compute_exact_scores}
    training_timer, scoring_timer = CpuTimer(), CpuTimer()
    for name, network in networks.items():
        with training_timer(name):
            scorers[name] = train_scorer(network, train, labels, epochs)

    # Interleave the scorers, so that background load affects them equally.
    scores: dict[str, list[np.ndarray]] = {name: [] for name in scorers}
    for chunk in np.array_split(test, 5):
        for name, scorer in scorers.items():
            with scoring_timer(name):
                scores[name].append(scorer(chunk))

    actual = np.concatenate(scores["linear program"])
    print(f"\n{len(train):,} training and {len(test):,} test sets, all synthetic; one thread")
    print(f"{'':18}{'MAE':>8}{'99th pct':>10}{'worst':>8}{'sets/s':>10}{'training':>10}")
    print(f"{'thesis, published':18}{0.1915:8.4f}")
    print(f"{'constant':18}{np.abs(actual - np.median(labels)).mean():8.4f}")
    for name, chunks in scores.items():
        errors = np.abs(np.concatenate(chunks) - actual)
        print(
            f"{name:18}{errors.mean():8.4f}{np.quantile(errors, 0.99):10.3f}{errors.max():8.3f}"
            f"{len(test) / scoring_timer.seconds[name]:10,.0f}{training_timer.seconds[name]:8.0f} s"
        )


def main() -> None:
    args = parse_args(__doc__)
    torch.manual_seed(0)
    torch.set_num_threads(1)  # HiGHS is single-threaded
    for name, error in compute_solver_errors(args.data).items():
        print(f"{name:20} differs by at most {error:.0e}", flush=True)
        if not error < 1e-4:
            raise SystemExit(f"the linear program does not reproduce: {name}")
    run_study(set_count=10_000 if args.quick else 105_000, epochs=4 if args.quick else 6)


if __name__ == "__main__":
    main()
