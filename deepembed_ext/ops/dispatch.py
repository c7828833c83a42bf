"""Selects between a kernel and the reference implementation, and the dtype of the kernel."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

from .._utils.torch_internals import (
    get_tracing_backend_name,
    is_exporting,
    is_transform_active,
    mark_constant,
    register_backend_lazily,
)
from . import native

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_BACKEND_NAME = "deepembed"
# pyproject.toml declares the same entry point, which only an installed package has.
register_backend_lazily(_BACKEND_NAME, "deepembed_ext.compiler:compile_graph")


def is_traced_for_backend() -> bool:
    """Whether Dynamo is tracing the caller for `torch.compile(backend="deepembed")`.

    A fused layer should then call PyTorch's ops, which the backend fuses across modules. A traced
    autograd function would hide them, and is slow to run in an uncompiled graph.
    """
    return torch.compiler.is_dynamo_compiling() and get_tracing_backend_name() == _BACKEND_NAME


def check_fallback_allowed(reason: str) -> None:
    """Raises under DEEPEMBED_STRICT=1. Call it before running PyTorch ops instead of a kernel."""
    if os.environ.get("DEEPEMBED_STRICT") == "1":
        raise RuntimeError(f"no kernel covers {reason}, and DEEPEMBED_STRICT=1 forbids a fallback")


@cache
def _warn_once_about_cuda(reason: str) -> None:
    warnings.warn(
        f"deepembed_ext runs plain PyTorch on the GPU. Its CUDA kernels are {reason}", stacklevel=1
    )


@mark_constant
def _warn_about_gpu(device: torch.device) -> None:
    _warn_once_about_cuda(native.find_gpu_error(device))


def has_kernel(weight: Tensor) -> bool:
    """Whether a kernel can run an op whose weights have the device and dtype of `weight`."""
    # An exported graph must run where this package is not installed.
    if is_exporting():
        return False
    if not weight.is_cpu and not native.supports_device(weight.device):
        check_fallback_allowed(f"the device {weight.device.type}")
        if weight.is_cuda:
            _warn_about_gpu(weight.device)
    elif weight.dtype not in KERNEL_DTYPES:
        check_fallback_allowed(str(weight.dtype))
    elif is_transform_active():
        check_fallback_allowed("torch.func or forward-mode differentiation")
    else:
        return True
    return False


def get_result_dtype(input: Tensor, weight: Tensor) -> torch.dtype:
    """The dtype that a torch.nn layer would return. Raises if the devices or dtypes mismatch."""
    device_type = "cpu"  # constructing a torch.device is measurable in a small layer
    if not (input.is_cpu and weight.is_cpu):
        device_type = weight.device.type
        if input.device != weight.device:
            raise RuntimeError(
                f"input is on {input.device}, but the weights are on {weight.device}"
            )
    if input.dtype in KERNEL_DTYPES and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    if input.dtype != weight.dtype:
        raise RuntimeError(f"input has dtype {input.dtype}, but the weights have {weight.dtype}")
    return input.dtype


def to_storage_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts `tensor` to `dtype` if its device's kernels store that, and otherwise to float32."""
    is_supported = (
        dtype == torch.float32 or dtype in native.devices[tensor.device.type].storage_dtypes
    )
    return cast(tensor, dtype if is_supported else torch.float32)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, but faster if `tensor` already has that dtype."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def convert_precision(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts between float32 and half precision. Other dtypes are left for the op to reject."""
    return tensor.to(dtype) if tensor.dtype in KERNEL_DTYPES else tensor


_supplied_seeds: ContextVar[Iterator[Tensor] | None] = ContextVar("supplied_seeds", default=None)


@contextmanager
def supply_seeds(seeds: Tensor) -> Iterator[None]:
    """Within the context, `draw_seed` returns the elements of `seeds` until they are exhausted."""
    token = _supplied_seeds.set(seeds[index : index + 1] for index in range(len(seeds)))
    try:
        yield
    finally:
        _supplied_seeds.reset(token)


def draw_seed(weight: Tensor) -> Tensor:
    """A dropout seed of shape [1] on the device of `weight`.

    It comes from torch's generator, so that reseeding, checkpointing and CUDA graphs all work.
    """
    seeds = None if torch.compiler.is_compiling() else _supplied_seeds.get()
    if seeds is not None and (seed := next(seeds, None)) is not None:
        return seed
    return torch.randint(2**63 - 1, (1,), device=weight.device)


def compute_differentiable_grads(
    reference_function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    grad_outputs: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """The gradients of `inputs` under `create_graph=True`, via `reference_function` in float32."""
    check_fallback_allowed("double backward")
    # Each input gets its own autograd node, because one may equal or depend on another.
    aliases = [
        None if tensor is None else convert_precision(tensor.view_as(tensor), torch.float32)
        for tensor in inputs
    ]
    differentiable_inputs = [
        alias for alias in aliases if alias is not None and alias.requires_grad
    ]
    with torch.autocast(differentiable_inputs[0].device.type, enabled=False):
        outputs = reference_function(*aliases)
    output_grad_pairs = [
        (output, convert_precision(grad, torch.float32))
        for output, grad in zip(outputs, grad_outputs, strict=True)
        if grad is not None and output.requires_grad
    ]
    grads = iter(
        torch.autograd.grad(
            [output for output, _ in output_grad_pairs],
            differentiable_inputs,
            [grad for _, grad in output_grad_pairs],
            create_graph=True,
            allow_unused=True,
        )
    )
    return [next(grads) if alias is not None and alias.requires_grad else None for alias in aliases]
