"""CUDA streams for graph capture, each with a cuBLAS workspace that is never unmapped.

A captured GEMM holds the raw address of its cuBLAS workspace. Before 2.16, torch caches one
workspace per (thread, stream), and `torch.compile(mode="reduce-overhead")` frees them all whenever
it records. A workspace from the default memory pool is then reused or unmapped while in use.
Clearing the cache here would do the same to other graphs, and torch 2.11 cannot clear a single
stream's entry. So captures run on private streams whose workspaces come from private memory pools.
"""

import ctypes
import os
import weakref
from collections import defaultdict
from contextlib import nullcontext

import torch

_CACHES_WORKSPACES = torch.__version__ < "2.16" or "TORCH_CUBLAS_WORKSPACE_CACHE" in os.environ
_CU_STREAM_NON_BLOCKING = 1


class CaptureStream:
    """Lives until the process exits, because torch's workspace cache keeps its address as a key."""

    def __init__(self, device: torch.device) -> None:
        # torch.cuda.Stream() shares 32 streams among all callers, with their cached workspaces.
        torch.cuda.synchronize(device)  # makes the device's context current in this thread
        handle, driver = ctypes.c_void_p(), ctypes.CDLL("libcuda.so.1")
        if status := driver.cuStreamCreate(ctypes.byref(handle), _CU_STREAM_NON_BLOCKING):
            raise RuntimeError(f"cuStreamCreate failed on {device} with CUresult {status}")
        self.stream = torch.cuda.ExternalStream(handle.value, device)
        # The cudaMallocAsync backend has no private pools, and reduce-overhead does not run on it.
        has_pools = torch.cuda.get_allocator_backend() == "native"
        self._pool = torch.cuda.MemPool() if _CACHES_WORKSPACES and has_pools else None

    def allocate_workspace(self) -> None:
        """Caches the calling thread's workspace for this stream, unless it is cached already."""
        if not _CACHES_WORKSPACES:
            return
        pool = nullcontext() if self._pool is None else torch.cuda.use_mem_pool(self._pool)
        with torch.cuda.stream(self.stream), torch.autocast("cuda", enabled=False):
            matrix = torch.zeros(8, 8, dtype=torch.float32, device=self.stream.device)
            result = torch.empty_like(matrix)
            with pool:
                torch.mm(matrix, matrix, out=result)
                torch.addmm(
                    matrix[0], matrix, matrix, out=result
                )  # cuBLASLt may use a separate one


_free_streams: defaultdict[torch.device, list[CaptureStream]] = defaultdict(list)


class StreamLease:
    """Exclusive use of capture streams until this object is deleted.

    Graphs captured under one lease share workspaces, so they must not be replayed concurrently.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = torch.empty(0, device=device).device  # with its index
        self._streams: list[CaptureStream] = []
        weakref.finalize(self, _free_streams[self.device].extend, self._streams)

    def prepare_streams(self, count: int) -> list[torch.cuda.Stream]:
        """Call just before each use, in the capturing thread, with the device current."""
        while len(self._streams) < count:
            try:
                self._streams.append(_free_streams[self.device].pop())
            except IndexError:
                self._streams.append(CaptureStream(self.device))
        for capture_stream in self._streams[:count]:
            capture_stream.allocate_workspace()
        return [capture_stream.stream for capture_stream in self._streams[:count]]
