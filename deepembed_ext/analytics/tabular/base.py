"""The base class of the Classifier and the Regressor."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ..._utils.types import Array
from ..core.base_estimator import EnsembleEstimator
from ..core.ensemble import split_into_chunks
from ..core.mc_dropout import make_sampler
from ..core.scores import Scores
from ..core.types import (
    DataFrameLike,
    EvalSetLike,
    FeaturesLike,
    GroupsLike,
    TargetsLike,
    WeightsLike,
)
from ..files import ColumnType
from ..parsing.labels import match_names
from ..preprocessing.column_coverage import ColumnCoverage
from ..preprocessing.dataframes import match_columns, require_columns, to_name_list
from ..preprocessing.numeric_encoding import Scaler
from ..preprocessing.schema import EncodedColumns, Schema
from ..preprocessing.text_formats import apply_text_formats, infer_text_formats
from ..preprocessing.vocabulary import Vocabulary
from .dataset import FitInputs, TableChunk, TableData
from .encoder import TableEncoder
from .input_validation import concatenate_chunks, iterate_chunks, to_feature_frame, to_labeled_data
from .leaking_columns import find_leaking_columns
from .reference import summarize_table
from .shifted_scores import compute_shifted_scores
from .table_rows import TrainingTable, WeightFunction, encode_table
from .targets import ClassTarget, NumericTarget, Target
from .training import FitResult, TableTrainer

_MAX_ENCODED_ROWS = 1 << 18


class TableModel(TransformerMixin, EnsembleEstimator):  # type: ignore[misc]
    """An ensemble estimator that predicts the targets of a row from its other columns."""

    encoder_: TableEncoder
    target_: Target
    held_out_scores_: Scores
    has_single_target = True

    def fit(
        self,
        X: FeaturesLike,
        y: TargetsLike,
        sample_weight: WeightsLike = None,
        *,
        groups: GroupsLike = None,
        eval_set: EvalSetLike = None,
    ) -> Self:
        """Trains a new model. If it raises an error, the estimator is unchanged.

        Args:
            X: a pandas, Polars or Arrow table, an array of shape [row, column], or the path of a
                CSV, Excel or Parquet file. A large Parquet file is streamed.
            y: the target values, matched to the rows by position, or their column names in `X`.
            sample_weight: one non-negative weight per row, or the name of their column in `X`.
            groups: one label per row, such as a patient id, or the name of their column in `X`.
                The rows of a group are never split between training and validation. The column
                is not a feature, unless `categorical` names it.
            eval_set: a pair `(X, y)` that replaces the random validation rows, for early stopping,
                quantile calibration and `held_out_scores_`. No network trains on it.

        Returns:
            The estimator.
        """
        inputs = FitInputs(y, sample_weight, groups, self.has_single_target, self.keep_totals)
        return self._fit_initial(X, inputs, eval_set)

    def transform(self, X: FeaturesLike) -> Array:
        """Converts rows to numeric features for other models.

        Args:
            X: a table, array or file with the columns seen in `fit`.

        Returns:
            Shape [row, feature]: the embedding of each categorical column, then the z-score of
            each numeric column.
        """
        check_is_fitted(self)
        tables = [
            self.ensemble_.compute_embedding_vectors(table_index)
            for table_index, _ in self.get_embedded_columns().values()
        ]

        def compute_features(columns: EncodedColumns) -> Array:
            vectors = [table[codes] for table, codes in zip(tables, columns.codes.T, strict=True)]
            z_scores = map(Scaler.standardize, self.encoder_.scalers, columns.numbers.T)
            return np.column_stack([*vectors, *z_scores]).astype(np.float64)

        return np.concatenate([compute_features(columns) for columns in self._encode_chunks(X)])

    def predictions(self, X: FeaturesLike) -> Array:
        """Computes all outputs of the model in one pass.

        Args:
            X: a table, array or file with the columns seen in `fit`.

        Returns:
            For a Classifier, probabilities of shape [row, class]. For a Regressor, shape
            [row, target, 1 + quantile count]: the mean, then each quantile.
        """
        check_is_fitted(self)
        return np.concatenate([self.predict_encoded(columns) for columns in self._encode_chunks(X)])

    def scores(self, X: FeaturesLike, y: TargetsLike) -> Scores:
        """Scores the model and a baseline that predicts the training mean or class frequencies.

        Args:
            X: a table, array or file with the columns seen in `fit`.
            y: the true target values, or their column names in `X`.

        Returns:
            For each metric, [model score, baseline score]. A Classifier has "accuracy", "log loss"
            and, with two classes, "AUC". A Regressor has "MAE" and "RMSE" for each target.
        """
        X = concatenate_chunks(self._iterate_chunks(X))
        frame, has_column_names = to_feature_frame(X, min_row_count=1)
        data = to_labeled_data(frame, y, None, self.has_single_target)
        predictions = self.predictions(data.features if has_column_names else X)
        return self.target_.compute_scores(predictions, self.target_.encode(data.targets))

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Returns the column names of the result of `transform`.

        Args:
            input_features: ignored; scikit-learn's interface requires it.
        """
        check_is_fitted(self)
        embedding_dims = self.ensemble_.network_config.embedding_dims
        embedding_names = [
            f"{column_name}_{dimension}"
            for column_name, (table_index, _) in self.get_embedded_columns().items()
            for dimension in range(embedding_dims[table_index])
        ]
        return np.array([*embedding_names, *self.encoder_.schema.numeric_names], object)

    def get_column_types(self) -> dict[str, ColumnType]:
        """Returns the type that each input column is read as: "number", "text" or "date"."""
        check_is_fitted(self)
        return {name: self.encoder_.schema.column_types[name] for name in self.columns_}

    def get_embedded_columns(self) -> dict[str, tuple[int, Vocabulary]]:
        """Returns the embedding table index and the vocabulary of each categorical column."""
        return {
            name: (table_index, vocabulary)
            for table_index, (name, vocabulary) in enumerate(
                self.encoder_.schema.vocabularies.items()
            )
        }

    def align_columns(self, frame: pd.DataFrame, has_column_names: bool) -> pd.DataFrame:
        """Returns `frame` with the column names seen in `fit`, and its text parsed as in `fit`.

        Args:
            frame: the features.
            has_column_names: whether the names in `frame` came from the user. Columns are matched
                by name if the training data had names too, and otherwise by position.
        """
        matches_by_name = has_column_names and self.is_named_
        if matches_by_name:
            frame = match_columns(frame, [*self.columns_, *self.target_names_])
        frame = self._align_with_schema(
            frame, matches_by_name, self.encoder_.schema, self.columns_, "X"
        )
        return apply_text_formats(frame, self.text_formats_)

    def encode_rows(self, X: FeaturesLike, coverage: ColumnCoverage) -> Iterator[EncodedColumns]:
        """Yields the arguments of `predict_encoded`, in chunks of bounded size.

        Args:
            X: a table or array with the columns seen in `fit`.
            coverage: receives the counts of missing and unknown values.
        """
        frame = self.align_columns(*to_feature_frame(X))
        if discarded_columns := self.encoder_.schema.discarded_columns:  # they may hold anything
            frame = frame.drop(columns=list(discarded_columns), errors="ignore")
        for start in range(0, max(len(frame), 1), _MAX_ENCODED_ROWS):
            rows = frame.iloc[start : start + _MAX_ENCODED_ROWS]
            columns = self.encoder_.schema.transform(rows)
            coverage.add_rows(rows, columns)
            yield columns

    def predict_encoded(self, columns: EncodedColumns) -> Array:
        """Computes `predictions` for rows that are already encoded.

        Args:
            columns: a result of `encoder_.schema.transform`.
        """
        return np.concatenate(list(self._predict_chunks(columns)))

    def inspect_features(self, chunk: TableChunk) -> tuple[Schema, EncodedColumns, Array]:
        """Fits a schema that discards identifiers and copies of the target, as `fit` does.

        Args:
            chunk: the training rows.

        Returns:
            The schema, the encoded features, and the targets as numbers or class codes.
        """
        features, target_values = chunk.features, self._convert_targets(chunk.targets)
        categorical_names = self._resolve_column_names("categorical", features)
        retained_names = self._resolve_column_names("keep", features)
        schema = Schema.fit(features, categorical_names, self.case_sensitive)
        schema = schema.drop_identifier_labels([*categorical_names, *retained_names])
        columns = schema.transform(features)
        if reasons := find_leaking_columns(
            schema,
            columns,
            list(chunk.targets),
            target_values,
            self.has_single_target,
            retained_names,
        ):
            schema = schema.discard_columns(reasons)
            if not schema.required_columns:
                raise ValueError(f"X has no usable column, after discarding these: {reasons}")
            columns = schema.transform(features)
        return schema, columns, target_values

    def sample_predictions(
        self, X: FeaturesLike, future: DataFrameLike | None, sample_count: int
    ) -> Array:
        """Samples predictions with Monte Carlo dropout, for `deepembed_ext.sample`.

        Args:
            X: a table, array or file with the columns seen in `fit`.
            future: must be None; only a Forecaster uses it.
            sample_count: the number of samples for each row.

        Returns:
            Shape [sample, row, class], [sample, row], or [sample, row, target] for several targets.
        """
        check_is_fitted(self)
        if future is not None:
            raise ValueError("future is only for a Forecaster")
        has_numeric_target = isinstance(self.target_, NumericTarget)
        sample_outputs = make_sampler(self.ensemble_, has_numeric_target, sample_count)
        sample_chunks = [
            np.stack([self.target_.decode_outputs(outputs) for outputs in sample_outputs(*inputs)])
            for columns in self._encode_chunks(X)
            for inputs in split_into_chunks(*self.encoder_.transform(columns))
        ]
        samples = np.concatenate(sample_chunks, 1)
        if not has_numeric_target:
            return samples
        return samples[:, :, 0, 0] if samples.shape[2] == 1 else samples[..., 0]

    @property
    def n_features_in_(self) -> int:
        """The number of feature columns seen in `fit`."""
        return len(self.columns_)

    @property
    def feature_names_in_(self) -> Array:
        """The names of the feature columns seen in `fit`, if they had names."""
        if not self.is_named_:
            raise AttributeError("the model was fitted on columns without names")
        return np.array(self.columns_, object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _fit_target(self, targets: pd.DataFrame, columns: EncodedColumns) -> Target:
        raise NotImplementedError

    def _convert_targets(self, targets: pd.DataFrame) -> Array:
        """Returns numbers or class codes, shape [row, target], without a fitted target."""
        raise NotImplementedError

    def _predict_chunks(self, columns: EncodedColumns) -> Iterator[Array]:
        for inputs in split_into_chunks(*self.encoder_.transform(columns)):
            yield self.target_.decode_outputs(self.ensemble_.compute_mean_outputs(*inputs))

    def _make_weight_function(self, target: Target, targets: pd.DataFrame) -> WeightFunction:
        return lambda _: 1.0

    def _encode_chunks(self, X: FeaturesLike) -> Iterator[EncodedColumns]:
        """Yields at least one chunk, even if `X` has no rows."""
        coverage = ColumnCoverage(self.encoder_.schema)
        for chunk in self._iterate_chunks(X):
            yield from self.encode_rows(chunk, coverage)
        if not self.allow_unknown:
            coverage.check_columns()

    def _iterate_chunks(self, X: FeaturesLike) -> Iterable[FeaturesLike]:
        if not isinstance(X, str | os.PathLike):
            return iterate_chunks(X, {})
        discarded_types = dict.fromkeys(self.encoder_.schema.discarded_columns, "text")
        column_types: dict[str, Any] = self.get_column_types() | discarded_types
        return iterate_chunks(X, column_types, self.keep_totals, self.text_formats_)

    def _resolve_column_names(self, parameter_name: str, frame: pd.DataFrame) -> list[str]:
        """Converts a parameter that has names, positions or a boolean mask to names."""
        value = getattr(self, parameter_name)
        if value is None:
            return []
        selectors: list[Any] = [value] if isinstance(value, str) else list(value)
        if selectors and all(isinstance(selector, bool | np.bool_) for selector in selectors):
            selectors = np.flatnonzero(selectors).tolist()
        renames = match_names([name for name in selectors if isinstance(name, str)], frame.columns)
        selectors = [renames.get(selector, selector) for selector in selectors]
        positions = range(-frame.shape[1], frame.shape[1])
        names = []
        for selector in selectors:
            is_position = str(selector) not in frame and selector in positions
            names.append(str(frame.columns[selector] if is_position else selector))
        require_columns(frame, names, f"{parameter_name} names a column that X lacks: X")
        return names

    def _fit_initial(
        self,
        X: FeaturesLike,
        inputs: FitInputs,
        eval_set: EvalSetLike,
        listed_classes: ClassTarget | None = None,
    ) -> Self:
        """Fits the schema, the target and a new ensemble. `listed_classes` fixes the labels."""
        config = self._create_training_config()
        column_types: dict[str, ColumnType] = dict.fromkeys(to_name_list(self.categorical), "text")
        data = TableData.from_inputs(X, inputs, column_types, min_row_count=2)
        features, targets = data.sample.features, data.sample.targets
        schema, columns, _ = self.inspect_features(data.sample)
        target = (
            listed_classes.with_priors_from(targets)
            if listed_classes
            else self._fit_target(targets, columns)
        )
        if data.read_chunks:
            # The sample lacks rare categories, so all rows are counted, starting from zero.
            for vocabulary in schema.vocabularies.values():
                vocabulary.counts[:] = 0
            schema, target = _extend_schema_and_target(schema, target, data)
        else:
            target = target.extend(targets)  # counts the outliers
        eval_chunk = self._read_eval_set(eval_set, schema, list(features), data.has_column_names)
        weight_function = self._make_weight_function(target, targets)
        table, columns = encode_table(
            data,
            columns,
            schema,
            None,
            target,
            weight_function,
            eval_chunk,
            self.keep_rare_categories,
        )
        result = TableTrainer(config, table, target, None).fit()
        if result.validation_scores and not eval_chunk:
            result.validation_scores.update(compute_shifted_scores(config, table, columns, target))
        self._store_fit(result, table, is_incremental=False)
        self.columns_, self.target_names_ = list(features.columns), list(targets.columns)
        self.is_named_ = data.has_column_names
        used_types = {name: schema.column_types[name] for name in schema.required_columns}
        target_types: dict[str, ColumnType] = dict.fromkeys(
            targets if isinstance(target, NumericTarget) else [], "number"
        )
        self.text_formats_ = infer_text_formats(features, used_types)
        self.text_formats_ |= infer_text_formats(targets, target_types)
        return self

    def _fit_incremental(self, X: FeaturesLike, inputs: FitInputs, eval_set: EvalSetLike) -> Self:
        """Extends the fitted schema and target with new rows, and continues training on them."""
        config = self._create_training_config()
        data = TableData.from_inputs(X, inputs, self.get_column_types(), 1, self.text_formats_)
        data = data.map_features(
            partial(self.align_columns, has_column_names=data.has_column_names)
        )
        previous_schema, target, sample = self.encoder_.schema, self.target_, data.sample
        if isinstance(target, NumericTarget):
            target = target.widen_inlier_bounds(
                sample.targets, previous_schema.transform(sample.features)
            )
        schema, target = _extend_schema_and_target(previous_schema, target, data)
        if not target.find_inliers(sample.targets).any():
            self.target_ = target
            return self
        table, _ = encode_table(
            data,
            schema.transform(sample.features),
            schema,
            previous_schema,
            target,
            self._make_weight_function(target, sample.targets),
            self._read_eval_set(eval_set, schema, self.columns_, self.is_named_),
            self.keep_rare_categories,
        )
        previous_fit = FitResult(self.encoder_, self.ensemble_, self.target_, self.held_out_scores_)
        result = TableTrainer(config, table, target, previous_fit).fit()
        self._store_fit(result, table, is_incremental=True)
        return self

    def _store_fit(self, result: FitResult, table: TrainingTable, is_incremental: bool) -> None:
        """The first change to the estimator, made only after training has succeeded."""
        self.encoder_, self.ensemble_, self.target_, self.held_out_scores_ = result
        self._update_reference(summarize_table(table, self.predict_encoded), is_incremental)

    def _read_eval_set(
        self, eval_set: EvalSetLike, schema: Schema, column_names: list[str], is_named: bool
    ) -> TableChunk | None:
        if eval_set is None:
            return None
        pair: Any = eval_set[0] if isinstance(eval_set, list) and len(eval_set) == 1 else eval_set
        if not isinstance(pair, tuple | list) or len(pair) != 2 or isinstance(pair[0], tuple):
            raise ValueError("eval_set must be one pair (X, y)")
        X = concatenate_chunks(iterate_chunks(pair[0], schema.column_types))
        frame, has_column_names = to_feature_frame(X, min_row_count=1)
        features, targets, weights = to_labeled_data(frame, pair[1], None, self.has_single_target)
        features = self._align_with_schema(
            features, has_column_names and is_named, schema, column_names, "eval_set"
        )
        return TableChunk(features, targets, weights)

    def _align_with_schema(
        self,
        frame: pd.DataFrame,
        matches_by_name: bool,
        schema: Schema,
        column_names: list[str],
        data_name: str,
    ) -> pd.DataFrame:
        if matches_by_name:
            frame = match_columns(frame, column_names)
            require_columns(frame, schema.required_columns, data_name)
            return frame
        if frame.shape[1] != len(column_names):
            raise ValueError(
                f"{data_name} has {frame.shape[1]} features, but {type(self).__name__} is "
                f"expecting {len(column_names)} features as input"
            )
        return frame.set_axis(column_names, axis=1)


def _extend_schema_and_target(
    schema: Schema, target: Target, data: TableData
) -> tuple[Schema, Target]:
    """Returns copies that account for all rows of `data`."""
    for chunk in data.read_chunks() if data.read_chunks else [data.sample]:
        schema, target = schema.extend(chunk.features), target.extend(chunk.targets)
    return schema, target
