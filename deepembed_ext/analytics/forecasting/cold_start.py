"""The baseline of a series with no history: a ridge regression of level on static attributes."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.linear_model import RidgeCV

from ..._utils.types import Array
from ..preprocessing.schema import EncodedColumns

_MAX_SERIES_COUNT, _MAX_CATEGORY_COUNT = 10_000, 300


@dataclass
class ColdStartModel:
    """Predicts levels on the scale arcsinh(value / unit), a logarithm defined for all reals."""

    unit: float
    floor: float  # the lower bound of forecasts
    categories: list[list[int]]  # for each categorical attribute, the codes with a coefficient
    coefficients: Array  # of the numeric attributes, then of `categories`
    intercept: float
    std: float  # of the values around their series' predicted level

    @classmethod
    def fit(cls, values: Array, series_indices: Array, attributes: EncodedColumns) -> Self:
        """Regresses the mean level of each series' `values` on its row of `attributes`."""
        is_observed = ~np.isnan(values)
        values, series_indices = values[is_observed], series_indices[is_observed]
        magnitudes: Array = np.abs(values[values != 0])
        unit = float(np.median(magnitudes)) / 100 if len(magnitudes) else 1.0
        log_values, value_counts = np.arcsinh(values / unit), np.bincount(series_indices)
        sampled_series = np.flatnonzero(value_counts)
        sampled_series = sampled_series[:: len(sampled_series) // _MAX_SERIES_COUNT + 1]
        sums = np.bincount(series_indices, log_values)
        mean_levels = sums[sampled_series] / value_counts[sampled_series]
        categories = []
        for codes in attributes.codes.T:
            ranked_codes = np.argsort(-np.bincount(codes), kind="stable")
            categories.append(ranked_codes[ranked_codes > 0][:_MAX_CATEGORY_COUNT].tolist())
        floor = 0.0 if values.min() >= 0 else -np.inf
        design = _build_design_matrix(attributes.take(sampled_series), categories)
        coefficients, intercept = np.zeros(design.shape[1]), float(mean_levels.mean())
        if design.shape[1] and len(sampled_series) > 2:
            ridge = RidgeCV(np.logspace(-2, 3, 11)).fit(design, mean_levels)
            coefficients, intercept = ridge.coef_, float(ridge.intercept_)
        model = cls(unit, floor, categories, coefficients, intercept, std=0.0)
        model.std = float(np.std(log_values - model.predict_levels(attributes)[series_indices]))
        return model

    def predict_levels(self, attributes: EncodedColumns) -> Array:
        """Returns the level of each row of `attributes`, without a dense design matrix."""
        offset = attributes.numbers.shape[1]
        levels = self.intercept + (attributes.numbers * self.coefficients[:offset]).sum(1)
        for codes, fitted_codes in zip(attributes.codes.T, self.categories, strict=True):
            effects = np.zeros(max([codes.max(), *fitted_codes]) + 1)
            effects[fitted_codes] = self.coefficients[offset : offset + len(fitted_codes)]
            offset += len(fitted_codes)
            levels += effects[codes]
        return levels

    def standardize(self, values: Array, levels: Array) -> Array:
        """Returns the z-scores of `values` around `levels`."""
        log_values: Array = np.arcsinh(values / self.unit)
        return (log_values - levels) / (self.std or np.inf)

    def unstandardize(self, z_scores: Array, levels: Array) -> Array:
        """Inverts `standardize`, with `z_scores` clipped to [-5, 5]."""
        log_values: Array = levels + self.std * z_scores.clip(-5, 5)
        values = self.unit * np.sinh(log_values)
        return np.maximum(values, self.floor)


def _build_design_matrix(attributes: EncodedColumns, categories: list[list[int]]) -> Array:
    one_hot_blocks = [
        codes[:, None] == fitted_codes
        for codes, fitted_codes in zip(attributes.codes.T, categories, strict=True)
    ]
    return np.hstack([attributes.numbers, *one_hot_blocks], dtype=float)
