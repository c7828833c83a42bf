"""Which kernel a recurrent layer runs on a GPU, or whether it runs cuDNN."""

from collections import defaultdict
from itertools import product
from unittest import mock

import pytest
import torch

import deepembed_ext as de
from deepembed_ext import reference
from deepembed_ext.fusion import make_unfused_copy
from deepembed_ext.ops import fake, native
from deepembed_ext.ops import recurrent_dispatch as dispatch
from deepembed_ext.ops.recurrent_dispatch import CANDIDATES, FMA

from ..backends import GPUS, TF32_BACKENDS
from ..helpers import make_backend_fixture

backend = make_backend_fixture(TF32_BACKENDS)


def select_for_layer(
    hidden_size,
    shape=(28, 64, 8),
    capability=90,
    cell_type=reference.LSTM,
    dtype=torch.float32,
    **options,
):
    with mock.patch.object(native, "get_compute_capability", lambda _: capability):
        input = torch.empty(shape, device="meta")
        return dispatch.select_kernels(
            input, hidden_size, cell_type, dtype, batch_first=False, **options
        )


def replace_table(row):
    return mock.patch.object(dispatch, "_load_table", return_value=defaultdict(lambda: row))


@pytest.mark.parametrize("capability", [75, 80, 90])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_selection_supports_the_layer_and_the_gpu(capability, dtype):
    grid = product(
        [reference.LSTM, reference.GRU],
        [1, 32, 33, 64, 65, 96, 97, 128, 129, 161, 256, 257],
        product([1, 3, 9, 1000], [*dispatch.BATCH_SIZES, 10**6], [1, 33, 65]),
        [True, False],
    )
    for cell_type, hidden_size, shape, is_training in grid:
        with torch.set_grad_enabled(is_training):
            candidate, prefers_cudnn = select_for_layer(
                hidden_size, shape, capability, cell_type, dtype
            )
        assert candidate.min_capability <= capability
        assert prefers_cudnn or hidden_size <= 256
        for padded_hidden_size, is_fused, _ in filter(None, candidate[:2]):
            assert hidden_size <= padded_hidden_size and (
                not is_fused or shape[2] <= padded_hidden_size
            )


def test_a_size_rounds_up_to_the_next_grid_point():
    with replace_table(["128", "128_cluster2", "cudnn>128", "128", "128", "128_cluster4"]):
        assert select_for_layer(128, (5, 4, 8)) == (CANDIDATES["128"], False)
        assert select_for_layer(128, (5, 5, 8)) == (CANDIDATES["128_cluster2"], False)
        assert select_for_layer(128, (5, 5, 8), capability=80) == (CANDIDATES["128"], False)
        assert select_for_layer(128, (5, 65, 8)) == (CANDIDATES["128"], True)
        assert select_for_layer(128, (5, 10**6, 8)) == (CANDIDATES["128_cluster4"], False)
        with dispatch.force_kernels():
            assert select_for_layer(128, (5, 65, 8)) == (CANDIDATES["128"], False)


def test_cudnn_is_not_selected_where_it_would_change_more_than_speed():
    with replace_table(["cudnn>32_fused"] * len(dispatch.BATCH_SIZES)):
        assert select_for_layer(32).prefers_cudnn
        assert not select_for_layer(32, has_dropout=True).prefers_cudnn
        assert not select_for_layer(32, dtype=torch.bfloat16).prefers_cudnn
        with torch.backends.cudnn.flags(enabled=False):
            assert not select_for_layer(32).prefers_cudnn


def test_float32_follows_the_tf32_setting_of_cudnn(monkeypatch):
    assert select_for_layer(32).candidate == CANDIDATES["32_fused"]
    for enabled, allow_tf32 in ((True, False), (False, True)):
        with torch.backends.cudnn.flags(enabled=enabled, allow_tf32=allow_tf32):
            assert select_for_layer(32).candidate == FMA
            assert select_for_layer(32, dtype=torch.float16).candidate == CANDIDATES["32_fused"]
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert select_for_layer(32).candidate == FMA


def test_the_table_is_first_read_by_a_gpu_selection():
    dispatch._load_table.cache_clear()
    de.nn.LSTM(3, 4)(torch.randn(5, 2, 3))
    assert dispatch._load_table.cache_info().currsize == 0
    select_for_layer(32)
    assert dispatch._load_table.cache_info().currsize == 1


def test_relu_cells_and_empty_batches_run_the_float32_kernels():
    assert select_for_layer(32, cell_type=reference.RELU_LSTM).candidate == FMA
    assert select_for_layer(32, (28, 0, 8)).candidate == FMA


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_tensor_cores_compile_into_one_graph(backend, dynamic):
    torch.compiler.reset()
    dispatch._load_table.cache_clear()  # so that the table is first read during tracing
    with torch.library._scoped_library("deepembed_emulated", "FRAGMENT") as lib:
        if backend.device == "cpu":
            for function in (fake.recurrent_forward, fake.recurrent_backward):
                name = f"deepembed_emulated::{function.__name__}"
                torch.library.register_fake(name, function, lib=lib)
        module = de.nn.LSTM(5, 20, batch_first=True).to(backend.device)
        compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=dynamic)
        for batch_size in (3, 70):
            input = torch.randn(batch_size, 9, 5, device=backend.device)
            results = [
                torch.autograd.grad(call(input)[0].sum(), list(module.parameters()))
                for call in (compiled, module)
            ]
            torch.testing.assert_close(*results, rtol=0, atol=0)
        weights = [parameter.detach() for parameter in module.parameters()]
        options = reference.LSTM, True, False, False, True, CANDIDATES["32_fused"].forward
        arguments = input, None, None, None, *weights, *options
        ops = torch.ops.deepembed_emulated if backend.device == "cpu" else torch.ops.deepembed_ext
        op = ops.recurrent_forward.default
        torch.library.opcheck(op, arguments, test_utils="test_faketensor")


@pytest.mark.cuda
@pytest.mark.skipif(not GPUS, reason="cuDNN needs a GPU")
@pytest.mark.parametrize("layer_class", [de.nn.LSTM, de.nn.GRU])
def test_backward_in_eval_mode_on_cudnn(layer_class):
    module, input = layer_class(5, 300, 2, dropout=0.5).eval(), torch.randn(4, 3, 5)
    unfused_module = make_unfused_copy(module).double()
    unfused_module(input.double())[0].sum().backward()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        module.cuda()(input.cuda())[0].sum().backward()
    assert not module.training and module.dropout == 0.5
    for actual, expected in zip(module.parameters(), unfused_module.parameters(), strict=True):
        torch.testing.assert_close(actual.grad.cpu(), expected.grad.float(), rtol=1e-4, atol=1e-4)
