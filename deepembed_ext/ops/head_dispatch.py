"""Chooses between the head op and PyTorch's layers. The bounds are fitted to CPU measurements."""

from collections.abc import Iterable, Sequence

from .. import reference
from ..reference import HeadSettings
from .recurrent_dispatch import allows_torch

# What fusing a layer saves, in units of a Linear's overhead per call in PyTorch.
_NORM_SAVING, _DROPOUT_SAVING, _GELU_SAVING = 3, 3, 4
# The total saving that pays for a call of the op, with and without a backward pass.
_MIN_TRAINING_SAVING, _MIN_INFERENCE_SAVING = 5, 6
# From this many rows, the saved memory traffic alone pays for a call with two Linears.
_MIN_LARGE_ROW_COUNT = 2048
# With more rows than this, a GEMM that does this many multiply-adds per element of its input and
# output is faster in PyTorch. Its slow dropout raises the bound.
_MAX_SMALL_ROW_COUNT = 64
_MIN_WIDE_INTENSITY, _MIN_WIDE_INTENSITY_WITH_DROPOUT = 256, 1024
# Fewer layers pay for a call only in training: with a BatchNorm, or from _MIN_LARGE_ROW_COUNT rows.
_MIN_LAYER_COUNT = 5


def is_too_small(layer_count: int, has_norm: bool, row_count: int, needs_grad: bool) -> bool:
    """Whether PyTorch is faster for any such layers. Cheap enough to precede grouping them."""
    if row_count == 1:  # PyTorch's matrix-vector product does not pack the weights
        is_small = not (has_norm and needs_grad)
    elif not needs_grad:
        is_small = not has_norm or layer_count < _MIN_LAYER_COUNT
    else:
        is_small = (
            not has_norm and layer_count < _MIN_LAYER_COUNT and row_count < _MIN_LARGE_ROW_COUNT
        )
    return is_small and allows_torch()


def amortizes_call(settings: HeadSettings, row_count: float, needs_grad: bool) -> bool:
    """Whether the head has enough layers or rows to pay for the overhead of calling the op."""
    linear_count = sum(bool(flags & reference.HAS_WEIGHT) for flags in settings.stage_flags)
    saving = (
        linear_count
        + _NORM_SAVING * len(settings.epsilons)
        + _DROPOUT_SAVING * sum(map(bool, settings.dropout_rates))
        + sum(bool(flags & reference.RECTIFIES_INPUT) for flags in settings.stage_flags)
        + sum(
            _GELU_SAVING if activation in (reference.GELU, reference.TANH_GELU) else 1
            for activation in settings.activations
            if activation != reference.IDENTITY
        )
    )
    return (
        saving >= (_MIN_TRAINING_SAVING if needs_grad else _MIN_INFERENCE_SAVING)
        or (linear_count > 1 and row_count >= _MIN_LARGE_ROW_COUNT)
        or not allows_torch()
    )


def is_too_wide_for_cpu(
    settings: HeadSettings, row_count: float, shapes: Iterable[Sequence[float]]
) -> bool:
    """Whether PyTorch's GEMMs gain more than fusing saves. `shapes` are the parameters'."""
    if row_count <= _MAX_SMALL_ROW_COUNT:
        return False
    has_dropout = any(settings.dropout_rates)
    bound = _MIN_WIDE_INTENSITY_WITH_DROPOUT if has_dropout else _MIN_WIDE_INTENSITY
    for shape in shapes:
        if len(shape) == 2 and shape[0] * shape[1] >= bound * (shape[0] + shape[1]):
            return allows_torch()
    return False
