"""The map of Kraus et al.'s section 4.5: t-SNE of embeddings, over their marginal effects."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from sklearn.manifold import TSNE
from sklearn.neighbors import NearestNeighbors

from ..._utils.types import Array
from .adapter import InsufficientDataError, ModelAdapter
from .plotting import BLUE, RED, format_label, prepare_axes, set_axis_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MIN_CATEGORY_COUNT = 3
# Each category's effect averages over an equal fraction of the budget, within these bounds.
_PREDICTION_BUDGET, _MIN_ROW_COUNT, _MAX_ROW_COUNT = 100_000, 50, 500
# An outlier's difference from its neighbors exceeds both thresholds: one in robust standard
# deviations of all differences, and one in standard deviations of the effects.
_ROBUST_Z_THRESHOLD, _EFFECT_STD_THRESHOLD = 2.5, 0.5
_MAD_TO_STD = 1.4826
_HEATMAP_RESOLUTION, _HEATMAP_NEIGHBOR_COUNT = 160, 24


@dataclass(eq=False)
class EmbeddingMap:
    """The result of `Explanation.embedding_map`.

    Attributes:
        table: one row per category, with the map coordinates "x" and "y", the number of "rows" in
            the data, the marginal "effect", the nearest "neighbours", their median
            "neighbour_effect", the difference "gap" between the two effects, and "stands_out",
            which is "above", "below" or "".
        output: a description of the explained output.
    """

    table: pd.DataFrame
    output: str

    @classmethod
    def compute(
        cls, adapter: ModelAdapter, column: str, neighbor_count: int, max_count: int, seed: int
    ) -> Self:
        """Maps up to `max_count` categories of `column` in `adapter`, with t-SNE seeded by `seed`.

        Each category is compared with its `neighbor_count` nearest neighbors.
        """
        embeddings = adapter.model.embeddings(column)
        codes = rank_embedded_codes(adapter, column)[:max_count]
        if len(codes) < MIN_CATEGORY_COUNT:
            raise InsufficientDataError(
                f"a map needs {MIN_CATEGORY_COUNT} categories with embeddings, "
                f"but the data has {len(codes)} of {column!r}"
            )
        categories = adapter.get_vocabulary(column).to_index(column)[codes - 1]
        vectors = embeddings.loc[categories].to_numpy()
        row_count = int(np.clip(_PREDICTION_BUDGET // len(codes), _MIN_ROW_COUNT, _MAX_ROW_COUNT))
        effects = adapter.compute_category_effects(column, codes, row_count)
        # Search in the embedding space, because t-SNE distorts distances.
        search = NearestNeighbors(n_neighbors=min(neighbor_count, len(codes) - 1)).fit(vectors)
        neighbor_indices = search.kneighbors(return_distance=False)
        neighbor_effects = np.median(effects[neighbor_indices], 1)
        table = pd.DataFrame(_project_to_unit_square(vectors, seed), categories, ["x", "y"]).assign(
            rows=adapter.count_categories(column)[codes],
            effect=effects,
            neighbours=[categories[indices].tolist() for indices in neighbor_indices],
            neighbour_effect=neighbor_effects,
            gap=effects - neighbor_effects,
            stands_out=_classify_outliers(effects, neighbor_effects),
        )
        return cls(table.sort_index(), adapter.output_name)

    @property
    def standouts(self) -> pd.DataFrame:
        """The rows of `table` far above or below their neighbors, by descending absolute "gap"."""
        outliers = self.table[self.table["stands_out"] != ""]
        return outliers.sort_values("gap", key=np.abs, ascending=False)

    def plot(self, ax: "Axes | None" = None, labels: int = 40) -> "Axes":
        """Draws the categories over a heatmap of their effects, and returns the Axes.

        Args:
            ax: the matplotlib Axes to draw on. By default a new figure is created.
            labels: the maximum number of labels: first `standouts`, then frequent categories.
        """
        ax, table = prepare_axes(ax, 8, 6.5), self.table
        points, effects = table[["x", "y"]].to_numpy(), table["effect"].to_numpy()
        heatmap, opacity = _compute_heatmap(points, effects)
        min_effect, max_effect = np.quantile(effects, [0.02, 0.98])
        image = ax.imshow(
            heatmap,
            "RdYlBu_r",
            vmin=min_effect,
            vmax=max_effect,
            alpha=opacity,
            extent=(0, 1, 0, 1),
            origin="lower",
            aspect="auto",
            interpolation="bilinear",
        )
        set_axis_label(ax.figure.colorbar(image, ax=ax, aspect=30).ax.yaxis, f"mean {self.output}")
        x, y = points.T
        ax.scatter(x, y, np.clip(3000 / len(points), 4, 22), "black", linewidths=0)
        for direction, marker, color in (("above", "^", RED), ("below", "v", BLUE)):
            if (mask := table["stands_out"] == direction).any():
                label = f"far {direction} its neighbors"
                ax.scatter(
                    x[mask], y[mask], 60, color, marker=marker, edgecolors="white", label=label
                )
        if len(self.standouts):
            ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False)
        self._draw_labels(ax, labels)
        ax.set(xticks=[], yticks=[], xlim=(0, 1), ylim=(0, 1))
        ax.spines[:].set_visible(False)
        ax.set_title(format_label(table.index.name), parse_math=False)
        return ax

    def _draw_labels(self, ax: "Axes", max_count: int) -> None:
        """Draws each label above or below its point, or omits it if both overlap other labels."""
        inliers = self.table[self.table["stands_out"] == ""]
        candidates = pd.concat([self.standouts, inliers.sort_values("rows", ascending=False)])
        width, height = 72 * np.asarray(ax.bbox.size) / ax.figure.dpi  # in typographic points
        box_style = {"boxstyle": "round,pad=0.12", "color": "white", "alpha": 0.7, "linewidth": 0}
        label_boxes: list[tuple[float, float, float]] = []  # x, y and half-width
        for category, x, y in candidates[["x", "y"]].itertuples():
            if len(label_boxes) >= max_count:
                break
            text = format_label(category, 20)
            half_width = (2.8 * len(text) + 3) / width
            for y_offset in (10, -10):
                label_y = y + y_offset / height
                if all(
                    abs(x - box_x) > half_width + box_half_width
                    or abs(label_y - box_y) > 11 / height
                    for box_x, box_y, box_half_width in label_boxes
                ):
                    label_boxes.append((x, label_y, half_width))
                    ax.annotate(
                        text,
                        (x, y),
                        (0, y_offset),
                        textcoords="offset points",
                        ha="center",
                        va="center",
                        fontsize=8,
                        bbox=box_style,
                        parse_math=False,
                    )
                    break


def rank_embedded_codes(adapter: ModelAdapter, column: str) -> Array:
    """Returns the codes in the data that have embeddings, by descending frequency."""
    codes = adapter.rank_codes(column)
    return codes[adapter.get_embedding_mask(column)[codes]]


def _project_to_unit_square(vectors: Array, seed: int) -> Array:
    if not np.ptp(vectors, axis=0).any():
        return np.full((len(vectors), 2), 0.5)
    tsne = TSNE(
        perplexity=float(np.clip((len(vectors) - 1) / 3, 1, 30)),
        # With few points, scikit-learn's minimum of 50 overshoots and mixes the clusters.
        learning_rate=max(len(vectors) / 12, 4),
        max_iter=500,
        angle=0.7,
        random_state=seed,
    )
    points = tsne.fit_transform(vectors).astype(np.float64)
    center = (points.min(0) + points.max(0)) / 2
    return 0.5 + 0.86 * (points - center) / np.ptp(points, axis=0).max()


def _classify_outliers(effects: Array, neighbor_effects: Array) -> Array:
    """Returns "above", "below" or "" for each category.

    Positive effects are compared by ratio, so that small effects can be outliers too.
    """
    differences = effects - neighbor_effects
    deviations = np.abs(np.log(effects / neighbor_effects) if effects.min() > 0 else differences)
    is_outlier = deviations > _ROBUST_Z_THRESHOLD * _MAD_TO_STD * np.median(deviations)
    is_outlier &= np.abs(differences) > _EFFECT_STD_THRESHOLD * effects.std()
    return np.where(is_outlier, np.where(differences > 0, "above", "below"), "")


def _compute_heatmap(points: Array, effects: Array) -> tuple[Array, Array]:
    """Returns each pixel's Gaussian-weighted mean effect, and a distance-based opacity."""
    centers = (np.arange(_HEATMAP_RESOLUTION) + 0.5) / _HEATMAP_RESOLUTION
    pixels = np.stack(np.meshgrid(centers, centers), -1)
    distances, indices = KDTree(points).query(pixels, min(_HEATMAP_NEIGHBOR_COUNT, len(points)))
    bandwidth = np.clip(0.3 / len(points) ** 0.5, 0.015, 0.04)
    exponents = np.square(distances / bandwidth) / 2
    weights = np.exp(exponents[..., :1] - exponents)  # relative to the nearest, to avoid underflow
    heatmap = (weights * effects[indices]).sum(-1) / weights.sum(-1)
    return heatmap, 0.9 * np.exp(-np.square(exponents[..., 0] / 5))
