"""Times a training step of other libraries' models, after `de.fuse` and the torch.compile backend.

pip install torchfm fastai pytorch-tabular pytorch-forecasting neuralforecast pydantic
python benchmarks/third_party_fusion.py [--models DeepFM DeepAR] [--widths 32 128]
"""

import argparse
import contextlib
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import deepembed_ext as de
from deepembed_ext.bench import measure
from deepembed_ext.ops import native

CARDINALITIES = np.geomspace(4, 1000, 14).astype(int).tolist()
NUMERIC_COUNT, BATCH_SIZE, DROPOUT_RATE = 13, 256, 0.1
HISTORY_LENGTH, HORIZON = 28, 7


class Case(NamedTuple):
    model: nn.Module
    predict: Callable[[Any], Tensor]  # calls the model, or a compiled copy, on one batch
    compute_loss: Callable[[Tensor], Tensor]


def draw_cats(cardinalities: list[int], row_count: int) -> Tensor:
    return torch.stack([torch.randint(size, (row_count,)) for size in cardinalities], 1)


def make_squared_error(*shape: int) -> Callable[[Tensor], Tensor]:
    target = torch.randn(shape)
    return lambda prediction: F.mse_loss(prediction, target)


def make_deepfm(width: int) -> Case:
    from torchfm.model.dfm import DeepFactorizationMachineModel

    cardinalities = np.geomspace(4, 10_000, 39).astype(int).tolist()  # Criteo has 39 fields
    model = DeepFactorizationMachineModel(cardinalities, 16, (width, width), DROPOUT_RATE)
    cats, labels = draw_cats(cardinalities, 2048), torch.randint(2, (2048,)).float()
    return Case(model, lambda net: net(cats), lambda output: F.binary_cross_entropy(output, labels))


def make_fastai(width: int) -> Case:
    from fastai.tabular.model import TabularModel, emb_sz_rule

    sizes = [(size, emb_sz_rule(size)) for size in CARDINALITIES]
    model = TabularModel(sizes, NUMERIC_COUNT, 1, [width, width], DROPOUT_RATE, DROPOUT_RATE)
    cats, nums = draw_cats(CARDINALITIES, BATCH_SIZE), torch.randn(BATCH_SIZE, NUMERIC_COUNT)
    return Case(model, lambda net: net(cats, nums), make_squared_error(BATCH_SIZE, 1))


def make_pytorch_tabular(width: int) -> Case:
    if not hasattr(torch.jit, "script"):
        # pytorch-tabular 1.2.0 imports it, for activations that this model does not use.
        torch.jit.script = lambda function: function
    from pytorch_tabular import TabularModel
    from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
    from pytorch_tabular.models import CategoryEmbeddingModelConfig

    row_count = 8 * max(CARDINALITIES)
    cats = pd.DataFrame(draw_cats(CARDINALITIES, row_count).numpy()).astype(str).add_prefix("cat")
    nums = pd.DataFrame(torch.randn(row_count, NUMERIC_COUNT).numpy()).add_prefix("num")
    wrapper = TabularModel(
        data_config=DataConfig(["y"], list(nums), list(cats), pin_memory=False),
        model_config=CategoryEmbeddingModelConfig(
            "regression",
            layers=f"{width}-{width}",
            use_batch_norm=True,
            dropout=DROPOUT_RATE,
            embedding_dropout=DROPOUT_RATE,
        ),
        optimizer_config=OptimizerConfig(),
        trainer_config=TrainerConfig(batch_size=BATCH_SIZE, checkpoints=None),
        verbose=False,
    )
    data = wrapper.prepare_dataloader(cats.join(nums).assign(y=nums["num0"]))
    model, batch = wrapper.prepare_model(data), next(iter(data.train_dataloader()))
    return Case(model, lambda net: net(batch)["logits"], make_squared_error(BATCH_SIZE, 1))


def make_deepar(width: int) -> Case:
    from pytorch_forecasting import DeepAR, TimeSeriesDataSet

    table = pd.MultiIndex.from_product([range(20), range(60)], names=["id", "time"]).to_frame(False)
    table = table.assign(
        id=table["id"].astype(str),
        weekday=(table["time"] % 7).astype(str),
        y=torch.randn(len(table)).numpy(),
    )
    dataset = TimeSeriesDataSet(
        table,
        time_idx="time",
        target="y",
        group_ids=["id"],
        max_encoder_length=HISTORY_LENGTH,
        max_prediction_length=HORIZON,
        static_categoricals=["id"],
        time_varying_known_categoricals=["weekday"],
        time_varying_unknown_reals=["y"],
    )
    model = DeepAR.from_dataset(dataset, hidden_size=width, dropout=DROPOUT_RATE)
    batch, target = next(iter(dataset.to_dataloader(batch_size=BATCH_SIZE)))
    model(batch)  # the loss learns the target's transformation in the first call
    return Case(
        model,
        lambda net: net(batch)["prediction"],
        lambda output: model.loss.loss(output, target[0]).mean(),
    )


def make_neuralforecast(width: int) -> Case:
    from neuralforecast.models import LSTM

    model = LSTM(HORIZON, HISTORY_LENGTH, encoder_hidden_size=width, decoder_hidden_size=width)
    history = torch.randn(BATCH_SIZE, HISTORY_LENGTH, 1)
    batch = {"insample_y": history, "futr_exog": None, "hist_exog": None, "stat_exog": None}
    return Case(model, lambda net: net(batch), make_squared_error(BATCH_SIZE, HORIZON, 1))


MODELS = {
    "DeepFM": make_deepfm,
    "fastai": make_fastai,
    "pytorch-tabular": make_pytorch_tabular,
    "DeepAR": make_deepar,
    "neuralforecast": make_neuralforecast,
}
BASELINES = {"eager": lambda model: model, "inductor": torch.compile}
IMPLEMENTATIONS = {
    "fuse": de.fuse,
    "backend": lambda model: torch.compile(de.fuse(model), backend="deepembed"),
}


def make_training_step(case: Case, net: Any) -> measure.Runner:
    optimizer = torch.optim.Adam(net.parameters(), 1e-4, fused=True)

    def run_step() -> None:
        optimizer.zero_grad()
        case.compute_loss(case.predict(net)).backward()
        optimizer.step()

    return run_step


def compute_error(case: Case) -> float:
    """The largest relative error of the outputs and gradients against eager, without dropout."""
    results = []
    for convert in (BASELINES["eager"], IMPLEMENTATIONS["backend"]):
        model = deepcopy(case.model)
        for layer in model.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = 0.0  # the kernels draw other masks
            elif isinstance(layer, nn.RNNBase):
                layer.dropout = 0.0
        torch.manual_seed(0)
        output = case.predict(convert(model))
        grads = torch.autograd.grad(
            case.compute_loss(output), list(model.parameters()), materialize_grads=True
        )
        results.append((output.detach(), torch.cat([grad.flatten() for grad in grads])))
    return max(
        float((actual - expected).abs().max() / expected.abs().max())
        for expected, actual in zip(*results, strict=True)
    )


def measure_fractions(run_step: measure.Runner, duration: float = 0.5) -> tuple[float, float]:
    """The fractions of a step that this package's ops and the optimizer take.

    The timers wrap the calls, because the profiler's overhead would inflate the rest of the step.
    """
    seconds = {"ops": 0.0, "optimizer": 0.0}

    def add_timer(key: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_function(*arguments: Any) -> Any:
            start_time = time.perf_counter()
            result = function(*arguments)
            seconds[key] += time.perf_counter() - start_time
            return result

        return call_function

    timed_ops = {name: add_timer("ops", op) for name, op in vars(native.kernels).items()}
    with (
        mock.patch.multiple(native.kernels, **timed_ops),
        mock.patch.object(torch.optim.Adam, "step", add_timer("optimizer", torch.optim.Adam.step)),
    ):
        start_time = time.perf_counter()
        while (total_seconds := time.perf_counter() - start_time) < duration:
            run_step()
    return seconds["ops"] / total_seconds, seconds["optimizer"] / total_seconds


def measure_case(case: Case, repeat_count: int) -> list[str]:
    """The cells of one table row."""
    torch.compiler.reset()
    error = compute_error(case)
    torch.compiler.reset()
    steps = {
        name: make_training_step(case, convert(deepcopy(case.model)))
        for name, convert in (BASELINES | IMPLEMENTATIONS).items()
    }
    for run_step in steps.values():
        measure.warm_up(run_step, measure.CPU)
    seconds = measure.measure_median_seconds(steps, measure.CPU, repeat_count)
    baseline_seconds = min(seconds[name] for name in BASELINES)
    op_fraction, optimizer_fraction = measure_fractions(steps["backend"])
    return [
        *(f"{1e3 * seconds[name]:.3g}" for name in BASELINES),
        *(f"{baseline_seconds / seconds[name]:.2f}x" for name in IMPLEMENTATIONS),
        f"{1 - op_fraction:.0%}",
        f"{optimizer_fraction:.0%}",
        f"{error:.0e}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--widths", nargs="+", type=int, default=[32, 128])
    parser.add_argument("--rounds", type=int, default=9, help="the number of timing repeats")
    args = parser.parse_args()
    measure.retain_freed_memory()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(
        "| Model | Width | Eager, ms | Inductor, ms | `fuse` | `fuse` and backend "
        "| Outside the ops | Optimizer | Error |"
    )
    # The libraries write logs to the working directory.
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for name in args.models:
            for width in args.widths:
                torch.manual_seed(0)
                cells = measure_case(MODELS[name](width), args.rounds)
                print(f"| {name} | {width} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
