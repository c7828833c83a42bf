"""Random shapes for each interface, and the synthetic case of each shape."""

import math
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor

import deepembed_ext as de
from deepembed_ext.bench.cases import Case, ForwardBackward, Serving, TrainingLoop, TrainingStep
from deepembed_ext.bench.measure import Runner
from deepembed_ext.bench.workloads import DROPOUT, make_random_inputs
from deepembed_ext.nn.embedding import get_default_width

Shape = dict[str, Any]
# Larger cases are resampled: each would take PyTorch over a second or a few gigabytes.
_MAX_MULTIPLY_ADDS, _MAX_ACTIVATIONS, _MAX_WEIGHTS = 4e9, 8e6, 8e7


class Inference(Case):
    def _make_runner(
        self,
        implementation: str,
        module: torch.nn.Module,
        inputs: tuple[Any, ...],
        device: torch.device,
    ) -> Runner | None:
        if implementation == "onnxruntime":
            return None
        module.eval()
        if implementation == "compiled":
            if isinstance(module, torch.nn.RNNBase):
                return None
            module = torch.compile(module, dynamic=False)
        return partial(torch.inference_mode()(module), *inputs)


class TorchModel(torch.nn.Module):
    """A typical model of torch.nn layers, for `de.fuse`."""

    def __init__(self, cardinalities: list[int], numeric_count: int, hidden: int) -> None:
        super().__init__()
        nn = torch.nn
        self.tables = nn.ModuleList(
            nn.Embedding(size, get_default_width(size)) for size in cardinalities
        )
        self.lstm = nn.LSTM(
            sum(map(get_default_width, cardinalities)) + numeric_count, hidden, batch_first=True
        )
        block = nn.Linear(hidden, hidden), nn.ReLU(), nn.BatchNorm1d(hidden)
        self.head = nn.Sequential(*block, nn.Dropout(DROPOUT), nn.Linear(hidden, 1))

    def forward(self, cats: Tensor, nums: Tensor) -> Tensor:
        embeddings = [table(cats[..., index]) for index, table in enumerate(self.tables)]
        return self.head(self.lstm(torch.cat([*embeddings, nums], -1))[0][:, -1])


def sample_log_uniform(rng: Random, low: int, high: int) -> int:
    """Returns an integer from `low` to `high`, inclusive."""
    return min(int(math.exp(rng.uniform(math.log(low), math.log(high + 1)))), high)


def _sample_cardinalities(shape: Shape) -> list[int]:
    rng = Random(shape["max_cardinality"])
    other_cardinalities = (
        sample_log_uniform(rng, 2, min(shape["max_cardinality"], 10_000))
        for _ in range(shape["tables"] - 1)
    )
    return [shape["max_cardinality"], *other_cardinalities]


def _make_recurrent(
    layer_class: Callable[..., torch.nn.Module], case_class: type[Case], shape: Shape
) -> Case:
    options = {key: shape[key] for key in ("bidirectional", "batch_first")}
    module = layer_class(shape["inputs"], shape["hidden"], shape["layers"], **options)
    axes = [shape["steps"], shape["batch"]][:: -1 if shape["batch_first"] else 1]
    return case_class(module, (torch.randn(*axes, shape["inputs"], requires_grad=True),))


def _make_cell(
    layer_class: Callable[..., torch.nn.Module], case_class: type[Case], shape: Shape
) -> Case:
    sizes = shape["inputs"], shape["hidden"], shape["hidden"]
    input, h, c = (torch.randn(shape["batch"], size, requires_grad=True) for size in sizes)
    return case_class(
        layer_class(*sizes[:2]), (input, h if layer_class is de.nn.GRUCell else (h, c))
    )


def _make_embedding(case_class: type[Case], shape: Shape) -> Case:
    cats, nums = make_random_inputs(_sample_cardinalities(shape), shape["numeric"], shape["batch"])
    module = de.nn.MultiEmbedding(_sample_cardinalities(shape), shape["width"], DROPOUT)
    return case_class(module, (cats, nums if shape["numeric"] else None))


def _make_head(case_class: type[Case], shape: Shape) -> Case:
    module = de.nn.BatchNormHead(shape["inputs"], [shape["hidden"]] * shape["layers"], 1, DROPOUT)
    return case_class(module, (torch.randn(shape["batch"], shape["inputs"], requires_grad=True),))


def _make_network(
    make_network: Callable[..., torch.nn.Module], case_class: type[Case], shape: Shape
) -> Case:
    axes = [shape[key] for key in ("batch", "steps") if key in shape]
    inputs = make_random_inputs(_sample_cardinalities(shape), shape["numeric"], *axes)
    target = () if case_class is Serving else (torch.randn(shape["batch"], 1),)
    return case_class(
        make_network(_sample_cardinalities(shape), shape["numeric"], shape["hidden"]),
        (*inputs, *target),
    )


_RECURRENT_KEYS = ("steps", "batch", "inputs", "hidden", "layers", "bidirectional", "batch_first")
_TABULAR_KEYS = ("batch", "tables", "max_cardinality", "numeric", "hidden")
_LAYERS = {
    "lstm": (partial(_make_recurrent, de.nn.LSTM), _RECURRENT_KEYS),
    "gru": (partial(_make_recurrent, de.nn.GRU), _RECURRENT_KEYS),
    "lstm_cell": (partial(_make_cell, de.nn.LSTMCell), ("batch", "inputs", "hidden")),
    "gru_cell": (partial(_make_cell, de.nn.GRUCell), ("batch", "inputs", "hidden")),
    "embedding": (_make_embedding, ("batch", "tables", "max_cardinality", "numeric", "width")),
    "head": (_make_head, ("batch", "inputs", "hidden", "layers")),
}
_NETWORKS = {
    "dnn": (de.DeepEmbeddedDNN, _TABULAR_KEYS),
    "lstm": (de.DeepEmbeddedLSTM, ("steps", *_TABULAR_KEYS)),
    "gru": (partial(de.DeepEmbeddedLSTM, cell="gru"), ("steps", *_TABULAR_KEYS)),
    "cnn": (de.DeepEmbeddedCNN, ("steps", *_TABULAR_KEYS)),
}
# Each interface's case, and the sizes that it takes.
INTERFACES: dict[str, tuple[Callable[[Shape], Case], tuple[str, ...]]] = {
    **{
        f"train/{name}": (partial(factory, ForwardBackward), keys)
        for name, (factory, keys) in _LAYERS.items()
    },
    **{
        f"eval/{name}": (partial(factory, Inference), keys)
        for name, (factory, keys) in _LAYERS.items()
    },
    **{
        f"step/{name}": (partial(_make_network, factory, TrainingStep), keys)
        for name, (factory, keys) in _NETWORKS.items()
    },
    **{
        f"serve/{name}": (partial(_make_network, factory, Serving), keys)
        for name, (factory, keys) in _NETWORKS.items()
    },
    "fuse/lstm": (
        partial(_make_network, lambda *sizes: de.fuse(TorchModel(*sizes)), TrainingLoop),
        ("steps", *_TABULAR_KEYS),
    ),
}


def _is_within_limits(interface: str, shape: Shape) -> bool:
    row_count, hidden = shape["batch"] * shape.get("steps", 1), shape.get("hidden", 0)
    inputs, weight_count = shape.get("inputs", 0), 0
    if "tables" in shape:
        widths = [
            shape.get("width") or get_default_width(size) for size in _sample_cardinalities(shape)
        ]
        inputs = sum(widths) + shape["numeric"]
        weight_count = sum(
            size * width for size, width in zip(_sample_cardinalities(shape), widths, strict=True)
        )
    unit_count = hidden * shape.get("layers", 1) * (1 + shape.get("bidirectional", 0))
    gate_count = 1 if interface.endswith(("head", "dnn")) else 4
    return (
        row_count * gate_count * unit_count * (inputs + 2 * hidden) <= _MAX_MULTIPLY_ADDS
        and row_count * (inputs + unit_count) <= _MAX_ACTIVATIONS
        and weight_count <= _MAX_WEIGHTS
    )


def sample_shape(interface: str, rng: Random) -> Shape:
    # BatchNorm cannot train on one row.
    min_batch_size = 2 if interface.startswith(("train/head", "step", "fuse")) else 1
    while True:
        sizes = {
            "steps": sample_log_uniform(rng, 1, 1000),
            "batch": sample_log_uniform(rng, min_batch_size, 65_536),
            "inputs": sample_log_uniform(rng, 1, 512),
            "hidden": sample_log_uniform(rng, 4, 512),
            "layers": rng.choice([1, 1, 2, 3]),
            "bidirectional": rng.random() < 0.25,
            "batch_first": rng.random() < 0.5,
            "tables": sample_log_uniform(rng, 1, 200),
            "max_cardinality": sample_log_uniform(rng, 2, 10_000_000),
            "numeric": sample_log_uniform(rng, 1, 200) - ("embedding" in interface),
            "width": sample_log_uniform(rng, 1, 64),
        }
        shape = {key: sizes[key] for key in INTERFACES[interface][1]}
        if _is_within_limits(interface, shape):
            return shape
