"""Shapley values: each column's contribution to a prediction's difference from the mean."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from ..._utils.types import Array
from ..preprocessing.schema import EncodedColumns
from .adapter import ModelAdapter
from .plotting import (
    GRAY,
    MAX_PLOTTED_COLUMNS,
    compute_figure_height,
    prepare_axes,
    set_axis_label,
    set_row_labels,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SHAP_MISSING_MESSAGE = 'Shapley values need shap: in the checkout, run pip install ".[explain]"'
# The default is this plus 2 per column, which covers all coalitions of up to 8 columns.
_BASE_COALITION_COUNT = 240
# The default row count is the cell count divided by the column count, within these bounds.
_DEFAULT_CELL_COUNT, _MIN_ROW_COUNT, _MAX_ROW_COUNT = 1600, 30, 100
_SELECTION_PASS_COUNT = 3


@dataclass(eq=False)
class Shapley:
    """The result of `Explanation.shapley`.

    Attributes:
        table: the contributions, of shape [row, column]. A row sums to `prediction - base`.
        base: the mean prediction of the background rows, which represent the training data.
        prediction: the prediction of each row.
        data: the column values of each row.
        output: a description of the explained output.
    """

    table: pd.DataFrame
    base: float
    prediction: pd.Series
    data: pd.DataFrame
    output: str

    @classmethod
    def compute(
        cls,
        adapter: ModelAdapter,
        row_count: int | None,
        background_size: int,
        coalition_count: int | None,
        seed: int,
    ) -> Self:
        """Explains the first `row_count` rows of `adapter` against the training population.

        `background_size` rows represent it. `coalition_count` coalitions are sampled with `seed`.
        """
        column_count = len(adapter.columns)
        default_count = np.clip(_DEFAULT_CELL_COUNT // column_count, _MIN_ROW_COUNT, _MAX_ROW_COUNT)
        row_count = min(row_count or int(default_count), len(adapter))
        coalition_count = coalition_count or _BASE_COALITION_COUNT + 2 * column_count
        predictions = adapter.predict(adapter.encoded_sample.take(slice(row_count)))[:, 0]
        background = _select_background(adapter, background_size)

        def evaluate_coalitions(coalitions: Array) -> Array:
            """Returns [coalition, row]. shap treats rows as outputs, so they share each batch."""
            shape = len(coalitions), row_count, len(background.codes)
            coalition_indices, row_indices, background_indices = np.indices(shape).reshape(3, -1)
            outputs = adapter.predict_with_replacements(
                row_indices, background, background_indices, coalitions == 0, coalition_indices
            )
            return outputs[:, 0].reshape(shape).mean(2)

        values, base = _run_kernel_shap(evaluate_coalitions, column_count, coalition_count, seed)
        data = adapter.sample.iloc[:row_count]
        return cls(
            pd.DataFrame(values.reshape(-1, row_count).T, data.index, adapter.columns),
            base,
            pd.Series(predictions, data.index, name="prediction"),
            data,
            adapter.output_name,
        )

    def plot(self, ax: "Axes | None" = None, most: int = MAX_PLOTTED_COLUMNS) -> "Axes":
        """Draws one point per row and column, colored by the value's rank, and returns the Axes.

        Args:
            ax: the matplotlib Axes to draw on. By default a new figure is created.
            most: the maximum number of columns, selected by mean absolute contribution.
        """
        columns = self.table.abs().mean().sort_values(ascending=False, kind="stable").index[:most]
        ax, colored_points = prepare_axes(ax, 7, compute_figure_height(len(columns))), None
        jitter = np.random.default_rng(0).uniform(-0.28, 0.28, len(self.table))
        for column_index, column in enumerate(columns):
            ranks = np.full(len(jitter), np.nan)
            if column in self.data and self.data[column].dtype.kind in "fM":
                ranks = self.data[column].rank(method="dense").to_numpy() - 1
                ranks /= np.nanmax(ranks, initial=1)
            x, y, has_rank = self.table[column].to_numpy(), column_index + jitter, ~np.isnan(ranks)
            ax.scatter(x[~has_rank], y[~has_rank], 12, GRAY, alpha=0.6, linewidths=0)
            if has_rank.any():
                x, y, ranks = x[has_rank], y[has_rank], ranks[has_rank]
                colored_points = ax.scatter(
                    x, y, 12, ranks, cmap="coolwarm", vmin=0, vmax=1, linewidths=0
                )
        if colored_points is not None:
            colorbar = ax.figure.colorbar(
                colored_points, ax=ax, aspect=30, label="the column's value"
            )
            colorbar.set_ticks([0, 1], labels=["low", "high"])
        ax.axvline(0, color=GRAY, linewidth=0.8)
        set_row_labels(ax, columns)
        set_axis_label(ax.xaxis, f"contribution to {self.output}")
        return ax


def _select_background(adapter: ModelAdapter, size: int) -> EncodedColumns:
    """Returns one reference row from each of `size` strata of the prediction.

    They are selected to match the reference's mean prediction and the mean effect of each column,
    because an error in such a mean would shift that column's contribution in every row.
    """
    reference = adapter.reference.inputs
    predictions, column_count = adapter.predict(reference)[:, 0], len(adapter.columns)
    order = np.argsort(predictions, kind="stable")
    if size >= len(order):
        return reference
    # A column's effect is the prediction for the median row with that column of a reference row.
    donor_indices, column_indices = np.indices((len(order), column_count)).reshape(2, -1)
    median_indices = np.full(len(donor_indices), order[len(order) // 2])
    column_masks = np.eye(column_count, dtype=bool)
    effects = adapter.predict_with_replacements(
        median_indices, reference, donor_indices, column_masks, column_indices, reference
    )
    deviations = np.column_stack([effects[:, 0].reshape(-1, column_count), predictions])
    deviations -= deviations.mean(0)
    strata = np.array_split(order, size)
    selected_indices = np.array([stratum[len(stratum) // 2] for stratum in strata])
    for _ in range(_SELECTION_PASS_COUNT):  # coordinate descent
        for index, stratum in enumerate(strata):
            others_sum = deviations[np.delete(selected_indices, index)].sum(0)
            errors = np.square(others_sum + deviations[stratum]).sum(1)
            selected_indices[index] = stratum[errors.argmin()]
    return reference.take(selected_indices)


def _import_shap() -> ModuleType:
    try:
        with warnings.catch_warnings():
            # These warnings come from shap's plotting code, which is not used here.
            warnings.simplefilter("ignore", PendingDeprecationWarning)
            import shap  # takes a second to import
    except ModuleNotFoundError:
        raise ImportError(SHAP_MISSING_MESSAGE) from None
    return shap


def _run_kernel_shap(
    evaluate_coalitions: Callable[[Array], Array],
    column_count: int,
    coalition_count: int,
    seed: int,
) -> tuple[Array, float]:
    """Returns the Shapley values and the base value.

    shap receives a column as 1 for the explained row's value, and as 0 for the background's. Its
    permutation explainer takes longer to compile than the kernel explainer takes to run.
    """
    explainer = _import_shap().KernelExplainer(evaluate_coalitions, np.zeros((1, column_count)))
    # shap samples from NumPy's global generator, so restore the caller's state afterward.
    previous_state = np.random.get_state()
    np.random.seed(seed)
    try:
        values = explainer.shap_values(
            np.ones(column_count), nsamples=coalition_count, l1_reg=False, silent=True
        )
    finally:
        np.random.set_state(previous_state)
    return values, float(np.mean(explainer.expected_value))
