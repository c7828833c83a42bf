"""A fitted model's forecasts for selected grid indices, as arrays, a table, scores or samples."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from ..._utils.types import Array
from ..core.ensemble import Ensemble
from ..core.mc_dropout import make_sampler
from ..core.quantiles import Quantiles
from ..core.scores import Scores, compute_forecast_scores
from .features import Batch, FeatureBuilder
from .indexing import argsort_forecasts
from .time_column import match_time_dtype


@dataclass(frozen=True, eq=False)
class ForecastSet:
    """Row i forecasts `grid_indices[i]` from the cutoff `steps_ahead[i]` steps before it.

    The networks run once, when the table or the scores first need them.
    """

    features: FeatureBuilder
    ensemble: Ensemble
    quantiles: Quantiles
    grid_indices: Array
    steps_ahead: Array

    @cached_property
    def forecasts(self) -> Array:
        """The point forecast and then each quantile, of shape [row, 1 + quantile]."""
        batches = self.features.iterate_batches(self.grid_indices, self.steps_ahead)
        return np.concatenate([self.predict_batch(batch) for batch in batches])

    def predict_batch(self, batch: Batch) -> Array:
        """Returns the forecasts for `batch`, of shape [row, 1 + quantile]."""
        cats, nums = torch.from_numpy(batch.cats), torch.from_numpy(batch.nums)
        outputs = self.quantiles.decode_outputs(self.ensemble.compute_outputs(cats, nums).mean(0))
        return self.features.decode_outputs(batch.scaling, outputs[:, 0], has_quantiles=True)

    def compute_scores(self) -> Scores:
        """Returns the scores of the point forecasts and of the seasonal naive forecasts."""
        actual = self.features.panel.values[self.grid_indices]
        naive = self.features.compute_naive_forecasts(self.grid_indices, self.steps_ahead)
        return compute_forecast_scores(actual, self.forecasts[:, 0], naive)

    def sample_forecasts(self, sample_count: int) -> Array:
        """Returns Monte Carlo dropout samples of shape [sample, row], in `to_frame`'s row order."""
        order = argsort_forecasts(self.features.panel, self.grid_indices, self.steps_ahead)
        sample_outputs, chunks = make_sampler(self.ensemble, True, sample_count), []
        batches = self.features.iterate_batches(self.grid_indices[order], self.steps_ahead[order])
        for cats, nums, scaling in batches:
            outputs = sample_outputs(torch.from_numpy(cats), torch.from_numpy(nums))[..., 0]
            chunks.append(self.features.decode_outputs(scaling, outputs.T).T)
        return np.concatenate(chunks, 1)

    def to_frame(self, include_actuals: bool) -> pd.DataFrame:
        """Returns the ids, time and forecasts, sorted by id, cutoff and time.

        `include_actuals` adds the column "cutoff" and the target.
        """
        panel, roles = self.features.panel, self.features.panel.roles
        order = argsort_forecasts(panel, self.grid_indices, self.steps_ahead)
        grid_indices = self.grid_indices[order]
        series_indices, input_times = (
            panel.series_indices[grid_indices],
            panel.frames[0][roles.time],
        )
        frame = panel.ids.iloc[series_indices].reset_index(drop=True)
        frame[roles.time] = match_time_dtype(panel.get_times(grid_indices), input_times)
        frame[["forecast", *self.quantiles.column_names]] = self.forecasts[order]
        if include_actuals:
            cutoffs = panel.get_times(grid_indices - self.steps_ahead[order], series_indices)
            frame["cutoff"] = match_time_dtype(cutoffs, input_times)
            frame[roles.target] = panel.values[grid_indices]
        return frame
