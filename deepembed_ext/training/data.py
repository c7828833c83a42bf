"""Training data, and its division into batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .call_layout import flatten_inputs

type ArraySource = Tensor | Windows | ArrayLike
# One input, or a tuple, list or dict of them. None is passed to the network as an absent input.
type Inputs = ArraySource | Sequence[Inputs] | Mapping[str, Inputs] | None
# (inputs, target) or (inputs, target, weights)
type LabeledData = Sequence[Inputs]


def _as_tensor(source: object) -> Tensor:
    """Shares an array's memory, unless it is read-only or strided in a way that torch rejects."""
    if isinstance(source, Tensor):
        return source.detach()
    return torch.from_numpy(np.require(source, requirements=["C", "W"]))


class Windows:
    """Represents `torch.stack([series[s : s + length] for s in starts])` without building it.

    `fit` and `predict` accept it in place of a tensor, and gather only each batch's windows.
    Indexing it returns the selected windows as a tensor.

    Args:
        series: a tensor or array of shape `[time, ...]`.
        length: the number of time steps in each window.
        starts: the index in `series` of each window's first step, shape `[window_count]`.
            By default, every window that fits.

    Attributes:
        series: `series` as a contiguous tensor.
        length: the window length.
        starts: the start indices, as an int64 tensor on the device of `series`.
    """

    def __init__(self, series: ArrayLike, length: int, starts: ArrayLike | None = None) -> None:
        self.series = _as_tensor(series).contiguous()
        self.length = length
        row_count = len(self.series)
        if not 1 <= length <= row_count:
            raise ValueError(
                f"length must be from 1 to the series' {row_count} rows, but is {length}"
            )
        starts = torch.arange(row_count - length + 1) if starts is None else _as_tensor(starts)
        if starts.dim() != 1 or starts.is_floating_point() or starts.dtype == torch.bool:
            raise ValueError("starts must be a one-dimensional array of integers")
        if len(starts) and (starts.min() < 0 or starts.max() > row_count - length):
            raise ValueError(
                f"starts must be from 0 to {row_count - length}, "
                f"because length is {length} and series has {row_count} rows"
            )
        self.starts = starts.to(self.series.device, torch.int64).contiguous()
        self._all_windows = self.series.unfold(0, length, 1).movedim(-1, 1)

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def shape(self) -> tuple[int, ...]:
        """`(window_count, length, *series.shape[1:])`."""
        return (len(self), *self._all_windows.shape[1:])

    def __getitem__(self, indices: int | slice | Tensor) -> Tensor:
        return self._all_windows[self.starts[indices]]

    def take(self, indices: Tensor) -> Tensor:
        """Returns the windows at the 1-D `indices`, shape `[len(indices), length, ...]`."""
        return self._all_windows.index_select(0, self.starts.index_select(0, indices))


class Stream(NamedTuple):
    """Training data that is read or generated one chunk at a time.

    Attributes:
        rows: the total number of rows in an epoch.
        chunks: a function of the epoch index that yields `(inputs, target)` or
            `(inputs, target, weights)` for each chunk. Rows are shuffled only within a chunk,
            and weights are not normalized.
    """

    rows: int
    chunks: Callable[[int], Iterable[LabeledData]]


Source = Tensor | Windows | None


def get_underlying_tensor(source: Tensor | Windows) -> Tensor:
    return source.series if isinstance(source, Windows) else source


def move_to_device(source: Inputs, device: torch.device | None, dtype: torch.dtype) -> Source:
    """Moves a tensor, array or Windows to the device, with floats in the network's dtype."""
    if source is None:
        return None
    if isinstance(source, Windows):
        return Windows(_move_tensor(source.series, device, dtype), source.length, source.starts)
    return _move_tensor(_as_tensor(source), device, dtype)


def _move_tensor(tensor: Tensor, device: torch.device | None, dtype: torch.dtype) -> Tensor:
    return tensor.to(device, dtype if tensor.is_floating_point() else None).contiguous()


class TensorDataset:
    """A network's inputs, and optionally targets and weights, on the network's device."""

    def __init__(
        self,
        net: torch.nn.Module,
        inputs: Inputs,
        target: Inputs = None,
        weights: Inputs = None,
        *,
        moves_to_device: bool = True,
    ) -> None:
        parameter = next((p for p in net.parameters() if p.is_floating_point()), torch.empty(0))
        self.device = parameter.device
        input_sources, self.layout = flatten_inputs(net, inputs)
        sources = {**input_sources, "target": target, "weights": weights}
        device = parameter.device if moves_to_device else None
        self.sources: dict[str, Any] = {}
        for name, source in sources.items():
            try:
                self.sources[name] = move_to_device(source, device, parameter.dtype)
            except TypeError as error:
                raise TypeError(
                    f"{name} must be a numeric tensor or array, but is a {type(source).__name__}"
                ) from error
        row_counts = {
            name: len(source) for name, source in self.sources.items() if source is not None
        }
        if len(set(row_counts.values())) != 1:
            raise ValueError(
                f"inputs, target and weights must have the same row count: {row_counts}"
            )
        self.row_count = row_counts.popitem()[1]
        if weights is not None:
            self.sources["weights"] = _validate_weights(self.sources["weights"].to(parameter.dtype))

    def normalize_weights(self) -> None:
        """Scales the weights to a mean of 1 over all rows, so batches keep their ratios."""
        if (weights := self.sources["weights"]) is not None:
            if not weights.any():
                raise ValueError("weights must not be all zero")
            self.sources["weights"] = weights / weights.mean()

    def __len__(self) -> int:
        return self.row_count

    def take(self, indices: Tensor) -> list[Any]:
        """Returns the inputs of the rows at `indices`, then their target and their weights."""
        return [
            source.index_select(0, indices)
            if isinstance(source, Tensor)
            else (None if source is None else source.take(indices))
            for source in self.sources.values()
        ]

    def take_inputs(self, indices: Tensor) -> list[Tensor | None]:
        return self.take(indices)[:-2]

    def split_indices(self, batch_size: int) -> Sequence[Tensor]:
        return torch.arange(self.row_count, device=self.device).split(batch_size)

    def find_non_finite_sources(self) -> list[str]:
        sources = {name: source for name, source in self.sources.items() if source is not None}
        return [
            name
            for name, source in sources.items()
            if not get_underlying_tensor(source).isfinite().all()
        ]


def _validate_weights(weights: Tensor) -> Tensor:
    if weights.dim() != 1:
        raise ValueError(f"weights must hold one number per row, but have shape {weights.shape}")
    if not (weights.isfinite().all() and (weights >= 0).all()):
        raise ValueError("weights must be finite and not negative")
    return weights


def compute_batch_sizes(row_count: int, batch_size: int) -> list[int]:
    """A small remainder joins the last batch, because BatchNorm needs more than a few rows."""
    sizes, remainder = [batch_size] * (row_count // batch_size), row_count % batch_size
    if sizes and remainder <= batch_size // 2:
        sizes[-1] += remainder
        return sizes
    return [*sizes, remainder]


class ChunkSource(Protocol):
    def iterate_chunks(self, epoch: int, moves_to_device: bool) -> Iterator[TensorDataset]:
        """A chunk that stays on the host is validated there, without a GPU synchronization."""


class StreamChunks(NamedTuple):
    """The `ChunkSource` of a Stream."""

    net: torch.nn.Module
    stream: Stream

    def iterate_chunks(self, epoch: int, moves_to_device: bool) -> Iterator[TensorDataset]:
        for chunk in self.stream.chunks(epoch):
            yield TensorDataset(self.net, *chunk, moves_to_device=moves_to_device)


class BatchLoader:
    """Provides a step's arguments for each batch, and converts them to `TensorDataset.take`'s list.

    For in-memory data the argument is the row indices, so that the recorded step includes the
    gather. For a `chunk_source` the arguments are the batch's tensors.
    """

    def __init__(
        self,
        net: torch.nn.Module,
        inputs: Inputs = None,
        target: Inputs = None,
        weights: Inputs = None,
        *,
        chunk_source: ChunkSource | None = None,
    ) -> None:
        self.chunk_source, self.is_stream = chunk_source, chunk_source is not None
        if self.is_stream:
            self.dataset = TensorDataset(net, torch.empty(0))
        else:
            self.dataset = TensorDataset(net, inputs, target, weights)
            self.dataset.normalize_weights()

    def iterate_chunks(self, epoch: int, moves_to_device: bool) -> Iterator[TensorDataset]:
        """Yields each chunk of an epoch, after making it the current `dataset`."""
        if self.chunk_source is None:
            yield self.dataset
            return
        for dataset in self.chunk_source.iterate_chunks(epoch, moves_to_device):
            self.dataset = dataset
            yield dataset

    def make_step_arguments(self, indices: Tensor) -> list[Tensor]:
        if not self.is_stream:
            return [indices]
        return [tensor for tensor in self.dataset.take(indices) if tensor is not None]

    def get_batch(self, *arguments: Tensor) -> list[Any]:
        if not self.is_stream:
            return self.dataset.take(*arguments)
        remaining, sources = iter(arguments), self.dataset.sources.values()
        return [None if source is None else next(remaining) for source in sources]
