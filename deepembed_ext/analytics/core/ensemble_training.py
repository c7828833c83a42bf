"""Trains the networks of an ensemble with the training loop of `fit`.

The first networks are early-stopping runs: each excludes some rows from training, and finds the
epoch with the best validation loss on them. The others are refit runs, which train on all rows for
an epoch count derived from that. On a GPU, the runs of each type train in parallel.

An epoch here is one epoch of the training stream, which need not be a full pass over the data.
"""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, groupby
from typing import NoReturn, Protocol

import numpy as np
import torch
from torch.nn import Module
from tqdm.auto import tqdm

from ..._utils.types import Array
from ...mc_dropout import fork_seeded_rng
from ...ops import native
from ...training import History, Stream
from ...training.losses import LossFunction
from ...training.trainer import FitArguments, Trainer, run_trainers
from .checkpoints import FitContext
from .ensemble import Ensemble
from .network_config import NetworkConfig, disable_output_dropout
from .training_config import TrainingConfig

_WEIGHT_AVERAGING_FRACTION = 0.15
_WARMUP_FRACTION = 0.02
# Incremental training scales the learning rate by this factor, and reduces it further in
# proportion to the row count below _INCREMENTAL_FULL_RATE_ROWS.
_INCREMENTAL_RATE_FACTOR = 1 / 3
_INCREMENTAL_FULL_RATE_ROWS = 1000
# A refit run's learning rate decays to zero, so it needs more epochs than the best epoch of an
# early-stopping run to make the same progress.
_REFIT_EPOCH_FACTOR = 1.5
# Each network in training has its own optimizer state, activations and shard of the data.
_MAX_PARALLEL_NETWORKS = 8

# ((categorical inputs, numeric inputs), targets, weights)
type TrainingChunk = tuple[tuple[Array, Array], Array, Array | None]


class TrainingData(Protocol):
    def create_stream(self, network_index: int, excludes_validation: bool) -> Stream:
        """Returns a network's training data, optionally without its validation rows."""

    def get_validation_data(self, network_index: int) -> TrainingChunk | None:
        """Returns a network's validation data, or None if there are too few rows."""


@dataclass
class TrainingPlan:
    network_config: NetworkConfig
    initial_bias: Array  # of the output layer
    loss: str | LossFunction
    has_numeric_target: bool
    ensemble_size: int
    early_stopping_run_count: int
    epoch_count: int  # the maximum for each network
    # An early-stopping run ends this multiple of its best epoch's number after that epoch.
    early_stopping_factor: float
    # The best epoch is the last whose validation loss is within this fraction of the minimum.
    loss_tolerance: float
    batch_size: int
    row_count: int


def _compute_learning_rate_factor(progress: float) -> float:
    """Linear warmup, then cosine decay, for `progress` from 0 to 1."""
    return min(0.1 + progress / _WARMUP_FRACTION, (1 + math.cos(math.pi * progress)) / 2)


def _find_best_epoch(history: History, plan: TrainingPlan) -> int:
    """Counts epochs from 1."""
    losses = np.array(history.validation_loss or [0])
    return int(np.flatnonzero(losses <= losses.min() * (1 + plan.loss_tolerance))[-1]) + 1


def _freeze_batch_norm_statistics(network: Module) -> None:
    """Otherwise the few rows of an incremental fit would replace the running statistics."""
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.train = partial(_force_eval_mode, module)  # type: ignore[method-assign]


def _force_eval_mode[T: Module](module: T, mode: bool = True) -> T:
    module.training = False
    return module


def _create_network(
    plan: TrainingPlan, previous_ensemble: Ensemble | None, network_index: int
) -> Module:
    if previous_ensemble:
        network = plan.network_config.restore_network(previous_ensemble.weights[network_index])
        _freeze_batch_norm_statistics(network)
    else:
        network = plan.network_config.create_network(plan.initial_bias)
    if plan.has_numeric_target:
        disable_output_dropout(network)
    return network


def _group_networks(
    plan: TrainingPlan, data: TrainingData, context: FitContext, device: torch.device
) -> Iterator[dict[int, TrainingChunk | None]]:
    """Yields the networks that train together, as validation data by network index.

    The validation data of a refit run is None.
    """
    # With no hidden layers the head uses torch's dropout, whose generator the networks would share.
    is_parallel = (
        native.is_gpu(device)
        and context.process_group.size == 1
        and plan.network_config.layer_count > 0
    )
    runs = (
        (index, data.get_validation_data(index) if index < plan.early_stopping_run_count else None)
        for index in range(plan.ensemble_size)
    )
    for _, runs_of_one_type in groupby(runs, lambda run: run[1] is None):
        yield from map(
            dict, batched(runs_of_one_type, _MAX_PARALLEL_NETWORKS if is_parallel else 1)
        )


def _create_progress_bar(
    config: TrainingConfig, context: FitContext, total: int
) -> "tqdm[NoReturn]":
    # With disable=None, tqdm shows the bar only on a terminal.
    disable = None if config.progress is None else not config.progress
    return tqdm(
        total=total,
        disable=context.process_group.rank > 0 or disable,
        bar_format="training {percentage:3.0f}%|{bar}| {elapsed}{postfix}",
    )


def train_ensemble(
    config: TrainingConfig,
    plan: TrainingPlan,
    data: TrainingData,
    context: FitContext,
    previous_ensemble: Ensemble | None,
) -> Ensemble:
    """Trains new networks, or continues those of `previous_ensemble`.

    The architecture and size of `previous_ensemble` override those in `plan`, except for the
    cardinalities. If `config.deadline` passes, the result has fewer networks, but at least one.
    """
    learning_rate, device = config.learning_rate, config.device
    if previous_ensemble:
        row_fraction = min(1, plan.row_count / _INCREMENTAL_FULL_RATE_ROWS)
        learning_rate *= _INCREMENTAL_RATE_FACTOR * row_fraction
        network_config = replace(
            previous_ensemble.network_config, cardinalities=plan.network_config.cardinalities
        )
        plan = replace(
            plan, network_config=network_config, ensemble_size=len(previous_ensemble.weights)
        )
    ensemble = Ensemble(plan.network_config, [], [])
    best_epochs: list[int] = []
    network_progress = [0.0] * plan.ensemble_size

    def should_stop(network_index: int, max_epoch_count: int, history: History) -> bool:
        epoch_count = len(history.train_loss)
        network_progress[network_index] = epoch_count / max_epoch_count
        loss = history.train_loss[-1]
        progress_bar.set_postfix(member=network_index + 1, loss=loss, refresh=False)
        progress_bar.update(sum(network_progress) - progress_bar.n)
        stop_epoch = _find_best_epoch(history, plan) * (1 + plan.early_stopping_factor) + 3
        return bool(history.validation_loss) and epoch_count >= stop_epoch

    def create_trainer(
        network_index: int, validation_data: TrainingChunk | None, max_seconds: float | None
    ) -> Trainer:
        epoch_count = plan.epoch_count
        if best_epochs and validation_data is None:
            epoch_count = min(epoch_count, math.ceil(_REFIT_EPOCH_FACTOR * np.mean(best_epochs)))
        arguments = FitArguments(
            net=_create_network(plan, previous_ensemble, network_index),
            inputs=data.create_stream(network_index, validation_data is not None),
            loss=plan.loss,
            epochs=epoch_count,
            batch_size=plan.batch_size,
            lr=learning_rate,
            weight_decay=config.weight_decay,
            schedule=_compute_learning_rate_factor,
            validation=validation_data,
            stop=partial(should_stop, network_index, epoch_count),
            max_seconds=max_seconds,
            average=_WEIGHT_AVERAGING_FRACTION,
            checkpoint=context.get_checkpoint_path(network_index),
            distributed=context.process_group.size > 1,
            shuffle=False,
            device=device,
            replay=True,
            progress=False,
            verifies_data=False,
        )
        return Trainer(arguments)

    with _create_progress_bar(config, context, plan.ensemble_size) as progress_bar:
        for network_group in _group_networks(plan, data, context, device):
            trained_count, max_seconds = len(ensemble.weights), None
            if config.deadline is not None:
                local_remaining_seconds = config.deadline - time.perf_counter()
                remaining_seconds = min(context.process_group.gather(local_remaining_seconds))
                if remaining_seconds <= 0 and trained_count:
                    break
                untrained_count = plan.ensemble_size - trained_count
                max_seconds = max(remaining_seconds, 0) * len(network_group) / untrained_count
            with ExitStack() as stack, torch.inference_mode(False):
                trainers = []
                for network_index, validation_data in network_group.items():
                    # Networks that train in parallel use torch's generator only at creation.
                    stack.enter_context(fork_seeded_rng(context.seed + network_index, device))
                    trainers.append(create_trainer(network_index, validation_data, max_seconds))
                run_trainers(trainers)
            for network_index, trainer in zip(network_group, trainers, strict=True):
                history, state = trainer.history, trainer.net.state_dict()
                network_progress[network_index] = 1.0
                if history.best_epoch is not None:
                    best_epochs.append(_find_best_epoch(history, plan))
                ensemble.weights.append({key: state[key].cpu().numpy() for key in state})
                ensemble.curves.append(
                    {"train_loss": history.train_loss, "validation_loss": history.validation_loss}
                )
        progress_bar.update(plan.ensemble_size - progress_bar.n)
    context.mark_finished(ensemble)
    return ensemble
