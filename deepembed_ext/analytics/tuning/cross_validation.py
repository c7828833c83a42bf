"""Cross-validation folds for tables and for time series."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold, StratifiedKFold

from ..._utils.types import Array
from ..core.scores import Scores
from ..core.types import DataFrameLike, FeaturesLike, GroupsLike, TargetsLike, WeightsLike
from ..files import ColumnType
from ..forecasting.forecaster import Forecaster
from ..forecasting.time_column import read_times
from ..preprocessing.dataframes import require_columns, to_name_list
from ..tabular.base import TableModel
from ..tabular.dataset import FitInputs
from ..tabular.estimators import Classifier
from ..tabular.input_validation import (
    concatenate_chunks,
    iterate_chunks,
    to_feature_frame,
)
from ..tabular.row_keys import DuplicatePolicy, hash_rows
from ..tabular.target_outliers import fit_inlier_bounds

# The fraction of a history's time steps that all folds together validate on. It exceeds the
# default only if each fold needs more to cover one horizon.
_DEFAULT_VALIDATION_FRACTION = 0.2
_MAX_VALIDATION_FRACTION = 0.6


class Folds[Model](NamedTuple):
    data: pd.DataFrame  # everything that the folds depend on; identifies a stored search
    scorers: list[Callable[[Model], Scores]]  # each fits its argument on one fold, and scores it


def create_table_folds(
    model: TableModel,
    X: FeaturesLike,
    y: TargetsLike | None,
    sample_weight: WeightsLike,
    fold_count: int,
    seed: int,
    groups: GroupsLike = None,
) -> Folds[TableModel]:
    """Splits the rows randomly, keeping copies and groups together. Classes are stratified."""
    column_types: dict[str, ColumnType] = dict.fromkeys(to_name_list(model.categorical), "text")
    inputs = FitInputs(y, sample_weight, groups, model.has_single_target, model.keep_totals)
    inputs.check_file_size(X)
    chunks = iterate_chunks(X, column_types, model.keep_totals)
    frame, _ = to_feature_frame(concatenate_chunks(chunks), 2 * fold_count)
    chunk = inputs.drop_total_rows(inputs.create_chunk(frame, column_types))
    features, targets, weights, group_hashes, _ = chunk
    _, columns, target_values = model.inspect_features(chunk)
    feature_hashes = hash_rows(columns)
    policy = DuplicatePolicy.fit(columns, target_values, feature_hashes)
    keys = policy.compute_keys(feature_hashes, target_values, weights, group_hashes)
    # A unit is a set of rows that stay together.
    unit_indices, unit_keys = pd.factorize(keys.split_keys)
    if len(unit_keys) < fold_count:
        raise ValueError(
            f"folds is {fold_count}, but there are only {len(unit_keys)} groups or distinct rows: "
            "reduce folds"
        )
    random_state = np.random.RandomState(np.random.MT19937(seed))  # accepts seeds over 32 bits
    # A row of fold -1 is always passed to `fit`, and never scored.
    if isinstance(model, Classifier):
        row_folds = _assign_stratified_folds(
            target_values[:, 0], unit_indices, fold_count, random_state
        )
    else:
        splitter = KFold(fold_count, shuffle=True, random_state=random_state)
        row_folds = _number_folds(splitter.split(unit_keys), len(unit_keys))[unit_indices]
        for values in target_values.T if model.outliers == "drop" else ():
            if bounds := fit_inlier_bounds(values, columns):  # one outlier would decide the RMSE
                row_folds[(values < bounds[0]) | (values > bounds[1])] = -1

    def score_fold(fold: int, candidate: TableModel) -> Scores:
        is_training = row_folds != fold
        options: dict[str, Any] = (
            {} if group_hashes is None else {"groups": group_hashes[is_training]}
        )
        candidate.fit(features[is_training], targets[is_training], weights[is_training], **options)
        return candidate.scores(features[~is_training], targets[~is_training])

    data = pd.concat([features, targets, pd.Series(weights), pd.Series(row_folds)], axis=1)
    return Folds(data, [partial(score_fold, fold) for fold in range(fold_count)])


def _number_folds(splits: Iterable[tuple[Array, Array]], unit_count: int) -> Array:
    folds = np.empty(unit_count, int)
    for fold, (_, validation_indices) in enumerate(splits):
        folds[validation_indices] = fold
    return folds


def _assign_stratified_folds(
    classes: Array, unit_indices: Array, fold_count: int, random_state: np.random.RandomState
) -> Array:
    """Returns the fold that validates on each row, or -1 for the units of a class in one fold.

    Such rows are always trained on, because a model fitted without them would lack their class.
    """
    class_counts = np.bincount(classes)
    if class_counts.max() < fold_count:
        raise ValueError(
            f"folds is {fold_count}, but the largest class of y has {class_counts.max()} rows: "
            "reduce folds, or use a Regressor if y is continuous"
        )
    # A unit is stratified by its rarest class.
    rows = np.argsort(class_counts[classes], kind="stable")
    unit_classes = classes[rows[np.unique(unit_indices[rows], return_index=True)[1]]]
    can_stratify = np.bincount(unit_classes).max() >= fold_count
    splitter_class = StratifiedKFold if can_stratify else KFold
    splitter = splitter_class(fold_count, shuffle=True, random_state=random_state)
    with warnings.catch_warnings():
        # A class with fewer rows than folds is absent from some validation sets, which is allowed.
        warnings.filterwarnings("ignore", "The least populated class")
        warnings.filterwarnings("ignore", "The number of unique classes")
        unit_folds = _number_folds(splitter.split(unit_classes, unit_classes), len(unit_classes))
    class_fold_counts = pd.Series(unit_folds[unit_indices]).groupby(classes).transform("nunique")
    unit_folds[unit_indices[class_fold_counts == 1]] = -1
    if len(set(unit_folds.tolist()) - {-1}) < fold_count:
        raise ValueError(
            f"folds is {fold_count}, but too few groups or distinct rows share a class to fill "
            "them: reduce folds"
        )
    return unit_folds[unit_indices]


def create_series_folds(
    model: Forecaster, history: DataFrameLike, fold_count: int
) -> Folds[Forecaster]:
    """Validates on the last `fold_count` time windows, latest first, after fits on earlier rows."""
    model.validate_parameters()
    roles = model.get_roles()
    frame = model.prepare_table(history, "the history")
    require_columns(frame, roles.columns, "the history")
    time_indices, times = pd.factorize(read_times(frame[roles.time]), sort=True)
    time_count = time_indices[frame[roles.target].notna()].max(initial=-1) + 1
    horizons_per_fold = int(_DEFAULT_VALIDATION_FRACTION * time_count / fold_count / model.horizon)
    window_length = model.horizon * max(horizons_per_fold, 1)
    if fold_count * window_length > _MAX_VALIDATION_FRACTION * time_count:
        raise ValueError(
            f"{time_count:,} time steps are too few for {fold_count} folds of "
            f"{window_length:,} steps: reduce folds or horizon"
        )

    def score_fold(start_index: int, candidate: Forecaster) -> Scores:
        candidate.fit(frame[time_indices < start_index])
        return candidate.scores(
            frame[time_indices < start_index + window_length], times[start_index]
        )

    start_indices = [time_count - window_length * (fold + 1) for fold in range(fold_count)]
    return Folds(frame[roles.columns], [partial(score_fold, index) for index in start_indices])
