"""scikit-learn estimators for tables."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, column_or_1d

from ..._utils.types import Array, StrPath
from ..core.docstrings import insert_shared_docstring
from ..core.types import (
    EvalSetLike,
    FeaturesLike,
    GroupsLike,
    RandomStateLike,
    TargetsLike,
    WeightsLike,
)
from ..preprocessing.schema import EncodedColumns
from ..preprocessing.vocabulary import Vocabulary
from .base import TableModel
from .dataset import FitInputs
from .table_rows import WeightFunction
from .targets import ClassTarget, NumericTarget, Target, to_finite_array


@insert_shared_docstring
class Classifier(ClassifierMixin, TableModel):  # type: ignore[misc]
    """Predicts a class from the columns of a table, with an ensemble of deep-embedded networks.

    Args:
        categorical: the numeric columns that hold category codes, as names, positions or a boolean
            mask. Text, boolean and categorical columns need not be listed.
        class_weight: a weight for each class label, or "balanced" for the inverse frequencies.
        keep: columns to use as features although they look like a row id or a copy of the target.
        keep_rare_categories: whether to learn from categories with fewer than 3 distinct rows. The
            model then holds their labels and targets, which can identify individuals.
        {shared_parameters}

    Attributes:
        classes_: the sorted class labels.
        n_features_in_: the number of feature columns.
        feature_names_in_: the names of the feature columns. Defined only if `X` had names.
        columns_: the names of the feature columns, or x0, x1 and so on if `X` had none.
        is_named_: whether `X` had column names.
        target_names_: the names of the target columns.
        target_: the class labels and priors, and the calibration of the probabilities.
        {shared_attributes}
    """

    FORMAT_NAME = "Classifier"
    BASELINE_NAME = "class shares"
    target_: ClassTarget

    def __init__(
        self,
        categorical: Sequence[str | int] | None = None,
        random_state: RandomStateLike = None,
        *,
        class_weight: Mapping[Any, float] | str | None = None,
        keep: Sequence[str | int] | None = None,
        keep_rare_categories: bool = False,
        case_sensitive: bool | None = None,
        keep_totals: bool = False,
        allow_unknown: bool = False,
        members: int | None = None,
        time_budget: float | None = None,
        epochs: float | None = None,
        network: str = "auto",
        hidden: int = 64,
        layers: int = 2,
        dropout: float = 0.2,
        learning_rate: float = 2e-3,
        weight_decay: float = 0.1,
        device: torch.device | str | None = None,
        checkpoint: StrPath | None = None,
        distributed: bool = False,
        progress: bool | None = False,
    ) -> None:
        self._store_parameters(locals())

    @property
    def classes_(self) -> Array:
        """The sorted class labels."""
        return self.target_.labels

    def partial_fit(
        self,
        X: FeaturesLike,
        y: TargetsLike,
        classes: ArrayLike | None = None,
        sample_weight: WeightsLike = None,
        *,
        groups: GroupsLike = None,
        eval_set: EvalSetLike = None,
    ) -> Self:
        """Continues training on new rows, or trains a new model if the estimator is not fitted.

        New categories are added. The architecture and the scaling of the columns do not change.

        Args:
            X: a table, array or file, as for `fit`. Pass only rows that were not used before.
            y: the target values, or their column names in `X`.
            classes: all class labels. The first call needs it if `y` lacks some of them.
            sample_weight: one non-negative weight per row, or the name of their column in `X`.
            groups: as for `fit`.
            eval_set: as for `fit`.

        Returns:
            The estimator.
        """
        target = None
        if classes is not None:
            target = ClassTarget.fit(pd.DataFrame({"classes": classes}), self.case_sensitive)
        inputs = FitInputs(y, sample_weight, groups, self.has_single_target, self.keep_totals)
        if not self.__sklearn_is_fitted__():
            return self._fit_initial(X, inputs, eval_set, target)
        if target and not np.array_equal(target.labels, self.classes_):
            raise ValueError(
                f"classes is {target.labels}, but was {self.classes_} at the first call"
            )
        return self._fit_incremental(X, inputs, eval_set)

    def predict_proba(self, X: FeaturesLike) -> Array:
        """Predicts the probability of each class.

        Args:
            X: a table, array or file with the columns seen in `fit`.

        Returns:
            Shape [row, class], in the order of `classes_`.
        """
        return self.predictions(X)

    def predict(self, X: FeaturesLike) -> Array:
        """Predicts the most probable class.

        Args:
            X: a table, array or file with the columns seen in `fit`.

        Returns:
            Labels from `classes_`, shape [row].
        """
        class_indices = self._predict_class_indices(X)
        return self.classes_[class_indices]

    def score(self, X: FeaturesLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Returns the accuracy. Labels match as in `fit`, so by default in any letter case.

        Args:
            X: a table, array or file with the columns seen in `fit`.
            y: the true labels.
            sample_weight: one weight per row.
        """
        predicted_indices = self._predict_class_indices(X)
        true_indices = self.target_.find_class_indices(pd.Series(column_or_1d(y)))
        return float(accuracy_score(true_indices, predicted_indices, sample_weight=sample_weight))

    def _predict_class_indices(self, X: FeaturesLike) -> Array:
        """Never holds the probabilities of all rows, which with many classes take gigabytes."""
        check_is_fitted(self)
        return np.concatenate(
            [
                probabilities.argmax(1)
                for columns in self._encode_chunks(X)
                for probabilities in self._predict_chunks(columns)
            ]
        )

    def _convert_targets(self, targets: pd.DataFrame) -> Array:
        column = targets.iloc[:, 0]
        return Vocabulary.fit(column, self.case_sensitive).encode(column)[:, None]

    def _fit_target(self, targets: pd.DataFrame, columns: EncodedColumns) -> ClassTarget:
        return ClassTarget.fit(targets, self.case_sensitive)

    def _make_weight_function(self, target: Target, targets: pd.DataFrame) -> WeightFunction:
        assert isinstance(target, ClassTarget)
        class_weights = np.ones(len(target.labels))
        if isinstance(self.class_weight, Mapping):
            labels = pd.Series(list(self.class_weight), name="class_weight")
            class_indices = target.find_class_indices(labels)
            is_present = class_indices >= 0
            # As in scikit-learn, an absent label is taken for a typo only if a class has no weight.
            if is_present.sum() < len(class_weights):
                target.encode_labels(labels)
            listed_weights = np.array(list(self.class_weight.values()), float)
            class_weights[class_indices[is_present]] = listed_weights[is_present]
            if not (np.isfinite(class_weights) & (class_weights >= 0)).all():
                raise ValueError(
                    f"class_weight must be finite and non-negative, but is {self.class_weight!r}"
                )
        elif self.class_weight == "balanced":
            class_indices = target.encode(targets)[:, 0].astype(int)
            class_weights /= np.bincount(class_indices, minlength=len(class_weights)).clip(1)
        elif self.class_weight is not None:
            raise ValueError(
                f"class_weight must be a dict or 'balanced', but is {self.class_weight!r}"
            )
        return lambda encoded_targets: class_weights[encoded_targets[:, 0].astype(int)]


@insert_shared_docstring
class Regressor(RegressorMixin, TableModel):  # type: ignore[misc]
    """Predicts numbers from the columns of a table, with an ensemble of deep-embedded networks.

    Args:
        categorical: the numeric columns that hold category codes, as names, positions or a boolean
            mask. Text, boolean and categorical columns need not be listed.
        quantiles: the levels that `predict_quantiles` predicts, such as [0.1, 0.9].
        link: "log" fits relative errors and predicts no negative values; "identity" fits absolute
            errors. Both predict the mean. "auto" chooses for each target from the training rows.
        outliers: "drop" does not train on rows whose target is isolated far beyond the tail of the
            others, such as one 999,999 among values near 200. "keep" trains on every row.
        keep: columns to use as features although they look like a row id or a copy of the target.
        keep_rare_categories: whether to learn from categories with fewer than 3 distinct rows. The
            model then holds their labels and targets, which can identify individuals.
        {shared_parameters}

    Attributes:
        n_features_in_: the number of feature columns.
        feature_names_in_: the names of the feature columns. Defined only if `X` had names.
        columns_: the names of the feature columns, or x0, x1 and so on if `X` had none.
        is_named_: whether `X` had column names.
        target_names_: the names of the target columns.
        target_: the scaling and links of the targets, the calibration of the means and quantiles,
            and in `outlier_count` the number of dropped rows.
        {shared_attributes}
    """

    FORMAT_NAME = "Regressor"
    BASELINE_NAME = "mean"
    has_single_target = False
    target_: NumericTarget

    def __init__(
        self,
        categorical: Sequence[str | int] | None = None,
        random_state: RandomStateLike = None,
        *,
        quantiles: Sequence[float] | None = None,
        link: str = "auto",
        outliers: str = "drop",
        keep: Sequence[str | int] | None = None,
        keep_rare_categories: bool = False,
        case_sensitive: bool | None = None,
        keep_totals: bool = False,
        allow_unknown: bool = False,
        members: int | None = None,
        time_budget: float | None = None,
        epochs: float | None = None,
        network: str = "auto",
        hidden: int = 64,
        layers: int = 2,
        dropout: float = 0.2,
        learning_rate: float = 2e-3,
        weight_decay: float = 0.1,
        device: torch.device | str | None = None,
        checkpoint: StrPath | None = None,
        distributed: bool = False,
        progress: bool | None = False,
    ) -> None:
        self._store_parameters(locals())

    def partial_fit(
        self,
        X: FeaturesLike,
        y: TargetsLike,
        sample_weight: WeightsLike = None,
        *,
        groups: GroupsLike = None,
        eval_set: EvalSetLike = None,
    ) -> Self:
        """Continues training on new rows, or trains a new model if the estimator is not fitted.

        New categories are added. The architecture and the scaling of the columns do not change.

        Args:
            X: a table, array or file, as for `fit`. Pass only rows that were not used before.
            y: the target values, or their column names in `X`.
            sample_weight: one non-negative weight per row, or the name of their column in `X`.
            groups: as for `fit`.
            eval_set: as for `fit`.

        Returns:
            The estimator.
        """
        inputs = FitInputs(y, sample_weight, groups, self.has_single_target, self.keep_totals)
        if not self.__sklearn_is_fitted__():
            return self._fit_initial(X, inputs, eval_set)
        return self._fit_incremental(X, inputs, eval_set)

    def predict(self, X: FeaturesLike) -> Array:
        """Predicts the mean of each target.

        Args:
            X: a table, array or file with the columns seen in `fit`.

        Returns:
            Shape [row], or [row, target] for several targets.
        """
        return self._predict_squeezed(X)[..., 0]

    def predict_quantiles(self, X: FeaturesLike) -> Array:
        """Predicts the levels in `quantiles`, in that order. The quantiles never cross.

        Args:
            X: a table, array or file with the columns seen in `fit`.

        Returns:
            Shape [row, quantile], or [row, target, quantile] for several targets.
        """
        if self.__sklearn_is_fitted__() and not self.target_.quantiles.requested_levels:
            raise ValueError("the model has no quantiles: fit Regressor(quantiles=[0.1, 0.9])")
        return self._predict_squeezed(X)[..., 1:]

    def validate_parameters(self) -> None:
        """Raises an error that names the first invalid constructor parameter."""
        super().validate_parameters()
        if self.link not in ("auto", "identity", "log"):
            raise ValueError(f"link must be 'auto', 'identity' or 'log', but is {self.link!r}")
        if self.outliers not in ("drop", "keep"):
            raise ValueError(f"outliers must be 'drop' or 'keep', but is {self.outliers!r}")

    def _predict_squeezed(self, X: FeaturesLike) -> Array:
        """Returns `predictions`, without the target axis if there is one target."""
        predictions = self.predictions(X)
        return predictions[:, 0] if predictions.shape[1] == 1 else predictions

    def _convert_targets(self, targets: pd.DataFrame) -> Array:
        return to_finite_array(targets)

    def _fit_target(self, targets: pd.DataFrame, columns: EncodedColumns) -> NumericTarget:
        return NumericTarget.fit(targets, columns, self.quantiles, self.link, self.outliers)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
