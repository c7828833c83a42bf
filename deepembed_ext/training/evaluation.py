"""Running a network in eval mode, in batches."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .data import Inputs, TensorDataset
from .eval_mode import inference_context, open_eval_view, set_eval_mode
from .loader_batches import BatchKeys, LoaderBatches
from .losses import Loss

_BATCH_SIZE = 2048


def predict(
    net: nn.Module, inputs: Inputs | DataLoader[Any], batch_size: int = _BATCH_SIZE
) -> Tensor:
    """Computes `net(*inputs)` in batches, in eval mode and without gradients.

    Args:
        net: any torch module that returns a tensor. Its training mode is unchanged, so other
            threads may use it at the same time.
        inputs: a tensor, array or `Windows` of shape `[row_count, ...]`, or a tuple or dict of
            them, as for `fit`. Or a DataLoader, whose targets and weights are ignored.
        batch_size: the maximum number of rows in each call of `net`.

    Returns:
        The outputs, shape `[row_count, ...]`, on the network's device.
    """
    outputs = []
    datasets = iterate_input_datasets(net, inputs)
    with open_eval_view(net, is_read_only=True) as view:
        for dataset in datasets:
            with inference_context(dataset.device):
                for indices in dataset.split_indices(batch_size):
                    outputs.append(dataset.layout.call_network(view, dataset.take_inputs(indices)))
    return concatenate_outputs(outputs, 0)


def iterate_input_datasets(
    net: nn.Module, inputs: Inputs | DataLoader[Any]
) -> Iterator[TensorDataset]:
    if isinstance(inputs, DataLoader):
        return iter(LoaderBatches(net, inputs, BatchKeys(), None))
    return iter([TensorDataset(net, inputs)])


def concatenate_outputs(outputs: list[Tensor], row_axis: int) -> Tensor:
    if not outputs:
        raise ValueError("the DataLoader yielded no batches")
    if len(shapes := {output.shape[row_axis + 1 :] for output in outputs}) > 1:
        raise ValueError(
            f"the outputs of the batches have different shapes {sorted(map(list, shapes))} for "
            "each row: pad all batches to one length"
        )
    return torch.cat(outputs, row_axis)


def compute_mean_loss(net: nn.Module, datasets: Iterable[TensorDataset], loss: Loss) -> float:
    """Returns the mean loss of all rows, weighted if they have weights."""
    loss_sums, weight_sums = [], []
    with set_eval_mode(net):
        for dataset in datasets:
            with inference_context(dataset.device):
                for indices in dataset.split_indices(_BATCH_SIZE):
                    *inputs, target, weights = dataset.take(indices)
                    prediction = dataset.layout.call_network(net, inputs)
                    loss_sums.append(loss(prediction, target, weights).float() * len(indices))
            weights = dataset.sources["weights"]
            weight_sums.append(len(dataset) if weights is None else float(weights.float().sum()))
    if not any(weight_sums):
        raise ValueError("validation must have at least one row with a positive weight")
    return float(torch.stack(loss_sums).sum()) / sum(weight_sums)
