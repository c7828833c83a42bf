"""Splits the batches of a torch DataLoader into inputs, target and weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .._utils.torch_internals import NormBase
from .call_layout import can_bind, get_forward_signature
from .data import LabeledData, TensorDataset
from .eval_mode import inference_context, open_eval_view
from .losses import Loss

type _Splitter = Callable[[Any], Sequence[Any]]  # returns the arguments of TensorDataset

# The input count of each network's latest labeled batches. It resolves the ambiguity in `predict`,
# where the last element of a batch may be a target or an optional input.
_input_counts: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


class BatchKeys(NamedTuple):
    """The keys of the target and the weights in batches that are dicts."""

    target: str | None = None
    weights: str | None = None


class LoaderBatches:
    """Iterates a DataLoader as `TensorDataset`s. The first batch determines how all are split.

    Without `loss`, only the inputs are returned, and batches need not have a target.
    """

    def __init__(
        self, net: nn.Module, loader: DataLoader[Any], keys: BatchKeys, loss: Loss | None
    ) -> None:
        self.loader, self._net, self._keys, self._loss = loader, net, keys, loss
        self._split: _Splitter | None = None
        self._has_batch_norm = any(isinstance(module, NormBase) for module in net.modules())

    def __iter__(self) -> Iterator[TensorDataset]:
        return (self._convert_batch(batch, True) for batch in self.loader)

    def iterate_chunks(self, epoch: int, moves_to_device: bool) -> Iterator[TensorDataset]:
        """Yields the batches of a training epoch."""
        if set_epoch := getattr(self.loader.sampler, "set_epoch", None):
            set_epoch(epoch)  # a DistributedSampler otherwise repeats its order
        batches = (self._convert_batch(batch, moves_to_device) for batch in self.loader)
        return _merge_last_row(batches) if self._has_batch_norm else batches

    def count_batches(self, may_iterate: bool) -> int | None:
        """An IterableDataset may have no length. Counting its batches then takes a pass."""
        try:
            return len(self.loader)
        except TypeError:
            return sum(1 for _ in self.loader) if may_iterate else None

    def get_generators(self) -> list[torch.Generator]:
        """Returns the generators, other than the global one, that determine the batch order."""
        batch_sampler = getattr(self.loader.batch_sampler, "sampler", None)
        owners = self.loader, self.loader.sampler, batch_sampler
        generators = (getattr(owner, "generator", None) for owner in owners)
        return [generator for generator in generators if isinstance(generator, torch.Generator)]

    def _convert_batch(self, batch: Any, moves_to_device: bool) -> TensorDataset:
        if self._split is None:
            self._split = self._select_splitter(batch)
            if self._loss is not None:
                _input_counts[self._net] = len(self._split(batch)[0])
        return TensorDataset(self._net, *self._split(batch), moves_to_device=moves_to_device)

    def _select_splitter(self, batch: Any) -> _Splitter:
        """Where the signature of `forward` allows several splits, selects the one that runs."""
        if isinstance(batch, Mapping):
            candidates = self._list_dict_splitters(batch)
        elif any(self._keys):
            raise ValueError("target and weights must be None, unless the batches are dicts")
        elif isinstance(batch, tuple | list):
            candidates = self._list_sequence_splitters(batch)
        else:
            candidates = [lambda batch: (batch,)]
        if len(candidates) == 1:
            return candidates[0]
        valid_candidates = [split for split in candidates if self._can_run(split(batch))]
        if len(valid_candidates) > 1:
            for split in valid_candidates if self._loss is None else ():
                if len(split(batch)[0]) == _input_counts.get(self._net):
                    return split
            raise ValueError(
                "forward has optional parameters, so the DataLoader's batches do not show which "
                "elements are inputs: group the inputs, as in ((x, mask), target) or "
                "((x,), target, weights)"
            )
        # If none runs, the first raises its error when it is used.
        return (valid_candidates or candidates)[0]

    def _list_dict_splitters(self, batch: Mapping[Any, Any]) -> list[_Splitter]:
        if self._loss is None:
            names = [name for name in batch if name in get_forward_signature(self._net).parameters]
            splitters: list[_Splitter] = [lambda batch: (batch,)]
            if 0 < len(names) < len(batch):  # the other keys may be the target and the weights
                splitters.append(lambda batch: ({name: batch[name] for name in names},))
            return splitters
        keys = [key for key in self._keys if key is not None]
        if self._keys.target is None or any(key not in batch for key in keys):
            raise ValueError(
                f"the DataLoader's batches are dicts, so target and any weights must be among "
                f"their keys {list(batch)}, but are {self._keys.target!r} and "
                f"{self._keys.weights!r}"
            )
        return [
            lambda batch: (
                {key: batch[key] for key in batch if key not in keys},
                *(batch[key] for key in keys),
            )
        ]

    def _list_sequence_splitters(self, batch: tuple[Any, ...] | list[Any]) -> list[_Splitter]:
        has_target, signature = self._loss is not None, get_forward_signature(self._net)

        def make_splitter(input_count: int) -> _Splitter:
            def split(batch: Any) -> Sequence[Any]:
                is_grouped = input_count == 1 and isinstance(batch[0], tuple | list | Mapping)
                inputs = batch[0] if is_grouped else batch[:input_count]
                return (inputs, *batch[input_count:]) if has_target else (inputs,)

            return split

        # After the inputs come the target, and then the weights.
        input_counts = [
            count
            for count in range(len(batch) - has_target, max(len(batch) - 3, 0), -1)
            if (count == 1 and isinstance(batch[0], tuple | list | Mapping))
            or (not isinstance(batch[0], tuple | list) and can_bind(signature, batch[:count], {}))
        ]
        if not input_counts:
            raise ValueError(
                f"the DataLoader's batches have {len(batch)} elements, but must hold the inputs of "
                f"forward {list(signature.parameters)}, then the target and optional weights"
            )
        return [make_splitter(count) for count in input_counts]

    def _can_run(self, data: LabeledData) -> bool:
        """Whether the network and the loss accept `data`."""
        try:
            dataset = TensorDataset(self._net, *data)
            *inputs, target, weights = dataset.sources.values()
            with (
                open_eval_view(self._net, is_read_only=True) as view,
                inference_context(dataset.device),
            ):
                prediction = dataset.layout.call_network(view, inputs)
                if self._loss is not None:
                    loss = copy(self._loss)
                    loss.configure_classes(prediction, target)
                    loss(prediction, target, weights)
        except Exception:  # a network may raise any type of error for the wrong inputs
            return False
        return True


def _merge_last_row(batches: Iterator[TensorDataset]) -> Iterator[TensorDataset]:
    """A last batch of one row joins the previous batch, because BatchNorm rejects a single row."""
    pending: list[TensorDataset] = []
    for batch in batches:
        while len(pending) > (len(batch) == 1):
            yield pending.pop(0)
        pending.append(batch)
    if len(pending) == 2 and len(pending[0]) > 1 and _append_rows(pending[0], pending[1]):
        pending.pop()
    yield from pending


def _append_rows(dataset: TensorDataset, rows: TensorDataset) -> bool:
    """Returns False, and changes nothing, if the shapes of the rows differ."""
    tensors = {name: value for name, value in dataset.sources.items() if isinstance(value, Tensor)}
    if any(tensor.shape[1:] != rows.sources[name].shape[1:] for name, tensor in tensors.items()):
        return False
    for name, tensor in tensors.items():
        dataset.sources[name] = torch.cat([tensor, rows.sources[name]])
    dataset.row_count += len(rows)
    return True
