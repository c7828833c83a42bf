"""The multi-table pooled embedding op and its autograd function."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..reference import BagOptions
from . import dispatch, native

# The layouts of a table's gradient, numbered as in csrc/ops/embedding_bag.cpp.
NO_GRAD, DENSE_GRAD, SPARSE_GRAD = range(3)


def _get_kernel_options(options: BagOptions) -> tuple[list[int], bool, bool]:
    padding_indices = [-1 if index is None else index for index in options.padding_indices]
    return padding_indices, options.is_mean, options.include_last_offset


def _run_forward(
    options: BagOptions,
    seed: Tensor | None,
    tables: Sequence[Tensor],
    indices: Sequence[Tensor],
    offsets: Sequence[Tensor],
    weights: Sequence[Tensor],
) -> Tensor:
    return native.kernels.embedding_bag_forward(
        tables,
        indices,
        offsets,
        weights,
        *_get_kernel_options(options),
        options.requires_finite_weights,
        seed,
        options.dropout_rate,
    )


class _EmbeddingBag(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        options: BagOptions,
        seed: Tensor | None,
        indices: Sequence[Tensor],
        offsets: Sequence[Tensor],
        *tables_and_weights: Tensor,
    ) -> Tensor:
        table_count = len(indices)
        tables, weights = tables_and_weights[:table_count], tables_and_weights[table_count:]
        output = _run_forward(options, seed, tables, indices, offsets, weights)
        # Only the gradient of the weights depends on the values of the tables.
        saved_tables = tables if any(weight.requires_grad for weight in weights) else ()
        ctx.save_for_backward(seed, *saved_tables, *indices, *offsets, *weights)
        ctx.saved_counts = len(saved_tables), table_count, len(offsets), len(weights)
        ctx.options, ctx.shapes = options, [table.shape for table in tables]
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        seed, *saved_tensors = ctx.saved_tensors
        remaining = iter(saved_tensors)
        tables, indices, offsets, weights = (
            list(islice(remaining, count)) for count in ctx.saved_counts
        )
        options, table_count = ctx.options, len(indices)
        grads: list[Any]  # a tensor or None for each table, then for each of the weights
        if torch.is_grad_enabled():
            tables = tables or [grad.new_zeros(shape, requires_grad=True) for shape in ctx.shapes]
            grads = dispatch.compute_differentiable_grads(
                lambda *inputs: [
                    reference.embedding_bag(
                        inputs[:table_count], indices, offsets, inputs[table_count:], options, seed
                    )
                ],
                [*tables, *weights],
                [grad],
            )
            return None, None, None, None, *grads
        layouts = [
            (SPARSE_GRAD if is_sparse else DENSE_GRAD) if needs_grad else NO_GRAD
            for needs_grad, is_sparse in zip(
                ctx.needs_input_grad[4:], options.is_sparse, strict=False
            )
        ]
        results = native.kernels.embedding_bag_backward(
            grad,
            tables,
            indices,
            offsets,
            weights,
            *_get_kernel_options(options),
            [shape[0] for shape in ctx.shapes],
            [shape[1] for shape in ctx.shapes],
            layouts,
            seed,
            options.dropout_rate,
        )
        grad_count = table_count + len(tables)
        grads, sparse_indices = results[:grad_count], iter(results[grad_count:])
        for index, layout in enumerate(layouts):
            if layout == NO_GRAD:
                grads[index] = None
            elif layout == SPARSE_GRAD:
                grads[index] = torch.sparse_coo_tensor(
                    next(sparse_indices), grads[index], ctx.shapes[index], check_invariants=False
                )
        return None, None, None, None, *grads, *[None] * (len(weights) - len(tables))


def embedding_bag(
    tables: Sequence[Tensor],
    indices: Sequence[Tensor],
    offsets: Sequence[Tensor],
    weights: Sequence[Tensor],
    options: BagOptions,
) -> Tensor:
    """`reference.embedding_bag`, which documents the arguments, on a kernel where one applies.

    The device's kernels must store the dtype of the tables, if it is half precision.
    """
    if not dispatch.has_kernel(tables[0]):
        return reference.embedding_bag(tables, indices, offsets, weights, options)
    if indices[0].device != tables[0].device:
        raise RuntimeError(
            f"input is on {indices[0].device}, but the tables are on {tables[0].device}"
        )
    seed = dispatch.draw_seed(tables[0]) if options.dropout_rate else None
    if torch.is_grad_enabled():
        return _EmbeddingBag.apply(options, seed, indices, offsets, *tables, *weights)
    return _run_forward(options, seed, tables, indices, offsets, weights)
