"""Replaces the dropout calls that no other op absorbed, where the kernels' mask is faster."""

from torch import fx

from ..ops.dropout import dropout, is_dropout_faster
from .nodes import estimate_element_count, get_example, is_dense_tensor, parse_dropout


def replace_dropouts(graph: fx.Graph) -> None:
    """Rewrites the large, out-of-place F.dropout calls in `graph`."""
    for node in graph.nodes:
        if (parsed := parse_dropout(node)) is None or not is_dense_tensor(node):
            continue
        input, rate, is_inplace = parsed
        example = get_example(node)
        if (
            rate
            and not is_inplace
            and example.is_contiguous()
            and is_dropout_faster(example, estimate_element_count(example.shape))
        ):
            node.target, node.args, node.kwargs = dropout, (input, rate), {}
