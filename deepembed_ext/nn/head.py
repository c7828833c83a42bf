"""Sequential modules that fuse their Linear, BatchNorm1d, activation and Dropout layers."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from .. import ops, reference
from .._utils.torch_internals import (
    get_named_layers,
    get_running_statistics,
    get_tensor,
    get_weight_and_bias,
    is_unmodified_module,
)
from ..ops import dispatch
from ..ops.head_dispatch import amortizes_call, is_too_small, is_too_wide_for_cpu
from ..ops.head_layers import (
    ActivationLayer,
    BatchNormLayer,
    DropoutLayer,
    HeadCall,
    Layer,
    LinearLayer,
    group_layers,
)
from .module_checks import register_static_module

_RELU, _SILU = ActivationLayer(reference.RELU), ActivationLayer(reference.SILU)
_GELUS = {"none": ActivationLayer(reference.GELU), "tanh": ActivationLayer(reference.TANH_GELU)}


def _describe_linear(linear: nn.Linear) -> LinearLayer | None:
    if not (linear.in_features and linear.out_features):
        return None
    return LinearLayer(*get_weight_and_bias(linear))


def describe_norm(norm: nn.BatchNorm1d) -> BatchNormLayer:
    """The tensors and settings that `norm` uses in its current mode."""
    mean = variance = batch_count = None
    if norm.track_running_stats or not norm.training:
        mean, variance, batch_count = get_running_statistics(norm)
    gamma, beta = get_weight_and_bias(norm)
    uses_batch_stats = norm.training or mean is None
    return BatchNormLayer(
        gamma, beta, mean, variance, batch_count, uses_batch_stats, norm.momentum, norm.eps
    )


_DESCRIBERS: dict[type[nn.Module], Callable[[Any], Layer | None]] = {
    nn.Linear: _describe_linear,
    nn.BatchNorm1d: describe_norm,
    nn.ReLU: lambda _: _RELU,
    nn.LeakyReLU: lambda layer: ActivationLayer(reference.LEAKY_RELU, layer.negative_slope),
    nn.GELU: lambda layer: _GELUS.get(layer.approximate),
    nn.SiLU: lambda _: _SILU,
    nn.Dropout: lambda layer: DropoutLayer(layer.p if layer.training else 0.0),
    nn.Identity: lambda _: DropoutLayer(0.0),
}


def describe_layer(module: Any) -> Layer | None:
    """What `module` computes in its current mode, or None if the head op cannot compute it."""
    describe = _DESCRIBERS.get(type(module))
    if describe is None or not is_unmodified_module(module, type(module)):
        return None
    return describe(module)


def find_head_calls(modules: Iterable[Any]) -> list[HeadCall]:
    """The calls of the head op that replace runs of the consecutive `modules`."""
    layers: list[Layer | None] = []
    is_input_private = False
    for module in modules:
        layer = describe_layer(module)
        if not isinstance(layer, (ActivationLayer, DropoutLayer)):
            is_input_private = layer is not None
        elif not is_input_private and getattr(module, "inplace", False):
            layer = None  # it may update a tensor that other code reads
        layers.append(layer)
    return group_layers(layers)


def _is_dense_matrix(input: object) -> bool:
    return isinstance(input, Tensor) and input.dim() == 2 and input.layout == torch.strided


def _select_calls(
    layers: list[nn.Module], input: Tensor, has_projection: bool
) -> dict[int, HeadCall]:
    """The calls that are faster than their layers for the rows of `input`, by start index."""
    # The size rules ignore the GEMM that folding saves, and would guard on a dynamic batch size.
    if has_projection or torch.compiler.is_compiling():
        calls = [] if dispatch.is_traced_for_backend() else find_head_calls(layers)
        return {call.start_index: call for call in calls}
    row_count, needs_grad = input.shape[0], torch.is_grad_enabled()
    if is_too_small(len(layers), nn.BatchNorm1d in map(type, layers), row_count, needs_grad):
        return {}
    selected_calls = {}
    for call in find_head_calls(layers):
        shapes = (tensor.shape for tensor in call.parameters if tensor is not None)
        if (call.buffers or amortizes_call(call.settings, row_count, needs_grad)) and not (
            input.is_cpu and is_too_wide_for_cpu(call.settings, row_count, shapes)
        ):
            selected_calls[call.start_index] = call
    return selected_calls


def _saves_input(layer: nn.Module) -> bool:
    """Whether torch's `layer` is certain to save its input for the backward pass."""
    if type(layer) is nn.Linear:
        return get_tensor(layer, "weight").requires_grad
    return type(layer) is nn.BatchNorm1d


def _apply_projection(input: Tensor, projection: nn.Linear, call: HeadCall) -> Tensor:
    """Returns the input of `call`, into whose first Linear it may fold `projection`."""
    flags, parameters = call.settings.stage_flags, call.parameters
    starts_with_linear = flags[0] & reference.HAS_WEIGHT and not call.settings.dropout_rates[0]
    if not (starts_with_linear and is_unmodified_module(projection, nn.Linear)):
        return projection(input)
    bias = parameters.pop(1) if flags[0] & reference.HAS_BIAS else None
    input, parameters[0], bias = ops.fold_projection(input, projection, parameters[0], bias)
    if bias is not None:
        parameters.insert(1, bias)
        flags[0] |= reference.HAS_BIAS
    return input


@register_static_module
class Sequential(nn.Sequential):
    """An `nn.Sequential` that runs its Linear, BatchNorm1d, activation and Dropout layers fused.

    The activations are ReLU, LeakyReLU, GELU and SiLU, and the layers may be in any order.
    They are matched on every call, so they may be edited or hooked at any time. Layers that
    do not match, or whose input is not a dense matrix, run as in `nn.Sequential`.

    Args:
        *args: the layers, or one OrderedDict of named layers.
    """

    def forward(self, input: Any, *, projection: nn.Linear | None = None) -> Any:
        """Applies the layers in order.

        Args:
            input: the input of the first layer. Fused layers take `[batch, features]`.
            projection: a Linear to apply first, folded into the first layer where that is faster.

        Returns:
            The output of the last layer.
        """
        layers, end_index = list(self), 0
        calls: dict[int, HeadCall] | None = None  # selected at the first matrix
        for index, layer in enumerate(layers):
            if index < end_index:
                continue
            if calls is None and _is_dense_matrix(input):
                calls = _select_calls(layers, input, projection is not None)
            if calls and index in calls and _is_dense_matrix(input):
                call = calls[index]
                if projection is not None:
                    input = _apply_projection(input, projection, call)
                elif torch.is_grad_enabled() and not _saves_input(layer):
                    # The op saves its input, which the caller may overwrite if torch's does not.
                    input = input.clone()
                input = ops.head(input, call.parameters, call.buffers, call.settings)
                end_index = call.end_index
            else:
                input = layer(input if projection is None else projection(input))
            projection = None
        return input

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            subsequence = Sequential()
            _add_layers(subsequence, get_named_layers(self)[index], self.training)
            return subsequence
        return super().__getitem__(index)


def _add_layers(
    target: nn.Sequential, named_layers: Iterable[tuple[str, nn.Module]], training: bool
) -> None:
    for name, layer in named_layers:
        target.add_module(name, layer)
    target.training = training


@register_static_module
class BatchNormHead(Sequential):
    """[Linear, ReLU, BatchNorm1d] for each width in `hidden`, then Dropout and a Linear.

    Maps `[batch, in_features]` to `[batch, out_features]`.

    Args:
        in_features: the width of the input.
        hidden: the width of each block. It may be empty.
        out_features: the width of the output.
        dropout: the dropout rate before the last Linear.
        device, dtype: those of the parameters.
    """

    def __init__(
        self,
        in_features: int,
        hidden: Iterable[int],
        out_features: int,
        dropout: float = 0.0,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(hidden, Iterable):
            raise TypeError(f"hidden must be a list of widths, such as [{hidden}]")
        widths = [in_features, *hidden]
        if min(*widths, out_features) < 1:
            raise ValueError(
                f"every width must be positive, but in_features={in_features}, "
                f"hidden={widths[1:]} and out_features={out_features}"
            )
        layers: list[nn.Module] = []
        for input_width, output_width in pairwise(widths):
            layers += [
                nn.Linear(input_width, output_width, device=device, dtype=dtype),
                nn.ReLU(),
                nn.BatchNorm1d(output_width, device=device, dtype=dtype),
            ]
        output_layer = nn.Linear(widths[-1], out_features, device=device, dtype=dtype)
        super().__init__(*layers, nn.Dropout(dropout), output_layer)

    @classmethod
    def from_torch(cls, sequential: nn.Sequential) -> Self:
        """Wraps an existing head. Its layers are shared, and keep their state_dict keys.

        Args:
            sequential: Linear, BatchNorm1d, ReLU, LeakyReLU, GELU, SiLU, Dropout and Identity
                layers in any order, with no hooks.
        """
        layers = [describe_layer(module) for module in sequential]
        index = next((index for index, layer in enumerate(layers) if layer is None), len(layers))
        if index < len(layers) or not layers:
            raise ValueError(
                "sequential must hold only Linear, BatchNorm1d, ReLU, LeakyReLU, GELU, SiLU, "
                f"Dropout and Identity layers with no hooks, but layer {index} does not match"
            )
        head = cls.__new__(cls)
        nn.Sequential.__init__(head)
        _add_layers(head, get_named_layers(sequential), sequential.training)
        return head
