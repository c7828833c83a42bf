"""Loads the compiled libraries, and reports the capabilities of each device's kernels."""

import ctypes
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from .._utils.torch_internals import mark_constant
from .errors import wrap_ops

try:
    from .. import _C as _C
except ImportError as error:
    raise ImportError(
        f"deepembed_ext's compiled kernels did not load ({error}). They need torch 2.10 or later. "
        "In a checkout, run `make build`; elsewhere, reinstall the package with pip."
    ) from error

if isa := os.environ.get("DEEPEMBED_ISA"):
    _C.select_isa(isa)


class DeviceKernels(NamedTuple):
    """The capabilities of one device type's kernels."""

    storage_dtypes: tuple[torch.dtype, ...]  # in which activations are read and written
    is_gpu: bool  # supports CUDA graphs and the kernels of the on-device training step


CUDA_KERNELS = DeviceKernels((torch.float32, torch.bfloat16, torch.float16), True)
CUDA_LIBRARY = Path(_C.__file__).with_name("libdeepembed_cuda.so")

kernels = wrap_ops("deepembed_ext")
smooth_series = _C.smooth_series
devices = {"cpu": DeviceKernels((torch.float32,), False)}


def _load_cuda() -> str:
    """Loads the CUDA library. Returns its build description, or the reason for the failure."""
    if torch.version.cuda is None:
        return "not loaded, because this torch has no CUDA"
    variant = "cu128" if torch.version.cuda.startswith("12.") else "cu130"
    advice = f"install the +{variant} wheel of deepembed_ext, or build it with DEEPEMBED_CUDA=1"
    if not CUDA_LIBRARY.exists():
        return f"not in this build: {advice}"
    try:
        get_build_description = ctypes.CDLL(str(CUDA_LIBRARY)).deepembed_cuda_build
    except OSError as error:
        return f"unable to load ({error}): {advice}"
    devices["cuda"] = CUDA_KERNELS
    get_build_description.restype = ctypes.c_char_p
    return get_build_description().decode()


cuda_status = _load_cuda()


@cache
def _probe_gpu(index: int) -> tuple[int, str | None]:
    """The compute capability of the code that GPU `index` runs, or why it can run none."""
    if not torch.cuda.is_available():
        return 0, None  # the tensors are fake, so no kernel runs
    probe, capability = ctypes.CDLL(str(CUDA_LIBRARY)).deepembed_cuda_probe_device, ctypes.c_int()
    probe.restype = ctypes.c_char_p
    with torch.cuda.device(index):
        error = probe(ctypes.byref(capability))
    if error is None:
        return capability.value, None
    if error == b"out of memory":  # transient, so it must not be cached
        raise torch.cuda.OutOfMemoryError(f"GPU {index} has no memory to load the CUDA kernels")
    major, minor = torch.cuda.get_device_capability(index)
    return 0, (
        f"built with {cuda_status}, and cannot run on GPU {index} "
        f"({torch.cuda.get_device_name(index)}, compute capability {major}.{minor}): "
        f"{error.decode()}. The kernels need compute capability 7.5 or later, a driver for that "
        "CUDA version, and a build whose CUDAARCHS covers the GPU"
    )


@mark_constant
def find_gpu_error(device: torch.device) -> str | None:
    """Why the CUDA kernels cannot run on `device`, or None if they can.

    The first call for a GPU initializes CUDA on it.
    """
    if "cuda" not in devices:
        return cuda_status
    index: int | None = device.index
    return _probe_gpu(torch.cuda.current_device() if index is None else index)[1]


def get_compute_capability(index: int) -> int:
    """The target of the code that GPU `index` runs, such as 90. It may predate the GPU."""
    return _probe_gpu(index)[0]


def supports_device(device: torch.device) -> bool:
    """Whether there are kernels that `device` can run."""
    device_type = device.type
    return find_gpu_error(device) is None if device_type == "cuda" else device_type in devices


def is_gpu(device: torch.device) -> bool:
    """Whether `device` runs the CUDA kernels."""
    return supports_device(device) and devices[device.type].is_gpu


def raise_data_errors(device: torch.device) -> None:
    """Waits for a GPU's current stream, and raises any invalid index or length error on it."""
    if supports_device(device):
        if device.type == "cuda":
            # Waiting for the whole device would invalidate a graph capture in another thread.
            torch.cuda.current_stream(device).synchronize()
        kernels.raise_data_errors(torch.empty(0, device=device))
