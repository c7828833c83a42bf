"""The raw ops on random shapes, strides and dtypes. `make sanitize` checks their memory accesses.

A call must give the same result in any layout, and one with a corrupted argument must raise or
return a result, but never crash. DEEPEMBED_FUZZ sets the number of iterations.
"""

import os
import random
from contextlib import suppress

import pytest
import torch

from deepembed_ext import reference
from deepembed_ext.ops import native
from deepembed_ext.ops.recurrent_dispatch import CANDIDATES, FMA

from ..backends import BACKENDS, TF32_BACKENDS
from ..helpers import SEED, make_backend_fixture, make_random_cats

backend = make_backend_fixture([*BACKENDS, *TF32_BACKENDS])

ITERATION_COUNT = int(os.environ.get("DEEPEMBED_FUZZ", "6"))
DTYPES = [torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool]


def random_size(maximum=70, minimum=1):
    return random.choice(
        [minimum, random.randint(minimum, min(maximum, 9)), random.randint(minimum, maximum)]
    )


def random_flags(count):
    return [random.random() < 0.5 for _ in range(count)]


def random_optional(value):
    return random.choice([value, None])


def random_tensors(*shapes):
    return [torch.randn(shape) for shape in shapes]


# Each generator yields (op name, arguments), and is sent the result of that call.
def generate_embedding_calls(backend):
    cardinalities = [random_size(300) for _ in range(random_size(5))]
    widths, axes = (
        [random_size(40) for _ in cardinalities],
        [random_size(40, 0) for _ in range(random_size(2))],
    )
    cats = make_random_cats(cardinalities, *axes, dtype=random.choice([torch.int32, torch.int64]))
    nums, tables = (
        random_optional(torch.randn(*axes, random_size())),
        random_tensors(*zip(cardinalities, widths, strict=True)),
    )
    dropout = SEED, random.choice([0, 0.3, 1])
    output = yield "embedding_forward", [cats, nums, tables, *dropout]
    yield (
        "embedding_backward",
        [output, cats, cardinalities, widths, random_flags(len(cardinalities)), *dropout],
    )


def generate_recurrent_calls(backend):
    step_count, batch_size, input_size, hidden_size, cell_type = (
        random_size(6),
        random_size(40, 0),
        random_size(),
        random_size(),
        random.randrange(3),
    )
    candidate = FMA
    if backend.uses_tf32 and batch_size > 0 and cell_type != reference.RELU_LSTM:
        eligible = [
            entry
            for entry in CANDIDATES.values()
            if entry.forward and entry.forward[0] >= max(hidden_size, input_size)
        ]
        capability = native.get_compute_capability(0)
        candidate = random.choice(
            [entry for entry in eligible if entry.min_capability <= capability] or [FMA]
        )
    batch_first, reverse, last_only = random_flags(3)
    gate_size, state_shape = (
        (3 if cell_type == reference.GRU else 4) * hidden_size,
        (batch_size, hidden_size),
    )
    input = torch.randn(
        *([batch_size, step_count] if batch_first else [step_count, batch_size]), input_size
    )
    optional = map(
        random_optional,
        [*random_tensors(state_shape, state_shape), torch.randint(step_count + 1, (batch_size,))],
    )
    layer_tensors = [
        input,
        *optional,
        *random_tensors((gate_size, input_size), (gate_size, hidden_size)),
    ]
    options = cell_type, batch_first, reverse
    biases = map(random_optional, random_tensors(gate_size, gate_size))
    *_, saved = yield (
        "recurrent_forward",
        [*layer_tensors, *biases, *options, last_only, True, list(candidate.forward)],
    )
    grads = map(
        random_optional, random_tensors((step_count, *state_shape), state_shape, state_shape)
    )
    yield (
        "recurrent_backward",
        [*grads, saved, *layer_tensors, *options, *random_flags(2), list(candidate.backward)],
    )


def generate_head_calls(backend):
    block_count, axes, width = random_size(3, 0), [random_size(150, 2)], random_size()
    is_convolution = not backend.runs_cuda_kernels and block_count > 0 and random.random() < 0.5
    axes = [random_size(9, 2), random_size(40)] if is_convolution else axes
    input, parameters, buffers = torch.randn(*axes, width), [], []
    settings = reference.HeadSettings([], [], [], [], [], [])
    for stage in range(block_count + 1):
        is_block = stage < block_count
        has_weight, has_bias, has_norm, uses_batch, rectifies_input = random_flags(5)
        flags = 0
        if has_weight or not block_count or (is_convolution and is_block):
            tap_count = random_size(4) if is_convolution and is_block else 1
            input_size, width = width * tap_count, random_size()
            parameters += random_tensors((width, input_size), *[width] * has_bias)
            flags = reference.HAS_WEIGHT | reference.HAS_BIAS * has_bias
        if has_norm and is_block:
            parameters += random_tensors(width, width)
            buffers += [torch.randn(width), torch.rand(width), torch.tensor(0)]
            flags |= reference.RECTIFIES_INPUT * (rectifies_input and flags > 0)
            flags |= reference.HAS_NORM | reference.USES_BATCH * uses_batch
            settings.momenta.append(0.1)
            settings.epsilons.append(1e-5)
        if is_block:
            settings.activations.append(0 if is_convolution else random.randint(0, reference.SILU))
            settings.negative_slopes.append(0.2)
        settings.stage_flags.append(flags)
        settings.dropout_rates.append(0 if is_convolution else random.choice([0, 0.3]))
    options = (
        None if is_convolution else SEED,
        [random_size(9) for _ in range(block_count * is_convolution)],
    )
    output, saved = yield "head_forward", [input, parameters, buffers, *settings, *options, True]
    yield (
        "head_backward",
        [output, saved, input, parameters, *settings[:4], *options, *random_flags(1)],
    )


def generate_fold_calls(backend):
    input_size, inner_size, output_size = random_size(), random_size(), random_size()
    fold_tensors = random_tensors((inner_size, input_size), inner_size, (output_size, inner_size))
    grads = yield "fold_forward", [*fold_tensors, random_optional(torch.randn(output_size))]
    yield "fold_backward", [*grads, *fold_tensors]


def generate_adam_calls(backend):
    tables, count = (
        random_tensors((random_size(900), random_size()), (random_size(), random_size())),
        random_size(),
    )
    grads = random_tensors((count, tables[0].shape[1]), tables[1].shape)
    row_indices = [torch.randint(len(tables[0]), (count,))]
    moments = [torch.rand(2, table.numel()) for table in tables]
    settings = 0.9, 0.99, 1e-8, 0.1
    if not backend.runs_cuda_kernels:
        yield (
            "adam_step",
            [tables, grads, row_indices, moments, [random_size(), random_size()], 0.1, *settings],
        )
    else:
        counters = [torch.tensor([random_size(), 0]) for _ in tables]
        grads = random_tensors(*(table.shape for table in tables))
        yield "capturable_adam_step", [tables, grads, moments, counters, torch.rand(1), *settings]


def generate_gather_calls(backend):
    dtypes = random.choices([torch.int8, torch.int16, torch.int32, torch.int64], k=random_size(12))
    sources = [
        torch.randint(99, (random_size(), random_size(9, 0)), dtype=dtype) for dtype in dtypes
    ]
    lengths = [random_size(len(source), 0) for source in sources]
    starts = [torch.randint(-1, 9, (random_size(),)) for length in lengths if length]
    order, cursor = (
        random_optional(torch.randint(-1, 9, (random_size(),))),
        torch.tensor([random_size(), random_size(), 0]),
    )
    step = [
        order,
        random_size(),
        cursor,
        *random_tensors(random_size(), 1),
        SEED,
        random_size(300, 0),
    ]
    yield "gather_batch", [sources, lengths, starts, *step]


def generate_loss_calls(backend):
    loss_type, (row_count, width, inner_count) = (
        random.randrange(7),
        (random_size(200), random_size(), random_size(3)),
    )
    prediction, target, weights, levels = random_tensors(
        *[(row_count, width, inner_count)] * 2, row_count, inner_count
    )
    if loss_type == 5:
        target = torch.randint(width, (row_count, 1, inner_count))
    target, levels = (target[..., :1], levels) if loss_type == 4 else (target, None)
    output = torch.zeros(random_size()), torch.tensor([random_size()]), torch.tensor([0])
    yield (
        "loss_forward_backward",
        [prediction, target, random_optional(weights), levels, loss_type, *output],
    )


# These arguments are updated in place, so they must be contiguous.
MUTATED_ARGUMENTS = {
    "head_forward": [2],
    "adam_step": [0, 3],
    "capturable_adam_step": [0, 2, 3],
    "gather_batch": [5, 7],
    "loss_forward_backward": [5, 7],
}


def map_tensors(function, value):
    if isinstance(value, list | tuple):
        return [map_tensors(function, element) for element in value]
    return function(value) if isinstance(value, torch.Tensor) else value


def randomize_strides(tensor):
    """The same values, with random strides and an offset."""
    order = random.sample(range(tensor.dim()), tensor.dim())
    strides = [random.randint(1, 2) for _ in order]
    shape = [tensor.shape[axis] * stride + 1 for axis, stride in zip(order, strides, strict=True)]
    view = tensor.new_zeros(shape)[tuple(slice(1, None, stride) for stride in strides)]
    return view.permute([order.index(axis) for axis in range(len(order))]).copy_(tensor)


def corrupt_argument(value):
    if isinstance(value, list) and value:
        index = random.randrange(len(value))
        return [
            *value[:index],
            *random.choice([[], [corrupt_argument(value[index])], [value[index]] * 2]),
            *value[index + 1 :],
        ]
    if isinstance(value, torch.Tensor):
        resize_inputs = value.new_ones(
            [max(extent + random.randint(-1, 1), 0) for extent in value.shape]
        )
        return random.choice(
            [value.to(random.choice(DTYPES)), resize_inputs, value[None], value * -3 + 1]
        )
    return random.choice([-1, 0, 3, 1000]) if type(value) is int else value


@pytest.mark.parametrize(
    "make_calls",
    [
        generate_embedding_calls,
        generate_recurrent_calls,
        generate_head_calls,
        generate_fold_calls,
        generate_adam_calls,
        generate_gather_calls,
        generate_loss_calls,
    ],
)
def test_random_calls(backend, make_calls):
    if not backend.runs_cuda_kernels and make_calls in (generate_gather_calls, generate_loss_calls):
        pytest.skip("a GPU-only op")
    if backend.uses_tf32 and make_calls is not generate_recurrent_calls:
        pytest.skip("TF32 concerns only recurrent layers")

    def call_op(op_name, arguments, apply_layout=lambda tensor: tensor):
        copies = map_tensors(lambda tensor: tensor.to(backend.device, copy=True), arguments)
        mutated_indices = MUTATED_ARGUMENTS.get(op_name, [])
        copies = [
            argument if index in mutated_indices else map_tensors(apply_layout, argument)
            for index, argument in enumerate(copies)
        ]
        result = backend.check_data_errors(getattr(native.kernels, op_name)(*copies))
        return result, [copies[index] for index in mutated_indices]

    for seed in range(ITERATION_COUNT):
        random.seed(seed)
        calls, result = make_calls(backend), None
        with suppress(StopIteration):
            while True:
                op_name, arguments = calls.send(result)
                result, mutated = call_op(op_name, arguments)
                strided_result, strided_mutated = call_op(op_name, arguments, randomize_strides)
                # The last result of these ops is a buffer with uninitialized padding.
                end = -1 if op_name in ("recurrent_forward", "head_forward") else None
                if result is not None:
                    torch.testing.assert_close(strided_result[:end], result[:end], rtol=0, atol=0)
                torch.testing.assert_close(strided_mutated, mutated, rtol=0, atol=0)
                for _ in range(8):
                    with suppress(IndexError, RuntimeError, ValueError):
                        call_op(op_name, corrupt_argument(arguments), randomize_strides)
