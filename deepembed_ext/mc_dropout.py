"""Monte Carlo dropout: predictions with dropout on and BatchNorm frozen."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol, overload, runtime_checkable

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ._utils.private_rng import PrivateRng
from ._utils.torch_internals import NormBase, is_compiled_module
from ._utils.types import Array
from ._utils.validation import check_count
from .training.data import Inputs, TensorDataset
from .training.eval_mode import inference_context, open_eval_view
from .training.evaluation import concatenate_outputs, iterate_input_datasets

if TYPE_CHECKING:
    from pandas import DataFrame

# Enough input elements to amortize Python's overhead, and on a CPU few enough to stay in cache.
_CPU_ELEMENTS_PER_CALL, _GPU_ELEMENTS_PER_CALL = 1 << 20, 1 << 24
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 64, 1 << 15


@runtime_checkable
class SamplingEstimator(Protocol):
    """The method by which `sample` uses a Classifier, Regressor or Forecaster."""

    def sample_predictions(self, inputs: Any, future: Any, sample_count: int, /) -> Array: ...


@overload
def sample(
    model: nn.Module,
    inputs: Inputs | DataLoader[Any],
    samples: int = 100,
    *,
    future: None = None,
    seed: int | None = None,
) -> Tensor: ...
@overload
def sample(
    model: SamplingEstimator,
    inputs: object,
    samples: int = 100,
    *,
    future: "DataFrame | None" = None,
    seed: int | None = None,
) -> Array: ...
def sample(
    model: nn.Module | SamplingEstimator,
    inputs: Any,
    samples: int = 100,
    *,
    future: "DataFrame | None" = None,
    seed: int | None = None,
) -> Tensor | Array:
    """Predicts under random dropout masks, with BatchNorm frozen. The model is unchanged.

    The variance of the samples reflects model uncertainty only. It excludes observation noise, so
    it is not a prediction interval. Other threads may use `model` at the same time.

    Args:
        model: any torch module, or a fitted Classifier, Regressor or Forecaster. An estimator's
            samples are distributed over the networks of its ensemble.
        inputs: for a module, the inputs as for `predict`. For an estimator, the first argument of
            its `predict` method.
        samples: the number of samples for each row.
        future: for a Forecaster only, the future covariates, as for its `predict` method.
        seed: the seed of a private generator for the masks. By default, they come from torch's
            global generator.

    Returns:
        The predictions, shape `[samples, row_count, ...]`: a tensor for a module, and an array for
        an estimator. A Classifier's predictions are class probabilities.
    """
    check_count("samples", samples)
    rng_context: AbstractContextManager[object] = (
        nullcontext() if seed is None else PrivateRng(seed)
    )
    if isinstance(model, nn.Module):
        if future is not None:
            raise ValueError("future is only for a Forecaster")
        datasets = iterate_input_datasets(model, inputs)
        if seed is not None and any(map(is_compiled_module, model.modules())):
            # Compiled code bypasses the dispatcher, so it always uses the global generator.
            rng_context = fork_seeded_rng(seed, TensorDataset(model, torch.empty(0)).device)
        with open_eval_view(model, is_read_only=False) as view, rng_context:
            # Recurrent layers, attention and callers of F.dropout also read `training`.
            for module in view.modules():
                module.training = not isinstance(module, NormBase)
            outputs = [_sample_network(view, dataset, samples) for dataset in datasets]
        return outputs[0] if len(outputs) == 1 else concatenate_outputs(outputs, 1)
    if not isinstance(model, SamplingEstimator):
        class_name = type(model).__name__
        raise TypeError(
            f"model must be a torch module or an estimator of this package, not a {class_name}"
        )
    with rng_context:
        return model.sample_predictions(inputs, future, samples)


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch's global generators, and restores their states on exit."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(int(seed))
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(int(seed))
        yield


def _sample_network(net: nn.Module, dataset: TensorDataset, sample_count: int) -> Tensor:
    sources = [source for source in dataset.sources.values() if source is not None]
    row_width = max(sum(torch.Size(source.shape[1:]).numel() for source in sources), 1)
    element_count = (
        _CPU_ELEMENTS_PER_CALL if dataset.device.type == "cpu" else _GPU_ELEMENTS_PER_CALL
    )
    batch_size = min(max(element_count // row_width, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
    batch_results = []
    with inference_context(dataset.device):
        for indices in dataset.split_indices(batch_size):
            # Each row has an independent mask, so copies of the rows are additional samples.
            copy_count = min(batch_size // max(len(indices), 1), sample_count)
            inputs, samples = dataset.take_inputs(indices.repeat(copy_count)), []
            for completed_count in range(0, sample_count, copy_count):
                count = min(copy_count, sample_count - completed_count)
                row_count = count * len(indices)
                output = dataset.layout.call_network(
                    net, [input if input is None else input[:row_count] for input in inputs]
                )
                samples.append(output.unflatten(0, (count, len(indices))))
            batch_results.append(torch.cat(samples))
    return torch.cat(batch_results, 1)
