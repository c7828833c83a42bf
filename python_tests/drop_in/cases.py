"""Models and helpers for the tests of compatibility with PyTorch's features."""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

import deepembed_ext as de
from deepembed_ext.ops import native

from ..helpers import make_random_cats, randomize_norms
from ..layer_cases import CARDINALITIES, LAYER_CASES


def _make_convolutional_case(dropout_rate):
    net = randomize_norms(
        de.DeepEmbeddedCNN(CARDINALITIES, 2, hidden=8, conv_layers=2, dropout=dropout_rate)
    )
    return net, [make_random_cats(CARDINALITIES, 30, 5), torch.randn(30, 5, 2)]


MODELS = {**LAYER_CASES, "convolutional network": _make_convolutional_case}
each_model = pytest.mark.parametrize("make_case", MODELS.values(), ids=MODELS)

# For tracing tests: only the production kernels have fake implementations.
each_device = pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])


def build_case(make_case, device, dropout_rate=0.0):
    module, inputs = make_case(dropout_rate)
    return module.to(device), [input.to(device) for input in inputs]


def resize_inputs(inputs, batch_size, step_count):
    """Inputs of another batch size and, if they are sequences, another length."""
    result = []
    for input in inputs:
        for axis, size in enumerate((batch_size, step_count)[: input.dim() - 1]):
            indices = torch.randint(input.shape[axis], (size,), device=input.device)
            input = input.index_select(axis, indices)
        result.append(input if not input.is_floating_point() else torch.randn_like(input))
    return result


@contextmanager
def count_kernel_calls():
    """Yields a Counter of the ops that run within the context, by name."""
    call_counts = Counter()

    def wrap_op(name, op):
        def call_op(*arguments):
            call_counts[name] += 1
            return op(*arguments)

        return call_op

    ops = {name: wrap_op(name, op) for name, op in vars(native.kernels).items()}
    with mock.patch.object(native, "kernels", SimpleNamespace(**ops)):
        yield call_counts


def compute_loss(result):
    return sum(output.float().sin().mean() for output in tree_leaves(result))


def run_training_pass(module, inputs, call=None, seed=1):
    """The outputs, gradients and buffers after a forward and a backward pass."""
    torch.manual_seed(seed)
    module.zero_grad()
    inputs = [input.detach().requires_grad_(input.is_floating_point()) for input in inputs]
    result = (module if call is None else call)(*inputs)
    compute_loss(result).backward()
    return {
        "outputs": tree_leaves(result),
        "input gradients": [input.grad for input in inputs],
        "gradients": {name: parameter.grad for name, parameter in module.named_parameters()},
        "buffers": {name: buffer.clone() for name, buffer in module.named_buffers()},
    }
