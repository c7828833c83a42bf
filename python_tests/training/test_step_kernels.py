"""The GPU kernels around a network in a training step: gather, loss, AdamW and fold."""

import pytest
import torch

import deepembed_ext as de
from deepembed_ext import reference
from deepembed_ext.ops import native
from deepembed_ext.ops.loss import LossOutput
from deepembed_ext.training.losses import Loss
from deepembed_ext.training.optimizers import CapturableAdamW
from deepembed_ext.training.self_check import measure_loss_error, measure_training_errors

from ..backends import EMULATED, GPUS
from ..helpers import SEED, make_backend_fixture

backend = make_backend_fixture([*EMULATED, *GPUS])

QUANTILE_LEVELS = [0.05, 0.5, 0.8]


def assert_loss_matches_torch(backend, name, prediction, target, quantiles=None):
    for weights in (None, torch.rand(len(target))):
        device = torch.device(backend.device)
        assert measure_loss_error(device, name, quantiles, prediction, target, weights) <= 1


def run_loss_kernel(backend, name, prediction, target, call_count=1):
    """Returns the ring buffer of losses after one call for each index, and the gradient."""
    losses = torch.zeros(call_count, device=backend.device)
    arrival_count = torch.zeros(1, dtype=torch.int64, device=backend.device)
    loss = Loss(name, None, torch.device(backend.device))
    for index in torch.arange(call_count, device=backend.device).split(1):
        output = LossOutput(losses, index, arrival_count)
        _, grad = loss.start_backward(prediction.to(losses), target.to(losses.device), None, output)
    return losses.cpu(), grad.cpu()


@pytest.mark.parametrize("name", ["mse", "mae", "huber"])
@pytest.mark.parametrize("shape", [(1,), (33, 1), (128, 24), (4097,), (70, 5, 31)])
def test_regression_losses_match_torch(backend, name, shape):
    prediction, target = 2 * torch.randn(shape), torch.randn(shape)
    target[1::7] = prediction[1::7]  # where the absolute error has no derivative
    assert_loss_matches_torch(
        backend, name, prediction, target.squeeze(-1) if shape[1:] else target
    )


@pytest.mark.parametrize("target_shape", [(1,), (50,), (700, 3)])
def test_quantile_loss_matches_torch(backend, target_shape):
    target = torch.randn(target_shape)
    prediction = torch.randn(*target_shape, len(QUANTILE_LEVELS))
    prediction[..., 1] = target
    assert_loss_matches_torch(backend, "quantile", prediction.flatten(1), target, QUANTILE_LEVELS)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.int64, torch.int32, torch.int16, torch.uint8, torch.bool]
)
@pytest.mark.parametrize("scale", [1, 100])
def test_binary_cross_entropy_matches_torch(backend, dtype, scale):
    target = torch.rand(300)
    target = target if dtype.is_floating_point else target.round().to(dtype)
    assert_loss_matches_torch(backend, "cross_entropy", scale * torch.randn(300, 1), target)


@pytest.mark.parametrize(
    "shape", [(1, 2), (37, 4), (37, 5), (1100, 3), (40, 129), (3, 1000), (9, 7, 2, 3)]
)
@pytest.mark.parametrize("target_type", ["int", "float", "probabilities"])
def test_cross_entropy_matches_torch(backend, shape, target_type):
    target = torch.randint(shape[1], (shape[0], *shape[2:]))
    target = {"int": target, "float": target.float(), "probabilities": torch.rand(shape)}[
        target_type
    ]
    assert_loss_matches_torch(backend, "cross_entropy", 3 * torch.randn(shape) + 200, target)


def test_cross_entropy_takes_masked_logits(backend):
    logits = torch.randn(20, 6).index_fill(1, torch.tensor([5]), -torch.inf)
    assert_loss_matches_torch(backend, "cross_entropy", logits, torch.randint(5, (20,)))


@pytest.mark.parametrize(
    ("name", "width"),
    [("mse", 1), ("mae", 1), ("huber", 1), ("cross_entropy", 1), ("cross_entropy", 3)],
)
def test_a_nan_prediction_gives_a_nan_loss(backend, name, width):
    prediction = torch.randn(40, width)
    prediction[17, -1] = torch.nan
    assert run_loss_kernel(backend, name, prediction, torch.zeros(40))[0].isnan()


def test_an_out_of_range_label_gives_a_nan_loss(backend):
    losses, _ = run_loss_kernel(backend, "cross_entropy", torch.randn(2, 3), torch.tensor([0, 3]))
    assert losses.isnan()


def test_a_loss_over_many_blocks_is_deterministic(backend):
    # On a GPU, enough values for several iterations of the largest grid.
    prediction, target = torch.randn(2, 9_000_000 if backend.device == "cuda" else 13_000)
    losses, grad = run_loss_kernel(backend, "mse", prediction, target, call_count=3)
    assert losses.tolist() == [losses[0]] * 3
    expected = float((prediction - target).double().square().mean())
    assert float(losses[0]) == pytest.approx(expected, rel=1e-6)
    torch.testing.assert_close(grad * len(grad), 2 * (prediction - target))


@pytest.mark.parametrize("sizes", [[1, 0, 2048, 2049, 9001], [3] * 81], ids=["sizes", "launches"])
def test_adam_matches_torch_in_float64(backend, sizes):
    fused = [torch.randn(size + 1, device=backend.device)[1:] for size in sizes]
    exact = [parameter.cpu().double() for parameter in fused]
    optimizer = CapturableAdamW(fused, 0.01, 0.2)
    torch_optimizer = torch.optim.AdamW(exact, weight_decay=0.2)
    for step in range(6):
        for index, parameter in enumerate(exact):
            is_skipped = (step, index) in ((0, 0), (2, 3))
            grad = None if is_skipped else torch.randn(len(parameter)) * 10.0 ** (-3 * (index % 4))
            parameter.grad = None if is_skipped else grad.double()
            fused[index].grad = None if is_skipped else grad.to(backend.device)
        torch_optimizer.param_groups[0]["lr"] = 0.01 * (step + 1)
        optimizer.learning_rate.fill_(0.01 * (step + 1))
        optimizer.step()
        torch_optimizer.step()
    torch.testing.assert_close(
        [parameter.cpu().double() for parameter in fused], exact, rtol=5e-7, atol=2e-7
    )
    assert optimizer.state_dict()["steps"] == [
        torch_optimizer.state[parameter]["step"] for parameter in exact
    ]


def run_gather(backend, sources, order, batch_sizes, step_index=0):
    """Yields each step's batches, ring buffer index, seeds and learning rate."""
    windows = [source for source in sources if isinstance(source, de.Windows)]
    tensors = [getattr(source, "series", source).to(backend.device) for source in sources]
    lengths = [getattr(source, "length", 0) for source in sources]
    starts = [source.starts.to(backend.device) for source in windows]
    order = None if order is None else order.to(backend.device)
    cursor = torch.tensor([step_index, 0, 0], device=backend.device)
    rates, seed = torch.tensor([0.5, 1.5, 2.5], device=backend.device), SEED.to(backend.device)
    for batch_size in batch_sizes:
        rate = rates.new_zeros(1)
        results = native.kernels.gather_batch(
            tensors, lengths, starts, order, batch_size, cursor, rates, rate, seed, 4
        )
        yield [tensor.cpu() for tensor in (*results, rate)]


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_gather_matches_indexing(backend, is_shuffled):
    sources = [
        torch.randn(90),
        torch.randn(90, 8),
        torch.randn(721)[1:].view(90, 8),
        torch.randint(9, (90, 3, 5)),
        torch.empty(90, 0),
        torch.rand(90) < 0.5,
        torch.randn(90, 3).half(),
        de.Windows(torch.randn(109), 20),
        de.Windows(torch.randint(9, (40, 2)), 7, torch.randint(34, (90,))),
        de.Windows(torch.randn(5, 3), 5, torch.zeros(90, dtype=torch.int64)),
    ]
    order, sizes = torch.randperm(90) if is_shuffled else None, [1, 64, 25]
    batches = (torch.arange(90) if order is None else order).split(sizes)
    for indices, results in zip(batches, run_gather(backend, sources, order, sizes), strict=True):
        torch.testing.assert_close(
            results[:-3], [source[indices] for source in sources], rtol=0, atol=0
        )


def test_gather_gives_each_step_its_ring_index_rate_and_seeds(backend):
    steps = list(run_gather(backend, [torch.randn(8)], None, [2] * 4, step_index=7))
    _, ring_indices, seeds, rates = map(torch.cat, zip(*steps, strict=True))
    assert ring_indices.tolist() == [1, 2, 0, 1] and rates.tolist() == [1.5, 2.5, 0.5, 1.5]
    assert len(seeds.unique()) == 16
    (resumed,) = run_gather(backend, [torch.randn(3)], None, [3], step_index=9)
    assert torch.equal(resumed[2], steps[2][2])


def test_gather_reads_nothing_out_of_range(backend):
    windows = de.Windows(torch.ones(6), 2)
    windows.starts[1] = 5
    (results,) = run_gather(backend, [torch.ones(5), windows], torch.tensor([0, 1, -1, 5]), [5])
    assert results[0].isnan().tolist() == [False, False, True, True, True]
    assert results[1].isnan().all(1).tolist() == [False, True, True, True, True]


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 32, 128), (75, 70, 33), (2, 1100, 3)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_fold_matches_torch_in_float64(backend, shape, has_bias):
    inputs, middle, outputs = shape
    shapes = (middle, inputs), (middle,), (outputs, middle), (outputs,)
    exact = [torch.randn(size).double().requires_grad_() for size in shapes]
    grads = torch.randn(outputs, inputs), torch.randn(outputs)
    expected = reference.fold(*exact[:3], exact[3] if has_bias else None)
    expected += torch.autograd.grad(expected, exact[:3], [grad.double() for grad in grads])
    *pair, bias = [tensor.detach().to(backend.device, torch.float32) for tensor in exact]
    actual = native.kernels.fold_forward(*pair, bias if has_bias else None)
    actual += native.kernels.fold_backward(*(grad.to(backend.device) for grad in grads), *pair)
    tolerance = 1e-6 * max(shape) ** 0.5
    torch.testing.assert_close(
        [tensor.cpu().double() for tensor in actual], expected, rtol=1e-6, atol=tolerance
    )


def test_the_checks_of_doctor_pass(backend):
    ratios = measure_training_errors(backend.device)
    assert len(ratios) == 6 and all(0 < ratio <= 1 for ratio in ratios.values()), ratios
