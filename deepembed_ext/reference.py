"""Reference implementations of the ops, in PyTorch.

These run wherever no kernel applies: float64, other devices and double backward. Given the same
seed tensor, they draw the same dropout masks as the kernels.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._utils.torch_internals import is_transform_active

# Cell types, numbered as in csrc/core/cells.h.
LSTM, RELU_LSTM, GRU = range(3)
# Activation types, numbered as in csrc/core/activation.h.
IDENTITY, RELU, LEAKY_RELU, GELU, TANH_GELU, SILU = range(6)
# The layers of a head's stage, as in csrc/ops/head.cpp. The last two describe its BatchNorm.
HAS_WEIGHT, HAS_BIAS, HAS_NORM, USES_BATCH, RECTIFIES_INPUT = 1, 2, 4, 8, 16


class HeadSettings(NamedTuple):
    """A head's layers. Its stages are the blocks, then a last Linear with the dropout before it."""

    stage_flags: list[int]
    activations: list[int]  # one per block
    negative_slopes: list[float]  # one per block
    dropout_rates: list[float]  # one per stage
    momenta: list[float]  # one per BatchNorm; a negative one selects a cumulative average
    epsilons: list[float]  # one per BatchNorm


class BagOptions(NamedTuple):
    """The settings of `embedding_bag`. The lists have each table's `padding_idx` and `sparse`."""

    is_mean: bool
    include_last_offset: bool
    padding_indices: Sequence[int | None]
    is_sparse: Sequence[bool]
    dropout_rate: float = 0.0
    requires_finite_weights: bool = False


def philox(counter: Sequence[Tensor], key0: Tensor, key1: Tensor) -> list[Tensor]:
    """Philox4x32-10, with each 32-bit word held in an int64."""
    mask = 0xFFFFFFFF
    c0, c1, c2, c3 = counter
    for _ in range(10):
        product0, product1 = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c2 = ((product1 >> 32) ^ c1 ^ key0) & mask, ((product0 >> 32) ^ c3 ^ key1) & mask
        c1, c3 = product1 & mask, product0 & mask
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return [c0, c1, c2, c3]


def dropout(input: Tensor, rate: float, seed: Tensor | None, stream: int) -> Tensor:
    """Dropout with the kernels' mask for `seed` and Philox `stream`, or torch's without a seed."""
    if seed is None or rate == 0:
        return F.dropout(input, rate) if rate else input
    block = torch.arange((input.numel() + 7) // 8, device=input.device)
    zero = torch.zeros_like(block)
    words = torch.stack(philox([block, block >> 32, zero + stream, zero], seed, seed >> 32), 1)
    samples = torch.stack([words & 0xFFFF, words >> 16], 2).flatten()[: input.numel()]
    keep_mask = samples.view(input.shape) >= math.ceil(rate * 65536)
    return input * keep_mask * (1 / (1 - rate) if rate < 1 else 0.0)


def embedding(
    cats: Tensor,
    nums: Tensor | None,
    tables: Sequence[Tensor],
    seed: Tensor | None = None,
    dropout_rate: float = 0.0,
    padding_indices: Sequence[int | None] | None = None,
    is_sparse: Sequence[bool] | None = None,
) -> Tensor:
    """Looks up each column of `cats` in its table, applies dropout, and appends `nums`.

    Args:
        cats: indices `[..., N]`.
        nums: numeric columns `[..., M]`, or None.
        tables: N weights `[cardinality, width]`.
        seed: the int64 dropout seed, of shape [1]. With None, torch draws the mask.
        dropout_rate: applies to the embeddings only.
        padding_indices, is_sparse: each table's `padding_idx` and `sparse`, as in `F.embedding`.

    Returns:
        `[..., sum(widths) + M]`.
    """
    if cats.shape[-1] != len(tables):
        raise RuntimeError(f"cats has {cats.shape[-1]} columns, but there are {len(tables)} tables")
    outputs = []
    for column, table in enumerate(tables):
        try:
            rows = F.embedding(
                cats[..., column],
                table,
                padding_idx=padding_indices[column] if padding_indices else None,
                sparse=is_sparse[column] if is_sparse else False,
            )
        except IndexError:
            raise IndexError(
                f"categorical column {column} holds an index outside 0 to {len(table) - 1}"
            ) from None
        outputs.append(dropout(rows, dropout_rate, seed, column))
    return torch.cat(outputs if nums is None else [*outputs, nums], -1)


def _can_read_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or torch.compiler.is_compiling() or is_transform_active())


def _sum_bags(rows: Tensor, offsets: Tensor | None, include_last_offset: bool) -> Tensor:
    """Sums `rows`, which are `[B, L, width]`, or `[lookup_count, width]` with `offsets`."""
    if offsets is None:
        return rows.sum(1)
    lookups = torch.arange(rows.shape[0], device=rows.device)
    # Row 0 of the sums, and the last with include_last_offset, take the lookups in no bag.
    sums = rows.new_zeros(offsets.shape[0] + 1, rows.shape[1])
    sums = sums.index_add(0, torch.searchsorted(offsets.contiguous(), lookups, right=True), rows)
    return sums[1:-1] if include_last_offset else sums[1:]


def _check_offsets(offsets: Tensor, lookup_count: int, table_index: int) -> None:
    if offsets[:1].any() or (offsets.diff() < 0).any() or (offsets > lookup_count).any():
        raise ValueError(
            f"the offsets of table {table_index} must start at 0, never decrease, "
            f"and be at most {lookup_count}"
        )


def embedding_bag(
    tables: Sequence[Tensor],
    indices: Sequence[Tensor],
    offsets: Sequence[Tensor],
    weights: Sequence[Tensor],
    options: BagOptions,
    seed: Tensor | None = None,
) -> Tensor:
    """Pools each table's bags, applies dropout, and concatenates the results.

    It avoids `F.embedding_bag`, which has neither a double backward nor a forward mode.

    Args:
        tables: N weights `[cardinality, width]`.
        indices: for each table, `[B, L]` or 1-D.
        offsets: the starts of the bags, for each 1-D entry of `indices` in turn.
        weights: empty, or a factor for each element of `indices`.
        options: the pooling and dropout settings.
        seed: the int64 dropout seed, of shape [1]. With None, torch draws the mask.

    Returns:
        `[B, sum(widths)]`.
    """
    outputs, remaining_offsets = [], iter(offsets)
    for index, (table, lookups) in enumerate(zip(tables, indices, strict=True)):
        starts = next(remaining_offsets) if lookups.dim() == 1 else None
        if starts is not None and _can_read_values(starts):
            _check_offsets(starts, len(lookups), index)
        padding_index = options.padding_indices[index]
        try:
            rows = F.embedding(lookups, table, padding_index, sparse=options.is_sparse[index])
        except IndexError:
            raise IndexError(f"table {index} takes indices 0 to {len(table) - 1}") from None
        if weights:
            is_checked = options.requires_finite_weights and _can_read_values(weights[index])
            if is_checked and not weights[index].isfinite().all():
                raise ValueError(f"the per_sample_weights of table {index} must be finite")
            rows = rows * weights[index].unsqueeze(-1)
        is_counted = (lookups != (-1 if padding_index is None else padding_index)).unsqueeze(-1)
        pooled = _sum_bags(rows.where(is_counted, 0), starts, options.include_last_offset)
        if options.is_mean:
            counts = _sum_bags(is_counted.long(), starts, options.include_last_offset)
            pooled = pooled / counts.clamp(min=1)
        outputs.append(dropout(pooled, options.dropout_rate, seed, index))
    return torch.cat(outputs, -1)


def fold(
    inner_weight: Tensor, inner_bias: Tensor, outer_weight: Tensor, outer_bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The weight and bias of the one Linear that equals `outer(inner(x))`."""
    return outer_weight @ inner_weight, F.linear(inner_bias, outer_weight, outer_bias)


def _run_step(
    cell_type: int, input_gates: Tensor, hidden_gates: Tensor, c: Tensor
) -> tuple[Tensor, Tensor]:
    if cell_type == GRU:
        input_r, input_z, input_n = input_gates.chunk(3, 1)
        h_r, h_z, h_n = hidden_gates.chunk(3, 1)
        candidate = torch.tanh(input_n + torch.sigmoid(input_r + h_r) * h_n)
        c = candidate + torch.sigmoid(input_z + h_z) * (c - candidate)
        return c, c
    activation = torch.relu if cell_type == RELU_LSTM else torch.tanh
    i, f, g, o = (input_gates + hidden_gates).chunk(4, 1)
    c = torch.sigmoid(f) * c + torch.sigmoid(i) * activation(g)
    return torch.sigmoid(o) * activation(c), c


def recurrent(
    input: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    lengths: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    cell_type: int = LSTM,
    batch_first: bool = False,
    reverse: bool = False,
    weight_hr: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """One LSTM or GRU layer in one direction.

    Args:
        input: `[steps, batch, input_size]`, or `[batch, steps, input_size]` with `batch_first`.
        h0, c0: initial states `[batch, hidden_size]`, or None for zeros. A GRU takes h0 for both.
        lengths: the number of steps in each row, or None for all. Later steps output zero.
        weight_ih, weight_hh, bias_ih, bias_hh, weight_hr: the parameters, as in torch.nn.
        cell_type: LSTM, RELU_LSTM or GRU.
        reverse: whether to run from the last step to the first.

    Returns:
        The output `[steps, batch, hidden_size]`, the final h and the final c.
    """
    input = input.transpose(0, 1) if batch_first else input
    step_count, batch_size, _ = input.shape
    is_active = None
    if lengths is not None:
        if lengths.shape != (batch_size,) or (
            not torch.compiler.is_compiling()
            and bool(((lengths < 0) | (lengths > step_count)).any())
        ):
            raise ValueError(f"lengths must hold {batch_size} values from 0 to {step_count}")
        is_active = (torch.arange(step_count, device=input.device)[:, None] < lengths)[..., None]
        input = input.where(is_active, 0)
    hidden_size = len(weight_hh) // (3 if cell_type == GRU else 4)
    h = input.new_zeros(batch_size, weight_hh.shape[1]) if h0 is None else h0
    c = input.new_zeros(batch_size, hidden_size) if c0 is None else c0
    input_gates = F.linear(input, weight_ih, bias_ih).unbind()
    outputs = []
    for step_index in reversed(range(step_count)) if reverse else range(step_count):
        new_h, new_c = _run_step(
            cell_type, input_gates[step_index], F.linear(h, weight_hh, bias_hh), c
        )
        if weight_hr is not None:
            new_h = F.linear(new_h, weight_hr)
        if is_active is not None:
            new_h = new_h.where(is_active[step_index], h)
            new_c = new_c.where(is_active[step_index], c)
        h, c = new_h, new_c
        outputs.append(h)
    output = torch.stack(outputs[::-1] if reverse else outputs)
    return output if is_active is None else output.where(is_active, 0), h, c


def apply_activation(input: Tensor, activation_type: int, negative_slope: float) -> Tensor:
    """Applies one of the head's activation types. Only LEAKY_RELU reads `negative_slope`."""
    if activation_type == LEAKY_RELU:
        return F.leaky_relu(input, negative_slope)
    if activation_type in (GELU, TANH_GELU):
        return F.gelu(input, approximate="none" if activation_type == GELU else "tanh")
    if activation_type == SILU:
        return F.silu(input)
    return input.relu() if activation_type == RELU else input


def split_head_parameters(parameters: Sequence[Any], stage_flags: Sequence[int]) -> list[list[Any]]:
    """`[weight, bias, gamma, beta]` for each stage of a head, with None for those that it lacks."""
    remaining = iter(parameters)
    masks = HAS_WEIGHT, HAS_BIAS, HAS_NORM, HAS_NORM
    return [[next(remaining) if flags & mask else None for mask in masks] for flags in stage_flags]


def head(
    input: Tensor,
    parameters: Sequence[Tensor],
    buffers: Sequence[Tensor],
    settings: HeadSettings,
    seed: Tensor | None,
    dilations: Sequence[int] = (),
) -> Tensor:
    """[dropout, Linear, ReLU, BatchNorm, activation] for each block, then dropout and a Linear.

    Args:
        input: `[batch, width]`, or `[batch, steps, width]` with `dilations`.
        parameters: those of weight, bias, gamma and beta that each stage has.
        buffers: each BatchNorm's running mean, running variance and batch count. They are updated.
        settings: which of the layers each stage has, and their options.
        seed: the int64 dropout seed, of shape [1]. With None, torch draws the masks.
        dilations: one per block, to make its Linear a causal convolution. The weight's columns
            are then grouped by tap, oldest first.
    """
    norm_index = 0
    for stage, tensors in enumerate(split_head_parameters(parameters, settings.stage_flags)):
        weight, bias, gamma, beta = tensors
        flags = settings.stage_flags[stage]
        if stage < len(dilations):
            tap_count, step_count = weight.shape[1] // input.shape[2], input.shape[1]
            lags = [tap * dilations[stage] for tap in reversed(range(tap_count))]
            input = torch.cat([F.pad(input, (0, 0, lag, 0))[:, :step_count] for lag in lags], 2)
        input = dropout(input, settings.dropout_rates[stage], seed, stage)
        if flags & HAS_WEIGHT:
            input = F.linear(input, weight, bias)
        if flags & RECTIFIES_INPUT:
            input = input.relu()
        if flags & HAS_NORM:
            mean, variance, batch_count = buffers[3 * norm_index : 3 * norm_index + 3]
            momentum, epsilon = settings.momenta[norm_index], settings.epsilons[norm_index]
            uses_batch_stats = bool(flags & USES_BATCH)
            if momentum < 0:
                momentum = 1 / (int(batch_count) + 1) if uses_batch_stats else 0.0
            norm_arguments = mean, variance, gamma, beta, uses_batch_stats, momentum, epsilon
            input = F.batch_norm(input.flatten(0, -2), *norm_arguments).view_as(input)
            if uses_batch_stats:
                batch_count.add_(1)
            norm_index += 1
        if stage < len(settings.activations):
            input = apply_activation(
                input, settings.activations[stage], settings.negative_slopes[stage]
            )
    return input
