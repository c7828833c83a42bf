"""The adapter of a Classifier or a Regressor."""

import numpy as np
import pandas as pd

from ..._utils.types import Array
from ..core.scores import Scores
from ..core.types import FeaturesLike, TargetsLike
from ..preprocessing.schema import EncodedColumns
from ..tabular.input_validation import to_feature_frame, to_labeled_data
from ..tabular.reference import sample_marginals
from ..tabular.targets import ClassTarget, NumericTarget
from .adapter import ModelAdapter, convert_columns
from .protocols import ExplainableTableModel

_MAX_SCORED_ROW_COUNT = 100_000


class TabularAdapter(ModelAdapter):
    model: ExplainableTableModel

    def __init__(
        self,
        model: ExplainableTableModel,
        data: FeaturesLike,
        y: TargetsLike | None,
        output: object,
        sample_size: int,
        rng: np.random.Generator,
    ) -> None:
        self.model, self.columns = model, list(model.columns_)
        self.column_types, schema = model.get_column_types(), model.encoder_.schema
        self.reference, self.schemas = (
            model.reference_ or sample_marginals(model.encoder_),
            [schema],
        )
        frame, targets = _split_features_and_targets(model, data, y)
        scored_indices = rng.permutation(len(frame))[:_MAX_SCORED_ROW_COUNT]
        total = f" of {len(frame):,}" if len(scored_indices) < len(frame) else ""
        self.data_description = f"{len(scored_indices):,}{total} rows"
        frame = frame[self.columns].iloc[scored_indices]
        self._scored_inputs, self._template_row = schema.transform(frame), frame[:1]
        self.encoded_sample = self._scored_inputs.take(slice(sample_size))
        self.sample = convert_columns(frame[:sample_size], self.column_types, [schema])
        get_column_indices = pd.Index(self.columns).get_indexer
        self.source_columns = (
            get_column_indices(list(schema.vocabularies)),
            get_column_indices(schema.get_numeric_source_columns()),
        )

        target = model.target_
        self._output_index = _find_output_index(output, target)
        self._scored_targets = self.targets = None
        if targets is not None:
            self._scored_targets = target.encode(targets.iloc[scored_indices])
            self.targets = self._scored_targets[:sample_size]
        if isinstance(target, ClassTarget):
            label = target.labels[self._output_index]
            self.output_name = f"probability of {model.target_names_[0]} = {label}"
            self.loss_name = "log loss"
        else:
            self.output_name = f"predicted {target.names[self._output_index]}"
            self.loss_name = "RMSE"

    def predict(self, inputs: EncodedColumns) -> Array:
        """A Classifier's explained probability is followed by all probabilities, for the loss."""
        predictions = self.model.predict_encoded(inputs)
        if isinstance(self.model.target_, NumericTarget):
            return predictions[:, self._output_index, :1]
        return np.column_stack([predictions[:, self._output_index], predictions])

    def encode_column(self, column: str, values: pd.Series) -> EncodedColumns:
        frame = self._template_row.iloc[np.zeros(len(values), int)].reset_index(drop=True)
        frame[column] = values
        return self.model.encoder_.schema.transform(frame)

    def count_categories(self, column: str) -> Array:
        table_index, vocabulary = self.model.get_embedded_columns()[column]
        return np.bincount(self._scored_inputs.codes[:, table_index], minlength=len(vocabulary))

    def compute_scores(self) -> Scores:
        if self._scored_targets is None:
            return {}
        predictions = self.model.predict_encoded(self._scored_inputs)
        return self.model.target_.compute_scores(predictions, self._scored_targets)

    def compute_loss(self, predictions: Array, targets: Array) -> float:
        target = self.model.target_
        if isinstance(target, ClassTarget):
            probabilities = predictions[np.arange(len(targets)), 1 + targets[:, 0].astype(int)]
            return float(-np.log(probabilities.clip(1e-15)).mean())
        errors = predictions[:, 0] - target.decode_targets(targets)[:, self._output_index]
        return float(np.sqrt(np.square(errors).mean()))


def _split_features_and_targets(
    model: ExplainableTableModel, data: FeaturesLike, y: TargetsLike | None
) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """Drops the rows with a missing target. If no row has one, returns all rows and None."""
    frame, has_names = to_feature_frame(data, 1)
    target_names = model.target_names_
    if y is None and set(target_names) <= set(frame) - set(model.columns_):
        frame, y = frame.drop(columns=target_names), frame[target_names]
    if y is None:
        return model.align_columns(frame, has_names), None
    frame, targets, _ = to_labeled_data(frame, y, None, model.has_single_target)
    frame, is_labeled = model.align_columns(frame, has_names), targets.notna().all(axis=1)
    return (frame[is_labeled], targets[is_labeled]) if is_labeled.any() else (frame, None)


def _find_output_index(output: object, target: ClassTarget | NumericTarget) -> int:
    """Returns the index of the class or the target column that `output` names."""
    if isinstance(target, ClassTarget):
        if output is None:
            return 1 if len(target.labels) == 2 else int(target.class_priors.argmax())
        return int(target.encode_labels(pd.Series([output], name="output"))[0])
    if output is not None and str(output) not in target.names:
        raise ValueError(f"output {output!r} is not one of the model's targets, {target.names}")
    return 0 if output is None else target.names.index(str(output))
