"""The categories of a column, and their codes."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from ..._utils.types import Array
from ..parsing.labels import are_case_sensitive_codes, fold_label
from .column_conversion import format_label, has_text_dtype, parse_label_number, to_labels
from .size_limits import check_limit

UNKNOWN = 0


def _normalize_numeric_label(label: str) -> str:
    """Returns the label that `label` would have after conversion to a number: "007" gives "7"."""
    try:
        return str(int(label)) if label.isdecimal() else format_label(parse_label_number(label))
    except ValueError:
        return label


@dataclass
class Vocabulary:
    """The categories of a column. Codes start at 1 and never change; 0 is UNKNOWN.

    Attributes:
        is_text: Whether the fitted column had a string or mixed dtype.
        labels: The label of each category, in code order.
        counts: The number of training rows in each category.
        case_sensitive: Whether text must match exactly, apart from its padding. Otherwise letter
            case is ignored, and a new "1234" matches a known "01234".
    """

    is_text: bool
    labels: list[str] = field(default_factory=list)
    counts: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    case_sensitive: bool = False

    @classmethod
    def fit(cls, values: pd.Series, case_sensitive: bool | None = None) -> "Vocabulary":
        """Creates the vocabulary of `values`. If `case_sensitive` is None, they determine it."""
        is_text, (label_indices, labels) = has_text_dtype(values), to_labels(values)
        if case_sensitive is None:
            case_sensitive = is_text and are_case_sensitive_codes(labels)
        empty = cls(is_text, case_sensitive=bool(case_sensitive))
        return empty._add_labels(label_indices, labels, is_text, values.name)

    def __len__(self) -> int:
        return len(self.labels) + 1

    def extend(self, values: pd.Series) -> "Vocabulary":
        """Returns a copy that also counts `values`. New categories get the next codes."""
        return self._add_labels(*to_labels(values), has_text_dtype(values), values.name)

    def _add_labels(
        self, label_indices: Array, labels: list[str], is_text: bool, column_name: object
    ) -> "Vocabulary":
        codes = self._lookup_codes(labels, is_text)
        label_counts = np.bincount(label_indices, minlength=len(labels))
        new_indices = np.flatnonzero(codes == UNKNOWN)
        new_labels = np.array(labels, object)[new_indices]
        key_indices, keys = pd.factorize(np.array(self._get_keys(new_labels), object), sort=True)
        if len(keys) < len(new_labels):
            # A category is named by its most frequent spelling, whatever the row order.
            spelling_indices = pd.factorize(new_labels, sort=True)[0]
            spelling_counts = np.bincount(spelling_indices, label_counts[new_indices])
            order = np.lexsort((spelling_indices, -spelling_counts[spelling_indices]))
        else:
            order = np.arange(len(new_labels))
        added_labels = new_labels[order[np.unique(key_indices[order], return_index=True)[1]]]
        codes[new_indices] = len(self) + key_indices
        counts = np.bincount(codes[label_indices], minlength=len(self) + len(keys))[1:]
        counts[: len(self.counts)] += self.counts
        check_limit("categories in a column", len(counts), f"drop or group {column_name!r}")
        return replace(self, labels=[*self.labels, *added_labels], counts=counts)

    def encode(self, values: pd.Series) -> Array:
        """Returns the code of each of `values`, or UNKNOWN."""
        if not self.labels:  # converting a discarded column's values to labels would be slow
            return np.full(len(values), UNKNOWN, np.int32)
        label_indices, labels = to_labels(values)
        return self._lookup_codes(labels, has_text_dtype(values))[label_indices]

    @property
    def missing_code(self) -> int:
        """The code of a missing value, which is UNKNOWN if training had none."""
        return self._codes_by_key.get("", UNKNOWN)

    def to_index(self, name: str) -> pd.Index:
        """Returns the labels as an Index called `name`, numeric if the fitted column was."""
        labels = pd.Index([label or None for label in self.labels], name=name)
        try:
            return labels if self.is_text else pd.to_numeric(labels)
        except ValueError:
            return labels

    @cached_property
    def _codes_by_key(self) -> dict[str, int]:
        return {key: code for code, key in enumerate(self._get_keys(self.labels), 1)}

    @cached_property
    def _codes_by_number(self) -> dict[str, int]:
        """Labels that are equal as numbers, such as "7" and "007", map to UNKNOWN."""
        codes: dict[str, int] = {}
        for code, label in enumerate(map(_normalize_numeric_label, self.labels), 1):
            codes[label] = UNKNOWN if label in codes else code
        return codes

    def _get_keys(self, labels: Iterable[str]) -> list[str]:
        return list(labels if self.case_sensitive else map(fold_label, labels))

    def _lookup_codes(self, labels: list[str], is_text: bool) -> Array:
        if not self.labels:
            return np.full(len(labels), UNKNOWN, np.int32)
        keys = self._get_keys(labels)
        codes = np.array([self._codes_by_key.get(key, UNKNOWN) for key in keys], np.int32)
        for index in np.flatnonzero(codes == UNKNOWN):
            key = keys[index]
            if is_text and self.is_text:
                # pandas writes 7 as "7.0" in a column with NaN.
                integer_key = key.removesuffix(".0")
                alternative_key = f"{key}.0" if key == integer_key else integer_key
                codes[index] = self._codes_by_key.get(alternative_key, UNKNOWN)
                if codes[index] != UNKNOWN or self.case_sensitive or not integer_key.isdecimal():
                    continue
            # Parsing as a number, here or in a spreadsheet, drops leading zeros.
            codes[index] = self._codes_by_number.get(_normalize_numeric_label(key), UNKNOWN)
        return codes
