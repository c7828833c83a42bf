"""How a column's numbers or dates were written, which a model keeps in order to read new rows."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

import pandas as pd

_ATTRS_KEY = "deepembed_ext.text_formats"


@dataclass(frozen=True)
class TextFormat:
    """The format of a column. It decides only what a later column's own values leave ambiguous.

    Attributes:
        decimal: The decimal mark, if any value or option determined one.
        unit: The currency or unit of measure, "" for plain numbers, or None if it is not known.
        day_first: The order of day and month, if any value or option determined one.
        date_format: The `strptime` format that the user gave.
    """

    decimal: str | None = None
    unit: str | None = None
    day_first: bool | None = None
    date_format: str | None = None


def attach_text_formats(frame: pd.DataFrame, formats: Mapping[str, TextFormat]) -> None:
    """Records `formats` in `frame.attrs`, as one string, because pandas deep-copies them often."""
    frame.attrs[_ATTRS_KEY] = json.dumps({name: asdict(entry) for name, entry in formats.items()})


def get_text_formats(frame: pd.DataFrame) -> dict[str, TextFormat]:
    """Returns the formats of the file from which `frame` was read."""
    entries = json.loads(frame.attrs.get(_ATTRS_KEY, "{}"))
    return {name: TextFormat(**entry) for name, entry in entries.items()}
