"""A column of text, and its conversion to numbers. Files and DataFrames both use it."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .errors import ParseError
from .numbers import DECIMAL_MARKS, is_number, match_regex, parse_numbers
from .text_format import TextFormat
from .units import is_currency, is_same_unit, split_units

# float64 represents every integer below this exactly.
EXACT_INTEGER_LIMIT = 2**53
_MISSING_MARKER_PATTERN = (
    r"^(?i:n[./]?a\.?|<na>|-?nan|nat|null|\(null\)|none|nil|missing|\\n|\?|\.+|[-"
    "\u2013\u2014]+"
    r"|#(?:n/a|nv|null!|div/0!|value!|ref!|num!|name\?))$"
)


def is_missing_marker(text: pa.Array) -> NDArray[np.bool_]:
    """Returns whether each element, such as "NA" or "-", means missing among numbers or dates."""
    return match_regex(text, _MISSING_MARKER_PATTERN)


class TextColumn:
    """A dictionary-encoded column of text, so that a repeated value is parsed once.

    Args:
        name: The column's name, for error messages.
        text: One string for each row.
        native_numbers: For each row, the value that its source stores as a number, or else NaN.
            No decimal mark applies to those values.

    Attributes:
        dictionary: The values without surrounding whitespace, and null where blank.
        codes: Each row's index into `dictionary`.
        is_present: Whether each dictionary entry is neither blank nor a missing-value marker.
    """

    def __init__(
        self,
        name: object,
        text: pa.Array | pa.ChunkedArray,
        native_numbers: NDArray[np.float64] | None = None,
    ) -> None:
        self.name, self._native_numbers = name, native_numbers
        if isinstance(text, pa.ChunkedArray):
            text = text.combine_chunks()
        sample = text[:100_000]
        # Hashing values that rarely repeat would cost more than it saves.
        if native_numbers is not None or len(sample.unique()) > 0.9 * len(sample):
            self.codes = np.arange(len(text))
        else:
            encoded = text.dictionary_encode(null_encoding="encode")
            text, self.codes = encoded.dictionary, encoded.indices.to_numpy()
        text = pc.utf8_trim_whitespace(text)
        self.dictionary = pc.if_else(pc.equal(text, ""), None, text)
        self.is_present = np.asarray(self.dictionary.is_valid()) & ~is_missing_marker(text)

    @cached_property
    def _amounts_and_units(self) -> tuple[pa.Array, pa.Array]:
        """The dictionary without units, and the units. "5k" among plain numbers is no amount."""
        amounts, units = split_units(self.dictionary)
        is_measure = np.asarray(units.is_valid()) & ~is_currency(units)
        if is_measure.any():
            is_plain = is_number(self.dictionary) & match_regex(self.dictionary, "[1-9]")
            if (is_plain & np.asarray(units.is_null())).any():
                return pc.if_else(is_measure, self.dictionary, amounts), pc.if_else(
                    is_measure, None, units
                )
        return amounts, units

    @cached_property
    def units(self) -> list[str]:
        """The distinct currencies and units of measure, in order of first appearance."""
        distinct_units: list[str] = []
        for unit in self._amounts_and_units[1].drop_null().unique()[:100].to_pylist():
            if not any(is_same_unit(unit, other) for other in distinct_units):
                distinct_units.append(unit)
        return distinct_units

    def is_mostly_numeric(self) -> bool:
        """Returns whether at least half of a sample of the rows that have a value are numbers."""
        indices = self.codes[:: len(self.codes) // 200 + 1]
        sample = self.dictionary.take(indices[self.is_present[indices]])
        if not len(sample) or match_regex(sample, r"\d").mean() < 0.5:
            return False
        return bool(is_number(split_units(sample)[0]).mean() >= 0.5)

    @cached_property
    def numbers_by_decimal(self) -> dict[str, NDArray[np.float64]]:
        """The dictionary parsed with each decimal mark, with NaN where that fails."""
        amounts = self._amounts_and_units[0]
        parsed = {decimal: parse_numbers(amounts, decimal) for decimal in DECIMAL_MARKS}
        if (native := self._native_numbers) is None:
            return parsed
        return {decimal: np.where(np.isnan(native), parsed[decimal], native) for decimal in parsed}

    @cached_property
    def required_decimals(self) -> list[str]:
        """The decimal marks that some value requires, starting with the most often required."""
        point_fails, comma_fails = (np.isnan(self.numbers_by_decimal[mark]) for mark in ".,")
        counts = {".": (comma_fails & ~point_fails).sum(), ",": (point_fails & ~comma_fails).sum()}
        return sorted((mark for mark in counts if counts[mark]), key=lambda mark: -counts[mark])

    def select_decimal(self, default_decimal: str | None) -> str | None:
        """Returns the decimal mark that the values require, or else `default_decimal`."""
        return next(iter(self.required_decimals), default_decimal)

    def get_number_format(self, decimal: str | None, default_decimal: str | None) -> TextFormat:
        """Returns the format that `parse_numbers` reads with these arguments."""
        return TextFormat(
            decimal or self.select_decimal(default_decimal), next(iter(self.units), "")
        )

    def contains_comma(self) -> bool:
        """Returns whether any value contains a comma."""
        return bool(match_regex(self.dictionary, ",").any())

    def to_text(self) -> pd.Series:
        """Returns each row's text without surrounding whitespace. Only blank text is missing."""
        return self.dictionary.take(self.codes).to_pandas()

    def parse_numbers(
        self,
        decimal: str | None = None,
        default_decimal: str | None = None,
        fallback: Callable[[str], float] | None = None,
        expected_unit: str | None = None,
    ) -> NDArray[np.float64]:
        """Parses the dictionary. Index the result with `codes` to get the rows' values.

        Args:
            decimal: The decimal mark. If None, the column's values determine it.
            default_decimal: The mark to use if the values do not determine one.
            fallback: Converts a value that is not a number with either mark.
            expected_unit: The unit of the training data, or "" if it had plain numbers.

        Returns:
            One number for each dictionary entry, with NaN where it is missing.

        Raises:
            ParseError: A value is not a number, is ambiguous, or conflicts with the other values.
        """
        with_point, with_comma = self.numbers_by_decimal["."], self.numbers_by_decimal[","]
        is_parsed = ~(np.isnan(with_point) & np.isnan(with_comma))
        if fallback is None:
            self._check_values(~is_parsed, "is not a number; correct it or leave the cell empty")
        selected_decimal = decimal or self.select_decimal(default_decimal)
        if selected_decimal is None:
            self._check_values(
                is_parsed & (with_point != with_comma),
                "could have a decimal mark or a thousands separator; "
                "read its file with `decimal='.'` or `decimal=','`",
            )
        numbers = self.numbers_by_decimal[selected_decimal or "."]
        reason = "`decimal` specifies" if decimal else "other values have"
        self._check_values(
            is_parsed & np.isnan(numbers),
            f"does not fit the decimal mark {selected_decimal!r} that {reason}",
        )
        if fallback is not None:
            numbers = numbers.copy()
            for index in np.flatnonzero(self.is_present & ~is_parsed):
                numbers[index] = fallback(self.dictionary[index].as_py())
        self._check_units(expected_unit)
        return numbers

    def _check_units(self, expected_unit: str | None) -> None:
        for index, unit in enumerate(self.units):
            if index:
                problem = f"is not in {self.units[0]}, as other values are; convert to one unit"
            elif expected_unit and not is_same_unit(unit, expected_unit):
                problem = f"is not in {expected_unit}, as the training data was; convert it"
            elif expected_unit == "" and not is_currency(pa.array([unit]))[0]:
                problem = "has a unit, which the training data did not; write a plain number"
            else:
                continue
            has_unit = pc.equal(self._amounts_and_units[1], unit).fill_null(False)
            self._check_values(np.asarray(has_unit), problem)

    def find_row(self, value: str) -> int:
        """Returns the index of the first row whose stripped text is `value`."""
        is_match = np.asarray(pc.equal(self.dictionary, value).fill_null(False))
        return int(is_match[self.codes].argmax())

    def _check_values(self, is_invalid: NDArray[np.bool_], problem: str) -> None:
        if (is_invalid := is_invalid & self.is_present).any():
            raise ParseError(self.name, self.dictionary[int(is_invalid.argmax())].as_py(), problem)
