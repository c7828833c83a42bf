from copy import deepcopy

import onnx
import pytest
import torch
from torch.testing import assert_close

import deepembed_ext as de

from ..helpers import make_random_cats, randomize_norms

NETWORKS = {
    "table": lambda: de.DeepEmbeddedDNN([9, 4], 2),
    "table without categories": lambda: de.DeepEmbeddedDNN([], 3, layers=0),
    "lstm": lambda: de.DeepEmbeddedLSTM([9, 4], 2, lstm_layers=2, out_features=3),
    "gru without numbers": lambda: de.DeepEmbeddedLSTM([9], 0, lstm_layers=2, cell="gru"),
    "convolutional": lambda: de.DeepEmbeddedCNN([9, 4], 2),
    "unfused in float64": lambda: de.unfuse(de.DeepEmbeddedLSTM([], 2)).double(),
}


@pytest.mark.parametrize("make_network", NETWORKS.values(), ids=NETWORKS)
def test_onnx_runtime_agrees_at_any_size(make_network, tmp_path, capfd, recwarn):
    net, path = randomize_norms(make_network()), tmp_path / "net.onnx"
    net.embedding.eval()
    state, module_states = (
        deepcopy(net.state_dict()),
        [(type(module), module.training) for module in net.modules()],
    )
    de.export_onnx(net, path)

    assert capfd.readouterr() == ("", "") and not recwarn.list
    assert list(tmp_path.iterdir()) == [path]
    assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert [(type(module), module.training) for module in net.modules()] == module_states
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert b".py" not in path.read_bytes(), "the file names the exporting machine's sources"

    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(path.read_bytes())
    for sizes in ((1, 1), (7, 19)):
        shape = sizes[: len(net.input_axes)]
        cats = make_random_cats(net.embedding.cardinalities, *shape)
        nums = torch.randn(*shape, net.n_numeric)
        onnx_inputs = {
            name: tensor.numpy()
            for name, tensor in (("cats", cats), ("nums", nums))
            if tensor.numel()
        }
        (output,) = session.run(["output"], onnx_inputs)
        assert_close(torch.from_numpy(output), net.float().eval()(cats, nums))
    assert not capfd.readouterr().err


def test_other_models_raise_type_error(tmp_path):
    with pytest.raises(TypeError, match="not a Linear"):
        de.export_onnx(torch.nn.Linear(2, 2), tmp_path / "net.onnx")


def test_a_missing_extra_raises_import_error(tmp_path, monkeypatch):
    monkeypatch.setattr("deepembed_ext.onnx_export.find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"pip install onnx onnxscript"):
        de.export_onnx(NETWORKS["table"](), tmp_path / "net.onnx")
