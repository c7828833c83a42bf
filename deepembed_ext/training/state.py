"""The state of a fit between epochs, and its checkpoint."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from .._utils.atomic_write import atomic_write
from .averaging import MovingAverage
from .checkpoint_identity import DataIdentity
from .optimizers import Optimizer

_MAX_CHECKPOINT_TIME_FRACTION = 0.05


@dataclass
class History:
    """The losses and duration of a call of `fit`.

    Attributes:
        train_loss: the mean training loss of each epoch.
        validation_loss: the validation loss after each epoch. Empty without validation data.
        step_loss: the loss of each batch, before its update.
        best_epoch: the zero-based epoch of the lowest validation loss. None without validation.
        seconds: the wall time, including the time before a resumed checkpoint.
    """

    train_loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    step_loss: list[float] = field(default_factory=list, repr=False)
    best_epoch: int | None = None
    seconds: float = 0.0


class TrainingState:
    def __init__(self, net: nn.Module, optimizers: list[Optimizer], average: float) -> None:
        self._start_time, self._next_save_seconds = time.perf_counter(), 0.0
        self._net, self._optimizers = net, optimizers
        self.history, self.average, self.is_finished = History(), MovingAverage(net, average), False
        self.dropout_seed: Tensor | None = None
        self.data_identity: DataIdentity | None = None
        self.loader_generators: list[torch.Generator] = []
        self.update_best_state()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start_time

    def update_best_state(self) -> None:
        """Copies the network's current state as the state to restore when the fit ends."""
        state = self._net.state_dict()
        self.best_state = {
            name: value.clone() if isinstance(value, Tensor) else value
            for name, value in state.items()
        }

    def save(self, path: Path, settings: Mapping[str, object], device: torch.device) -> None:
        """Writes a checkpoint, unless that would exceed `_MAX_CHECKPOINT_TIME_FRACTION`."""
        start_seconds = self.seconds
        if start_seconds < self._next_save_seconds and not self.is_finished:
            return
        state = {
            "settings": settings,
            "data": self.data_identity and self.data_identity.get_record(),
            "loader_random": [generator.get_state() for generator in self.loader_generators],
            "history": {**vars(self.history), "seconds": start_seconds},
            "is_finished": self.is_finished,
            "net": self._net.state_dict(),
            "kept": self.best_state,
            "average": self.average.tensors,
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
            "dropout_seed": self.dropout_seed,
            "cpu_random": torch.get_rng_state(),
            "cuda_random": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        }
        with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
            try:
                torch.save(state, file)
            except RuntimeError as error:
                # After a failed write, torch raises another error when it closes the archive.
                if isinstance(error.__context__, OSError | KeyboardInterrupt | SystemExit):
                    raise error.__context__ from None
                raise
        self._next_save_seconds = (
            start_seconds + (self.seconds - start_seconds) / _MAX_CHECKPOINT_TIME_FRACTION
        )

    def resume(self, path: Path, settings: Mapping[str, object], device: torch.device) -> None:
        try:
            state = torch.load(path, device, weights_only=True)
            saved_settings = state["settings"]
        except Exception as error:
            raise ValueError(f"{path} exists, and is not a checkpoint") from error
        if changed_names := [
            name for name in settings if saved_settings.get(name) != settings[name]
        ]:
            raise ValueError(
                f"{path} is the checkpoint of a fit with other {', '.join(changed_names)}: "
                "delete it, or set checkpoint to another file"
            )
        if self.data_identity is not None:
            self.data_identity.verify_record(state["data"], path, state["is_finished"])
        for generator, rng_state in zip(
            self.loader_generators, state["loader_random"], strict=False
        ):
            generator.set_state(rng_state.cpu())
        self.dropout_seed = state["dropout_seed"]
        self.history, self.is_finished = History(**state["history"]), state["is_finished"]
        self._start_time -= self.history.seconds
        self._net.load_state_dict(state["net"])
        self.best_state, self.average.tensors = state["kept"], state["average"]
        for optimizer, optimizer_state in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer_state)
        torch.set_rng_state(state["cpu_random"].cpu())
        if device.type == "cuda" and state["cuda_random"] is not None:
            torch.cuda.set_rng_state(state["cuda_random"].cpu(), device)
