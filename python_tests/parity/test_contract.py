"""The contract that every layer and network must satisfy."""

from copy import deepcopy

import pytest
import torch
from torch.utils._pytree import tree_leaves

from deepembed_ext.fusion import make_unfused_copy
from deepembed_ext.parity import run_forward_backward

from ..backends import BACKENDS, TF32_BACKENDS
from ..helpers import TF32_TOLERANCE, assert_matches_torch, get_tolerances, make_backend_fixture
from ..layer_cases import LAYER_CASES, get_first_output

backend = make_backend_fixture([*BACKENDS, *TF32_BACKENDS])

pytestmark = pytest.mark.parametrize("make_case", LAYER_CASES.values(), ids=LAYER_CASES)


@pytest.fixture(autouse=True)
def skip_cases_without_a_kernel(request, make_case):
    has_backend = "backend" in request.fixturenames
    is_gpu = has_backend and request.getfixturevalue("backend").runs_cuda_kernels
    if is_gpu and make_case is LAYER_CASES["convolutional network"]:
        pytest.skip("on a GPU, convolutions run on cuDNN")
    is_recurrent = any(make_case is LAYER_CASES[name] for name in ("lstm", "gru", "series network"))
    if is_gpu and request.getfixturevalue("backend").uses_tf32 and not is_recurrent:
        pytest.skip("TF32 concerns only recurrent layers")


def build_on_device(backend, make_case, dropout=0.0):
    module, inputs = make_case(dropout)
    return module.to(backend.device), [input.to(backend.device) for input in inputs]


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_matches_torch(backend, make_case, training):
    module, inputs = make_case(0.0)
    assert_matches_torch(backend, module.train(training), *inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(backend, make_case, dtype):
    module, inputs = make_case(0.0)
    assert_matches_torch(backend, module, *inputs, dtype=dtype)


def test_results_are_views_only_where_torch_returns_views(make_case):
    module, inputs = make_case(0.0)
    actual, expected = (
        tree_leaves(candidate(*inputs)) for candidate in (module, make_unfused_copy(module))
    )
    for tensor, torch_tensor in zip(actual, expected, strict=True):
        assert torch_tensor._is_view() or not tensor._is_view()


def test_modifying_a_result_in_place_keeps_the_gradients(backend, make_case):
    module, inputs = build_on_device(backend, make_case)
    grads = []
    for scale in (torch.Tensor.mul, torch.Tensor.mul_):
        loss = sum(scale(result, 2).square().sum() for result in tree_leaves(module(*inputs)))
        grads.append(torch.autograd.grad(loss, list(module.parameters())))
    torch.testing.assert_close(*grads)


LAYOUTS = {
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "sliced": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "offset": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
    "stride 0": lambda x: x[..., :1].expand(x.shape) if x.is_floating_point() else x,
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts_of_inputs_weights_and_gradients(backend, make_case, layout):
    module, inputs = make_case(0.0)

    def compute_results(apply_layout):
        def call(module, *inputs):
            for parameter in module.parameters():
                if parameter.dim() == 2 and layout is not LAYOUTS["stride 0"]:
                    parameter.data = apply_layout(parameter.data)
            output = get_first_output(module(*map(apply_layout, inputs)))
            output.register_hook(apply_layout)
            return output

        return run_forward_backward(module, inputs, call, backend.device, torch.float32)

    contiguous_results = compute_results(
        lambda x: layout(x).clone(memory_format=torch.contiguous_format)
    )
    torch.testing.assert_close(compute_results(layout), contiguous_results, rtol=1e-5, atol=1e-4)


def test_backward_twice_overwrites_nothing(backend, make_case):
    module, inputs = build_on_device(backend, make_case, 0.2)
    parameters = list(module.parameters())
    originals = deepcopy([*inputs, *parameters])
    output = get_first_output(module(*inputs))
    grad = torch.randn_like(output)
    originals += [grad.clone(), output.clone()]
    grads = [torch.autograd.grad(output, parameters, grad, retain_graph=True) for _ in range(2)]
    assert all(map(torch.equal, *grads))
    assert all(map(torch.equal, originals, [*inputs, *parameters, grad, output]))


def test_one_seed_gives_identical_bits(backend, make_case):
    module, inputs = make_case(0.2)

    def run_with_seed(seed):
        torch.manual_seed(seed)
        call = torch.nn.Module.__call__
        return run_forward_backward(module, inputs, call, backend.device, torch.float32).values()

    assert all(map(torch.equal, run_with_seed(1), run_with_seed(1)))
    assert not all(map(torch.equal, run_with_seed(1), run_with_seed(2)))


@pytest.mark.parametrize("trainable_slice", [slice(0), slice(1, None, 2)], ids=["all", "some"])
def test_frozen_weights(backend, make_case, trainable_slice):
    module, inputs = make_case(0.0)
    for parameter in list(module.requires_grad_(False).parameters())[trainable_slice]:
        parameter.requires_grad_()
    assert_matches_torch(backend, module, *inputs)


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_equals_the_recorded_pass(backend, make_case, mode, training):
    module, inputs = build_on_device(backend, make_case)
    expected = get_first_output(module.train(training)(*inputs))
    with mode():
        torch.testing.assert_close(get_first_output(module(*inputs)), expected)


def test_double_backward(backend, make_case, fallbacks):
    if make_case is LAYER_CASES["embedding bag"]:
        pytest.skip("nn.EmbeddingBag has none to compare with; test_embedding_bag.py covers it")

    def compute_penalty(module, *inputs):
        leaves = [*module.parameters(), *(input for input in inputs if input.requires_grad)]
        loss = get_first_output(module(*inputs)).sin().sum()
        return [grad.square() for grad in torch.autograd.grad(loss, leaves, create_graph=True)]

    module, inputs = make_case(0.0)
    actual = run_forward_backward(module, inputs, compute_penalty, backend.device, torch.float32)
    exact = run_forward_backward(
        make_unfused_copy(module), inputs, compute_penalty, "cpu", torch.float64
    )
    # The penalty squares the gradients, and its own gradient is again a product of two.
    tolerance = 4 * TF32_TOLERANCE if backend.uses_tf32 else 1e-4
    for name, value in exact.items():
        assert (actual[name] - value).abs().max() <= tolerance * value.abs().max() + 1e-6, name


def test_create_graph_uses_the_forward_mask(backend, make_case, fallbacks):
    module, inputs = build_on_device(backend, make_case, 0.3)
    loss, parameters = get_first_output(module(*inputs)).sin().mean(), list(module.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(loss, parameters, create_graph=True),
        torch.autograd.grad(loss, parameters),
        **get_tolerances(backend),
    )


def test_no_weight_is_cached(backend, make_case):
    module, inputs = build_on_device(backend, make_case)
    module.eval()(*inputs)
    for parameter in module.parameters():
        parameter.data.mul_(0.5)  # does not increment the version counter
    expected = make_unfused_copy(module).cpu()(*(input.cpu() for input in inputs))
    torch.testing.assert_close(
        get_first_output(module(*inputs)).cpu(),
        get_first_output(expected),
        **get_tolerances(backend),
    )


CORRUPTIONS = {
    "rank": lambda x: x.flatten()[0],
    "width": lambda x: x[..., 1:],
    "dtype": lambda x: x.double(),
    "device": lambda x: x.to("meta"),
}


@pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_bad_input_raises_and_changes_nothing(backend, make_case, corrupt):
    module, inputs = build_on_device(backend, make_case)
    originals = deepcopy(module.state_dict())
    with pytest.raises((RuntimeError, ValueError), match=r"cats|input|features|dtype|device|1D"):
        module(corrupt(inputs[0]), *inputs[1:])
    assert all(map(torch.equal, originals.values(), module.state_dict().values()))
    assert get_first_output(module(*inputs)).isfinite().all()


def test_loss_curve_matches_torch(backend, make_case):
    module, inputs = build_on_device(backend, make_case)

    def iterate_losses(net, inputs):
        optimizer = torch.optim.SGD(net.parameters(), 0.05, momentum=0.5)
        for _ in range(12):
            optimizer.zero_grad()
            loss = (get_first_output(net(*inputs)) - 0.5).square().mean()
            loss.backward()
            optimizer.step()
            yield loss.item()

    expected = list(
        iterate_losses(make_unfused_copy(module).cpu(), [input.cpu() for input in inputs])
    )
    assert list(iterate_losses(module, inputs)) == pytest.approx(
        expected, rel=10 * TF32_TOLERANCE if backend.uses_tf32 else 1e-4
    )
