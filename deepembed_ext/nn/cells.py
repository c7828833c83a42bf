"""Single-step LSTM and GRU cells."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import reference
from .._utils.torch_internals import get_tensor
from ..ops import dispatch
from ..ops.recurrent_dispatch import amortizes_packing
from .module_checks import register_static_module
from .recurrent import LSTM_CELL_TYPES, check_activation, get_recurrent_op

_WEIGHT_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def _is_kernel_faster(cell: nn.RNNCellBase, input: Tensor) -> bool:
    """Whether one step amortizes packing the weights, a cost that a sequence pays only once.

    On a GPU, PyTorch already runs a fused cell kernel after cuBLAS.
    """
    batch_size = input.shape[0]
    return (
        amortizes_packing(cell.input_size, cell.hidden_size, batch_size=batch_size)
        and (batch_size >= 8 or torch.is_grad_enabled())
        and input.is_cpu
    )


def _has_valid_shapes(
    cell: nn.RNNCellBase, input: Tensor, state: tuple[Tensor, Tensor] | None
) -> bool:
    if input.dim() not in (1, 2) or input.shape[-1] != cell.input_size:
        return False
    if state is None:
        return True
    h, c = state
    return h.shape == c.shape == (*input.shape[:-1], cell.hidden_size)


def _run_step(
    cell: nn.RNNCellBase, cell_type: int, input: Tensor, state: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    """Maps `state`, which is (h, c), to the next state. For a GRU, both elements are h."""
    if not _has_valid_shapes(cell, input, state):
        # torch's forward raises the error that callers expect.
        if isinstance(cell, nn.LSTMCell):
            nn.LSTMCell.forward(cell, input, state)
        elif isinstance(cell, nn.GRUCell):
            nn.GRUCell.forward(cell, input, None if state is None else state[0])
        raise RuntimeError(f"input has shape {tuple(input.shape)}, which hx does not match")
    if input.dim() == 1:
        batched_state = None if state is None else (state[0][None], state[1][None])
        h, c = _run_step(cell, cell_type, input[None], batched_state)
        return h[0], c[0]
    weights = [get_tensor(cell, name) for name in _WEIGHT_NAMES]
    if cell_type == reference.RELU_LSTM or (
        _is_kernel_faster(cell, input) and dispatch.has_kernel(weights[1])
    ):
        h0, c0 = (None, None) if state is None else state
        sequence = input.unsqueeze(0)
        return get_recurrent_op()(sequence, h0, c0, None, weights, cell_type, last_only=True)[1:]
    if state is None:
        zeros = input.new_zeros(input.shape[0], cell.hidden_size)
        state = zeros, zeros
    if cell_type == reference.LSTM:
        return torch.lstm_cell(input, (state[0], state[1]), *weights)
    h = torch.gru_cell(input, state[0], *weights)
    return h, h


@register_static_module
class LSTMCell(nn.LSTMCell):
    """`torch.nn.LSTMCell`, on a fused CPU kernel where that is faster.

    Args:
        *args, **kwargs: those of `torch.nn.LSTMCell`: `input_size`, `hidden_size`, `bias`,
            `device` and `dtype`.
        activation: "tanh", or "relu" to replace both tanh functions of the cell.
    """

    activation = "tanh"

    def __init__(self, *args: Any, activation: str = "tanh", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_activation(activation)
        self.activation = activation

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Runs one step.

        Args:
            input: `[batch, input_size]`, or `[input_size]`.
            hx: the state `(h, c)`, each `[batch, hidden_size]` or `[hidden_size]`. None is zeros.

        Returns:
            The next `(h, c)`.
        """
        return _run_step(self, LSTM_CELL_TYPES[self.activation], input, hx)


@register_static_module
class GRUCell(nn.GRUCell):
    """`torch.nn.GRUCell`, on a fused CPU kernel where that is faster.

    Args:
        input_size: the number of input features.
        hidden_size: the number of features in the state.
        bias: whether the cell has `bias_ih` and `bias_hh`.
        device, dtype: those of the parameters.
    """

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """Runs one step.

        Args:
            input: `[batch, input_size]`, or `[input_size]`.
            hx: the state, `[batch, hidden_size]` or `[hidden_size]`. None is zeros.

        Returns:
            The next state.
        """
        return _run_step(self, reference.GRU, input, None if hx is None else (hx, hx))[0]
