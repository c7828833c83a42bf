"""Fake implementations, which give torch.compile the output shapes of each op."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..reference import split_head_parameters
from . import native as native  # defines the ops
from .embedding_bag import NO_GRAD, SPARSE_GRAD


def _register_fake[Function: Callable[..., object]](function: Function) -> Function:
    torch.library.register_fake(f"deepembed_ext::{function.__name__}", function)
    return function


def _make_output(
    prototype: Tensor,
    shape: Sequence[int],
    is_required: bool = True,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """An op returns a tensor of shape [0] for an output that is not required."""
    return prototype.new_empty(shape if is_required else (0,), dtype=dtype)


def _round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


@_register_fake
def embedding_forward(
    cats: Tensor, nums: Tensor | None, tables: list[Tensor], *_: object
) -> Tensor:
    sources = tables if nums is None else [*tables, nums]
    return _make_output(sources[0], (*cats.shape[:-1], sum(source.shape[-1] for source in sources)))


@_register_fake
def embedding_backward(
    grad: Tensor,
    cats: Tensor,
    cardinalities: list[int],
    widths: list[int],
    needs_grad: list[bool],
    *_: object,
) -> list[Tensor]:
    return [
        _make_output(grad, (cardinality, width), is_required)
        for cardinality, width, is_required in zip(cardinalities, widths, needs_grad, strict=True)
    ]


@_register_fake
def embedding_bag_forward(
    tables: list[Tensor],
    indices: list[Tensor],
    offsets: list[Tensor],
    weights: list[Tensor],
    padding_indices: list[int],
    is_mean: bool,
    include_last_offset: bool,
    *_: object,
) -> Tensor:
    has_offsets = indices[0].dim() == 1
    bag_count = offsets[0].shape[0] - include_last_offset if has_offsets else indices[0].shape[0]
    return _make_output(tables[0], (bag_count, sum(table.shape[1] for table in tables)))


@_register_fake
def embedding_bag_backward(
    grad: Tensor,
    tables: list[Tensor],
    indices: list[Tensor],
    offsets: list[Tensor],
    weights: list[Tensor],
    padding_indices: list[int],
    is_mean: bool,
    include_last_offset: bool,
    cardinalities: list[int],
    widths: list[int],
    grad_layouts: list[int],
    *_: object,
) -> list[Tensor]:
    grads, sparse_indices = [], []
    for row_count, width, layout in zip(cardinalities, widths, grad_layouts, strict=True):
        shape = (row_count, width)
        if layout == SPARSE_GRAD:
            shape = (torch.library.get_ctx().new_dynamic_size(), width)  # type: ignore[assignment]
            sparse_indices.append(_make_output(grad, (1, shape[0]), dtype=torch.int64))
        grads.append(_make_output(grad, shape, layout != NO_GRAD))
    weight_grads = [_make_output(grad, weight.shape) for weight in weights] if tables else []
    return [*grads, *weight_grads, *sparse_indices]


@_register_fake
def sparse_adam_step(*_: object) -> None:
    return None


@_register_fake
def recurrent_forward(
    input: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    lengths: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    cell_type: int,
    batch_first: bool,
    reverse: bool,
    last_only: bool,
    save: bool,
    tile_config: list[int],
) -> tuple[Tensor, ...]:
    hidden_size = weight_hh.shape[1]
    step_count, batch_size, _ = input.transpose(0, 1).shape if batch_first else input.shape
    if tile_config:
        saved_shape = (step_count, _round_up(batch_size, 4), 5 * tile_config[0])
    else:
        saved_shape = (step_count, batch_size, 6 * _round_up(hidden_size, 16))
    return (
        _make_output(input, (step_count, batch_size, hidden_size), not last_only),
        _make_output(weight_hh, (batch_size, hidden_size)),
        _make_output(weight_hh, (batch_size, hidden_size)),
        _make_output(input, saved_shape, save, torch.float32),
    )


@_register_fake
def recurrent_backward(
    grad_output: Tensor | None,
    grad_h_n: Tensor | None,
    grad_c_n: Tensor | None,
    saved: Tensor,
    input: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    lengths: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    cell_type: int,
    batch_first: bool,
    reverse: bool,
    input_needs_grad: bool,
    weights_need_grad: bool,
    tile_config: list[int],
) -> tuple[Tensor, ...]:
    state_shape = (input.shape[0 if batch_first else 1], weight_hh.shape[1])
    bias_shape = weight_hh.shape[:1]
    return (
        _make_output(input, input.shape, input_needs_grad),
        _make_output(weight_hh, state_shape, h0 is not None),
        _make_output(weight_hh, state_shape, c0 is not None),
        *(
            _make_output(weight_hh, shape, weights_need_grad)
            for shape in (weight_ih.shape, weight_hh.shape, bias_shape, bias_shape)
        ),
    )


@_register_fake
def head_forward(
    input: Tensor,
    parameters: list[Tensor],
    buffers: list[Tensor],
    stage_flags: list[int],
    *options: object,
) -> tuple[Tensor, Tensor]:
    row_count, save = math.prod(input.shape[:-1]), bool(options[-1])
    widths = [input.shape[-1]]
    for weight, *_ in split_head_parameters(parameters, stage_flags):
        widths.append(widths[-1] if weight is None else weight.shape[0])
    saved_size = (row_count + 2) * sum(_round_up(width, 16) for width in widths[1:-1])
    output = _make_output(input, (*input.shape[:-1], widths[-1]))
    return output, _make_output(input, (saved_size,), save, torch.float32)


@_register_fake
def head_backward(
    grad: Tensor, saved: Tensor, input: Tensor, parameters: list[Tensor], *options: object
) -> list[Tensor]:
    input_needs_grad = bool(options[-1])
    parameter_grads = [_make_output(parameter, parameter.shape) for parameter in parameters]
    return [_make_output(input, input.shape, input_needs_grad), *parameter_grads]


@_register_fake
def fold_forward(
    inner_weight: Tensor, inner_bias: Tensor, outer_weight: Tensor, outer_bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    output_size, input_size = outer_weight.shape[0], inner_weight.shape[1]
    weight = _make_output(inner_weight, (output_size, input_size))
    return weight, _make_output(inner_weight, (output_size,))


@_register_fake
def fold_backward(
    grad_weight: Tensor, grad_bias: Tensor, *parameters: Tensor
) -> tuple[Tensor, ...]:
    return tuple(_make_output(parameter, parameter.shape) for parameter in parameters)


@_register_fake
def adam_step(*_: object) -> None:
    return None


@_register_fake
def capturable_adam_step(*_: object) -> None:
    return None


@_register_fake
def loss_forward_backward(prediction: Tensor, *_: object) -> Tensor:
    return _make_output(prediction, prediction.shape)


@_register_fake
def gather_batch(
    sources: list[Tensor],
    window_lengths: list[int],
    window_starts: list[Tensor],
    order: Tensor | None,
    batch_size: int,
    cursor: Tensor,
    learning_rates: Tensor | None,
    learning_rate: Tensor | None,
    seed: Tensor | None,
    seed_count: int,
) -> list[Tensor]:
    batches = [
        _make_output(source, (batch_size, *([length] if length else []), *source.shape[1:]))
        for source, length in zip(sources, window_lengths, strict=True)
    ]
    return [*batches, _make_output(cursor, (1,)), _make_output(cursor, (seed_count,))]
