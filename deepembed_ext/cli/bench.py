"""`deepembed bench`: times the workloads, and prints a table."""

import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import torch

from .._utils.atomic_write import atomic_write
from ..bench import report
from ..bench.worker import Worker
from ..ops import native


def run(
    only: list[str],
    device: str,
    rounds: int,
    no_compile: bool,
    default_allocator: bool,
    json_path: Path | None,
) -> int:
    if json_path and json_path.exists() and json_path.resolve().suffix.lower() != ".json":
        raise ValueError(f"{json_path} exists and is not a .json file: write to another file")
    if device not in native.devices:
        raise ValueError(f"the CUDA kernels are {native.cuda_status}")
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("torch finds no GPU")
    if device == "cuda" and (error := native.find_gpu_error(torch.device(device))):
        raise ValueError(f"the CUDA kernels are {error}")
    names, torch_device = report.select_workloads(only), torch.device(device)
    implementations = report.list_implementations(torch_device, include_compiled=not no_compile)
    worker, compile_worker = (Worker(retains_memory=not default_allocator) for _ in range(2))
    results: list[report.Result] = []

    def record_results(machine: dict[str, object]) -> Iterator[report.Result]:
        for result in report.run_workloads(
            names, implementations, torch_device, rounds, worker, compile_worker
        ):
            results.append(result)
            if json_path:
                content = {"machine": machine, "results": results}
                with atomic_write(json_path) as temporary_path:
                    temporary_path.write_text(json.dumps(content, indent=1) + "\n")
            yield result

    with closing(worker), closing(compile_worker):
        machine = worker.call(report.describe_machine, torch_device)
        print(", ".join(f"{key.replace('_', ' ')}: {value}" for key, value in machine.items()))
        print()
        for line in report.format_table_lines(
            record_results(machine), implementations, machine["peak_gflops"]
        ):
            print(line, flush=True)
    print("\nSpeed-up is the fastest baseline's time divided by the fastest fused time.")
    print("Memory is the fused peak divided by the eager peak.")
    for result in results:
        for implementation, error in result["errors"].items():
            print(f"{result['workload']}, {implementation}: {error}")
    return int(any(result["errors"] for result in results))
