"""Streams the encoded training rows of a table in shuffled chunks, from memory or from disk."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple, Self

import numpy as np

from ..._utils.types import Array
from ...training import Stream
from ..core.ensemble_training import TrainingChunk
from .encoder import TableEncoder

_CHUNK_ROW_COUNT = 4096
MAX_VALIDATION_ROWS = 30_000
_MAX_VALIDATION_CELLS = 20_000_000
SHARD_BYTES = 64 << 20


class TrainingRows(NamedTuple):
    cats: Array
    nums: Array
    targets: Array
    weights: Array
    split_hashes: Array  # uniform in [0, 1), and equal for duplicates of a row

    @classmethod
    def concatenate(cls, chunks: Iterable[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*chunks, strict=True)))

    def select_rows(self, row_indices: Array) -> Self:
        return type(self)(*(array.take(row_indices, 0) for array in self))


class DiskShards:
    """Rows distributed randomly over shards, so that a sorted table still gives mixed batches.

    All shards are segments of `file`, which must be empty and open for reading and writing.
    """

    def __init__(
        self,
        file: IO[bytes],
        chunks: Iterable[TrainingRows],
        row_count: int,
        rng: np.random.Generator,
    ) -> None:
        self._file = file
        self._segments: list[list[tuple[int, int]]] = []  # (offset, row count), for each shard
        for chunk in chunks:
            arrays = chunk._asdict()
            if not self._segments:
                self._row_dtype = np.dtype(
                    [(name, array.dtype, array.shape[1:]) for name, array in arrays.items()]
                )
                shard_count = row_count * self._row_dtype.itemsize // SHARD_BYTES + 1
                self._segments = [[] for _ in range(shard_count)]
            packed_rows = np.empty(len(chunk.targets), self._row_dtype)
            for name, array in arrays.items():
                packed_rows[name] = array
            partitions = np.array_split(rng.permutation(len(packed_rows)), len(self))
            for shard_index, row_indices in zip(
                rng.permutation(len(self)), partitions, strict=True
            ):
                self._segments[shard_index].append((self._file.tell(), len(row_indices)))
                self._file.write(packed_rows[row_indices].tobytes())

    def __len__(self) -> int:
        return len(self._segments)

    def __getitem__(self, shard_index: int) -> TrainingRows:
        buffer = bytearray()
        for offset, row_count in self._segments[shard_index]:
            self._file.seek(offset)
            buffer += self._file.read(row_count * self._row_dtype.itemsize)
        packed_rows = np.frombuffer(buffer, self._row_dtype)
        return TrainingRows(
            *(np.ascontiguousarray(packed_rows[name]) for name in TrainingRows._fields)
        )


type Shards = Sequence[TrainingRows] | DiskShards


@dataclass
class BatchStream:
    """The `TrainingData` of a table. Each network has a different set of validation rows."""

    encoder: TableEncoder
    shards: Shards
    sample: TrainingRows  # the source of validation rows: all rows, unless they are on disk
    validation_fraction: float
    rows_per_epoch: int
    seed: int
    is_weighted: bool
    output_count: int
    eval_rows: TrainingRows | None  # replace the validation rows; validation_fraction is then 0

    def get_validation_rows(self, network_index: int) -> TrainingRows:
        rows = self.eval_rows or self.sample
        if self.eval_rows:
            row_indices = np.argsort(rows.split_hashes, kind="stable")
        else:
            row_indices = np.flatnonzero(self._compute_validation_mask(rows, network_index))
            if len(row_indices) == len(rows.targets):  # no row would remain for training
                row_indices = row_indices[:0]
        cells_per_row = rows.cats.shape[1] + rows.nums.shape[1] + self.output_count
        max_row_count = min(MAX_VALIDATION_ROWS, _MAX_VALIDATION_CELLS // cells_per_row)
        return rows.select_rows(row_indices[:max_row_count])

    def get_validation_data(self, network_index: int) -> TrainingChunk | None:
        rows = self.get_validation_rows(network_index)
        return self._to_chunk(rows, None) if len(rows.targets) else None

    def create_stream(self, network_index: int, excludes_validation: bool) -> Stream:
        shuffled_shards = self._cycle_shards(network_index, excludes_validation)
        shard, pending_rows = next(shuffled_shards)
        rows_processed = 0

        def consume_rows(row_count: int) -> Iterator[tuple[TrainingRows, Array]]:
            """Yields the next `row_count` rows, as row indices for each shard that they span."""
            nonlocal shard, pending_rows, rows_processed
            while row_count:
                if not len(pending_rows):
                    shard, pending_rows = next(shuffled_shards)
                row_indices, pending_rows = pending_rows[:row_count], pending_rows[row_count:]
                rows_processed += len(row_indices)
                row_count -= len(row_indices)
                yield shard, row_indices

        def generate_chunks(epoch: int) -> Iterator[TrainingChunk]:
            for _ in consume_rows(epoch * self.rows_per_epoch - rows_processed):
                pass  # a resumed fit skips the rows of its completed epochs
            rng = np.random.default_rng([self.seed, network_index, epoch, 0])
            for offset in range(0, self.rows_per_epoch, _CHUNK_ROW_COUNT):
                row_count = min(_CHUNK_ROW_COUNT, self.rows_per_epoch - offset)
                rows = TrainingRows.concatenate(
                    source_shard.select_rows(row_indices)
                    for source_shard, row_indices in consume_rows(row_count)
                )
                yield self._to_chunk(rows, rng)

        return Stream(self.rows_per_epoch, generate_chunks)

    def _compute_validation_mask(self, rows: TrainingRows, network_index: int) -> Array:
        interval_start = network_index * self.validation_fraction
        return (rows.split_hashes - interval_start) % 1 < self.validation_fraction

    def _cycle_shards(
        self, network_index: int, excludes_validation: bool
    ) -> Iterator[tuple[TrainingRows, Array]]:
        """Yields each shard with the shuffled indices of its training rows, indefinitely."""
        rng = np.random.default_rng([self.seed, network_index])
        while True:
            for shard_index in rng.permutation(len(self.shards)).tolist():
                shard = self.shards[shard_index]
                is_validation = self._compute_validation_mask(shard, network_index)
                if excludes_validation and not is_validation.all():
                    row_indices = np.flatnonzero(~is_validation)
                else:
                    row_indices = np.arange(len(is_validation))
                yield shard, rng.permutation(row_indices)

    def _to_chunk(self, rows: TrainingRows, rng: np.random.Generator | None) -> TrainingChunk:
        """With `rng`, random categories are masked as unknown."""
        cats = rows.cats if rng is None else self.encoder.mask_categories(rows.cats, rng)
        return (cats, rows.nums), rows.targets, rows.weights if self.is_weighted else None
