"""Records how the training data wrote numbers and dates, and reads new text in the same way."""

from collections.abc import Mapping

import pandas as pd

from ..parsing.text_format import TextFormat, get_text_formats
from ..parsing.type_inference import ColumnType
from .column_conversion import has_text_dtype, to_dates, to_numbers, to_text_column


def infer_text_formats(
    frame: pd.DataFrame, column_types: Mapping[str, ColumnType]
) -> dict[str, TextFormat]:
    """Returns the format of the columns in `column_types`, from their text or from their file."""
    file_formats, formats = get_text_formats(frame), {}
    for name, column_type in column_types.items():
        if name in file_formats and column_type != "text":
            formats[name] = file_formats[name]
        elif column_type == "number" and has_text_dtype(frame[name]):
            formats[name] = to_text_column(frame[name]).get_number_format(None, None)
        elif column_type == "number":
            formats[name] = TextFormat(unit="")
    return formats


def apply_text_formats(frame: pd.DataFrame, formats: Mapping[str, TextFormat]) -> pd.DataFrame:
    """Returns `frame` with each text column that has a format converted to numbers or dates."""
    converted = {}
    for name, dtype in frame.dtypes.items():
        text_format = formats.get(str(name))
        if text_format is None or dtype.kind == "M":
            continue
        values = frame[name] if dtype.kind in "OU" or text_format.unit is None else None
        if values is None or not (has_text_dtype(values) or text_format.date_format):
            continue
        if text_format.unit is not None:
            converted[name] = to_numbers(values, text_format)
        elif text_format.date_format or text_format.day_first is not None:
            converted[name] = to_dates(values, None, text_format.day_first, text_format.date_format)
    if converted:
        frame = frame.copy(deep=False)
        for name, column in converted.items():
            frame[name] = column
    return frame
