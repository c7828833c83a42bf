"""Contextual bandit: offer each shopper a margarine, and observe only whether they bought it.

    python examples/contextual_bandit.py --data DIR [--quick]

The context is the household and the shelf prices. Regret counts the offers with reward 0.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))  # for examples.support

import deepembed_ext as de
from examples.support import data
from examples.support.arguments import parse_args

REWARD_DELAY = 64  # rewards arrive after this many offers
ENSEMBLE_SIZE, EPSILON = 3, 0.1
Inputs = tuple[np.ndarray, np.ndarray]


def choose_epsilon_greedy(
    epsilon: float, bandit: de.ContextualBandit, inputs: Inputs, rng: np.random.Generator
) -> np.ndarray:
    """Uses the same networks, training and uniform warm-up as Thompson sampling."""
    best_actions = bandit.expected(inputs).argmax(1)
    explores = rng.random(len(best_actions)) < (epsilon if bandit.is_warm else 1)
    return np.where(
        explores, rng.integers(len(bandit.counts), size=len(best_actions)), best_actions
    )


def choose_thompson(
    bandit: de.ContextualBandit, inputs: Inputs, rng: np.random.Generator
) -> np.ndarray:
    return bandit.choose(inputs)


POLICIES = {
    "greedy": (partial(choose_epsilon_greedy, 0), ENSEMBLE_SIZE),
    "epsilon-greedy": (partial(choose_epsilon_greedy, EPSILON), ENSEMBLE_SIZE),
    "Thompson, bootstrap members": (choose_thompson, ENSEMBLE_SIZE),
    "greedy, one network": (partial(choose_epsilon_greedy, 0), 1),
    "Thompson, dropout alone": (choose_thompson, 1),
}


def simulate_policy(
    policy: Callable[..., np.ndarray],
    ensemble_size: int,
    inputs: Inputs,
    labels: np.ndarray,
    seed: int,
) -> list[np.bool]:
    """Returns, for each row, whether the offer differed from its label."""
    (cats, nums), action_count = inputs, labels.max() + 1
    torch.manual_seed(seed)
    shape = cats.max(0) + 1, nums.shape[1]
    networks = [
        de.DeepEmbeddedDNN(*shape, out_features=action_count, dims=8) for _ in range(ensemble_size)
    ]
    bandit = de.ContextualBandit(networks, action_count, seed=seed)
    rng = np.random.default_rng([seed, 1])
    is_miss = []
    for start in range(0, len(labels), REWARD_DELAY):
        batch = slice(start, start + REWARD_DELAY)
        offers = policy(bandit, (cats[batch], nums[batch]), rng)
        bandit.update((cats[batch], nums[batch]), offers, offers == labels[batch])
        is_miss.extend(offers != labels[batch])
    return is_miss


def simulate_without_context(labels: np.ndarray, seed: int) -> list[np.bool]:
    bandit, is_miss = de.BetaBandit(labels.max() + 1, seed=seed), []
    for batch in np.split(labels, range(REWARD_DELAY, len(labels), REWARD_DELAY)):
        offers = bandit.choose(len(batch))
        bandit.update(offers, offers == batch)
        is_miss.extend(offers != batch)
    return is_miss


def compute_regrets(inputs: Inputs, labels: np.ndarray, seed: int) -> pd.DataFrame:
    """Returns cumulative regret by offer and policy. All policies see the same row order."""
    rng = np.random.default_rng([seed, 2])
    order = rng.permutation(len(labels))
    inputs, labels = (inputs[0][order], inputs[1][order]), labels[order]
    is_miss = {
        "random": rng.integers(labels.max() + 1, size=len(labels)) != labels,
        "Thompson, no context": simulate_without_context(labels, seed),
        **{
            name: simulate_policy(*policy, inputs, labels, seed)
            for name, policy in POLICIES.items()
        },
    }
    return pd.DataFrame(is_miss, range(1, len(labels) + 1)).cumsum()


def main() -> None:
    args = parse_args(__doc__)
    table = data.read_csv(args.data, "margarine_choices").iloc[: 1000 if args.quick else None]
    labels = pd.factorize(table.pop("choice"), sort=True)[0]
    households = pd.factorize(table.pop("hhid"))[0][:, None]
    prices = ((table - table.mean()) / table.std()).fillna(0).to_numpy()
    runs = [
        compute_regrets((households, prices), labels, seed)
        for seed in range(2 if args.quick else 5)
    ]
    final_regrets = pd.DataFrame([run.iloc[-1] for run in runs])
    mean_regret = sum(runs) / len(runs)
    summary = mean_regret.loc[[len(labels) // 4, len(labels) // 2, len(labels)]].T
    print(f"Cumulative regret by offer count: the mean of {len(runs)} seeds")
    print(summary.assign(**{"standard error": final_regrets.sem()}).round().astype(int).to_string())
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        mean_regret.plot(xlabel="offers", ylabel="regret").figure.savefig(args.out / "regret.png")


if __name__ == "__main__":
    main()
