"""Stacks of causal convolutions, each followed by ReLU and BatchNorm, on the head's CPU kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops, reference
from .._utils.torch_internals import get_tensor, is_unmodified_module
from ..ops import dispatch, native
from ..ops.head_layers import ActivationLayer, Layer, LinearLayer, make_head_call
from .head import describe_norm

_BLOCK_CLASSES = [nn.ZeroPad1d, nn.Conv1d, nn.ReLU, nn.BatchNorm1d]


def make_causal_stack(channel_count: int, layer_count: int, kernel_size: int) -> nn.Sequential:
    """A stack for `[batch, channel_count, steps]`, whose dilation doubles with each layer."""
    stack = nn.Sequential()
    for dilation in (2**layer_index for layer_index in range(layer_count)):
        stack += nn.Sequential(
            nn.ZeroPad1d(((kernel_size - 1) * dilation, 0)),
            nn.Conv1d(channel_count, channel_count, kernel_size, dilation=dilation),
            nn.ReLU(),
            nn.BatchNorm1d(channel_count),
        )
    return stack


def find_causal_blocks(stack: nn.Sequential) -> list[tuple[nn.Conv1d, nn.BatchNorm1d]]:
    """Each convolution with its BatchNorm. Empty if `stack` differs from `make_causal_stack`'s."""
    layers: list[Any] = list(stack) if is_unmodified_module(stack, nn.Sequential) else []
    if len(layers) % 4 or not all(map(is_unmodified_module, layers, _BLOCK_CLASSES * len(layers))):
        return []
    for pad, convolution in zip(layers[::4], layers[1::4], strict=True):
        left_padding = (convolution.kernel_size[0] - 1) * convolution.dilation[0]
        settings = pad.padding, convolution.padding, convolution.stride, convolution.groups
        if settings != ((left_padding, 0), (0,), (1,), 1):
            return []
    return list(zip(layers[1::4], layers[3::4], strict=True))


def run_fused_convolutions(
    input: Tensor, projection: nn.Linear, stack: nn.Sequential
) -> Tensor | None:
    """Applies `projection`, then `stack`, to `[batch, steps, width]`. None if no kernel applies."""
    blocks = find_causal_blocks(stack)
    if not blocks or native.is_gpu(input.device) or not dispatch.has_kernel(blocks[0][0].weight):
        return None
    weights = [get_tensor(convolution, "weight").transpose(1, 2) for convolution, _ in blocks]
    is_unmodified = is_unmodified_module(projection, nn.Linear)
    if is_unmodified and _should_fold(input, projection):
        # A column of ones carries the bias, so that the padding before the first step stays zero.
        weights[0] = weights[0] @ torch.cat([projection.weight, projection.bias[:, None]], 1)
        input = F.pad(input, (0, 1), value=1.0)
    else:
        input = ops.apply_linear(input, projection) if is_unmodified else projection(input)
    layers: list[Layer] = []
    for weight, (convolution, norm) in zip(weights, blocks, strict=True):
        linear = LinearLayer(weight.flatten(1), get_tensor(convolution, "bias"))
        layers += [linear, ActivationLayer(reference.RELU), describe_norm(norm)]
    call = make_head_call(layers)
    dilations = [convolution.dilation[0] for convolution, _ in blocks]
    return ops.head(input, call.parameters, call.buffers, call.settings, dilations)


def _should_fold(input: Tensor, projection: nn.Linear) -> bool:
    return (
        projection.bias is not None
        and input.dtype == torch.float32
        and not torch.is_autocast_enabled(input.device.type)
        and projection.in_features < projection.out_features < input.shape[0] * input.shape[1]
    )
