"""Finds the features that reveal the target in training only: its copies, and integer row ids."""

import re
from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd

from ..._utils.types import Array
from ..parsing.labels import fold_label
from ..preprocessing.numeric_encoding import Scaler
from ..preprocessing.schema import EncodedColumns, Schema
from .row_keys import hash_rows, mark_first_occurrences

# In fewer rows, a column can match the target, or have only distinct values, by chance.
_MIN_EVIDENCE_ROWS = 50
_COPY_TOLERANCE = 1e-3  # in standard deviations of the target; it allows for rounding
_CONVERSION_SAMPLE_ROWS = 1000
_MIN_DISTINCT_ID_FRACTION = 0.9
_MAX_ROWS_PER_ID = 20
# A counter that lost rows to a split or a filter still has one of this many consecutive integers.
_MAX_COUNTER_STEP = 3
# Both patterns match names in snake case.
_ID_NAME_PATTERN = re.compile(
    r"(^|_)u?id(_|$)|(^|_)(no|nr|number|key)$|^(row|row_?id|(row_?)?(index|idx|num)|unnamed_\d+)$"
)
_TIME_NAME_PATTERN = re.compile(r"year|month|week|day|hour|time|date|step|period|trend|^t$")


def find_leaking_columns(
    schema: Schema,
    columns: EncodedColumns,
    target_names: list[str],
    target_values: Array,
    has_classes: bool,
    retained_columns: Collection[str],
) -> dict[str, str]:
    """Returns the reason to discard each leaking column, and raises ValueError if it is ambiguous.

    Args:
        schema: The schema of the features.
        columns: The encoded features.
        target_names: The name of each target.
        target_values: The targets as numbers or class codes, shape [row, target].
        has_classes: Whether the targets are classes.
        retained_columns: The columns that the user declared valid.
    """
    reasons, has_other_features = {}, len(schema.required_columns) > 1
    tolerances = [
        None if has_classes else _COPY_TOLERANCE * Scaler.fit(target).std
        for target in target_values.T
    ]
    distinct_rows = None
    for name, values, is_numeric in _iterate_features(schema, columns):
        if name in retained_columns:
            continue
        for target_name, target, tolerance in zip(
            target_names, target_values.T, tolerances, strict=True
        ):
            tolerance = tolerance if is_numeric else None
            has_target_name = fold_label(name.strip()) == fold_label(target_name.strip())
            # A numeric target with one value for each category is an ordinary lookup table.
            can_be_copy = is_numeric or has_classes
            if has_target_name and _is_copy(values, target, tolerance, min_row_count=2):
                reasons[name] = "the target"
            elif has_other_features and (
                (can_be_copy and _is_copy(values, target, tolerance, _MIN_EVIDENCE_ROWS))
                or (tolerance is not None and _is_converted_copy(values, target))
                or (has_target_name and is_numeric and _is_monotonic(values, target))
            ):
                raise ValueError(
                    f"the column {name!r} is a copy of the target {target_name!r}, or its source: "
                    f"remove it from X, or if it is known when predicting, pass `keep=[{name!r}]`"
                )
        if name in reasons or not (is_numeric and has_other_features):
            continue
        distinct_count = count_distinct_integers(values)
        if distinct_count < max(_MIN_EVIDENCE_ROWS, len(values) / _MAX_ROWS_PER_ID):
            continue
        if distinct_rows is None:
            distinct_rows = mark_first_occurrences(hash_rows(columns) ^ hash_rows(target_values))
        rows = distinct_rows & ~np.isnan(values)
        if distinct_count >= _MIN_DISTINCT_ID_FRACTION * rows.sum() and _is_row_id(
            name, values[rows], target_values[rows], has_classes
        ):
            reasons[name] = "row identifier"
    return reasons


def count_distinct_integers(values: Array) -> int:
    """Returns the number of distinct `values`, ignoring NaN, or 0 if they are not all integers."""
    values = values[~np.isnan(values)]
    is_integer = np.isfinite(values).all() and (values == np.rint(values)).all()
    return len(pd.unique(values)) if is_integer else 0


def _iterate_features(schema: Schema, columns: EncodedColumns) -> Iterator[tuple[str, Array, bool]]:
    """Yields the name and values of each used column except dates, and whether it is numeric."""
    for name, codes in zip(schema.vocabularies, columns.codes.T, strict=True):
        if name not in schema.discarded_columns:
            yield name, codes, False
    for name, numbers in zip(schema.get_numeric_source_columns(), columns.numbers.T, strict=True):
        if name not in schema.discarded_columns and name not in schema.timezones:
            yield name, numbers, True


def _is_copy(values: Array, target: Array, tolerance: float | None, min_row_count: int) -> bool:
    """Whether `values`, where present, are within `tolerance` of `target`.

    With a `tolerance` of None, they must instead be a one-to-one relabeling of it.
    """
    is_present = np.isfinite(values)
    values, target = values[is_present], target[is_present]
    if len(values) < min_row_count or target.min() == target.max():
        return False
    if tolerance is not None:
        return bool((np.abs(values - target) <= tolerance).all())
    for rows in (slice(_MIN_EVIDENCE_ROWS), slice(None)):  # the first rows reject most columns
        pair_count = len(pd.unique(hash_rows(np.column_stack([values[rows], target[rows]]))))
        if not len(pd.unique(values[rows])) == len(pd.unique(target[rows])) == pair_count:
            return False
    return 2 * pair_count <= len(values)  # any two columns of unique values relabel each other


def _is_converted_copy(values: Array, target: Array) -> bool:
    """Whether `values` are `target` times a power of ten, such as cents, or its logarithm."""
    step = len(values) // _CONVERSION_SAMPLE_ROWS + 1
    values, target = values[::step], target[::step]
    with np.errstate(all="ignore"):
        exponent = np.rint(np.log10(np.nansum(np.abs(values)) / np.abs(target).sum()))
        conversions = [target * 10**exponent, np.log(target), np.log1p(target), np.log10(target)]
        return any(
            _is_copy(values, converted, _COPY_TOLERANCE * converted.std(), _MIN_EVIDENCE_ROWS)
            for converted in conversions
        )


def _is_monotonic(values: Array, target: Array) -> bool:
    """Whether `target` is a monotonic, non-constant function of `values`."""
    is_present = ~np.isnan(values)
    values, target = values[is_present], target[is_present]
    if len(values) < _MIN_EVIDENCE_ROWS:
        return False
    order = np.argsort(values)
    steps = np.diff(target[order])
    is_function = not steps[values[order][1:] == values[order][:-1]].any()
    return bool(is_function and (steps > 0).any() != (steps < 0).any())


def _is_row_id(name: str, values: Array, target_values: Array, has_classes: bool) -> bool:
    """`values` are distinct integers. Such a column can also be a year, a price or a mileage."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=ID)(?=[a-zA-Z][a-z])", "_", name).lower()
    words = re.sub(r"[\W_]+", "_", words).strip("_")
    if _ID_NAME_PATTERN.search(words):
        return True
    is_counter = np.ptp(values) <= _MAX_COUNTER_STEP * len(values)
    if _TIME_NAME_PATTERN.search(words) or not (is_counter or (np.diff(values) >= 0).all()):
        return False
    for target in target_values.T:
        if has_classes:
            run_count = 1 + np.count_nonzero(np.diff(target[np.argsort(values)]))
            is_sorted = 1 < run_count == len(pd.unique(target)) < len(target) / 2
        else:
            # Sorting does not make a target an exact linear function of the position.
            is_sorted = _is_monotonic(values, target) and (
                abs(np.corrcoef(values, target)[0, 1]) < 1 - 1e-9
            )
        if is_sorted and has_classes and is_counter:
            return True
        if is_sorted:
            raise ValueError(
                f"the column {name!r} looks like the row number of a table sorted by the target: "
                f"remove it from X, or if it is a measurement, pass `keep=[{name!r}]`"
            )
    return False
