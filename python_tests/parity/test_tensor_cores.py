"""Each tensor-core kernel, and the ranges that its float16 operands must not limit."""

import pytest
import torch

import deepembed_ext as de
from deepembed_ext.fusion import make_unfused_copy
from deepembed_ext.ops import native
from deepembed_ext.ops.recurrent_dispatch import CANDIDATES, force_kernels
from deepembed_ext.parity import run_forward_backward

from ..backends import TF32_BACKENDS
from ..helpers import TF32_TOLERANCE, assert_matches_packed, make_backend_fixture, make_random_state

backend = make_backend_fixture(TF32_BACKENDS)
pytestmark = pytest.mark.parametrize("layer_class", [de.nn.LSTM, de.nn.GRU])


@pytest.fixture(params=[name for name, candidate in CANDIDATES.items() if candidate.forward])
def padded_hidden_size(request, backend):
    """Forces each candidate in turn."""
    candidate = CANDIDATES[request.param]
    if native.get_compute_capability(0) < candidate.min_capability:
        pytest.skip("this GPU's compute capability is too low")
    with force_kernels(request.param):
        yield candidate.forward[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_states_lengths_and_directions(backend, layer_class, padded_hidden_size, dtype):
    # Odd sizes leave padding, and put 16-bit elements in alternate halves of a word.
    module = layer_class(
        7, padded_hidden_size - 3, batch_first=dtype == torch.bfloat16, bidirectional=True
    )
    input, lengths = torch.randn(5, 5, 7), torch.tensor([5, 1, 2, 4, 3])
    assert_matches_packed(backend, module, input, make_random_state(module, 5), lengths, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_inference_with_several_tiles_for_each_block(
    backend, layer_class, padded_hidden_size, dtype
):
    batch_size = 20_000 if backend.device == "cuda" else 70 if padded_hidden_size < 256 else 20
    module, input = (
        layer_class(padded_hidden_size, padded_hidden_size),
        torch.randn(2, batch_size, padded_hidden_size),
    )
    module, input = module.to(backend.device, dtype), input.to(backend.device, dtype)
    with torch.no_grad():
        expected = make_unfused_copy(module).double()(input.double())[0]
        assert (module(input)[0] - expected).norm() < TF32_TOLERANCE * expected.norm()


def assert_relative_errors(backend, module, inputs, call=torch.nn.Module.__call__):
    """Under 1e-3 for every tensor, or twice cuDNN's where that is larger."""
    unfused_module = make_unfused_copy(module)
    expected = run_forward_backward(unfused_module, inputs, call, backend.device, torch.float64)
    baseline = run_forward_backward(unfused_module, inputs, call, backend.device, torch.float32)
    actual = run_forward_backward(module, inputs, call, backend.device, torch.float32)
    for name, value in expected.items():
        tolerance = max(TF32_TOLERANCE * value.norm(), 2 * (baseline[name] - value).norm())
        assert (actual[name] - value).norm() <= tolerance, name


def test_lengths_with_several_tiles_for_each_block(backend, layer_class, padded_hidden_size):
    batch_size = 5000 if backend.device == "cuda" else 70 if padded_hidden_size < 256 else 20
    module = layer_class(padded_hidden_size, padded_hidden_size)
    input = torch.randn(3, batch_size, padded_hidden_size)
    # Each tile ends in either buffer of operands.
    lengths = torch.randint(1, 4, (batch_size // 4 + 1,)).repeat_interleave(4)[:batch_size]
    assert_matches_packed(backend, module, input, make_random_state(module, batch_size), lengths)


@pytest.mark.parametrize("forget_bias", [0, 5])
def test_a_thousand_steps(backend, layer_class, padded_hidden_size, forget_bias):
    if backend.device != "cuda" and padded_hidden_size > 32:
        pytest.skip("too slow to emulate")
    module = layer_class(padded_hidden_size, padded_hidden_size)
    with torch.no_grad():
        # The second gate is an LSTM's forget gate, and a GRU's update gate.
        module.bias_hh_l0[padded_hidden_size : 2 * padded_hidden_size] += forget_bias
        module.weight_hh_l0 *= 0.1 if forget_bias else 1  # or the recurrence is chaotic
    assert_relative_errors(backend, module, [torch.randn(1000, 4, padded_hidden_size)])


@pytest.mark.parametrize("scale", [1e-20, 1e15])
def test_scaled_gradients(backend, layer_class, padded_hidden_size, scale):
    def call(module, input):
        return module(input)[0] * scale

    assert_relative_errors(
        backend, layer_class(20, padded_hidden_size), [torch.randn(4, 4, 20)], call
    )


HIDDEN_SIZES = pytest.mark.parametrize("hidden_size", [24, 100])


@HIDDEN_SIZES
@pytest.mark.parametrize("scale", [1e-12, 1e9])
def test_input_weights_outside_the_float16_range(backend, layer_class, hidden_size, scale):
    module = layer_class(20, hidden_size)
    module.weight_ih_l0.data *= scale
    assert_relative_errors(backend, module, [torch.randn(6, 8, 20) / scale])


@HIDDEN_SIZES
@pytest.mark.parametrize("scale", [1e6, 1e12])
def test_tiny_hidden_weights_and_a_huge_initial_state(backend, layer_class, hidden_size, scale):
    module = layer_class(20, hidden_size)
    module.weight_hh_l0.data /= scale
    state = make_random_state(module, 8)
    state = state * scale if module.mode == "GRU" else (state[0] * scale, state[1])
    assert_relative_errors(backend, module, [torch.randn(6, 8, 20), state])


@HIDDEN_SIZES
def test_huge_hidden_weights_and_a_tiny_initial_state(backend, layer_class, hidden_size):
    module = layer_class(20, hidden_size)
    module.weight_hh_l0.data *= 1e9
    state = make_random_state(module, 8)
    state = state / 1e9 if module.mode == "GRU" else (state[0] / 1e9, state[1] * 1e6)
    assert_relative_errors(backend, module, [torch.randn(1, 8, 20), state])
