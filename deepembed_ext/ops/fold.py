"""Folds two consecutive Linear layers into one."""

from typing import Any

import torch
from torch import Tensor

from .. import reference
from . import dispatch, native
from .head import head

_LINEAR_SETTINGS = reference.HeadSettings(
    [reference.HAS_WEIGHT | reference.HAS_BIAS], [], [], [0.0], [], []
)


class _Fold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor | None) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*tensors)
        weight, bias = native.kernels.fold_forward(*tensors)
        return weight, bias

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        if torch.is_grad_enabled():
            return tuple(dispatch.compute_differentiable_grads(reference.fold, tensors, grads))
        grad_outer_bias = None if tensors[3] is None else grads[1]
        return *native.kernels.fold_backward(*grads, *tensors[:3]), grad_outer_bias


def fold_projection(
    input: Tensor, projection: torch.nn.Linear, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Any]:
    """An input, weight and bias for `F.linear` that equal `F.linear(projection(input), ...)`.

    Two consecutive Linear layers compose into one, and a GEMM of their weights often costs far less
    than projecting every row. The returned bias can be None only if `bias` is.
    """
    tensors = (projection.weight, projection.bias, weight, bias)
    if (
        tensors[1] is not None
        and weight.dtype == torch.float32
        and dispatch.has_kernel(weight)
        and not torch.is_autocast_enabled(weight.device.type)
    ):
        (output_size, inner_size), input_size = weight.shape, projection.in_features
        row_count = input.numel() // input_size
        folded_cost = output_size * input_size * (inner_size + row_count)
        if folded_cost < row_count * inner_size * (input_size + output_size):
            fold: Any = reference.fold if dispatch.is_traced_for_backend() else _Fold.apply
            weight, bias = fold(*tensors)
            return input, weight, bias
    return apply_linear(input, projection), weight, bias


def apply_linear(input: Tensor, linear: torch.nn.Linear) -> Tensor:
    """`linear(input)`. On the CPU a head with no blocks is faster than PyTorch's GEMM."""
    weight, bias = linear.weight, linear.bias
    is_supported = bias is not None and input.dim() > 1 and not native.is_gpu(weight.device)
    if not (is_supported and dispatch.has_kernel(weight)) or dispatch.is_traced_for_backend():
        return linear(input)
    output = head(input.flatten(0, -2), [weight, bias], [], _LINEAR_SETTINGS)
    return output if input.dim() == 2 else output.unflatten(0, input.shape[:-1])
