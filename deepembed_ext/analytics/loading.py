"""Reads the model files that core/serialization.py writes."""

import datetime as dt
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from .._utils.types import Array, StrPath
from .core.ensemble import Ensemble
from .core.format_names import RECORDS_BY_STORED_NAME
from .core.network_config import NetworkConfig
from .core.offsets import decode_offset
from .core.quantiles import Quantiles
from .core.reference_population import ReferencePopulation
from .core.serialization import (
    CHECKSUM_KEY,
    FORMAT_VERSION,
    HEADER_KEY,
    JsonValue,
    compute_checksum,
)
from .forecasting.cold_start import ColdStartModel
from .forecasting.covariates import CovariateEncoder, Covariates
from .forecasting.encoder import SeriesEncoder
from .forecasting.events import Event
from .forecasting.forecaster import Forecaster
from .forecasting.panel import Roles
from .forecasting.relative_covariates import SeriesMedians
from .forecasting.smoother import Smoother
from .forecasting.time_grid import Calendar
from .migrations import migrate_section
from .parsing.text_format import TextFormat
from .preprocessing.numeric_encoding import Knots, Scaler
from .preprocessing.schema import Schema
from .preprocessing.vocabulary import Vocabulary
from .tabular.encoder import TableEncoder
from .tabular.estimators import Classifier, Regressor
from .tabular.log_link import LogLink
from .tabular.target_encoding import TargetEncoding
from .tabular.targets import ClassTarget, NumericTarget

_MODEL_CLASSES = {
    model_class.FORMAT_NAME: model_class for model_class in (Classifier, Regressor, Forecaster)
}
# The only other classes that a file can instantiate.
_RECORD_CLASSES = {
    record_class.__name__: record_class
    for record_class in (
        Calendar,
        ClassTarget,
        ColdStartModel,
        CovariateEncoder,
        Covariates,
        Ensemble,
        Event,
        Knots,
        LogLink,
        NetworkConfig,
        NumericTarget,
        Quantiles,
        ReferencePopulation,
        Roles,
        Scaler,
        Schema,
        SeriesEncoder,
        SeriesMedians,
        Smoother,
        TableEncoder,
        TargetEncoding,
        TextFormat,
        Vocabulary,
    )
}
# What reading a foreign or corrupt file can raise.
_READ_ERRORS = (
    AssertionError,
    AttributeError,
    LookupError,
    RuntimeError,
    SafetensorError,
    TypeError,
    ValueError,
)


def load(path: StrPath) -> Classifier | Regressor | Forecaster:
    """Loads a model that `save` wrote. It executes no code from the file.

    Args:
        path: the model file.

    Returns:
        The fitted Classifier, Regressor or Forecaster, on the CPU. It has the saved parameters and
        fitted attributes, with device, checkpoint, distributed and progress at their defaults.

    Raises:
        FileNotFoundError: if `path` is not a file.
        ValueError: if the file is not a model, is corrupt, or has a newer format version.
    """
    if not Path(path).is_file():
        raise FileNotFoundError(f"cannot read {path}: there is no such file")
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            header = json.loads(metadata[HEADER_KEY])
            version = int(header["format_version"])
            if version <= FORMAT_VERSION:
                tensors = {name: file.get_tensor(name).copy() for name in file.keys()}  # noqa: SIM118
                # Format 1 has no checksum.
                has_checksum = version > 1 or CHECKSUM_KEY in metadata
                if has_checksum and (
                    metadata[CHECKSUM_KEY] != compute_checksum(metadata[HEADER_KEY], tensors)
                ):
                    raise ValueError("the checksum does not match the contents")
                return _create_model(header, tensors, version)
    except _READ_ERRORS as error:
        raise ValueError(f"{path} is not a deepembed_ext model, or is damaged") from error
    raise ValueError(f"{path} has format {version}, from a newer release: upgrade deepembed_ext")


def _create_model(
    header: dict[str, Any], tensors: dict[str, Array], version: int
) -> Classifier | Regressor | Forecaster:
    parameters, fitted_state = (
        migrate_section(
            f"{header['model']}.{key}", _decode_value(header[key], tensors, version), version
        )
        for key in ("settings", "fitted")
    )
    model = _MODEL_CLASSES[header["model"]](**parameters)
    for name, value in fitted_state.items():
        if name.endswith("_"):
            setattr(model, name, value)
    assert model.ensemble_.networks  # builds them, which validates the weights
    return model


def _decode_value(value: JsonValue, tensors: dict[str, Array], version: int) -> Any:
    if isinstance(value, list):
        return [_decode_value(element, tensors, version) for element in value]
    if not isinstance(value, dict):
        return value
    entries = {key: _decode_value(entry, tensors, version) for key, entry in value.items()}
    if "$record" in entries:
        record = RECORDS_BY_STORED_NAME[entries.pop("$record")]
        entries = migrate_section(record.stored_name, entries, version)
        field_names = {stored_name: name for name, stored_name in record.stored_fields.items()}
        fields = {field_names[stored_name]: entry for stored_name, entry in entries.items()}
        return _RECORD_CLASSES[record.class_name](**fields)
    decoders: dict[str, Callable[[Any], object]] = {
        "$float": float,
        "$date": dt.date.fromisoformat,
        "$datetime": dt.datetime.fromisoformat,
        "$offset": decode_offset,
        "$tensor": lambda name: tensors[name],
        "$json": lambda name: json.loads(tensors[name].tobytes()),
        "$pairs": dict,
        "$tuple": tuple,
        "$objects": lambda elements: np.array(elements, object),
    }
    tag = next(iter(entries), "")
    return decoders[tag](entries[tag]) if tag.startswith("$") else entries
