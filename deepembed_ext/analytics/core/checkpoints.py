"""The checkpoint directory from which a fit resumes, until its result has been saved."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..._utils.atomic_write import atomic_write
from ..._utils.types import Array, StrPath
from ...training.distributed import ProcessGroup
from .ensemble import Ensemble
from .training_config import TrainingConfig

_MANIFEST_NAME = "deepembed-fit.json"


class FitContext(NamedTuple):
    """The state that all networks and processes of one fit share."""

    seed: int
    process_group: ProcessGroup
    checkpoint_directory: Path | None

    def get_checkpoint_path(self, network_index: int) -> Path | None:
        if self.checkpoint_directory is None:
            return None
        return self.checkpoint_directory / f"deepembed-member-{network_index}.pt"

    def mark_finished(self, ensemble: Ensemble) -> None:
        """Records that the checkpoint holds `ensemble`, so that saving it deletes the files."""
        if self.checkpoint_directory is not None and self.process_group.rank == 0:
            manifest = _read_manifest(self.checkpoint_directory)
            _write_manifest(
                self.checkpoint_directory, manifest | {"result": _hash_weights(ensemble)}
            )


def delete_finished_checkpoint(directory: StrPath | None, ensemble: Ensemble) -> None:
    """Deletes the checkpoint in `directory`, if it is that of the fit that returned `ensemble`."""
    if directory is None:
        return
    directory = Path(directory)
    # The result is saved, so a missing or unreadable checkpoint is not an error.
    with suppress(OSError, ValueError):
        manifest = _read_manifest(directory)
        if manifest.get("result") == _hash_weights(ensemble):
            _delete_network_checkpoints(directory)
            (directory / _MANIFEST_NAME).unlink()
            if manifest["made_folder"]:
                directory.rmdir()  # fails if it contains other files


def _read_manifest(directory: Path) -> dict[str, Any]:
    return json.loads((directory / _MANIFEST_NAME).read_text(encoding="utf-8"))


def _write_manifest(directory: Path, manifest: dict[str, Any]) -> None:
    with atomic_write(directory / _MANIFEST_NAME) as temporary_path:
        temporary_path.write_text(json.dumps(manifest), encoding="utf-8")


def _delete_network_checkpoints(directory: Path) -> None:
    for path in directory.glob("*deepembed-member-*.pt"):
        path.unlink()


def _hash_weights(ensemble: Ensemble) -> str:
    digest = hashlib.sha256()
    for array in ensemble.weights[0].values():
        digest.update(array.tobytes())
    return digest.hexdigest()


def _compute_fingerprint(
    config: TrainingConfig, data: Sequence[Array], previous_ensemble: Ensemble | None
) -> str:
    digest = hashlib.sha256(config.parameter_fingerprint.encode())
    initial_weights = previous_ensemble.weights[0].values() if previous_ensemble else ()
    for array in (*data, *initial_weights):
        digest.update(array.tobytes())
    return digest.hexdigest()


@contextmanager
def open_fit_context(
    config: TrainingConfig, data: Sequence[Array], previous_ensemble: Ensemble | None
) -> Iterator[FitContext]:
    """Yields the context of a new or resumed fit.

    A resumed fit uses the seed in the checkpoint. It must have the same parameters in `config`,
    the same `previous_ensemble`, and the same arrays in `data`, which identify the training data.
    Another fit replaces a finished checkpoint, and raises ValueError for an unfinished one.
    """
    process_group = ProcessGroup(config.distributed, config.device)
    seed = int(process_group.gather(config.seed)[0])
    if config.checkpoint_directory is None:
        yield FitContext(seed, process_group, None)
        return
    fingerprint = _compute_fingerprint(config, data, previous_ensemble)
    directory = Path(config.checkpoint_directory)
    time_budget = None if config.time_budget is None else float(config.time_budget)
    is_resumed, is_new_directory = False, not directory.exists()
    if process_group.path_exists(directory / _MANIFEST_NAME):
        manifest = _read_manifest(directory)
        is_resumed, is_new_directory = (
            manifest["fingerprint"] == fingerprint,
            manifest["made_folder"],
        )
        if "result" in manifest:
            is_resumed &= manifest["time_budget"] == time_budget
        elif not is_resumed:
            raise ValueError(
                f"{directory} contains the checkpoint of a fit with other data or settings: "
                "delete it, or set checkpoint to another directory"
            )
        seed = manifest["seed"] if is_resumed else seed
    process_group.gather(0)  # barrier: every process reads the directory before rank 0 writes
    directory.mkdir(parents=True, exist_ok=True)
    if process_group.rank == 0:
        if not is_resumed:
            _delete_network_checkpoints(directory)
        manifest = {"fingerprint": fingerprint, "seed": seed, "time_budget": time_budget}
        _write_manifest(directory, manifest | {"made_folder": is_new_directory})
    process_group.gather(0)  # barrier: no process resumes a file that rank 0 deletes
    yield FitContext(seed, process_group, directory)
    process_group.gather(0)  # barrier: every process finishes before one saves and deletes
