from copy import deepcopy
from unittest import mock

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from deepembed_ext import reference
from deepembed_ext.fusion import make_unfused_copy
from deepembed_ext.nn.head import find_head_calls
from deepembed_ext.ops import dispatch
from deepembed_ext.parity import compute_error_ratios

TF32_TOLERANCE = 1e-3
SEED = torch.tensor([0x1234_5678_9ABC_DEF0])


def get_tolerances(backend):
    """For `assert_close`, whose defaults suit float32."""
    return {"rtol": TF32_TOLERANCE, "atol": TF32_TOLERANCE} if backend.uses_tf32 else {}


def make_backend_fixture(backends):
    params = [
        pytest.param(entry, id=entry.name, marks=getattr(pytest.mark, entry.mark))
        for entry in backends
    ]

    @pytest.fixture(params=params)
    def backend(request):
        with request.param.activate():
            yield request.param

    return backend


def assert_matches_torch(backend, module, *inputs, torch_module=None, **options):
    torch_module = make_unfused_copy(module) if torch_module is None else torch_module
    ratios = compute_error_ratios(
        module, torch_module, inputs, device=backend.device, tf32=backend.uses_tf32, **options
    )
    failures = {name: ratio for name, ratio in ratios.items() if not ratio <= 1}
    assert not failures, failures


def fix_dropout_seed():
    """Makes the kernels draw their masks from SEED."""
    return mock.patch.object(dispatch, "draw_seed", lambda like: SEED.to(like.device))


def call_head_reference(head, input):
    """Runs a head that is one call of the op in PyTorch, with the dropout masks of SEED."""
    (call,) = find_head_calls(head)
    assert (call.start_index, call.end_index) == (0, len(head))
    return reference.head(input, call.parameters, call.buffers, call.settings, SEED)


def make_random_cats(cardinalities, *shape, dtype=torch.int64):
    columns = [torch.randint(size, (*shape, 1), dtype=dtype) for size in cardinalities]
    return torch.cat([torch.empty(*shape, 0, dtype=dtype), *columns], -1)


def call_packed(module, input, state, lengths):
    """Calls a torch.nn recurrent layer with `lengths`, through a PackedSequence."""
    batch_first = module.batch_first
    packed = pack_padded_sequence(input, lengths.cpu(), batch_first, enforce_sorted=False)
    output, state = module(packed, state)
    return pad_packed_sequence(output, batch_first, total_length=input.shape[int(batch_first)])[
        0
    ], state


def make_random_state(module, batch_size):
    shape = (module.num_layers * (1 + module.bidirectional), batch_size, module.hidden_size)
    return torch.randn(shape) if module.mode == "GRU" else (torch.randn(shape), torch.randn(shape))


def call_with_lengths(module, input, state, lengths):
    return module(input, state, lengths=lengths)


def assert_matches_packed(backend, module, input, state, lengths, dtype=torch.float32):
    calls = {"call": call_with_lengths, "torch_call": call_packed}
    assert_matches_torch(backend, module, input, state, lengths, dtype=dtype, **calls)


def randomize_norms(module):
    """Randomizes each BatchNorm, because a near-identity one would mask errors."""
    for norm in module.modules():
        if isinstance(norm, torch.nn.BatchNorm1d):
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                if tensor is not None:
                    tensor.data.uniform_(0.5, 1.5)
    return module


def perturb_near_zero_activations(head, input, margin=2e-5):
    """Perturbs rows with a ReLU input near zero, where rounding would determine the gradient."""
    reference_head = make_unfused_copy(deepcopy(head)).double()
    for _ in range(100):
        activations, is_near_zero = input.double(), torch.zeros(len(input), dtype=torch.bool)
        for layer in reference_head:
            if isinstance(layer, torch.nn.ReLU | torch.nn.LeakyReLU):
                is_near_zero |= (activations.abs() < margin).any(1)
            activations = layer(activations)
        if not is_near_zero.any():
            return input
        input = input + is_near_zero[:, None] * torch.randn_like(input) * 100 * margin
    raise AssertionError(f"some ReLU inputs are still within {margin} of zero")
