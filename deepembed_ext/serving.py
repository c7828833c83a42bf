"""Converts a trained network to a native CPU predictor."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from . import nn as fused
from . import reference
from ._utils.torch_internals import is_unmodified_module
from .fusion import make_unfused_copy
from .networks import DeepEmbeddedCNN, DeepEmbeddedDNN, DeepEmbeddedLSTM, DeepEmbeddedNetwork
from .nn.convolution import find_causal_blocks
from .nn.embedding import UnfusedMultiEmbedding
from .nn.head import describe_layer
from .nn.recurrent import LSTM_CELL_TYPES
from .ops.head_layers import ActivationLayer, BatchNormLayer, LinearLayer
from .ops.native import _C


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor

    def compose_with(self, inner: "Linear") -> "Linear":
        """The layer that applies `inner`, then this one."""
        return Linear(*reference.fold(*inner, *self))


class Recurrent(NamedTuple):
    cell: int
    input_side: Linear
    hidden_side: Linear


class Convolution(NamedTuple):
    dilation: int
    taps: list[Linear]
    scale: Tensor
    shift: Tensor


class FrozenNetwork(NamedTuple):
    """Mirrors the struct in csrc/core/predictor.h. The binding reads these fields by name."""

    tables: list[Tensor]
    numeric_width: int
    projection: Linear | None
    recurrent: list[Recurrent]
    convolutions: list[Convolution]
    dense: list[Linear]
    activations: list[ActivationLayer]


def _check_component(condition: object, component: str) -> None:
    if not condition:
        raise ValueError(
            f"freeze takes a network as this package builds it, but its {component} has been "
            "replaced, hooked or parametrized. export_onnx may still support it."
        )


def _compute_scale_and_shift(norm: nn.BatchNorm1d) -> tuple[Tensor, Tensor]:
    """The scale and shift that a BatchNorm applies in eval mode."""
    _check_component(norm.affine and norm.track_running_stats, "BatchNorm")
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    return scale, norm.bias - norm.running_mean * scale


def _convert_head(head: nn.Sequential) -> tuple[list[Linear], list[ActivationLayer]]:
    """The Linears, and the activations between them. Each BatchNorm folds into a Linear."""
    _check_component(is_unmodified_module(head, nn.Sequential), "head")
    linears: list[Linear] = []
    activations: list[ActivationLayer] = []
    pending_norms: list[tuple[Tensor, Tensor]] = []  # to fold into the next Linear
    for module in head:
        layer = describe_layer(module)
        _check_component(layer is not None, "head")
        follows_linear = len(linears) > len(activations)
        if isinstance(layer, LinearLayer):
            weight, bias = layer
            bias = weight.new_zeros(len(weight)) if bias is None else bias
            while pending_norms:
                scale, shift = pending_norms.pop()
                weight, bias = weight * scale, weight @ shift + bias
            if follows_linear:
                activations.append(ActivationLayer(reference.IDENTITY))
            linears.append(Linear(weight, bias))
        elif isinstance(layer, BatchNormLayer):
            scale, shift = _compute_scale_and_shift(cast(nn.BatchNorm1d, module))
            if follows_linear:
                weight, bias = linears[-1]
                linears[-1] = Linear(weight * scale[:, None], bias * scale + shift)
            else:
                pending_norms.append((scale, shift))
        elif isinstance(layer, ActivationLayer):
            if not follows_linear:
                raise ValueError(
                    f"freeze takes a head with at most one activation after each Linear, but its "
                    f"{module} follows no Linear. export_onnx may still support it."
                )
            activations.append(layer)
    if len(linears) == len(activations):
        raise ValueError(
            "freeze takes a head that has a last Linear with no activation after it. "
            "export_onnx may still support it."
        )
    return linears, activations


def _convert_recurrent(layer: nn.RNNBase) -> list[Recurrent]:
    is_known_class = type(layer) in (nn.LSTM, nn.GRU, fused.LSTM)
    is_unmodified = is_known_class and is_unmodified_module(layer, type(layer))
    is_supported = is_unmodified and layer.bias and layer.batch_first
    _check_component(
        is_supported and not (layer.bidirectional or layer.proj_size), "recurrent layer"
    )
    activation = getattr(layer, "activation", "tanh")
    cell_type = reference.GRU if layer.mode == "GRU" else LSTM_CELL_TYPES[activation]
    return [
        Recurrent(cell_type, Linear(weight_ih, bias_ih), Linear(weight_hh, bias_hh))
        for weight_ih, weight_hh, bias_ih, bias_hh in layer.all_weights
    ]


def _convert_convolutions(stack: nn.Sequential) -> list[Convolution]:
    blocks, layers = find_causal_blocks(stack), []
    _check_component(blocks, "convolution")
    for convolution, norm in blocks:
        weight, bias = convolution.weight, convolution.bias
        _check_component(weight.shape[0] == weight.shape[1] and bias is not None, "convolution")
        assert bias is not None
        taps = [Linear(tap_weight, bias) for tap_weight in weight.unbind(2)[::-1]]
        layers.append(Convolution(convolution.dilation[0], taps, *_compute_scale_and_shift(norm)))
    return layers


def _convert_network(net: Any) -> FrozenNetwork:
    tables = net.embedding.tables
    is_supported = all(
        is_unmodified_module(table, nn.Embedding) and table.max_norm is None for table in tables
    )
    _check_component(
        is_supported and is_unmodified_module(net.embedding, UnfusedMultiEmbedding), "embedding"
    )
    _check_component(
        is_unmodified_module(net.projection, nn.Linear) and net.projection.bias is not None,
        "projection",
    )
    projection = Linear(net.projection.weight, net.projection.bias)
    frozen = FrozenNetwork(
        [table.weight for table in tables],
        net.n_numeric,
        projection,
        _convert_recurrent(net.recurrent) if isinstance(net, DeepEmbeddedLSTM) else [],
        _convert_convolutions(net.convolutions) if isinstance(net, DeepEmbeddedCNN) else [],
        *_convert_head(net.head),
    )
    # A convolution pads the projection's output with zeros, which no folded bias would give.
    if frozen.convolutions:
        return frozen
    next_layer = frozen.recurrent[0].input_side if frozen.recurrent else frozen.dense[0]
    (output_size, inner_size), input_size = next_layer.weight.shape, projection.weight.shape[1]
    if output_size * input_size > inner_size * (input_size + output_size):
        return frozen  # folding would add multiply-adds
    if frozen.recurrent:
        frozen.recurrent[0] = frozen.recurrent[0]._replace(
            input_side=next_layer.compose_with(projection)
        )
    else:
        frozen.dense[0] = next_layer.compose_with(projection)
    return frozen._replace(projection=None)


def freeze(net: DeepEmbeddedNetwork) -> _C.Predictor:
    """Builds a native CPU predictor of what `net` computes in eval mode.

    The predictor releases the GIL, and may be called from many threads at once. It holds a copy of
    the weights, so later changes to `net` do not affect it.

    Args:
        net: a DeepEmbeddedDNN, DeepEmbeddedLSTM or DeepEmbeddedCNN, with no hooked or replaced
            layers.

    Returns:
        A callable `predictor(cats, nums=None, lengths=None)`. It takes NumPy arrays shaped like the
        inputs of `net`, and returns a float32 array `[batch, out_features]`.
    """
    if type(net) not in (DeepEmbeddedDNN, DeepEmbeddedLSTM, DeepEmbeddedCNN):
        raise TypeError(f"freeze takes a deep-embedded network, not a {type(net).__name__}")
    _check_component(is_unmodified_module(net, type(net)), "forward")
    # Folded in float64, so that only the final weights are rounded.
    unfused_net = make_unfused_copy(net).to("cpu", torch.float64).eval().requires_grad_(False)
    # The native code does not validate the layer sizes, so torch checks them on one row.
    single_row_shape = [1] * len(net.input_axes)
    try:
        cats = torch.zeros(
            *single_row_shape, len(net.embedding.tables), dtype=torch.int64, device="cpu"
        )
        frozen = _convert_network(unfused_net)
        with torch.autocast("cpu", enabled=False):
            unfused_net(cats, cats.new_zeros(*single_row_shape, net.n_numeric, dtype=torch.float64))
    except RuntimeError as error:
        raise ValueError(f"the sizes of the network's layers do not agree: {error}") from error
    return _C.Predictor(frozen)
