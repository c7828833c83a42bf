"""Device time under a CUDA graph, which excludes the host."""

import re
import statistics
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch

from deepembed_ext.bench import measure

Function = Callable[[], Any]


@cache
def _get_capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def capture_graph(function: Function) -> Function:
    """Returns the replay. `torch.cuda.graph` would empty the allocator's cache at each capture."""
    graph, stream = torch.cuda.CUDAGraph(), _get_capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
        graph.capture_begin()
        try:
            function()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph.replay


def _time_calls(function: Function, call_count: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    function()  # so that the GPU is busy while the host queues the first timed call
    start.record()
    for _ in range(call_count):
        function()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end) / call_count


def time_interleaved(
    functions: Mapping[str, Function], repeat_count: int, sample_microseconds: float
) -> dict[str, float]:
    """Each function's median microseconds per call over interleaved samples."""
    samples = {name: [_time_calls(function, 1)] for name, function in functions.items()}
    call_counts = {name: int(sample_microseconds / samples[name][0]) for name in functions}
    for _ in range(repeat_count):
        for name, function in functions.items():
            samples[name].append(_time_calls(function, max(call_counts[name], 1)))
    return {name: statistics.median(times[1:] or times) for name, times in samples.items()}


def profile_kernels(function: Function) -> tuple[int, dict[str, float]]:
    """The launches of one call, and the microseconds that each kernel takes in total."""
    events = measure.list_gpu_events(function)
    totals: Counter[str] = Counter()
    for event in events:
        name = re.sub(r"void |\(anonymous namespace\)|\w*::", "", event.name())
        totals[re.split(r"[<(]", name)[0][:40]] += event.duration_ns()
    return len(events), {name: round(total / 1e3, 1) for name, total in totals.most_common()}
