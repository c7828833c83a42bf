"""The accuracy criterion for every kernel, used by the tests and by `deepembed doctor`."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from ._utils.torch_internals import OpOverload, TorchDispatchMode

# Rounding alone may cost this many units in the last place of a tensor's largest value.
_FLOOR_ULPS = {torch.float32: 16, torch.float16: 1, torch.bfloat16: 1}

Call = Callable[..., object]  # takes a module and its inputs


def _iterate_float_tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.is_floating_point():
        yield value
    elif isinstance(value, tuple | list):
        for element in value:
            yield from _iterate_float_tensors(element)


def _move_inputs(value: object, device: str, dtype: torch.dtype) -> Any:
    """Moves nested tensors to `device`. Floating-point ones become new leaves of `dtype`."""
    if isinstance(value, tuple | list):
        return [_move_inputs(element, device, dtype) for element in value]
    if not isinstance(value, Tensor):
        return value
    if not value.is_floating_point():
        return value.to(device)
    return value.detach().to(device, dtype, copy=True).requires_grad_()


def run_forward_backward(
    module: nn.Module, inputs: Sequence[object], call: Call, device: str, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Runs `call(module, *inputs)` on copies in `dtype` on `device`, and a seeded backward pass.

    Returns:
        The outputs, gradients and buffers by name, as float64 CPU tensors.
    """
    module, inputs = deepcopy(module).to(device, dtype), _move_inputs(inputs, device, dtype)
    outputs = list(_iterate_float_tensors(call(module, *inputs)))
    generator = torch.Generator().manual_seed(0)
    # Rounded to the coarsest dtype, so that every dtype gets identical gradients.
    grads = [
        torch.randn(output.shape, generator=generator).bfloat16().to(output) for output in outputs
    ]
    torch.autograd.backward(outputs, grads)
    leaves = {f"input {index}": input for index, input in enumerate(_iterate_float_tensors(inputs))}
    leaves.update(
        (name, parameter)
        for name, parameter in module.named_parameters()
        if parameter.requires_grad
    )
    results = {f"output {index}": output for index, output in enumerate(outputs)}
    for name, leaf in leaves.items():
        grad = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense()
        results[f"gradient of {name}"] = grad
    results.update(module.named_buffers())
    return {name: tensor.detach().cpu().double() for name, tensor in results.items()}


class _Tf32GemmMode(TorchDispatchMode):
    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            # Rounds away the low 13 mantissa bits.
            rounded = ((operand.view(torch.int32) + 4096 & -8192) for operand in args[-2:])
            args = (*args[:-2], *(operand.view(torch.float32) for operand in rounded))
        return op(*args, **(kwargs or {}))


@contextmanager
def _round_gemms_to_tf32() -> Iterator[None]:
    # oneDNN would run a whole recurrent layer as one op.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), _Tf32GemmMode():
        yield


def compute_error_ratios(
    fused_module: nn.Module,
    torch_module: nn.Module,
    inputs: Sequence[object],
    *,
    call: Call = lambda module, *inputs: module(*inputs),
    torch_call: Call | None = None,
    device: str = "cpu",
    dtype: torch.dtype = torch.float32,
    tf32: bool = False,
) -> dict[str, float]:
    """For each output, gradient and buffer, the error against float64 divided by its tolerance.

    A ratio of at most 1 passes. The tolerance is twice PyTorch's error, plus a rounding floor. In a
    sum that cancels, either error can be small by chance, so in float32 both are averaged over
    three sets of weights that differ in their last bits.

    Args:
        fused_module: the module under test.
        torch_module: its PyTorch equivalent, with the same parameters. It runs on the CPU.
        inputs: the inputs of both modules.
        call: runs a module on the inputs.
        torch_call: replaces `call` for `torch_module`.
        device: where `fused_module` runs.
        dtype: the floating-point dtype of both modules and of the inputs.
        tf32: use TF32's rounding floor, and round the operands of PyTorch's GEMMs to TF32.
    """
    inputs = _move_inputs(inputs, "cpu", dtype)
    tf32 = tf32 and dtype == torch.float32
    precision = torch.float16 if tf32 else dtype  # the two have the same mantissa
    errors: dict[str, float] = defaultdict(float)
    tolerances: dict[str, float] = defaultdict(lambda: torch.finfo().tiny)
    torch_call = torch_call or call
    for perturbation in range(3 if dtype == torch.float32 else 1):
        rounded_module = _perturb_weights(torch_module, perturbation).to(dtype)
        exact = run_forward_backward(rounded_module, inputs, torch_call, "cpu", torch.float64)
        with _round_gemms_to_tf32() if tf32 else nullcontext():
            baseline = run_forward_backward(rounded_module, inputs, torch_call, "cpu", dtype)
        perturbed_module = _perturb_weights(fused_module, perturbation)
        actual = run_forward_backward(perturbed_module, inputs, call, device, dtype)
        for name in actual.keys() | exact.keys():
            if actual[name].shape != exact[name].shape:
                raise AssertionError(f"{name} is {actual[name].shape}, not {exact[name].shape}")
            magnitude = _compute_max_abs(exact[name])
            floor = _FLOOR_ULPS[precision] * torch.finfo(precision).eps * magnitude
            tolerances[name] += 2 * _compute_max_abs(baseline[name] - exact[name]) + floor
            errors[name] += _compute_max_abs(actual[name] - exact[name])
    return {name: error / tolerances[name] for name, error in errors.items()}


def _perturb_weights(module: nn.Module, perturbation: int) -> nn.Module:
    """A copy of `module` with its parameters scaled by `3 * perturbation` float32 epsilons."""
    module = deepcopy(module)
    for parameter in module.parameters():
        parameter.data.mul_(1 + perturbation * 3 * torch.finfo(torch.float32).eps)
    return module


def _compute_max_abs(tensor: Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() else 0.0
