"""Helpers that the plots share. Labels from the data are never parsed as mathtext."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pandas as pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

BLUE, RED, GRAY = "#2f6db3", "#c2402f", "#666666"
MAX_PLOTTED_COLUMNS = 20
_MAX_LABEL_LENGTH = 28


def prepare_axes(ax: "Axes | None", width: float, height: float) -> "Axes":
    """Styles `ax`. If it is None, creates a figure of `width` by `height` inches."""
    if ax is None:
        from matplotlib import pyplot as plt  # takes a second to import

        ax = plt.subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def format_value(value: object) -> str:
    if pd.isna(value):
        return "(missing)"
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def format_label(value: object, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Formats `value` as one printable line of at most `max_length` characters."""
    text = "".join(char if char.isprintable() else " " for char in format_value(value))
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def set_axis_label(axis: "Axis", label: str) -> None:
    axis.set_label_text(format_label(label, 3 * _MAX_LABEL_LENGTH), parse_math=False)


def set_row_labels(ax: "Axes", values: Iterable[object]) -> None:
    """Labels y = 0, 1, 2 and so on, from the top down."""
    labels = [format_label(value) for value in values]
    ax.set_yticks(range(len(labels)), labels, parse_math=False)
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)


def compute_figure_height(row_count: int) -> float:
    """Returns the height, in inches, of a plot with `row_count` labeled rows."""
    return 0.9 + 0.27 * row_count
