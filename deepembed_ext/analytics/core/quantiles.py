"""Quantile outputs: their loss, and their calibration on validation rows.

For each target, a network outputs the point prediction, then one value per quantile level.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import ndtri
from torch import Tensor

from ..._utils.types import Array
from ...ops import native
from ...training.losses import LossFunction, compute_pinball_loss

# Always trained, because calibration scales the 80% interval around the median.
_CALIBRATION_LEVELS = (0.1, 0.5, 0.9)
# Shrinks a scale factor toward 1, as would this many additional rows that need no scaling.
_PRIOR_ROW_COUNT = 10
_POINT_LOSSES: dict[str, LossFunction] = {
    "mae": partial(F.l1_loss, reduction="none"),
    "mse": partial(F.mse_loss, reduction="none"),
}


@dataclass
class Quantiles:
    requested_levels: list[float]
    scale_factors: Array  # for each target, multiplies a quantile's distance from the median

    @classmethod
    def from_levels(cls, levels: Sequence[float] | float | None) -> Self:
        """Validates the `quantiles` parameter of an estimator, and removes duplicates."""
        level_list = [] if levels is None else list(np.atleast_1d(levels))
        if not all(isinstance(level, Real) and 0 < float(level) < 1 for level in level_list):
            raise ValueError(f"quantiles must lie between 0 and 1, but are {levels!r}")
        return cls(list(dict.fromkeys(round(float(level), 7) for level in level_list)), np.ones(1))

    @property
    def levels(self) -> list[float]:
        """The levels that the networks are trained on, in ascending order."""
        if not self.requested_levels:
            return []
        return sorted({*self.requested_levels, *_CALIBRATION_LEVELS})

    @property
    def column_names(self) -> list[str]:
        return [f"q{level:g}" for level in self.requested_levels]

    def get_initial_outputs(self, target_count: int) -> Array:
        """Returns the mean and the quantiles of a standard normal, for each target."""
        return np.tile([0.0, *ndtri(self.levels)], target_count)

    def make_loss(self, point_loss: str | LossFunction, device: torch.device) -> str | LossFunction:
        """Adds the pinball loss of the quantiles to `point_loss`: "mse", "mae" or a function."""
        if not self.requested_levels and native.is_gpu(device):
            return point_loss  # a named loss has a fused CUDA kernel
        compute_point_loss = (
            _POINT_LOSSES[point_loss] if isinstance(point_loss, str) else point_loss
        )
        levels = torch.tensor(self.levels, dtype=torch.float32, device=device)

        def compute_loss(outputs: Tensor, targets: Tensor) -> Tensor:
            if not self.requested_levels:
                return compute_point_loss(outputs, targets)
            outputs = outputs.view(*targets.shape, -1)
            quantile_loss = compute_pinball_loss(levels, outputs[..., 1:], targets, "none").mean(-1)
            return compute_point_loss(outputs[..., 0], targets) + 2 * quantile_loss

        return compute_loss

    def calibrate(self, outputs: Array, targets: Array, weights: Array) -> Self:
        """Returns a copy whose 80% interval covers 80% of `targets`, shape [row, target]."""
        if not self.requested_levels or not targets.size:
            return self
        sorted_outputs = np.sort(outputs.reshape(*targets.shape, -1)[..., 1:])
        lower, median, upper = (
            sorted_outputs[..., self.levels.index(level)] for level in _CALIBRATION_LEVELS
        )
        half_widths = np.where(targets > median, upper - median, median - lower)
        # The scale factor at which the interval would just cover each target.
        row_factors = np.abs(targets - median) / np.maximum(half_widths, 1e-9)
        factors = np.quantile(row_factors, 0.8, 0, weights=weights, method="inverted_cdf")
        shrinkage = len(targets) / (len(targets) + _PRIOR_ROW_COUNT)
        return replace(self, scale_factors=factors.clip(0.05, 20) ** shrinkage)

    def decode_outputs(self, outputs: Array) -> Array:
        """Converts [row, output] to [row, target, 1 + requested level count]."""
        outputs_per_target = 1 + len(self.levels)
        target_count = outputs.shape[1] // outputs_per_target
        outputs = outputs.reshape(len(outputs), target_count, outputs_per_target)
        if not self.requested_levels:
            return outputs
        sorted_outputs = np.sort(outputs[..., 1:])  # prevents quantile crossing
        median = sorted_outputs[..., self.levels.index(0.5), None]
        level_indices = [self.levels.index(level) for level in self.requested_levels]
        offsets = self.scale_factors[:, None] * (sorted_outputs[..., level_indices] - median)
        return np.concatenate([outputs[..., :1], median + offsets], -1)
