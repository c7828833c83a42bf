"""The members of the estimators that explanations use."""

from typing import Protocol

import pandas as pd

from ..._utils.types import Array
from ..core.reference_population import ReferencePopulation
from ..core.scores import Scores
from ..core.types import DataFrameLike
from ..files import ColumnType
from ..forecasting.encoder import SeriesEncoder
from ..forecasting.forecast_set import ForecastSet
from ..forecasting.time_column import TimeLike
from ..preprocessing.schema import EncodedColumns
from ..preprocessing.vocabulary import Vocabulary
from ..tabular.encoder import TableEncoder
from ..tabular.targets import ClassTarget, NumericTarget


class ExplainableModel(Protocol):
    """Any fitted estimator."""

    BASELINE_NAME: str
    held_out_scores_: Scores
    reference_: ReferencePopulation | None

    def embeddings(self, column: str) -> pd.DataFrame: ...

    def learning_curves(self) -> pd.DataFrame: ...

    def get_column_types(self) -> dict[str, ColumnType]: ...

    def get_embedded_columns(self) -> dict[str, tuple[int, Vocabulary]]: ...


class ExplainableTableModel(ExplainableModel, Protocol):
    """A fitted Classifier or Regressor."""

    columns_: list[str]
    target_names_: list[str]
    encoder_: TableEncoder
    target_: ClassTarget | NumericTarget
    has_single_target: bool

    def align_columns(self, frame: pd.DataFrame, has_names: bool, /) -> pd.DataFrame: ...

    def predict_encoded(self, columns: EncodedColumns, /) -> Array: ...


class ExplainableForecaster(ExplainableModel, Protocol):
    """A fitted Forecaster."""

    encoder_: SeriesEncoder

    def prepare_table(self, data: DataFrameLike) -> pd.DataFrame: ...

    def create_rolling_forecasts(self, data: DataFrameLike, start: TimeLike) -> ForecastSet: ...
