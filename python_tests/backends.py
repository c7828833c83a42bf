"""Every implementation of the kernels, as backends that a test can activate."""

import ctypes
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from unittest import mock

import torch

from deepembed_ext import _C
from deepembed_ext.ops import native
from deepembed_ext.ops.errors import wrap_ops
from deepembed_ext.ops.recurrent_dispatch import force_kernels

from .emulator.graphs import mock_cuda_runtime

LIBRARY_DIRECTORY = Path(_C.__file__).parent.parent / "python_tests"


@cache
def load_emulator():
    return ctypes.CDLL(str(LIBRARY_DIRECTORY / "libemulated.so"))


def patch_kernels(library):
    torch.ops.load_library(LIBRARY_DIRECTORY / f"lib{library}.so")
    return mock.patch.object(native, "kernels", wrap_ops(f"deepembed_{library}"))


@dataclass
class Backend:
    name: str
    uses_tf32: bool = field(default=False, kw_only=True)
    device = "cpu"
    runs_cuda_kernels = False
    mark = "cpu"

    @contextmanager
    def activate(self):
        with ExitStack() as stack:
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=self.uses_tf32))
            # Layers that would run PyTorch's op for speed test our kernels too.
            stack.enter_context(force_kernels())
            self.install(stack)
            yield

    def check_data_errors(self, result):
        """Raises any error that the kernels that computed `result` detected in their data."""
        native.raise_data_errors(torch.device(self.device))
        return result


class InstructionSet(Backend):
    def install(self, stack):
        stack.callback(_C.select_isa, _C.active_isa())
        _C.select_isa(self.name)


class SixteenLanes(Backend):
    """The AVX-512 source and layout on any processor, with uninitialized memory poisoned."""

    def install(self, stack):
        stack.enter_context(patch_kernels("sixteen_lanes"))


@dataclass
class Emulated(Backend):
    """The CUDA kernels on CPU tensors."""

    thread_order: int
    shared_kib: int
    compute_capability: int
    runs_cuda_kernels = True
    mark = "emulated"

    def install(self, stack):
        stack.enter_context(patch_kernels("emulated"))
        stack.enter_context(mock.patch.dict(native.devices, cpu=native.CUDA_KERNELS))
        stack.enter_context(mock_cuda_runtime())
        stack.enter_context(
            mock.patch.object(native, "get_compute_capability", lambda _: self.compute_capability)
        )
        load_emulator().deepembed_emulator_configure(
            self.thread_order, self.shared_kib * 1024, self.compute_capability
        )


class Cuda(Backend):
    device = "cuda"
    runs_cuda_kernels = True
    mark = "cuda"

    def install(self, stack):
        pass


# An H100, an A100 and a T4.
EMULATED = [
    Emulated("emulated_forward", 0, 227, 90),
    Emulated("emulated_reverse", 1, 163, 80),
    Emulated("emulated_shuffled", 2, 64, 75),
]
GPUS = [Cuda("cuda")] if torch.cuda.is_available() else []
BACKENDS = [
    *map(InstructionSet, _C.supported_isas()),
    SixteenLanes("sixteen_lanes"),
    *EMULATED,
    *GPUS,
]
# Float32 recurrent layers use the tensor cores on these. Half-precision ones do on any from sm_80.
TF32_BACKENDS = [
    Emulated("emulated_tf32", 2, 227, 90, uses_tf32=True),
    *(Cuda("cuda_tf32", uses_tf32=True) for _ in GPUS),
]
