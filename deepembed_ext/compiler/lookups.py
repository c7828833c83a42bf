"""Replaces embedding lookups, with their concatenation and dropout, by the multi-table op."""

import operator
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .. import ops
from .._utils.torch_internals import unsafe_view
from ..nn.embedding_bag import MIN_LOOKUPS
from .nodes import (
    bind_arguments,
    erase_unused,
    estimate_element_count,
    get_example,
    get_only_user,
    get_storage_ids,
    has_native_kernel,
    insert_call,
    is_call,
    is_dense_tensor,
    iterate_between,
    parse_dropout,
)

_CATS = (torch.cat, torch.concat, torch.concatenate)
# Calls that may take the indices or tables while a lookup moves past them.
_READ_ONLY_CALLS = (operator.getitem, "float", "int", "long", "size", "to", "unbind", torch.unbind)
# A call of the op costs as much as several calls of F.embedding. It needs this many tables, or
# MIN_LOOKUPS indices in tables that get a gradient.
_MIN_TABLE_COUNT = 4


class _Lookup(NamedTuple):
    """A call of F.embedding."""

    node: fx.Node
    indices: fx.Node
    table: fx.Node
    padding_index: int | None


def fuse_lookups(graph: fx.Graph) -> None:
    """Rewrites the lookups in `graph` for which the op is faster."""
    for node in list(graph.nodes):
        if is_call(node, *_CATS, torch.stack):
            _fuse_concatenation(node)
    for node in list(graph.nodes):
        if (lookup := _parse_lookup(node)) and _is_op_faster([lookup]):
            node.replace_all_uses_with(_insert_op([lookup], node))
            graph.erase_node(node)
    for node in list(graph.nodes):
        if is_call(node, ops.embedding):
            _absorb_dropout(node)
            _absorb_numeric_columns(node)


def _parse_lookup(node: Any) -> _Lookup | None:
    if not is_call(node, F.embedding):
        return None
    arguments = bind_arguments(
        node,
        input=None,
        weight=None,
        padding_idx=None,
        max_norm=None,
        norm_type=2.0,
        scale_grad_by_freq=False,
        sparse=False,
    )
    if (
        arguments is None
        or arguments["max_norm"] is not None
        or arguments["scale_grad_by_freq"]
        or arguments["sparse"]
        or not isinstance(arguments["padding_idx"], int | None)
        or not is_dense_tensor(arguments["input"])
        or not has_native_kernel(arguments["weight"])
    ):
        return None
    indices, table = get_example(arguments["input"]), get_example(arguments["weight"])
    if indices.device != table.device or not estimate_element_count(table.shape):
        return None
    return _Lookup(node, arguments["input"], arguments["weight"], arguments["padding_idx"])


def _is_op_faster(lookups: Sequence[_Lookup]) -> bool:
    if len(lookups) >= _MIN_TABLE_COUNT:
        return True
    grad_count = sum(get_example(lookup.node).requires_grad for lookup in lookups)
    indices_shape = get_example(lookups[0].indices).shape
    return grad_count > 0 and grad_count * estimate_element_count(indices_shape) >= MIN_LOOKUPS


def _can_move(nodes: Sequence[fx.Node], destination: fx.Node) -> bool:
    """Whether `nodes`, which are lookups, give the same results just before `destination`."""
    storage_ids = get_storage_ids(input for node in nodes for input in node.all_input_nodes)
    for node in iterate_between(min(nodes), destination):
        if (
            node.op in ("placeholder", "get_attr")
            or is_call(node, ops.embedding, *_READ_ONLY_CALLS)
            or _parse_lookup(node)
        ):
            continue
        # A call with no result changes something, such as the grad mode.
        if get_example(node) is None or storage_ids & get_storage_ids(node.all_input_nodes):
            return False
    return True


def _parse_concatenation(node: fx.Node) -> tuple[list[Any], int] | None:
    """The operands of a cat or stack, and its axis counted from the end of the result."""
    arguments = bind_arguments(node, tensors=None, dim=0, axis=None)
    if arguments is None or not is_dense_tensor(node):
        return None
    axis = arguments["dim"] if arguments["axis"] is None else arguments["axis"]
    if not isinstance(axis, int) or not isinstance(arguments["tensors"], list | tuple):
        return None
    return list(arguments["tensors"]), axis - get_example(node).dim() if axis >= 0 else axis


def _unwrap_field(operand: Any) -> Any:
    """The argument of `operand` if that only inserts the axis before the last. Otherwise itself."""
    if is_call(operand, "unsqueeze", torch.unsqueeze) and get_only_user(operand):
        arguments = bind_arguments(operand, input=None, dim=None)
        if arguments and arguments["dim"] in (-2, get_example(operand).dim() - 2):
            return arguments["input"]
    return operand


def _fuse_concatenation(node: fx.Node) -> None:
    """Replaces each run of lookups in the operands of a cat or stack."""
    if (parsed := _parse_concatenation(node)) is None:
        return
    operands, axis = parsed
    is_stack = node.target is torch.stack
    if axis == -1 and not is_stack:
        new_operands: list[Any] = []
        for _, group in groupby(operands, lambda operand: _get_group_key(operand, operands)):
            run = list(group)
            fused_node = _fuse_run(run, node) if _get_group_key(run[0], operands) else None
            new_operands += [fused_node] if fused_node else run
        if new_operands == operands:
            return
        replacement = new_operands[0]
        if len(new_operands) > 1:
            replacement = insert_call(node, torch.cat, new_operands, -1)
        replaced_nodes = [operand for operand in operands if operand not in new_operands]
    elif axis == -2:
        run = operands if is_stack else [_unwrap_field(operand) for operand in operands]
        keys = {_get_group_key(operand, run) for operand in run}
        if len(keys) > 1 or None in keys:
            return
        # Without a new axis, the indices must have a last axis of size 1, as `cats[:, 0:1]` has.
        has_new_axis = get_example(run[0]).dim() < get_example(node).dim()
        if not has_new_axis and not all(map(_has_one_field, run)):
            return
        if (fused_node := _fuse_run(run, node)) is None:
            return
        replacement = insert_call(node, _split_fields, fused_node, len(run), has_new_axis)
        replaced_nodes = [*operands, *run]
    else:
        return
    replacement.meta["example_value"] = get_example(node)
    node.replace_all_uses_with(replacement)
    index_nodes = [
        input
        for replaced_node in replaced_nodes
        for input in replaced_node.all_input_nodes
        if is_call(input, operator.getitem)
    ]
    sources = [input for index_node in index_nodes for input in index_node.all_input_nodes]
    unbind_nodes = [source for source in sources if is_call(source, "unbind", torch.unbind)]
    erase_unused([node, *replaced_nodes, *index_nodes, *unbind_nodes])


def _has_one_field(lookup_node: fx.Node) -> bool:
    size = get_example(lookup_node).shape[-2]
    return isinstance(size, int) and size == 1


def _split_fields(embeddings: Tensor, field_count: int, has_new_axis: bool) -> Tensor:
    """Reshapes the op's result to `[..., field_count, width]`."""
    batch_shape = embeddings.shape[: -1 if has_new_axis else -2]
    shape = (*batch_shape, field_count, embeddings.shape[-1] // field_count)
    return unsafe_view(embeddings, shape)


def _get_group_key(operand: Any, operands: list[Any]) -> tuple[Any, ...] | None:
    """A key that is equal for lookups that one op can run, and None for any other operand."""
    lookup = _parse_lookup(operand)
    if lookup is None or len(operand.users) > 1 or operands.count(operand) > 1:
        return None
    return get_example(lookup.table).dtype, get_example(lookup.indices).dim()


def _fuse_run(run: list[fx.Node], destination: fx.Node) -> fx.Node | None:
    lookups = [lookup for node in run if (lookup := _parse_lookup(node))]
    if len(lookups) < 2 or not _is_op_faster(lookups) or not _can_move(run, destination):
        return None
    return _insert_op(lookups, destination)


def _insert_op(lookups: Sequence[_Lookup], before: fx.Node) -> fx.Node:
    padding_indices = [lookup.padding_index for lookup in lookups]
    return insert_call(
        before,
        ops.embedding,
        _insert_index_matrix([lookup.indices for lookup in lookups], before),
        None,
        [lookup.table for lookup in lookups],
        0.0,
        None if set(padding_indices) == {None} else padding_indices,
        example=get_example(before) if len(lookups) == 1 else None,
    )


def _parse_column(node: fx.Node) -> tuple[fx.Node, int] | None:
    """`(source, column_index)` if `node` is `source[..., column_index]`."""
    if not is_call(node, operator.getitem):
        return None
    source: Any
    source, key = node.args
    if is_call(source, "unbind", torch.unbind) and isinstance(key, int):
        arguments = bind_arguments(source, input=None, dim=0)
        if arguments is None or arguments["dim"] not in (-1, get_example(node).dim()):
            return None
        return arguments["input"], key
    if not (is_dense_tensor(source) and isinstance(key, tuple) and key and type(key[-1]) is int):
        return None
    full_slices = (slice(None),) * (get_example(source).dim() - 1)
    return (source, key[-1]) if key[:-1] in ((...,), full_slices) else None


def _insert_index_matrix(index_nodes: list[fx.Node], before: fx.Node) -> fx.Node:
    """A node for `torch.stack(index_nodes, -1)`, which is a view wherever that is possible."""
    example = get_example(index_nodes[0])  # has the storage that `_can_move` checks
    if len(index_nodes) == 1:
        return insert_call(before, "unsqueeze", index_nodes[0], -1, example=example)
    columns = [_parse_column(node) for node in index_nodes]
    if columns[0] is not None and columns[0][1] >= 0:
        source, start = columns[0]
        stop = start + len(columns)
        is_adjacent = columns == [(source, index) for index in range(start, stop)]
        # `source` may have been transposed or reshaped in place since the columns were taken.
        if is_adjacent and _can_move(index_nodes, before):
            key = (..., slice(start, stop))
            return insert_call(before, operator.getitem, source, key, example=example)
    return insert_call(before, torch.stack, index_nodes, -1, example=example)


def _absorb_dropout(node: fx.Node) -> None:
    # Dropout is elementwise, so it commutes with a reshape.
    user = get_only_user(node)
    source = user if user is not None and is_call(user, _split_fields) else node
    dropout = get_only_user(source)
    if dropout is None or (parsed := parse_dropout(dropout)) is None:
        return
    if not _move_before(dropout, node, source):
        return
    node.update_arg(3, parsed[1])
    source.meta["example_value"] = get_example(dropout)
    dropout.replace_all_uses_with(source)
    node.graph.erase_node(dropout)


def _absorb_numeric_columns(node: fx.Node) -> None:
    """Folds `torch.cat([node, nums], -1)` into the op."""
    user = get_only_user(node)
    if user is None or not is_call(user, *_CATS) or (parsed := _parse_concatenation(user)) is None:
        return
    operands, axis = parsed
    if axis != -1 or len(operands) != 2 or operands[0] is not node or operands[1] is node:
        return
    nums, table = get_example(operands[1]), get_example(node.args[2][0])
    if (
        is_dense_tensor(operands[1])
        and nums.dtype == table.dtype
        and nums.dim() == get_example(user).dim()  # cat skips an empty 1-dimensional tensor
        and _move_before(user, node)
    ):
        node.update_arg(1, operands[1])
        node.meta["example_value"] = get_example(user)
        user.replace_all_uses_with(node)
        node.graph.erase_node(user)


def _move_before(destination: fx.Node, op_node: fx.Node, *dependents: fx.Node) -> bool:
    """Moves the op's node and `dependents` to just before `destination`, if that is safe."""
    if not _can_move([op_node], destination):
        return False
    for node in dict.fromkeys((op_node, *dependents)):
        destination.prepend(node)
    return True
