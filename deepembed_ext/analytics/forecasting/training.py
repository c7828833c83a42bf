"""Training of a Forecaster's ensemble, and calibration of its quantiles."""

import math
from dataclasses import replace

import numpy as np
import torch
from pandas.util import hash_pandas_object

from ..._utils.types import Array
from ..core.checkpoints import open_fit_context
from ..core.ensemble import Ensemble, predict_in_blocks
from ..core.ensemble_training import TrainingPlan, train_ensemble
from ..core.network_config import NetworkConfig
from ..core.quantiles import Quantiles
from ..core.scores import Scores, compute_forecast_scores
from ..core.training_config import TrainingConfig
from .features import FeatureBuilder
from .panel import Panel
from .sampler import ExampleSampler

_DEFAULT_ENSEMBLE_SIZE, _EPOCH_COUNT = 4, 16
# Examples grow with the square root of the value count: small tables need more passes.
_EXAMPLES_PER_SQRT_VALUE, _MAX_EXAMPLE_COUNT = 3500, 2_000_000
_LSTM_COST_FACTOR = 8
# Above this fraction of zeros the median is often zero, so the default loss targets the mean.
_INTERMITTENT_ZERO_FRACTION = 0.25


def select_loss(requested_loss: str, panel: Panel) -> str:
    """Resolves "auto" to "mse" for intermittent series, and to "mae" otherwise."""
    if requested_loss != "auto":
        return requested_loss
    zero_fraction = np.mean(panel.get_observed_values() == 0)
    return "mse" if zero_fraction > _INTERMITTENT_ZERO_FRACTION else "mae"


def train_forecaster(
    config: TrainingConfig,
    features: FeatureBuilder,
    quantiles: Quantiles,
    loss: str,
    previous_ensemble: Ensemble | None,
) -> tuple[Ensemble, Quantiles, Scores]:
    """Returns the ensemble, the calibrated quantiles and the validation scores."""
    panel = features.panel
    example_count = _choose_example_count(config, features, is_update=previous_ensemble is not None)
    plan = _create_plan(config, features, quantiles, loss, example_count)
    row_hashes = np.zeros(1, np.int64)
    if config.checkpoint_directory:
        rows = panel.frames[0][panel.roles.columns].astype(str)
        row_hashes = np.sort(hash_pandas_object(rows, index=False))
    with open_fit_context(config, [row_hashes], previous_ensemble) as context:
        process_group = context.process_group
        batch_count = math.ceil(example_count / process_group.size / _EPOCH_COUNT / plan.batch_size)
        sampler = ExampleSampler(
            features,
            batch_count * plan.batch_size,
            context.seed,
            process_group.rank,
            validates_on_latest=previous_ensemble is None,
        )
        ensemble = train_ensemble(config, plan, sampler, context, previous_ensemble)

    grid_indices, steps_ahead = sampler.select_validation_pairs()
    if not (plan.early_stopping_run_count and len(grid_indices)):
        return ensemble, quantiles, {}
    is_update = previous_ensemble is not None
    return ensemble, *_calibrate_and_score(
        ensemble, features, quantiles, grid_indices, steps_ahead, is_update
    )


def _choose_example_count(
    config: TrainingConfig, features: FeatureBuilder, is_update: bool
) -> float:
    """Returns the number of examples that one network trains on, over all epochs."""
    value_count = len(features.panel.get_observed_values())
    if config.epochs:
        return config.epochs * value_count
    example_count = min(_EXAMPLES_PER_SQRT_VALUE * value_count**0.5, _MAX_EXAMPLE_COUNT)
    if is_update:
        # A small update makes no more passes over its values than `fit` did over its own.
        example_count *= min(value_count / features.encoder.value_count, 1) ** 0.5
    cost_factor = _LSTM_COST_FACTOR if features.encoder.uses_paper_architecture else 1
    return max(example_count, value_count / 4) / cost_factor


def _create_plan(
    config: TrainingConfig,
    features: FeatureBuilder,
    quantiles: Quantiles,
    loss: str,
    example_count: float,
) -> TrainingPlan:
    uses_paper_architecture = features.encoder.uses_paper_architecture
    initial_bias = quantiles.get_initial_outputs(1)
    numeric_feature_count = features.build_batch(np.array([0]), np.array([1])).nums.shape[-1]
    network_config = NetworkConfig.create(
        "lstm" if uses_paper_architecture else "dnn",
        features.cardinalities,
        numeric_feature_count,
        config.hidden_size,
        config.layer_count,
        len(initial_bias),
        config.dropout,
        uses_paper_architecture,
    )
    return TrainingPlan(
        network_config=network_config,
        initial_bias=initial_bias,
        loss=quantiles.make_loss(loss, config.device),
        has_numeric_target=True,
        ensemble_size=config.ensemble_size or _DEFAULT_ENSEMBLE_SIZE,
        early_stopping_run_count=0 if config.epochs and not quantiles.requested_levels else 1,
        epoch_count=_EPOCH_COUNT,
        row_count=len(features.panel.get_observed_values()),
        early_stopping_factor=1.0,
        # Errors correlate across series, so the validation loss is noisy and needs a tolerance.
        loss_tolerance=1e9 if config.epochs else 0.015,
        batch_size=int(np.clip(2 ** round(math.log2(example_count**0.5 / 2)), 32, 1024)),
    )


def _calibrate_and_score(
    ensemble: Ensemble,
    features: FeatureBuilder,
    quantiles: Quantiles,
    grid_indices: Array,
    steps_ahead: Array,
    is_update: bool,
) -> tuple[Quantiles, Scores]:
    """Uses the first network, the only one that did not train on the validation rows."""
    cats, nums, scaling = features.build_batch(grid_indices, steps_ahead)
    network = ensemble.networks[0]
    outputs = predict_in_blocks(network, torch.from_numpy(cats), torch.from_numpy(nums))
    # An interval of any width covers a constant series, so it says nothing about calibration.
    is_informative = features.compute_error_scales(scaling) > 1e-9 * np.abs(scaling.baseline)
    if is_update:
        # An update's first rows lack their history, so their errors overstate those of `predict`.
        history_ends: Array = grid_indices - steps_ahead + 1
        history_lengths = history_ends - features.panel.get_series_starts(grid_indices)
        is_informative &= history_lengths >= features.encoder.min_history_length
    targets = features.encode_targets(scaling, grid_indices)[is_informative]
    calibrated = quantiles.calibrate(outputs[is_informative], targets, np.ones(len(targets)))
    if is_update:
        value_count = len(features.panel.get_observed_values()) * is_informative.mean()
        weight = min(value_count / features.encoder.value_count, 1)
        factors = calibrated.scale_factors**weight * quantiles.scale_factors ** (1 - weight)
        calibrated = replace(calibrated, scale_factors=factors)
    forecasts = features.decode_outputs(scaling, outputs)[:, 0]
    naive = features.compute_naive_forecasts(grid_indices, steps_ahead)
    return calibrated, compute_forecast_scores(
        features.panel.values[grid_indices], forecasts, naive
    )
