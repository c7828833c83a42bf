"""Thompson sampling: select each action with the probability that it is the best."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from ._utils.validation import check_count
from .mc_dropout import fork_seeded_rng, sample
from .nn.module_checks import is_static
from .training import Windows, fit, predict
from .training.call_layout import CallLayout
from .training.data import Inputs, TensorDataset

_BATCH_SIZE = 128


def _validate_feedback(
    actions: ArrayLike, rewards: ArrayLike, action_count: int
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    action_indices, reward_values = (
        np.atleast_1d(actions),
        np.atleast_1d(np.asarray(rewards, np.float64)),
    )
    if action_indices.ndim != 1 or action_indices.shape != reward_values.shape:
        raise ValueError(
            f"each action needs one reward, but actions has shape {action_indices.shape} "
            f"and rewards has shape {reward_values.shape}"
        )
    if not np.isin(action_indices, np.arange(action_count)).all():
        raise ValueError(f"actions must be integers from 0 to {action_count - 1}")
    if not np.isfinite(reward_values).all():
        raise ValueError("rewards must be finite")
    return action_indices.astype(np.int64), reward_values


class BetaBandit:
    """Thompson sampling for rewards from 0 to 1 and no context, with a Beta posterior per action.

    Args:
        actions: the number of actions. They are numbered from 0.
        prior: the initial success and failure counts of every action.
        seed: the seed of the posterior samples.

    Attributes:
        successes: each action's sum of rewards plus `prior[0]`, shape `[actions]`.
        failures: each action's sum of `1 - reward` plus `prior[1]`, shape `[actions]`.
    """

    def __init__(
        self, actions: int, prior: tuple[float, float] = (1, 1), seed: int | None = None
    ) -> None:
        check_count("actions", actions)
        if np.shape(prior) != (2,) or not all(0 < pseudo_count < np.inf for pseudo_count in prior):
            raise ValueError(f"prior must be two positive numbers, but is {prior!r}")
        self.successes, self.failures = (
            np.full(actions, float(pseudo_count)) for pseudo_count in prior
        )
        self._rng = np.random.default_rng(seed)

    def choose(self, count: int | None = None) -> np.int64 | NDArray[np.int64]:
        """Selects actions by sampling the posteriors.

        Args:
            count: the number of independent selections, or None for a single one.

        Returns:
            An action index, or an array of shape `[count]`.
        """
        shape = None if count is None else (count, len(self.successes))
        return np.argmax(self._rng.beta(self.successes, self.failures, shape), -1)

    def update(self, actions: ArrayLike, rewards: ArrayLike) -> None:
        """Adds observed rewards to the posteriors.

        Args:
            actions: an action index, or a 1-D array of them.
            rewards: the reward of each, from 0 to 1. A fraction counts as a partial success.
        """
        action_indices, reward_values = _validate_feedback(actions, rewards, len(self.successes))
        if ((reward_values < 0) | (reward_values > 1)).any():
            raise ValueError("rewards must be from 0 to 1")
        np.add.at(self.successes, action_indices, reward_values)
        np.add.at(self.failures, action_indices, 1 - reward_values)

    def expected(self) -> NDArray[np.float64]:
        """Returns each action's posterior mean, shape `[actions]`."""
        return self.successes / (self.successes + self.failures)


class ContextualBandit:
    """Thompson sampling for rewards that depend on a context.

    Each selection is the best action of one random network under one dropout mask. The networks are
    trained in place. With several networks, each is trained on a different Bayesian bootstrap of
    the rows. Every row stays in memory.

    Args:
        networks: a module or several modules, each with output shape `[row_count, actions]`.
        actions: the number of actions. They are numbered from 0.
        warm_up: selection is uniform until every action has this many rewards.
        steps: the number of batches of 128 rows that each network trains on in `update`.
        lr: the peak learning rate of AdamW.
        weight_decay: the weight decay of AdamW.
        seed: the seed of the selections, bootstrap weights, batches and dropout masks.

    Attributes:
        networks: the list of networks.
        counts: the number of rewards observed for each action, shape `[actions]`.
    """

    def __init__(
        self,
        networks: nn.Module | Sequence[nn.Module],
        actions: int,
        *,
        warm_up: int = 10,
        steps: int = 32,
        lr: float = 3e-3,
        weight_decay: float = 0.1,
        seed: int | None = None,
    ) -> None:
        is_single_network = isinstance(networks, nn.Module) and not isinstance(
            networks, nn.ModuleList
        )
        self.networks: list[nn.Module] = [networks] if is_single_network else list(networks)  # type: ignore
        if not self.networks or len(set(self.networks)) < len(self.networks):
            raise ValueError("networks must be one network, or several separate ones")
        for name, count in (("actions", actions), ("warm_up", warm_up), ("steps", steps)):
            check_count(name, count)
        self.warm_up, self.steps, self.lr, self.weight_decay = warm_up, steps, lr, weight_decay
        self.counts = np.zeros(actions, np.int64)
        self._rng = np.random.default_rng(seed)
        self._contexts: list[Any] = []
        self._outcomes = np.zeros((0, 2))  # action and reward
        self._bootstrap_weights = np.zeros((0, len(self.networks)))
        self._reward_mean, self._reward_std = 0.0, 1.0

    @property
    def is_warm(self) -> bool:
        """Whether every action has at least `warm_up` rewards."""
        return bool(self.counts.min() >= self.warm_up)

    def choose(self, inputs: Inputs) -> NDArray[np.int64]:
        """Selects an action for each row.

        Args:
            inputs: the contexts, which are the networks' inputs as for `fit`.

        Returns:
            The action indices, shape `[row_count]`.
        """
        dataset = TensorDataset(self.networks[0], inputs)
        actions = self._rng.integers(len(self.counts), size=len(dataset))
        if self.is_warm:
            network_indices = self._rng.integers(len(self.networks), size=len(dataset))
            for network_index in np.unique(network_indices):
                row_indices = np.flatnonzero(network_indices == network_index)
                contexts = dataset.layout.restore_inputs(
                    dataset.take_inputs(torch.from_numpy(row_indices).to(dataset.device))
                )
                samples = sample(self.networks[network_index], contexts, 1, seed=self._draw_seed())
                actions[row_indices] = samples[0].argmax(1).cpu().numpy()
        return actions

    def update(self, inputs: Inputs, actions: ArrayLike, rewards: ArrayLike) -> None:
        """Stores rows whose rewards are known, in any order. After warm-up, trains on all rows.

        Args:
            inputs: the contexts, which are the networks' inputs as for `fit`.
            actions: the selected action of each row, shape `[row_count]`.
            rewards: the finite reward of each row, shape `[row_count]`.
        """
        action_indices, reward_values = _validate_feedback(actions, rewards, len(self.counts))
        dataset = TensorDataset(self.networks[0], inputs, action_indices)
        if names := dataset.find_non_finite_sources():
            raise ValueError(f"NaN or infinity is in {' and '.join(names)}")
        # Raises for invalid inputs before they are stored, where they would break later updates.
        self.expected(inputs)
        contexts = [
            source[:] if isinstance(source, Windows) else source
            for source in dataset.sources.values()
        ]
        self._contexts = [
            context if context is None else torch.cat([*self._contexts[index : index + 1], context])
            for index, context in enumerate(contexts[:-2])
        ]
        self._outcomes = np.vstack(
            [self._outcomes, np.column_stack([action_indices, reward_values])]
        )
        # Bayesian bootstrap. A row's weights are fixed, so the networks' differences persist.
        weights = self._rng.exponential(size=(len(action_indices), len(self.networks)))
        weights = weights if len(self.networks) > 1 else np.ones_like(weights)
        self._bootstrap_weights = np.vstack([self._bootstrap_weights, weights])
        np.add.at(self.counts, action_indices, 1)
        if self.is_warm:
            self._train(dataset.device, dataset.layout)

    def expected(self, inputs: Inputs) -> NDArray[np.float64]:
        """Predicts each action's reward as the mean over the networks, with dropout off.

        Args:
            inputs: the contexts, which are the networks' inputs as for `fit`.

        Returns:
            The expected rewards, shape `[row_count, actions]`.
        """
        outputs = torch.stack([predict(net, inputs) for net in self.networks]).double().mean(0)
        if outputs.shape[1:] != self.counts.shape:
            raise ValueError(
                f"the networks must output [rows, {len(self.counts)}], "
                f"but output {list(outputs.shape)}"
            )
        return self._reward_mean + self._reward_std * outputs.cpu().numpy()

    def _train(self, device: torch.device, layout: CallLayout) -> None:
        action_indices, reward_values = self._outcomes.T
        self._reward_mean, self._reward_std = reward_values.mean(), reward_values.std() or 1.0
        standardized_rewards = (reward_values - self._reward_mean) / self._reward_std
        for net, weights in zip(self.networks, self._bootstrap_weights.T, strict=True):
            row_indices = self._rng.choice(
                len(action_indices), self.steps * _BATCH_SIZE, p=weights / weights.sum()
            )
            is_selected = action_indices[row_indices, None] == np.arange(len(self.counts))
            with fork_seeded_rng(self._draw_seed(), device):
                fit(
                    net,
                    layout.restore_inputs(
                        [
                            context if context is None else context[row_indices]
                            for context in self._contexts
                        ]
                    ),
                    np.stack(
                        [is_selected, is_selected * standardized_rewards[row_indices, None]], 1
                    ),
                    loss=_compute_selected_action_loss,
                    epochs=1,
                    batch_size=_BATCH_SIZE,
                    lr=self.lr,
                    weight_decay=self.weight_decay,
                    schedule="one_cycle",
                    shuffle=False,
                    replay=is_static(net),
                    progress=False,
                )

    def _draw_seed(self) -> int:
        return int(self._rng.integers(2**63))


def _compute_selected_action_loss(outputs: Tensor, target: Tensor) -> Tensor:
    """`target[:, 0]` is the one-hot action, and `target[:, 1]` is that times the reward."""
    return nn.functional.mse_loss(outputs * target[:, 0], target[:, 1])
