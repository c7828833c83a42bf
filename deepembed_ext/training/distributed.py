"""Collective operations of a data-parallel fit."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor


class ProcessGroup:
    """torch.distributed's default process group, or this process alone."""

    def __init__(self, distributed: bool, device: torch.device) -> None:
        if distributed and not dist.is_initialized():
            raise RuntimeError("distributed=True needs torch.distributed.init_process_group first")
        self.size = dist.get_world_size() if distributed else 1
        self.rank = dist.get_rank() if distributed else 0
        self._device = device

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrites `tensors` with those of rank 0."""
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(tensor, 0)

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Averages in place. One all-reduce serves all `tensors`, because latency dominates."""
        if self.size == 1 or not tensors:
            return
        if any(tensor.is_sparse for tensor in tensors):
            raise ValueError("a distributed fit does not support tables with sparse gradients")
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat)
        chunks = flat.div_(self.size).split([tensor.numel() for tensor in tensors])
        for tensor, chunk in zip(tensors, chunks, strict=True):
            tensor.copy_(chunk.view_as(tensor))

    def path_exists(self, path: Path) -> bool:
        """Only rank 0 writes files, so raises ValueError unless all ranks get the same result."""
        results = set(self.gather(path.exists()))
        if len(results) > 1:
            raise ValueError(f"{path} must be in a directory that every process can read")
        return bool(results.pop())

    def gather(self, value: float) -> list[float]:
        """Returns `value` from every process, in rank order."""
        if self.size == 1:
            return [value]
        values = torch.zeros(self.size, dtype=torch.float64, device=self._device)
        values[self.rank] = value
        dist.all_reduce(values)
        return values.tolist()
