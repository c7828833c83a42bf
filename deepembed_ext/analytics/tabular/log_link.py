"""The log link of a long-tailed target: when it applies, its transform and its loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..._utils.types import Array
from ...training.losses import LossFunction
from ..preprocessing.numeric_encoding import Knots, Scaler
from ..preprocessing.schema import EncodedColumns
from .row_keys import hash_rows
from .target_encoding import fit_additive_model

_MIN_POSITIVE_ROWS = 30
# Negative values, such as refunds, are allowed up to these fractions of the rows and of the total.
_MAX_NEGATIVE_ROW_FRACTION, _MAX_NEGATIVE_TOTAL_FRACTION = 0.05, 0.02
_MIN_LOG_STD = 0.5
# The log link must reduce the residuals to this fraction of those of the identity link.
_MAX_RESIDUAL_RATIO = 0.9
_MAX_SELECTION_ROWS = 20_000
_SELECTION_INTERVAL_COUNT = 16
_SELECTION_PRIOR_ROW_COUNT = 2  # small, so that a rare currency gets its own level
# Above this ratio of a target to its prediction, a row's gradient stops growing.
_MAX_GRADIENT_RATIO = 30
# A quantile below this multiple of the shift lies in the point mass at zero.
_ZERO_SHIFT_MULTIPLE = 5
_MAX_LOG = 300


@dataclass
class LogLink:
    """Encodes y as the z-score of log(y + shift). The point output is that of the mean of y."""

    shift: float  # far below the positive values, so that zeros have a logarithm
    scaler: Scaler
    positive_fraction: float

    @classmethod
    def fit(cls, values: Array) -> Self:
        """`values` are sorted, and at least one is positive."""
        positive_values = values[values > 0]
        positive_fraction = len(positive_values) / len(values)
        smallest_value = positive_values[len(positive_values) // 1000]
        # A power of 2 does not reveal the smallest value.
        shift = float(2 ** np.floor(np.log2(0.1 * smallest_value * positive_fraction)))
        scaler = Scaler.from_moments(np.log(values.clip(0) + shift))
        return cls(shift, Scaler(scaler.mean, scaler.std or 1.0), positive_fraction)

    def encode(self, values: Array) -> Array:
        """Negative values mirror positive ones, so that the encoding is invertible."""
        logs = np.log(self.shift) + np.sign(values) * np.log1p(np.abs(values) / self.shift)
        return self.scaler.standardize(logs)

    def decode(self, z_scores: Array) -> Array:
        logs = self.scaler.mean + self.scaler.std * z_scores - np.log(self.shift)
        return self.shift * np.sign(logs) * np.expm1(np.abs(logs).clip(max=_MAX_LOG))

    def decode_quantiles(self, z_scores: Array) -> Array:
        quantiles = self.decode(z_scores)
        has_zeros = self.positive_fraction < 1
        return quantiles * (quantiles > has_zeros * _ZERO_SHIFT_MULTIPLE * self.shift)


def prefers_log_link(values: Array, columns: EncodedColumns) -> bool:
    """Compares the likelihoods of additive models of y and of log(y), as a Box-Cox test does."""
    row_indices, is_negative = np.flatnonzero(values > 0), values < 0
    if (
        len(row_indices) < _MIN_POSITIVE_ROWS
        or is_negative.mean() > _MAX_NEGATIVE_ROW_FRACTION
        or -values[is_negative].sum() > _MAX_NEGATIVE_TOTAL_FRACTION * values[row_indices].sum()
        or np.log(values[row_indices]).std() < _MIN_LOG_STD
    ):
        return False
    if len(row_indices) > _MAX_SELECTION_ROWS:  # sampled by content, so row order has no effect
        hashes = hash_rows(columns.take(row_indices)) ^ hash_rows(values[row_indices, None])
        row_indices = row_indices[np.argsort(hashes)[:_MAX_SELECTION_ROWS]]
    logs, columns = np.log(values[row_indices]), columns.take(row_indices)
    logs -= logs.mean()  # in units of the geometric mean, the Jacobian of the logarithm is 1
    bin_codes = [
        Knots.fit(column, _SELECTION_INTERVAL_COUNT).assign_bins(column)
        for column in columns.numbers.T
    ]
    codes = dict(enumerate([*columns.codes.T, *bin_codes]))
    log_residual_std, identity_residual_std = (
        fit_additive_model(codes, target - target.mean(), _SELECTION_PRIOR_ROW_COUNT)[1].std()
        for target in (logs, np.exp(logs.clip(max=_MAX_LOG)))
    )
    return bool(log_residual_std < _MAX_RESIDUAL_RATIO * identity_residual_std)


def make_point_loss(links: Sequence[LogLink | None], device: torch.device) -> LossFunction:
    """Returns the gamma deviance for each target with a link, and the squared error for others.

    The deviance depends on relative errors, as a squared error of logarithms does, but its
    minimum is at the mean of y and not at the geometric mean.
    """
    parameters = [
        (
            link.scaler.std,
            link.encode(np.zeros(1))[0],
            np.log(_MAX_GRADIENT_RATIO / link.positive_fraction),
        )
        if link
        else (1, 0, 0)
        for link in links
    ]
    stds, encoded_zeros, max_log_ratios = torch.tensor(parameters, dtype=torch.float32).to(device).T
    has_link = torch.tensor([link is not None for link in links], device=device)

    def compute_loss(outputs: Tensor, targets: Tensor) -> Tensor:
        log_ratios = stds * (targets.maximum(encoded_zeros) - outputs)
        capped_log_ratios = log_ratios.minimum(max_log_ratios)
        ratios = capped_log_ratios.exp() * (1 + log_ratios - capped_log_ratios)
        deviances = 2 * (ratios - log_ratios - 1) / stds.square()
        return torch.where(has_link, deviances, (outputs - targets).square())

    return compute_loss
