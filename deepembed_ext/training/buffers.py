"""GPU memory at fixed addresses, so that one captured graph serves every chunk of a stream."""

import math

import torch
from torch import Tensor

# Pinned memory lets the host run ahead of a copy, but torch never returns it to the system.
_MAX_PINNED_BYTES = 16 << 20
_GROWTH_FACTOR = 1.5


def upload(destination: Tensor, source: Tensor) -> None:
    """Copies in stream order. `source` may be overwritten as soon as this returns."""
    if destination.is_cuda and source.is_cpu and 0 < source.nbytes <= _MAX_PINNED_BYTES:
        # Not `pin_memory()`, which would make no copy of a tensor that is pinned already.
        staged = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True)
        destination.copy_(staged.copy_(source), non_blocking=True)
    else:
        destination.copy_(source)


class StaticBuffer:
    """Holds one tensor at a time. Its address changes only when a tensor does not fit."""

    def __init__(self, device: torch.device) -> None:
        self._bytes = torch.empty(0, dtype=torch.uint8, device=device)

    def store(self, tensor: Tensor) -> Tensor:
        """Copies `tensor` into the first rows, and returns the entire buffer viewed as rows."""
        row_shape = tensor.shape[1:]
        row_bytes = math.prod(row_shape) * tensor.element_size()
        if row_bytes == 0:
            return self._bytes.new_empty((2**31, *row_shape), dtype=tensor.dtype)
        if tensor.nbytes > len(self._bytes):
            capacity = max(tensor.nbytes, int(_GROWTH_FACTOR * len(self._bytes)))
            self._bytes = self._bytes.new_empty(capacity)
        usable_bytes = self._bytes[: len(self._bytes) // row_bytes * row_bytes]
        rows = usable_bytes.view(tensor.dtype).view(-1, *row_shape)
        upload(rows[: len(tensor)], tensor)
        return rows
