"""Checks and times every recurrent candidate and cuDNN over a grid, and writes the dispatch table.

python -m benchmarks.gpu.tune_recurrent TABLE.json
"""

import argparse
import json
import sys
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import Tensor, nn

import deepembed_ext as de
from deepembed_ext import reference
from deepembed_ext.fusion import make_unfused_copy
from deepembed_ext.ops import native
from deepembed_ext.ops import recurrent_dispatch as dispatch

from .timing import capture_graph, time_interleaved

LAYERS = {reference.LSTM: de.nn.LSTM, reference.GRU: de.nn.GRU}
# Each dtype, and the relative error against float64 above which a candidate is faulty.
PRECISIONS = {
    "float32": (torch.float32, 1e-4),
    "tf32": (torch.float32, 2e-3),
    "half": (torch.float16, 3e-3),
}
# Larger grid points repeat the winner of the same batch at fewer steps.
MAX_POSITION_COUNT = 32 * 1024
# cuDNN is selected unless a kernel is this much faster, which covers the sizes between grid points.
REQUIRED_SPEEDUP = 1.05


def run_layer(layer: nn.Module, input: Tensor, grad: Tensor | None) -> list[Tensor]:
    """The output, then the gradients unless `grad` is None."""
    with torch.set_grad_enabled(grad is not None):
        output = layer(input)[0]
    if grad is None:
        return [output]
    return [output.detach(), *torch.autograd.grad(output, [input, *layer.parameters()], grad)]


def _run_candidate(name: str, layer: nn.Module, input: Tensor, grad: Tensor | None) -> list[Tensor]:
    with dispatch.force_kernels(name):
        return run_layer(layer, input, grad)


def _list_candidates(size: dispatch.SizeClass, precision: str, is_training: bool) -> Iterator[str]:
    if precision == "float32":
        yield "fma"
        return
    capability = native.get_compute_capability(torch.cuda.current_device())
    distinct = {}
    for name in ("fma", *size.candidates):
        candidate = dispatch.CANDIDATES[name]
        if candidate.min_capability <= capability:
            distinct.setdefault(candidate if is_training else candidate.forward, name)
    if len(distinct) > 1 and size.max_hidden > dispatch.MAX_FMA_HIDDEN:
        del distinct[next(iter(distinct))]
    yield from distinct.values()


def _compute_max_error(results: list[Tensor], expected: list[Tensor]) -> Tensor:
    norms = torch._foreach_norm(
        [
            result - reference_result
            for result, reference_result in zip(results, expected, strict=False)
        ]
    )
    return (torch.stack(norms) / torch.stack(torch._foreach_norm(expected[: len(norms)]))).max()


def tune_shape(
    cell: int, size: dispatch.SizeClass, step_count: int, batch_size: int, errors: list[str]
) -> dict[tuple[str, bool], str]:
    """The table's entry for each (precision, is_training). Appends wrong results to `faults`."""
    input_size = size.max_input or max(size.max_hidden, 128)
    with torch.device("cuda"):
        # Values that float16 holds exactly, so that one float64 result serves every precision.
        layer = LAYERS[cell](input_size, size.max_hidden).half()
        input = torch.randn(step_count, batch_size, input_size).half()
        grad = torch.randn(step_count, batch_size, size.max_hidden).half()
    expected = run_layer(
        make_unfused_copy(layer).double(), input.double().requires_grad_(), grad.double()
    )
    winners = {}
    for precision, (dtype, tolerance) in PRECISIONS.items():
        torch.backends.cudnn.allow_tf32 = precision == "tf32"
        fused, baseline = deepcopy(layer).to(dtype), make_unfused_copy(layer).to(dtype)
        baseline.flatten_parameters()
        for is_training in (True, False):
            tensors = input.to(dtype).requires_grad_(), grad.to(dtype) if is_training else None
            replays = {
                "cudnn": capture_graph(partial(run_layer, baseline.train(is_training), *tensors))
            }
            for name in _list_candidates(size, precision, is_training):
                run = partial(_run_candidate, name, fused, *tensors)
                if not (error := _compute_max_error(run(), expected).item()) < tolerance:
                    shape = f"{step_count}x{batch_size}x{size.name}"
                    errors.append(f"{name}, {layer.mode} {precision} {shape}: error {error:.1e}")
                    print("WRONG RESULT:", errors[-1])
                replays[name] = capture_graph(run)
            times = time_interleaved(replays, repeat_count=1, sample_microseconds=600)
            baseline_time, name = times.pop("cudnn"), min(times, key=times.__getitem__)
            is_faster = times[name] * REQUIRED_SPEEDUP < baseline_time
            winners[precision, is_training] = name if is_faster else dispatch.CUDNN_PREFIX + name
            record = {"cudnn": baseline_time, **times}
            print(
                layer.mode,
                precision,
                is_training,
                size.name,
                step_count,
                batch_size,
                *(f"{name}={time:.1f}" for name, time in record.items()),
            )
    return winners


def write_table(path: Path, table: dict[str, list[str]], is_complete: bool) -> None:
    gpu = f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}"
    gpu += "" if is_complete else ", partly tuned"
    rows = ",\n".join(f" {json.dumps(key)}: {json.dumps(table[key])}" for key in sorted(table))
    path.write_text(f'{{"gpu": {json.dumps(gpu)}, "winners": {{\n{rows}\n}}}}\n')


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    table_path = parser.parse_args().table
    torch.manual_seed(0)
    # The current table fills in whatever an interrupted run does not measure.
    table = json.loads(dispatch.TABLE_PATH.read_text())["winners"]
    errors: list[str] = []
    for size, cell in product(dispatch.SIZE_CLASSES, LAYERS):
        for batch_index, batch_size in enumerate(dispatch.BATCH_SIZES):
            for step_count in dispatch.STEP_COUNTS:
                if step_count * batch_size <= MAX_POSITION_COUNT:
                    winners = tune_shape(cell, size, step_count, batch_size, errors)
                for (precision, is_training), winner in winners.items():
                    key = dispatch.make_table_key(
                        cell, precision, is_training, size.name, step_count
                    )
                    table.setdefault(key, [winner] * len(dispatch.BATCH_SIZES))[batch_index] = (
                        winner
                    )
            torch.cuda.empty_cache()  # the memory pools of the graphs
        write_table(table_path, table, is_complete=False)
    write_table(table_path, table, is_complete=True)
    print(*errors, f"{len(errors)} wrong results", sep="\n")
    return int(bool(errors))


if __name__ == "__main__":
    sys.exit(main())
