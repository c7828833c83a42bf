import random
from importlib import import_module
from itertools import pairwise
from unittest import mock

import pytest
import torch
from torch import nn

import deepembed_ext as de
from deepembed_ext.fusion import make_unfused_copy

from ..backends import EMULATED, load_emulator
from ..helpers import (
    assert_matches_torch,
    call_head_reference,
    fix_dropout_seed,
    perturb_near_zero_activations,
    randomize_norms,
)

MODES = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
HALF_DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)

# The limits of the persistent CUDA kernels, from csrc/cuda/head_dispatch.h.
MAX_PERSISTENT_ROWS, MAX_PERSISTENT_WIDTH, MAX_UNSPLIT_ROWS = 4096, 1024, 256
CUBLAS_ROWS = MAX_PERSISTENT_ROWS + 1
BOTH_IMPLEMENTATIONS = pytest.mark.parametrize("row_count", [300, CUBLAS_ROWS])
EMULATED_BACKENDS = pytest.mark.parametrize(
    "emulated",
    [pytest.param(backend, id=backend.name, marks=pytest.mark.emulated) for backend in EMULATED],
)


def assert_head_matches_torch(backend, head, row_count, **options):
    input = perturb_near_zero_activations(
        randomize_norms(head), torch.randn(row_count, head[0].in_features)
    )
    assert_matches_torch(backend, head, input, **options)


def make_block(input_width, output_width, **norm_options):
    return [
        nn.Linear(input_width, output_width),
        nn.ReLU(),
        nn.BatchNorm1d(output_width, **norm_options),
    ]


def make_head_with_dropout(widths, output_width, training):
    """Two blocks. Dropout is always active, and `training` sets the mode of the BatchNorms."""
    first_block, second_block = (make_block(*pair) for pair in pairwise(widths))
    output_layers = [nn.Linear(widths[-1], output_width)] if output_width else []
    head = de.nn.Sequential(
        nn.Dropout(0.1),
        *first_block,
        nn.Dropout(0.3),
        *second_block,
        nn.Dropout(0.5),
        *output_layers,
    )
    for norm in (head[3], head[7]):
        norm.train(training)
    return randomize_norms(head)


@MODES
@pytest.mark.parametrize("seed", range(12))
def test_random_shapes(backend, training, seed):
    rng = random.Random(seed)
    widths = [rng.choice([3, 8, 17, 31, 33, 64, 70]) for _ in range(rng.randint(2, 4))]
    head = de.nn.BatchNormHead(widths[0], widths[1:], rng.choice([1, 2, 24]))
    assert_head_matches_torch(backend, head.train(training), rng.choice([20, 37, 133, 300]))


@MODES
@pytest.mark.parametrize(
    ("row_count", "widths"),
    [
        (0, [4, 5, 5, 2]),
        (0, [4, MAX_PERSISTENT_WIDTH + 1, 5, 2]),
        (40, [1, 1, 1]),
        (CUBLAS_ROWS, [1, 1, 1]),
        (CUBLAS_ROWS, [1, 5, 1, 3]),
        (40, [300, 257, 3]),
        (30, [5, 600, 9, 70]),
        (20, [300, 290, 2]),
        (MAX_UNSPLIT_ROWS, [6, 20, 9, 2]),
        (MAX_UNSPLIT_ROWS + 1, [6, 20, 9, 2]),
        (1025, [6, 20, 9, 2]),
        (MAX_PERSISTENT_ROWS, [6, 9, 2]),
        (CUBLAS_ROWS, [6, 72, 9, 2]),
        (20, [5, MAX_PERSISTENT_WIDTH, 3]),
        (20, [5, MAX_PERSISTENT_WIDTH + 1, 3]),
        (65_535, [2, 3, 1]),
        (65_537, [2, 3, 1]),
    ],
)
def test_extreme_sizes(backend, training, row_count, widths):
    assert_head_matches_torch(
        backend, de.nn.BatchNormHead(widths[0], widths[1:-1], widths[-1]).train(training), row_count
    )


@pytest.mark.parametrize("row_count", [64, 65])
def test_wide_layers_at_the_cost_limit_of_an_h100(backend, row_count):
    # An odd hidden width leaves padding between the rows of the first GEMM's output.
    assert_head_matches_torch(backend, de.nn.BatchNormHead(1000, [1001], 1002), row_count)


@EMULATED_BACKENDS
@pytest.mark.parametrize("exceeds_limit", [False, True], ids=["persistent", "cublas"])
@pytest.mark.parametrize(
    ("largest_shape", "axis", "dtype"),
    [
        # Each shape is (rows, inputs, outputs) of one block. The costs are for 8 SMs.
        pytest.param((MAX_PERSISTENT_ROWS, 3, 5), 0, torch.float32, id="rows"),
        pytest.param((20, MAX_PERSISTENT_WIDTH, 5), 1, torch.float32, id="input_width"),
        pytest.param((20, 3, MAX_PERSISTENT_WIDTH), 2, torch.float32, id="output_width"),
        pytest.param((512, 128, 128), 0, torch.float32, id="row_padding"),
        pytest.param((512, 128, 128), 1, torch.float32, id="input_padding"),
        pytest.param((512, 128, 128), 2, torch.float32, id="output_padding"),
        pytest.param((256, 128, 128), 0, torch.bfloat16, id="half_precision"),
        pytest.param((4096, 33, 24), 2, torch.float32, id="partials"),
    ],
)
def test_dispatch_on_both_sides_of_each_limit(emulated, exceeds_limit, largest_shape, axis, dtype):
    shape = list(largest_shape)
    shape[axis] += exceeds_limit
    row_count, input_width, output_width = shape
    head = de.nn.Sequential(*make_block(input_width, output_width))
    if dtype != torch.float32:
        nn.init.constant_(head[0].bias, 4)  # so that rounding cannot flip a ReLU
    count_requests = load_emulator().deepembed_emulator_count_cublas_handle_requests
    initial_count = count_requests()
    with emulated.activate():
        assert_head_matches_torch(emulated, head, row_count, dtype=dtype)
    assert (count_requests() > initial_count) == exceeds_limit


@EMULATED_BACKENDS
@pytest.mark.parametrize("status", [0, 15], ids=["success", "not_supported"])
def test_cublaslt_heuristic_without_an_algorithm(emulated, status):
    load_emulator().deepembed_emulator_set_lt_heuristic(status, 0)
    try:
        with emulated.activate():
            assert_head_matches_torch(emulated, de.nn.BatchNormHead(6, [9], 3), CUBLAS_ROWS)
    finally:
        load_emulator().deepembed_emulator_set_lt_heuristic(0, 1)


def test_one_row_on_cublas(backend):
    assert_head_matches_torch(
        backend, de.nn.BatchNormHead(4, [MAX_PERSISTENT_WIDTH + 1], 2).eval(), 1
    )


@pytest.mark.parametrize("block_count", [3, 4, 5])
def test_more_blocks_than_one_launch_runs(backend, block_count):
    assert_head_matches_torch(
        backend, de.nn.BatchNormHead(5, [12] * block_count, 2), MAX_UNSPLIT_ROWS + 1
    )


@BOTH_IMPLEMENTATIONS
@HALF_DTYPES
def test_half_precision_output_directly_from_batch_norm(backend, dtype, row_count):
    head = de.nn.Sequential(*make_block(5, 9))
    nn.init.constant_(head[0].bias, 4)  # so that rounding cannot flip a ReLU
    assert_matches_torch(backend, randomize_norms(head), torch.randn(row_count, 5), dtype=dtype)


@BOTH_IMPLEMENTATIONS
@HALF_DTYPES
@pytest.mark.parametrize("output_width", [1, 2])
def test_half_precision_adds_the_bias_before_rounding(backend, dtype, row_count, output_width):
    head = de.nn.Sequential(*make_block(2, output_width))
    nn.init.ones_(head[0].weight)
    nn.init.constant_(head[0].bias, -2048)
    input = torch.stack([torch.full((row_count,), 2048.0), torch.rand(row_count)], 1)
    assert_matches_torch(backend, head, input, dtype=dtype)


@BOTH_IMPLEMENTATIONS
@HALF_DTYPES
def test_half_precision_linears_with_float32_batch_norms(backend, dtype, row_count):
    def call(head, input):
        if input.dtype == dtype:  # not for the float64 reference
            head[2].float()
        return head(input)

    head = de.nn.BatchNormHead(5, [9], 3)
    nn.init.constant_(head[0].bias, 4)  # so that rounding cannot flip a ReLU
    input = torch.randn(row_count, 5)
    head_ops = import_module("deepembed_ext.ops.head")  # the attribute `ops.head` is the function
    with mock.patch.object(head_ops, "foreach_copy_", wraps=torch._foreach_copy_) as foreach_copy:
        assert_matches_torch(backend, randomize_norms(head), input, call=call, dtype=dtype)
    assert foreach_copy.called
    for (targets, sources), _ in foreach_copy.call_args_list:
        assert (
            len(
                {
                    (target.dtype, source.dtype)
                    for target, source in zip(targets, sources, strict=True)
                }
            )
            == 1
        )


@BOTH_IMPLEMENTATIONS
@HALF_DTYPES
@MODES
def test_half_precision_with_dropout(backend, dtype, row_count, training):
    head = make_head_with_dropout([8, 13, 24], 3, training)
    for linear in (head[1], head[5]):
        # Units are always or never active, so that rounding cannot flip a ReLU.
        linear.bias.data = torch.where(torch.arange(linear.out_features) % 4 > 0, 4.0, -4.0)
        linear.weight.data /= 2
    with fix_dropout_seed():
        assert_matches_torch(
            backend, head, torch.randn(row_count, 8), torch_call=call_head_reference, dtype=dtype
        )


@BOTH_IMPLEMENTATIONS
@MODES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_inference_equals_the_recorded_pass(backend, row_count, training, dtype):
    head = make_head_with_dropout([7, 13, 18], 3, training).to(backend.device, dtype)
    input = torch.randn(row_count, 7).to(backend.device, dtype)
    with fix_dropout_seed():
        expected = head(input)
        with torch.no_grad():
            assert torch.equal(head(input), expected)


@BOTH_IMPLEMENTATIONS
def test_input_that_needs_no_gradient(backend, row_count):
    head = de.nn.BatchNormHead(7, [13], 3)
    assert_head_matches_torch(
        backend, head, row_count, call=lambda head, input: head(input.detach())
    )


@BOTH_IMPLEMENTATIONS
def test_unaligned_input_and_parameters(backend, row_count):
    def misalign(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)

    def call(head, input):
        for parameter in head.parameters():
            parameter.data = misalign(parameter.data)
        output = head(misalign(input))
        output.register_hook(misalign)
        return output

    assert_head_matches_torch(backend, de.nn.BatchNormHead(8, [16], 8), row_count, call=call)


@pytest.mark.parametrize("thread_count", [1, 3, 8])
def test_any_thread_count(backend, set_threads, thread_count):
    set_threads(thread_count)
    assert_head_matches_torch(backend, de.nn.BatchNormHead(40, [70, 50], 3), 500)


def test_training_needs_two_rows_and_eval_needs_one(backend):
    head = de.nn.BatchNormHead(4, [6], 2)
    assert_head_matches_torch(backend, head.eval(), 1)
    input = torch.randn(2, 4)
    expected = make_unfused_copy(head.train()).double()(input.double()).float()
    head, input = head.to(backend.device), input.to(backend.device)
    with pytest.raises(ValueError, match="more than 1 row"):
        head(input[:1])
    assert head[2].num_batches_tracked == 0
    torch.testing.assert_close(head(input).cpu(), expected)


@pytest.mark.parametrize("row_count", [50, 1100, CUBLAS_ROWS])
@pytest.mark.parametrize("ends_in_linear", [True, False])
@MODES
def test_dropout_before_any_linear(backend, row_count, ends_in_linear, training):
    head = make_head_with_dropout([7, 13, 18], 3 if ends_in_linear else None, training)
    with fix_dropout_seed():
        assert_matches_torch(
            backend, head, torch.randn(row_count, 7), torch_call=call_head_reference
        )


@MODES
@pytest.mark.parametrize(
    "options",
    [
        {"momentum": None},
        {"momentum": 0.7, "eps": 0.1},
        {"affine": False},
        {"track_running_stats": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("row_count", [30, CUBLAS_ROWS])
def test_batch_norm_options_over_several_batches(backend, training, options, row_count):
    head = de.nn.Sequential(*make_block(5, 9, **options), nn.Linear(9, 2, bias=False)).train(
        training
    )
    assert_head_matches_torch(
        backend,
        head,
        3 * row_count,
        call=lambda head, input: [head(batch) for batch in input.chunk(3)],
    )


@pytest.mark.parametrize("frozen_index", [2, 5, 8])
@pytest.mark.parametrize("row_count", [50, CUBLAS_ROWS])
def test_one_frozen_batch_norm(backend, frozen_index, row_count):
    head = de.nn.BatchNormHead(5, [9, 20, 6], 2)
    head[frozen_index].eval()
    assert_head_matches_torch(backend, head, row_count)


@pytest.mark.parametrize("row_count", [300, 3000, 9000])
def test_constant_and_large_mean_columns(backend, row_count):
    head = de.nn.Sequential(*make_block(4, 4))
    with torch.no_grad():
        head[0].weight.copy_(torch.eye(4))
        head[0].bias.zero_()
    input = torch.randn(row_count, 4) * torch.tensor([0, 0.05, 1, 0]) + torch.tensor(
        [7.3, 1e4, 1e6, -1]
    )
    assert_matches_torch(backend, head, input)
    assert not head.to(backend.device)(input.to(backend.device))[:, 0].any()


@MODES
@pytest.mark.parametrize("row_count", [6, CUBLAS_ROWS])
def test_nan_propagates_as_in_torch(backend, training, row_count):
    head, input = de.nn.BatchNormHead(3, [5], 2).train(training), torch.randn(row_count, 3)
    input[2, 1] = torch.nan
    expected = make_unfused_copy(head)(input).isnan()
    assert torch.equal(head.to(backend.device)(input.to(backend.device)).isnan().cpu(), expected)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA streams")
@pytest.mark.parametrize("is_captured", [False, True], ids=["eager", "graph"])
def test_grid_barriers_on_concurrent_streams(is_captured):
    # Each kernel fills the GPU, so two that were partly resident would deadlock.
    heads = [de.nn.BatchNormHead(32, [288], 1, device="cuda") for _ in range(4)]
    input = torch.randn(1024, 32, device="cuda")
    streams = [torch.cuda.Stream() for _ in heads]

    def compute_grad(head):
        return torch.autograd.grad(head(input).square().sum(), head[0].weight)[0]

    def compute_grads_concurrently():
        grads = []
        for head, stream in zip(heads, streams, strict=True):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                grads.append([compute_grad(head) for _ in range(10)][-1])
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)
        return grads

    expected = [compute_grad(head) for head in heads]
    if is_captured:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            actual = compute_grads_concurrently()
        for _ in range(20):
            graph.replay()
    else:
        actual = compute_grads_concurrently()
    assert all(map(torch.equal, actual, expected))
