"""Replaces chains of Linear, BatchNorm, activation and dropout calls by the head op.

The calls of a chain are adjacent in the graph, and each is the only user of the previous one. No
other code can therefore observe an intermediate value, or change a tensor or mode within a chain.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .. import ops, reference
from .._utils.torch_internals import unsafe_view
from ..ops.head_dispatch import amortizes_call, is_too_wide_for_cpu
from ..ops.head_layers import (
    ActivationLayer,
    BatchNormLayer,
    DropoutLayer,
    HeadCall,
    Layer,
    LinearLayer,
    group_layers,
)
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
    parse_dropout,
)

_GELU_TYPES = {"none": reference.GELU, "tanh": reference.TANH_GELU}


class _Link(NamedTuple):
    """One call in a chain."""

    node: fx.Node
    input: Any
    layer: Layer
    is_inplace: bool = False
    count_update: fx.Node | None = None  # a BatchNorm's `num_batches_tracked.add_(1)`


def fuse_heads(graph: fx.Graph) -> None:
    """Rewrites the chains in `graph` for which the op is faster."""
    # In reverse, so that the inputs of each call are still in the graph.
    for chain in reversed(_find_chains(graph)):
        for call in reversed(group_layers(_list_fusable_layers(chain))):
            _replace_links(chain[call.start_index : call.end_index], call)


def _find_chains(graph: fx.Graph) -> list[list[_Link]]:
    chains: list[list[_Link]] = []
    for node in graph.nodes:
        if (link := _parse_link(node)) is None:
            continue
        previous = _get_previous_call(link.count_update or node)
        is_continued = (
            chains
            and previous is link.input is chains[-1][-1].node
            and get_only_user(link.input) is node
            and link.input not in link.layer  # it may also be the weight
        )
        if is_continued:
            chains[-1].append(link)
        else:
            chains.append([link])
    return chains


def _get_previous_call(node: fx.Node) -> fx.Node:
    """The last node before `node` that is not a graph input."""
    node = node.prev
    while node.op in ("placeholder", "get_attr") or _is_float_input(node):
        node = node.prev
    return node


def _is_float_input(node: fx.Node) -> bool:
    """With `dynamic=True`, a float such as `eps` is passed as a tensor, and read by `item`."""
    return (
        is_call(node, "item")
        and node.all_input_nodes[0].op == "placeholder"
        and getattr(get_example(node.args[0]), "dtype", None) == torch.float64
    )


def _parse_link(node: fx.Node) -> _Link | None:
    if not is_dense_tensor(node) or get_example(node).dim() < 2:
        return None
    if is_call(node, F.linear):
        link = _parse_linear(node)
    elif is_call(node, F.batch_norm):
        link = _parse_batch_norm(node)
    elif dropout := parse_dropout(node):
        link = _Link(node, dropout[0], DropoutLayer(dropout[1]), dropout[2])
    else:
        link = _parse_activation(node)
    return link if link and is_dense_tensor(link.input) else None


def _parse_linear(node: fx.Node) -> _Link | None:
    arguments = bind_arguments(node, input=None, weight=None, bias=None)
    if arguments is None or not has_native_kernel(arguments["weight"]):
        return None
    input, weight, bias = arguments.values()
    shape = get_example(weight).shape
    if len(shape) != 2 or not estimate_element_count(shape):
        return None
    if bias is not None and not _is_vector(bias, shape[0]):  # F.linear also broadcasts a bias
        return None
    return _Link(node, input, LinearLayer(weight, bias))


def _is_vector(node: Any, size: int) -> bool:
    return (
        has_native_kernel(node)
        and get_example(node).dim() == 1
        and estimate_element_count(get_example(node).shape) == estimate_element_count([size])
    )


def _parse_batch_norm(node: fx.Node) -> _Link | None:
    arguments = bind_arguments(
        node,
        input=None,
        running_mean=None,
        running_var=None,
        weight=None,
        bias=None,
        training=False,
        momentum=0.1,
        eps=1e-5,
    )
    shape = get_example(node).shape
    if arguments is None or len(shape) != 2:
        return None
    input, mean, variance, gamma, beta, training, momentum, eps = arguments.values()
    tensors = [gamma, beta, mean, variance]
    if not isinstance(training, bool) or not all(
        tensor is None or _is_vector(tensor, shape[1]) for tensor in tensors
    ):
        return None
    update = _get_previous_call(node)
    count_update = update if training and _is_count_update(update, node) else None
    batch_count = count_update.args[0] if count_update else None
    layer = BatchNormLayer(gamma, beta, mean, variance, batch_count, training, momentum, eps)
    return _Link(node, input, layer, count_update=count_update)


def _is_count_update(node: fx.Node, norm_node: fx.Node) -> bool:
    """Whether `node` has the form of `num_batches_tracked.add_(1)`, which the op also runs."""
    if not is_call(node, "add_") or node.users or node.kwargs or node.args[1:] != (1,):
        return False
    count = get_example(node.args[0])
    return (
        is_dense_tensor(node.args[0])
        and count.dim() == 0
        and count.dtype == torch.int64
        and count.device == get_example(norm_node).device
    )


def _parse_activation(node: fx.Node) -> _Link | None:
    slope = 0.0
    if is_call(node, F.relu, torch.relu, "relu", torch.relu_, "relu_"):
        activation_type = reference.RELU
        arguments = bind_arguments(node, input=None, inplace=is_call(node, torch.relu_, "relu_"))
    elif is_call(node, F.silu):
        activation_type, arguments = reference.SILU, bind_arguments(node, input=None, inplace=False)
    elif is_call(node, F.leaky_relu):
        activation_type = reference.LEAKY_RELU
        arguments = bind_arguments(node, input=None, negative_slope=0.01, inplace=False)
        slope = arguments["negative_slope"] if arguments else 0.0
    elif is_call(node, F.gelu):
        arguments = bind_arguments(node, input=None, approximate="none")
        activation_type = _GELU_TYPES[arguments["approximate"] if arguments else "none"]
    else:
        return None
    if arguments is None:
        return None
    layer = ActivationLayer(activation_type, slope)
    return _Link(node, arguments["input"], layer, arguments.get("inplace", False))


def _list_fusable_layers(chain: Sequence[_Link]) -> list[Layer | None]:
    """The chain's layers, with None for the first ones if the op must not start there."""
    for start_index, link in enumerate(chain):
        layer = link.layer
        if isinstance(layer, ActivationLayer) or link.is_inplace:
            continue
        if isinstance(layer, DropoutLayer) and not layer.rate:
            continue  # it returns its input, which the next layer may then update in place
        # The op saves its input for the backward pass. If PyTorch's does not, then later code is
        # free to overwrite that tensor.
        is_input_saved = isinstance(layer, BatchNormLayer) or (
            isinstance(layer, LinearLayer) and get_example(layer.weight).requires_grad
        )
        if is_input_saved or not get_example(chain[-1].node).requires_grad or _is_last_use(link):
            return [None] * start_index + [link.layer for link in chain[start_index:]]
    return []


def _is_last_use(link: _Link) -> bool:
    """Whether no code after `link` can reach the memory of its input."""
    storage_ids = get_storage_ids([link.input])
    return not any(
        node.op in ("placeholder", "get_attr") or any(user > link.node for user in node.users)
        for node in link.node.graph.nodes
        if node is not link.node and storage_ids & get_storage_ids([node])
    )


def _replace_links(links: Sequence[_Link], call: HeadCall) -> None:
    input, output = links[0].input, links[-1].node
    parameters = [get_example(node) for node in call.parameters if node is not None]
    if len({parameter.dtype for parameter in parameters}) > 1:
        return
    row_count = estimate_element_count(get_example(input).shape[:-1])
    shapes = [[estimate_element_count([size]) for size in tensor.shape] for tensor in parameters]
    if not amortizes_call(call.settings, row_count, get_example(output).requires_grad) or (
        parameters[0].is_cpu and is_too_wide_for_cpu(call.settings, row_count, shapes)
    ):
        return
    function = ops.head if get_example(input).dim() == 2 else _run_head_on_last_axis
    arguments = input, call.parameters, call.buffers, call.settings
    output.replace_all_uses_with(
        insert_call(output, function, *arguments, example=get_example(output))
    )
    erase_unused(node for link in links for node in (link.node, link.count_update) if node)


def _run_head_on_last_axis(input: Tensor, *arguments: Any) -> Tensor:
    output = ops.head(input.flatten(0, -2), *arguments)
    return unsafe_view(output, (*input.shape[:-1], output.shape[1]))
