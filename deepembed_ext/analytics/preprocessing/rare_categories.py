"""Finds and removes the categories that have too few distinct training rows to be stored.

The label or the target statistic of such a category describes individuals, and predicts little.
"""

from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from ..._utils.types import Array
from .vocabulary import Vocabulary

MIN_DISTINCT_ROWS = 3


@dataclass
class DistinctRowCounter:
    """Tracks which codes have at least 3 distinct rows, over any number of chunks.

    A code has 3 if one of its row hashes lies strictly between its smallest and its largest.

    Attributes:
        code_count: The exclusive upper bound of the codes.
        is_frequent: The result so far, shape [code_count].
    """

    code_count: int
    is_frequent: Array = field(init=False)

    def __post_init__(self) -> None:
        self.is_frequent = np.zeros(self.code_count, bool)
        self._min_hashes = np.full(self.code_count, np.iinfo(np.uint64).max, np.uint64)
        self._max_hashes = np.zeros(self.code_count, np.uint64)

    def add_rows(self, codes: Array, row_hashes: Array) -> None:
        """Both have shape [row_count]. `row_hashes` are integers, equal for copies of a row."""
        row_hashes = row_hashes.astype(np.uint64, copy=False)
        previous_extremes = self._min_hashes[codes], self._max_hashes[codes]
        np.minimum.at(self._min_hashes, codes, row_hashes)
        np.maximum.at(self._max_hashes, codes, row_hashes)
        min_hashes, max_hashes = self._min_hashes[codes], self._max_hashes[codes]
        for hashes in (row_hashes, *previous_extremes):
            self.is_frequent[codes[(min_hashes < hashes) & (hashes < max_hashes)]] = True


def find_frequent_codes(codes: Array, row_hashes: Array, code_count: int) -> Array:
    """Returns whether each code has at least 3 distinct `row_hashes`, shape [code_count]."""
    counter = DistinctRowCounter(code_count)
    counter.add_rows(codes, row_hashes)
    return counter.is_frequent


def drop_rare_categories(
    vocabulary: Vocabulary, is_frequent: Array, previous: Vocabulary | None = None
) -> Vocabulary:
    """Returns `vocabulary` without its rare categories, which then encode as UNKNOWN.

    Args:
        vocabulary: A result of `Vocabulary.fit` or `Vocabulary.extend`.
        is_frequent: `find_frequent_codes(vocabulary.encode(values), row_hashes, len(vocabulary))`.
        previous: In an incremental fit, the vocabulary before `extend`. Its categories are all
            retained, with their codes. The codes of the others change.
    """
    is_retained = is_frequent[1:].copy()
    is_retained[: len(previous.labels) if previous else 0] = True
    return replace(
        vocabulary,
        labels=list(compress(vocabulary.labels, is_retained)),
        counts=vocabulary.counts[is_retained],
    )
