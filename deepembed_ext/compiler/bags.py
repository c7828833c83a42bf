"""Replaces each F.embedding_bag by the pooled op, where de.nn.EmbeddingBag would run that."""

import torch.nn.functional as F
from torch import fx

from .. import ops
from ..nn.embedding_bag import MIN_BAG_LOOKUPS
from ..reference import BagOptions
from .nodes import (
    bind_arguments,
    estimate_element_count,
    get_example,
    has_native_kernel,
    insert_call,
    is_call,
    is_dense_tensor,
)


def fuse_bags(graph: fx.Graph) -> None:
    """Rewrites the pooled lookups in `graph` for which the op is faster."""
    for node in list(graph.nodes):
        if is_call(node, F.embedding_bag):
            _replace_bag(node)


def _replace_bag(node: fx.Node) -> None:
    arguments = bind_arguments(
        node,
        input=None,
        weight=None,
        offsets=None,
        max_norm=None,
        norm_type=2,
        scale_grad_by_freq=False,
        mode="mean",
        sparse=False,
        per_sample_weights=None,
        include_last_offset=False,
        padding_idx=None,
    )
    if arguments is None:
        return
    indices, table, mode = arguments["input"], arguments["weight"], arguments["mode"]
    padding_index = arguments["padding_idx"]
    if not (
        is_dense_tensor(indices)
        and has_native_kernel(table)
        and get_example(node).requires_grad
        and estimate_element_count(get_example(indices).shape) >= MIN_BAG_LOOKUPS
        and estimate_element_count(get_example(table).shape) > 0
        and arguments["max_norm"] is None
        and not arguments["scale_grad_by_freq"]
        and not arguments["sparse"]
        and mode != "max"
        and (padding_index is None or (isinstance(padding_index, int) and padding_index >= 0))
    ):
        return
    offsets, weights = (
        [] if arguments[name] is None else [arguments[name]]
        for name in ("offsets", "per_sample_weights")
    )
    options = BagOptions(mode == "mean", arguments["include_last_offset"], [padding_index], [False])
    op_arguments = [table], [indices], offsets, weights, options
    node.replace_all_uses_with(
        insert_call(node, ops.embedding_bag, *op_arguments, example=get_example(node))
    )
    node.graph.erase_node(node)
