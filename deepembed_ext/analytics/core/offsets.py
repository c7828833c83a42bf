"""Converts a pandas offset to JSON and back. Its `freqstr` omits holidays and opening hours."""

import datetime as dt
from typing import Any

import numpy as np
from dateutil.relativedelta import weekday
from pandas.tseries import offsets
from pandas.tseries.offsets import BaseOffset


def encode_offset(offset: BaseOffset) -> dict[str, Any]:
    """Returns the class name and the constructor arguments of `offset`."""
    arguments = {"n": offset.n, "normalize": offset.normalize, **offset.kwds}
    if (calendar := arguments.pop("calendar", None)) is not None:
        arguments["weekmask"] = calendar.weekmask.astype(int).tolist()
        arguments["holidays"] = calendar.holidays.astype(str).tolist()
    for name, value in arguments.items():
        if name in ("start", "end"):
            arguments[name] = [time.strftime("%H:%M") for time in value]
        elif name == "offset":
            arguments[name] = value.total_seconds()
        elif isinstance(value, weekday):
            arguments[name] = [value.weekday, value.n]
        elif isinstance(value, np.generic):
            arguments[name] = value.item()
    return {"name": type(offset).__name__, "arguments": arguments}


def decode_offset(fields: dict[str, Any]) -> BaseOffset:
    """Inverts `encode_offset`."""
    offset_class, arguments = getattr(offsets, fields["name"], None), dict(fields["arguments"])
    if not (isinstance(offset_class, type) and issubclass(offset_class, BaseOffset)):
        raise ValueError(f"frequency must be one of pandas' offsets, but is a {fields['name']}")
    if "offset" in arguments:
        arguments["offset"] = dt.timedelta(seconds=arguments["offset"])
    if isinstance(arguments.get("weekday"), list):
        arguments["weekday"] = weekday(*arguments["weekday"])
    return offset_class(**arguments)
