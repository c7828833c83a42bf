"""The op for one LSTM or GRU layer in one direction, and its autograd function."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import reference
from . import dispatch, native
from .recurrent_dispatch import FMA, Candidate, select_kernels

_Options = tuple[int, bool, bool, bool]  # cell_type, batch_first, reverse, last_only


class _Recurrent(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: _Options, candidate: Candidate, *tensors: Tensor | None
    ) -> tuple[Tensor, ...]:
        """`tensors` are the op's first eight arguments, from the input to the biases."""
        output, h_n, c_n, saved = native.kernels.recurrent_forward(
            *tensors, *options, any(ctx.needs_input_grad), candidate.forward
        )
        ctx.save_for_backward(saved, *tensors)
        ctx.options, ctx.tile_config = options, candidate.backward
        ctx.set_materialize_grads(False)
        return output, h_n, c_n

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, *tensors = ctx.saved_tensors
        cell_type, batch_first, reverse, last_only = ctx.options
        if last_only:
            grads = (None, *grads[1:])
        if torch.is_grad_enabled():

            def run_reference(*tensors: Any) -> Sequence[Tensor]:
                return reference.recurrent(*tensors, *ctx.options[:3])

            return None, None, *dispatch.compute_differentiable_grads(run_reference, tensors, grads)
        needs_grad = ctx.needs_input_grad[2:]
        options = cell_type, batch_first, reverse, needs_grad[0], any(needs_grad[4:])
        results = native.kernels.recurrent_backward(
            *grads, saved, *tensors[:6], *options, ctx.tile_config
        )
        results = (*results[:3], None, *results[3:])  # lengths have no gradient
        results = [
            grad if is_required else None
            for grad, is_required in zip(results, needs_grad, strict=True)
        ]
        return None, None, *results


def recurrent(
    input: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    lengths: Tensor | None,
    weights: Sequence[Any],
    cell_type: int = reference.LSTM,
    batch_first: bool = False,
    reverse: bool = False,
    last_only: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """`reference.recurrent`, which documents the arguments, on a kernel where one applies.

    `weights` holds weight_ih, weight_hh, both biases or None for each, and weight_hr if any.
    With `last_only`, the output sequence may be empty.
    """
    weight_ih, weight_hh, bias_ih, bias_hh, *weight_hr = weights
    if weight_hr:
        dispatch.check_fallback_allowed("proj_size")
    if weight_hr or not dispatch.has_kernel(weight_hh):
        arguments = (input, h0, c0, lengths, weight_ih, weight_hh, bias_ih, bias_hh)
        return reference.recurrent(*arguments, cell_type, batch_first, reverse, *weight_hr)
    dtype = dispatch.get_result_dtype(input, weight_hh)
    if cell_type == reference.GRU and input.is_cpu and torch.is_autocast_enabled("cpu"):
        # PyTorch autocasts only the GEMMs here, and combines them with a state in its own dtype.
        dtype = torch.promote_types(dtype, (input if h0 is None else h0).dtype)
    candidate = FMA
    if input.dim() == 3 and native.is_gpu(input.device):
        candidate = select_kernels(
            input, weight_hh.shape[-1], cell_type, dtype, batch_first
        ).candidate
    # The tensor-core kernels take states and parameters in the input's dtype.
    state_dtype = dtype if candidate.forward else torch.float32
    h0, c0, *parameters = [
        tensor
        if tensor is None or tensor.dtype is state_dtype
        else dispatch.convert_precision(tensor, state_dtype)
        for tensor in (h0, c0, *weights)
    ]
    tensors = (dispatch.to_storage_dtype(input, dtype), h0, c0, lengths, *parameters)
    options = cell_type, batch_first, reverse, last_only
    if torch.is_grad_enabled():
        output, h_n, c_n = _Recurrent.apply(options, candidate, *tensors)
    else:
        output, h_n, c_n, _ = native.kernels.recurrent_forward(
            *tensors, *options, False, candidate.forward
        )
    if dtype is torch.float32:
        return output, h_n, c_n
    return output.to(dtype), h_n.to(dtype), c_n.to(dtype)
