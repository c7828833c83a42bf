"""Measures time, memory, kernel launches and the hardware's peak FLOP rate."""

import ctypes
import platform
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from ..ops import native
from ..ops.native import _C
from ..training.cuda_graph import Graph

Runner = Callable[[], Any]
CPU = torch.device("cpu")
_retains_freed_memory = False


def retain_freed_memory() -> None:
    """Makes glibc reuse freed blocks for the rest of the process.

    By default it returns large blocks to the kernel, and the page faults of the next call can take
    half of PyTorch's time, depending on what the process allocated before.
    """
    global _retains_freed_memory
    if platform.libc_ver()[0] != "glibc":
        return
    trim_threshold, mmap_threshold, mmap_max = -1, -3, -4  # parameters, from malloc.h
    mallopt = ctypes.CDLL(None).mallopt
    # Older releases reject a threshold above 32 MiB, so there mmap is disabled instead.
    is_set = mallopt(mmap_threshold, 2**30) or mallopt(mmap_max, 0)
    _retains_freed_memory = bool(is_set and mallopt(trim_threshold, -1))


def get_allocator_mode() -> str:
    return "retains freed memory" if _retains_freed_memory else "default"


def _measure_seconds_per_call(run: Runner, call_count: int, device: torch.device) -> float:
    if not native.is_gpu(device):
        start_time = time.perf_counter()
        for _ in range(call_count):
            run()
        return (time.perf_counter() - start_time) / call_count
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    start.synchronize()
    for _ in range(call_count):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / call_count


def warm_up(run: Runner, device: torch.device) -> None:
    """Calls `run` often enough for compilation, recording and graph capture to complete."""
    _measure_seconds_per_call(run, Graph.WARM_UP_CALLS + 2, device)
    native.raise_data_errors(device)


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their work, which would slow the next runner."""
    for _ in range(50):
        start_cpu_time = time.process_time()
        time.sleep(0.01)
        if time.process_time() - start_cpu_time < 0.002:
            return


def sample_timings[Key](
    runners: Mapping[Key, Runner],
    device: torch.device,
    repeat_count: int,
    sample_seconds: float = 0.05,
) -> dict[Key, list[float]]:
    """Returns `repeat_count` samples of each runner's seconds per call.

    Each sample lasts about `sample_seconds`. The runners are interleaved, so that drift in the
    machine's speed affects them equally.
    """
    call_counts = {
        name: max(1, round(sample_seconds / _measure_seconds_per_call(run, 3, device)))
        for name, run in runners.items()
    }
    samples: dict[Key, list[float]] = {name: [] for name in runners}
    for _ in range(repeat_count):
        for name, run in runners.items():
            _wait_until_idle()
            _measure_seconds_per_call(
                run, call_counts[name], device
            )  # wakes threads and refills caches
            samples[name].append(_measure_seconds_per_call(run, call_counts[name], device))
    return samples


def measure_median_seconds(
    runners: Mapping[str, Runner],
    device: torch.device,
    repeat_count: int,
    sample_seconds: float = 0.05,
) -> dict[str, float]:
    """Each runner's median over `sample_timings`."""
    samples = sample_timings(runners, device, repeat_count, sample_seconds)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def _profile_events(run: Runner, activity: ProfilerActivity) -> list[Any]:
    with torch.profiler.profile(
        activities=[activity], profile_memory=True, acc_events=True
    ) as trace:
        run()
    assert trace.profiler is not None
    return sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())


def measure_peak_bytes(run: Runner, device: torch.device = CPU) -> int:
    """Returns the peak of torch's allocator during one call, minus its usage before the call."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    events = _profile_events(run, ProfilerActivity.CPU)
    return compute_peak_bytes(event.nbytes() for event in events if event.name() == "[memory]")


def compute_peak_bytes(size_changes: Iterable[int]) -> int:
    """Returns the peak sum of `size_changes`, ignoring frees of blocks from a previous trace."""
    live_block_counts: Counter[int] = Counter()
    allocated_bytes = peak = 0
    for change in size_changes:
        if change > 0 or live_block_counts[-change] > 0:
            live_block_counts[abs(change)] += 1 if change > 0 else -1
            allocated_bytes += change
            peak = max(peak, allocated_bytes)
    return peak


def list_gpu_events(run: Runner) -> list[Any]:
    """The kernels, copies and fills that one call puts on the GPU."""
    events = _profile_events(run, ProfilerActivity.CUDA)
    return [
        event
        for event in events
        if event.device_type().name == "CUDA" and event.name() != "[memory]"
    ]


def measure_peak_flops(device: torch.device) -> float:
    """In float32: multiply-adds on registers on a CPU, and a large cuBLAS GEMM on a GPU."""
    if device.type == "cuda":
        matrix = torch.randn(8192, 8192, device=device)
        return 2 * 8192**3 / measure_median_seconds({"": lambda: matrix @ matrix}, device, 3)[""]
    thread_count = torch.get_num_threads()
    rates = []
    with ThreadPoolExecutor(thread_count) as pool:
        for _ in range(5):
            start_time = time.perf_counter()
            operations = sum(pool.map(_C.run_multiply_adds, [30_000_000] * thread_count))
            rates.append(operations / (time.perf_counter() - start_time))
    return max(rates)
