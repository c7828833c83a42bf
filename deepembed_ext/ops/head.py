"""The op for Linear, BatchNorm, activation and dropout layers, and its autograd function."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import reference
from .._utils.torch_internals import foreach_copy_
from ..reference import HAS_NORM, HAS_WEIGHT, USES_BATCH, HeadSettings
from . import dispatch, native


def _upcast_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Converts the half-precision `tensors` to float32, in one GPU launch and outside autograd."""
    results = [
        torch.empty_like(tensor, dtype=torch.float32)
        if tensor.dtype in (torch.bfloat16, torch.float16)
        else tensor
        for tensor in tensors
    ]
    _copy_tensors(results, tensors)
    return results


def _copy_tensors(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies each source that differs from its target, in one launch for each pair of dtypes."""
    # On a GPU, torch 2.10's `_foreach_copy_` writes every target in the dtype of the first.
    groups: dict[tuple[torch.dtype, torch.dtype], list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        if target is not source:
            groups[target.dtype, source.dtype].append((target, source.detach()))
    for pairs in groups.values():
        foreach_copy_([pair[0] for pair in pairs], [pair[1] for pair in pairs])


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        buffers: Sequence[Tensor],
        settings: HeadSettings,
        seed: Tensor | None,
        dilations: Sequence[int],
        upcast_parameters: Sequence[Tensor],
        input: Tensor,
        *parameters: Tensor,
    ) -> Tensor:
        """`upcast_parameters` holds float32 copies of half-precision `parameters`, or is empty."""
        save = any(ctx.needs_input_grad)
        output, saved = native.kernels.head_forward(
            input,
            upcast_parameters or parameters,
            buffers,
            *settings,
            seed,
            dilations,
            save,
        )
        ctx.save_for_backward(saved, seed, input, *parameters, *upcast_parameters)
        ctx.parameter_count = len(parameters)
        ctx.buffers, ctx.settings, ctx.dilations = buffers, settings, dilations
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, seed, input, *tensors = ctx.saved_tensors
        parameters, upcast_parameters = (
            tensors[: ctx.parameter_count],
            tensors[ctx.parameter_count :],
        )
        if torch.is_grad_enabled():

            def run_reference(input: Tensor, *parameters: Tensor) -> list[Tensor]:
                buffers = [buffer.clone() for buffer in ctx.buffers]
                return [
                    reference.head(input, parameters, buffers, ctx.settings, seed, ctx.dilations)
                ]

            grads = dispatch.compute_differentiable_grads(
                run_reference, [input, *parameters], [grad]
            )
        else:
            input_needs_grad = ctx.needs_input_grad[5]
            grads = native.kernels.head_backward(
                grad,
                saved,
                input,
                upcast_parameters or parameters,
                *ctx.settings[:4],
                seed,
                ctx.dilations,
                input_needs_grad,
            )
            if upcast_parameters:
                downcast_grads = [
                    grad if grad.dtype == parameter.dtype else torch.empty_like(parameter)
                    for parameter, grad in zip(parameters, grads[1:], strict=True)
                ]
                _copy_tensors(downcast_grads, grads[1:])
                grads = [grads[0], *downcast_grads]
            if not input_needs_grad:
                grads = [None, *grads[1:]]
        return None, None, None, None, None, *grads


def _fill_missing_tensors(
    parameters: Sequence[Any], buffers: Sequence[Any], settings: HeadSettings, weight: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    """Replaces each None of a BatchNorm with a constant. `weight` is the first Linear's."""
    filled_parameters: list[Tensor] = []
    filled_buffers: list[Tensor] = []
    width = weight.shape[1]

    def fill_vector(tensor: Tensor | None, value: float) -> Tensor:
        return weight.new_full((width,), value) if tensor is None else tensor

    stages = reference.split_head_parameters(parameters, settings.stage_flags)
    for flags, (*linear_tensors, gamma, beta) in zip(settings.stage_flags, stages, strict=True):
        filled_parameters += [tensor for tensor in linear_tensors if tensor is not None]
        if flags & HAS_WEIGHT:
            width = linear_tensors[0].shape[0]
        if flags & HAS_NORM:
            mean, variance, batch_count = buffers[len(filled_buffers) : len(filled_buffers) + 3]
            if batch_count is None:
                batch_count = weight.new_zeros((), dtype=torch.int64)
            filled_parameters += [fill_vector(gamma, 1), fill_vector(beta, 0)]
            filled_buffers += [fill_vector(mean, 0), fill_vector(variance, 1), batch_count]
    return filled_parameters, filled_buffers


def _split_first_block(settings: HeadSettings) -> tuple[HeadSettings, HeadSettings]:
    """The settings of a head with only the first block, and of one with the other stages."""
    norm_count = 1 if settings.stage_flags[0] & HAS_NORM else 0
    counts = [1, 1, 1, 1, norm_count, norm_count]
    fields: list[tuple[Any, int]] = list(zip(settings, counts, strict=True))
    first = HeadSettings(*[values[:count] for values, count in fields])
    first.stage_flags.append(0)
    first.dropout_rates.append(0.0)
    return first, HeadSettings(*[values[count:] for values, count in fields])


def head(
    input: Tensor,
    parameters: Sequence[Any],
    buffers: Sequence[Any],
    settings: HeadSettings,
    dilations: Sequence[int] = (),
) -> Tensor:
    """`reference.head`, which documents the arguments, on a kernel where one applies.

    The head must have a Linear. Any tensor of a BatchNorm may be None.
    """
    starts_with_linear = settings.stage_flags[0] & HAS_WEIGHT
    weight = parameters[0]
    if not starts_with_linear:
        weight = next(tensor for tensor in parameters if tensor is not None and tensor.dim() > 1)
    for tensor in (*parameters, *buffers):
        if tensor is None:
            parameters, buffers = _fill_missing_tensors(parameters, buffers, settings, weight)
            break
    if not dispatch.has_kernel(weight):
        return reference.head(input, parameters, buffers, settings, None, dilations)
    dtype = dispatch.get_result_dtype(input, weight)
    stored_input = dispatch.to_storage_dtype(input, dtype)
    if not starts_with_linear and stored_input.dtype not in (input.dtype, torch.float32):
        # Autocast rounds only a Linear's input. A BatchNorm of raw features needs their precision.
        first, others = _split_first_block(settings)
        parameter_count, buffer_count = 2 * len(first.epsilons), 3 * len(first.epsilons)
        input = reference.head(
            input, parameters[:parameter_count], buffers[:buffer_count], first, None
        )
        return head(input, parameters[parameter_count:], buffers[buffer_count:], others)
    upcast_parameters: Sequence[Tensor] = ()
    kernel_buffers = buffers
    if weight.dtype != torch.float32:
        tensors = _upcast_tensors([*parameters, *buffers])
        upcast_parameters, kernel_buffers = tensors[: len(parameters)], tensors[len(parameters) :]
    seed = dispatch.draw_seed(weight) if any(settings.dropout_rates) else None
    if torch.is_grad_enabled():
        output = _Head.apply(
            kernel_buffers, settings, seed, dilations, upcast_parameters, stored_input, *parameters
        )
    else:
        output, _ = native.kernels.head_forward(
            stored_input,
            upcast_parameters or parameters,
            kernel_buffers,
            *settings,
            seed,
            dilations,
            False,
        )
    if kernel_buffers is not buffers and any(flags & USES_BATCH for flags in settings.stage_flags):
        _copy_tensors(buffers, kernel_buffers)
    return dispatch.cast(output, dtype)
