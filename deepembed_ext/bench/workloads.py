"""The benchmark workloads. All inputs are synthetic."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

from .. import nn
from ..networks import DeepEmbeddedDNN, DeepEmbeddedLSTM
from .cases import Case, ForwardBackward, Serving, SparseStep, TrainingLoop, TrainingStep

SALES_CARDINALITIES = [1115, 4, 2, 4, 3]
CLAIMS_CARDINALITIES = [5, 3, 8, 13, 3, 3, 10, 3, 18, 3, 2, 6, 3, 104]
DROPOUT = 0.1
ZIPF_EXPONENT = 1.05


def make_random_inputs(
    cardinalities: Sequence[int], numeric_count: int, *shape: int
) -> tuple[Tensor, Tensor]:
    cats = torch.stack([torch.randint(size, shape) for size in cardinalities], -1)
    return cats, torch.randn(*shape, numeric_count)


def make_series_step(
    cardinalities: list[int],
    numeric_count: int,
    output_count: int,
    batch_size: int,
    step_count: int,
) -> Case:
    net = DeepEmbeddedLSTM(
        cardinalities, numeric_count, 32, out_features=output_count, dropout=DROPOUT
    )
    inputs = make_random_inputs(cardinalities, numeric_count, batch_size, step_count)
    multiply_adds_per_row = 4 * 32 * (net.projection.in_features + 32) * step_count
    flops = 6.0 * batch_size * multiply_adds_per_row + _count_flops(net.head, batch_size)
    return TrainingStep(net, (*inputs, torch.randn(batch_size, output_count)), flops)


def make_table_step(
    cardinalities: list[int], numeric_count: int, hidden: int, batch_size: int
) -> Case:
    net = DeepEmbeddedDNN(cardinalities, numeric_count, hidden, dropout=DROPOUT)
    inputs = make_random_inputs(cardinalities, numeric_count, batch_size)
    flops_saved_by_folding = 6.0 * batch_size * hidden * (hidden - net.projection.in_features)
    return TrainingStep(
        net,
        (*inputs, torch.randn(batch_size, 1)),
        _count_flops(net.head, batch_size) - flops_saved_by_folding,
    )


def make_training_loop(make_step: Callable[[], Case]) -> Case:
    case = make_step()
    return TrainingLoop(case.module, case.inputs)


def make_serving(make_step: Callable[[], Case], batch_size: int | None) -> Case:
    case = make_step()
    return Serving(case.module, tuple(input[:batch_size] for input in case.inputs[:-1]))


def _count_flops(module: torch.nn.Module, row_count: int) -> float:
    return (
        6.0 * row_count * sum(weight.numel() for weight in module.parameters() if weight.dim() == 2)
    )


def make_recurrent(
    layer_class: Callable[..., torch.nn.Module],
    step_count: int,
    batch_size: int,
    hidden: int,
    packed: bool = False,
) -> Case:
    module = layer_class(hidden, hidden)
    input: Any = torch.randn(step_count, batch_size, hidden)
    if packed:
        input = pack_padded_sequence(
            input, torch.randint(step_count, (batch_size,)) + 1, enforce_sorted=False
        )
    data = (input.data if packed else input).requires_grad_()
    return ForwardBackward(module, (input,), _count_flops(module, data.numel() // hidden))


def make_cell(layer_class: Callable[..., torch.nn.Module], batch_size: int, hidden: int) -> Case:
    module = layer_class(hidden, hidden)
    input, h, c = (torch.randn(batch_size, hidden, requires_grad=True) for _ in range(3))
    state = h if layer_class is nn.GRUCell else (h, c)
    return ForwardBackward(module, (input, state), _count_flops(module, batch_size))


def make_embedding(
    cardinalities: list[int], dims: int | None, numeric_count: int, *shape: int
) -> Case:
    cats, nums = make_random_inputs(cardinalities, numeric_count, *shape)
    module = nn.MultiEmbedding(cardinalities, dims, DROPOUT)
    return ForwardBackward(module, (cats, nums if numeric_count else None))


def make_zipf_batches(
    table_count: int, cardinality: int, bag_size: int, batch_count: int, batch_size: int = 2048
) -> tuple[tuple[Tensor, ...], ...]:
    """Batches of `[batch_size, bag_size]` indices per table. The frequent rows are scattered."""
    frequencies = torch.arange(1, cardinality + 1, dtype=torch.float64) ** -ZIPF_EXPONENT
    shape = torch.Size((batch_count, batch_size, bag_size))
    tables = [
        torch.randperm(cardinality)[frequencies.multinomial(shape.numel(), True)].view(shape)
        for _ in range(table_count)
    ]
    return tuple(zip(*tables, strict=True))


def make_embedding_bag(table_count: int, cardinality: int, width: int, bag_size: int) -> Case:
    module = nn.MultiEmbeddingBag([cardinality] * table_count, width, mode="sum")
    return ForwardBackward(module, make_zipf_batches(table_count, cardinality, bag_size, 1))


def make_sparse_step(table_count: int, cardinality: int, width: int, bag_size: int) -> Case:
    module = nn.MultiEmbeddingBag([cardinality] * table_count, width, mode="sum", sparse=True)
    # With one batch, the rows of a step would still be cached from the previous one.
    return SparseStep(module, make_zipf_batches(table_count, cardinality, bag_size, 8))


def make_head(batch_size: int, width: int) -> Case:
    module = nn.BatchNormHead(width, [width, width], 1, DROPOUT)
    input = torch.randn(batch_size, width, requires_grad=True)
    return ForwardBackward(module, (input,), _count_flops(module, batch_size))


def make_mlp(batch_size: int, width: int) -> Case:
    """The usual order of the layers, as in torchfm's MultiLayerPerceptron."""
    module = nn.Sequential()
    for _ in range(2):
        module.extend([torch.nn.Linear(width, width), torch.nn.BatchNorm1d(width)])
        module.extend([torch.nn.ReLU(), torch.nn.Dropout(DROPOUT)])
    module.append(torch.nn.Linear(width, 1))
    input = torch.randn(batch_size, width, requires_grad=True)
    return ForwardBackward(module, (input,), _count_flops(module, batch_size))


def _name_by_shape(
    name: str, make_case: Callable[..., Case], *shapes: tuple[int, ...]
) -> dict[str, Callable[[], Case]]:
    return {f"{name}/{'x'.join(map(str, shape))}": partial(make_case, *shape) for shape in shapes}


_TRAINING_STEPS = {
    "load": partial(make_series_step, [2], 1, 24, 128, 168),
    "sales": partial(make_series_step, SALES_CARDINALITIES, 4, 1, 256, 28),
    "claims": partial(make_table_step, CLAIMS_CARDINALITIES, 43, 256, 256),
}
_SMALL_SHAPES = (168, 128, 32), (28, 256, 64)
_WIDE_SHAPES = (56, 256, 128), (28, 128, 256), (28, 64, 512)

WORKLOADS: dict[str, Callable[[], Case]] = {
    **{f"step/{name}": make_step for name, make_step in _TRAINING_STEPS.items()},
    **_name_by_shape(
        "lstm",
        partial(make_recurrent, nn.LSTM),
        _SMALL_SHAPES[0],
        (28, 256, 32),
        _SMALL_SHAPES[1],
        *_WIDE_SHAPES,
    ),
    "embedding/sales": partial(make_embedding, SALES_CARDINALITIES, None, 4, 256, 28),
    "embedding/claims": partial(make_embedding, CLAIMS_CARDINALITIES, None, 43, 256),
    "embedding/26x10000x16": partial(make_embedding, [10_000] * 26, 16, 0, 4096),
    "embedding/1x1000000x16": partial(make_embedding, [1_000_000], 16, 0, 4096),
    **_name_by_shape("bag", make_embedding_bag, (26, 10_000, 16, 20)),
    **_name_by_shape("sparse", make_sparse_step, (26, 100_000, 64, 1), (26, 100_000, 64, 20)),
    **_name_by_shape("head", make_head, (256, 64), (256, 256), (4096, 256)),
    **_name_by_shape("mlp", make_mlp, (512, 128)),
    **_name_by_shape("gru", partial(make_recurrent, nn.GRU), *_SMALL_SHAPES, _WIDE_SHAPES[0]),
    **_name_by_shape("packed", partial(make_recurrent, nn.LSTM, packed=True), *_SMALL_SHAPES),
    **_name_by_shape(
        "bidirectional",
        partial(make_recurrent, partial(nn.LSTM, bidirectional=True)),
        *_SMALL_SHAPES,
    ),
    **_name_by_shape("lstm_cell", partial(make_cell, nn.LSTMCell), (128, 32), (32, 256)),
    **_name_by_shape("gru_cell", partial(make_cell, nn.GRUCell), (128, 32), (32, 256)),
    **{
        f"loop/{name}": partial(make_training_loop, make_step)
        for name, make_step in _TRAINING_STEPS.items()
    },
    **{
        f"serve/{name}/1": partial(make_serving, make_step, 1)
        for name, make_step in _TRAINING_STEPS.items()
    },
    **{
        f"serve/{name}/batch": partial(make_serving, make_step, None)
        for name, make_step in _TRAINING_STEPS.items()
    },
}
