"""Translates the compiled ops' errors to the exception types that PyTorch's ops raise."""

from collections.abc import Callable
from types import SimpleNamespace

import torch

from .._utils.torch_internals import list_op_names

_VALUE_ERROR_PREFIX = "ValueError: "  # written by csrc/ops/registration.h
_OUT_OF_MEMORY_PHRASES = ("out of memory", "can't allocate memory")


def _wrap_op(op: Callable[..., object]) -> Callable[..., object]:
    def call_op(*arguments: object) -> object:
        try:
            return op(*arguments)
        except RuntimeError as error:
            message = str(error)
            if message.startswith(_VALUE_ERROR_PREFIX):
                raise ValueError(message.removeprefix(_VALUE_ERROR_PREFIX)) from None
            if any(phrase in message for phrase in _OUT_OF_MEMORY_PHRASES):
                raise torch.OutOfMemoryError(message) from None
            raise

    return call_op


def wrap_ops(namespace: str) -> SimpleNamespace:
    """The ops of `torch.ops.<namespace>` as attributes, raising ValueError and OutOfMemoryError."""
    ops, names = getattr(torch.ops, namespace), list_op_names(namespace)
    return SimpleNamespace(**{name: _wrap_op(getattr(ops, name).default) for name in names})
