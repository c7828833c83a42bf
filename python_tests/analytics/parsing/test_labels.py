import string

import numpy as np
import pandas as pd
import pytest

import deepembed_ext as de
from deepembed_ext.analytics.parsing.labels import match_names
from deepembed_ext.analytics.preprocessing.schema import Schema
from deepembed_ext.analytics.preprocessing.vocabulary import UNKNOWN, Vocabulary

from ..synthetic import FAST_PARAMETERS, make_panel

BASE_62 = list(string.digits + string.ascii_letters)


def test_spellings_are_one_category_named_by_the_most_frequent():
    values = pd.Series(["NEW  YORK", "New York", " New York", "straße", "STRASSE", "straße"])
    for rows in (values, values[::-1]):
        vocabulary = Vocabulary.fit(rows)
        assert (vocabulary.labels, vocabulary.counts.tolist()) == (["New York", "straße"], [3, 3])
    assert vocabulary.extend(pd.Series(["new york"])).counts.tolist() == [4, 3]
    assert len(Vocabulary.fit(values, case_sensitive=True).labels) == 4


@pytest.mark.parametrize(
    ("labels", "is_code"),
    [
        (["aB3x", "Ab3X", "k9Qz"], True),
        ([first + second for first in BASE_62 for second in BASE_62], True),
        (list(map("".join, np.random.default_rng(0).choice(BASE_62, (50, 6)))), True),
        (["PhD", "PHD", "phd", "MSc", "BSc"], False),
        (["iPhone", "IPhone", "IPHONE", "McDonald", "NewYork", "oSLO"], False),
        ([f"{prefix}{number}x" for prefix in ("sku", "SKU") for number in range(30)], False),
    ],
)
def test_letter_case_is_significant_only_in_codes(labels, is_code):
    assert Vocabulary.fit(pd.Series(labels)).case_sensitive == is_code
    assert not Vocabulary.fit(pd.Series(labels), case_sensitive=False).case_sensitive


def test_codes_match_without_leading_zeros_unless_that_is_ambiguous():
    vocabulary = Vocabulary.fit(pd.Series(["00501", "01234", "007", "07", "1e3"]))
    codes = vocabulary.encode(pd.Series(["501", "1234.0", "7", "07", "1E03"]))
    assert codes.tolist() == [1, 3, UNKNOWN, 4, UNKNOWN]


def test_an_exact_column_name_has_priority():
    assert match_names([" PRICE", "y", "Y"], ["price", "y"]) == {" PRICE": "price"}
    assert match_names(["y"], ["y", "Y"]) == {}
    with pytest.raises(ValueError, match="both 'AB' and 'Ab'"):
        match_names(["AB", "Ab"], ["ab"])


def test_discarded_columns_are_not_required():
    frame = pd.DataFrame({"x": range(30), "id": [f"p{n}" for n in range(30)], "k": 1, "e": np.nan})
    schema = Schema.fit(frame).drop_identifier_labels([])
    assert schema.required_columns == ["x"]
    assert schema.transform(frame[["x"]].rename(columns=str.upper)).numbers.shape == (30, 3)


def test_class_labels_and_series_ids_ignore_letter_case():
    rows = pd.DataFrame({"x": [0, 0, 0, 1, 1, 1] * 5})
    labels = ["no", "no", "NO", "yes", "yes", " Yes"] * 5
    model = de.Classifier(**FAST_PARAMETERS, epochs=1).fit(rows, labels)
    assert model.classes_.tolist() == ["no", "yes"]
    assert model.score(rows, np.char.upper(model.predict(rows).astype(str))) == 1
    assert len(model.set_params(case_sensitive=True).fit(rows, labels).classes_) == 4

    sales = make_panel(2, 40).astype({"store": str})
    sales["store"] = "s" + sales["store"]
    forecaster = de.Forecaster(2, "store", "date", "sales", ["size"], **FAST_PARAMETERS, epochs=1)
    expected = forecaster.fit(sales).predict(sales)
    for name in ("store", "size"):
        sales[name] = sales[name].mask(sales.index % 3 == 2, sales[name].str.upper())
    sales = sales.rename(columns=str.title)
    assert forecaster.fit(sales).predict(sales)["forecast"].equals(expected["forecast"])
