"""Inspects and edits the nodes of Dynamo's graph."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .._utils.torch_internals import get_size_hint, get_storage_id, is_plain_fake_tensor
from ..ops import native

# A function, or the name of a Tensor method.
Target = Callable[..., Any] | str


def get_example(value: object) -> Any:
    """The fake tensor or symbolic number that Dynamo traced for a node. Otherwise None."""
    return value.meta.get("example_value") if isinstance(value, fx.Node) else None


def is_dense_tensor(value: object) -> bool:
    """Whether `value` is a node whose result is a dense tensor that the ops accept."""
    return is_plain_fake_tensor(get_example(value))


def has_native_kernel(weight: object) -> bool:
    """Whether the kernels read `weight`, a node, without converting or copying it."""
    if not is_dense_tensor(weight):
        return False
    example = get_example(weight)
    return (
        native.supports_device(example.device)
        and example.dtype in native.devices[example.device.type].storage_dtypes
        and example.is_contiguous()
    )


def estimate_element_count(shape: Iterable[int | torch.SymInt]) -> float:
    """The product of the traced sizes. A size that depends on data counts as infinite."""
    return math.prod(math.inf if (hint := get_size_hint(size)) is None else hint for size in shape)


def is_call(value: object, *targets: Target) -> bool:
    """Whether `value` is a node that calls one of `targets`."""
    return (
        isinstance(value, fx.Node)
        and value.op in ("call_function", "call_method")
        and value.target in targets
    )


def bind_arguments(node: fx.Node, **defaults: Any) -> dict[str, Any] | None:
    """The arguments of `node` by name, given every parameter in order with its default.

    The result is None if `node` has any other argument, such as `out`.
    """
    if len(node.args) > len(defaults) or not node.kwargs.keys() <= defaults.keys():
        return None
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def parse_dropout(node: Any) -> tuple[Any, Any, bool] | None:
    """The input of an F.dropout call, its rate, which is 0 in eval mode, and `inplace`."""
    if not is_call(node, F.dropout):
        return None
    arguments = bind_arguments(node, input=None, p=0.5, training=True, inplace=False)
    if arguments is None or not isinstance(arguments["training"], bool):
        return None
    return (
        arguments["input"],
        arguments["p"] if arguments["training"] else 0.0,
        arguments["inplace"],
    )


def get_only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def iterate_between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    """The nodes that run after `first` and before `last`."""
    node = first.next
    while node is not last:
        yield node
        node = node.next


def get_storage_ids(nodes: Iterable[fx.Node]) -> set[int]:
    """Identifies the memory of the tensors that `nodes` return, alone or in a sequence."""
    storage_ids = set()
    for example in map(get_example, nodes):
        tensors = example if isinstance(example, list | tuple) else [example]
        storage_ids |= {get_storage_id(value) for value in tensors if is_plain_fake_tensor(value)}
    return storage_ids


def insert_call(
    before: fx.Node, target: Target, *args: Any, example: Tensor | None = None
) -> fx.Node:
    """Adds a call to the graph. Later rewrites need its `example` result."""
    with before.graph.inserting_before(before):
        op = "call_method" if isinstance(target, str) else "call_function"
        node = before.graph.create_node(op, target, args)
    node.meta["example_value"] = example
    return node


def erase_unused(nodes: Iterable[fx.Node]) -> None:
    """Erases each of `nodes` that only the others use. They must have no remaining side effect."""
    for node in sorted(set(nodes), reverse=True):
        if not node.users:
            node.graph.erase_node(node)
