"""Optimizers on fused kernels, with the results and state of torch.optim's."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._utils.torch_internals import get_sparse_indices, get_sparse_values, torch_sparse_adam
from .ops import dispatch, native

__all__ = ["SparseAdam"]


class _TableUpdate(NamedTuple):
    """One entry of each argument of the `sparse_adam_step` op."""

    table: Tensor
    rows: Tensor
    grad: Tensor
    first_moment: Tensor
    second_moment: Tensor
    step_size: float
    beta1: float
    beta2: float
    epsilon: float
    maximizes: bool


def _has_kernel(parameter: Tensor, grad: Tensor, state: dict[str, Any]) -> bool:
    return (
        parameter.dtype is torch.float32
        and parameter.dim() == 2
        and parameter.numel() > 0
        and grad.sparse_dim() == 1
        and type(parameter) in (torch.nn.Parameter, Tensor)
        and parameter.is_contiguous()
        and state["exp_avg"].is_contiguous()
        and state["exp_avg_sq"].is_contiguous()
        and (parameter.is_cpu or native.supports_device(parameter.device))
    )


class SparseAdam(torch.optim.SparseAdam):
    """`torch.optim.SparseAdam`, as one fused update of all tables. Their state_dicts are the same.

    A step reads and writes only the rows in the gradients, and sums repeated rows in a fixed order.
    Parameters other than contiguous float32 matrices take torch's update.

    Args:
        params: parameters with sparse gradients, or groups of them.
        lr: the learning rate.
        betas: the decay rates of the running means of the gradient and of its square.
        eps: added to the denominator.
        maximize: whether to ascend the gradient.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters, after calling `closure`, if any. Returns its result."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        kernel_updates: dict[torch.device, list[_TableUpdate]] = defaultdict(list)
        fallback_updates = []
        for group in self.param_groups:
            (beta1, beta2), rate = map(float, group["betas"]), float(group["lr"])
            settings = beta1, beta2, group["eps"], group.get("maximize", False)
            for parameter in group["params"]:
                if (grad := parameter.grad) is None:
                    continue
                if not grad.is_sparse:
                    raise RuntimeError(
                        "SparseAdam does not support dense gradients: construct the table with "
                        "sparse=True, or use Adam"
                    )
                if parameter.is_cuda and torch.cuda.is_current_stream_capturing():
                    raise RuntimeError(
                        "a CUDA graph cannot capture SparseAdam, which counts steps on the host"
                    )
                state = self._get_state(parameter)
                if not _has_kernel(parameter, grad, state):
                    dispatch.check_fallback_allowed("this parameter in SparseAdam")
                    fallback_updates.append((parameter, rate, settings))
                    continue
                step = int(state["step"]) + 1
                update = _TableUpdate(
                    parameter,
                    get_sparse_indices(grad),
                    get_sparse_values(grad),
                    state["exp_avg"],
                    state["exp_avg_sq"],
                    rate * math.sqrt(1 - beta2**step) / (1 - beta1**step),
                    *settings,
                )
                kernel_updates[parameter.device].append(update)
        for updates in kernel_updates.values():
            tables, *arguments = zip(*updates, strict=True)
            native.kernels.sparse_adam_step(tables, *arguments)
            torch.autograd.graph.increment_version(tables)
            for table in tables:  # only now, because on the CPU an invalid index raises above
                self.state[table]["step"] += 1
        for parameter, rate, settings in fallback_updates:
            self._run_torch_update(parameter, rate, *settings)
        return loss

    def _get_state(self, parameter: Tensor) -> dict[str, Any]:
        state: dict[str, Any] = self.state[parameter]
        if not state:
            state["step"] = 0
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        return state

    def _run_torch_update(
        self, parameter: Any, rate: float, beta1: float, beta2: float, eps: float, maximize: bool
    ) -> None:
        native.raise_data_errors(parameter.device)  # torch's update would not notice one
        state = self.state[parameter]
        state["step"] += 1
        torch_sparse_adam(
            [parameter],
            [parameter.grad],
            [state["exp_avg"]],
            [state["exp_avg_sq"]],
            [state["step"]],
            eps=eps,
            beta1=beta1,
            beta2=beta2,
            lr=rate,
            maximize=maximize,
        )
