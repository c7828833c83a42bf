"""Parses text as numbers, with either decimal mark."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

DECIMAL_MARKS = (".", ",")
_CURRENCY = r"\p{Sc}"
_SPACE = "[ \u00a0\u2009\u202f]"
_APOSTROPHE = "['\u2019]"
_MINUS = "\u2212\u2013-"


def _get_thousands_separator(decimal: str) -> str:
    return "." if decimal == "," else ","


def _build_number_pattern(decimal: str) -> str:
    point, separator = re.escape(decimal), re.escape(_get_thousands_separator(decimal))
    # The second alternative is the Indian grouping: 12,34,567.
    integer = (
        rf"\d+|[1-9]\d?(?:{separator}\d\d)+{separator}\d{{3}}"
        rf"|[1-9]\d{{0,2}}(?:(?:{separator}\d{{3}})+|(?:(?:{_SPACE}|{_APOSTROPHE})\d{{3}})+)"
    )
    magnitude = rf"(?:(?:{integer})(?:{point}\d*)?|{point}\d+)(?:[eE][+-]?\d+)?"
    amount = rf"(?:{_CURRENCY}{_SPACE}*{magnitude}|{magnitude}(?:{_SPACE}*(?:{_CURRENCY}|%))?)"
    return (
        rf"^(?:[+{_MINUS}]?(?:{amount}|(?i:inf|infinity))|\({amount}\)|{magnitude}-"
        rf"|{_CURRENCY}{_SPACE}*(?:[{_MINUS}]{magnitude}|\({magnitude}\)))$"
    )


_NUMBER_PATTERNS = {decimal: _build_number_pattern(decimal) for decimal in DECIMAL_MARKS}


def match_regex(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    """Returns whether each element of `text` contains a match of `pattern`; False for null."""
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False))


def is_number(text: pa.Array) -> NDArray[np.bool_]:
    """Returns whether each element of `text` is a number with either decimal mark."""
    return match_regex(text, "|".join(_NUMBER_PATTERNS.values()))


def parse_numbers(text: pa.Array, decimal: str) -> NDArray[np.float64]:
    """Parses `text` with the decimal mark `decimal`. Elements that are not numbers give NaN."""
    if decimal == ".":
        # Unformatted numbers are the common case, and need no regular expression.
        with suppress(pa.ArrowInvalid):
            return np.asarray(text.cast(pa.float64()))
    is_valid = match_regex(text, _NUMBER_PATTERNS[decimal])
    text = text.filter(pa.array(is_valid))
    text = pc.replace_substring(text, _get_thousands_separator(decimal), "")
    if decimal == ",":
        text = pc.replace_substring(text, ",", ".")
    numbers = np.full(len(is_valid), np.nan)
    try:
        numbers[is_valid] = text.cast(pa.float64())
    except pa.ArrowInvalid:
        # Removes currency symbols, percent signs, spaces, and every sign but an exponent's.
        magnitudes = pc.replace_substring_regex(text, r"([eE]-)|[^\d.eEiInNfFtTyY]", r"\1")
        signs = np.where(match_regex(text, rf"(?:^|[^eE])[({_MINUS}]"), -1, 1)
        divisors = np.where(match_regex(text, "%"), 100, 1)
        numbers[is_valid] = signs * np.asarray(magnitudes.cast(pa.float64())) / divisors
    return numbers
