"""Converts torch.nn layers to fused layers, and back.

Only a module's class changes. Its Parameters, buffers, children and state_dict keys stay, so
existing optimizers, checkpoints and references to the module keep working.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from . import nn as fused
from ._utils.torch_internals import is_unmodified_module
from .nn.embedding import UnfusedMultiEmbedding
from .nn.embedding_bag import UnfusedMultiEmbeddingBag
from .nn.head import find_head_calls
from .nn.recurrent_subclasses import FusedSubclass, find_subclass_skip_reason, make_fused_class
from .ops import dispatch, native
from .ops.head_dispatch import amortizes_call
from .ops.head_layers import HeadCall
from .ops.recurrent_dispatch import amortizes_packing, is_too_wide_for_kernels

_FUSED_CLASSES: dict[type[nn.Module], type[nn.Module]] = {
    nn.Embedding: fused.Embedding,
    nn.EmbeddingBag: fused.EmbeddingBag,
    nn.LSTM: fused.LSTM,
    nn.GRU: fused.GRU,
    nn.LSTMCell: fused.LSTMCell,
    nn.GRUCell: fused.GRUCell,
    nn.Sequential: fused.Sequential,
    UnfusedMultiEmbedding: fused.MultiEmbedding,
    UnfusedMultiEmbeddingBag: fused.MultiEmbeddingBag,
}
_UNFUSED_CLASSES = {
    fused_class: unfused_class for unfused_class, fused_class in _FUSED_CLASSES.items()
} | {fused.BatchNormHead: nn.Sequential}
_SIZE_DEPENDENT = "fused at the input sizes where that is faster"


def _find_candidates(model: nn.Module) -> Iterator[tuple[str, nn.Module, str | None]]:
    """Yields each module that might be fusable: its name, itself, and any reason to skip it."""
    # A multi-table module already runs its tables in one op.
    owned_tables = {
        table
        for module in model.modules()
        if isinstance(module, fused.MultiEmbedding | fused.MultiEmbeddingBag)
        for table in module.tables
    }
    for name, module in model.named_modules():
        if module in owned_tables:
            continue
        if isinstance(module, nn.RNN | nn.RNNCell):
            yield name, module, "no kernel covers nn.RNN"
        base_class = next((base for base in _FUSED_CLASSES if isinstance(module, base)), None)
        if base_class is None:
            continue
        is_subclass = type(module) is not base_class
        if is_subclass and isinstance(module, (_FUSED_CLASSES[base_class], FusedSubclass)):
            continue  # already fused
        if isinstance(module, nn.Sequential) and not (
            len(module) > 1
            and any(isinstance(layer, nn.Linear | nn.BatchNorm1d) for layer in module)
        ):
            continue
        yield name, module, _find_skip_reason(module, is_subclass)


def _find_skip_reason(module: nn.Module, is_subclass: bool) -> str | None:
    if not is_unmodified_module(module, type(module)):
        return "hooks or a replaced forward"
    if isinstance(module, nn.RNNBase):
        if module.proj_size:
            return "no kernel covers proj_size"
        return find_subclass_skip_reason(module) if is_subclass else None
    if is_subclass:
        return "a subclass"
    if isinstance(module, nn.Sequential):
        layers = list(module)
        if not (calls := find_head_calls(layers)):
            return "no unmodified Linear next to a BatchNorm1d or a supported activation"
        if not any(_amortizes_in_training(call, layers) for call in calls):
            return "too few layers to gain from fusing"
    return None


def _amortizes_in_training(call: HeadCall, layers: list[nn.Module]) -> bool:
    # The settings of `call` omit the dropout of a model that is in eval mode.
    return amortizes_call(call.settings, row_count=1, needs_grad=True) or any(
        isinstance(layer, nn.Dropout) and layer.p > 0
        for layer in layers[call.start_index : call.end_index]
    )


def _describe_conversion(module: nn.Module) -> str:
    """What `module` runs after its conversion, on its current device and in its current dtype."""
    weight = next(module.parameters(), None)
    if weight is None:
        return "fused"
    prefix = "converted, but runs PyTorch's op"
    if not native.supports_device(weight.device):
        return f"{prefix}: no kernel covers the device {weight.device.type}"
    if weight.dtype not in dispatch.KERNEL_DTYPES:
        return f"{prefix}: no kernel covers {weight.dtype}"
    if isinstance(module, fused.Embedding | fused.EmbeddingBag):
        reason = module.get_fallback_reason()
        if not weight.requires_grad:
            reason = "it is faster for a frozen table"
        return f"{prefix}: {reason}" if reason else _SIZE_DEPENDENT
    if isinstance(module, nn.Sequential):
        return "fused on 2-D input, at the sizes where that is faster"
    if isinstance(module, nn.RNNCellBase):
        return _SIZE_DEPENDENT if weight.is_cpu else f"{prefix}: it is faster on a GPU"
    if isinstance(module, nn.RNNBase):
        if is_too_wide_for_kernels(module.hidden_size, isinstance(module, nn.LSTM), weight):
            return f"{prefix}: it is faster at hidden_size={module.hidden_size}"
        if not weight.is_cpu or (
            isinstance(module, nn.GRU)
            and not amortizes_packing(module.input_size, module.hidden_size)
        ):
            return _SIZE_DEPENDENT
    return "fused"


def fuse[Model: nn.Module](model: Model, *, verbose: bool = False) -> Model:
    """Converts a model's embeddings, recurrent layers and heads to fused layers, in place.

    Parameters, buffers and state_dict keys are unchanged. Modules with hooks or a replaced
    `forward` are skipped. So are subclasses, except those of nn.LSTM and nn.GRU that inherit
    `forward` or call `super().forward`.

    Args:
        model: any torch module.
        verbose: print what each converted module runs, and why each other candidate is skipped.

    Returns:
        `model`.
    """
    for name, module, skip_reason in _find_candidates(model):
        module_class: Any = type(module)
        if skip_reason is None:
            module.__class__ = _FUSED_CLASSES.get(module_class) or make_fused_class(module_class)
        if verbose:
            outcome = f"skipped: {skip_reason}" if skip_reason else _describe_conversion(module)
            print(f"{name or '(model)'}: {module_class.__name__} {outcome}")
    return model


def unfuse[Model: nn.Module](model: Model) -> Model:
    """Converts a model's fused layers to layers that run only PyTorch's ops, in place.

    A ReLU LSTM has no torch.nn equivalent, and stays fused.

    Args:
        model: any torch module.

    Returns:
        `model`.
    """
    for module in model.modules():
        if isinstance(module, FusedSubclass):
            if not parametrize.is_parametrized(module):
                module.__class__ = module.unfused_class
        elif type(module) in _UNFUSED_CLASSES and getattr(module, "activation", None) != "relu":
            module.__class__ = _UNFUSED_CLASSES[type(module)]
    return model


def make_unfused_copy[Model: nn.Module](model: Model) -> Model:
    """An unfused deep copy of `model`: the baseline in benchmarks, and the oracle in tests."""
    return unfuse(deepcopy(model))
