"""Dropout with the kernels' random masks, which a CPU draws many times faster than PyTorch's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import dispatch, native

_MIN_ELEMENT_COUNT = 4096  # below this, PyTorch's lower overhead per call outweighs its slow mask


def is_dropout_faster(input: Tensor, element_count: float) -> bool:
    """Whether `dropout` is faster than `F.dropout`, which on a GPU is already one kernel."""
    return input.is_cpu and input.dtype == torch.float32 and element_count >= _MIN_ELEMENT_COUNT


def dropout(input: Tensor, rate: float) -> Tensor:
    """`F.dropout(input, rate)` with another mask, for a float32 `input` that has a dimension."""
    if not (input.numel() and dispatch.has_kernel(input)):
        return F.dropout(input, rate)
    # A lookup in a table of ones, with dropout, is the scaled mask.
    indices = input.new_zeros((*input.shape[:-1], 1), dtype=torch.int32)
    tables, seed = [input.new_ones(1, input.shape[-1])], dispatch.draw_seed(input)
    return input * native.kernels.embedding_forward(indices, None, tables, seed, rate)
