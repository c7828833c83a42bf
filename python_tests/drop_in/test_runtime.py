"""PyTorch's features that wrap, copy or transform a module in eager mode."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from deepembed_ext.fusion import make_unfused_copy

from .cases import build_case, compute_loss, each_model, resize_inputs, run_training_pass

pytestmark = each_model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(backend, make_case, dtype):
    module, inputs = build_case(make_case, backend.device)
    unfused_module, float32_results = (
        make_unfused_copy(module),
        run_training_pass(deepcopy(module), inputs),
    )
    autocast = torch.autocast(backend.device, dtype)
    actual = run_training_pass(module, inputs, autocast(module))

    # oneDNN's LSTM takes half precision on some CPUs only, so its input is cast beforehand.
    is_cpu_lstm = isinstance(unfused_module, torch.nn.LSTM) and backend.device == "cpu"
    expected = autocast(unfused_module)(*(x.to(dtype) if is_cpu_lstm else x for x in inputs))
    if backend.device == "cpu":  # cuDNN's recurrent layers select their own half-precision dtype
        assert [output.dtype for output in actual["outputs"]] == [
            output.dtype for output in tree_leaves(expected)
        ]
    for key in ("gradients", "buffers"):
        assert [tensor.dtype for tensor in actual[key].values()] == [
            tensor.dtype for tensor in float32_results[key].values()
        ]
    for key in ("outputs", "gradients", "buffers"):
        tensors, exact = (
            [tensor.double().flatten() for tensor in tree_leaves(results[key])]
            for results in (actual, float32_results)
        )
        if exact:
            # If rounding flips a ReLU, the gradient changes by far more than the rounding error.
            tolerance = 0.15 if key == "gradients" else 4 * torch.finfo(dtype).eps
            assert (
                torch.cat(tensors).dist(torch.cat(exact)) <= tolerance * torch.cat(exact).norm()
            ), key


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_redraws_the_same_mask(backend, make_case, reentrant):
    module, inputs = build_case(make_case, backend.device, 0.3)
    module_copy = deepcopy(module)

    def call_flattened(*inputs):
        return tuple(tree_leaves(module_copy(*inputs)))

    actual = run_training_pass(
        module_copy, inputs, partial(checkpoint, call_flattened, use_reentrant=reentrant)
    )
    expected = run_training_pass(module, inputs)
    del actual["buffers"], expected["buffers"]  # the second pass updates them again, as in torch.nn
    assert_close(actual, expected)


@pytest.mark.parametrize(
    "copy_module",
    [deepcopy, lambda module: pickle.loads(pickle.dumps(module))],
    ids=["copy", "pickle"],
)
def test_a_copy_is_equal_and_separate(backend, make_case, copy_module):
    module, inputs = build_case(make_case, backend.device, 0.3)
    run_training_pass(module, inputs)
    module_copy = copy_module(module)
    assert list(map(type, module_copy.modules())) == list(map(type, module.modules()))
    expected = run_training_pass(module, inputs)
    for tensor in module.state_dict().values():
        tensor.zero_()
    assert_close(run_training_pass(module_copy, inputs), expected)


def test_training_continues_after_inference_mode(backend, make_case):
    module, inputs = build_case(make_case, backend.device, 0.3)
    module_copy = deepcopy(module)
    torch.manual_seed(1)
    with torch.inference_mode():
        actual = module_copy(*(input.clone() for input in inputs))
    assert_close(tree_leaves(actual), run_training_pass(module, inputs)["outputs"])
    assert_close(run_training_pass(module_copy, inputs), run_training_pass(module, inputs))


def test_threads_share_a_module(backend, make_case):
    module, inputs = build_case(make_case, backend.device)
    batches = [resize_inputs(inputs, 3 + 5 * index, 2 + index) for index in range(4)]
    parameters = list(module.eval().parameters())

    def compute_result_and_grads(inputs):
        result = module(*inputs)
        return result, torch.autograd.grad(compute_loss(result), parameters)

    expected = [compute_result_and_grads(batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(compute_result_and_grads, batches * 4)), expected * 4)


def compute_functional_loss(module, parameters, *inputs):
    return compute_loss(torch.func.functional_call(module, parameters, inputs))


def test_functional_call_uses_the_supplied_weights(backend, make_case):
    module, inputs = build_case(make_case, backend.device)
    other_module = build_case(make_case, backend.device)[0].eval()
    actual = torch.func.functional_call(module.eval(), other_module.state_dict(), tuple(inputs))
    assert_close(actual, other_module(*inputs))


def test_gradients_per_sample(fallbacks, make_case):
    module, inputs = make_case(0.0)
    parameters, rows = dict(module.eval().named_parameters()), [x[:3, None] for x in inputs]
    compute_grads = partial(torch.func.grad(partial(compute_functional_loss, module)), parameters)
    actual = torch.func.vmap(compute_grads)(*rows)
    for index in range(3):
        expected = run_training_pass(module, [row[index] for row in rows])["gradients"]
        assert_close({name: grads[index] for name, grads in actual.items()}, expected)


def test_forward_mode(fallbacks, make_case):
    module, inputs = make_case(0.0)
    parameters = dict(module.eval().named_parameters())
    tangents = {name: torch.randn_like(parameter) for name, parameter in parameters.items()}
    _, directional_derivative = torch.func.jvp(
        lambda weights: compute_functional_loss(module, weights, *inputs),
        (parameters,),
        (tangents,),
    )
    grads = run_training_pass(module, inputs)["gradients"]
    assert_close(
        directional_derivative, sum((grads[name] * tangents[name]).sum() for name in grads)
    )
