"""Times layers and training steps against PyTorch, each under a CUDA graph, with default dispatch.

python -m benchmarks.gpu.layers RESULTS.json [GROUP ...]
"""

import argparse
import json
import math
import random
import statistics
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import deepembed_ext as de
from deepembed_ext.bench import report, workloads
from deepembed_ext.fusion import make_unfused_copy

from .timing import Function, capture_graph, profile_kernels, time_interleaved

# A name, a module and its inputs, on the GPU.
Workload = tuple[str, nn.Module, tuple[Any, ...]]

RECURRENT_SHAPES = [
    *[(75, 37, 24), (168, 128, 32), (28, 256, 32), (28, 8192, 32), (300, 1, 50), (28, 256, 64)],
    *[(28, 1024, 64), (28, 4096, 64), (40, 512, 96), (100, 64, 128), (56, 256, 128)],
    *[(100, 1024, 128), (100, 64, 256), (28, 128, 256), (100, 512, 256)],
]
# Tables, rows, width, batch
EMBEDDING_SHAPES = [
    *[(26, 10_000, 16, 4096), (26, 100_000, 64, 16_384), (8, 100_000, 32, 65_536)],
    (1, 1_000_000, 16, 4096),
]
HEAD_SHAPES = [(256, 64), (256, 256), (1024, 128), (4096, 256), (65_536, 64), (16_384, 1024)]


def _format_shape(*sizes: int) -> str:
    return "x".join(map(str, sizes))


def list_recurrent(
    layer_class: Callable[..., nn.Module], dtype: torch.dtype = torch.float32
) -> Iterator[Workload]:
    for step_count, batch_size, hidden in RECURRENT_SHAPES:
        input = torch.randn(step_count, batch_size, hidden, dtype=dtype)
        yield _format_shape(*input.shape), layer_class(hidden, hidden, dtype=dtype), (input,)


def list_random_recurrent(count: int = 40) -> Iterator[Workload]:
    """Shapes that are not on the tuning grid, with stacks and both directions."""
    rng = random.Random(0)

    def draw_size(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    for _ in range(count):
        step_count, hidden, input_size = draw_size(1, 400), draw_size(8, 320), draw_size(1, 256)
        shape = step_count, draw_size(1, min(4096, 65_536 // step_count)), input_size
        module = rng.choice([de.nn.LSTM, de.nn.GRU])(
            input_size, hidden, rng.choice([1, 1, 2, 3]), bidirectional=rng.random() < 0.3
        )
        yield f"{module} on {_format_shape(*shape[:2])}", module, (torch.randn(shape),)


def list_embeddings() -> Iterator[Workload]:
    for name in ("sales", "claims"):
        case = workloads.WORKLOADS[f"embedding/{name}"]()
        yield name, case.module, case.inputs
    for table_count, cardinality, width, batch_size in EMBEDDING_SHAPES:
        module = de.nn.MultiEmbedding([cardinality] * table_count, width, workloads.DROPOUT)
        uniform = torch.rand(batch_size, table_count, dtype=torch.float64)
        name = _format_shape(table_count, cardinality, width, batch_size)
        yield f"{name} uniform", module, ((cardinality * uniform).long(),)
        yield f"{name} Zipf", module, ((cardinality**uniform).long() - 1,)


def list_heads() -> Iterator[Workload]:
    for shape in HEAD_SHAPES:
        case = workloads.make_head(*shape)
        yield _format_shape(*shape), case.module, case.inputs


def run_module(
    module: nn.Module,
    inputs: tuple[Any, ...],
    grad: torch.Tensor | None,
    autocast: torch.dtype | None,
) -> torch.Tensor:
    """Runs backward too, unless `grad` is None."""
    autocast_context = torch.autocast("cuda", autocast, enabled=bool(autocast), cache_enabled=False)
    with torch.set_grad_enabled(grad is not None), autocast_context:
        output = module(*inputs)
    output = output[0] if isinstance(output, tuple) else output
    if grad is not None:
        leaves = [*module.parameters(), *(input for input in inputs if input.requires_grad)]
        torch.autograd.grad(output, leaves, grad)
    return output.detach()


def make_layer_runners(
    list_workloads: Callable[[], Iterator[Workload]],
    is_training: bool = True,
    autocast: torch.dtype | None = None,
) -> Iterator[tuple[str, Function, Function]]:
    with torch.device("cuda"):
        layers = list(list_workloads())
    for name, module, inputs in layers:
        if isinstance(module, nn.RNNBase):
            inputs[0].requires_grad_()
        # Moving a recurrent layer also gives cuDNN its weights in one buffer.
        fused, baseline = (
            copy(module).cuda().train(is_training) for copy in (deepcopy, make_unfused_copy)
        )
        grad = torch.randn_like(run_module(fused, inputs, None, autocast)) if is_training else None
        run = partial(run_module, inputs=inputs, grad=grad, autocast=autocast)
        yield name, capture_graph(partial(run, fused)), capture_graph(partial(run, baseline))


def make_step_runners() -> Iterator[tuple[str, Function, Function]]:
    for name in ("load", "sales", "claims"):
        case = workloads.WORKLOADS[f"step/{name}"]()
        runners, errors = report.make_runners(case, ["fused_graph", "graph"], torch.device("cuda"))
        if errors:
            raise RuntimeError(errors)
        yield name, runners["fused_graph"], runners["graph"]


_list_lstms = partial(list_recurrent, de.nn.LSTM)
GROUPS = {
    "lstm": partial(make_layer_runners, _list_lstms),
    "lstm_inference": partial(make_layer_runners, _list_lstms, is_training=False),
    "lstm_float16": partial(make_layer_runners, partial(_list_lstms, torch.float16)),
    "gru": partial(make_layer_runners, partial(list_recurrent, de.nn.GRU)),
    "random_recurrent": partial(make_layer_runners, list_random_recurrent),
    "embedding": partial(make_layer_runners, list_embeddings),
    "head": partial(make_layer_runners, list_heads),
    "head_bfloat16": partial(make_layer_runners, list_heads, autocast=torch.bfloat16),
    "step": make_step_runners,
}


def measure_group(group: str) -> dict[str, dict[str, float]]:
    results = {}
    for name, fused, baseline in GROUPS[group]():
        times = time_interleaved({"fused": fused, "torch": baseline}, 5, sample_microseconds=5000)
        launch_count, kernel_times = profile_kernels(fused)
        results[name] = {key: round(time, 1) for key, time in times.items()}
        results[name]["launches"] = launch_count
        print(
            f"{group} {name}: {results[name]} {times['torch'] / times['fused']:.2f}x {kernel_times}"
        )
        torch.cuda.empty_cache()  # the memory pools of previous graphs
    ratios = [times["torch"] / times["fused"] for times in results.values()]
    mean_speedup = statistics.geometric_mean(ratios)
    print(f"| {group}: geometric mean {mean_speedup:.2f}x, minimum {min(ratios):.2f}x")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    args = parser.parse_args()
    torch.manual_seed(0)
    results = {"machine": report.describe_machine(torch.device("cuda")), "microseconds": {}}
    for group in args.groups or GROUPS:
        results["microseconds"][group] = measure_group(group)
        args.results.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
