"""The default optimizer, and learning-rate schedules."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .._utils.torch_internals import (
    foreach_copy_,
    get_sparse_indices,
    get_sparse_values,
    suppress_capturable_warning,
)
from ..ops import native
from ..optim import SparseAdam

Schedule = Callable[[float], float]
OptimizerFactory = Callable[..., torch.optim.Optimizer]

_BETAS, _EPSILON = (0.9, 0.999), 1e-8


class Optimizer(Protocol):
    param_groups: list[dict[str, Any]]

    def step(self, closure: Any = None) -> Any: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


class AdamW:
    """torch.optim.AdamW for float32 CPU parameters, in one kernel call for all of them.

    It does not subclass torch.optim.Optimizer, whose first instance takes over a second to create
    and whose overhead per step exceeds the update of a small network. A sparse gradient gives the
    same update as its dense form.
    """

    def __init__(self, parameters: list[Tensor], lr: float, weight_decay: float) -> None:
        self.param_groups: list[dict[str, Any]] = [{"params": parameters, "lr": lr}]
        self._weight_decay = weight_decay
        self._moments = [parameter.new_zeros(2, parameter.numel()) for parameter in parameters]
        self._step_counts = [0] * len(parameters)

    def state_dict(self) -> dict[str, Any]:
        return {"moments": self._moments, "steps": self._step_counts}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._moments, self._step_counts = state_dict["moments"], state_dict["steps"]

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        loss = closure() if closure else None
        group = self.param_groups[0]
        parameters = group["params"]
        grads = [parameter.grad for parameter in parameters]
        # The kernel expects the parameters with sparse gradients first.
        indices = [index for index, grad in enumerate(grads) if grad is not None and grad.is_sparse]
        sparse_rows = [get_sparse_indices(grads[index])[0] for index in indices]
        indices += [
            index for index, grad in enumerate(grads) if not (grad is None or grad.is_sparse)
        ]
        for position, index in enumerate(indices):
            self._step_counts[index] += 1
            if position < len(sparse_rows):
                grads[index] = get_sparse_values(grads[index])
        lists: list[list[Any]] = [parameters, grads, self._moments, self._step_counts]
        updated, grads, moments, step_counts = (
            [values[index] for index in indices] for values in lists
        )
        settings = group["lr"], *_BETAS, _EPSILON, self._weight_decay
        if updated:
            with torch.no_grad():
                native.kernels.adam_step(
                    updated, grads, sparse_rows, moments, step_counts, *settings
                )
            torch.autograd.graph.increment_version(updated)
        return loss


class CapturableAdamW:
    """torch.optim.AdamW for float32 GPU parameters, in one launch that a CUDA graph can replay."""

    def __init__(self, parameters: list[Tensor], lr: float, weight_decay: float) -> None:
        self.parameters, self.base_rate, self._weight_decay = parameters, lr, weight_decay
        self.learning_rate = parameters[0].new_full((1,), lr)
        self.param_groups: list[dict[str, Any]] = [{"params": parameters, "lr": self.learning_rate}]
        self._moments = [parameter.new_zeros(2, parameter.numel()) for parameter in parameters]
        # A row for each parameter: its step count, and a zero that the kernel counts blocks in.
        self._counters = parameters[0].new_zeros(len(parameters), 2, dtype=torch.int64)
        self._counter_rows = self._counters.unbind()

    def state_dict(self) -> dict[str, Any]:
        return {"moments": self._moments, "steps": self._counters[:, 0].tolist()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        foreach_copy_(self._moments, state_dict["moments"])
        self._counters[:, 0] = self._counters.new_tensor(state_dict["steps"])

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        loss = closure() if closure else None
        self.update([parameter.grad for parameter in self.parameters])
        return loss

    def update(self, grads: Sequence[Tensor | None]) -> None:
        """A parameter whose gradient is None is skipped, and so is its step count."""
        lists = self.parameters, grads, self._moments, self._counter_rows
        indices = [index for index, grad in enumerate(grads) if grad is not None]
        arguments: list[Any] = [[tensors[index] for index in indices] for tensors in lists]
        with torch.no_grad():
            native.kernels.capturable_adam_step(
                *arguments, self.learning_rate, *_BETAS, _EPSILON, self._weight_decay
            )
        torch.autograd.graph.increment_version(arguments[0])


def create_default_optimizers(net: nn.Module, lr: float, weight_decay: float) -> list[Optimizer]:
    """AdamW, and SparseAdam for any tables with sparse gradients."""
    table_classes = (nn.Embedding, nn.EmbeddingBag)
    sparse_weights = {
        module.weight
        for module in net.modules()
        if isinstance(module, table_classes) and module.sparse
    }
    trainable: list[Tensor] = [
        parameter for parameter in net.parameters() if parameter.requires_grad
    ]
    dense = [parameter for parameter in trainable if parameter not in sparse_weights]
    sparse = [parameter for parameter in trainable if parameter in sparse_weights]
    optimizers: list[Optimizer] = []
    is_gpu = bool(dense) and native.is_gpu(dense[0].device)
    has_kernel = all(p.dtype == torch.float32 and p.is_contiguous() for p in dense)
    if is_gpu and has_kernel and all(p.device == dense[0].device for p in dense):
        optimizers.append(CapturableAdamW(dense, lr, weight_decay))
    elif is_gpu:
        # A rate in a tensor can change between the replays of a graph.
        rate = torch.tensor(lr, dtype=torch.float32, device=dense[0].device)
        adam = torch.optim.AdamW(
            dense, rate, weight_decay=weight_decay, fused=True, capturable=True
        )
        # It would warn about the steps that must come before a capture.
        suppress_capturable_warning(adam)
        optimizers.append(adam)
    elif has_kernel and all(p.is_cpu for p in dense):
        optimizers.append(AdamW(dense, lr, weight_decay))
    else:
        optimizers.append(torch.optim.AdamW(dense, lr, weight_decay=weight_decay))
    if sparse:
        optimizers.append(SparseAdam(sparse, lr))
    return optimizers


def _compute_cosine_factor(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _compute_one_cycle_factor(progress: float) -> float:
    warm_up_fraction, initial_factor = 0.3, 0.04
    if progress < warm_up_fraction:
        return 1 - (1 - initial_factor) * _compute_cosine_factor(progress / warm_up_fraction)
    return _compute_cosine_factor((progress - warm_up_fraction) / (1 - warm_up_fraction))


def get_schedule(schedule: str | Schedule) -> Schedule:
    schedules = {
        "constant": lambda _: 1.0,
        "cosine": _compute_cosine_factor,
        "one_cycle": _compute_one_cycle_factor,
    }
    if callable(schedule):
        return schedule
    if isinstance(schedule, str) and schedule in schedules:
        return schedules[schedule]
    raise ValueError(
        f"schedule must be a function or one of {list(schedules)}, but is {schedule!r}"
    )
