"""Checks the training step's GPU kernels against PyTorch in float64, for `deepembed doctor`."""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from ..ops.loss import LossOutput
from .data import Windows
from .loop import fit
from .losses import Loss

_TOLERANCE = 1e-5  # relative to a tensor's largest value


def _compute_error_ratio(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    ratios = [
        (result.cpu().double() - exact).abs().max() / (_TOLERANCE * exact.abs().max() + 1e-30)
        for result, exact in zip(actual, expected, strict=True)
    ]
    return float(torch.stack(ratios).max().detach())


def measure_loss_error(
    device: torch.device,
    name: str,
    quantiles: Sequence[float] | None,
    prediction: Tensor,
    target: Tensor,
    weights: Tensor | None,
) -> float:
    """Returns the loss kernel's error divided by the tolerance. Pass CPU tensors."""
    index, arrival_count = torch.zeros(2, 1, dtype=torch.int64, device=device)
    output = LossOutput(torch.zeros(1, dtype=torch.float32, device=device), index, arrival_count)
    _, grad = Loss(name, quantiles, device).start_backward(
        prediction.to(device),
        target.to(device),
        None if weights is None else weights.to(device),
        output,
    )
    assert grad is not None
    exact_prediction = prediction.double().requires_grad_()
    exact_target = target.double() if target.is_floating_point() else target
    loss = Loss(name, quantiles, torch.device("cpu"))(exact_prediction, exact_target, weights)
    expected = loss, *torch.autograd.grad(loss, exact_prediction)
    return _compute_error_ratio((output.losses[0], grad), expected)


def _measure_fit_error(device: torch.device) -> float:
    # No GEMM, whose precision would depend on the TF32 setting.
    net = nn.Sequential(nn.Flatten(), nn.LayerNorm(2100))
    inputs, target = Windows(torch.randn(719, 3), 700), torch.randn(20, 2100) + 5
    results = []
    for model in (deepcopy(net).to(device), net.double()):
        history = fit(
            model,
            inputs,
            target,
            epochs=2,
            batch_size=4,
            weight_decay=0.1,
            schedule="one_cycle",
            shuffle=False,
            replay=True,
            progress=False,
        )
        results.append([torch.tensor(history.step_loss, dtype=torch.float64), *model.parameters()])
    return _compute_error_ratio(*results)


def measure_training_errors(device: torch.device | str) -> dict[str, float]:
    """Returns each check's error divided by its tolerance, so a check passes at 1 or less."""
    device = torch.device(device)
    prediction, weights = 2 * torch.randn(300, 18), torch.rand(300)
    cases = {
        **{name: (name, None, torch.randn(300, 18)) for name in ("mse", "mae", "huber")},
        "quantile": ("quantile", [0.1, 0.5, 0.9], torch.randn(300, 6)),
        "cross-entropy": ("cross_entropy", None, torch.randint(18, (300,))),
    }
    ratios = {
        f"{label} loss": measure_loss_error(device, name, quantiles, prediction, target, weights)
        for label, (name, quantiles, target) in cases.items()
    }
    return {**ratios, "gather and AdamW in a graph": _measure_fit_error(device)}
