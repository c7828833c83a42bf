"""Partial dependence: the mean prediction with one column set to the same value in every row."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from .adapter import InsufficientDataError, ModelAdapter
from .plotting import (
    BLUE,
    GRAY,
    compute_figure_height,
    prepare_axes,
    set_axis_label,
    set_row_labels,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_ROW_COUNT = 500


@dataclass(eq=False)
class Dependence:
    """The result of `Explanation.partial_dependence`.

    Attributes:
        table: the mean "prediction", indexed by the column's value.
        output: a description of the explained output.
        is_categorical: whether the values are categories, which are sorted by prediction.
    """

    table: pd.DataFrame
    output: str
    is_categorical: bool

    @classmethod
    def compute(cls, adapter: ModelAdapter, column: str, point_count: int) -> Self:
        """Evaluates the model of `adapter` at up to `point_count` training values of `column`."""
        is_categorical = adapter.column_types[column] == "text"
        if is_categorical:
            # The effect of an id is the mean forecast of its series, so the data must have it.
            is_id = column in adapter.id_columns
            codes = (adapter.rank_codes if is_id else adapter.rank_training_codes)(column)
            codes = codes[:point_count]
            values = adapter.get_vocabulary(column).to_index(column)[codes - 1]
        else:
            values = _select_grid_values(adapter.get_training_values(column), point_count)
        if values.empty:
            raise InsufficientDataError(f"{column!r} has no value that the model knows")
        if is_categorical:
            means = adapter.compute_category_effects(column, codes, _MAX_ROW_COUNT)
        else:
            means = adapter.compute_mean_predictions(column, pd.Series(values), _MAX_ROW_COUNT)
        table = pd.DataFrame({"prediction": means}, values)
        if is_categorical:
            table = table.sort_values("prediction", ascending=False, kind="stable")
        return cls(table, adapter.output_name, is_categorical)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plots the mean prediction against the value, and returns the Axes.

        Args:
            ax: the matplotlib Axes to draw on. By default a new figure is created.
        """
        values, means = self.table.index, self.table["prediction"]
        if self.is_categorical:
            ax = prepare_axes(ax, 5, compute_figure_height(len(values)))
            ax.plot(means, range(len(values)), "o", color=BLUE)
            ax.grid(axis="y", color=GRAY, alpha=0.2)
            set_row_labels(ax, values)
        else:
            ax = prepare_axes(ax, 5, 3.2)
            ax.plot(values, means, "o-", color=BLUE, markersize=3)
            if values.dtype.kind == "M":
                ax.tick_params(axis="x", labelrotation=30)
        set_axis_label(ax.yaxis if self.is_categorical else ax.xaxis, values.name)
        set_axis_label(ax.xaxis if self.is_categorical else ax.yaxis, self.output)
        return ax


def _select_grid_values(values: pd.Index, point_count: int) -> pd.Index:
    """Returns sorted `values` at evenly spaced quantiles from 1% to 99%, to exclude outliers."""
    if values.nunique() > point_count:
        values = values[(np.linspace(0.01, 0.99, point_count) * len(values)).astype(int)]
    return values.unique()
