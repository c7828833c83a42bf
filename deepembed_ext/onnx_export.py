"""Exports a network to an ONNX file."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from importlib.util import find_spec

import torch
from torch import Tensor

from ._utils.atomic_write import atomic_write
from ._utils.torch_internals import keep_rnn_length_symbolic
from ._utils.types import StrPath
from .networks import DeepEmbeddedNetwork

_OPSET = 18


def export_onnx(net: DeepEmbeddedNetwork, path: StrPath) -> None:
    """Writes what `net` computes in eval mode, as one file of standard float32 ONNX ops.

    The graph's inputs are `cats` (int64) and `nums`; one that has no columns is omitted. Its result
    is `output`, `[batch, out_features]`. The batch size and the number of steps are dynamic.

    Args:
        net: a DeepEmbeddedDNN, DeepEmbeddedLSTM or DeepEmbeddedCNN. It is not modified.
        path: the file to write. An existing file is replaced atomically.
    """
    if not isinstance(net, DeepEmbeddedNetwork):
        raise TypeError(
            f"export_onnx takes a deep-embedded network, not a {type(net).__name__}. "
            "For other models, use torch.onnx.export."
        )
    if find_spec("onnxscript") is None:
        raise ImportError("export_onnx needs the onnx extra: pip install onnx onnxscript")
    example_inputs = _make_example_inputs(net)
    axes = dict(enumerate(net.input_axes))
    with _suppress_warnings(), keep_rnn_length_symbolic(), torch.autocast("cpu", enabled=False):
        program = torch.onnx.export(
            deepcopy(net).to("cpu", torch.float32).eval(),
            tuple(example_inputs.values()),
            input_names=[name for name, tensor in example_inputs.items() if tensor is not None],
            output_names=["output"],
            dynamic_shapes=[None if tensor is None else axes for tensor in example_inputs.values()],
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, which contain the user's paths
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(program.model_proto.SerializeToString())


def _make_example_inputs(net: DeepEmbeddedNetwork) -> dict[str, Tensor | None]:
    sizes = range(2, 2 + len(net.input_axes))  # torch.export specializes sizes 0 and 1
    cats = torch.zeros(*sizes, len(net.embedding.tables), dtype=torch.int64, device="cpu")
    nums = torch.zeros(*sizes, net.n_numeric, dtype=torch.float32, device="cpu")
    return {"cats": cats if cats.numel() else None, "nums": nums if nums.numel() else None}


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """The exporter warns about its internals and about optional packages, such as torchvision."""
    previous_level = logging.root.manager.disable
    logging.disable(max(previous_level, logging.WARNING))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous_level)
