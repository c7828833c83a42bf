"""The public entry point of the training loop."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from .._utils.types import StrPath
from .data import ArraySource, Inputs, LabeledData, Stream
from .losses import LossFunction
from .optimizers import OptimizerFactory, Schedule
from .state import History
from .trainer import FitArguments, Trainer, run_trainers


def fit(
    net: nn.Module,
    inputs: Inputs | Stream | DataLoader[Any],
    target: ArraySource | str | None = None,
    *,
    loss: str | LossFunction = "mse",
    quantiles: Sequence[float] | None = None,
    weights: ArraySource | str | None = None,
    epochs: int = 10,
    batch_size: int = 256,
    lr: float | None = None,
    weight_decay: float | None = None,
    optimizer: torch.optim.Optimizer | OptimizerFactory | None = None,
    schedule: str | Schedule = "constant",
    validation: LabeledData | DataLoader[Any] | None = None,
    patience: int | None = None,
    stop: Callable[[History], bool] | None = None,
    max_seconds: float | None = None,
    average: float = 0.0,
    checkpoint: StrPath | None = None,
    distributed: bool = False,
    shuffle: bool = True,
    device: torch.device | str | None = None,
    replay: bool | None = None,
    progress: bool | None = None,
) -> History:
    """Trains `net(*inputs)` to predict `target`, and leaves `net` in eval mode.

    Args:
        net: any torch module. It is trained in place.
        inputs: a tensor, array or `Windows` of shape `[row_count, ...]`, or a tuple of them, in
            which None is an absent input. A dict of them is passed as keyword arguments if its keys
            match the parameters of `forward`, and otherwise as the one argument. Or a `Stream` or a
            torch DataLoader, which includes the target and weights. Each batch of a DataLoader is
            one step, and is `(*inputs, target)`, `(*inputs, target, weights)` or a dict.
        target: shape `[row_count, ...]`. For "cross_entropy", class indices or probabilities:
            outputs `[row_count, steps, classes]` take indices `[row_count, steps]`. For a
            DataLoader of dicts, the key of the target.
        loss: "mse", "mae", "huber", "cross_entropy", "quantile", or a function of
            (prediction, target).
        quantiles: the levels for "quantile". The network outputs all levels of the first target,
            then those of the next.
        weights: non-negative row weights, shape `[row_count]`, or their key in dict batches.
        epochs: the maximum number of passes over the data.
        batch_size: the number of rows in each step. A remainder of at most half a batch joins the
            last batch. A DataLoader has its own.
        lr: the learning rate, 1e-3 by default.
        weight_decay: the weight decay, 0 by default.
        optimizer: a torch optimizer, or a function that creates one from the parameters and any
            `lr` and `weight_decay`. By default AdamW, with SparseAdam for sparse tables.
        schedule: "constant", "cosine", "one_cycle", or a function from the completed fraction of
            training to a factor on the learning rate.
        validation: `(inputs, target)`, `(inputs, target, weights)` or a DataLoader, scored after
            each epoch. The network ends with the weights and buffers of its best epoch.
        patience: stop after this many consecutive epochs without a lower validation loss.
        stop: called with the history after each epoch. Training ends when it returns true.
        max_seconds: a time limit. The schedule accelerates so that it completes within the limit.
        average: validate, and end with, a moving average of the weights and buffers over about this
            fraction of the latest steps. 0 disables averaging.
        checkpoint: a file to save progress in, and to resume from if it exists. That of a fit with
            other data or settings raises ValueError.
        distributed: train data-parallel on torch.distributed. Each process passes its shard of the
            rows, and all shards must have the same row count.
        shuffle: permute the rows in each epoch, using torch's global generator. A DataLoader
            has its own order.
        device: move the network to this device first. The data is moved to the network's device.
        replay: record one step and replay its ops, which skips the Python code of the network and
            the loss. By default, only where that cannot change the result: this package's networks
            with no hooks, and a named loss.
        progress: show a progress bar. By default, only on a terminal or in a notebook.

    Returns:
        The `History` of losses, with the best epoch and the duration.

    Raises:
        FloatingPointError: if the loss becomes NaN or infinite. After any error, the network is
            restored to its best epoch, or without validation to its last complete epoch.
    """
    trainer = Trainer(FitArguments(**locals()))
    run_trainers([trainer])
    return trainer.history
