"""The GPU kernel that computes a mean loss and its gradient in one launch."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from . import native

_TARGET_DTYPES = (torch.float32, torch.int64, torch.int32, torch.uint8, torch.bool)


class LossType(IntEnum):
    """Numbered as in csrc/core/loss.h, which gives each type's shapes."""

    SQUARED_ERROR = 0
    ABSOLUTE_ERROR = 1
    HUBER = 2
    BINARY_CROSS_ENTROPY = 3
    QUANTILE = 4
    CROSS_ENTROPY = 5
    SOFT_CROSS_ENTROPY = 6


class LossOutput(NamedTuple):
    """The mean loss is written to `losses[step_index]`."""

    losses: Tensor
    step_index: Tensor  # one int64
    arrival_count: Tensor  # one int64 that is zero; no other stream may use it concurrently


def compute_loss_grad(
    loss_type: LossType,
    prediction: Tensor,
    target: Tensor,
    weights: Tensor | None,
    levels: Tensor | None,
    output: LossOutput,
) -> Tensor:
    """The mean loss's gradient with respect to `prediction`, which is float32 and has rank 3."""
    if target.dtype not in _TARGET_DTYPES:
        target = target.float()
    if weights is not None:
        weights = weights.float()
    grad: Tensor = native.kernels.loss_forward_backward(
        prediction, target, weights, levels, int(loss_type), *output
    )
    return grad
