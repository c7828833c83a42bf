"""Robust scaling of numeric columns, and the removal of rare categories."""

import numpy as np
import pandas as pd
import pytest

from deepembed_ext.analytics.preprocessing.numeric_encoding import Scaler
from deepembed_ext.analytics.preprocessing.rare_categories import (
    DistinctRowCounter,
    drop_rare_categories,
    find_frequent_codes,
)
from deepembed_ext.analytics.preprocessing.vocabulary import Vocabulary

rng = np.random.default_rng(0)
COLUMNS = {
    "uniform": rng.uniform(5, 15, 1000),
    "rating": rng.integers(1, 6, 1000).astype(float),
    "rare flag": (np.arange(1000) % 200 == 0).astype(float),
    "zero-inflated": np.where(rng.random(1000) < 0.95, 0, rng.uniform(20, 60, 1000)),
}


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("sentinels", [[], [9999], [-999] * 40, [1e30, -1e12, 99_999]])
def test_scaler_ignores_sentinels(name, sentinels):
    values = COLUMNS[name]
    scaler = Scaler.fit(np.concatenate([values, sentinels, [np.nan]]))
    assert (scaler.mean, scaler.std) == pytest.approx((values.mean(), values.std()))
    assert np.abs(scaler.standardize(np.array(sentinels, float))).max(initial=0) <= 30


def test_scaler_keeps_large_distant_cluster():
    values = np.concatenate([rng.normal(0, 1, 800), rng.normal(1000, 1, 200)])
    assert Scaler.fit(values).std == pytest.approx(values.std())


def test_distinct_rows_are_counted_across_chunks():
    codes, row_hashes = rng.integers(0, 300, 1000), rng.integers(0, 4, 1000)
    counter = DistinctRowCounter(301)
    for rows in np.array_split(np.arange(1000), 7):
        counter.add_rows(codes[rows], row_hashes[rows])
    expected = [len(set(row_hashes[codes == code])) >= 3 for code in range(301)]
    assert counter.is_frequent.tolist() == expected


def test_rare_categories_become_unknown_and_previous_codes_are_kept():
    def drop_rare(vocabulary, values, row_hashes, previous=None):
        codes = vocabulary.encode(values)
        is_frequent = find_frequent_codes(codes, np.array(row_hashes), len(vocabulary))
        return drop_rare_categories(vocabulary, is_frequent, previous)

    values = pd.Series(list("aaaxxx"))
    previous = drop_rare(Vocabulary.fit(values), values, [1, 1, 2, 3, 4, 5])
    values = pd.Series(list("bccc"))
    extended = drop_rare(previous.extend(values), values, [6, 7, 8, 9], previous)
    assert extended.encode(pd.Series(list("abcx"))).tolist() == [0, 0, 2, 1]
