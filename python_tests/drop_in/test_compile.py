from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import deepembed_ext as de

from ..helpers import make_random_cats
from ..raw_calls import make_raw_calls, skip_without_kernel
from .cases import MODELS, build_case, each_device, each_model, resize_inputs, run_training_pass


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def profile_kernel_names(module, inputs, call=None):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run_training_pass(module, inputs, call)
    return {event.name for event in profile.events() if event.name.startswith("deepembed_ext::")}


def assert_compiles(module, inputs, backend="aot_eager", **options):
    module_copy = deepcopy(module)
    compiled = torch.compile(module_copy, backend=backend, **{"fullgraph": True, **options})
    for seed in (1, 2):
        assert_close(
            run_training_pass(module_copy, inputs, compiled, seed),
            run_training_pass(module, inputs, seed=seed),
        )
    return module_copy, compiled


@each_device
@each_model
def test_static_shapes_run_the_same_kernels(device, make_case):
    module, inputs = build_case(make_case, device, 0.3)
    module_copy, compiled = assert_compiles(module, inputs, dynamic=False)
    assert (
        profile_kernel_names(module_copy, inputs, compiled)
        == profile_kernel_names(module, inputs)
        != set()
    )
    with torch.no_grad():
        assert_close(compiled.eval()(*inputs), module.eval()(*inputs))


@each_device
@each_model
def test_one_dynamic_graph_handles_every_size(device, make_case):
    module, inputs = build_case(make_case, device, 0.3)
    module_copy, compiled = assert_compiles(module, resize_inputs(inputs, 41, 13), dynamic=True)
    inputs = resize_inputs(inputs, 67, 8)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(
            run_training_pass(module_copy, inputs, compiled), run_training_pass(module, inputs)
        )


@pytest.mark.slow
@each_device
def test_inductor(device):
    with torch._inductor.config.patch(fallback_random=True):  # the same seeds as in eager mode
        assert_compiles(
            *build_case(MODELS["series network"], device, 0.3), "inductor", dynamic=True
        )


@pytest.mark.slow
@each_device
def test_backward_uses_the_forward_mask_under_inductor(device):
    module = de.nn.MultiEmbedding([200], 4, dropout=0.5, device=device)
    compiled, masks = torch.compile(module, fullgraph=True), []
    for _ in range(2):
        output = compiled(torch.arange(200, device=device)[:, None])
        masks.append(output != 0)
        assert_close(torch.autograd.grad(output.sum(), module.parameters())[0], 2.0 * masks[-1])
    assert not torch.equal(*masks)


@each_device
def test_buffers_update_without_gradients(device):
    module, inputs = build_case(MODELS["head"], device)
    module_copy = deepcopy(module)
    with torch.no_grad():
        torch.compile(module_copy, backend="aot_eager", fullgraph=True)(*inputs)
        module(*inputs)
    assert module_copy[2].num_batches_tracked == 1
    assert_close(module_copy.state_dict(), module.state_dict())


def _make_partly_frozen_embedding():
    module = de.nn.MultiEmbedding([5, 6, 7], padding_idx=[0, None, None])
    module.tables[1].requires_grad_(False)
    return module, [make_random_cats([5, 6, 7], 20)]


def _make_minimal_head():
    norm = nn.BatchNorm1d(5, momentum=None, affine=False)
    layers = nn.Linear(3, 5, bias=False), nn.ReLU(), norm, nn.Tanh()
    return de.nn.Sequential(*layers), [torch.randn(20, 3)]


def _make_network_with_lengths():
    inputs = [make_random_cats([5], 20, 4), torch.randn(20, 4, 2), torch.randint(1, 5, (20,))]
    return de.DeepEmbeddedLSTM([5], 2, cell="gru"), inputs


OPTIONS = {
    "padding and frozen tables": _make_partly_frozen_embedding,
    "minimal head": _make_minimal_head,
    "lengths": _make_network_with_lengths,
    "bidirectional with a state": lambda: (
        de.nn.GRU(3, 4, bias=False, bidirectional=True),
        [torch.randn(5, 6, 3), torch.randn(2, 6, 4)],
    ),
    "fused later": lambda: (de.fuse(nn.LSTM(3, 4)), [torch.randn(5, 3)]),
}


@each_device
@pytest.mark.parametrize("make_case", OPTIONS.values(), ids=OPTIONS)
def test_options(device, make_case):
    assert_compiles(*build_case(lambda _: make_case(), device))


def test_a_layer_without_a_kernel_runs_across_a_graph_break(fallbacks):
    assert_compiles(de.nn.LSTM(3, 4, proj_size=2), [torch.randn(2, 5, 3)], fullgraph=False)


class PackedInputModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = de.nn.LSTM(3, 4)

    def forward(self, input):
        return self.layer(pack_padded_sequence(input, [2, 5, 1], enforce_sorted=False))[0].data


@each_device
def test_packed_input_runs_across_graph_breaks(device):
    assert_compiles(
        PackedInputModel().to(device), [torch.randn(5, 3, 3, device=device)], fullgraph=False
    )


@each_device
def test_sparse_tables_run_across_graph_breaks(device):
    module = de.nn.MultiEmbedding([9, 4], sparse=[True, False], device=device)
    assert_compiles(module, [make_random_cats([9, 4], 12).to(device)], fullgraph=False)


@each_device
@pytest.mark.parametrize("name", make_raw_calls("cpu"))
def test_opcheck(device, name):
    skip_without_kernel(name, device != "cpu")
    op, arguments = getattr(torch.ops.deepembed_ext, name).default, make_raw_calls(device)[name]
    names = [argument.name for argument in op._schema.arguments]
    if "save" in names:
        # The saved tensor has uninitialized padding, so only its shape can be compared.
        checks = ("test_schema", "test_autograd_registration", "test_faketensor")
        torch.library.opcheck(op, tuple(arguments), test_utils=checks)
        arguments[names.index("save")] = False
    torch.library.opcheck(op, tuple(arguments))
