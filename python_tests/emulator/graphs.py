"""Mocks torch.cuda's streams, events and graphs, so that the code that uses them runs on a CPU.

As on a GPU, a capture has no effect, may not read a tensor's value, and replays into the same
tensors that it returned.
"""

import time
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from deepembed_ext._utils.torch_internals import TorchDispatchMode
from deepembed_ext.training import streams


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.undo_log = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        host_sync_tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        assert host_sync_tags.isdisjoint(op.tags), op
        for schema_argument, value in zip(op._schema.arguments, args, strict=False):
            if schema_argument.alias_info and schema_argument.alias_info.is_write:
                self.undo_log += [(tensor, tensor.clone()) for tensor in tree_leaves(value)]
        result = op(*args, **kwargs)
        if op.namespace != "profiler" and not op.is_view:
            self.calls.append((op, args, kwargs, result))
        return result

    def reset(self):
        self.calls, self.undo_log = [], []

    def replay(self):
        with torch._C._AutoDispatchBelowADInplaceOrView():
            self.run_calls()

    def run_calls(self):
        for op, args, kwargs, captured_result in self.calls:
            for target, value in zip(
                tree_leaves(captured_result), tree_leaves(op(*args, **kwargs)), strict=True
            ):
                if isinstance(target, torch.Tensor) and target is not value:
                    target.data.copy_(value)


@contextmanager
def capture(graph, **_):
    with torch.random.fork_rng(devices=[]), graph:
        yield
    for tensor, original_value in reversed(graph.undo_log):
        tensor.data.copy_(original_value)


class Event:
    def __init__(self, **_):
        self.seconds = None

    def record(self):
        self.seconds = time.perf_counter()

    def synchronize(self):
        assert self.seconds is not None

    def elapsed_time(self, end):
        return (end.seconds - self.seconds) * 1e3


@contextmanager
def mock_cuda_runtime():
    with (
        mock.patch.multiple(
            torch.cuda,
            CUDAGraph=Graph,
            graph=capture,
            graph_pool_handle=mock.Mock(),
            Event=Event,
            current_stream=mock.Mock(),
            stream=nullcontext,
            device=nullcontext,
        ),
        mock.patch.object(streams, "CaptureStream", lambda device: mock.Mock()),
    ):
        yield
