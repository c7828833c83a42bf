"""The raw embedding ops on each side of every threshold in csrc/cuda/embedding_thresholds.h.

The values are small integers and the dropout scale is 2, so every sum is exact in any order.
"""

import pytest
import torch

from deepembed_ext import reference
from deepembed_ext.ops import native

from ..backends import EMULATED, GPUS
from ..helpers import SEED, make_backend_fixture, make_random_cats

backend = make_backend_fixture([*EMULATED, *GPUS])
gpu_backend = make_backend_fixture(GPUS)

DROPOUT = 0.5
SORTED_ROWS = 8193  # the smallest batch for which every large table is sorted
HALF_DTYPES = [torch.float16, torch.bfloat16]


def make_integers(backend, *shape, dtype=torch.float32, offset=0):
    """Random small integers that start `offset` elements past an aligned address."""
    values = torch.randint(-4, 5, (torch.Size(shape).numel() + offset,), dtype=torch.int8)
    return values.to(backend.device, dtype)[offset:].view(shape)


def make_skewed_cats(cardinalities, row_count, dtype=torch.int64):
    """Runs of equal indices of many lengths, and each table's first and last rows."""
    cats = make_random_cats(cardinalities, row_count, dtype=dtype)
    last_indices = torch.tensor(cardinalities, dtype=dtype) - 1
    cats[::2] //= 97
    cats[::3], cats[1::7], cats[2::50] = 0, last_indices // 2, last_indices
    return cats


def assert_exact_forward(backend, cardinalities, widths, row_count, numeric_width=0, **options):
    cats = make_random_cats(cardinalities, row_count)
    shapes = [*zip(cardinalities, widths, strict=True), (row_count, numeric_width)]
    *tables, nums = (make_integers(backend, *shape, **options) for shape in shapes)
    actual = native.kernels.embedding_forward(
        cats.to(backend.device), nums, tables, SEED.to(backend.device), DROPOUT
    )
    expected = reference.embedding(
        cats, nums.cpu(), [table.cpu() for table in tables], SEED, DROPOUT
    )
    assert torch.equal(backend.check_data_errors(actual).cpu(), expected)


def run_backward(backend, grad_output, cats, cardinalities, widths, needs_grad=None):
    return native.kernels.embedding_backward(
        grad_output,
        cats.to(backend.device),
        cardinalities,
        widths,
        needs_grad or [True] * len(widths),
        SEED.to(backend.device),
        DROPOUT,
    )


def compute_expected_grads(grad_output, cats, cardinalities, widths):
    """Omits the lookups whose index is out of range."""
    columns = grad_output[:, : sum(widths)].cpu().float().split(widths, 1)
    for table_index, (cardinality, grad) in enumerate(zip(cardinalities, columns, strict=True)):
        indices = cats[:, table_index]
        is_valid = (indices >= 0) & (indices < cardinality)
        grad = reference.dropout(grad.contiguous(), DROPOUT, SEED, table_index)
        sums = torch.zeros(cardinality, grad.shape[1])
        yield sums.index_add_(0, indices[is_valid], grad[is_valid]).to(grad_output.dtype)


def assert_exact_backward(
    backend,
    cardinalities,
    widths,
    row_count,
    numeric_width=0,
    needs_grad=None,
    cats=None,
    **options,
):
    cats = make_skewed_cats(cardinalities, row_count) if cats is None else cats
    grad_output = make_integers(backend, row_count, sum(widths) + numeric_width, **options)
    arguments = grad_output, cats, cardinalities, widths
    actual = backend.check_data_errors(run_backward(backend, *arguments, needs_grad))
    for table_index, expected in enumerate(compute_expected_grads(*arguments)):
        if needs_grad is None or needs_grad[table_index]:
            assert torch.equal(actual[table_index].cpu(), expected), table_index
        else:
            assert actual[table_index].numel() == 0


@pytest.mark.parametrize("row_count", [4096, 4097])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_forward_at_the_single_row_limit(backend, row_count, dtype):
    assert_exact_forward(backend, [50, 7], [96, 24], row_count, 8, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("widths", "numeric_width", "offset"), [([64, 8], 0, 1), ([64, 8], 1, 0), ([3, 62, 12], 3, 0)]
)
def test_large_forward_at_any_alignment(backend, widths, numeric_width, offset, dtype):
    cardinalities = [9] * len(widths)
    assert_exact_forward(
        backend, cardinalities, widths, 7302, numeric_width, dtype=dtype, offset=offset
    )


@pytest.mark.parametrize("table_count", [95, 96, 97])
def test_forward_at_the_table_limit_of_a_launch(backend, table_count):
    assert_exact_forward(backend, [3] * table_count, [5] * table_count, 4, 2)


# The slice capacity is 2,044 vectors with 64 KB of shared memory, and otherwise 4,096.
@pytest.mark.parametrize("cardinality", [2044, 2045, 4096, 4097])
@pytest.mark.parametrize("row_count", [SORTED_ROWS - 1, SORTED_ROWS])
def test_backward_at_the_slice_capacity(backend, cardinality, row_count):
    assert_exact_backward(backend, [cardinality], [3], row_count)


@pytest.mark.parametrize(
    ("slice_count", "width", "row_count"),
    [
        (513, 1, 8176),
        (513, 1, 8177),
        (4097, 2, 1024),
        (4097, 2, 1025),
        (4096, 1, 5),
        (4097, 1, 0),
        (4097, 1, 5),
        (4097, 1, 100),
    ],
)
def test_backward_at_the_scan_limits(backend, slice_count, width, row_count):
    if backend in EMULATED[1:]:
        pytest.skip("slow, and the slice count assumes an H100")
    assert_exact_backward(backend, [4096 * slice_count], [width], row_count)


@pytest.mark.parametrize("row_count", [0, 1, 512, 513, 1024, 1025, 2048, 2049, 70_000])
def test_backward_at_the_tile_and_split_limits(backend, row_count):
    assert_exact_backward(backend, [2, 300], [2, 6], row_count, 1)


@pytest.mark.parametrize("row_count", [16, 17, 128, 129, 256, 257, 2048, 2049])
def test_backward_with_every_slice_width(backend, row_count):
    assert_exact_backward(backend, [3, 2100], [133, 70], row_count, 1)


@pytest.mark.parametrize("row_count", [700, 3000, SORTED_ROWS])
@pytest.mark.parametrize("dtype", [torch.float32, *HALF_DTYPES], ids=str)
@pytest.mark.parametrize(("numeric_width", "offset"), [(0, 0), (0, 1), (1, 0)])
def test_backward_with_mixed_tables(backend, row_count, dtype, numeric_width, offset):
    cardinalities, widths = [5000, 4200, 3, 6001, 9000, 40], [8, 1, 3, 7, 4, 5]
    assert_exact_backward(
        backend,
        cardinalities,
        widths,
        row_count,
        numeric_width,
        needs_grad=[True, True, True, True, False, True],
        cats=make_skewed_cats(cardinalities, row_count, torch.int32),
        dtype=dtype,
        offset=offset,
    )


# The largest chunks take 3 levels up to 65,536 rows.
@pytest.mark.parametrize("row_count", [3000, 65_536, 65_537])
@pytest.mark.parametrize("distinct_count", [1, 2, 100, 70_000])
def test_backward_with_runs_of_any_length(backend, row_count, distinct_count):
    cats = 69_999 - torch.randperm(row_count)[:, None] % distinct_count
    assert_exact_backward(backend, [70_000], [2], row_count, cats=cats)


@pytest.mark.parametrize(
    ("cardinality", "table_count", "row_count"),
    [(5, 48, 9), (5, 49, 9), (4097, 57, SORTED_ROWS), (4097, 161, SORTED_ROWS)],
)
def test_backward_at_the_table_limits(backend, cardinality, table_count, row_count):
    assert_exact_backward(backend, [cardinality] * table_count, [1] * table_count, row_count)


# In the emulator a sort takes 2**20 keys, of which each table adds one, and 2**17 entries.
@pytest.mark.parametrize(
    ("cardinalities", "row_count"),
    [
        ([2**20 - 1], SORTED_ROWS),
        ([2**20], SORTED_ROWS),
        ([2**19, 2**19 - 2], SORTED_ROWS),
        ([2**19, 2**19 - 1, 2**21 + 5], SORTED_ROWS),
        ([5000, 5000], 2**16),
        ([5000, 5000], 2**16 + 1),
        ([5000], 2**17 + 1),
        ([5000, 2**20], 2**17 + 900),
    ],
)
def test_backward_split_into_several_sorts(backend, cardinalities, row_count):
    assert_exact_backward(backend, cardinalities, [1] * len(cardinalities), row_count)


@pytest.mark.parametrize("row_count", [100, SORTED_ROWS])
def test_backward_with_more_than_32_bits_of_keys(gpu_backend, row_count):
    cardinalities = [2**31 + 5, 2**32 + 5]
    if torch.cuda.mem_get_info()[0] < 8 * sum(cardinalities):
        pytest.skip("needs 52 GB of free GPU memory")
    cats = make_skewed_cats(cardinalities, row_count)
    grad_output = make_integers(gpu_backend, row_count, 2, dtype=torch.float16)
    actual = gpu_backend.check_data_errors(
        run_backward(gpu_backend, grad_output, cats, cardinalities, [1, 1])
    )
    unique_indices, ranks = cats.unique(return_inverse=True)
    expected = compute_expected_grads(grad_output, ranks, [len(unique_indices)] * 2, [1, 1])
    for grad, sums in zip(actual, expected, strict=True):
        in_table = unique_indices < len(grad)
        assert torch.equal(grad[unique_indices[in_table]].cpu(), sums[in_table])
        grad[unique_indices[in_table]] = 0
        assert not grad.any()


@pytest.mark.parametrize("index", [-1, 5000, 5001, 2**32, -(2**63)])
@pytest.mark.parametrize("row_count", [100, SORTED_ROWS])
def test_bad_index_changes_no_gradient(backend, index, row_count):
    cardinalities, widths = [5000] * 3, [2] * 3
    cats = make_skewed_cats(cardinalities, row_count)
    cats[::5, 1] = index
    arguments = make_integers(backend, row_count, 6), cats, cardinalities, widths
    actual = run_backward(backend, *arguments)
    with pytest.raises(IndexError, match=f"column 1 holds index {index}, .* backward pass"):
        backend.check_data_errors(actual)
    for grad, expected in zip(actual, compute_expected_grads(*arguments), strict=True):
        assert torch.equal(grad.cpu(), expected)


@pytest.mark.parametrize("row_count", [3000, SORTED_ROWS])
def test_backward_is_bit_identical_at_any_alignment(backend, row_count):
    cardinalities, widths = [3, 5000], [4, 8]
    cats = make_skewed_cats(cardinalities, row_count)
    unaligned = torch.randn(row_count * 12 + 1, device=backend.device)[1:].view(row_count, 12)
    first, second = (
        run_backward(backend, grad_output, cats, cardinalities, widths)
        for grad_output in (unaligned, unaligned.clone())
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_backward_on_parallel_streams_of_a_graph(gpu_backend):
    cardinalities, widths = [2, 1115, 5000], [2, 6, 4]
    cats, seed = make_skewed_cats(cardinalities, 40_000).cuda(), SEED.cuda()
    grad_outputs = [torch.randn(40_000, 12, device="cuda") for _ in range(8)]

    def compute_grads(grad_output):
        return native.kernels.embedding_backward(
            grad_output, cats, cardinalities, widths, [True] * 3, seed, DROPOUT
        )

    expected, actual = [compute_grads(grad_output) for grad_output in grad_outputs], []
    graph, streams = torch.cuda.CUDAGraph(), [torch.cuda.Stream() for _ in grad_outputs]
    with torch.cuda.graph(graph):
        for stream, grad_output in zip(streams, grad_outputs, strict=True):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                actual.append(compute_grads(grad_output))
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)
    for _ in range(20):
        graph.replay()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
