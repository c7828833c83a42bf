"""Runs a network in eval mode, either in place or without changing what other threads see."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType

import torch
from torch import Tensor, nn

from .._utils.torch_internals import has_forward_hooks, make_module_alias
from ..ops import native

_BASE_ATTRIBUTES = frozenset(vars(nn.Module()))
_in_place_lock = threading.RLock()


@contextmanager
def inference_context(device: torch.device) -> Iterator[None]:
    """Disables gradients. On exit, raises the errors that kernels on `device` have recorded."""
    try:
        with torch.no_grad():
            yield
        native.raise_data_errors(device)
    finally:
        torch.clear_autocast_cache()


@contextmanager
def set_eval_mode(net: nn.Module) -> Iterator[nn.Module]:
    """Puts `net` itself in eval mode. On exit, restores each module's mode."""
    modes = [(module, module.training) for module in net.modules()]
    try:
        net.eval()
        yield net
    finally:
        for module, mode in modes:
            module.training = mode


@contextmanager
def open_eval_view(net: nn.Module, *, is_read_only: bool) -> Iterator[nn.Module]:
    """Yields a module in eval mode that shares the tensors and hooks of `net`, but not its modes.

    Unless `is_read_only`, the caller may change the modes of the result.
    """
    modules = list(net.modules())
    if not _can_alias(modules):
        with _in_place_lock, set_eval_mode(net):
            yield net
        return
    is_in_eval_mode = not any(module.training for module in modules)
    if is_read_only and is_in_eval_mode and any(map(has_forward_hooks, modules)):
        yield net  # a hook may use its module argument as a key
        return
    aliases: dict[int, nn.Module] = {}
    view = make_module_alias(net, aliases)
    initial_attributes = [vars(aliases[id(module)]).copy() for module in modules]
    try:
        if any(type(module).train is not nn.Module.train for module in modules):
            view.eval()
        else:  # several times faster than Module.__setattr__
            for alias in aliases.values():
                vars(alias)["training"] = False
        yield view
    finally:
        # Attributes that `forward` assigned, such as caches, belong to the network.
        for module, attributes in zip(modules, initial_attributes, strict=True):
            for name, value in vars(aliases[id(module)]).items():
                if name != "training" and attributes.get(name, attributes) is not value:
                    vars(module)[name] = value


def _can_alias(modules: list[nn.Module]) -> bool:
    """False if `forward` could reach an original module, as through a closure or torch.compile."""
    pending: list[object] = []
    for module in modules:
        if isinstance(module, torch.jit.ScriptModule | nn.modules.lazy.LazyModuleMixin):
            return False
        attributes = vars(module).copy()  # another thread may add or delete one
        pending += filter(gc.is_tracked, map(attributes.get, attributes.keys() - _BASE_ATTRIBUTES))
    module_ids, visited_ids = set(map(id, modules)), set()
    while pending:
        value = pending.pop()
        if id(value) in module_ids:
            return False
        if id(value) in visited_ids or isinstance(value, Tensor | type | ModuleType):
            continue
        visited_ids.add(id(value))
        if isinstance(value, FunctionType):  # without its globals
            pending += [value.__closure__, value.__defaults__, value.__kwdefaults__]
        else:
            pending += filter(gc.is_tracked, gc.get_referents(value))
    return True
