"""Permutation importance: the increase in loss when a column takes random training values."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from ..._utils.types import Array
from .adapter import ModelAdapter
from .plotting import (
    BLUE,
    GRAY,
    MAX_PLOTTED_COLUMNS,
    compute_figure_height,
    prepare_axes,
    set_axis_label,
    set_row_labels,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Fewer rows are repeated, so that each of them meets many reference rows.
_MIN_ROWS_PER_REPEAT = 256


@dataclass(eq=False)
class Importance:
    """The result of `Explanation.importance`.

    Attributes:
        table: by column, the mean "importance" and its standard deviation over the permutations,
            "spread". Sorted by descending importance.
        description: what the importance measures.
    """

    table: pd.DataFrame
    description: str

    @classmethod
    def compute(cls, adapter: ModelAdapter, repeat_count: int, seed: int) -> Self:
        """Replaces each column of `adapter` `repeat_count` times, seeded by `seed`."""
        repeated_indices = np.arange(len(adapter)).repeat(-(-_MIN_ROWS_PER_REPEAT // len(adapter)))
        targets = None if adapter.targets is None else adapter.targets[repeated_indices]
        original_predictions = adapter.predict(adapter.encoded_sample)[repeated_indices]

        def measure_change(predictions: Array) -> float:
            if targets is None:
                return float(np.abs(predictions[:, 0] - original_predictions[:, 0]).mean())
            original_loss = adapter.compute_loss(original_predictions, targets)
            return adapter.compute_loss(predictions, targets) - original_loss

        rng, row_indices = np.random.default_rng(seed), np.tile(repeated_indices, repeat_count)
        donors = adapter.reference.inputs
        donor_indices = np.concatenate(
            [
                np.resize(rng.permutation(len(donors.codes)), len(repeated_indices))
                for _ in range(repeat_count)
            ]
        )
        changes = []
        for column_mask in np.eye(len(adapter.columns), dtype=bool):
            predictions = adapter.predict_with_replacements(
                row_indices, donors, donor_indices, column_mask[None], np.zeros_like(row_indices)
            )
            changes.append(list(map(measure_change, np.split(predictions, repeat_count))))
        table = pd.DataFrame(
            {"importance": np.mean(changes, 1), "spread": np.std(changes, 1)},
            pd.Index(adapter.columns, name="column"),
        ).sort_values("importance", ascending=False, kind="stable")
        if targets is None:
            return cls(table, f"mean change in {adapter.output_name} when shuffled")
        return cls(table, f"increase in {adapter.loss_name} when shuffled")

    def plot(self, ax: "Axes | None" = None, most: int = MAX_PLOTTED_COLUMNS) -> "Axes":
        """Draws a bar chart of the most important columns, and returns the Axes.

        Args:
            ax: the matplotlib Axes to draw on. By default a new figure is created.
            most: the maximum number of columns.
        """
        table = self.table.iloc[:most]
        ax = prepare_axes(ax, 7, compute_figure_height(len(table)))
        ax.barh(range(len(table)), table["importance"], 0.7, xerr=table["spread"], color=BLUE)
        ax.axvline(0, color=GRAY, linewidth=0.8)
        set_row_labels(ax, table.index)
        set_axis_label(ax.xaxis, self.description)
        return ax
