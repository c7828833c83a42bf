"""The CPU's counterpart of a CUDA graph: records the ops that a function runs, to run them again.

For a small network, the Python in its modules and autograd's bookkeeping take as long as the
kernels. A replay has neither. Like a graph, it suits only a function that runs the same ops on the
same shapes every time.

The recording is generated Python source, because interpreting a list of recorded calls makes a
small network's step 2% to 5% slower. The source contains only identifiers and indices: every
other value is bound as a constant.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._utils.torch_internals import EagerDispatchMode, OpOverload, get_native_callable

Function = Callable[..., Any]


class _Recorder(EagerDispatchMode):
    """Generates a line of Python per op. Values that no op returned become constants."""

    def __init__(self, arguments: tuple[Tensor, ...]) -> None:
        super().__init__()
        self._calls: dict[str, str] = {}
        self._unused_views: set[str] = set()
        self.constants: dict[str, Any] = {}
        # Keyed by the tensors themselves, which keeps each alive so that its id is not reused.
        self._names = {tensor: f"arguments[{index}]" for index, tensor in enumerate(arguments)}

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if torch.Tag.data_dependent_output in op.tags:
            raise RuntimeError(f"a step that reads a tensor's value ({op}) cannot be replayed")
        result = op(*args, **kwargs)
        if op is torch.ops.aten.detach.default:
            self._names[result] = self._format_argument(args[0])
            return result
        arguments = [
            *map(self._format_argument, args),
            *(f"{keyword}={self._format_argument(value)}" for keyword, value in kwargs.items()),
        ]
        name = f"result{len(self._calls)}"
        self._calls[name] = (
            f"{self._format_argument(get_native_callable(op))}({', '.join(arguments)})"
        )
        if op.is_view:
            self._unused_views.add(name)
        if isinstance(result, Tensor):
            self._names[result] = name
        elif isinstance(result, tuple | list):
            self._names.update(
                (element, f"{name}[{index}]") for index, element in enumerate(result)
            )
        return result

    def generate_source_lines(self, results: object) -> list[str]:
        """Returns the body of the replay function, without the views that are never used."""
        return_statement = f"return {self._format_argument(results)}"
        required_names = (name for name in self._calls if name not in self._unused_views)
        return [*(f"{name} = {self._calls[name]}" for name in required_names), return_statement]

    def _format_argument(self, value: object) -> str:
        """Returns the expression that evaluates to the counterpart of `value` in a replay."""
        if isinstance(value, Tensor) and value in self._names:
            self._unused_views.discard(self._names[value].partition("[")[0])
            return self._names[value]
        if isinstance(value, tuple | list) and any(
            isinstance(element, Tensor) for element in value
        ):
            return f"[{', '.join(map(self._format_argument, value))}]"
        name = f"constant{len(self.constants)}"
        self.constants[name] = value
        return name


class Tape:
    """Calls `function` once, and from then on replays its ops."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._replay: Function | None = None

    def __call__(self, *arguments: Tensor) -> Any:
        if self._replay is not None:
            with torch.no_grad():
                return self._replay(*arguments)
        with _Recorder(arguments) as recorder:
            results = self._function(*arguments)
        body = recorder.generate_source_lines(results)
        exec("def replay(*arguments):\n    " + "\n    ".join(body), recorder.constants)
        self._replay = recorder.constants.pop("replay")  # avoids a reference cycle
        return results
