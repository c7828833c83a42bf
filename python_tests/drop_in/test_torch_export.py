import io

import pytest
import torch
from torch.testing import assert_close

import deepembed_ext as de

from .cases import MODELS, build_case, each_device, each_model, resize_inputs

AXES = {0: torch.export.Dim("batch"), 1: torch.export.Dim("steps", max=10_000)}


def export_and_reload(module, inputs, axis_count=2, **options):
    """Exports `module` with its first `axis_count` axes dynamic, then saves and reloads it."""
    shapes = [
        {axis: AXES[axis] for axis in range(min(axis_count, max(x.dim() - 1, 1)))} for x in inputs
    ]
    program = torch.export.export(module, tuple(inputs), dynamic_shapes=shapes, **options)
    assert "deepembed_ext" not in program.graph_module.code
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue()))


@each_device
@each_model
def test_runs_at_other_sizes(device, make_case):
    module, inputs = build_case(make_case, device, 0.3)
    program = export_and_reload(module.eval(), inputs).module()
    for sizes in ((1, 1), (17, 11)):
        inputs = resize_inputs(inputs, *sizes)
        with torch.backends.cudnn.flags(allow_tf32=False):
            assert_close(program(*inputs), module(*inputs))


def test_training_mode_updates_the_buffers():
    module, inputs = build_case(MODELS["table network"], "cpu")
    program, inputs = export_and_reload(module, inputs).module(), resize_inputs(inputs, 33, 0)
    assert_close(program(*inputs), module(*inputs))
    assert_close(dict(program.named_buffers()), dict(module.named_buffers()))


def test_results_keep_their_shapes_with_every_option(fallbacks):
    module = de.nn.LSTM(3, 6, 2, bidirectional=True, proj_size=4)
    program = export_and_reload(module, [torch.randn(5, 7, 3)])
    shapes = [node.meta["val"].shape for node in program.graph.output_node().args[0]]
    assert [shape[2] for shape in shapes] == [8, 4, 6]
    assert isinstance(shapes[0][0], torch.SymInt) and shapes[1][0] == shapes[2][0] == 4
    input = torch.randn(9, 2, 3)
    assert_close(program.module()(input), module(input))


@pytest.mark.parametrize("strict", [False, True])
def test_decomposing_keeps_the_values(strict):
    module, inputs = build_case(MODELS["gru"], "cpu")
    program = export_and_reload(
        module.eval(), inputs, axis_count=1, strict=strict
    ).run_decompositions()
    inputs = resize_inputs(inputs, 7, inputs[0].shape[1])
    assert_close(program.module()(*inputs), module(*inputs))


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_lengths_and_relu_are_unrolled_for_any_batch(activation):
    module, inputs = build_case(MODELS["series network"], "cpu")
    module.recurrent.activation = activation
    program = export_and_reload(
        module.eval(), [*inputs, torch.full((30,), 4)], axis_count=1
    ).module()
    inputs = [*resize_inputs(inputs, 3, 4), torch.tensor([2, 4, 1])]
    assert_close(program(*inputs), module(*inputs))
