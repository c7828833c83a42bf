"""Checks that the rows to predict have usable values in the columns that a model needs."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pandas as pd

from ..._utils.data_warning import DataWarning
from .column_conversion import to_labels
from .schema import EncodedColumns, Schema
from .vocabulary import UNKNOWN, Vocabulary

# Fewer rows than this are ordinary input, even if none of them has a usable value.
_MIN_EMPTY_ROWS, _MIN_UNKNOWN_ROWS = 2, 5
# A column that was this sparse in training may be wholly unusable in new rows.
_MAX_TRAINING_FRACTION = 0.5
_MIN_UNKNOWN_EXCESS, _MIN_MISSING_EXCESS = 0.01, 0.25
_MIN_ENTITY_COUNT = 20
_SAMPLE_SIZE = 5000


class ColumnCoverage:
    """Counts missing and unknown values over the chunks of one input.

    With `reports_all`, any unknown category gives a warning, and not only an unusual number.
    """

    def __init__(self, schema: Schema, reports_all: bool = False) -> None:
        self._schema, self._reports_all, self._row_count = schema, reports_all, 0
        self._missing_counts: Counter[str] = Counter()
        self._unknown_counts: Counter[str] = Counter()
        self._unknown_labels: dict[str, list[str]] = {}

    def add_rows(self, frame: pd.DataFrame, columns: EncodedColumns) -> None:
        """Counts `frame`, whose encoding is `columns`."""
        schema = self._schema
        self._row_count += len(frame)
        missing_counts = np.isnan(columns.numbers).sum(0).tolist()
        # A date gives several numeric columns, with equal counts.
        sources = schema.get_numeric_source_columns()
        self._missing_counts.update(dict(zip(sources, missing_counts, strict=True)))
        for codes, (name, vocabulary) in zip(
            columns.codes.T, schema.vocabularies.items(), strict=True
        ):
            if name in schema.discarded_columns or not vocabulary.labels:
                continue
            if vocabulary.missing_code != UNKNOWN:
                self._missing_counts[name] += int((codes == vocabulary.missing_code).sum())
            if (is_unknown := codes == UNKNOWN).any():
                label_indices, labels = to_labels(frame[name][is_unknown])
                blank_count = int((np.array(labels, object) == "")[label_indices].sum())
                self._missing_counts[name] += blank_count
                self._unknown_counts[name] += len(label_indices) - blank_count
                if examples := list(filter(None, labels[:100])):
                    self._unknown_labels.setdefault(name, examples)

    def check_columns(self) -> None:
        """Raises ValueError for a column without usable values, and warns about an unusual one."""
        schema, row_count = self._schema, self._row_count
        messages = []
        for name in schema.required_columns:
            missing_count, unknown_count = self._missing_counts[name], self._unknown_counts[name]
            missing_fraction = schema.missing_fractions[name]
            rare_fraction = schema.rare_fractions.get(name, 0)
            if (
                missing_count == row_count >= _MIN_EMPTY_ROWS
                and missing_fraction < _MAX_TRAINING_FRACTION
            ):
                raise ValueError(
                    f"column {name!r} is empty in every row, but the model needs it; fill it in "
                    "(a workbook must be saved with its formulas' results), "
                    "or set `allow_unknown=True`"
                )
            labels = self._unknown_labels.get(name, [])
            if (
                missing_count + unknown_count == row_count
                and unknown_count >= _MIN_UNKNOWN_ROWS
                and missing_fraction + rare_fraction < _MAX_TRAINING_FRACTION
                and not _are_new_ids(labels, schema.vocabularies[name])
            ):
                raise ValueError(
                    f"column {name!r} has no category from training: it has {labels[0]!r} where "
                    f"the model knows {schema.vocabularies[name].labels[-1]!r}; "
                    "correct it, or set `allow_unknown=True`"
                )
            if (self._reports_all and unknown_count) or _is_unusual(
                unknown_count, row_count, rare_fraction, _MIN_UNKNOWN_EXCESS
            ):
                messages.append(
                    f"column {name!r} has an unknown category, such as {labels[0]!r}, "
                    f"in {unknown_count:,} of {row_count:,} rows"
                )
            if _is_unusual(missing_count, row_count, missing_fraction, _MIN_MISSING_EXCESS):
                messages.append(
                    f"column {name!r} is empty in {missing_count / row_count:.0%} of the rows, "
                    f"compared with {missing_fraction:.0%} in training"
                )
        for message in messages:
            warnings.warn(message, DataWarning, stacklevel=3)


def check_frame_coverage(schema: Schema, frame: pd.DataFrame) -> None:
    """Runs `ColumnCoverage` on a sample of `frame`, which is not yet encoded."""
    if not schema.required_columns:
        return
    if len(frame) > _SAMPLE_SIZE:
        frame = frame.take(np.random.default_rng(0).integers(len(frame), size=_SAMPLE_SIZE))
    coverage = ColumnCoverage(schema)
    coverage.add_rows(frame, schema.transform(frame))
    coverage.check_columns()


def _is_unusual(count: int, row_count: int, expected_fraction: float, min_excess: float) -> bool:
    """Returns whether `count` exceeds its expectation by `min_excess` and three deviations."""
    expected_count = expected_fraction * row_count
    return count > 1 and count - expected_count > min_excess * row_count + 3 * expected_count**0.5


def _are_new_ids(labels: Iterable[str], vocabulary: Vocabulary) -> bool:
    """New customers or patients are ordinary input, if their ids look like the known ones."""

    def get_prefixes(ids: Iterable[str]) -> set[str | None]:
        # Hexadecimal ids have no fixed prefix.
        matches = (re.fullmatch(r"[\da-f-]{8,}|(\D*)\d.*", text.lower()) for text in ids if text)
        return {match and (match[1] or "") for match in matches}

    prefixes = get_prefixes(labels)
    known_labels = vocabulary.labels[:: len(vocabulary.labels) // 1000 + 1]
    return len(vocabulary.labels) > _MIN_ENTITY_COUNT and (
        vocabulary.case_sensitive or bool(prefixes & get_prefixes(known_labels) - {None})
    )
