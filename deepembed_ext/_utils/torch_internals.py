"""Every private torch API that the package uses. Review this module when upgrading torch.

Functions on hot paths are aliases or self-contained, so that they add no Python frame.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch._decomp import decomposition_table
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _NormBase
from torch.optim._functional import sparse_adam
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

# Operators

OpOverload = torch._ops.OpOverload
_COMPOSITE_KEY = torch._C.DispatchKey.CompositeImplicitAutograd

foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul = torch._foreach_mul

# Unlike `indices` and `values`, these accept an uncoalesced sparse tensor.
get_sparse_indices = Tensor._indices
get_sparse_values = Tensor._values

torch_sparse_adam = sparse_adam

# Reshapes without a copy, to a tensor that autograd does not treat as a view (`detach_` raises on
# views). It is safe only if the source tensor is not saved for the backward pass.
unsafe_view = torch.ops.aten._unsafe_view.default


def list_op_names(namespace: str) -> list[str]:
    """The unqualified names of the ops that are registered in `torch.ops.<namespace>`."""
    prefix = f"{namespace}::"
    qualified_names = torch._C._dispatch_get_all_op_names()
    return [name.removeprefix(prefix) for name in qualified_names if name.startswith(prefix)]


def get_native_callable(op: OpOverload) -> Callable[..., Any]:
    """The C++ callable behind `op`, which bypasses the Python frame of `OpOverload.__call__`."""
    return op._op


@cache
def get_argument_names(op: OpOverload) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


@cache
def is_composite_op(op: OpOverload) -> bool:
    """Whether `op` is defined only in terms of other ops."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return (
        torch._C._dispatch_has_kernel(op.name())
        and has_kernel(_COMPOSITE_KEY)
        and not has_kernel(torch._C.DispatchKey.CPU)
    )


def call_composite_kernel(op: OpOverload, *args: object, **kwargs: object) -> object:
    return op._op_dk(_COMPOSITE_KEY, *args, **kwargs)


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode for code that is never compiled. Unlike its base, it imports no Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


# Global state

if torch.__version__ >= "2.13":
    is_exporting = torch.compiler.is_exporting
else:

    def is_exporting() -> bool:
        # In 2.10 and 2.11 at least, the public function is true under torch.compile too.
        return torch.compiler._is_exporting_flag  # type: ignore[attr-defined]


def is_transform_active() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def get_cudnn_rnn_precision() -> str:
    """`torch.backends.cudnn.rnn.fp32_precision`, which importing that submodule hides in 2.10."""
    return torch._C._get_fp32_precision_getter("cuda", "rnn")


def release_capture_pool(device_index: int, pool: tuple[int, int]) -> bool:
    """Takes the CUDA allocator out of capture mode after a failed capture, and releases `pool`.

    Returns False, and does nothing, if torch has already ended the capture.
    """
    try:
        torch._C._cuda_endAllocateToPool(device_index, pool)
    except RuntimeError:
        return False
    torch._C._cuda_releasePool(device_index, pool)
    return True


def suppress_capturable_warning(optimizer: torch.optim.Optimizer) -> None:
    """Stops a `capturable=True` optimizer from warning about steps outside a graph capture."""
    optimizer._warned_capturable_if_run_uncaptured = True


# Modules

NormBase = _NormBase  # the base class of every BatchNorm and InstanceNorm


def is_unmodified_module(module: nn.Module, module_class: type[nn.Module]) -> bool:
    """Whether `module` has exactly the type `module_class`, no hooks and no replaced `forward`."""
    return (
        type(module) is module_class
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
        and "forward" not in module.__dict__
    )


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def make_module_alias(module: nn.Module, aliases: dict[int, nn.Module]) -> nn.Module:
    """Copies the module tree, sharing its tensors and hooks. `aliases` maps ids to the copies."""
    if id(module) not in aliases:
        aliases[id(module)] = alias = object.__new__(type(module))
        children = {
            name: None if child is None else make_module_alias(child, aliases)
            for name, child in module._modules.items()
        }
        vars(alias).update(vars(module), _modules=children)
    return aliases[id(module)]


def is_compiled_module(module: nn.Module) -> bool:
    """Whether `module` is a result of `torch.compile`, or its `compile` method has been called."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def unwrap_compiled_module(module: nn.Module) -> nn.Module:
    """The argument of `torch.compile` if `module` is its result, and otherwise `module`."""
    return getattr(module, "_orig_mod", module)


def has_gradient_hooks(module: nn.Module) -> bool:
    """Whether any parameter of `module` has a backward or post-accumulate hook."""
    return any(
        parameter._backward_hooks or parameter._post_accumulate_grad_hooks
        for parameter in module.parameters()
    )


def get_tensor(module: nn.Module, name: str) -> Any:
    """`getattr(module, name)` for a parameter or buffer, without the slow `Module.__getattr__`."""
    if name in module._parameters:
        return module._parameters[name]
    return module._buffers[name] if name in module._buffers else getattr(module, name)


def get_weight_and_bias(module: nn.Module) -> tuple[Any, Any]:
    """`get_tensor` of both names, in one call."""
    parameters = module._parameters
    if "weight" in parameters and "bias" in parameters:
        return parameters["weight"], parameters["bias"]
    return module.weight, module.bias


def get_running_statistics(norm: nn.Module) -> tuple[Any, Any, Any]:
    """`get_tensor` of a BatchNorm's running mean, running variance and batch count, in one call."""
    buffers = norm._buffers
    if "running_mean" in buffers and "running_var" in buffers and "num_batches_tracked" in buffers:
        return buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
    return norm.running_mean, norm.running_var, norm.num_batches_tracked


def get_list_modules(module: nn.Module, name: str) -> list[Any]:
    """`list(getattr(module, name))` for a ModuleList, without the slow `Module.__getattr__`.

    If `module` has no child `name`, the result is its own children.
    """
    return list(module._modules.get(name, module)._modules.values())  # type: ignore[union-attr]


def view_children_as_list(module: nn.Module) -> nn.ModuleList:
    """A ModuleList whose entries are the children of `module`. Editing it edits `module`."""
    view = nn.ModuleList()
    view._modules = module._modules  # type: ignore[assignment]
    return view


def get_named_layers(sequential: nn.Sequential) -> list[tuple[str, nn.Module]]:
    """Like `named_children`, but a layer that occurs several times is listed each time."""
    return list(sequential._modules.items())


def get_rnn_weights(layer: nn.RNNBase) -> list[list[Any]]:
    """`[weight_ih, weight_hh, bias_ih, bias_hh]` and any `weight_hr`, per layer and direction.

    Missing biases are None. The tensors are read by name, as parametrizations and pruning require.
    """
    weights = [[get_tensor(layer, name) for name in names] for names in layer._all_weights]
    if layer.bias:
        return weights
    return [[*tensors[:2], None, None, *tensors[2:]] for tensors in weights]


def check_rnn_input(layer: nn.RNNBase, input: Tensor) -> None:
    """Runs torch's validation of an unpacked `input` against the current weights of `layer`."""
    layer._update_flat_weights()
    layer.check_input(input, None)


# torch.compile

_BUILDER_MODULE = "torch._dynamo.variables.builder"

# `torch.compiler.disable`, which imports Dynamo on the first call instead of when it decorates.
disable_dynamo_lazily = torch._disable_dynamo  # type: ignore[attr-defined]


def mark_constant[Function: Callable[..., object]](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without its slow import of Dynamo.

    torch.compile calls `function` while it traces, and does not trace into it.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def _call_after_dynamo_import(callback: Callable[[ModuleType], None]) -> None:
    """Calls `callback` with Dynamo's builder module once it is loaded. Dynamo is slow to import."""
    if _BUILDER_MODULE in sys.modules:
        callback(sys.modules[_BUILDER_MODULE])
        return
    _builder_import_hook.callbacks.append(callback)
    if _builder_import_hook not in sys.meta_path:
        sys.meta_path.insert(0, _builder_import_hook)


def register_backend_lazily(name: str, target: str) -> None:
    """Makes `torch.compile(backend=name)` load `target`, "module:function", as an entry point does.

    An installed entry point with that name may replace this one, without a conflict.
    """

    def add_entry_point(_: ModuleType) -> None:
        from importlib.metadata import EntryPoint

        from torch._dynamo.backends.registry import _BACKENDS

        _BACKENDS.setdefault(name, EntryPoint(name, target, "torch_dynamo_backends"))

    _call_after_dynamo_import(add_entry_point)


@mark_constant
def get_tracing_backend_name() -> str | None:
    """The name of the backend that Dynamo is tracing for. Call it only from traced code."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return getattr(InstructionTranslator.current_tx().output.compiler_fn, "compiler_name", None)


def is_plain_fake_tensor(value: object) -> bool:
    """Whether `value` is Dynamo's example of a dense tensor with no subclass or transform."""
    from torch._subclasses.fake_tensor import FakeTensor

    return (
        type(value) is FakeTensor
        and value.layout == torch.strided
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    )


def get_storage_id(tensor: Tensor) -> int:
    """A number that is equal for tensors that share memory, including fake tensors."""
    return tensor.untyped_storage()._cdata


def get_size_hint(size: int | torch.SymInt) -> int | None:
    """The traced value of `size`, without adding a guard. It is None if it depends on data."""
    return size if isinstance(size, int) else size.node.hint  # type: ignore[return-value]


def allow_rnn_in_dynamo(module_class: type[nn.RNNBase]) -> None:
    """Lets torch.compile trace the instances of `module_class`.

    Dynamo rejects every subclass of nn.LSTM and nn.GRU unless `config.allow_rnn` is set. Setting it
    globally would also unroll the user's torch.nn layers, so the patch sets it only while Dynamo
    wraps a `module_class`.
    """
    _call_after_dynamo_import(partial(_patch_variable_builder, module_class=module_class))


def _patch_variable_builder(builder: ModuleType, module_class: type[nn.RNNBase]) -> None:
    original_wrap = getattr(getattr(builder, "VariableBuilder", None), "wrap_module", None)
    if original_wrap is None:
        return  # without the patch, the only cost is a graph break

    def wrap_module(self: object, module: nn.Module) -> object:
        if not isinstance(module, module_class):
            return original_wrap(self, module)
        with builder.config.patch(allow_rnn=True):
            return original_wrap(self, module)

    builder.VariableBuilder.wrap_module = wrap_module


class _BuilderImportHook:
    """A `sys.meta_path` finder that runs callbacks when Dynamo's builder loads, only once."""

    def __init__(self) -> None:
        self.callbacks: list[Callable[[ModuleType], None]] = []

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _BUILDER_MODULE else None
        if spec is None or spec.loader is None:
            return None
        original_exec = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            original_exec(module)
            for callback in self.callbacks:
                callback(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


_builder_import_hook = _BuilderImportHook()


# torch.export


@contextmanager
def keep_rnn_length_symbolic() -> Iterator[None]:
    """Keeps the step count symbolic while torch.export traces `aten.lstm` or `aten.gru`.

    torch infers their output shapes by unrolling them, which specializes the graph to the length
    of the example input. The patch computes the shapes directly. The graph still holds the ops.
    """
    with (
        _patch_shape_inference(torch.ops.aten.lstm.input),
        _patch_shape_inference(torch.ops.aten.gru.input),
    ):
        yield


@contextmanager
def _patch_shape_inference(op: OpOverload) -> Iterator[None]:
    original_kernel, original_decomposition = op.py_kernels[_COMPOSITE_KEY], decomposition_table[op]
    try:
        patched_kernel = partial(_make_fake_rnn_outputs, original_kernel)
        op.py_kernels[_COMPOSITE_KEY] = decomposition_table[op] = patched_kernel
        op._dispatch_cache.clear()
        yield
    finally:
        op.py_kernels[_COMPOSITE_KEY] = original_kernel
        decomposition_table[op] = original_decomposition
        op._dispatch_cache.clear()


def _make_fake_rnn_outputs(
    original_kernel: Callable[..., tuple[Tensor, ...]],
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    *options: object,
) -> tuple[Tensor, ...]:
    from torch._subclasses.fake_tensor import is_fake
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

    if not is_fake(input) or get_proxy_mode() is not None:
        # The caller needs the values or the decomposed ops, not only the shapes.
        return original_kernel(input, hx, *options)
    *_, bidirectional, batch_first = options
    states = [hx] if isinstance(hx, Tensor) else hx
    step_count, batch_size, _ = input.transpose(0, 1).shape if batch_first else input.shape
    direction_count = 2 if bidirectional else 1
    output = input.new_empty(step_count, batch_size, direction_count * states[0].shape[2])
    final_states = [state.new_empty(state.shape) for state in states]
    return output.transpose(0, 1) if batch_first else output, *final_states
