"""Finds rows of totals and subtotals by their arithmetic, whatever their label or position.

Totals are among the largest rows. Each large row suggests sets of rows that share a mark with it,
such as a blank cell or a label, and each set is compared with the sums of the other rows. A match
is scored in bits, the negative logarithm of the chance that it is a coincidence.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pandas.api.types import infer_dtype

from ..parsing.numbers import match_regex
from ..parsing.text_column import TextColumn

type Floats = NDArray[np.float64]
type Indices = NDArray[np.intp]

# Only supporting evidence, for tables so small that their sums have few digits.
TOTAL_WORDS = re.compile(
    r"\b(?:(?:grand ?|sub-? ?)?tota+l(?:s|e|t|es)?|sum|summ[ae]|suma|somme|soma|razem|celkem"
    r"|toplam|yhteensä|összesen|итого|всего|(?:ins)?gesamt\w*|zwischensumme)\b|[合小総总][計计]|합계",
    re.IGNORECASE,
)
_MIN_BITS = 24
_MAX_BITS_PER_COLUMN = 24
_MAX_RELATIVE_ERROR = 0.004  # of a rounded sum
_GRAND_TOTAL_BITS = 8  # a column has one grand total, but many blocks and groups
_WORD_BITS, _MARK_BITS = 24, 10
_MISMATCH_BITS, _MAX_MISMATCH_BITS = 2, 8
_MIN_MATCHED_FRACTION = 0.8
# These bound the time for wide tables, and for nested subtotals.
_MAX_COLUMNS, _MAX_SEED_COLUMNS, _MAX_PASSES = 32, 4, 5
_PREFIX_SIZE = 500  # a larger set is tested only if its first rows include a total
_SEED_RANKS = (0, 1, 4, 16, 256)


@dataclass
class _LabelColumn:
    codes: Indices  # -1 where blank
    labels: pa.Array
    _has_word_by_code: dict[int, bool] = field(default_factory=lambda: {-1: False})

    @cached_property
    def counts(self) -> Indices:
        return np.bincount(self.codes + 1, minlength=len(self.labels) + 1)[1:]

    @cached_property
    def has_digit(self) -> NDArray[np.bool_]:
        return match_regex(self.labels, r"\d")

    @cached_property
    def is_grouping(self) -> bool:
        return 2 * len(self.labels) <= len(self.codes)

    def has_total_word(self, code: int) -> bool:
        if code not in self._has_word_by_code:
            self._has_word_by_code[code] = bool(TOTAL_WORDS.search(self.labels[code].as_py()))
        return self._has_word_by_code[code]

    def find_rows(self, is_selected_label: NDArray[np.bool_]) -> Indices:
        return np.flatnonzero(np.append(is_selected_label, False)[self.codes])


def find_total_rows(
    columns: Sequence[pd.Series | TextColumn], decimal: str | None = None
) -> Indices:
    """Returns the sorted indices of the rows that are sums of other rows.

    Args:
        columns: The table's columns, typed or as text.
        decimal: The decimal mark of text whose values do not determine one.
    """
    numbers, labels = _split_columns(columns, decimal)
    if not numbers:
        return np.zeros(0, np.intp)
    table = np.array(numbers)
    remaining = np.arange(row_count := table.shape[1])
    for _ in range(_MAX_PASSES):  # removing one level of subtotals exposes the next
        if len(remaining) < 3 or not len(totals := _Search(table, labels).find_totals()):
            break
        table, remaining = np.delete(table, totals, 1), np.delete(remaining, totals)
        labels = [_LabelColumn(np.delete(entry.codes, totals), entry.labels) for entry in labels]
    return np.delete(np.arange(row_count), remaining)


def exclude_aggregate_series(
    total_rows: Indices, frame: pd.DataFrame, series_columns: Sequence[str]
) -> Indices:
    """Returns `total_rows` without those of a series, such as "all stores", that sums the others.

    `series_columns` are the time column, then the id columns.
    """
    if len(series_columns) < 2 or not len(total_rows) or not set(series_columns) <= set(frame):
        return total_rows
    time_column, *id_columns = series_columns
    totals = frame[list(series_columns)].iloc[total_rows]
    ordinary_times = frame[time_column].take(np.delete(np.arange(len(frame)), total_rows))
    is_series = (
        (totals.notna() & (totals.astype(str) != "")).all(axis=1)
        & totals[time_column].isin(ordinary_times)
        & totals.duplicated(id_columns, keep=False)
    )
    return total_rows[~is_series.to_numpy(bool)]


def select_searched_columns[T](columns: Sequence[T]) -> list[T]:
    """Returns the first and the last columns, where a wide table has its labels and targets."""
    half_count = _MAX_COLUMNS // 2
    return [*columns[:half_count], *columns[half_count:][-half_count:]]


def _split_columns(
    columns: Sequence[pd.Series | TextColumn], decimal: str | None
) -> tuple[list[Floats], list[_LabelColumn]]:
    """A numeric column with a few cells of other text, such as "Total", is in both results."""
    numbers: list[Floats] = []
    labels: list[_LabelColumn] = []
    for column in select_searched_columns(columns):
        if isinstance(column, TextColumn):
            text = column.dictionary
            if column.is_mostly_numeric():
                values = column.numbers_by_decimal[column.select_decimal(decimal) or "."]
                numbers.append(values[column.codes])
                is_label = column.is_present & np.isnan(values)
                if not is_label.any():
                    continue
            encoded = text.dictionary_encode()
            codes = encoded.indices.fill_null(-1).to_numpy()[column.codes]
            labels.append(_LabelColumn(codes, encoded.dictionary))
        elif column.dtype.kind in "iuf":
            numbers.append(column.to_numpy(np.float64, na_value=np.nan))
        elif (
            is_text := infer_dtype(column) in ("string", "categorical")
        ) or column.dtype.kind != "O":
            codes, distinct_values = pd.factorize(column)
            names = distinct_values.astype(str) if is_text else [""] * len(distinct_values)
            labels.append(_LabelColumn(codes, pa.array(list(names), pa.string())))
    return numbers, labels


def _compute_resolution(values: Floats) -> float:
    """Returns the largest step of which the values are multiples, such as 0.01 or 50."""
    sample = np.abs(values[:: len(values) // 1000 + 1])
    for scale in (1, 100, 10_000):
        scaled = sample * scale
        if scaled.max() < 2**53 and (np.abs(scaled - scaled.round()) < 1e-4).all():
            return float(np.gcd.reduce(scaled.round().astype(np.int64)) or 1) / scale
    return 1e-12 * float(sample.max())


class _Search:
    """One pass over a table of shape [column, row]."""

    def __init__(self, table: Floats, labels: list[_LabelColumn]) -> None:
        self._labels, self._row_count = labels, table.shape[1]
        self._is_blank = ~(np.abs(table) < 1e150)
        self._values = np.where(self._is_blank, 0, table)
        self._resolutions = np.array([[_compute_resolution(column)] for column in self._values])
        # Prefix sums, so that a block's sum and its number of nonzero terms take constant time.
        self._sums = np.pad(self._values.cumsum(1), [(0, 0), (1, 0)])
        self._term_counts = np.pad((self._values != 0).cumsum(1, np.int32), [(0, 0), (1, 0)])
        self._has_mixed_signs = ((self._values < 0).any(1) & (self._values > 0).any(1))[:, None]
        self._magnitudes = np.abs(self._values)
        self._largest_rows = np.array([self._rank_rows(column) for column in self._magnitudes])
        self._largest = np.take_along_axis(self._magnitudes, self._largest_rows, 1)

    def find_totals(self) -> Indices:
        tested: set[tuple[bytes, bool]] = set()
        totals = [np.zeros(0, np.intp)]
        for rows, is_marked in self._generate_candidates():
            key = (rows.tobytes(), is_marked)
            if 0 < 2 * len(rows) <= self._row_count and key not in tested:
                tested.add(key)
                totals += self._match_sums(rows, is_marked)
        return np.unique(np.concatenate(totals))

    def _rank_rows(self, magnitudes: Floats) -> Indices:
        count = min(len(magnitudes), _SEED_RANKS[-1] + 1)
        rows = np.argpartition(magnitudes, -count)[-count:]
        return rows[np.argsort(-magnitudes[rows], kind="stable")]

    def _generate_candidates(self) -> Iterator[tuple[Indices, bool]]:
        """Yields sets of rows, each with whether a blank cell or a label sets it apart."""
        # A sum is much larger than a typical term, so those columns come first.
        typical = self._magnitudes.sum(1) / self._term_counts[:, -1].clip(1)
        ratios = self._largest[:, 0] / np.maximum(typical, 1e-300)
        seed_rows = set()
        for column_index in np.argsort(-ratios, kind="stable")[:_MAX_SEED_COLUMNS]:
            rows, largest = self._largest_rows[column_index], self._largest[column_index]
            ranks = [rank for rank in _SEED_RANKS if rank < len(rows)]
            seed_rows |= {rows[k] for k in ranks if largest[k] > 1.2 * typical[column_index]}
            # A grand total is half of its column's sum. With mixed signs, it need not be large.
            seed_rows.add(
                np.abs(2 * self._values[column_index] - self._sums[column_index, -1]).argmin()
            )
            for gap in islice(np.flatnonzero(largest[:-1] > 2 * largest[1:]), 3):
                yield np.sort(rows[: gap + 1]), False
        visited_marks: set[object] = set()
        for row in sorted({*seed_rows, *self._largest_rows[:, 0], 0, self._row_count - 1}):
            is_marked = False
            for is_rare, rows in self._generate_marks(row, visited_marks):
                is_marked |= is_rare
                yield rows, True
            yield np.array([row]), is_marked

    def _generate_marks(self, row: int, visited: set[object]) -> Iterator[tuple[bool, Indices]]:
        """Yields the rows that share each unvisited mark of `row`, and whether they are rare."""

        def is_new(*mark: object) -> bool:
            previous_count = len(visited)
            visited.add(mark)
            return len(visited) > previous_count

        def with_rarity(rows: Indices) -> tuple[bool, Indices]:
            return len(rows) <= max(1, self._row_count / 20), rows

        blanks = [mask for mask in self._blank_masks if mask[row]]
        if blanks and is_new(*map(id, blanks)):
            yield with_rarity(np.flatnonzero(np.logical_and.reduce(blanks)))
        for index, column in enumerate(self._labels):
            if (code := column.codes[row]) < 0:
                continue
            label = column.labels[code].as_py()
            if (column.is_grouping or column.counts[code] > 1) and is_new(index, code):
                yield with_rarity(np.flatnonzero(column.codes == code))
            if not column.has_digit[code] and column.has_digit.mean() > 0.5 and is_new(index):
                yield with_rarity(column.find_rows(~column.has_digit))
            words = label.split()
            for word in {words[0], words[-1]} if len(words) > 1 else ():
                if is_new(index, word):
                    starts = pc.starts_with(column.labels, f"{word} ")
                    has_word = np.asarray(pc.or_(starts, pc.ends_with(column.labels, f" {word}")))
                    row_count = column.counts[has_word].sum()
                    if has_word.sum() > 1 and 2 * row_count <= self._row_count:
                        yield False, column.find_rows(has_word)

    @cached_property
    def _blank_masks(self) -> list[NDArray[np.bool_]]:
        masks = [*self._is_blank, *(column.codes < 0 for column in self._labels)]
        return [mask for mask in masks if 0 < 2 * mask.sum() <= self._row_count]

    def _generate_sums(self, rows: Indices) -> Iterator[tuple[Floats, NDArray[np.number], float]]:
        """Yields sums and term counts [column, row], each with its prior in bits."""
        starts, ends = np.append(0, rows[:-1] + 1), np.append(rows[1:], self._row_count)
        sums, counts, values = self._sums, self._term_counts, self._values[:, rows]
        yield sums[:, rows] - sums[:, starts], counts[:, rows] - counts[:, starts], 0
        yield sums[:, ends] - sums[:, rows + 1], counts[:, ends] - counts[:, rows + 1], 0
        other_sums = sums[:, -1:] - values.sum(1, keepdims=True)
        other_counts = counts[:, -1:] - (values != 0).sum(1, keepdims=True)
        yield other_sums, other_counts, _GRAND_TOTAL_BITS
        for column, group_sums, group_counts in self._groups:
            group_sums, group_counts = group_sums.copy(), group_counts.copy()
            np.subtract.at(group_sums.T, column.codes[rows] + 1, values.T)
            np.subtract.at(group_counts.T, column.codes[rows] + 1, values.T != 0)
            # Each row is compared with the group whose sum is nearest in the most precise column.
            key = int((np.abs(values).mean(1) / self._resolutions[:, 0].clip(1e-300)).argmax())
            order = np.argsort(group_sums[key])
            midpoints = (group_sums[key, order[1:]] + group_sums[key, order[:-1]]) / 2
            groups = order[np.searchsorted(midpoints, values[key])]
            yield group_sums[:, groups], group_counts[:, groups], -np.log2(len(order))

    @cached_property
    def _groups(self) -> list[tuple[_LabelColumn, Floats, Floats]]:
        """The sums and term counts, [column, 1 + label], of the columns with the fewest labels."""

        def sum_by_label(column: _LabelColumn, table: Floats | NDArray[np.bool_]) -> Floats:
            codes, size = column.codes + 1, len(column.labels) + 1
            return np.array([np.bincount(codes, weights, size) for weights in table])

        columns = [
            entry for entry in self._labels if entry.is_grouping and len(entry.labels) < 5000
        ]
        return [
            (column, sum_by_label(column, self._values), sum_by_label(column, self._values != 0))
            for column in sorted(columns, key=lambda column: len(column.labels))[:4]
        ]

    def _match_sums(self, rows: Indices, is_marked: bool) -> Iterator[Indices]:
        """Yields those of `rows` whose match with a sum is too precise to be a coincidence."""
        if len(rows) > 4 and not self._has_large_mean(rows):
            return
        if len(rows) > _PREFIX_SIZE and not any(
            map(len, self._match_sums(rows[:_PREFIX_SIZE], is_marked))
        ):
            return
        values, magnitudes = self._values[:, rows], self._magnitudes[:, rows]
        is_ordinary = ~np.isin(self._largest_rows, rows)
        largest_ordinary = np.where(is_ordinary, self._largest, self._largest[:, -1:]).max(1)
        size_ratios = magnitudes / largest_ordinary[:, None].clip(1e-150)
        for sums, term_counts, prior_bits in self._generate_sums(rows):
            errors = np.abs(values - sums)
            rounding = np.maximum(self._resolutions * np.sqrt(term_counts.clip(0)), 0.005)
            is_close = (errors <= np.maximum(rounding, 1e-5 * magnitudes)) & (values != 0)
            is_match = is_close & (errors <= _MAX_RELATIVE_ERROR * magnitudes)
            is_evidence = is_match & (term_counts > 1)  # a sum of one term is a duplicate
            if not is_evidence.any():
                continue
            has_word = self._has_total_word(rows)
            widths = np.maximum(self._resolutions, 2 * errors).clip(1e-150)
            bits = np.log2((magnitudes / widths).clip(1)).clip(0, _MAX_BITS_PER_COLUMN)
            if not is_marked:  # in 1, 1, 2, 4, 8 every term is a sum
                is_evidence &= (size_ratios > 2.05) | has_word | self._has_mixed_signs
            mismatch_counts = (~is_match & (values != 0)).sum(0)
            scores = (
                np.where(is_evidence, bits, 0).sum(0)
                + 2 * np.log2(np.where(is_evidence, size_ratios, 1).max(0).clip(1))
                - np.minimum(_MISMATCH_BITS * mismatch_counts, _MAX_MISMATCH_BITS)
                + prior_bits
            )
            is_sum, is_matched = is_evidence.any(0), is_match.any(0)
            is_rare = is_marked and len(rows) <= 2
            bonuses = np.where(has_word, _WORD_BITS, _MARK_BITS * is_rare)
            is_total = is_sum & (scores + bonuses - np.log2(len(rows)) >= _MIN_BITS)
            if is_marked and is_total.sum() > 1:  # these confirm the subtotal of a single row
                is_total |= is_matched & (mismatch_counts == 0)
            yield rows[is_total]
            if is_sum.any() and is_matched.mean() >= _MIN_MATCHED_FRACTION:
                # Weak matches add up, but a repeating pattern such as 1, 2, 3 counts only once.
                set_score = np.unique(scores.round(6)).sum() + bonuses.min()
                yield rows[is_matched & (set_score >= _MIN_BITS)]

    def _has_large_mean(self, rows: Indices) -> bool:
        """A quick test that rejects the large sets of an ordinary table."""
        sample = self._magnitudes[:, rows[:: len(rows) // 500 + 1]]
        return bool((sample.mean(1) > 1.3 * self._mean_magnitudes).any())

    @cached_property
    def _mean_magnitudes(self) -> Floats:
        return self._magnitudes.mean(1)

    def _has_total_word(self, rows: Indices) -> NDArray[np.bool_]:
        has_word = np.zeros(len(rows), bool)
        for column in self._labels if len(rows) <= 1000 else ():
            has_word |= [column.has_total_word(code) for code in column.codes[rows].tolist()]
        return has_word
