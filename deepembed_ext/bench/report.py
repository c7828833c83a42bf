"""Runs workloads, and formats the results."""

import platform
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..ops import native
from ..ops.native import _C
from . import measure
from .cases import Case
from .worker import Worker
from .workloads import WORKLOADS

FUSED_IMPLEMENTATIONS = ("fused", "fused_graph")
BASELINES = ("eager", "graph", "compiled", "onnxruntime")
type Entry = tuple[str, str]  # a workload and an implementation
type Result = dict[str, Any]  # one workload's record in the JSON output


@dataclass
class Measurement:
    seconds: list[float] = field(default_factory=list)  # per call, one for each repeat
    flops: float | None = None
    peak_bytes: int | None = None
    launches: int | None = None
    error: str | None = None


def list_implementations(device: torch.device, include_compiled: bool = True) -> list[str]:
    names = ["fused", "fused_graph", "eager", "graph", "compiled", "fused_cpu"]
    names = names if native.is_gpu(device) else ["fused", "eager", "compiled", "onnxruntime"]
    return [name for name in names if include_compiled or name != "compiled"]


def get_processor_name() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    lines = cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []
    fields = {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)
    }
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    family, model = fields.get("cpu family"), fields.get("model")
    return f"{fields['model name']} (family {family}, model {model})"


def describe_machine(device: torch.device) -> dict[str, Any]:
    machine = {
        "processor": get_processor_name(),
        "threads": torch.get_num_threads(),
        "instruction_set": _C.active_isa(),
        "peak_gflops": round(measure.measure_peak_flops(device) / 1e9),
        "allocator": measure.get_allocator_mode(),
        "torch": torch.__version__,
        "deepembed_ext": __version__,
    }
    if device.type == "cuda":
        machine |= {
            "gpu": torch.cuda.get_device_name(device),
            "kernels": native.cuda_status,
            "cudnn": torch.backends.cudnn.version(),
            "cudnn_tf32": torch.backends.cudnn.allow_tf32,
            "matmul_tf32": torch.backends.cuda.matmul.allow_tf32,
        }
    return machine


def select_workloads(patterns: Sequence[str]) -> list[str]:
    for pattern in patterns:
        if not any(pattern in name for name in WORKLOADS):
            raise ValueError(f"no workload matches {pattern!r}; they are {', '.join(WORKLOADS)}")
    return [
        name for name in WORKLOADS if not patterns or any(pattern in name for pattern in patterns)
    ]


def _format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def make_runners(
    case: Case, implementations: Iterable[str], device: torch.device
) -> tuple[dict[str, measure.Runner], dict[str, str]]:
    """Returns the warmed-up runners, and the error message of each implementation that failed."""
    runners, errors = {}, {}
    for implementation in implementations:
        try:
            if (run := case.make_runner(implementation, device)) is not None:
                measure.warm_up(run, device)
                runners[implementation] = run
        except Exception as error:
            errors[implementation] = _format_error(error)
    return runners, errors


def compare_timings(samples: Mapping[str, list[float]]) -> Result:
    """Returns median times, the speed-up over the fastest baseline, and its range over repeats."""
    medians = {name: statistics.median(seconds) for name, seconds in samples.items()}
    result: Result = {
        "milliseconds": {name: float(f"{time * 1e3:.4g}") for name, time in medians.items()},
        "speedup": None,
    }
    fused, baseline = (
        min((name for name in candidates if name in medians), key=medians.__getitem__, default=None)
        for candidates in (FUSED_IMPLEMENTATIONS, BASELINES)
    )
    if fused and baseline:
        ratios = [
            baseline_seconds / fused_seconds
            for baseline_seconds, fused_seconds in zip(
                samples[baseline], samples[fused], strict=True
            )
        ]
        result["speedup"] = round(medians[baseline] / medians[fused], 2)
        result["speedup_range"] = [round(min(ratios), 2), round(max(ratios), 2)]
    return result


def group_workloads(names: Iterable[str]) -> list[list[str]]:
    """step/X and loop/X have the same baselines, which are timed once for both."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(name.replace("loop/", "step/"), []).append(name)
    return list(groups.values())


def measure_entries(
    entries: Sequence[Entry], device: torch.device, repeat_count: int
) -> dict[Entry, Measurement]:
    """Times the entries interleaved, in this process."""
    torch.compiler.reset()
    measurements: dict[Entry, Measurement] = {}
    runners: dict[Entry, measure.Runner] = {}
    for name in dict.fromkeys(name for name, _ in entries):
        torch.manual_seed(0)
        case = WORKLOADS[name]()
        implementations = [
            implementation for workload, implementation in entries if workload == name
        ]
        case_runners, errors = make_runners(case, implementations, device)
        runners |= {(name, implementation): run for implementation, run in case_runners.items()}
        measurements |= {
            (name, implementation): Measurement(flops=case.flops) for implementation in case_runners
        }
        measurements |= {
            (name, implementation): Measurement(error=error)
            for implementation, error in errors.items()
        }
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # raises if a runner has corrupted the CUDA context
    for entry, seconds in measure.sample_timings(runners, device, repeat_count).items():
        measurements[entry].seconds = seconds
    for entry, run in runners.items():
        if entry[1] in ("fused", "eager"):
            measurements[entry].peak_bytes = measure.measure_peak_bytes(run, device)
            if device.type == "cuda":
                measurements[entry].launches = len(measure.list_gpu_events(run))
    return measurements


def measure_in_worker(
    worker: Worker, entries: Sequence[Entry], device: torch.device, repeat_count: int
) -> dict[Entry, Measurement]:
    """If the entries fail together, each is timed alone, so that only the faulty one is lost."""
    if not entries:
        return {}
    try:
        return worker.call(measure_entries, entries, device, repeat_count)
    except Exception as error:
        if len(entries) == 1:
            return {entries[0]: Measurement(error=_format_error(error))}
    measurements: dict[Entry, Measurement] = {}
    for entry in entries:
        measurements |= measure_in_worker(worker, [entry], device, repeat_count)
    return measurements


def _summarize_workload(name: str, measurements: dict[str, Measurement]) -> Result:
    timed = {
        implementation: measurement
        for implementation, measurement in measurements.items()
        if measurement.seconds
    }
    result = {
        "workload": name,
        **compare_timings(
            {implementation: measurement.seconds for implementation, measurement in timed.items()}
        ),
    }
    rates = [
        measurement.flops / statistics.median(measurement.seconds)
        for implementation, measurement in timed.items()
        if implementation in FUSED_IMPLEMENTATIONS and measurement.flops
    ]
    result["gflops"] = round(max(rates) / 1e9) if rates else None
    result["errors"] = {
        implementation: measurement.error
        for implementation, measurement in measurements.items()
        if measurement.error
    }
    for counter in ("peak_bytes", "launches"):
        counts = {
            implementation: getattr(measurement, counter)
            for implementation, measurement in timed.items()
        }
        if None not in (counts.get("fused"), counts.get("eager")):
            result[counter] = {"fused": counts["fused"], "eager": counts["eager"]}
    return result


def run_workloads(
    names: Iterable[str],
    implementations: Sequence[str],
    device: torch.device,
    repeat_count: int,
    worker: Worker,
    compile_worker: Worker,
) -> Iterator[Result]:
    """On a GPU, torch.compile runs in `compile_worker`: it frees memory that other graphs use."""
    for group in group_workloads(names):
        entries = [
            (name, implementation)
            for name in group
            for implementation in implementations
            if name == group[0] or implementation not in BASELINES
        ]
        isolated = [entry for entry in entries if entry[1] == "compiled" and native.is_gpu(device)]
        interleaved = [entry for entry in entries if entry not in isolated]
        measurements = measure_in_worker(worker, interleaved, device, repeat_count)
        measurements |= measure_in_worker(compile_worker, isolated, device, repeat_count)
        for name in group:
            keys = {
                implementation: (group[0] if implementation in BASELINES else name, implementation)
                for implementation in implementations
            }
            selected = {
                implementation: measurements[key]
                for implementation, key in keys.items()
                if key in measurements
            }
            if selected:
                yield _summarize_workload(name, selected)


def format_table_lines(
    results: Iterable[Result], implementations: Sequence[str], peak_gflops: float
) -> Iterator[str]:
    """A Markdown table, a line at a time so that each shows as soon as it is measured."""
    headings = [*implementations, "speed-up", "speed-up range", "of peak", "memory"]
    headings += ["launches"] * ("graph" in implementations)
    widths = {heading: max(len(heading), 7) for heading in headings}

    def format_row(name: str, cells: dict[str, str]) -> str:
        padded = (cells.get(heading, "").rjust(width) for heading, width in widths.items())
        return f"| {name:24} | {' | '.join(padded)} |"

    yield format_row("workload (ms)", {heading: heading for heading in headings})
    yield format_row(
        "-" * 24, {heading: ":".rjust(width, "-") for heading, width in widths.items()}
    )
    for result in results:
        cells = {name: f"{time:.3g}" for name, time in result["milliseconds"].items()}
        cells |= dict.fromkeys(result["errors"], "failed")
        if result["speedup"]:
            cells["speed-up"] = f"{result['speedup']:.2f}x"
            cells["speed-up range"] = "{:.2f} to {:.2f}".format(*result["speedup_range"])
        if result["gflops"]:
            cells["of peak"] = f"{result['gflops'] / peak_gflops:.0%}"
        if memory := result.get("peak_bytes"):
            cells["memory"] = f"{memory['fused'] / max(memory['eager'], 1):.0%}"
        if launches := result.get("launches"):
            cells["launches"] = f"{launches['fused']}/{launches['eager']}"
        yield format_row(result["workload"], cells)
