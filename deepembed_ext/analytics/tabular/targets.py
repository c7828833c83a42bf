"""The targets of a table model, class labels or numbers, and their conversion to network outputs.

Encoded targets have shape [row, target] and hold class indices or z-scores.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax

from ..._utils.types import Array
from ...training.losses import LossFunction
from ..core.quantiles import Quantiles
from ..core.scores import Scores, compute_class_scores, compute_error_scores
from ..preprocessing.column_conversion import has_text_dtype, to_numbers
from ..preprocessing.numeric_encoding import Scaler
from ..preprocessing.schema import EncodedColumns
from ..preprocessing.size_limits import check_limit
from ..preprocessing.vocabulary import UNKNOWN, Vocabulary
from .log_link import LogLink, make_point_loss, prefers_log_link
from .target_outliers import fit_inlier_bounds

# Target encoding uses at most this many of the most frequent classes, or of the first targets.
_MAX_CENTERED_TARGETS = 4
# With more rows times classes, the offsets take one step, which keeps no outputs in memory.
_MAX_ITERATED_CELLS = 4_000_000
_MAX_OFFSET_ROWS = 100_000
# With this fraction of exact zeros, quantiles are shifted one by one and not scaled: an interval
# that ends at zero covers more than its 80%, and on a log scale its width is arbitrary.
_MIN_IDENTITY_ZERO_FRACTION, _MIN_LOG_ZERO_FRACTION = 0.1, 0.01
# Shrinks a shift toward 0, as would this many more rows beyond the quantile that need none.
_PRIOR_TAIL_ROW_COUNT = 3


def _check_target_values(is_invalid: Array, column_name: object, description: str) -> None:
    if is_invalid.any():
        raise ValueError(
            f"the target {column_name!r} is {description} in {is_invalid.sum():,} of its rows, "
            f"first in row {is_invalid.argmax() + 1:,}: remove those rows, or fill them in"
        )


def _merge_spellings(counts: pd.Series, case_sensitive: bool | None) -> tuple[pd.Series, bool]:
    """Sums the `counts` of each class under its most frequent spelling."""
    spellings = sorted(counts.items(), key=lambda item: (-item[1], str(item[0])))
    table = pd.DataFrame(spellings, columns=["label", "count"])
    vocabulary = Vocabulary.fit(table["label"], case_sensitive)
    classes = table.groupby(vocabulary.encode(table["label"]))
    return classes["count"].sum().set_axis(classes["label"].first()), vocabulary.case_sensitive


@dataclass
class ClassTarget:
    labels: Array  # sorted
    class_priors: Array
    offsets: Array  # added to the logits, so that the mean probabilities match the training rows
    row_count: int = 0  # over all fits
    case_sensitive: bool = False

    @classmethod
    def fit(cls, targets: pd.DataFrame, case_sensitive: bool | None = None) -> Self:
        column = targets.iloc[:, 0]
        _check_target_values(column.isna().to_numpy(), column.name, "missing")
        counts = column.value_counts()
        counts = counts[counts > 0]
        if column.dtype.kind == "f":
            _check_target_values(np.isinf(column.to_numpy(float)), column.name, "infinity")
            if any(counts.index % 1) and len(counts) > min(len(column) / 2, 20):
                raise ValueError(
                    f"Unknown label type: {column.name!r} is continuous, so it needs a Regressor"
                )
        if has_text_dtype(column):
            counts, case_sensitive = _merge_spellings(counts, case_sensitive)
        check_limit("classes", len(counts), f"to predict {column.name!r}, use a Regressor")
        if len(counts) < 2:
            raise ValueError(f"the target {column.name!r} has only one class")
        labels = counts.index.tolist()
        if len({isinstance(label, str) for label in labels}) > 1:
            raise ValueError(f"the target {column.name!r} mixes text with other values")
        sorted_labels = np.array(sorted(labels), object)
        class_priors = counts.to_numpy(float)[np.argsort(np.array(labels, object))] / len(column)
        if all(isinstance(label, int | float) for label in labels):
            sorted_labels = np.array(sorted_labels.tolist())
        return cls(
            sorted_labels, class_priors, np.zeros(len(labels)), case_sensitive=bool(case_sensitive)
        )

    def with_priors_from(self, targets: pd.DataFrame) -> Self:
        """Returns a copy with the class frequencies of `targets`, where some may be absent."""
        class_indices = self.encode(targets)[:, 0].astype(int)
        counts = np.bincount(class_indices, minlength=len(self.labels)).clip(0.5)
        return replace(self, class_priors=counts / counts.sum())

    def extend(self, targets: pd.DataFrame) -> Self:
        """The classes are fixed by the first fit."""
        return self

    def find_inliers(self, targets: pd.DataFrame) -> Array:
        return np.ones(len(targets), bool)

    def find_class_indices(self, column: pd.Series) -> Array:
        """Returns the class index of each value in `column`, or -1 if it is not a class."""
        labels = pd.Series(self.labels)
        vocabulary = Vocabulary.fit(labels, self.case_sensitive)
        if len(vocabulary.labels) < len(labels):
            raise ValueError(
                f"the target {column.name!r} has distinct labels that normalize to the same class"
            )
        codes = vocabulary.encode(column)
        return np.where(codes == UNKNOWN, -1, np.argsort(vocabulary.encode(labels))[codes - 1])

    def encode_labels(self, column: pd.Series) -> Array:
        """Like `find_class_indices`, but raises ValueError for a value that is not a class."""
        class_indices = self.find_class_indices(column)
        if (class_indices < 0).any():
            label = column.iloc[class_indices.argmin()]
            raise ValueError(f"{label!r} is not one of the model's classes, {self.labels.tolist()}")
        return class_indices

    def encode(self, targets: pd.DataFrame) -> Array:
        column = targets.iloc[:, 0]
        _check_target_values(column.isna().to_numpy(), column.name, "missing")
        return self.encode_labels(column).astype(np.float32)[:, None]

    def compute_centered_targets(self, encoded_targets: Array) -> Array:
        """Returns the indicators of the most frequent classes minus their priors, [class, row]."""
        class_count = 1 if len(self.labels) == 2 else _MAX_CENTERED_TARGETS
        class_indices = np.argsort(-self.class_priors, kind="stable")[:class_count, None]
        return (class_indices == encoded_targets.T) - self.class_priors[class_indices]

    def get_initial_outputs(self, encoded_targets: Array) -> Array:
        """Returns the logits of the priors. A binary model has a single logit."""
        logits = np.log(self.class_priors)
        return logits[1:] - logits[0] if len(logits) == 2 else logits

    def make_loss(self, device: torch.device) -> str:
        return "cross_entropy"

    def decode_outputs(self, outputs: Array) -> Array:
        """Converts [row, output] to probabilities of shape [row, class]."""
        logits = np.pad(outputs, [(0, 0), (len(self.labels) - outputs.shape[1], 0)])
        return softmax(logits + self.offsets, 1)

    def compute_scores(self, predictions: Array, encoded_targets: Array) -> Scores:
        class_indices = encoded_targets[:, 0].astype(int)
        return compute_class_scores(class_indices, predictions, self.class_priors)

    @property
    def max_offset_rows(self) -> int | None:
        """The number of rows whose outputs `compute_offsets` needs."""
        return _MAX_OFFSET_ROWS

    def compute_offsets(
        self, output_chunks: Iterable[Array], encoded_targets: Array, weights: Array
    ) -> Array:
        """Returns the offsets at which the mean probabilities equal the weighted class frequencies.

        `output_chunks` covers the first `max_offset_rows` of `encoded_targets` and `weights`.
        """
        class_totals = np.bincount(encoded_targets[:, 0].astype(int), weights, len(self.labels))
        frequencies, weights = class_totals / class_totals.sum(), weights[:_MAX_OFFSET_ROWS]
        is_iterated = frequencies.all() and len(weights) * len(self.labels) <= _MAX_ITERATED_CELLS
        if is_iterated:
            output_chunks = [np.concatenate(list(output_chunks))]
        candidate = replace(self, offsets=np.zeros(len(self.labels)))
        for _ in range(200 if is_iterated else 1):
            probability_totals, start = np.zeros(len(self.labels)), 0
            for outputs in output_chunks:
                chunk_weights = weights[start : start + len(outputs), None]
                probability_totals += (chunk_weights * candidate.decode_outputs(outputs)).sum(0)
                start += len(outputs)
            ratios = frequencies / np.maximum(probability_totals / weights.sum(), 1e-30)
            step = np.log(np.where(frequencies > 0, ratios, 1))  # 0 for a class with no rows
            candidate.offsets = candidate.offsets + step
            if np.abs(step).max() < 1e-4:
                break
        return candidate.offsets


@dataclass
class NumericTarget:
    names: list[str]
    scalers: list[Scaler]
    lower_bounds: Array  # 0 for a target that was never negative, otherwise -inf
    quantiles: Quantiles
    offsets: Array  # added to the point outputs, so that their mean matches the training rows
    log_links: list[LogLink | None]  # None for the identity link
    inlier_bounds: Array  # [target, 2]; a row with a target outside them is not trained on
    quantile_shifts: Array  # [target, requested level]; added to the z-scores of nonzero quantiles
    outlier_count: int = 0  # the number of such rows, over all fits
    row_count: int = 0  # over all fits

    @classmethod
    def fit(
        cls,
        targets: pd.DataFrame,
        columns: EncodedColumns,
        quantile_levels: Sequence[float] | None,
        link: str,
        outliers: str,
    ) -> Self:
        """`columns` are the features. The other arguments are parameters of the Regressor."""
        values, quantiles = to_finite_array(targets), Quantiles.from_levels(quantile_levels)
        inlier_bounds = np.array(
            [
                (outliers == "drop" and fit_inlier_bounds(column, columns)) or (-np.inf, np.inf)
                for column in values.T
            ]
        )
        is_inlier = _is_within(values, inlier_bounds)
        if not is_inlier.all():
            values, columns = values[is_inlier], columns.take(is_inlier)
        scalers, log_links = [], []
        for name, column in zip(targets, values.T, strict=True):
            if link == "log" and column.mean() <= 0:
                raise ValueError(f"link is 'log', but the mean of {name!r} is not positive")
            has_log_link = link == "log" or (link == "auto" and prefers_log_link(column, columns))
            # Sorting makes the rounding of the sums independent of the row order.
            sorted_column = np.sort(column)
            scalers.append(Scaler.from_moments(sorted_column))
            log_links.append(LogLink.fit(sorted_column) if has_log_link else None)
        lower_bounds = np.where(values.min(0) >= 0, 0, -np.inf)
        offsets = np.zeros(len(scalers))
        return cls(
            list(targets),
            scalers,
            lower_bounds,
            quantiles,
            offsets,
            log_links,
            inlier_bounds,
            np.zeros((len(scalers), len(quantiles.requested_levels))),
        )

    def widen_inlier_bounds(self, targets: pd.DataFrame, columns: EncodedColumns) -> Self:
        """Returns a copy whose bounds also admit the values that are not isolated in `targets`."""
        inlier_bounds = self.inlier_bounds.copy()
        for column, bounds in zip(self._to_aligned_array(targets).T, inlier_bounds, strict=True):
            if new_bounds := fit_inlier_bounds(column, columns):
                bounds[:] = min(bounds[0], new_bounds[0]), max(bounds[1], new_bounds[1])
        return replace(self, inlier_bounds=inlier_bounds)

    def extend(self, targets: pd.DataFrame) -> Self:
        """Returns a copy that allows for a target becoming negative, or no longer constant."""
        values = self._to_aligned_array(targets)
        values = values[_is_within(values, self.inlier_bounds)]
        scalers = [
            Scaler(scaler.mean, scaler.std or float(np.abs(column - scaler.mean).max(initial=0)))
            for scaler, column in zip(self.scalers, values.T, strict=True)
        ]
        return replace(
            self,
            scalers=scalers,
            lower_bounds=np.where(values.min(0, initial=0) < 0, -np.inf, self.lower_bounds),
            outlier_count=self.outlier_count + len(targets) - len(values),
        )

    def find_inliers(self, targets: pd.DataFrame) -> Array:
        return _is_within(self._to_aligned_array(targets), self.inlier_bounds)

    @property
    def encoding_scalers(self) -> list[Scaler]:
        """The scalers with a std of 0 replaced by 1, so that encoding is always invertible."""
        return [Scaler(scaler.mean, scaler.std or 1.0) for scaler in self.scalers]

    @property
    def max_offset_rows(self) -> int | None:
        """The total of a long-tailed target depends on a few rows, so it needs all of them."""
        return None if any(self.log_links) else _MAX_OFFSET_ROWS

    def encode(self, targets: pd.DataFrame) -> Array:
        return self._encode_values(self._to_aligned_array(targets))

    def decode_targets(self, encoded_targets: Array) -> Array:
        """Inverts `encode`."""
        columns = zip(
            self.log_links, self.encoding_scalers, encoded_targets.T.astype(np.float64), strict=True
        )
        return np.column_stack(
            [
                link.decode(z_scores) if link else scaler.mean + scaler.std * z_scores
                for link, scaler, z_scores in columns
            ]
        )

    def compute_centered_targets(self, encoded_targets: Array) -> Array:
        """Returns the clipped z-scores of the first targets, shape [target, row]."""
        return encoded_targets.T[:_MAX_CENTERED_TARGETS].clip(-5, 5)

    def get_initial_outputs(self, encoded_targets: Array) -> Array:
        """Returns the mean and the marginal quantiles of each target."""
        means = self._encode_values(np.array([[scaler.mean for scaler in self.scalers]]))
        return np.vstack([means, np.quantile(encoded_targets, self.quantiles.levels, 0)]).T.ravel()

    def make_loss(self, device: torch.device) -> str | LossFunction:
        point_loss = make_point_loss(self.log_links, device) if any(self.log_links) else "mse"
        return self.quantiles.make_loss(point_loss, device)

    def decode_outputs(self, outputs: Array) -> Array:
        """Converts [row, output] to [row, target, 1 + quantile count], in the targets' units."""
        z_scores = self.quantiles.decode_outputs(outputs).copy()
        z_scores[..., 0] += self.offsets
        if self.quantile_shifts.any():
            is_nonzero = self._decode_z_scores(z_scores)[..., 1:] != 0
            shifted_scores = np.sort(z_scores[..., 1:] + is_nonzero * self.quantile_shifts)
            level_ranks = np.argsort(np.argsort(self.quantiles.requested_levels))
            z_scores[..., 1:] = shifted_scores[..., level_ranks]
        return self._decode_z_scores(z_scores)

    def _decode_z_scores(self, z_scores: Array) -> Array:
        means = np.array([[scaler.mean] for scaler in self.scalers])
        stds = np.array([[scaler.std] for scaler in self.scalers])
        predictions = np.maximum(means + stds * z_scores, self.lower_bounds[:, None])
        for index, link in enumerate(self.log_links):
            if link:
                predictions[:, index, 0] = link.decode(z_scores[:, index, 0]).clip(0)
                predictions[:, index, 1:] = link.decode_quantiles(z_scores[:, index, 1:])
        return predictions

    def compute_scores(self, predictions: Array, encoded_targets: Array) -> Scores:
        scores: Scores = {}
        for index, actual in enumerate(self.decode_targets(encoded_targets).T):
            baseline = np.full(len(actual), self.scalers[index].mean)
            suffix = f" of {self.names[index]}" if len(self.names) > 1 else ""
            scores |= compute_error_scores(actual, predictions[:, index, 0], baseline, suffix)
        return scores

    def compute_offsets(
        self, output_chunks: Iterable[Array], encoded_targets: Array, weights: Array
    ) -> Array:
        """Returns the offsets at which each target's weighted total equals that of its predictions.

        `output_chunks` covers the first `max_offset_rows` of `encoded_targets` and `weights`.
        """
        point_outputs = np.concatenate(
            [self.quantiles.decode_outputs(outputs)[..., 0] for outputs in output_chunks]
        )
        weights = weights[: len(point_outputs)]
        means = np.average(self.decode_targets(encoded_targets[: len(weights)]), 0, weights)
        encoded_means = self._encode_values(means[None])[0]
        lower_bounds = np.where(list(map(bool, self.log_links)), 0, self.lower_bounds)
        offsets = np.zeros(len(self.names))
        for _ in range(50):  # iterated, because the lower bound cancels part of each step
            predictions = np.maximum(self.decode_targets(point_outputs + offsets), lower_bounds)
            step = encoded_means - self._encode_values(np.average(predictions, 0, weights)[None])[0]
            offsets += step
            if np.abs(step).max() < 1e-6:
                break
        return offsets

    def calibrate_quantiles(self, outputs: Array, encoded_targets: Array, weights: Array) -> Self:
        if not self.quantiles.requested_levels:
            return self
        quantiles = self.quantiles.calibrate(outputs, encoded_targets, weights)
        zero_fractions = (
            encoded_targets == self._encode_values(np.zeros((1, len(self.names))))
        ).mean(0)
        min_fractions = [
            _MIN_LOG_ZERO_FRACTION if link else _MIN_IDENTITY_ZERO_FRACTION
            for link in self.log_links
        ]
        has_zeros = zero_fractions >= min_fractions
        quantiles = replace(
            quantiles, scale_factors=np.where(has_zeros, 1, quantiles.scale_factors)
        )
        z_scores, shifts = quantiles.decode_outputs(outputs), np.zeros_like(self.quantile_shifts)
        is_used = (self._decode_z_scores(z_scores)[..., 1:] != 0) & (weights > 0)[:, None, None]
        residuals = encoded_targets[..., None] - z_scores[..., 1:]
        for index, level_index in zip(
            *np.nonzero(has_zeros[:, None] & is_used.any(0)), strict=True
        ):
            rows, level = is_used[:, index, level_index], quantiles.requested_levels[level_index]
            shift = np.quantile(
                residuals[rows, index, level_index],
                level,
                weights=weights[rows],
                method="inverted_cdf",
            )
            tail_count = rows.sum() * min(level, 1 - level)
            shifts[index, level_index] = shift * tail_count / (tail_count + _PRIOR_TAIL_ROW_COUNT)
        return replace(self, quantiles=quantiles, quantile_shifts=shifts)

    def _encode_values(self, values: Array) -> Array:
        columns = zip(self.log_links, self.encoding_scalers, values.T, strict=True)
        return np.column_stack(
            [
                link.encode(column) if link else scaler.standardize(column)
                for link, scaler, column in columns
            ]
        )

    def _to_aligned_array(self, targets: pd.DataFrame) -> Array:
        """Matches the columns by name if they have the fitted names, and otherwise by position."""
        if targets.shape[1] != len(self.names):
            raise ValueError(
                f"the model has {len(self.names)} targets, but y has {targets.shape[1]}"
            )
        return to_finite_array(targets[self.names] if set(targets) == set(self.names) else targets)


type Target = ClassTarget | NumericTarget


def _is_within(values: Array, bounds: Array) -> Array:
    return ((bounds[:, 0] <= values) & (values <= bounds[:, 1])).all(1)


def to_finite_array(targets: pd.DataFrame) -> Array:
    """Returns shape [row, target], and raises ValueError for a missing or infinite value."""
    columns = [to_numbers(targets[name]) for name in targets]
    for name, column in zip(targets, columns, strict=True):
        _check_target_values(~np.isfinite(column), name, "NaN or infinity")
    return np.stack(columns, 1)
