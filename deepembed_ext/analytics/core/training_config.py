"""The configuration that the trainers receive from an estimator."""

from dataclasses import dataclass

import torch

from ..._utils.types import StrPath


@dataclass(frozen=True)
class TrainingConfig:
    """An estimator's validated parameters, resolved for one fit."""

    uses_paper_architecture: bool
    hidden_size: int
    layer_count: int
    dropout: float
    ensemble_size: int | None
    epochs: float | None
    learning_rate: float
    weight_decay: float
    seed: int
    time_budget: float | None
    deadline: float | None  # a value of time.perf_counter
    device: torch.device
    distributed: bool
    progress: bool | None
    checkpoint_directory: StrPath | None
    # A checkpoint resumes only a fit with an equal fingerprint.
    parameter_fingerprint: str
