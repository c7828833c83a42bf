"""The patches that the package applies to Dynamo and to torch.export."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import deepembed_ext as de
from deepembed_ext._utils.torch_internals import keep_rnn_length_symbolic


@pytest.mark.slow
@pytest.mark.parametrize("first_import", ["torch", "torch._dynamo"])
def test_dynamo_patch_applies_only_to_fused_layers_in_either_import_order(first_import):
    script = f"""
import sys, {first_import}, deepembed_ext.nn

def has_import_hook():
    return any(type(finder).__module__.startswith("deepembed_ext") for finder in sys.meta_path)

assert ("torch._dynamo" in sys.modules) == {first_import != "torch"}
assert has_import_hook() == {first_import == "torch"}
for layer in (deepembed_ext.nn.GRU(2, 3), torch.nn.GRU(2, 3)):
    try:
        torch.compile(lambda x: layer(x), backend="eager", fullgraph=True)(torch.ones(4, 2))
        print("traced")
    except torch._dynamo.exc.Unsupported:
        print("unsupported")
assert not has_import_hook()
assert torch.compile(lambda x: x + 1, backend="deepembed")(torch.ones(1)) == 2
"""
    root = Path(de.__file__).parent.parent
    stdout = subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True)
    assert stdout.split() == ["traced", "unsupported"]


@pytest.mark.parametrize("layer_class", [torch.nn.LSTM, torch.nn.GRU])
def test_export_patch_keeps_the_step_count_symbolic_and_is_reverted(layer_class):
    layer = layer_class(3, 4)
    op = getattr(torch.ops.aten, layer.mode.lower()).input
    original_state = dict(op.py_kernels), torch._decomp.decomposition_table[op]
    dynamic_shapes = [{0: torch.export.Dim("steps", max=100)}]
    with keep_rnn_length_symbolic():
        program = torch.export.export(layer, (torch.randn(5, 2, 3),), dynamic_shapes=dynamic_shapes)
    assert (op.py_kernels, torch._decomp.decomposition_table[op]) == original_state
    assert isinstance(program.graph.output_node().args[0][0].meta["val"].shape[0], torch.SymInt)
    input = torch.randn(9, 2, 3)
    assert_close(program.module()(input), layer(input))
