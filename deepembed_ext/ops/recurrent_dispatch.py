"""Chooses between the kernels of a recurrent layer and PyTorch's op.

On a GPU the choice comes from a table of benchmark results, which `benchmarks/gpu.sh` writes.
A size takes the entry of the next grid point at or above it.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._utils.torch_internals import get_cudnn_rnn_precision, mark_constant
from . import native


class Candidate(NamedTuple):
    """The op's `tile_config` for each pass: (padded hidden size, is fused, cluster size)."""

    forward: tuple[int, ...]
    backward: tuple[int, ...]
    min_capability: int


def _make_candidate(hidden_size: int, fused_passes: int = 0, cluster_size: int = 1) -> Candidate:
    forward, backward = (
        (hidden_size, int(fused_passes > index), cluster_size) for index in range(2)
    )
    return Candidate(forward, backward, 90 if cluster_size > 1 else 80)


FMA = Candidate((), (), 0)
CANDIDATES = {
    "fma": FMA,
    "32_fused": _make_candidate(32, fused_passes=2),
    "64_fused": _make_candidate(64, fused_passes=2),
    "64_fused_forward": _make_candidate(64, fused_passes=1),
    "64": _make_candidate(64),
    "96": _make_candidate(96),
    "128": _make_candidate(128),
    "128_cluster2": _make_candidate(128, cluster_size=2),
    "128_cluster4": _make_candidate(128, cluster_size=4),
    "256_cluster4": _make_candidate(256, cluster_size=4),
    "256_cluster8": _make_candidate(256, cluster_size=8),
}


class SizeClass(NamedTuple):
    """Layers that the same tensor-core kernels fit."""

    name: str
    max_hidden: int
    max_input: int | None
    candidates: tuple[str, ...]  # the first is the fallback if a GPU cannot run the table's entry


_CLUSTERS_128, _CLUSTERS_256 = ("128_cluster2", "128_cluster4"), ("256_cluster4", "256_cluster8")
SIZE_CLASSES = (
    SizeClass("32", 32, 32, ("32_fused",)),
    SizeClass("64", 64, 64, ("64_fused", "64_fused_forward", "64")),
    SizeClass("64_wide_input", 64, None, ("64",)),
    SizeClass("96", 96, None, ("96", *_CLUSTERS_128)),
    SizeClass("128", 128, None, ("128", *_CLUSTERS_128)),
    SizeClass("160", 160, None, _CLUSTERS_256),
    SizeClass("256", 256, None, _CLUSTERS_256),
)
# The FMA kernels keep at most this many units on chip. Above it they take two launches per step.
MAX_FMA_HIDDEN = 128
# Above this hidden size, oneDNN's LSTM is as fast as the CPU kernels, or faster.
MAX_CPU_LSTM_HIDDEN = 384

STEP_COUNTS = (2, 8, 32, 128)
BATCH_SIZES = (4, 64, 128, 256, 1024, 4096)
CUDNN_PREFIX = "cudnn>"  # marks an entry where cuDNN is faster than the named candidate
TABLE_PATH = Path(__file__).with_name("recurrent_dispatch.json")

_allows_torch = True
_forced_candidate: str | None = None


class Selection(NamedTuple):
    """The fastest fused kernels for a call, and whether cuDNN should run instead."""

    candidate: Candidate
    prefers_cudnn: bool


@contextmanager
def force_kernels(candidate: str | None = None) -> Iterator[None]:
    """For checks and tuning: never chooses PyTorch's op, and chooses any `candidate`."""
    global _allows_torch, _forced_candidate
    previous = _allows_torch, _forced_candidate
    _allows_torch, _forced_candidate = False, candidate
    try:
        yield
    finally:
        _allows_torch, _forced_candidate = previous


def allows_torch() -> bool:
    """Whether a layer may run PyTorch's op where that is faster. `force_kernels` forbids it."""
    return _allows_torch


def make_table_key(
    cell_type: int, precision: str, is_training: bool, size_name: str, step_count: int
) -> str:
    """The key of a table row. `precision` is "float32", "tf32" or "half"."""
    mode = "training" if is_training else "inference"
    cell_name = "gru" if cell_type == reference.GRU else "lstm"
    return f"{cell_name} {precision} {mode} {size_name} {step_count}"


@mark_constant
def allows_tf32() -> bool:
    """Whether cuDNN would use TF32 in a recurrent layer."""
    return (
        torch.backends.cudnn.enabled
        and get_cudnn_rnn_precision() == "tf32"
        and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    )


@mark_constant
def _get_capability(device_index: int) -> int:
    return native.get_compute_capability(device_index)


@cache
def _load_table() -> dict[str, list[str]]:
    return json.loads(TABLE_PATH.read_text())["winners"]


@mark_constant  # torch.compile cannot trace the file read
def _get_table_entry(key: str, batch_index: int) -> str:
    return _load_table()[key][batch_index]


def _find_grid_index(grid: Sequence[int], size: int) -> int:
    is_true: Callable[[Any], bool] = bool
    if torch.compiler.is_compiling():
        # A dynamic size counts as large, because a guard would recompile at each grid point.
        from torch.fx.experimental.symbolic_shapes import statically_known_true as is_true
    for index, point in enumerate(grid[:-1]):
        if is_true(size <= point):
            return index
    return len(grid) - 1


def _find_size_class(input_size: int, hidden_size: int) -> SizeClass | None:
    for size_class in SIZE_CLASSES:
        if hidden_size <= size_class.max_hidden and (
            size_class.max_input is None or input_size <= size_class.max_input
        ):
            return size_class
    return None


def select_kernels(
    input: Tensor,
    hidden_size: int,
    cell_type: int,
    dtype: torch.dtype,
    batch_first: bool,
    has_dropout: bool = False,
) -> Selection:
    """Selects the kernels for a 3-dimensional `input` on a GPU."""
    if _forced_candidate is not None:
        return Selection(CANDIDATES[_forced_candidate], False)
    step_count, batch_size = input.shape[int(batch_first)], input.shape[int(not batch_first)]
    size_class = _find_size_class(input.shape[2], hidden_size)
    if size_class is None or batch_size == 0 or cell_type == reference.RELU_LSTM:
        return Selection(FMA, _allows_torch and size_class is None)

    capability = _get_capability(input.device.index)
    precision = "half" if dtype != torch.float32 else "tf32" if allows_tf32() else "float32"
    if capability < CANDIDATES[size_class.candidates[0]].min_capability:
        precision = "float32"
    grid_steps = STEP_COUNTS[_find_grid_index(STEP_COUNTS, step_count)]
    key = make_table_key(cell_type, precision, torch.is_grad_enabled(), size_class.name, grid_steps)
    entry = _get_table_entry(key, _find_grid_index(BATCH_SIZES, batch_size))
    candidate = CANDIDATES[entry.removeprefix(CUDNN_PREFIX)]
    if capability < candidate.min_capability:
        candidate = CANDIDATES[size_class.candidates[0]]
    if not candidate.forward and hidden_size > MAX_FMA_HIDDEN:
        return Selection(candidate, _allows_torch)
    return Selection(
        candidate, entry.startswith(CUDNN_PREFIX) and _is_cudnn_equivalent(dtype, has_dropout)
    )


def amortizes_packing(
    input_size: int, hidden_size: int, step_count: int = 1, batch_size: int = 0
) -> bool:
    """Whether a CPU kernel, which first packs the weights, is faster than PyTorch's step loop.

    The defaults ask whether that holds for every input. The bound is fitted to measurements.
    """
    weights_per_gate = hidden_size * (input_size + hidden_size)
    return weights_per_gate <= (16_384 + 1024 * batch_size) * step_count * step_count


def is_too_wide_for_kernels(hidden_size: int, is_lstm: bool, weight: Tensor) -> bool:
    """Whether a layer with `weight` runs PyTorch's op on padded input of any size."""
    if not weight.is_cpu:
        return hidden_size > SIZE_CLASSES[-1].max_hidden
    return is_lstm and weight.dtype == torch.float32 and hidden_size > MAX_CPU_LSTM_HIDDEN


def prefers_torch_on_cpu(
    input: Tensor, hidden_size: int, batch_first: bool, has_onednn_op: bool
) -> bool:
    """Whether PyTorch's op is faster for a 3-dimensional float32 `input` on the CPU."""
    if not _allows_torch:
        return False
    if has_onednn_op:
        return hidden_size > MAX_CPU_LSTM_HIDDEN
    step_count, batch_size = input.shape[int(batch_first)], input.shape[int(not batch_first)]
    return not amortizes_packing(input.shape[2], hidden_size, step_count, batch_size)


def _is_cudnn_equivalent(dtype: torch.dtype, has_dropout: bool) -> bool:
    """Whether cuDNN can replace the fused kernels with no effect other than on speed."""
    return (
        _allows_torch
        and not torch.compiler.is_compiling()  # a graph break, which fullgraph=True forbids
        and torch.backends.cudnn.enabled
        and dtype != torch.bfloat16  # autocast runs cuDNN in float16
        # cuDNN draws different masks, and a checkpoint's two passes may use different entries.
        and not has_dropout
    )
