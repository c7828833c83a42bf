"""The multi-table embedding op and its autograd function."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference
from . import dispatch, native


class _Options(NamedTuple):
    dropout_rate: float
    padding_indices: Sequence[int | None] | None
    is_sparse: Sequence[bool] | None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        options: _Options,
        cats: Tensor,
        seed: Tensor | None,
        nums: Tensor | None,
        *tables: Tensor,
    ) -> Tensor:
        output = native.kernels.embedding_forward(cats, nums, tables, seed, options.dropout_rate)
        ctx.save_for_backward(cats, seed)
        ctx.options, ctx.shapes = options, [table.shape for table in tables]
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cats, seed = ctx.saved_tensors
        dropout_rate, padding_indices, is_sparse = ctx.options
        nums_needs_grad, *needs_grad = ctx.needs_input_grad[3:]
        cardinalities = [shape[0] for shape in ctx.shapes]
        widths = [shape[1] for shape in ctx.shapes]
        embedding_width = sum(widths)
        grads: list[Any]  # a tensor or None for each table
        if not any(needs_grad):
            grads = [None] * len(needs_grad)
        elif torch.is_grad_enabled():
            # The lookup is linear in the tables, so their gradients do not depend on their values.
            grads = dispatch.compute_differentiable_grads(
                lambda *tables: [reference.embedding(cats, None, tables, seed, *ctx.options)],
                [grad.new_zeros(shape, requires_grad=True) for shape in ctx.shapes],
                [grad[..., :embedding_width]],
            )
        else:
            keys, needs_kernel = cats, needs_grad
            # Without dropout, a sparse gradient's values are its table's columns of `grad`.
            slices_grad = is_sparse and not dropout_rate and native.is_gpu(grad.device)
            if slices_grad:
                needs_kernel = [
                    table_needs_grad and not table_is_sparse
                    for table_needs_grad, table_is_sparse in zip(needs_grad, is_sparse, strict=True)
                ]
            elif is_sparse:
                keys, cardinalities = _enumerate_sparse_lookups(cats, cardinalities, is_sparse)
            grads = native.kernels.embedding_backward(
                grad, keys, cardinalities, widths, needs_kernel, seed, dropout_rate
            )
            if slices_grad:
                for index, columns in enumerate(grad[..., :embedding_width].split(widths, -1)):
                    if is_sparse[index] and needs_grad[index]:
                        grads[index] = columns.reshape(-1, widths[index])
            if padding_indices or is_sparse or not all(needs_grad):
                grads = [
                    _apply_table_options(ctx.options, index, ctx.shapes[index], cats, table_grad)
                    if needs_grad[index]
                    else None
                    for index, table_grad in enumerate(grads)
                ]
        return None, None, None, grad[..., embedding_width:] if nums_needs_grad else None, *grads


def _apply_table_options(
    options: _Options, table_index: int, table_shape: torch.Size, cats: Tensor, grad: Tensor
) -> Tensor:
    """Applies one table's `padding_idx` and `sparse` to `grad`, the kernel's result."""
    padding_index = options.padding_indices[table_index] if options.padding_indices else None
    if options.is_sparse and options.is_sparse[table_index]:
        return _make_sparse_grad(cats[..., table_index], grad, table_shape, padding_index)
    if padding_index is not None:
        grad[padding_index].zero_()
    return grad


def _enumerate_sparse_lookups(
    cats: Tensor, cardinalities: list[int], is_sparse: Sequence[bool]
) -> tuple[Tensor, list[int]]:
    """Gives each lookup in a sparse table a distinct key, so the kernel only applies dropout."""
    lookup_count = cats.shape[:-1].numel()
    lookup_indices = torch.arange(lookup_count, device=cats.device).view(cats.shape[:-1])
    keys, key_counts = cats.to(torch.int64, copy=True), list(cardinalities)
    for table_index, table_is_sparse in enumerate(is_sparse):
        if table_is_sparse:
            keys[..., table_index] = lookup_indices
            key_counts[table_index] = max(lookup_count, 1)
    return keys, key_counts


def _make_sparse_grad(
    indices: Tensor, values: Tensor, shape: torch.Size, padding_index: int | None
) -> Tensor:
    indices, values = indices.flatten().long(), values[: indices.numel()]
    if padding_index is not None:
        is_retained = indices != padding_index
        indices, values = indices[is_retained], values[is_retained]
    if native.is_gpu(values.device):
        # The optimizer may run before an invalid index is raised, and would write out of bounds.
        clamped = indices.clamp(0, shape[0] - 1)
        indices, values = clamped, values.where((clamped == indices)[:, None], 0)
    return torch.sparse_coo_tensor(indices[None], values, shape, check_invariants=False)


def embedding(
    cats: Tensor,
    nums: Tensor | None,
    tables: Sequence[Tensor],
    dropout_rate: float = 0.0,
    padding_indices: Sequence[int | None] | None = None,
    is_sparse: Sequence[bool] | None = None,
) -> Tensor:
    """`reference.embedding`, which documents the arguments, on a kernel where one applies."""
    weight = tables[0] if tables else nums  # determines the device and dtype
    if weight is None:
        raise RuntimeError("there are neither categorical nor numeric columns")
    if not dispatch.has_kernel(weight):
        return reference.embedding(
            cats, nums, tables, None, dropout_rate, padding_indices, is_sparse
        )
    if not (cats.is_cpu and weight.is_cpu) and cats.device != weight.device:
        raise RuntimeError(f"cats is on {cats.device}, but the tables are on {weight.device}")
    dtype = weight.dtype
    if nums is not None and nums.dtype != dtype and torch.is_autocast_enabled(weight.device.type):
        nums = nums.to(dtype)
    if (
        dtype is not torch.float32
        and dtype not in native.devices[weight.device.type].storage_dtypes
    ):
        tables = [dispatch.convert_precision(table, torch.float32) for table in tables]
        nums = None if nums is None else dispatch.convert_precision(nums, torch.float32)
    seed = dispatch.draw_seed(weight) if dropout_rate else None
    if torch.is_grad_enabled():
        options = _Options(dropout_rate, padding_indices, is_sparse)
        output = _Embedding.apply(options, cats, seed, nums, *tables)
    else:
        output = native.kernels.embedding_forward(cats, nums, tables, seed, dropout_rate)
    return dispatch.cast(output, dtype)
