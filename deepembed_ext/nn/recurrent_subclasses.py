"""Fused classes for users' subclasses of nn.LSTM and nn.GRU.

The fused class derives from the subclass, and its method resolution order has `FusedRecurrent`
just before the torch.nn class. The subclass's `super().forward` therefore runs the kernels.
"""

import dis
import inspect
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any, ClassVar, cast

from torch import nn
from torch.nn.utils import parametrize

from .recurrent import FusedRecurrent

# torch's forward calls these methods, and the fused forward does not.
_BYPASSED_METHODS = {
    "_update_flat_weights",
    "check_forward_args",
    "check_hidden_size",
    "check_input",
    "get_expected_cell_size",
    "get_expected_hidden_size",
    "permute_hidden",
}
_FUSED_METHODS = {name for name in vars(FusedRecurrent) if not name.endswith("__")} - {"forward"}


class FusedSubclass(FusedRecurrent):
    """The base of the classes that `make_fused_class` creates."""

    unfused_class: ClassVar[type]

    def __reduce__(self) -> tuple[Any, ...]:
        # pickle cannot import a class that is created at run time, so it stores the user's class.
        return _create_empty_layer, (self.unfused_class,), self.__getstate__()


class _FusedLSTMSubclass(FusedSubclass, nn.LSTM):
    pass


class _FusedGRUSubclass(FusedSubclass, nn.GRU):
    pass


def _create_empty_layer(subclass: type) -> nn.RNNBase:
    return object.__new__(make_fused_class(subclass))


@cache
def make_fused_class(subclass: type[nn.RNNBase]) -> type[nn.RNNBase]:
    """The fused class for `subclass`, which derives from nn.LSTM or nn.GRU."""
    base = _FusedLSTMSubclass if issubclass(subclass, nn.LSTM) else _FusedGRUSubclass
    metaclass: Any = type(subclass)
    attributes = {"unfused_class": subclass, "__module__": __name__}
    return metaclass(f"Fused{subclass.__name__}", (subclass, base), attributes)


def _iterate_code(module_class: type) -> Iterator[CodeType]:
    for attribute in vars(module_class).values():
        if inspect.isfunction(attribute) and hasattr(inspect.unwrap(attribute), "__code__"):
            yield inspect.unwrap(attribute).__code__


def _list_super_calls(code: CodeType) -> list[tuple[str, bool]]:
    """The name of each attribute that `code` reads from `super`, and whether its class is fixed.

    The class is not fixed in `super(type(self), self)`, which recurses forever in a subclass.
    """
    instructions = list(dis.get_instructions(code))
    return [
        (instruction.argval, instructions[index - 2].opname in ("LOAD_DEREF", "LOAD_GLOBAL"))
        for index, instruction in enumerate(instructions)
        if instruction.opname == "LOAD_SUPER_ATTR"
    ]


def find_subclass_skip_reason(layer: nn.RNNBase) -> str | None:
    """Why the class of `layer`, a subclass of nn.LSTM or nn.GRU, cannot be fused, or None."""
    if parametrize.is_parametrized(layer):
        return "it is parametrized"  # removing a parametrization edits the layer's exact class
    torch_class = nn.LSTM if isinstance(layer, nn.LSTM) else nn.GRU
    classes = type(layer).__mro__
    for user_class in classes[: classes.index(torch_class)]:
        if overridden_names := vars(user_class).keys() & (_BYPASSED_METHODS | _FUSED_METHODS):
            return f"it overrides {min(overridden_names)}"
        code_objects = list(_iterate_code(user_class))
        if any("_flat_weights" in code.co_names for code in code_objects):
            return "it uses _flat_weights"
        super_calls = [call for code in code_objects for call in _list_super_calls(code)]
        if any(name != "__init__" and not is_fixed for name, is_fixed in super_calls):
            return "it passes a computed class to super"
        if "forward" in vars(user_class) and ("forward", True) not in super_calls:
            return "its forward does not call super().forward"
    try:
        make_fused_class(cast(type, type(layer)))
    except TypeError as error:  # from a metaclass or __init_subclass__
        return f"its class cannot be subclassed ({error})"
    return None
