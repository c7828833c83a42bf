"""Multi-layer LSTM and GRU modules."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .. import ops, reference
from .._utils.torch_internals import (
    allow_rnn_in_dynamo,
    check_rnn_input,
    disable_dynamo_lazily,
    get_rnn_weights,
    get_tensor,
    is_exporting,
    is_transform_active,
    is_unmodified_module,
    keep_rnn_length_symbolic,
    unsafe_view,
)
from ..ops import dispatch
from ..ops.dropout import dropout, is_dropout_faster
from ..ops.recurrent_dispatch import amortizes_packing, prefers_torch_on_cpu, select_kernels
from .module_checks import register_static_module

_State = Tensor | Sequence[Tensor]  # h for a GRU, and (h, c) for an LSTM
_HAS_ONEDNN = torch.backends.mkldnn.is_available()


def call_recurrent_op(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`ops.recurrent`. The torch.compile backend makes this function a single graph node."""
    return ops.recurrent(*args, **kwargs)


def get_recurrent_op() -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    """`ops.recurrent`, or its untraced form for the torch.compile backend."""
    return call_recurrent_op if dispatch.is_traced_for_backend() else ops.recurrent


def _stack_states(states: list[Tensor], is_kernel_result: bool) -> Tensor:
    if len(states) == 1 and is_kernel_result:
        return unsafe_view(states[0], (1, *states[0].shape))
    return torch.stack(states)


def _convert_lengths(lengths: Tensor | Sequence[int], device: torch.device) -> Tensor:
    lengths = torch.as_tensor(lengths, device=device)
    if lengths.numel() and (lengths.is_floating_point() or lengths.dtype == torch.bool):
        raise TypeError(f"lengths must be integers, but have dtype {lengths.dtype}")
    return dispatch.cast(lengths, torch.int64)


def _unpack_sequence(packed: PackedSequence) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the padded `[steps, batch, features]` tensor in unsorted order, and the lengths.

    The third result is the index of each row of `packed.data` in the flattened `[steps * batch]`.
    """
    data, batch_sizes, sorted_indices, unsorted_indices = packed
    step_count, batch_size = len(batch_sizes), int(batch_sizes[0])
    is_active = torch.arange(batch_size) < batch_sizes[:, None]
    step_indices, row_indices = is_active.nonzero().to(data.device).unbind(1)
    lengths = is_active.sum(0).to(data.device)
    if sorted_indices is not None:
        row_indices, lengths = sorted_indices[row_indices], lengths[unsorted_indices]
    flat_indices = step_indices * batch_size + row_indices
    padded = data.new_zeros(step_count * batch_size, data.shape[1])
    padded = padded.index_copy(0, flat_indices, data)
    return padded.view(step_count, batch_size, -1), lengths, flat_indices


class FusedRecurrent(nn.RNNBase):
    """The base of LSTM and GRU. It precedes the torch.nn class, whose forward is the fallback."""

    def _get_cell_type(self) -> int:
        return reference.GRU if self.mode == "GRU" else reference.LSTM

    def forward(
        self,
        input: Any,
        hx: Any = None,
        *,
        lengths: Tensor | Sequence[int] | None = None,
        last_only: bool = False,
        projection: nn.Linear | None = None,
    ) -> Any:
        """Runs the layers over a sequence, as torch.nn does, with three more options.

        Args:
            input: `[steps, batch, input_size]`, `[batch, steps, input_size]` with `batch_first`,
                unbatched `[steps, input_size]`, or a PackedSequence.
            hx: the initial state: `(h0, c0)` for an LSTM and `h0` for a GRU, each
                `[num_layers * directions, batch, hidden_size]`. None is zeros.
            lengths: the number of steps in each row. Later steps are ignored, and output zero.
            last_only: return the top layer's final h, `[batch, directions * hidden_size]`, instead
                of the output sequence, which is then never written.
            projection: a Linear to apply first, folded into the input weights where that is faster.

        Returns:
            The output, laid out like `input` with `directions * hidden_size` features, and the
            final state, laid out like `hx`.
        """
        is_packed = isinstance(input, PackedSequence)
        if is_packed and (lengths is not None or projection is not None):
            raise ValueError("a PackedSequence takes neither lengths nor a projection")
        if is_packed and torch.compiler.is_dynamo_compiling():
            # One graph break, instead of one for each read of `batch_sizes`.
            return _forward_untraced(self, input, hx, last_only=last_only)
        weights = get_rnn_weights(self)
        if self.proj_size:
            dispatch.check_fallback_allowed("proj_size")
        has_kernel = not self.proj_size and dispatch.has_kernel(weights[0][1])
        # PyTorch's ops lack lengths, ReLU, and rules for torch.func.
        has_torch_op = (
            lengths is None
            and self._get_cell_type() != reference.RELU_LSTM
            and not is_transform_active()
        )
        if has_kernel and has_torch_op:
            weight = weights[0][1]
            # On the CPU, `last_only` and `projection` save more than PyTorch's op can gain.
            if weight.is_cuda or not (last_only or projection is not None):
                has_kernel = not self._prefers_torch(input, weight)
        if projection is not None:
            if (
                has_kernel
                and not self.bidirectional
                and is_unmodified_module(projection, nn.Linear)
            ):
                weight_ih, weight_hh, bias_ih, bias_hh = weights[0]
                input, weight_ih, bias_ih = ops.fold_projection(
                    input, projection, weight_ih, bias_ih
                )
                weights[0] = [weight_ih, weight_hh, bias_ih, bias_hh]
            else:
                input = projection(input)
        if has_kernel or not has_torch_op:
            return self._forward_fused(
                input, hx, lengths, weights, last_only, has_kernel, is_packed
            )
        output, state = self._forward_torch(input, hx)
        if last_only:
            h_n = state if self.mode == "GRU" else state[0]
            output = torch.cat([h_n[-2], h_n[-1]], -1) if self.bidirectional else h_n[-1]
        return output, state

    def _prefers_torch(self, input: Tensor | PackedSequence, weight: Tensor) -> bool:
        batch_first, is_packed = self.batch_first, isinstance(input, PackedSequence)
        if not weight.is_cuda and amortizes_packing(self.input_size, self.hidden_size):
            return False
        if isinstance(input, PackedSequence):
            batch_sizes, batch_first = input.batch_sizes, False
            input = input.data[:1].expand(
                len(batch_sizes), int(batch_sizes[0]), *input.data.shape[1:]
            )
        elif input.dim() == 2:
            input, batch_first = input[:, None], False
        if input.dim() != 3:
            return False  # the fused path raises the error
        cell_type = self._get_cell_type()
        if not weight.is_cuda:
            if weight.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
                return False
            if torch.compiler.is_compiling() and not dispatch.is_traced_for_backend():
                return False  # PyTorch's op is a graph break, which fullgraph=True forbids
            has_onednn_op = cell_type == reference.LSTM and not is_packed and _HAS_ONEDNN
            return prefers_torch_on_cpu(input, self.hidden_size, batch_first, has_onednn_op)
        dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else weight.dtype
        has_dropout = self.training and self.dropout > 0 and self.num_layers > 1
        selection = select_kernels(
            input, self.hidden_size, cell_type, dtype, batch_first, has_dropout
        )
        return selection.prefers_cudnn

    def _forward_torch(self, input: Tensor | PackedSequence, hx: _State | None) -> Any:
        in_dynamo = torch.compiler.is_dynamo_compiling()
        if is_exporting():
            with nullcontext() if in_dynamo else keep_rnn_length_symbolic():
                return super().forward(input, hx)
        if in_dynamo:  # a graph break, as torch.nn has, rather than unrolling
            return torch.compiler.disable(self._forward_differentiable)(input, hx)
        return self._forward_differentiable(input, hx)

    def _forward_differentiable(self, input: Tensor | PackedSequence, hx: _State | None) -> Any:
        layer = self
        if (
            not self.training
            and torch.is_grad_enabled()
            and get_tensor(self, "weight_hh_l0").is_cuda
        ):
            # cuDNN saves what its backward pass needs only in training mode. An alias shares the
            # parameters, and leaves this layer's mode alone for other threads.
            layer = object.__new__(type(self))
            layer.__dict__.update(self.__dict__, training=True, dropout=0.0)
        return super(FusedRecurrent, layer).forward(input, hx)

    def _forward_fused(
        self,
        input: Any,
        hx: _State | None,
        lengths: Tensor | Sequence[int] | None,
        weights: list[list[Any]],
        last_only: bool,
        has_kernel: bool,
        is_packed: bool,
    ) -> tuple[Tensor | PackedSequence, _State]:
        packed = input if isinstance(input, PackedSequence) else None
        if packed is not None:
            self.check_input(packed.data, packed.batch_sizes)
            if packed.batch_sizes[0] == packed.batch_sizes[-1]:
                return self._forward_equal_lengths(packed, hx, weights, last_only, has_kernel)
            input, lengths, flat_indices = _unpack_sequence(packed)
        elif input.dim() not in (2, 3):
            raise ValueError(
                f"{self.mode} input must have 2 or 3 dimensions, but has {input.dim()}"
            )
        is_batched = input.dim() == 3
        batch_first = self.batch_first and is_batched and packed is None
        input = input if is_batched else input[:, None]
        if input.dtype != weights[0][1].dtype and not torch.is_autocast_enabled(input.device.type):
            check_rnn_input(self, input)  # raises torch's ValueError
        if lengths is not None:
            lengths = _convert_lengths(lengths, input.device)
        h0, c0 = self._split_initial_states(hx, input.shape[0 if batch_first else 1], is_batched)

        output, *layer_states = self._run_layers(
            input, h0, c0, lengths, weights, batch_first, last_only, is_packed
        )
        if self.mode == "GRU":
            layer_states = layer_states[:1]  # c is a copy of h
        states = [_stack_states(tensors, has_kernel) for tensors in layer_states]
        if last_only and len(weights) == 1:
            output = states[0].squeeze(0)  # shares h_n's memory, so autograd must know it as a view
        if not is_batched:
            states = [state[:, 0] for state in states]
        state = states[0] if self.mode == "GRU" else tuple(states)
        if last_only:
            return output if is_batched else output[0], state
        if packed is not None:
            return PackedSequence(
                output.flatten(0, 1).index_select(0, flat_indices), *packed[1:]
            ), state
        if not is_batched:
            return output[:, 0], state
        if batch_first:
            output = output.transpose(0, 1)
            output = unsafe_view(output, output.shape) if has_kernel else output
        return output, state

    def _forward_equal_lengths(
        self,
        packed: PackedSequence,
        hx: _State | None,
        weights: list[list[Any]],
        last_only: bool,
        has_kernel: bool,
    ) -> tuple[Tensor | PackedSequence, _State]:
        """Runs on a view of `packed.data`, so that only the states need reordering."""
        data, batch_sizes, sorted_indices, unsorted_indices = packed
        input = data.unflatten(0, (len(batch_sizes), -1))
        if hx is not None:
            self._split_initial_states(hx, input.shape[1], True)  # raises for an invalid shape
            hx = self.permute_hidden(hx, sorted_indices)  # type: ignore[arg-type]
        axes = (0, 1) if self.batch_first else (0, 0)
        output: Any
        output, state = self._forward_fused(
            input.transpose(*axes), hx, None, weights, last_only, has_kernel, is_packed=True
        )
        state = self.permute_hidden(state, unsorted_indices)  # type: ignore[arg-type]
        if last_only:
            return output if unsorted_indices is None else output[unsorted_indices], state
        return PackedSequence(output.transpose(*axes).flatten(0, 1), *packed[1:]), state

    def _split_initial_states(
        self, hx: _State | None, batch_size: int, is_batched: bool
    ) -> list[Sequence[Tensor | None]]:
        state_count = self.num_layers * (2 if self.bidirectional else 1)
        if hx is None:
            return [[None] * state_count] * 2
        if self.mode == "GRU":
            hx = (hx, hx)  # type: ignore[assignment]
        elif isinstance(hx, Tensor) or len(hx) != 2:
            raise RuntimeError("an LSTM's initial state must be a pair (h0, c0)")
        states: list[Sequence[Tensor | None]] = []
        for name, state, width in zip(
            ("h0", "c0"), hx, (self.proj_size or self.hidden_size, self.hidden_size), strict=True
        ):
            shape = (state_count, batch_size, width) if is_batched else (state_count, width)
            if state.shape != shape:
                raise RuntimeError(f"{name} must have shape {shape}, but has {tuple(state.shape)}")
            states.append((state if is_batched else state[:, None]).unbind())
        return states

    def _run_layers(
        self,
        input: Tensor,
        h0: Sequence[Tensor | None],
        c0: Sequence[Tensor | None],
        lengths: Tensor | None,
        weights: list[list[Any]],
        batch_first: bool,
        last_only: bool,
        is_packed: bool,
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        cell_type, run_op = self._get_cell_type(), get_recurrent_op()
        direction_count = 2 if self.bidirectional else 1
        h_n, c_n = [], []
        for layer_index in range(self.num_layers):
            if layer_index > 0 and self.training and self.dropout:
                # Padded input gets torch's mask for the same seed. Packed input gets a faster one.
                uses_kernel = is_packed and is_dropout_faster(input, input.numel())
                input = (dropout if uses_kernel else F.dropout)(input, self.dropout)
            outputs, returns_state_only = [], last_only and layer_index == self.num_layers - 1
            for index in range(layer_index * direction_count, (layer_index + 1) * direction_count):
                output, h, c = run_op(
                    input,
                    h0[index],
                    c0[index],
                    lengths,
                    weights[index],
                    cell_type,
                    batch_first=batch_first and layer_index == 0,
                    reverse=index % direction_count == 1,
                    last_only=returns_state_only,
                )
                outputs.append(h if returns_state_only else output)
                h_n.append(h)
                c_n.append(c)
            input = torch.cat(outputs, -1) if self.bidirectional else outputs[0]
        return input, h_n, c_n


allow_rnn_in_dynamo(FusedRecurrent)
_forward_untraced = disable_dynamo_lazily(FusedRecurrent.forward)

LSTM_CELL_TYPES = {"tanh": reference.LSTM, "relu": reference.RELU_LSTM}


def check_activation(activation: str) -> None:
    """Raises ValueError unless `activation` names an LSTM cell type."""
    if activation not in LSTM_CELL_TYPES:
        raise ValueError(f"activation must be 'tanh' or 'relu', but is {activation!r}")


@register_static_module
class LSTM(FusedRecurrent, nn.LSTM):
    """`torch.nn.LSTM` on fused kernels. `forward` has three more options.

    Args:
        *args, **kwargs: those of `torch.nn.LSTM`: `input_size`, `hidden_size`, `num_layers`,
            `bias`, `batch_first`, `dropout`, `bidirectional`, `proj_size`, `device` and `dtype`.
            A layer with `proj_size` runs PyTorch's op.
        activation: "tanh", or "relu" to replace both tanh functions of the cell.
    """

    activation = "tanh"

    def __init__(self, *args: Any, activation: str = "tanh", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_activation(activation)
        self.activation = activation

    def _get_cell_type(self) -> int:
        return LSTM_CELL_TYPES[self.activation]

    def extra_repr(self) -> str:
        """The settings that `repr` shows."""
        return super().extra_repr() + (", activation='relu'" if self.activation == "relu" else "")


@register_static_module
class GRU(FusedRecurrent, nn.GRU):
    """`torch.nn.GRU` on fused kernels. `forward` has three more options.

    Args:
        *args, **kwargs: those of `torch.nn.GRU`: `input_size`, `hidden_size`, `num_layers`,
            `bias`, `batch_first`, `dropout`, `bidirectional`, `device` and `dtype`.
    """
