"""The estimator that forecasts one or many series from a long table."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from ..._utils.types import Array, StrPath
from ..._utils.validation import check_count
from ..core.base_estimator import EnsembleEstimator
from ..core.docstrings import insert_shared_docstring
from ..core.ensemble import Ensemble
from ..core.quantiles import Quantiles
from ..core.scores import Scores
from ..core.training_config import TrainingConfig
from ..core.types import DataFrameLike, RandomStateLike
from ..files import ColumnType
from ..preprocessing.column_conversion import infer_day_first
from ..preprocessing.dataframes import (
    convert_to_input_library,
    require_columns,
    to_long_table,
    to_name_list,
)
from ..preprocessing.size_limits import check_limit
from ..preprocessing.text_formats import apply_text_formats
from ..preprocessing.vocabulary import Vocabulary
from .absent_rows import MISSING_MODES, create_panel, find_longest_gap
from .encoder import SeriesEncoder
from .features import FeatureBuilder
from .forecast_set import ForecastSet
from .indexing import index_next_steps, index_rolling_steps
from .input_frames import (
    add_discarded_columns,
    check_covariate_coverage,
    drop_total_rows,
    infer_series_formats,
)
from .panel import Panel, Roles, infer_calendar
from .reference import summarize_panel
from .splitting import split_at_start
from .time_column import TimeLike, convert_time_column
from .time_grid import Frequency
from .training import select_loss, train_forecaster

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@insert_shared_docstring
class Forecaster(EnsembleEstimator):
    """Forecasts `horizon` steps of each series in a long table: one row per series and time.

    Args:
        horizon: the number of steps to forecast.
        id: the column, or columns, that identify a series. None for a single series.
        time: a column of dates or integers.
        target: the column to forecast.
        static: columns with one value for each series.
        future: columns whose values are known for the times to forecast.
        past: columns whose values are known only up to the cutoff.
        categorical: numeric covariates to treat as category codes.
        season: the season length in steps. By default it is inferred from the frequency or, for
            integer times, from the autocorrelation.
        quantiles: quantile levels to forecast in addition to the point, such as [0.1, 0.9].
        frequency: the time step: any pandas offset or its name, such as "15min", "B" or "SMS", or
            an integer for integer times. By default it is inferred.
        missing: the meaning of a time without a row. "zero" gives every series a 0 at each such
            time from the table's first to its last. "unknown" treats it as not measured. "auto"
            is "unknown", but raises ValueError if the table seems to omit its zeros.
        min_history: the number of steps that `predict` requires of a series that was long in
            training. By default it is 21 or two seasons, whichever is more.
        loss: "mae" forecasts the median and "mse" the mean. "auto" is "mae", unless more than a
            quarter of the target values are zero.
        {shared_parameters}

    Attributes:
        {shared_attributes}
        loss_: the training loss, "mae" or "mse".
        quantiles_: the quantile levels and their calibration.
    """

    FORMAT_NAME, BASELINE_NAME = "Forecaster", "seasonal naive"
    encoder_: SeriesEncoder
    quantiles_: Quantiles
    loss_: str
    held_out_scores_: Scores

    def __init__(
        self,
        horizon: int,
        id: str | Sequence[str] | None = None,
        time: str = "time",
        target: str = "y",
        static: Sequence[str] = (),
        future: Sequence[str] = (),
        past: Sequence[str] = (),
        categorical: Sequence[str] | None = None,
        season: int | None = None,
        quantiles: Sequence[float] | None = None,
        random_state: RandomStateLike = None,
        *,
        frequency: Frequency = None,
        missing: str = "auto",
        min_history: int | None = None,
        loss: str = "auto",
        case_sensitive: bool | None = None,
        keep_totals: bool = False,
        allow_unknown: bool = False,
        members: int | None = None,
        time_budget: float | None = None,
        epochs: float | None = None,
        network: str = "auto",
        hidden: int = 128,
        layers: int = 2,
        dropout: float = 0.1,
        learning_rate: float = 3e-3,
        weight_decay: float = 0.1,
        device: torch.device | str | None = None,
        checkpoint: StrPath | None = None,
        distributed: bool = False,
        progress: bool | None = False,
    ) -> None:
        self._store_parameters(locals())

    def fit(self, history: DataFrameLike) -> Self:
        """Trains from scratch.

        Args:
            history: a pandas, Polars or Arrow table with the ids, time, target and covariates.

        Returns:
            This estimator.
        """
        config, roles = self._create_training_config(), self.get_roles()
        frame = self._to_frame(history, "the history")
        calendar, history = infer_calendar(roles, frame, self.frequency, self.missing == "zero")
        panel = create_panel(roles, calendar, history, self.missing)
        quantiles, loss = Quantiles.from_levels(self.quantiles), select_loss(self.loss, panel)
        encoder = SeriesEncoder.fit(
            panel,
            int(self.horizon),
            self.season,
            to_name_list(self.categorical),
            config.uses_paper_architecture,
            loss,
        )
        self._train(config, FeatureBuilder(encoder, panel), quantiles, loss, None)
        self.text_formats_ = infer_series_formats(frame, self.get_column_types(), encoder)
        return self

    def partial_fit(self, history: DataFrameLike) -> Self:
        """Continues training, or calls `fit` if the model is not fitted.

        Args:
            history: the new rows. With preceding rows to fill their lags, they teach more.

        Returns:
            This estimator.
        """
        if not self.__sklearn_is_fitted__():
            return self.fit(history)
        config, encoder = self._create_training_config(), self.encoder_
        panel = self._create_panel(self.prepare_table(history, "the history"))
        features = FeatureBuilder(encoder.extend(panel), panel)
        return self._train(config, features, self.quantiles_, self.loss_, self.ensemble_)

    def predict(self, history: DataFrameLike, future: DataFrameLike | None = None) -> DataFrameLike:
        """Forecasts the `horizon` steps after each series' history.

        Args:
            history: a table with the columns of `fit`. It need not be the training data.
            future: the ids, time and future covariates of each step to forecast. Required if the
                model has future covariates. A series that is only in `future` is forecast from
                its static columns there.

        Returns:
            A table of the same library as `history`, sorted by id and time, with the ids, the
            time, "forecast" and one column per quantile, such as "q0.1". It omits the hours,
            weekdays and months at which a series' history never has a value.
        """
        forecasts = self._create_next_forecasts(history, future)
        return convert_to_input_library(history, forecasts.to_frame(include_actuals=False))

    def backtest(
        self, data: DataFrameLike, start: TimeLike, step: int | None = None
    ) -> DataFrameLike:
        """Fits a clone on the rows before `start`, and makes rolling forecasts of the other rows.

        Args:
            data: a table with the columns of `fit`.
            start: the first time to forecast.
            step: the number of time steps between cutoffs. The default is `horizon`.

        Returns:
            A table with the columns of `predict`, "cutoff" (the last time that a forecast could
            read) and the target, sorted by id, cutoff and time.
        """
        forecasts = self.create_backtest_forecasts(data, start, step)
        return convert_to_input_library(data, forecasts.to_frame(include_actuals=True))

    def roll(self, data: DataFrameLike, start: TimeLike, step: int | None = None) -> DataFrameLike:
        """Makes the rolling forecasts of `backtest` with this fitted model.

        Args:
            data: a table with the columns of `fit`.
            start: the first time to forecast. The training data should end before it.
            step: the number of time steps between cutoffs. The default is `horizon`.

        Returns:
            A table with the columns of `backtest`.
        """
        forecasts = self.create_rolling_forecasts(data, start, step)
        return convert_to_input_library(data, forecasts.to_frame(include_actuals=True))

    def scores(self, data: DataFrameLike, start: TimeLike, step: int | None = None) -> Scores:
        """Scores the forecasts of `roll`.

        Args:
            data: a table with the columns of `fit`.
            start: the first time to forecast.
            step: the number of time steps between cutoffs. The default is `horizon`.

        Returns:
            For "MAE", "RMSE" and "sMAPE": [the model's score, the seasonal naive score].
        """
        return self.create_rolling_forecasts(data, start, step).compute_scores()

    def plot(
        self,
        history: DataFrameLike,
        forecast: DataFrameLike | None = None,
        series: object = None,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Plots one series' history, forecast and prediction intervals.

        Args:
            history: a table with the ids, time and target.
            forecast: a result of `predict` or `backtest`. The default is `predict(history)`.
            series: an id, or a tuple of ids. The default is the first series of `forecast`.
            ax: the matplotlib Axes to draw on. By default a new figure is created.

        Returns:
            The Axes.
        """
        from .plotting import plot_forecast  # matplotlib takes a second to import

        forecast = self.predict(history) if forecast is None else forecast
        return plot_forecast(
            self.get_roles(), self._to_frame(history), to_long_table(forecast), series, ax
        )

    def embeddings(self, column: str) -> pd.DataFrame:
        """Returns the learned embeddings, with one row per category.

        Args:
            column: a categorical covariate or an id column. Only ids with at least 200 training
                rows have embeddings.
        """
        vectors = super().embeddings(column)
        id_columns, covariates = self.encoder_.roles.ids, self.encoder_.covariates
        if column not in id_columns:
            return vectors
        id_index = id_columns.index(column)
        labels = covariates.ids[id_index].to_index(column)
        embedded_labels = labels[covariates.get_embedding_mask(id_index)[1:]]
        if embedded_labels.empty:
            raise ValueError(f"the series are too short for {column!r} to have embeddings")
        return vectors[vectors.index.isin(embedded_labels)]

    def sample_predictions(
        self, history: DataFrameLike, future: DataFrameLike | None, samples: int
    ) -> Array:
        """Returns Monte Carlo dropout samples of `predict`'s forecasts, of shape [sample, row].

        Args:
            history: as in `predict`.
            future: as in `predict`.
            samples: the number of samples.
        """
        return self._create_next_forecasts(history, future).sample_forecasts(samples)

    def create_backtest_forecasts(
        self, data: DataFrameLike, start: TimeLike, step: int | None = None
    ) -> ForecastSet:
        """Returns the forecasts of `backtest` as one object that gives both table and scores.

        Args:
            data: a table with the columns of `fit`.
            start: the first time to forecast.
            step: the number of time steps between cutoffs. The default is `horizon`.
        """
        self.validate_parameters()
        if step is not None:
            check_count("step", step)
        frame, time_column = self._to_frame(data), str(self.time)
        require_columns(frame, [time_column])
        day_first = infer_day_first(frame[time_column])
        frame = convert_time_column(frame, time_column)
        training_rows, start = split_at_start(frame, time_column, start, day_first)
        return clone(self).fit(training_rows).create_rolling_forecasts(frame, start, step)

    def create_rolling_forecasts(
        self, data: DataFrameLike, start: TimeLike, step: int | None = None
    ) -> ForecastSet:
        """Returns the forecasts of `roll` as one object that gives both table and scores.

        Args:
            data: a table with the columns of `fit`.
            start: the first time to forecast.
            step: the number of time steps between cutoffs. The default is `horizon`.
        """
        check_is_fitted(self)
        encoder = self.encoder_
        step = encoder.horizon if step is None else step
        check_count("step", step)
        panel = self._create_panel(self.prepare_table(data))
        return self._create_forecasts(
            panel, *index_rolling_steps(panel, encoder.horizon, start, step)
        )

    def prepare_table(self, data: DataFrameLike, name: str = "the data") -> pd.DataFrame:
        """Returns `data` in pandas, without totals, and with its text parsed as in `fit`.

        Args:
            data: a table with the columns of `fit`.
            name: what error messages call it.
        """
        frame = self._to_frame(data, name)
        if not self.__sklearn_is_fitted__():
            return frame
        return apply_text_formats(add_discarded_columns(frame, self.encoder_), self.text_formats_)

    def get_column_types(self) -> dict[str, ColumnType]:
        """Returns the type of each column that the model reads: "number", "text" or "date"."""
        check_is_fitted(self)
        roles = self.encoder_.roles
        column_types: dict[str, ColumnType] = dict.fromkeys(roles.ids, "text")
        column_types[roles.time] = "number" if self.encoder_.calendar.unit == "number" else "date"
        column_types[roles.target] = "number"
        for encoder in self.encoder_.covariates.encoders:
            column_types |= encoder.schema.column_types
        return column_types

    def get_embedded_columns(self) -> dict[str, tuple[int, Vocabulary]]:
        """Returns the embedding table index and the vocabulary of each categorical column."""
        vocabularies = self.encoder_.covariates.get_vocabularies(self.encoder_.roles.ids)
        return {name: (index, vocabularies[name]) for index, name in enumerate(vocabularies)}

    def get_roles(self) -> Roles:
        """Returns the column names by role. Raises ValueError if the parameters conflict."""
        static, future, past = (
            sorted(to_name_list(names)) for names in (self.static, self.future, self.past)
        )
        roles = Roles(to_name_list(self.id), str(self.time), str(self.target), static, future, past)
        roles.case_sensitive = self.case_sensitive
        for name in to_name_list(self.categorical):
            if name not in roles.columns:
                raise ValueError(f"categorical names {name!r}, which is not static, future or past")
        result_columns = ("forecast", "cutoff", *Quantiles.from_levels(self.quantiles).column_names)
        for name in (*roles.ids, roles.time, roles.target):
            if name in result_columns:
                raise ValueError(f"rename the column {name!r}: the result has one of that name")
        return roles

    def validate_parameters(self) -> None:
        """Raises an error that names the first invalid constructor parameter."""
        super().validate_parameters()
        check_count("horizon", self.horizon)
        check_limit("steps of horizon", self.horizon, "resample the data to longer steps")
        if self.season is not None:
            check_count("season", self.season)
            check_limit("steps in a season", self.season, "resample the data to longer steps")
        if self.min_history is not None:
            check_count("min_history", self.min_history, 0)
        if self.missing not in MISSING_MODES:
            raise ValueError(f"missing must be one of {MISSING_MODES}, but is {self.missing!r}")
        if self.loss not in ("auto", "mae", "mse"):
            raise ValueError(f"loss must be 'auto', 'mae' or 'mse', but is {self.loss!r}")

    def _to_frame(self, data: DataFrameLike, name: str = "the data") -> pd.DataFrame:
        roles = self.get_roles()
        frame = to_long_table(data, name, roles.columns)
        return frame if self.keep_totals else drop_total_rows(frame, roles)

    def _create_panel(
        self, history: pd.DataFrame, future: pd.DataFrame | None = None, horizon: int = 0
    ) -> Panel:
        roles, calendar = self.encoder_.roles, self.encoder_.calendar
        return create_panel(roles, calendar, history, self.missing, future, horizon)

    def _train(
        self,
        config: TrainingConfig,
        features: FeatureBuilder,
        quantiles: Quantiles,
        loss: str,
        previous_ensemble: Ensemble | None,
    ) -> Self:
        """Sets the fitted attributes only after training has succeeded."""
        self.ensemble_, self.quantiles_, self.held_out_scores_ = train_forecaster(
            config, features, quantiles, loss, previous_ensemble
        )
        self.encoder_, self.loss_ = features.encoder, loss
        no_rows = np.zeros(0, np.int64)
        forecast_set = ForecastSet(features, self.ensemble_, self.quantiles_, no_rows, no_rows)
        self._update_reference(summarize_panel(forecast_set), previous_ensemble is not None)
        return self

    def _create_next_forecasts(
        self, history: DataFrameLike, future: DataFrameLike | None
    ) -> ForecastSet:
        check_is_fitted(self)
        encoder, roles = self.encoder_, self.encoder_.roles
        if future is None and roles.future:
            raise ValueError(f"pass future, with {roles.future} for the times to forecast")
        history_frame = self.prepare_table(history, "the history")
        future_frame = None if future is None else self.prepare_table(future)
        panel = self._create_panel(history_frame, future_frame, encoder.horizon)
        encoder.check_history_lengths(panel, self.min_history)
        horizon, omits_unscheduled = encoder.horizon, encoder.omits_unscheduled
        grid_indices, steps_ahead = index_next_steps(panel, horizon, omits_unscheduled)
        if (
            future is None
            and len(np.unique(panel.series_indices[grid_indices])) < panel.series_count
        ):
            # A horizon is wholly outside its series' schedule, such as one night.
            lookahead = find_longest_gap(panel)
            panel = self._create_panel(history_frame, None, horizon + lookahead)
            grid_indices, steps_ahead = index_next_steps(panel, horizon, True, lookahead)
        if not len(grid_indices):
            raise ValueError(
                "the history has no values at the hours, weekdays or months of `future`'s steps"
            )
        return self._create_forecasts(panel, grid_indices, steps_ahead)

    def _create_forecasts(
        self, panel: Panel, grid_indices: Array, steps_ahead: Array
    ) -> ForecastSet:
        if not self.allow_unknown:
            check_covariate_coverage(self.encoder_.covariates, panel)
        features = FeatureBuilder(self.encoder_, panel)
        return ForecastSet(features, self.ensemble_, self.quantiles_, grid_indices, steps_ahead)
