"""Heads with each activation, and with their layers in any order."""

import random
from unittest import mock

import pytest
import torch
from torch import nn

import deepembed_ext as de
from deepembed_ext import ops, reference
from deepembed_ext.fusion import make_unfused_copy
from deepembed_ext.nn.head import find_head_calls
from deepembed_ext.ops.recurrent_dispatch import force_kernels

from ..backends import BACKENDS, EMULATED
from ..helpers import (
    assert_matches_torch,
    call_head_reference,
    fix_dropout_seed,
    make_backend_fixture,
    perturb_near_zero_activations,
    randomize_norms,
)

# One emulated GPU, because test_head.py runs the same kernels in every thread order.
backend = make_backend_fixture([entry for entry in BACKENDS if entry not in EMULATED[:-1]])

ACTIVATIONS = {
    "relu": lambda: nn.ReLU(inplace=True),
    "leaky": lambda: nn.LeakyReLU(0.2, inplace=True),
    "gelu": nn.GELU,
    "tanh_gelu": lambda: nn.GELU("tanh"),
    "silu": lambda: nn.SiLU(inplace=True),
}
CUBLAS_ROWS = 4097
# A number is a Linear of that output width, which has no bias if it is negative.
FORMS = [
    "20 norm relu dropout 9 norm relu dropout 1",
    "-20 relu norm dropout -9 relu norm -3",
    "norm dropout -20 relu norm dropout 3",
    "norm 35 leaky dropout norm 9 leaky dropout",
    "dropout norm silu 12 gelu norm 9 norm tanh_gelu",
    "20 relu 9 gelu dropout 5 3 silu",
    "-9 relu norm gelu leaky 3 norm",
]


def make_head(form, width):
    layers = []
    for name in form.split():
        if name == "norm":
            layers.append(nn.BatchNorm1d(width))
        elif name == "dropout":
            layers.append(nn.Dropout(0.3))
        elif name in ACTIVATIONS:
            layers.append(ACTIVATIONS[name]())
        else:
            layers.append(nn.Linear(width, abs(int(name)), bias=int(name) > 0))
            width = abs(int(name))
    return randomize_norms(de.nn.Sequential(*layers))


def assert_form_matches_torch(backend, head, row_count, width):
    """Compares with torch's layers, or with the reference if the dropout masks must be equal."""
    input = torch.randn(row_count, width)
    if any(find_head_calls(head)[0].settings.dropout_rates):
        with fix_dropout_seed():
            assert_matches_torch(backend, head, input, torch_call=call_head_reference)
    else:
        assert_matches_torch(backend, head, perturb_near_zero_activations(head, input))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("row_count", "training"), [(45, False), (300, True), (CUBLAS_ROWS, True)])
def test_forms(backend, form, row_count, training):
    if row_count == CUBLAS_ROWS and not backend.runs_cuda_kernels:
        pytest.skip("only the CUDA kernels have another implementation for this size")
    assert_form_matches_torch(backend, make_head(form, 7).train(training), row_count, 7)


@pytest.mark.parametrize("row_count", [0, 33])
@pytest.mark.parametrize("width", [40, 1025], ids=["persistent", "cublas"])
def test_batch_norm_on_an_input_that_needs_no_gradient(backend, row_count, width):
    head, input = make_head("norm 3 gelu", width), torch.randn(row_count, width)
    assert_matches_torch(backend, head, input, call=lambda head, input: head(input.detach()))


@pytest.mark.parametrize("form", FORMS)
def test_inference_equals_the_recorded_pass(backend, form):
    head = make_head(form, 7).to(backend.device).eval()
    for row_count in (20, CUBLAS_ROWS):
        input = torch.randn(row_count, 7, device=backend.device)
        expected = head(input)
        with torch.no_grad():
            assert torch.equal(head(input), expected)


@pytest.mark.parametrize(
    ("form", "row_count", "needs_grad", "is_fused"),
    [
        ("4 norm relu dropout 1", 1, False, False),
        ("4 norm relu dropout 1", 2, False, True),
        ("4 norm relu 1", 2, False, False),
        ("4 norm", 2, True, True),
        ("4 relu 4 relu 1", 1, True, False),
        ("4 relu 4 relu 1", 2, True, True),
        ("4 relu 4 relu 4 relu 1", 2048, False, False),
        ("4 relu 1", 2047, True, False),
        ("4 relu 1", 2048, True, True),
        ("4 relu", 2048, True, False),
        ("512 norm 512", 64, True, True),
        ("512 norm 512", 65, True, False),
    ],
)
def test_size_rule_on_both_sides_of_each_limit(form, row_count, needs_grad, is_fused):
    head, input = make_head(form, 4).eval(), torch.randn(row_count, 4)
    with torch.set_grad_enabled(needs_grad), mock.patch.object(ops, "head", wraps=ops.head) as op:
        torch.testing.assert_close(head(input), make_unfused_copy(head)(input))
    assert op.called == is_fused


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_over_the_whole_range(backend, name):
    head = make_head(f"-1 {name}", 1)
    nn.init.ones_(head[0].weight)
    large = torch.logspace(1, 30, 30)
    values = torch.cat([torch.arange(-1000, 1001) / 100, large, -large, torch.tensor([torch.nan])])

    def compute_value_and_derivative(module, input):
        output = module(input.requires_grad_())
        return torch.cat([output, *torch.autograd.grad(output.sum(), input)], 1).double().cpu()

    expected = compute_value_and_derivative(
        make_unfused_copy(head).double(), values[:, None].double()
    )
    actual = compute_value_and_derivative(
        head.to(backend.device), values[:, None].to(backend.device)
    )
    torch.testing.assert_close(actual, expected, rtol=2.5e-7, atol=2.5e-7, equal_nan=True)


@pytest.mark.parametrize("row_count", [50, CUBLAS_ROWS])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(backend, dtype, row_count):
    head = make_head("norm -12 gelu dropout norm 9 silu 3", 7)
    with fix_dropout_seed():
        assert_matches_torch(
            backend, head, torch.randn(row_count, 7), torch_call=call_head_reference, dtype=dtype
        )


def test_autocast_normalizes_the_input_before_rounding_it(backend):
    head, input = make_head("norm 8 gelu 2", 4), torch.randn(50, 4) + 1000
    torch_head = make_unfused_copy(head)
    expected = torch_head(input)
    with torch.autocast(backend.device, torch.bfloat16):
        actual = head.to(backend.device)(input.to(backend.device))
    assert actual.dtype == torch.bfloat16
    torch.testing.assert_close(actual.float().cpu(), expected, rtol=0, atol=0.03)
    torch.testing.assert_close(head[0].running_var.cpu(), torch_head[0].running_var)


def test_batch_norms_without_parameters_or_statistics(backend):
    head = make_head("norm 9 norm gelu 2", 5)
    head[0] = nn.BatchNorm1d(5, affine=False)
    head[2] = nn.BatchNorm1d(9, track_running_stats=False)
    assert_form_matches_torch(backend, head, 40, 5)


@force_kernels()
def test_the_reference_matches_torch_for_layers_in_any_order(fallbacks):
    rng = random.Random(0)
    for _ in range(200):
        names = rng.choices(["4", "-3", "norm", "norm", "relu", *ACTIVATIONS], k=rng.randint(1, 7))
        head = make_head(" ".join(names), 4).double().train(rng.random() < 0.5)
        torch_head, input = make_unfused_copy(head), torch.randn(6, 4, dtype=torch.float64)
        torch.testing.assert_close(head(input.clone()), torch_head(input.clone()))
        torch.testing.assert_close(head.state_dict(), torch_head.state_dict())


def test_each_run_of_fusable_layers_is_one_call():
    head = make_head("gelu 4 norm relu dropout 4", 4) + nn.Sequential(nn.Tanh(), nn.Linear(4, 4))
    head += nn.Sequential(nn.Tanh(), nn.BatchNorm1d(4), nn.Identity(), nn.Linear(4, 4, bias=False))
    first, second = find_head_calls(head)
    assert [call[:2] for call in (first, second)] == [(1, 6), (9, 12)]
    assert first.settings.activations == [reference.RELU]
    assert first.settings.dropout_rates == [0, 0.3]
    norm_flags = reference.HAS_NORM | reference.USES_BATCH
    assert second.settings.stage_flags == [norm_flags, reference.HAS_WEIGHT]


@pytest.mark.parametrize("layer", [nn.ReLU(inplace=True), nn.Dropout(1.0, inplace=True)], ids=str)
def test_a_leading_in_place_layer_updates_the_input(layer):
    input = -torch.ones(5, 4)
    de.nn.Sequential(nn.Identity(), layer, *make_head("3 norm relu", 4))(input)
    assert not input.any()


@pytest.mark.parametrize("form", ["-16 norm silu 2", "norm 16 relu 2"])
def test_a_projection_precedes_the_first_layer(backend, form):
    module = nn.ModuleList([nn.Linear(3, 16), make_head(form, 16).eval()])
    assert_matches_torch(
        backend,
        module,
        torch.randn(60, 3),
        call=lambda module, input: module[1](input, projection=module[0]),
        torch_call=lambda module, input: module[1](module[0](input)),
    )


@pytest.mark.parametrize(
    "form", ["norm -9 norm gelu dropout 20 leaky norm norm 5 3", "9 silu 2 norm"]
)
def test_freeze(form):
    net, nums = de.DeepEmbeddedDNN([], 4, hidden=7).eval(), torch.randn(30, 4)
    net.head = make_head(form, 7).eval()
    expected = make_unfused_copy(net).double()(None, nums.double()).float()
    torch.testing.assert_close(torch.from_numpy(de.freeze(net)(None, nums.numpy())), expected)


@pytest.mark.parametrize("form", ["9 gelu", "9 relu norm", "norm gelu 2", "9 relu norm gelu 2"])
def test_freeze_rejects_an_activation_that_is_not_between_linears(form):
    net = de.DeepEmbeddedDNN([], 4, hidden=7)
    net.head = make_head(form, 7)
    with pytest.raises(ValueError, match="activation after"):
        de.freeze(net)


def test_input_may_be_overwritten_if_torch_does_not_save_it(backend):
    head = make_head("dropout 8 relu norm", 8).to(backend.device).eval()
    grads = []
    for module in (head, make_unfused_copy(head)):
        leaf = torch.ones(300, 8, device=backend.device, requires_grad=True)
        module[1].requires_grad_(False)
        hidden = leaf * 2
        hidden += module(hidden)
        grads += torch.autograd.grad(hidden.sum(), leaf)
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("activation", ["gelu", "tanh_gelu", "silu"])
def test_gated_activations_of_very_negative_inputs_are_zero(backend, activation):
    head = make_head(f"norm {activation} -1", 1).to(backend.device).eval()
    head[0].reset_parameters()
    input = torch.tensor([[-3e38], [-1e35], [-200.0]], device=backend.device)
    assert not head(input).any()


def test_eval_batch_norm_gives_an_infinite_input_a_finite_gradient(backend):
    head = make_head("norm relu 3", 2).to(backend.device).eval()
    input = torch.tensor([[-torch.inf, 1], [1, 1]], device=backend.device, requires_grad=True)
    modules = (head, make_unfused_copy(head))
    torch.testing.assert_close(*(torch.autograd.grad(m(input).sum(), input) for m in modules))
