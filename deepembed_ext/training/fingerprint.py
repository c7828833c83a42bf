"""Checksums of data and descriptions of functions, which identify the fit of a checkpoint."""

import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data as torch_data

from .._utils.private_rng import PrivateRng
from .data import TensorDataset, Windows

# A CRC-32 for each input, the target and the weights, by name.
type Checksums = dict[str, int]

_BLOCK_BYTES = 64 << 20  # bounds the host memory for a tensor on a GPU
_MAX_STREAM_BYTES = 1 << 30
_MAX_SAMPLE_COUNT, _MAX_SAMPLE_BYTES = 4096, 64 << 20


class DataHasher:
    """Accumulates the checksums of nested tuples, dicts and arrays."""

    def __init__(self) -> None:
        self.checksums: Checksums = {}
        self.byte_count = self.chunk_count = 0

    def add_chunk(self, dataset: TensorDataset) -> None:
        """Adds a chunk of a stream, up to `_MAX_STREAM_BYTES` in total."""
        if self.byte_count < _MAX_STREAM_BYTES:
            self.chunk_count += 1
            for name, source in dataset.sources.items():
                self.add_value(name, source)

    def add_value(self, name: str, value: object) -> None:
        if isinstance(value, Windows):
            for component in (value.series, value.starts, value.length):
                self.add_value(name, component)
        elif isinstance(value, Mapping | tuple | list):
            for key, element in value.items() if isinstance(value, Mapping) else enumerate(value):
                # A list of numbers is one array, whose length may vary.
                is_array = isinstance(value, list) and isinstance(element, int | float)
                self.add_value(name if is_array else f"{name}[{key!r}]", element)
        elif isinstance(value, Tensor) and value.layout == torch.strided:
            self._add_bytes(name, f"{value.dtype}{list(value.shape)}".encode())
            for block in value.detach().reshape(-1).split(_BLOCK_BYTES // value.element_size()):
                if len(block):
                    # A one-element view counts as contiguous with any stride.
                    flat = block.cpu().contiguous().as_strided(block.shape, (1,))
                    self._add_bytes(name, flat.view(torch.uint8).numpy().data)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._add_bytes(name, f"{value.dtype}{value.shape}".encode() + value.tobytes())
        else:
            self._add_bytes(name, _remove_addresses(repr(value)).encode())

    def _add_bytes(self, name: str, data: bytes | memoryview) -> None:
        self.checksums[name] = zlib.crc32(data, self.checksums.get(name, 0))
        self.byte_count += len(data)


def hash_chunks(chunks: Iterable[TensorDataset]) -> Checksums:
    hasher = DataHasher()
    for chunk in chunks:
        hasher.add_chunk(chunk)
    return hasher.checksums


def hash_indexed_loader(loader: torch_data.DataLoader[Any]) -> Checksums:
    """Hashes a map-style dataset by index, so the result does not depend on the shuffling."""
    hasher = DataHasher()
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    hasher.add_value("batching", [loader.batch_size or 0, loader.drop_last])
    hasher.add_value("collate_fn", describe_function(loader.collate_fn))
    hasher.add_value("sampler", type(sampler).__name__)
    for selection in (sampler, getattr(sampler, "indices", 0), getattr(sampler, "weights", 0)):
        if isinstance(selection, list | tuple | range | np.ndarray | Tensor):
            hasher.add_value("sampler", np.asarray(selection, object).tolist())
    with PrivateRng(0):  # makes random transforms reproducible
        _add_indexed_dataset(hasher, loader.dataset)
    return hasher.checksums


def _add_indexed_dataset(hasher: DataHasher, dataset: Any) -> None:
    if type(dataset) is torch_data.TensorDataset:
        hasher.add_value("dataset", dataset.tensors)
    elif type(dataset) is torch_data.Subset:
        hasher.add_value("indices", np.asarray(dataset.indices))
        _add_indexed_dataset(hasher, dataset.dataset)
    else:
        hasher.add_value("length", len(dataset))
        max_byte_count = hasher.byte_count + _MAX_SAMPLE_BYTES
        for index in np.random.default_rng(0).choice(
            len(dataset), min(len(dataset), _MAX_SAMPLE_COUNT), replace=False
        ):
            if hasher.byte_count < max_byte_count:
                sample = dataset[int(index)]
                is_sequence = isinstance(sample, tuple | list)
                hasher.add_value("dataset", dict(enumerate(sample)) if is_sequence else sample)


def describe_network(net: nn.Module) -> str:
    """Returns the layers with their settings, and which parameters are trained."""
    return _remove_addresses(f"{net!r} {[p.requires_grad for p in net.parameters()]}")


def describe_function(function: object) -> str:
    """Returns a text that is equal across processes for the same name, function or loss module."""
    constants: list[object]
    if isinstance(function, partial):
        constants = [describe_function(function.func), function.args, function.keywords]
    elif isinstance(function, FunctionType):
        # Captured integers and containers are omitted, because they are often counters or logs.
        captured = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the variable is not assigned yet
                captured.append(cell.cell_contents)
        constants = [
            *_iterate_code_constants(function.__code__),
            function.__defaults__,
            *(value for value in captured if isinstance(value, float | str)),
        ]
    else:
        attributes = getattr(function, "__dict__", {}).items()
        constants = [
            function,
            *(pair for pair in attributes if isinstance(pair[1], float | str)),
            *(function.buffers() if isinstance(function, nn.Module) else ()),
        ]
    return _remove_addresses(repr(constants))


def _iterate_code_constants(code: CodeType) -> Iterator[object]:
    yield from (code.co_code, code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code_constants(constant)
        else:  # the order of a set differs between processes
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def _remove_addresses(text: str) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)
