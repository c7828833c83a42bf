"""Groups consecutive layers into calls of the head op.

Layers are plain descriptions, so that modules and traced graphs are grouped by the same code.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..reference import (
    HAS_BIAS,
    HAS_NORM,
    HAS_WEIGHT,
    IDENTITY,
    RECTIFIES_INPUT,
    RELU,
    USES_BATCH,
    HeadSettings,
)


# Grouping only compares tensors with None, so a graph node may stand for one.
class LinearLayer(NamedTuple):
    weight: Any
    bias: Any  # may be None


class BatchNormLayer(NamedTuple):
    """Each tensor may be None. `uses_batch_stats` also updates the three buffers."""

    weight: Any
    bias: Any
    running_mean: Any
    running_var: Any
    num_batches_tracked: Any
    uses_batch_stats: bool
    momentum: float | None  # None selects a cumulative average
    eps: float


class ActivationLayer(NamedTuple):
    activation_type: int  # one of the constants in reference.py
    negative_slope: float = 0.0


class DropoutLayer(NamedTuple):
    rate: float  # 0 in eval mode


Layer = LinearLayer | BatchNormLayer | ActivationLayer | DropoutLayer


class HeadCall(NamedTuple):
    """`ops.head(input, parameters, buffers, settings)` computes `layers[start_index:end_index]`."""

    start_index: int
    end_index: int
    parameters: list[Any]
    buffers: list[Any]
    settings: HeadSettings


# The order of the layers within a stage.
_DROPOUT, _LINEAR, _NORM, _ACTIVATION = range(4)
_LINEAR_ONLY_FLAGS = (HAS_WEIGHT, HAS_WEIGHT | HAS_BIAS)


def make_head_call(layers: Sequence[Layer | None], start_index: int = 0) -> HeadCall:
    """The call that computes the layers from `start_index` up to the next None."""
    parameters: list[Any] = []
    buffers: list[Any] = []
    settings = HeadSettings([], [], [], [], [], [])
    flags, activations, negative_slopes, dropout_rates, momenta, epsilons = settings
    end_index, position = start_index, _ACTIVATION  # `position` is that of the previous layer

    def start_stage(dropout_rate: float) -> None:
        flags.append(0)
        activations.append(IDENTITY)
        negative_slopes.append(0.0)
        dropout_rates.append(dropout_rate)

    for layer in layers[start_index:]:
        if layer is None:
            break
        end_index += 1
        if type(layer) is LinearLayer:
            if position >= _LINEAR:
                start_stage(0.0)
            has_bias = layer.bias is not None
            flags[-1], position = HAS_WEIGHT | HAS_BIAS if has_bias else HAS_WEIGHT, _LINEAR
            parameters += layer[: 1 + has_bias]
        elif type(layer) is ActivationLayer:
            if position == _ACTIVATION:
                start_stage(0.0)
            (activations[-1], negative_slopes[-1]), position = layer, _ACTIVATION
        elif type(layer) is BatchNormLayer:
            # A ReLU is the one activation that may come between a stage's Linear and BatchNorm.
            if flags and activations[-1] == RELU and flags[-1] in _LINEAR_ONLY_FLAGS:
                flags[-1] |= RECTIFIES_INPUT
                activations[-1] = IDENTITY
            elif position >= _NORM:
                start_stage(0.0)
            flags[-1] |= HAS_NORM | USES_BATCH if layer.uses_batch_stats else HAS_NORM
            position = _NORM
            parameters += layer[:2]
            buffers += layer[2:5]
            momenta.append(-1.0 if layer.momentum is None else layer.momentum)
            epsilons.append(layer.eps)
        elif type(layer) is DropoutLayer and layer.rate:
            start_stage(layer.rate)
            position = _DROPOUT
    # The last stage has no BatchNorm and no activation.
    if position > _LINEAR:
        flags.append(0)
        dropout_rates.append(0.0)
    else:
        activations.pop()
        negative_slopes.pop()
    return HeadCall(start_index, end_index, parameters, buffers, settings)


def group_layers(layers: Sequence[Layer | None]) -> list[HeadCall]:
    """The calls that replace runs of `layers`, in order. None stands for any other layer.

    A call has a Linear, and a BatchNorm or an activation. It never starts with an activation,
    which may update its input in place. Layers that no call covers are left to PyTorch.
    """
    calls, index = [], 0
    while index < len(layers):
        if layers[index] is None or isinstance(layers[index], ActivationLayer):
            index += 1
            continue
        call = make_head_call(layers, index)
        has_linear = len(call.parameters) > 2 * len(call.settings.epsilons)
        if has_linear and (call.buffers or any(call.settings.activations)):
            calls.append(call)
        index = call.end_index
    return calls
