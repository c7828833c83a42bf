"""The sections and the text of the HTML report."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Protocol

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .adapter import InsufficientDataError, ModelAdapter
from .dependence import Dependence
from .embedding_map import EmbeddingMap, rank_embedded_codes
from .html_elements import (
    format_number,
    render_details,
    render_figure,
    render_page,
    render_paragraph,
    render_row,
    render_section,
    render_table,
)
from .importance import Importance
from .plotting import BLUE, MAX_PLOTTED_COLUMNS, RED, compute_figure_height
from .shapley import Shapley

_MAX_DEPENDENCE_PLOTS, _MAX_MAPS, _MAX_OUTLIER_ROWS = 8, 3, 15
# With fewer categories, a map adds nothing to the partial dependence plot.
_MIN_MAPPED_CATEGORIES = 8


class ResultProvider(Protocol):
    """The methods of `Explanation` that the report calls."""

    def scores(self) -> pd.DataFrame: ...

    def importance(self) -> Importance: ...

    def shapley(self) -> Shapley: ...

    def partial_dependence(self, column: str) -> Dependence: ...

    def embedding_map(self, column: str) -> EmbeddingMap: ...


def render_report(results: ResultProvider, adapter: ModelAdapter) -> str:
    """Returns the complete HTML page."""
    importance, model = results.importance(), adapter.model
    ranked_columns = [name for name in importance.table.index if name in adapter.column_types]
    height = compute_figure_height(min(len(adapter.columns), MAX_PLOTTED_COLUMNS))
    summary = (
        f"A {type(model).__name__}, on {adapter.data_description}. The plots use a sample of up to "
        f"{len(adapter):,} of them. They show what the model has learned, "
        "which need not be cause and effect."
    )
    plot_curves = partial(_plot_learning_curves, model.learning_curves())
    sections = [
        render_paragraph(summary),
        _render_scores(results, adapter),
        render_section(
            "Learning curve",
            "Each network's loss during training. Only networks with held-out rows have a "
            "validation loss, which rises if they overfit.",
            render_figure(plot_curves, "Learning curve", 7, 3),
        ),
        render_section(
            "Permutation importance",
            "The effect of giving one column random training values. Correlated columns share "
            f"their importance. {adapter.column_note}",
            render_figure(importance.plot, "Permutation importance", 7, height),
            render_details("Every column", render_table(importance.table)),
        ),
        _render_shapley(results, height),
        _render_dependence(results, adapter, ranked_columns),
        *(
            _render_map(results.embedding_map(column), adapter, column)
            for column in islice(_iterate_mappable_columns(adapter, ranked_columns), _MAX_MAPS)
        ),
    ]
    return render_page(f"What drives the {adapter.output_name}", sections)


def _render_scores(results: ResultProvider, adapter: ModelAdapter) -> str:
    data_scores = results.scores()
    tables = {
        "On this data": data_scores,
        "On rows held out in training": adapter.tabulate_scores(adapter.model.held_out_scores_),
    }
    description = "The model beside a naive baseline. Scores on training rows are optimistic."
    if data_scores.empty:
        description = "This data has no targets to score the model on."
    elements = (render_table(table, caption) for caption, table in tables.items() if len(table))
    return render_section("Scores", description, render_row(elements))


def _plot_learning_curves(curves: pd.DataFrame, ax: Axes) -> None:
    line_styles = ("train_loss", "training", BLUE), ("validation_loss", "validation", RED)
    for column, label, color in line_styles:
        for index, (_, curve) in enumerate(curves.dropna(subset=column).groupby("member")):
            ax.plot(
                curve["round"] + 1,
                curve[column],
                label=label if index == 0 else None,
                color=color,
                alpha=0.7,
                marker="o" if len(curve) < 3 else None,
            )
    ax.set(xlabel="round", ylabel="loss")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.spines[["top", "right"]].set_visible(False)
    if ax.lines:
        ax.legend(frameon=False)


def _render_shapley(results: ResultProvider, height: float) -> str:
    title = "Shapley values"
    try:
        shapley = results.shapley()
    except ImportError as error:
        return render_section(title, str(error))
    description = (
        f"Each point is one of {len(shapley.table)} rows. It shows how far a column moved that "
        f"row's prediction from {format_number(shapley.base)}, the training mean. "
        "Gray points have no numeric value."
    )
    return render_section(title, description, render_figure(shapley.plot, title, 8, max(height, 2)))


def _render_dependence(
    results: ResultProvider, adapter: ModelAdapter, ranked_columns: list[str]
) -> str:
    figures: list[str] = []
    for column in ranked_columns:
        if len(figures) == _MAX_DEPENDENCE_PLOTS or column in adapter.id_columns:
            continue
        with suppress(InsufficientDataError):
            dependence = results.partial_dependence(column)
            if (value_count := len(dependence.table)) > 1:
                height = 2.8
                if dependence.is_categorical:
                    height = max(height, 0.8 * compute_figure_height(value_count))
                title = f"Partial dependence on {column}"
                figures.append(render_figure(dependence.plot, title, 4.8, height))
    if not figures:
        return ""
    description = (
        f"The mean {adapter.output_name} with a column set to one value in every row, for the most "
        "important columns and their most frequent categories. Each plot has its own scale."
    )
    return render_section("Partial dependence", description, render_row(figures))


def _iterate_mappable_columns(adapter: ModelAdapter, ranked_columns: list[str]) -> Iterator[str]:
    """Yields the id columns and then the other categorical ones, if they have enough categories."""
    for column in dict.fromkeys([*adapter.id_columns, *ranked_columns]):
        is_categorical = adapter.column_types[column] == "text"
        if is_categorical and len(rank_embedded_codes(adapter, column)) >= _MIN_MAPPED_CATEGORIES:
            yield column


def _render_map(embedding_map: EmbeddingMap, adapter: ModelAdapter, column: str) -> str:
    title, population = f"Embedding map of {column}", "with every row set to a category"
    if column in adapter.id_columns:
        population = "of a category's series"
    description = (
        f"{len(embedding_map.table):,} categories, positioned by t-SNE so that similar embeddings "
        f"are close together. The color is the effect: the mean {adapter.output_name} {population}."
    )
    outlier_tables = [
        _render_category_table(
            outliers.head(_MAX_OUTLIER_ROWS),
            f"Far {direction} their neighbors: {len(outliers)} in total",
        )
        for direction, outliers in embedding_map.standouts.groupby("stands_out")
    ]
    full_table = _render_category_table(embedding_map.table)
    return render_section(
        title,
        description,
        render_figure(embedding_map.plot, title, 9, 7),
        *(outlier_tables or [render_paragraph("No category is far above or below its neighbors.")]),
        render_details("Every category and its neighbors", full_table),
    )


def _render_category_table(categories: pd.DataFrame, caption: str = "") -> str:
    table = categories[["rows", "effect", "neighbour_effect", "gap", "neighbours"]]
    headers = {"neighbour_effect": "neighbors' effect", "neighbours": "nearest neighbors"}
    return render_table(table.rename(columns=headers), caption)
