"""Random training examples for a Forecaster: pairs of a grid index and a number of steps ahead."""

from collections.abc import Iterator

import numpy as np

from ..._utils.types import Array
from ...training import Stream
from .features import Batch, FeatureBuilder

# ((cats, nums), targets, weights)
type Examples = tuple[tuple[Array, Array], Array, Array]

_CHUNK_ROW_COUNT, _MAX_VALIDATION_ROW_COUNT = 2048, 16_384
# Time is split into about this many blocks, of which every eighth is for validation. One contiguous
# validation window would be biased by the seasonal effects that it happens to contain.
_TIME_BLOCK_COUNT, _VALIDATION_BLOCK_STRIDE = 64, 8
# Going back from a series' end, the sampling probability halves over this fraction of its length.
_RECENCY_HALF_LIFE = 0.4
_COLD_START_FRACTION = 0.03
_WEIGHT_EXPONENT = 0.5


class ExampleSampler:
    """The `TrainingData` of a Forecaster.

    Args:
        features: the feature builder of the training panel.
        epoch_row_count: the number of examples in one epoch of this process.
        seed: the seed that all processes share.
        rank: this process's rank.
        validates_on_latest: whether the last block of time is for validation. Continued training
            needs that block for training.
    """

    def __init__(
        self,
        features: FeatureBuilder,
        epoch_row_count: int,
        seed: int,
        rank: int,
        validates_on_latest: bool,
    ) -> None:
        self._features, self._epoch_row_count = features, epoch_row_count
        self._seed, self._rank = seed, rank
        panel = features.panel
        self._observed_indices = np.flatnonzero(~np.isnan(panel.values))

        median_length = np.median(np.diff(panel.bounds))
        block_length = min(features.encoder.horizon, median_length // _VALIDATION_BLOCK_STRIDE)
        block_length = int(max(block_length, median_length // _TIME_BLOCK_COUNT, 1))
        positions = panel.get_positions(self._observed_indices)
        blocks_from_end = (positions.max() - positions) // (panel.calendar.step * block_length)
        first_block = 0 if validates_on_latest else _VALIDATION_BLOCK_STRIDE // 2
        self._is_validation = blocks_from_end % _VALIDATION_BLOCK_STRIDE == first_block
        if self._is_validation.mean() > 0.5:
            self._is_validation[:] = False

        series_indices = panel.series_indices[self._observed_indices]
        errors = features.smoothing_states["error"][self._observed_indices]
        error_sums = np.bincount(series_indices, np.nan_to_num(errors))
        mean_errors = error_sums / np.bincount(series_indices).clip(1)
        self._mean_errors = np.maximum(mean_errors, 1e-300)

    def create_stream(self, network_index: int, excludes_validation: bool) -> Stream:
        """Returns the training examples of one network, which differ in each epoch."""
        panel = self._features.panel
        candidates = self._observed_indices[~(self._is_validation & excludes_validation)]
        candidate_bounds = np.searchsorted(candidates, panel.bounds)
        cold_start_fraction = _COLD_START_FRACTION
        if panel.series_count == 1:
            cold_start_fraction /= 10

        def generate_chunks(epoch: int) -> Iterator[Examples]:
            rng = np.random.default_rng([self._seed, network_index, epoch, self._rank])
            for offset in range(0, self._epoch_row_count, _CHUNK_ROW_COUNT):
                row_count = min(_CHUNK_ROW_COUNT, self._epoch_row_count - offset)
                series = panel.series_indices[rng.choice(candidates, row_count)]
                starts, ends = candidate_bounds[series], candidate_bounds[series + 1]
                ages = (_sample_relative_ages(row_count, rng) * (ends - starts)).astype(int)
                candidate_indices: Array = ends - 1 - ages
                grid_indices = candidates[np.maximum(candidate_indices, starts)]
                force_cold_start = rng.random(row_count) < cold_start_fraction
                steps_ahead = self._sample_steps_ahead(grid_indices, rng)
                batch = self._features.build_batch(grid_indices, steps_ahead, rng, force_cold_start)
                yield self._build_examples(grid_indices, batch)

        return Stream(self._epoch_row_count, generate_chunks)

    def select_validation_pairs(self) -> tuple[Array, Array]:
        """Returns grid indices, none of them the first of its series, and their steps ahead."""
        indices = self._observed_indices[self._is_validation]
        indices = indices[indices > self._features.panel.get_series_starts(indices)]
        row_count = min(_MAX_VALIDATION_ROW_COUNT, len(indices) * self._features.encoder.horizon)
        indices = indices[np.arange(row_count) * len(indices) // max(row_count, 1)]
        return indices, self._sample_steps_ahead(indices, np.random.default_rng(self._seed))

    def get_validation_data(self, network_index: int) -> Examples | None:
        """Returns the validation examples, which all networks share, or None if there are none."""
        grid_indices, steps_ahead = self.select_validation_pairs()
        if not len(grid_indices):
            return None
        batch = self._features.build_batch(grid_indices, steps_ahead)
        return self._build_examples(grid_indices, batch)

    def _sample_steps_ahead(self, grid_indices: Array, rng: np.random.Generator) -> Array:
        history_lengths = grid_indices - self._features.panel.get_series_starts(grid_indices)
        return rng.integers(history_lengths.clip(1, self._features.encoder.horizon)) + 1

    def _build_examples(self, grid_indices: Array, batch: Batch) -> Examples:
        cats, nums, scaling = batch
        mean_errors = self._mean_errors[self._features.panel.series_indices[grid_indices]]
        scales = self._features.compute_error_scales(scaling)
        # A small scale inflates scaled errors that are small in the target's units.
        error_ratios: Array = scales / mean_errors
        weights = np.minimum(error_ratios, 100) ** _WEIGHT_EXPONENT
        weights = np.where(scaling.is_cold_start, 1, weights.clip(1e-3)).astype(np.float32)
        return (cats, nums), self._features.encode_targets(scaling, grid_indices), weights


def _sample_relative_ages(count: int, rng: np.random.Generator) -> Array:
    """Samples an exponential distribution truncated to [0, 1], by inverting its CDF."""
    probability_mass = 1 - 0.5 ** (1 / _RECENCY_HALF_LIFE)
    survival_probabilities: Array = 1 - rng.random(count) * probability_mass
    return -_RECENCY_HALF_LIFE * np.log2(survival_probabilities)
