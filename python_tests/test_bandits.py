import numpy as np
import pytest
import torch

import deepembed_ext as de


def test_beta_selection_frequency_matches_the_probability_of_being_best():
    bandit = de.BetaBandit(2, seed=0)
    bandit.update(0, 1)
    # Beta(2, 1) exceeds a uniform draw with a probability equal to its mean.
    assert np.mean(bandit.choose(20_000) == 0) == pytest.approx(2 / 3, abs=0.01)
    bandit.update([1, 1, 1], [0, 0.5, 0])
    assert bandit.expected() == pytest.approx([2 / 3, 1.5 / 5])


def test_beta_finds_the_best_action():
    bandit, rng = de.BetaBandit(3, seed=0), np.random.default_rng(1)
    rates, regret = np.array([0.3, 0.5, 0.4]), 0
    for _ in range(2000):
        action = bandit.choose()
        bandit.update(action, rng.random() < rates[action])
        regret += 0.5 - rates[action]
    assert regret < 50  # uniform choice loses 200


@pytest.mark.parametrize(
    ("actions", "rewards", "message"),
    [
        ([0, 1], [1], "one reward"),
        (-1, 1, "from 0 to 1"),
        (0.5, 1, "integers"),
        (0, np.nan, "finite"),
        (0, 2, "rewards must be from 0 to 1"),
    ],
)
def test_invalid_feedback_raises_value_error_and_preserves_state(actions, rewards, message):
    bandit = de.BetaBandit(2)
    with pytest.raises(ValueError, match=message):
        bandit.update(actions, rewards)
    assert bandit.successes.tolist() == bandit.failures.tolist() == [1, 1]


def make_contextual_bandit(network_count, **settings):
    torch.manual_seed(0)
    nets = [de.DeepEmbeddedDNN([3], 0, 16, out_features=3, dims=4) for _ in range(network_count)]
    return de.ContextualBandit(nets if network_count > 1 else nets[0], 3, seed=0, **settings)


@pytest.mark.parametrize("network_count", [1, 3])
def test_contextual_learns_each_contexts_best_action_and_its_reward(network_count):
    bandit, rng = make_contextual_bandit(network_count, lr=1e-2), np.random.default_rng(1)
    for _ in range(6):
        contexts = rng.integers(3, size=(60, 1))
        actions = bandit.choose(contexts)
        bandit.update(contexts, actions, rng.normal(100 + 10 * (actions == contexts[:, 0])))
    assert np.mean(actions == contexts[:, 0]) > 0.9
    assert bandit.expected(np.arange(3)[:, None]).diagonal() == pytest.approx(110, abs=2)


def test_contextual_keeps_exploring_equal_actions_and_repeats_with_a_seed():
    contexts, rewards = np.zeros((300, 1), int), np.random.default_rng(0).normal(size=100)
    runs = []
    for _ in range(2):
        bandit = make_contextual_bandit(3)
        assert np.bincount(bandit.choose(contexts)).min() > 70
        bandit.update(contexts, np.arange(3).repeat(100), np.tile(rewards, 3))
        runs.append(bandit.choose(contexts))
    assert np.array_equal(*runs) and np.bincount(runs[0]).max() < 270


def test_contextual_rejects_invalid_rows_and_stays_usable():
    bandit = make_contextual_bandit(1, warm_up=1, steps=2)
    with pytest.raises(IndexError):
        bandit.update(np.array([[7]]), [0], [1])
    with pytest.raises(ValueError, match="same row count"):
        bandit.update(np.array([[0], [1]]), [0], [1])
    bandit.update(np.arange(3)[:, None], [0, 1, 2], [1, 1, 1])
    assert bandit.counts.tolist() == [1, 1, 1] and bandit.is_warm
    with pytest.raises(ValueError, match=r"must output \[rows, 4\]"):
        de.ContextualBandit(bandit.networks, 4).update(np.array([[0]]), [0], [1])
    with pytest.raises(ValueError, match="separate"):
        de.ContextualBandit(bandit.networks * 2, 3)
