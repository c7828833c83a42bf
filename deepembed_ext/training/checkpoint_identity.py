"""Checks that a checkpoint belongs to the data of the fit that resumes it."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from .data import BatchLoader, TensorDataset
from .distributed import ProcessGroup
from .fingerprint import Checksums, DataHasher, hash_chunks, hash_indexed_loader
from .loader_batches import LoaderBatches

type ValidationData = TensorDataset | LoaderBatches


class DataIdentity:
    """The checksums of a fit's training and validation data, in every process.

    Data that can only be iterated is hashed while the first epoch consumes it, because another
    pass could be slow or change its state. Only resuming reads it again.
    """

    def __init__(
        self, loader: BatchLoader, validation: ValidationData | None, group: ProcessGroup
    ) -> None:
        self._group = group
        self._sources: dict[str, Any] = {"training": loader.chunk_source or loader.dataset}
        if validation is not None:
            self._sources["validation"] = validation
        self._hashers = {
            role: DataHasher() for role, source in self._sources.items() if _is_sequential(source)
        }
        self._record: dict[str, Any] | None = None

    def observe_chunks(self, role: str, chunks: Iterator[TensorDataset]) -> Iterator[TensorDataset]:
        """Yields `chunks`, and hashes them if this is the first pass over sequential data."""
        hasher = self._hashers.get(role) if self._record is None else None
        for chunk in chunks:
            if hasher is not None:
                hasher.add_chunk(chunk)
            yield chunk

    def get_record(self) -> dict[str, Any]:
        """Returns what a checkpoint stores. Every process must call it after the first epoch."""
        if self._record is None:
            checksums = {
                role: self._hashers[role].checksums
                if role in self._hashers
                else self._hash_source(role, 0)
                for role in self._sources
            }
            chunk_counts = {role: hasher.chunk_count for role, hasher in self._hashers.items()}
            self._record = {"checksums": self._gather(checksums), "chunk_counts": chunk_counts}
        return self._record

    def verify_record(self, record: Mapping[str, Any], path: Path, is_finished: bool) -> None:
        """Raises ValueError if the data differs from that of `record`.

        Arrays that differ between two reads are random, and cannot be compared. They do not
        prevent an interrupted fit from resuming.
        """

        def hash_sources() -> dict[str, list[float]]:
            counts = record["chunk_counts"]
            return self._gather(
                {role: self._hash_source(role, counts.get(role, 0)) for role in self._sources}
            )

        expected, actual = record["checksums"], hash_sources()
        if actual != expected:
            repeated = hash_sources()
            changed_names = [
                name
                for name in {**actual, **expected}
                if expected.get(name) != actual.get(name) == repeated.get(name)
            ]
            if changed_names:
                raise ValueError(
                    f"{path} is the checkpoint of a fit with other data "
                    f"({', '.join(changed_names)}): delete it, or set checkpoint to another file"
                )
            if is_finished:
                raise ValueError(
                    f"{path} is the checkpoint of a finished fit, whose data cannot be compared "
                    "with data that differs on each read: delete it, or seed the data's generator"
                )
        self._record = dict(record)

    def _hash_source(self, role: str, chunk_count: int) -> Checksums:
        source = self._sources[role]
        if isinstance(source, TensorDataset):
            return hash_chunks([source])
        if _is_sequential(source):
            return hash_chunks(islice(source.iterate_chunks(0, False), chunk_count))
        return hash_indexed_loader(source.loader)

    def _gather(self, checksums: Mapping[str, Checksums]) -> dict[str, list[float]]:
        return {
            f"{role} {name}": self._group.gather(checksum)
            for role, role_checksums in checksums.items()
            for name, checksum in role_checksums.items()
        }


def _is_sequential(source: object) -> bool:
    if isinstance(source, LoaderBatches):
        dataset = source.loader.dataset
        return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__")
    return not isinstance(source, TensorDataset)
