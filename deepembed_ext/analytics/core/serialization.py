"""Writes model files: tensors and versioned JSON, in the format of docs/model-files.md."""

import dataclasses
import datetime as dt
import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from pandas.tseries.frequencies import to_offset
from pandas.tseries.offsets import BaseOffset
from safetensors.numpy import save

from ... import __version__
from ..._utils.atomic_write import atomic_write
from ..._utils.types import Array, StrPath
from ..files.types import EXCEL_SUFFIXES, PARQUET_SUFFIXES, TEXT_SUFFIXES, get_suffix
from .format_names import RECORDS_BY_CLASS_NAME
from .offsets import encode_offset

FORMAT_VERSION = 2
HEADER_KEY = "deepembed_ext"
CHECKSUM_KEY = "sha256"
# safetensors limits its header to 100 MB, so longer lists of labels are stored as tensors.
_MAX_INLINE_LABELS = 1000

type JsonValue = str | int | float | list[JsonValue] | dict[str, JsonValue] | None


def is_model_file(path: Path) -> bool:
    """Returns whether `path` starts as a model file does, even if the rest is damaged."""
    with path.open("rb") as file:
        head = file.read(256)
    return head[8:].startswith(b'{"__metadata__"') and f'"{HEADER_KEY}"'.encode() in head


def check_model_destination(path: StrPath) -> None:
    """Raises ValueError if `path` is named as a table, which a model must not replace."""
    if get_suffix(Path(path).resolve()) in (*TEXT_SUFFIXES, *PARQUET_SUFFIXES, *EXCEL_SUFFIXES):
        raise ValueError(f"{path} is the name of a table: save the model as a .safetensors file")


def write_model_file(
    path: StrPath, format_name: str, parameters: dict[str, Any], fitted_state: dict[str, Any]
) -> None:
    check_model_destination(path)
    tensors: dict[str, Array] = {}
    if isinstance(parameters["random_state"], np.random.RandomState):
        parameters["random_state"] = None
    header = {
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        "model": format_name,
        "settings": _encode_value(parameters, "settings", tensors),
        "fitted": _encode_value(fitted_state, "fitted", tensors),
    }
    header_text = json.dumps(header, allow_nan=False)
    metadata = {HEADER_KEY: header_text, CHECKSUM_KEY: compute_checksum(header_text, tensors)}
    with atomic_write(path) as temporary_path:
        save_file(tensors, temporary_path, metadata)


def save_file(tensors: dict[str, Array], path: Path, metadata: dict[str, str]) -> None:
    """Unlike safetensors' function, creates no other file, and raises OSError if a write fails."""
    path.write_bytes(save(tensors, metadata))


def compute_checksum(header_text: str, tensors: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(header_text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype.str} {list(tensor.shape)}".encode())
        digest.update(tensor.data)
    return digest.hexdigest()


def _encode_value(value: Any, key_path: str, tensors: dict[str, Array]) -> JsonValue:
    """Converts `value` to JSON, and adds its arrays to `tensors` under names below `key_path`."""
    if isinstance(value, np.generic) and value.dtype.kind != "M":
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, BaseOffset | dt.timedelta):
        return {"$offset": encode_offset(to_offset(value))}
    if isinstance(value, dt.date):
        return {"$datetime" if isinstance(value, dt.datetime) else "$date": value.isoformat()}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        tensors[key_path] = np.array(value, order="C")
        return {"$tensor": key_path}
    if dataclasses.is_dataclass(value):
        record = RECORDS_BY_CLASS_NAME[type(value).__name__]
        fields = {
            record.stored_fields[field.name]: getattr(value, field.name)
            for field in dataclasses.fields(value)
        }
        return {"$record": record.stored_name, **_encode_mapping(fields, key_path, tensors)}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return _encode_mapping(value, key_path, tensors)
        return {"$pairs": _encode_value([list(pair) for pair in value.items()], key_path, tensors)}
    if not hasattr(value, "__len__") or isinstance(value, bytes):
        raise TypeError(f"a model file cannot store {value!r}, of type {type(value).__name__}")
    if isinstance(value, list) and len(value) > _MAX_INLINE_LABELS and isinstance(value[0], str):
        tensors[key_path] = np.frombuffer(json.dumps(value).encode(), np.uint8)
        return {"$json": key_path}
    elements = [
        _encode_value(element, f"{key_path}/{index}", tensors)
        for index, element in enumerate(value)
    ]
    if isinstance(value, np.ndarray | tuple):
        return {"$tuple" if isinstance(value, tuple) else "$objects": elements}
    return elements


def _encode_mapping(
    mapping: Mapping[str, object], key_path: str, tensors: dict[str, Array]
) -> dict[str, JsonValue]:
    return {
        key: _encode_value(value, f"{key_path}/{quote(key)}", tensors)
        for key, value in mapping.items()
    }
