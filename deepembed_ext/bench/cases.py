"""The types of benchmark case, and how each implementation runs them.

| Implementation | Runs |
|---|---|
| fused | this package's modules |
| fused_graph, fused_cpu | in a GPU benchmark, the same under a CUDA graph or on the CPU |
| eager, graph, compiled | PyTorch's modules: eager, under a CUDA graph, or with torch.compile |
| onnxruntime | the exported network, for serving only |
"""

import tempfile
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import count, cycle
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..fusion import make_unfused_copy
from ..networks import DeepEmbeddedNetwork
from ..onnx_export import export_onnx
from ..ops import native
from ..optim import SparseAdam
from ..serving import freeze
from ..training.cuda_graph import Graph
from ..training.data import BatchLoader, TensorDataset
from ..training.device_step import RING_BUFFER_SIZE, DeviceStep
from ..training.losses import Loss
from ..training.optimizers import create_default_optimizers
from ..training.step import Step
from ..training.trainer import StepIterator, create_step, run_steps
from .measure import Runner


def _copy_to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, PackedSequence):
        data, order, inverse = _copy_to_device((value.data, *value[2:]), device)
        return PackedSequence(data, value.batch_sizes, order, inverse)
    if isinstance(value, tuple):
        return tuple(_copy_to_device(element, device) for element in value)
    if value is None:
        return None
    return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)


def _flatten_tensors(value: Any) -> list[Tensor]:
    if isinstance(value, tuple):
        return [tensor for element in value for tensor in _flatten_tensors(element)]
    return [] if value is None else [value]


def _compile(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    mode = "reduce-overhead" if device.type == "cuda" else None
    return torch.compile(function, dynamic=False, mode=mode)


@dataclass
class Case:
    module: nn.Module
    inputs: tuple[Any, ...]
    flops: float | None = None  # of the GEMMs

    def make_runner(self, implementation: str, device: torch.device) -> Runner | None:
        """Returns a function that runs one iteration, or None if it does not apply."""
        if implementation == "fused_cpu":
            implementation, device = "fused", torch.device("cpu")
        module = (
            deepcopy(self.module)
            if implementation.startswith("fused")
            else make_unfused_copy(self.module)
        )
        return self._make_runner(
            implementation, module.to(device), _copy_to_device(self.inputs, device), device
        )

    def _make_runner(
        self, implementation: str, module: nn.Module, inputs: tuple[Any, ...], device: torch.device
    ) -> Runner | None:
        raise NotImplementedError


class ForwardBackward(Case):
    def _make_runner(
        self, implementation: str, module: nn.Module, inputs: tuple[Any, ...], device: torch.device
    ) -> Runner | None:
        if (
            implementation == "onnxruntime"
            # Dynamo leaves these layers to eager.
            or (implementation == "compiled" and isinstance(module, nn.RNNBase))
            # Batch sizes are read on the host.
            or (implementation.endswith("graph") and isinstance(inputs[0], PackedSequence))
        ):
            return None
        leaves = [
            *module.parameters(),
            *(tensor for tensor in _flatten_tensors(inputs) if tensor.requires_grad),
        ]
        grad = torch.randn_like(_flatten_tensors(module(*inputs))[0])
        forward = _compile(module, device) if implementation == "compiled" else module

        def run() -> Tensor:
            for leaf in leaves:
                leaf.grad = None
            output = forward(*inputs)
            while isinstance(output, tuple):
                output = output[0]
            output.backward(grad)
            return output.detach()

        return Graph(run, device) if implementation.endswith("graph") else run


class SparseStep(Case):
    """A lookup, its gradient and SparseAdam's update. Each input is a batch, used in turn."""

    def _make_runner(
        self, implementation: str, module: nn.Module, inputs: tuple[Any, ...], device: torch.device
    ) -> Runner | None:
        # Neither torch.compile nor a CUDA graph can run SparseAdam.
        if implementation not in ("fused", "eager"):
            return None
        optimizer_class = SparseAdam if implementation == "fused" else torch.optim.SparseAdam
        optimizer, batches = optimizer_class(module.parameters()), cycle(inputs)
        grad = torch.randn_like(module(inputs[0]))

        def run() -> Tensor:
            optimizer.zero_grad()
            output = module(next(batches))
            output.backward(grad)
            optimizer.step()
            return output.detach()

        return run


class TrainingLoop(Case):
    """A step of a hand-written loop with torch's fused Adam. The last input is the target."""

    def _make_runner(
        self, implementation: str, module: nn.Module, inputs: tuple[Any, ...], device: torch.device
    ) -> Runner | None:
        if implementation == "onnxruntime":
            return None
        *features, target = inputs
        is_graph = implementation.endswith("graph")
        optimizer = torch.optim.Adam(module.parameters(), 1e-3, fused=True, capturable=is_graph)

        def compute_mse() -> Tensor:
            return F.mse_loss(module(*features), target)

        evaluate = _compile(compute_mse, device) if implementation == "compiled" else compute_mse

        def run() -> Tensor:
            optimizer.zero_grad()
            loss = evaluate()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return Graph(run, device) if is_graph else run


class TrainingStep(TrainingLoop):
    """The fused implementation is the step of `fit`, which also gathers its batch."""

    def _make_runner(
        self, implementation: str, module: nn.Module, inputs: tuple[Any, ...], device: torch.device
    ) -> Runner | None:
        if not implementation.startswith("fused"):
            return super()._make_runner(implementation, module, inputs, device)
        replay = False if implementation == "fused" and native.is_gpu(device) else None
        loader, loss = BatchLoader(module, inputs[:-1], inputs[-1]), Loss("mse", None, device)
        step = create_step(
            module, loader, loss, create_default_optimizers(module, 1e-3, 0.0), replay
        )
        if isinstance(step, Step):
            return partial(step, torch.arange(len(loader.dataset), device=device))
        return partial(next, run_steps([_repeat_batch(step, loader.dataset)], device))


def _repeat_batch(step: DeviceStep, dataset: TensorDataset) -> StepIterator:
    """Uploads the order and learning rates, and reads the losses, as often as `fit` does."""
    sizes, order = (
        [len(dataset)] * RING_BUFFER_SIZE,
        torch.arange(len(dataset)).repeat(RING_BUFFER_SIZE),
    )
    for step_index in count(0, RING_BUFFER_SIZE):
        step.load_chunk(dataset, order, sizes)
        yield from step.run_batches(step_index, sizes, [1.0] * RING_BUFFER_SIZE)
        step.read_losses()


class Serving(Case):
    """NumPy in and out, on the CPU."""

    def _make_runner(
        self, implementation: str, module: nn.Module, inputs: tuple[Any, ...], device: torch.device
    ) -> Runner | None:
        if native.is_gpu(device) or implementation == "compiled":
            return None
        assert isinstance(self.module, DeepEmbeddedNetwork)
        arrays = [input.numpy() for input in inputs]
        if implementation == "fused":
            return partial(freeze(self.module), *arrays)
        if implementation == "eager":
            return partial(torch.inference_mode()(module.eval()), *inputs)
        if not find_spec("onnxruntime"):
            return None
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        with tempfile.TemporaryDirectory() as directory:
            export_onnx(self.module, path := Path(directory, "network.onnx"))
            session = onnxruntime.InferenceSession(path, options)
        named_inputs = dict(
            zip((input.name for input in session.get_inputs()), arrays, strict=True)
        )
        return lambda: session.run(None, named_inputs)[0]
