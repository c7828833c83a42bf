import random

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import deepembed_ext as de
from deepembed_ext import reference
from deepembed_ext.fusion import make_unfused_copy

from ..backends import BACKENDS, TF32_BACKENDS
from ..helpers import (
    TF32_TOLERANCE,
    assert_matches_packed,
    assert_matches_torch,
    call_packed,
    get_tolerances,
    make_backend_fixture,
    make_random_state,
)

backend = make_backend_fixture([*BACKENDS, *TF32_BACKENDS])

LAYERS = pytest.mark.parametrize("layer_class", [de.nn.LSTM, de.nn.GRU])


@LAYERS
@pytest.mark.parametrize("seed", range(14))
def test_random_shapes_and_options(backend, layer_class, seed):
    rng = random.Random(seed)
    step_count, batch_size = rng.choice([1, 2, 5, 13]), rng.choice([1, 2, 7, 25, 53])
    module = layer_class(
        rng.choice([1, 3, 8, 17, 40]),
        rng.choice([1, 3, 8, 16, 20, 31, 32, 33]),
        num_layers=rng.choice([1, 1, 2]),
        bias=rng.random() < 0.8,
        batch_first=rng.random() < 0.5,
        bidirectional=rng.random() < 0.4,
    )
    input = torch.randn(
        *((batch_size, step_count) if module.batch_first else (step_count, batch_size)),
        module.input_size,
    )
    state = rng.choice([None, make_random_state(module, batch_size)])
    if seed % 2:
        assert_matches_packed(
            backend, module, input, state, torch.randint(1, step_count + 1, (batch_size,))
        )
    else:
        assert_matches_torch(backend, module, input, state)


@LAYERS
@pytest.mark.parametrize(
    ("step_count", "batch_size", "input_size", "hidden_size"),
    [
        (3, 5, 64, 64),
        (3, 9, 5, 65),
        (2, 11, 12, 128),
        (2, 3, 20, 129),
        (3, 1, 300, 257),
        (2, 13, 9, 257),
        (1, 290, 3, 130),
        (200, 2, 2, 6),
        (4, 0, 3, 5),
    ],
)
def test_both_sides_of_each_threshold(
    backend, layer_class, step_count, batch_size, input_size, hidden_size
):
    module = layer_class(input_size, hidden_size)
    assert_matches_torch(
        backend,
        module,
        torch.randn(step_count, batch_size, input_size),
        make_random_state(module, batch_size),
    )


@pytest.mark.parametrize("batch_size", [65_535, 65_537])
def test_huge_batches(backend, batch_size):
    if backend.uses_tf32 and backend.device == "cpu":
        pytest.skip("too slow to emulate; test_tensor_cores.py gives each block several tiles")
    assert_matches_torch(backend, de.nn.LSTM(1, 2), torch.randn(1, batch_size, 1))


def test_lengths_where_a_block_takes_several_tiles(backend):
    if backend.uses_tf32:
        pytest.skip("concerns the FMA kernels; test_tensor_cores.py has its counterpart")
    batch_size = 8192 + 21  # a GPU runs at most 2,048 blocks of four rows
    module, lengths = de.nn.GRU(1, 2), torch.randint(1, 3, (batch_size,))
    lengths[:12] = 1  # so that the next tile starts in the other buffer of operands
    input, state = torch.randn(2, batch_size, 1), make_random_state(module, batch_size)
    assert_matches_packed(backend, module, input, state, lengths)


@LAYERS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("input_size", "hidden_size"),
    [(3, 9), (65, 9), (3, 129)],
    ids=["narrow", "wide input", "stepwise"],
)
def test_half_precision_with_lengths_in_both_directions(
    backend, layer_class, dtype, input_size, hidden_size
):
    module = layer_class(input_size, hidden_size, batch_first=True, bidirectional=True)
    input, lengths = torch.randn(5, 3, input_size), torch.tensor([2, 3, 1, 3, 2])
    assert_matches_packed(backend, module, input, make_random_state(module, 5), lengths, dtype)


@LAYERS
def test_gemms_large_enough_for_cublas(backend, layer_class):
    module = layer_class(2, 600)
    assert_matches_torch(backend, module, torch.randn(1, 240, 2), make_random_state(module, 240))


@LAYERS
@pytest.mark.parametrize("thread_count", [1, 3, 8])
@pytest.mark.parametrize("hidden_size", [24, 136])
def test_any_thread_count(backend, set_threads, layer_class, thread_count, hidden_size):
    set_threads(thread_count)
    module, lengths = layer_class(7, hidden_size, bidirectional=True), torch.randint(1, 6, (19,))
    assert_matches_packed(
        backend, module, torch.randn(5, 19, 7), make_random_state(module, 19), lengths
    )


@pytest.mark.parametrize("hidden_size", [20, 136])
def test_relu_activation(backend, hidden_size):
    def call_reference(module, input):
        output, h, c = reference.recurrent(
            input, None, None, None, *module.parameters(), reference.RELU_LSTM
        )
        return output, (h[None], c[None])

    module = de.nn.LSTM(5, hidden_size, activation="relu")
    assert_matches_torch(backend, module, torch.randn(4, 6, 5), torch_call=call_reference)


@LAYERS
@pytest.mark.parametrize("bidirectional", [False, True])
def test_last_only(backend, layer_class, bidirectional):
    def call_torch(module, input, lengths):
        state = call_packed(module, input, None, lengths)[1]
        h_n = state if module.mode == "GRU" else state[0]
        return torch.cat(list(h_n[-1 - bidirectional :]), -1), state

    assert_matches_torch(
        backend,
        layer_class(4, 10, 2, bidirectional=bidirectional),
        torch.randn(6, 9, 4),
        torch.randint(1, 7, (9,)),
        call=lambda module, input, lengths: module(input, lengths=lengths, last_only=True),
        torch_call=call_torch,
    )


@LAYERS
@pytest.mark.parametrize("is_sorted", [False, True])
def test_packed_sequences(backend, layer_class, is_sorted):
    def call(module, input, state):
        lengths = [6, 4, 4, 2, 1] if is_sorted else [2, 6, 1, 4, 4]
        output, state = module(pack_padded_sequence(input, lengths, True, is_sorted), state)
        assert output.batch_sizes.tolist() == [5, 4, 3, 3, 1, 1]
        return output.data, state

    module = layer_class(3, 9, 2, batch_first=True, bidirectional=True)
    assert_matches_torch(
        backend, module, torch.randn(5, 7, 3), make_random_state(module, 5), call=call
    )


@LAYERS
def test_unbatched_input(backend, layer_class):
    module = layer_class(3, 5, 2, batch_first=True)
    state = torch.randn(2, 5) if module.mode == "GRU" else (torch.randn(2, 5), torch.randn(2, 5))
    assert_matches_torch(backend, module, torch.randn(4, 3), state)


@pytest.mark.parametrize(
    "select",
    [
        lambda output, state: output.sum(),
        lambda output, state: output[:, -1],
        lambda output, state: state[0],
        lambda output, state: state[1],
        lambda output, state: output.relu_(),
    ],
    ids=["sum", "last step", "h_n", "c_n", "changed in place"],
)
def test_loss_from_a_subset_of_the_outputs(backend, select):
    def call_torch(module, input):
        output, state = module(input)
        return select(output.clone(), state)

    module, input = de.nn.LSTM(3, 12, batch_first=True), torch.randn(7, 5, 3)
    assert_matches_torch(
        backend, module, input, call=lambda module, x: select(*module(x)), torch_call=call_torch
    )


@pytest.mark.parametrize("hidden_size", [8, 136])
def test_padding_has_no_effect_and_an_empty_row_keeps_its_state(backend, hidden_size):
    module = de.nn.LSTM(3, hidden_size, bidirectional=True).to(backend.device)
    input = torch.randn(4, 3, 3, device=backend.device)
    input[2:, 0] = input[:, 1] = torch.nan
    input.requires_grad_()
    state = [tensor.to(backend.device) for tensor in make_random_state(module, 3)]
    output, (h_n, c_n) = module(input, state, lengths=[2, 0, 4])
    (output.sum() + c_n.sum()).backward()
    assert torch.equal(h_n[:, 1], state[0][:, 1]) and torch.equal(c_n[:, 1], state[1][:, 1])
    for tensor in (output, input.grad):
        assert tensor.isfinite().all() and not tensor[2:, 0].any() and not tensor[:, 1].any()
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())


@pytest.mark.parametrize("hidden_size", [4, 136])
@pytest.mark.parametrize("length", [-1, 5, 2**32 + 1])
def test_bad_length_names_its_row(backend, hidden_size, length):
    module, input = (
        de.nn.LSTM(3, hidden_size).to(backend.device),
        torch.randn(4, 2, 3).to(backend.device),
    )
    with pytest.raises(ValueError, match=rf"lengths\[1\] is {length}"):
        backend.check_data_errors(module(input, lengths=[4, length]))
    assert backend.check_data_errors(module(input, lengths=[4, 1]))[0].isfinite().all()


@LAYERS
@pytest.mark.parametrize("scale", [1e-6, 30, 1e4, 1e30])
def test_tiny_and_saturating_inputs(backend, layer_class, scale):
    module = layer_class(1, 16, bias=False)
    with torch.no_grad():
        input = torch.randn(3, 40, 1) * scale
        expected = make_unfused_copy(module).double()(input.double())[0]
    output = module.to(backend.device)(input.to(backend.device))[0]
    tolerance = TF32_TOLERANCE if backend.uses_tf32 else 2e-6
    assert (output.cpu() - expected).abs().max() <= tolerance * expected.abs().max()
    output.sum().backward()
    assert module.weight_hh_l0.grad.isfinite().all()


@LAYERS
def test_nan_propagates_only_along_its_row(backend, layer_class):
    input = torch.randn(4, 3, 2)
    input[2, 1, 0] = torch.nan
    module = layer_class(2, 5)
    expected = make_unfused_copy(module).double()(input.double())[0].isnan()
    assert torch.equal(
        module.to(backend.device)(input.to(backend.device))[0].isnan().cpu(), expected
    )


@LAYERS
@pytest.mark.parametrize("hidden_size", [5, 70])
def test_an_infinite_input_saturates_the_gates(backend, layer_class, hidden_size):
    input = torch.randn(3, 2, 2)
    input[1, 0, 0], input[0, 1, 1] = torch.inf, -torch.inf
    module = layer_class(2, hidden_size)
    expected = make_unfused_copy(module).double()(input.double())[0].float()
    output = module.to(backend.device)(input.to(backend.device))[0]
    torch.testing.assert_close(output.cpu(), expected, **get_tolerances(backend))
