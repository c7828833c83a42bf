"""The training step on a GPU, with every input that changes between steps in device memory.

The host uploads the learning rates for many steps at once. Each step's first kernel then reads a
cursor, gathers the batch, and derives the dropout seeds, and the loss kernel writes to a ring
buffer. So a step is one graph launch, with no copy or fill around it.
"""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..nn.module_checks import is_static
from ..ops import dispatch, native
from ..ops.loss import LossOutput
from .buffers import StaticBuffer, upload
from .call_layout import CallLayout
from .cuda_graph import Branch
from .data import BatchLoader, TensorDataset, Windows
from .losses import Loss
from .optimizers import CapturableAdamW

RING_BUFFER_SIZE = 256  # steps in the ring buffers of learning rates and losses
_CURSOR_SIZE = 3  # the int64s of StepCursor in csrc/core/gather.h
_SEED_COUNT = 32  # ops beyond these draw their seeds from torch's generator
# The host runs at most this far ahead, so the progress bar and the time budget stay accurate.
_MAX_SECONDS_PER_READ, _READS_PER_TIME_BUDGET = 0.05, 100


class _Chunk(NamedTuple):
    """The first arguments of the gather op, and how its results map to the network's inputs."""

    sources: list[Tensor]
    window_lengths: list[int]
    starts: list[Tensor]
    order: Tensor | None
    is_present: list[bool]  # for each of `TensorDataset.sources`
    layout: CallLayout

    def get_graph_key(self) -> Hashable:
        tensors = (*self.sources, *self.starts, *([] if self.order is None else [self.order]))
        layouts = ((tensor.data_ptr(), tensor.shape, tensor.dtype) for tensor in tensors)
        return *layouts, *self.window_lengths, *self.is_present, self.layout


class DeviceStep:
    """`Step` for the default optimizer on one GPU."""

    uploads_chunks = True

    def __init__(
        self,
        net: nn.Module,
        loader: BatchLoader,
        loss: Loss,
        optimizer: CapturableAdamW,
        replay: bool,
        max_seconds: float | None,
        dropout_seed: Tensor | None,
    ) -> None:
        self._net, self._loss, self._optimizer, self._replay = net, loss, optimizer, replay
        self._is_static, self._is_stream = is_static(net), loader.is_stream
        self._device = device = loader.dataset.device
        self._buffers: dict[str, StaticBuffer] = defaultdict(partial(StaticBuffer, device))
        # The cursor, then the learning rates as float32, so that one copy uploads both.
        self._cursor_and_rates = torch.zeros(
            _CURSOR_SIZE + RING_BUFFER_SIZE // 2, dtype=torch.int64, device=device
        )
        self._losses = torch.zeros(RING_BUFFER_SIZE, dtype=torch.float32, device=device)
        self._arrival_count = torch.zeros(1, dtype=torch.int64, device=device)
        self._unread_ring_indices: list[int] = []
        self.dropout_seed = (
            dispatch.draw_seed(self._losses) if dropout_seed is None else dropout_seed
        )

        self.steps_per_read, self._read_time = 1, time.perf_counter()
        self._seconds_per_read = _MAX_SECONDS_PER_READ
        if max_seconds is not None:
            self._seconds_per_read = min(
                _MAX_SECONDS_PER_READ, max_seconds / _READS_PER_TIME_BUDGET
            )

    def load_chunk(
        self, dataset: TensorDataset, order: Tensor | None, batch_sizes: list[int]
    ) -> None:
        is_present = [source is not None for source in dataset.sources.values()]
        chunk = _Chunk([], [], [], None, is_present, dataset.layout)
        for name, source in dataset.sources.items():
            if isinstance(source, Windows):
                chunk.sources.append(self._get_static_tensor(name, source.series))
                chunk.starts.append(self._get_static_tensor(f"{name} starts", source.starts))
                chunk.window_lengths.append(source.length)
            elif source is not None:
                chunk.sources.append(self._get_static_tensor(name, source))
                chunk.window_lengths.append(0)
        if order is not None:
            chunk = chunk._replace(order=self._buffers["order"].store(order))
        self._chunk, self._order_offset = chunk, 0

    def run_batches(
        self, step_index: int, batch_sizes: Sequence[int], rate_factors: Iterable[float]
    ) -> Iterator[Branch | None]:
        factors = np.fromiter(rate_factors, np.float64)
        ring_indices = (step_index + np.arange(len(factors))) % RING_BUFFER_SIZE
        cursor_and_rates = np.zeros(len(self._cursor_and_rates), np.int64)
        cursor_and_rates[:2] = step_index, self._order_offset
        cursor_and_rates[_CURSOR_SIZE:].view(np.float32)[ring_indices] = (
            self._optimizer.base_rate * factors
        )
        upload(self._cursor_and_rates, torch.from_numpy(cursor_and_rates))
        batch_sizes = batch_sizes[: len(factors)]
        self._order_offset += sum(batch_sizes)
        self._unread_ring_indices += ring_indices.tolist()

        key = self._chunk.get_graph_key()
        branches = {
            size: Branch((self, key, size), partial(self._update, self._chunk, size))
            for size in set(batch_sizes)
        }
        for size in batch_sizes:
            if self._replay:
                yield branches[size]
            else:
                branches[size].function()
                yield None

    def read_losses(self) -> list[float]:
        native.raise_data_errors(self._device)
        ring = self._losses.tolist()
        losses, self._unread_ring_indices = (
            [ring[ring_index] for ring_index in self._unread_ring_indices],
            [],
        )
        previous_time, self._read_time = self._read_time, time.perf_counter()
        seconds_per_step = max((self._read_time - previous_time) / len(losses), 1e-9)
        self.steps_per_read = min(
            int(self._seconds_per_read / seconds_per_step) + 1, RING_BUFFER_SIZE
        )
        return losses

    def restore_rates(self) -> None:
        """Nothing to do, because each step sets its own learning rate."""

    def close(self) -> None:
        self._optimizer.zero_grad()

    def _get_static_tensor(self, name: str, tensor: Tensor) -> Tensor:
        return self._buffers[name].store(tensor) if self._is_stream else tensor

    def _update(self, chunk: _Chunk, batch_size: int) -> None:
        *tensors, ring_index, seeds = native.kernels.gather_batch(
            *chunk[:-2],
            batch_size,
            self._cursor_and_rates[:_CURSOR_SIZE],
            self._cursor_and_rates[_CURSOR_SIZE:].view(torch.float32),
            self._optimizer.learning_rate,
            self.dropout_seed,
            _SEED_COUNT,
        )
        remaining = iter(tensors)
        *inputs, target, weights = [
            next(remaining) if is_present else None for is_present in chunk.is_present
        ]
        assert target is not None
        # Any other module may recompute its forward pass from a saved state of torch's generator.
        with dispatch.supply_seeds(seeds) if self._is_static else nullcontext():
            prediction = chunk.layout.call_network(self._net, inputs)
        output = LossOutput(self._losses, ring_index, self._arrival_count)
        root, root_grad = self._loss.start_backward(prediction, target, weights, output)
        if self._is_static:  # `backward` would copy each gradient that is also another's
            parameters = self._optimizer.parameters
            self._optimizer.update(
                torch.autograd.grad(root, parameters, root_grad, allow_unused=True)
            )
        else:
            self._optimizer.zero_grad()
            torch.autograd.backward(root, root_grad)
            self._optimizer.step()
        # Autocast keeps copies of the weights until its block ends, which may be after `fit`.
        torch.clear_autocast_cache()
