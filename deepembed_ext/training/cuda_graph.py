"""Capturing functions as CUDA graphs."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._utils.torch_internals import release_capture_pool
from ..ops import native
from .streams import StreamLease

# Each chunk of a Stream may end in a batch of a new size, and each captured graph holds memory.
MAX_CAPTURE_COUNT = 8


@contextmanager
def _capturing(stream: torch.cuda.Stream) -> Iterator[torch.cuda.CUDAGraph]:
    """`torch.cuda.graph`, except that a failed capture leaves no memory or state behind."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    try:
        with (
            torch.cuda.stream(stream),  # torch.cuda.graph leaves it current after a failed capture
            # Thread-local, so that CUDA calls by other threads do not end the capture.
            torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"),
        ):
            yield graph
    except BaseException:
        graph.reset()  # the traceback would keep its memory pool alive
        if stream.device.type == "cuda":
            _end_invalidated_capture(stream, pool)
        raise


def _end_invalidated_capture(stream: torch.cuda.Stream, pool: tuple[int, int]) -> None:
    """After an illegal call, torch 2.11 leaves its allocator and generator in capture mode."""
    if not release_capture_pool(stream.device.index, pool):
        return  # torch has ended the capture itself
    # Only the end of a successful capture takes the generator out of capture mode.
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local"):
        torch.zeros(1, device=stream.device)


class Graph:
    """Calls `function` eagerly a few times, and from then on replays it as a CUDA graph.

    Arguments must keep their shapes. Each replay returns the same tensors, overwritten.
    `side_functions` take no arguments, and are captured on parallel streams of the same graph.
    """

    # Optimizer state and library handles must exist before the capture.
    WARM_UP_CALLS = 3

    def __init__(
        self,
        function: Callable[..., Any],
        device: torch.device,
        lease: StreamLease | None = None,
        side_functions: Sequence[Callable[[], None]] = (),
    ) -> None:
        self._function, self._side_functions = function, side_functions
        self._graph: torch.cuda.CUDAGraph | None = None
        self._lease = lease or StreamLease(device)
        self._arguments: list[Tensor] = []
        self._results: Any = None
        self._warm_up_count = 0

    def __call__(self, *arguments: Tensor) -> Any:
        if self._graph is None:
            with (
                torch.cuda.device(self._lease.device),
                # Autograd's worker thread would need a separate cuBLAS handle and workspace.
                torch.autograd.set_multithreading_enabled(False),
            ):
                if self._warm_up_count < self.WARM_UP_CALLS:
                    return self._warm_up(arguments)
                self._graph = self._capture(arguments)
        for static_argument, argument in zip(self._arguments, arguments, strict=True):
            static_argument.copy_(argument)
        self._graph.replay()
        return self._results

    def close(self) -> None:
        """Frees the graph and its memory, even if a traceback still refers to this object."""
        self._graph, self._arguments, self._results = None, [], None

    def _warm_up(self, arguments: tuple[Tensor, ...]) -> Any:
        # On the capture's streams: an autograd node that outlives the call keeps its stream.
        self._warm_up_count += 1
        return self._run_on_streams(self._prepare_streams(), arguments)

    def _capture(self, arguments: tuple[Tensor, ...]) -> torch.cuda.CUDAGraph:
        # An op that detected a previous step's error would synchronize, which ends a capture.
        native.raise_data_errors(self._lease.device)
        self._arguments = [argument.clone() for argument in arguments]
        streams = self._prepare_streams()
        with _capturing(streams[0]) as graph:
            self._results = self._run_on_streams(streams, self._arguments)
        return graph

    def _prepare_streams(self) -> list[torch.cuda.Stream]:
        return self._lease.prepare_streams(1 + len(self._side_functions))

    def _run_on_streams(self, streams: list[torch.cuda.Stream], arguments: Sequence[Tensor]) -> Any:
        """Forks from the current stream, runs a function on each of `streams`, and joins them."""
        current_stream = torch.cuda.current_stream()
        for stream in streams:
            stream.wait_stream(current_stream)
        try:
            for stream, function in zip(streams[1:], self._side_functions, strict=True):
                with torch.cuda.stream(stream):
                    function()
            with torch.cuda.stream(streams[0]):
                return self._function(*arguments)
        finally:  # a capture with an unjoined stream fails, which would mask the first error
            for stream in streams:
                current_stream.wait_stream(stream)


class Branch(NamedTuple):
    """Work that is independent of other branches. Equal keys mean equal kernels and addresses."""

    key: Hashable
    function: Callable[[], None]


class GraphCache:
    """Runs each set of branches as one graph, and keeps the most recently used graphs."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lease = device, StreamLease(device)
        self._graphs: dict[Hashable, Graph] = {}
        self._latest_branches: list[Branch] = []

    def run_branches(self, branches: list[Branch]) -> None:
        if branches != self._latest_branches:
            self._latest_graph, self._latest_branches = self._get_graph(branches), branches
        self._latest_graph()

    def close(self) -> None:
        self._latest_branches = []
        while self._graphs:
            self._graphs.popitem()[1].close()

    def _get_graph(self, branches: list[Branch]) -> Graph:
        keys, (function, *side_functions) = zip(*branches, strict=True)
        graph = self._graphs.pop(keys, None)
        if len(self._graphs) == MAX_CAPTURE_COUNT:
            self._graphs.pop(next(iter(self._graphs))).close()
        self._graphs[keys] = graph or Graph(function, self._device, self._lease, side_functions)
        return self._graphs[keys]
