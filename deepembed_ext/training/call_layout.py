"""Flattens tuples and dicts of inputs, and passes the flat values back to a network."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .._utils.torch_internals import unwrap_compiled_module

# None for one array, or the (key, structure) pairs of a dict.
type _Structure = tuple[tuple[Any, _Structure], ...] | None


class CallLayout(NamedTuple):
    """How a flat list of inputs maps to the arguments of `forward`."""

    arguments: tuple[_Structure, ...]
    uses_keywords: bool  # the one argument is a dict to unpack

    def call_network(self, net: nn.Module, inputs: Sequence[Any]) -> Any:
        if not any(self.arguments):
            return net(*inputs)
        arguments = self.restore_inputs(inputs)
        return net(**arguments) if self.uses_keywords else net(*arguments)

    def restore_inputs(self, inputs: Sequence[Any]) -> Any:
        """Returns the dict of keyword arguments, or the list of positional arguments."""
        remaining = iter(inputs)
        arguments = [_unflatten(structure, remaining) for structure in self.arguments]
        return arguments[0] if self.uses_keywords else arguments


def flatten_inputs(net: nn.Module, inputs: object) -> tuple[dict[str, Any], CallLayout]:
    """Returns each array of `inputs` under its name for error messages, and their layout."""
    sources: dict[str, Any] = {}
    if isinstance(inputs, Mapping):
        structure = _flatten(inputs, "input", sources)
        return sources, CallLayout((structure,), _should_use_keywords(net, inputs))
    arguments = inputs if isinstance(inputs, tuple | list) else [inputs]
    structures = [
        _flatten(value, f"input {index}", sources) for index, value in enumerate(arguments)
    ]
    return sources, CallLayout(tuple(structures), False)


def get_forward_signature(net: nn.Module) -> inspect.Signature:
    net = unwrap_compiled_module(net)
    if isinstance(net, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return get_forward_signature(net.module)
    if isinstance(net, torch.jit.ScriptModule):
        parameters = [
            inspect.Parameter(
                argument.name,
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=None if argument.has_default_value() else inspect.Parameter.empty,
            )
            for argument in net.forward.schema.arguments[1:]  # type: ignore[attr-defined]
        ]
        return inspect.Signature(parameters)
    return inspect.signature(net.forward)


def can_bind(signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[Any, Any]) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _should_use_keywords(net: nn.Module, inputs: Mapping[Any, Any]) -> bool:
    signature = get_forward_signature(net)
    if can_bind(signature, (), inputs):
        return True
    # A key that names a later parameter shows that the dict is not meant as the first argument.
    later_names = list(signature.parameters)[1:]
    if can_bind(signature, [inputs], {}) and not any(name in inputs for name in later_names):
        return False
    raise ValueError(
        f"inputs has the keys {list(inputs)}, but forward takes {list(signature.parameters)}: "
        "rename the keys, or pass (inputs,) to make the dict the first argument"
    )


def _flatten(value: object, name: str, sources: dict[str, Any]) -> _Structure:
    if not isinstance(value, Mapping):
        sources[name] = value
        return None
    if not value:
        raise ValueError(f"{name} is an empty dict")
    return tuple((key, _flatten(value[key], f"{name}[{key!r}]", sources)) for key in value)


def _unflatten(structure: _Structure, values: Iterator[Any]) -> Any:
    if structure is None:
        return next(values)
    return {key: _unflatten(child, values) for key, child in structure}
