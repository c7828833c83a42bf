"""Seeds torch's random ops in one thread, without the global generators that threads share."""

import threading
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .torch_internals import (
    EagerDispatchMode,
    OpOverload,
    call_composite_kernel,
    get_argument_names,
    is_composite_op,
)

_global_generator_lock = threading.RLock()


@cache
def _is_random(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


@cache
def _find_generator_overload(op: OpOverload) -> OpOverload | None:
    """Returns the overload with the arguments of `op` and a `generator`, which may be `op`."""
    expected_names = {*get_argument_names(op), "generator"}
    packet = op.overloadpacket
    for overload in (op, *(getattr(packet, name) for name in packet.overloads())):
        if set(get_argument_names(overload)) == expected_names:
            return overload
    return None


class PrivateRng(EagerDispatchMode):
    """Within this context, the calling thread's random ops use generators seeded with `seed`."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = int(seed)
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if is_composite_op(op):  # under inference_mode, ops arrive before decomposition
            with self:
                return call_composite_kernel(op, *args, **kwargs)
        if not _is_random(op):
            return op(*args, **kwargs)
        arguments = {**dict(zip(get_argument_names(op), args, strict=False)), **kwargs}
        is_disabled = arguments.get("train") is False or any(
            name in get_argument_names(op) and not arguments.get(name)
            for name in ("dropout", "dropout_p")
        )
        if is_disabled or arguments.get("generator") is not None:
            return op(*args, **kwargs)
        generator = self._get_generator(arguments)
        if overload := _find_generator_overload(op):
            return overload(*args, **{**kwargs, "generator": generator})
        if op is torch.ops.aten.native_dropout.default:
            input, keep_rate = args[0], 1 - args[1]
            mask = torch.empty_like(input, dtype=torch.bool)
            mask.bernoulli_(keep_rate, generator=generator)
            return input * mask / (keep_rate or 1), mask
        return _call_with_global_generator(op, args, kwargs, generator)

    def _get_generator(self, arguments: Mapping[str, Any]) -> torch.Generator:
        devices = (value.device for value in arguments.values() if isinstance(value, Tensor))
        device = torch.empty(0, device=arguments.get("device") or next(devices, "cpu")).device
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device]


def _call_with_global_generator(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], generator: torch.Generator
) -> object:
    """For ops that accept no generator, such as fused attention on a GPU."""
    device = generator.device
    is_cuda = device.type == "cuda"
    default = torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator
    with _global_generator_lock:
        original_state = default.get_state()
        default.set_state(generator.get_state())
        try:
            return op(*args, **kwargs)
        finally:
            generator.set_state(default.get_state())
            default.set_state(original_state)
