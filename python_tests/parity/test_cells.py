from unittest import mock

import pytest
import torch

import deepembed_ext as de
from deepembed_ext.nn import cells
from deepembed_ext.ops import native

from ..helpers import assert_matches_torch

CELLS = pytest.mark.parametrize("cell", [de.nn.LSTMCell, de.nn.GRUCell])


def run_steps(module, inputs):
    state = None
    for input in inputs:
        state = module(input, state)
    return state


def count_kernel_calls(backend, module, inputs, use_kernel):
    """Compares `module` with PyTorch on the path that `use_kernel` selects."""
    kernel = mock.Mock(wraps=native.kernels.recurrent_forward)
    with (
        mock.patch.object(cells, "_is_kernel_faster", return_value=use_kernel),
        mock.patch.object(native.kernels, "recurrent_forward", kernel),
    ):
        assert_matches_torch(backend, module, inputs, call=run_steps)
    return kernel.call_count


@CELLS
@pytest.mark.parametrize("batch_shape", [(), (0,), (1,), (13,)], ids=str)
@pytest.mark.parametrize(
    ("input_size", "hidden_size", "bias"), [(3, 1, True), (7, 33, False), (90, 80, True)]
)
def test_three_kernel_steps_match_torch(backend, cell, batch_shape, input_size, hidden_size, bias):
    # The kernel is forced, because on a GPU a cell would otherwise run PyTorch's op.
    module, inputs = cell(input_size, hidden_size, bias), torch.randn(3, *batch_shape, input_size)
    assert count_kernel_calls(backend, module, inputs, use_kernel=True) > 0


@CELLS
@pytest.mark.parametrize("batch_shape", [(), (0,), (13,)], ids=str)
@pytest.mark.parametrize("bias", [True, False])
def test_three_fallback_steps_match_torch(backend, cell, batch_shape, bias):
    inputs = torch.randn(3, *batch_shape, 7)
    assert count_kernel_calls(backend, cell(7, 33, bias), inputs, use_kernel=False) == 0


@CELLS
def test_a_small_cpu_cell_selects_the_kernel(cell):
    kernel = mock.Mock(wraps=native.kernels.recurrent_forward)
    with mock.patch.object(native.kernels, "recurrent_forward", kernel):
        cell(7, 33)(torch.randn(13, 7))
    kernel.assert_called_once()


def test_a_relu_cell_is_one_step_of_the_layer(backend):
    cell = de.nn.LSTMCell(3, 5, activation="relu").to(backend.device)
    layer = de.nn.LSTM(3, 5, activation="relu").to(backend.device)
    layer.load_state_dict({f"{name}_l0": value for name, value in cell.state_dict().items()})
    input = torch.randn(4, 3, device=backend.device)
    torch.testing.assert_close(cell(input)[0], layer(input[None])[0][0])


@CELLS
@pytest.mark.parametrize("shape", [(2, 2, 3), (2, 4)])
def test_an_invalid_shape_raises(cell, shape):
    with pytest.raises((ValueError, RuntimeError), match=r"1D or 2D|input_size"):
        cell(3, 5)(torch.randn(shape))


def test_fuse_swaps_cells():
    model = torch.nn.ModuleList([torch.nn.LSTMCell(2, 3), torch.nn.GRUCell(2, 3)])
    assert [type(cell) for cell in de.fuse(model)] == [de.nn.LSTMCell, de.nn.GRUCell]
    assert [type(cell) for cell in de.unfuse(model)] == [torch.nn.LSTMCell, torch.nn.GRUCell]
