"""`explain`, and the object that it returns."""

from collections.abc import Callable, Hashable
from typing import cast

import numpy as np
import pandas as pd
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from ..._utils.atomic_write import atomic_write
from ..._utils.types import StrPath
from ..._utils.validation import check_count
from ..core.types import FeaturesLike, RandomStateLike, TargetsLike
from ..forecasting.forecaster import Forecaster
from ..forecasting.time_column import TimeLike
from ..tabular.base import TableModel
from .adapter import ModelAdapter
from .dependence import Dependence
from .embedding_map import MIN_CATEGORY_COUNT, EmbeddingMap
from .forecast_adapter import ForecastAdapter
from .importance import Importance
from .shapley import Shapley
from .tabular_adapter import TabularAdapter


class Explanation:
    """The result of `explain`. Importance, dependence, Shapley values and maps are cached.

    Args:
        adapter: the model and its sampled rows.
        seed: the seed of the permutations, the coalitions and t-SNE.
    """

    def __init__(self, adapter: ModelAdapter, seed: int) -> None:
        self._adapter, self._seed = adapter, seed
        self._cache: dict[Hashable, object] = {}

    def __repr__(self) -> str:
        adapter = self._adapter
        return f"<Explanation of the {adapter.output_name}, on {adapter.data_description}>"

    def scores(self) -> pd.DataFrame:
        """Returns the model's and the baseline's scores, by metric. Empty without targets."""
        return self._adapter.tabulate_scores(self._adapter.compute_scores())

    def importance(self, repeats: int = 3) -> Importance:
        """Computes permutation importance: the increase in loss when a column is randomized.

        Args:
            repeats: the number of times that each column takes random training values.

        Returns:
            An object with `.table`, indexed by column, and `.plot(ax=None)`.
        """
        check_count("repeats", repeats)
        return self._compute_cached(Importance.compute, repeats, self._seed)

    def partial_dependence(self, column: str, points: int = 20) -> Dependence:
        """Computes the mean prediction with a column set to each of several values.

        Args:
            column: the column to vary.
            points: the number of values: training quantiles, or the most frequent categories.

        Returns:
            An object with `.table`, indexed by value, and `.plot(ax=None)`.
        """
        check_count("points", points)
        if str(column) not in (valid_columns := list(self._adapter.column_types)):
            raise ValueError(f"{column!r} has no partial dependence; these do: {valid_columns}")
        return self._compute_cached(Dependence.compute, str(column), points)

    def shapley(
        self, rows: int | None = None, background: int = 16, coalitions: int | None = None
    ) -> Shapley:
        """Computes each column's contribution to individual predictions. Requires shap.

        Args:
            rows: the number of rows to explain. The default is 100, or down to 30 for wide tables.
            background: the number of synthetic training rows, up to 256, that supply the values of
                absent columns.
            coalitions: the number of column subsets to evaluate. The default is 240 plus 2 per
                column. The values are exact if this covers all subsets.

        Returns:
            An object with `.table` of shape [row, column], `.base`, `.prediction`, `.data` and
            `.plot(ax=None)`.
        """
        if rows is not None:
            check_count("rows", rows)
        if coalitions is not None:
            check_count("coalitions", coalitions, 2 * len(self._adapter.columns))
        check_count("background", background)
        return self._compute_cached(Shapley.compute, rows, background, coalitions, self._seed)

    def embedding_map(self, column: str, neighbours: int = 5, most: int = 2000) -> EmbeddingMap:
        """Projects a column's embeddings to two dimensions, with each category's effect.

        Args:
            column: a column with embeddings.
            neighbours: the number of nearest neighbors to compare each category with.
            most: the maximum number of categories. The most frequent ones are selected.

        Returns:
            An object with `.table`, indexed by category, `.standouts` and `.plot(ax=None)`.
        """
        check_count("neighbours", neighbours)
        check_count("most", most, MIN_CATEGORY_COUNT)
        return self._compute_cached(EmbeddingMap.compute, str(column), neighbours, most, self._seed)

    def report(self, path: StrPath) -> None:
        """Writes the scores, the learning curve and the plots as one self-contained HTML page.

        Args:
            path: the file to write.
        """
        from .report import render_report  # matplotlib takes a second to import

        with atomic_write(path) as temporary_path:
            temporary_path.write_text(render_report(self, self._adapter), "utf-8", "replace")

    def _compute_cached[Result](self, compute: Callable[..., Result], *args: Hashable) -> Result:
        if (key := (compute, *args)) not in self._cache:
            self._cache[key] = compute(self._adapter, *args)
        return cast(Result, self._cache[key])


def explain(
    model: TableModel | Forecaster,
    data: FeaturesLike,
    y: TargetsLike | None = None,
    *,
    output: object = None,
    start: TimeLike | None = None,
    rows: int = 2000,
    random_state: RandomStateLike = 0,
) -> Explanation:
    """Explains a fitted model on `data`, with its training population as the reference.

    Args:
        model: a fitted Classifier, Regressor or Forecaster.
        data: a table with the model's columns, preferably of rows that it was not trained on.
        y: a table model's targets, or their column name. The default is the training target's
            column, if `data` has it.
        output: the class whose probability is explained, or one of a Regressor's targets. The
            default is the second of two classes, the most frequent of more, or the first target.
        start: the first time of a Forecaster's rolling forecasts. By default they cover the last
            fifth of the times, limited to about 60,000 forecasts, but at least one horizon.
        rows: the number of rows to sample.
        random_state: the seed of the sample, the permutations and the embedding map.

    Returns:
        An Explanation, whose methods compute each result on demand.
    """
    model_type = type(model).__name__
    if not isinstance(model, TableModel | Forecaster):
        raise TypeError(
            f"model must be a Classifier, a Regressor or a Forecaster, not a {model_type}"
        )
    check_is_fitted(model)
    check_count("rows", rows)
    seed = int(check_random_state(random_state).randint(2**31 - 1))
    # A separate stream, or the first permutation of `importance` would repeat the sample's.
    rng = np.random.default_rng([seed, 1])
    if isinstance(model, Forecaster):
        if y is not None or output is not None:
            raise ValueError("y and output are not for a Forecaster, whose target is in the data")
        return Explanation(ForecastAdapter(model, data, start, rows, rng), seed)
    if start is not None:
        raise ValueError(f"start is for a Forecaster, not a {model_type}")
    return Explanation(TabularAdapter(model, data, y, output, rows, rng), seed)
