"""The training step for any optimizer on any device."""

import gc
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from ..nn.embedding import use_sparse_grads_for_large_tables
from ..nn.module_checks import is_static
from ..ops import native
from .cpu_replay import Tape
from .cuda_graph import MAX_CAPTURE_COUNT, Graph
from .data import BatchLoader, TensorDataset
from .distributed import ProcessGroup
from .losses import Loss
from .optimizers import AdamW, Optimizer
from .streams import StreamLease


class _RecordingCache:
    """Keeps a recording of a bound method for each shape of batch."""

    def __init__(self, method: Any, device: torch.device) -> None:
        # A strong reference would be a cycle, which frees graphs only at a garbage collection.
        self._function = partial(method.__func__, weakref.proxy(method.__self__))
        self._device = device
        self._lease = StreamLease(device) if native.is_gpu(device) else None
        self._recordings: dict[object, Graph | Tape] = {}
        self.layout_key = ""  # identifies which input each argument is

    def __call__(self, *arguments: Tensor) -> Any:
        key = self.layout_key, *((tensor.shape, tensor.dtype) for tensor in arguments)
        if key not in self._recordings:
            if len(self._recordings) == MAX_CAPTURE_COUNT:
                return self._function(*arguments)
            self._recordings[key] = (
                Graph(self._function, self._device, self._lease)
                if self._lease
                else Tape(self._function)
            )
        return self._recordings[key](*arguments)

    def close(self) -> None:
        while self._recordings:
            if isinstance(recording := self._recordings.popitem()[1], Graph):
                recording.close()


def _match_parameter_strides(parameter: Tensor, grad: Tensor | None) -> Tensor | None:
    """Gives `grad` the strides of `parameter`, as `backward` does. Fused optimizers require it."""
    if grad is None or grad.is_sparse or grad.stride() == parameter.stride():
        return grad
    return torch.empty_like(parameter).copy_(grad)


def should_replay(net: nn.Module, loss: Loss, device: torch.device, replay: bool | None) -> bool:
    if replay is None:
        replay = loss.is_static and is_static(net)
    if not replay or not native.supports_device(device):
        return False
    if torch.is_autocast_enabled(device.type) or torch.is_anomaly_enabled():
        return False
    if native.is_gpu(device) and _has_live_autograd_graph(net):
        gc.collect()
        if _has_live_autograd_graph(net):
            warnings.warn(
                "fit runs without a CUDA graph, which is much slower, because a tensor computed "
                "from the network's parameters is still alive. Delete or detach previous outputs "
                "and losses, or pass replay=False.",
                stacklevel=1,
            )
            return False
    return True


def _get_node_metadata(parameter: Tensor) -> Any:
    return get_gradient_edge(parameter).node.metadata


def _has_live_autograd_graph(net: nn.Module) -> bool:
    """Its AccumulateGrad nodes keep the stream that made them, and using that ends a capture."""
    marker = "deepembed_ext"
    for parameter in net.parameters():
        if parameter.requires_grad:
            # A parameter refers to its node weakly, so only a graph keeps the marker alive.
            _get_node_metadata(parameter)[marker] = True
            if _get_node_metadata(parameter).pop(marker, False):
                return True
    return False


class Step:
    """Updates the network from each batch of a chunk, with any optimizers on any device."""

    steps_per_read = 64  # the maximum step count between calls of `read_losses`
    uploads_chunks = False  # whether `load_chunk` accepts a dataset that is on the host
    dropout_seed = None  # ops draw their seeds from torch's generator

    def __init__(
        self,
        net: nn.Module,
        loader: BatchLoader,
        loss: Loss,
        optimizers: list[Optimizer],
        replay: bool,
        process_group: ProcessGroup | None = None,
    ) -> None:
        self._net, self._loader, self._loss, self._optimizers = net, loader, loss, optimizers
        self._process_group = process_group if process_group and process_group.size > 1 else None
        self._param_groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._base_rates, self._rate_factor = (
            [float(group["lr"]) for group in self._param_groups],
            1.0,
        )
        optimized = (parameter for group in self._param_groups for parameter in group["params"])
        unique_parameters = dict.fromkeys([*net.parameters(), *optimized])
        self._parameters = [parameter for parameter in unique_parameters if parameter.requires_grad]
        if not self._parameters:
            raise ValueError("the network has no parameters to train")

        uses_cpu_adam = all(isinstance(optimizer, AdamW) for optimizer in optimizers)
        self._takes_sparse_grads = uses_cpu_adam and not self._process_group and is_static(net)
        self._device = device = loader.dataset.device
        self._unread_losses: list[Tensor] = []
        self._replayed_update = self._replayed_grads = None
        if (
            replay
            and native.is_gpu(device)
            and not self._process_group
            and all(
                group.get("capturable") and isinstance(group["lr"], Tensor)
                for group in self._param_groups
            )
        ):
            self._replayed_update = _RecordingCache(self._update, device)
        elif replay:
            self._replayed_grads = _RecordingCache(self._compute_loss_and_grads, device)

    def load_chunk(
        self, dataset: TensorDataset, order: Tensor | None, batch_sizes: list[int]
    ) -> None:
        """Sets the source of the next batches: `dataset`, permuted by `order` unless it is None."""
        if recordings := self._replayed_update or self._replayed_grads:
            recordings.layout_key = "\n".join(
                name for name, source in dataset.sources.items() if source is not None
            )
        order = torch.arange(len(dataset)) if order is None else order
        self._batches = iter(order.to(self._device).split(batch_sizes))

    def run_batches(
        self, step_index: int, batch_sizes: Sequence[int], rate_factors: Iterable[float]
    ) -> Iterator[None]:
        """Takes a step for each of `rate_factors`, which may end before `batch_sizes` does."""
        for factor in rate_factors:
            self._scale_rates(factor)
            self._unread_losses.append(self(next(self._batches)))
            yield None

    def read_losses(self) -> list[float]:
        """Returns the losses of the steps since the last call. Synchronizes with the device."""
        native.raise_data_errors(self._device)
        losses, self._unread_losses = self._unread_losses, []
        return torch.stack(losses).tolist()

    def restore_rates(self) -> None:
        self._scale_rates(1.0)

    def _scale_rates(self, factor: float) -> None:
        if factor == self._rate_factor:
            return
        self._rate_factor = factor
        for group, rate in zip(self._param_groups, self._base_rates, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate * factor)
            else:
                group["lr"] = rate * factor

    def __call__(self, indices: Tensor) -> Tensor:
        """Returns the batch's loss before the update."""
        return (self._replayed_update or self._update)(
            *self._loader.make_step_arguments(indices)
        ).clone()

    def close(self) -> None:
        """Restores the learning rates, and frees the gradients and recordings."""
        self._clear_grads()
        for recordings in filter(None, (self._replayed_update, self._replayed_grads)):
            recordings.close()
        self.restore_rates()

    def _clear_grads(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _update(self, *arguments: Tensor) -> Tensor:
        # A closure, because optimizers such as LBFGS evaluate the loss several times.
        loss = self._optimizers[0].step(partial(self._evaluate_closure, *arguments))
        for optimizer in self._optimizers[1:]:
            optimizer.step()
        return loss

    def _compute_loss(self, *arguments: Tensor) -> Tensor:
        *inputs, target, weights = self._loader.get_batch(*arguments)
        with (
            use_sparse_grads_for_large_tables(self._net)
            if self._takes_sparse_grads
            else nullcontext()
        ):
            prediction = self._loader.dataset.layout.call_network(self._net, inputs)
            return self._loss(prediction, target, weights)

    def _compute_loss_and_grads(self, *arguments: Tensor) -> Sequence[Tensor | None]:
        loss = self._compute_loss(*arguments)
        grads = torch.autograd.grad(loss, self._parameters, allow_unused=True)
        return loss.detach(), *map(_match_parameter_strides, self._parameters, grads)

    def _evaluate_closure(self, *arguments: Tensor) -> Tensor:
        loss = self._set_grads(*arguments)
        if self._process_group:
            self._process_group.average(
                [loss, *(p.grad for p in self._parameters if p.grad is not None)]
            )
        return loss

    def _set_grads(self, *arguments: Tensor) -> Tensor:
        if self._replayed_grads is None:
            self._clear_grads()
            loss = self._compute_loss(*arguments)
            loss.backward()
            # Autocast keeps copies of the weights until its block ends, which may be after `fit`.
            torch.clear_autocast_cache()
            return loss.detach()
        loss, *grads = self._replayed_grads(*arguments)
        for parameter, grad in zip(self._parameters, grads, strict=True):
            parameter.grad = grad
        # LBFGS keeps one evaluation's loss while a graph overwrites it with the next.
        return loss.clone() if loss.is_cuda else loss
