"""The base class of the Classifier, the Regressor and the Forecaster."""

import inspect
import time
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, Self

import pandas as pd
import torch
from sklearn.base import BaseEstimator, clone
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from ..._utils.types import StrPath
from ..._utils.validation import check_count
from ..parsing.text_format import TextFormat
from ..preprocessing.vocabulary import Vocabulary
from .checkpoints import delete_finished_checkpoint
from .ensemble import Ensemble
from .reference_population import ReferencePopulation
from .serialization import write_model_file
from .training_config import TrainingConfig

# These parameters control where and how one fit runs, so a model file omits them.
RUNTIME_PARAMETERS = ("device", "checkpoint", "distributed", "progress")
# The remainder of `time_budget` is reserved for calibration.
_TRAINING_TIME_FRACTION = 0.95


class EnsembleEstimator(BaseEstimator):  # type: ignore[misc]
    """A scikit-learn estimator that averages an ensemble of deep-embedded networks."""

    FORMAT_NAME: str  # the model type in a model file; subclasses inherit it
    BASELINE_NAME: str  # the naive model that scores are compared with
    ensemble_: Ensemble
    text_formats_: dict[str, TextFormat]
    reference_: ReferencePopulation | None  # None for a model from a format-1 file

    def save(self, path: StrPath) -> None:
        """Writes the fitted model as one safetensors file, which `deepembed_ext.load` reads.

        Once the file is written, the fit's `checkpoint` files are deleted. A subclass is saved as
        its Classifier, Regressor or Forecaster base.

        Args:
            path: the file to write. An existing file is replaced atomically.
        """
        check_is_fitted(self)
        fitted_state = {name: value for name, value in vars(self).items() if name.endswith("_")}
        write_model_file(path, self.FORMAT_NAME, self.get_model_parameters(), fitted_state)
        delete_finished_checkpoint(self.checkpoint, self.ensemble_)

    def embeddings(self, column: str) -> pd.DataFrame:
        """Returns the learned vector of each category of a column.

        Args:
            column: the name of a categorical column.

        Returns:
            One row per category, indexed by its label, and one column per embedding dimension.
        """
        check_is_fitted(self)
        embedded_columns = self.get_embedded_columns()
        if str(column) not in embedded_columns:
            raise ValueError(
                f"column {column!r} has no embeddings; these columns do: {list(embedded_columns)}"
            )
        table_index, vocabulary = embedded_columns[str(column)]
        return self.ensemble_.tabulate_embeddings(table_index, str(column), vocabulary)

    def learning_curves(self) -> pd.DataFrame:
        """Returns the losses of each network during training.

        Returns:
            The columns "member" (the network's index), "round" (the index of the validation
            interval), "train_loss" and "validation_loss", which is NaN without validation rows.
        """
        check_is_fitted(self)
        return self.ensemble_.tabulate_learning_curves()

    def get_model_parameters(self) -> dict[str, Any]:
        """Returns the parameters that a model file stores.

        They are those of the Classifier, Regressor or Forecaster, even if a subclass has others,
        without device, checkpoint, distributed and progress.
        """
        names = sorted(set(self._get_base_parameter_names()) - set(RUNTIME_PARAMETERS))
        return {name: getattr(self, name) for name in names}

    def clone_with_parameters(self, parameters: Mapping[str, Any]) -> Self:
        """Returns an unfitted copy with other values for some parameters.

        Args:
            parameters: values by name. The names may include parameters of the base class that a
                subclass does not expose.
        """
        hidden_names = set(self._get_base_parameter_names()) - set(self.get_params())
        exposed = {name: value for name, value in parameters.items() if name not in hidden_names}
        # The second clone runs the constructor, which may derive base parameters from the others.
        model = clone(clone(self).set_params(**exposed))
        for name in hidden_names & set(parameters):
            setattr(model, name, parameters[name])
        return model

    def get_embedded_columns(self) -> dict[str, tuple[int, Vocabulary]]:
        """Returns the embedding table index and the vocabulary of each categorical column."""
        raise NotImplementedError

    def validate_parameters(self) -> None:
        """Raises an error that names the first invalid constructor parameter."""
        check_count("hidden", self.hidden)
        check_count("layers", self.layers, 0)
        if self.members is not None:
            check_count("members", self.members)
        if self.case_sensitive not in (None, True, False):
            raise ValueError(
                f"case_sensitive must be True, False or None, but is {self.case_sensitive!r}"
            )
        if self.network not in ("auto", "plain"):
            raise ValueError(f"network must be 'auto' or 'plain', but is {self.network!r}")
        for name in ("learning_rate", "epochs", "time_budget"):
            value = getattr(self, name)
            is_unset = value is None and name != "learning_rate"
            if not is_unset and not (isinstance(value, Real) and 0 < float(value) < 1e12):
                raise ValueError(f"{name} must be a positive number, but is {value!r}")
        for name, upper_bound in (("dropout", 1), ("weight_decay", 1e6)):
            value = getattr(self, name)
            if not (isinstance(value, Real) and 0 <= float(value) < upper_bound):
                raise ValueError(f"{name} must be in [0, {upper_bound:g}), but is {value!r}")
        self._resolve_device()

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "ensemble_")

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        """Stores each constructor argument unmodified under its name, as scikit-learn requires."""
        for name in self._get_base_parameter_names():
            setattr(self, name, arguments[name])

    @classmethod
    def _get_base_parameter_names(cls) -> list[str]:
        """Returns the parameters of the class that `load` creates for this class."""
        base_class = next(base for base in reversed(cls.__mro__) if "FORMAT_NAME" in vars(base))
        return list(inspect.signature(base_class.__init__).parameters)[1:]  # type: ignore[misc]

    def _update_reference(self, reference: ReferencePopulation, is_incremental: bool) -> None:
        if not is_incremental:
            self.reference_ = reference
        elif self.reference_ is not None:
            self.reference_ = self.reference_.merge(reference)

    def _resolve_device(self) -> torch.device:
        try:
            return torch.empty(0, device=self.device or "cpu").device
        except (AssertionError, RuntimeError) as error:
            cause = str(error).splitlines()[0]
            raise ValueError(f"device {self.device!r} cannot be used: {cause}") from None

    def _create_training_config(self) -> TrainingConfig:
        """Validates the parameters, and starts the time budget."""
        self.validate_parameters()
        fingerprinted_parameters = self.get_model_parameters()
        fingerprinted_parameters.pop("time_budget", None)
        if not isinstance(self.random_state, Integral):
            fingerprinted_parameters.pop("random_state", None)
        deadline = None
        if self.time_budget is not None:
            deadline = time.perf_counter() + _TRAINING_TIME_FRACTION * self.time_budget
        return TrainingConfig(
            uses_paper_architecture=self.network == "plain",
            hidden_size=self.hidden,
            layer_count=self.layers,
            dropout=self.dropout,
            ensemble_size=self.members,
            epochs=self.epochs,
            learning_rate=self.learning_rate,
            weight_decay=self.weight_decay,
            seed=check_random_state(self.random_state).randint(2**31 - 1),
            time_budget=self.time_budget,
            deadline=deadline,
            device=self._resolve_device(),
            distributed=self.distributed,
            progress=self.progress,
            checkpoint_directory=self.checkpoint,
            parameter_fingerprint=repr((type(self).__name__, fingerprinted_parameters)),
        )
