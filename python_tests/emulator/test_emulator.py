"""The emulator detects missing barriers, divergence and invalid launch configurations."""

import ctypes
import re

import pytest
import torch

from ..backends import EMULATED, load_emulator

pytestmark = pytest.mark.emulated


@pytest.fixture(params=EMULATED, ids=lambda backend: backend.name)
def launch_kernel(request):
    def launch(
        kernel_index=0,
        has_barrier=True,
        grid_y=1,
        thread_count=64,
        shared_bytes=264,
        cluster_size=1,
    ):
        values = torch.zeros(64)
        function = load_emulator().deepembed_emulator_launch_test_kernel
        function.restype = ctypes.c_char_p
        pointer = ctypes.c_void_p(values.data_ptr())
        error = function(
            kernel_index, has_barrier, grid_y, thread_count, shared_bytes, cluster_size, pointer
        )
        return error.decode(), values

    launch.compute_capability = request.param.compute_capability
    with request.param.activate():
        yield launch


def test_missing_barrier_reads_nan(launch_kernel):
    assert launch_kernel()[1].tolist() == list(range(63, -1, -1))
    assert launch_kernel(has_barrier=False)[1].isnan().any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel_index": 1}, "divergent block barrier"),
        ({"kernel_index": 2}, "divergent block barrier"),
        ({"kernel_index": 3}, "divergent warp barrier"),
        ({"grid_y": 65_536}, "grid size"),
        ({"thread_count": 1025}, "block size"),
        ({"shared_bytes": 48 * 1024 + 1}, "shared memory"),
    ],
)
def test_invalid_launch_returns_error_and_next_launch_succeeds(launch_kernel, options, message):
    assert message in launch_kernel(**options)[0]
    error, values = launch_kernel()
    assert not error and values[0] == 63


@pytest.mark.parametrize(
    ("options", "min_capability"),
    [({"kernel_index": 4}, 80), ({"kernel_index": 5, "cluster_size": 2}, 90)],
    ids=["cp.async", "st.async"],
)
def test_asynchronous_copy_completes_only_at_its_wait(launch_kernel, options, min_capability):
    error, values = launch_kernel(**options)
    if launch_kernel.compute_capability < min_capability:
        assert "compute capability lacks" in error or "cluster size" in error
    else:
        assert not error and values.tolist() == list(range(64))
        assert launch_kernel(has_barrier=False, **options)[1].isnan().all()


@pytest.mark.parametrize(
    ("kernel_index", "message"), [(6, "divergent|deadlock"), (7, "not be running")]
)
def test_invalid_cluster_access_returns_error(launch_kernel, kernel_index, message):
    expected = message if launch_kernel.compute_capability >= 90 else "cluster size"
    assert re.search(expected, launch_kernel(kernel_index=kernel_index, cluster_size=2)[0])
