"""Detects static modules: those that run the same ops for all inputs of the same shapes."""

from torch import nn

from .._utils.torch_internals import has_gradient_hooks, is_unmodified_module

_STATIC_CLASSES: set[type[nn.Module]] = {
    nn.BatchNorm1d,
    nn.Conv1d,
    nn.Dropout,
    nn.Embedding,
    nn.EmbeddingBag,
    nn.GELU,
    nn.Identity,
    nn.LeakyReLU,
    nn.Linear,
    nn.ModuleList,
    nn.ReLU,
    nn.Sequential,
    nn.SiLU,
    nn.ZeroPad1d,
}


def register_static_module[Class: type[nn.Module]](module_class: Class) -> Class:
    """Class decorator: declares that the ops in `forward` depend only on the input shapes."""
    _STATIC_CLASSES.add(module_class)
    return module_class


def is_static(net: nn.Module) -> bool:
    """Whether a recorded training step of `net` is guaranteed to be valid for replay."""
    return all(
        type(module) in _STATIC_CLASSES
        and is_unmodified_module(module, type(module))
        # Cumulative BatchNorm averages and sparse gradients read tensor values in Python.
        and getattr(module, "momentum", 0) is not None
        and not getattr(module, "sparse", False)
        for module in net.modules()
    ) and not has_gradient_hooks(net)
