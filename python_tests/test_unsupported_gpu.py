"""A mock host with two GPUs, where the CUDA library has code only for GPU 0."""

import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import deepembed_ext as de
from deepembed_ext.ops import dispatch, native

from .helpers import make_random_cats

SUPPORTED, UNSUPPORTED = torch.device("cuda:0"), torch.device("cuda:1")
WARNING = (
    r"plain PyTorch .* for 90, .* GPU 1 \(Tesla P100, compute capability 6.0\): no kernel image"
)


@pytest.fixture
def host(monkeypatch, fallbacks):
    host = SimpleNamespace(current_index=0)
    host.probe = mock.Mock(side_effect=lambda _: b"no kernel image" if host.current_index else None)

    @contextmanager
    def select_gpu(index):
        previous_index, host.current_index = host.current_index, index
        yield
        host.current_index = previous_index

    cuda = SimpleNamespace(
        OutOfMemoryError=torch.cuda.OutOfMemoryError,
        is_available=lambda: True,
        device=select_gpu,
        current_device=lambda: host.current_index,
        get_device_name=lambda index: "Tesla P100",
        get_device_capability=lambda index: (6, 0),
    )
    library = SimpleNamespace(deepembed_cuda_probe_device=host.probe)
    monkeypatch.setattr(native, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(native, "ctypes", mock.Mock(CDLL=lambda path: library))
    monkeypatch.setattr(native, "cuda_status", "CUDA 13.0 for 90")
    monkeypatch.setitem(native.devices, "cuda", native.CUDA_KERNELS)
    native._probe_gpu.cache_clear()
    dispatch._warn_once_about_cuda.cache_clear()
    yield host
    native._probe_gpu.cache_clear()


def make_weight(device):
    return SimpleNamespace(is_cpu=False, is_cuda=True, device=device, dtype=torch.float32)


def test_each_gpu_is_probed_once_and_the_unsupported_one_warns_once(host):
    with pytest.warns(UserWarning, match=WARNING) as caught:
        for _ in range(3):
            assert dispatch.has_kernel(make_weight(SUPPORTED))
            assert not dispatch.has_kernel(make_weight(UNSUPPORTED))
    assert len(caught) == 1
    assert host.probe.call_count == 2


def test_a_device_without_an_index_is_the_current_gpu(host):
    assert native.is_gpu(torch.device("cuda"))
    host.current_index = 1
    assert not native.is_gpu(torch.device("cuda"))
    assert native.is_gpu(SUPPORTED) and not native.is_gpu(UNSUPPORTED)


def test_a_probe_that_ran_out_of_memory_is_repeated(host):
    host.probe.side_effect = [b"out of memory", None]
    with pytest.raises(torch.cuda.OutOfMemoryError, match="GPU 0"):
        native.is_gpu(SUPPORTED)
    assert native.is_gpu(SUPPORTED)


def test_strict_mode_raises(host, monkeypatch):
    monkeypatch.setenv("DEEPEMBED_STRICT", "1")
    with pytest.raises(RuntimeError, match="forbids a fallback"):
        dispatch.has_kernel(make_weight(UNSUPPORTED))


def test_no_op_is_called_to_raise_data_errors(host, monkeypatch):
    monkeypatch.setattr(native, "kernels", mock.Mock())
    native.raise_data_errors(UNSUPPORTED)
    assert native.kernels.mock_calls == []


def test_compiled_code_decides_for_each_gpu_without_a_graph_break(host):
    torch.compiler.reset()

    @torch.compile(backend="eager", fullgraph=True)
    def select_branch(input, weight):
        return input + dispatch.has_kernel(weight)

    assert select_branch(torch.zeros(()), make_weight(SUPPORTED)) == 1
    with pytest.warns(UserWarning, match=WARNING):
        assert select_branch(torch.zeros(()), make_weight(UNSUPPORTED)) == 0


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.filterwarnings("ignore:deepembed_ext runs plain PyTorch")
def test_fit_and_compile_call_no_kernel_on_a_real_gpu(fallbacks, monkeypatch):
    monkeypatch.setattr(native, "_probe_gpu", lambda index: "unsupported")
    monkeypatch.setattr(native, "kernels", None)
    net = de.DeepEmbeddedLSTM([5], 1, hidden=8, dropout=0)
    cats, nums = make_random_cats([5], 64, 3), torch.randn(64, 3, 1)
    losses = de.fit(net, (cats, nums), nums[:, -1, 0], epochs=20, lr=0.02, device="cuda").step_loss
    assert losses[-1] < losses[0] / 2
    torch.compiler.reset()
    inputs = cats.cuda(), nums.cuda()
    compiled = torch.compile(net.cuda().eval(), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), net(*inputs))


def test_import_does_not_initialize_cuda():
    script = (
        "import torch; from deepembed_ext.ops import native; "
        "assert not torch.cuda.is_initialized() and not native._probe_gpu.cache_info().misses"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
