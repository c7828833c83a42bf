import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import deepembed_ext as de
from deepembed_ext.analytics.tabular.target_encoding import FOLD_COUNT, EncodingRows, TargetEncoding

from ..synthetic import CITY_EFFECTS, FAST_PARAMETERS, make_table

pytestmark = pytest.mark.filterwarnings("error")
X, Y = make_table()
X_TEST, Y_TEST = make_table(500, seed=1)


@pytest.fixture(scope="module")
def regressor():
    return de.Regressor(["shop"], **FAST_PARAMETERS, epochs=20).fit(X, Y)


@pytest.mark.filterwarnings("default")
@parametrize_with_checks([de.Classifier(members=1, hidden=16), de.Regressor(members=1, hidden=16)])
def test_scikit_learn_contract(estimator, check):
    check(estimator)


def test_learns_from_every_column_type(regressor):
    assert r2_score(Y_TEST, regressor.predict(X_TEST)) > 0.97
    expected = {"city": "text", "shop": "text", "member": "text", "day": "date", "price": "number"}
    assert regressor.get_column_types() == expected


def test_plain_network_has_the_paper_architecture():
    model = de.Regressor(["shop"], **FAST_PARAMETERS, network="plain", epochs=20).fit(X, Y)
    (network,) = model.ensemble_.networks
    assert (type(network), network.embedding.dims, network.n_numeric) == (
        de.DeepEmbeddedDNN,
        [2, 2, 3],
        6,
    )
    assert model.score(X_TEST, Y_TEST) > 0.85


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        pa.Table.from_pandas,
        lambda X: pl.from_pandas(X).with_columns(pl.col("day").cast(pl.Date)).lazy(),
        lambda X: X.to_numpy(),
        lambda X: X.iloc[:, ::-1].assign(extra=1).set_axis(np.arange(len(X))[::-1]),
        lambda X: X.astype(str),
        lambda X: X.astype("category"),
        lambda X: X.astype({"shop": "float32", "member": "int8"}),
        lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
        lambda X: X.assign(city=" " + X["city"].str.normalize("NFD"), day=X["day"].dt.date),
    ],
)
def test_predictions_are_independent_of_container_and_dtype(regressor, convert):
    np.testing.assert_array_equal(regressor.predict(convert(X_TEST)), regressor.predict(X_TEST))


def test_text_codes_parsed_as_numbers_match_their_category(regressor):
    rows = X_TEST[X_TEST["city"] == "007"]
    for code in (7, "7"):
        actual = regressor.predict(rows.assign(city=code))
        np.testing.assert_array_equal(actual, regressor.predict(rows))


def test_predictions_are_independent_of_other_rows(regressor):
    predictions = regressor.predict(pd.concat([X_TEST, X]))
    np.testing.assert_array_equal(regressor.predict(X_TEST.iloc[[7]]), predictions[[7]])
    assert regressor.predict(X_TEST.iloc[:0]).shape == (0,)


def test_refit_on_reordered_data_gives_the_same_model(regressor):
    order = np.random.default_rng(0).permutation(len(X))
    model = clone(regressor).set_params(categorical="shop").fit(X_TEST[["shop"]], Y_TEST)
    rng_state = torch.get_rng_state()
    model.fit(pl.from_pandas(X.iloc[order, ::-1]), Y.iloc[order])
    np.testing.assert_array_equal(model.predict(X_TEST), regressor.predict(X_TEST))
    assert torch.equal(rng_state, torch.get_rng_state())


def test_unseen_and_missing_values_get_the_mean_effect(regressor):
    regressor = pickle.loads(pickle.dumps(regressor)).set_params(allow_unknown=True)
    expected = Y_TEST - X_TEST["city"].map(CITY_EFFECTS).astype(float)
    for city in ("Lima", None):
        assert np.abs(regressor.predict(X_TEST.assign(city=city)) - expected).mean() < 0.6
    extreme_rows = X_TEST.assign(
        price=np.resize([np.nan, np.inf, -1e300], len(X_TEST)), day=pd.NaT, shop=np.nan
    )
    assert np.abs(regressor.predict(extreme_rows)).max() < 15


def test_numbers_held_as_text_are_numeric():
    model = de.Regressor(**FAST_PARAMETERS, epochs=1).fit(X.astype(str), Y)
    assert [model.get_column_types()[name] for name in ("price", "shop")] == ["number", "number"]
    model.set_params(categorical=X.columns == "shop").fit(X, Y)
    assert model.get_column_types()["shop"] == "text"


def test_missingness_is_a_usable_feature():
    prices = X["price"].where(X["member"])
    model = de.Classifier(**FAST_PARAMETERS, epochs=5).fit(prices.to_frame(), X["member"])
    assert model.score(prices.to_frame(), X["member"]) > 0.99


def test_degenerate_columns_are_ignored_and_identifiers_are_not_stored():
    rows = X.assign(
        constant=1.0, empty=np.nan, blank=None, email=[f"{index}@x" for index in range(len(X))]
    )
    model = de.Regressor(**FAST_PARAMETERS, epochs=10).fit(rows, Y)
    assert model.score(rows.assign(constant=5.0, empty=3.0, blank=2, email="a"), Y) > 0.85
    assert b"@x" not in pickle.dumps(model.encoder_.schema)
    constant_model = de.Regressor(**FAST_PARAMETERS, epochs=1).fit(
        rows[["constant"]], np.full(len(X), 3.5)
    )
    assert set(constant_model.predict(rows)) == {3.5}


def test_high_cardinality_pairs_are_learned_without_target_leakage():
    rng = np.random.default_rng(0)
    pairs = rng.integers(40, size=(12_000, 2))
    rows = pd.DataFrame(pairs, columns=["a", "b"])
    pair_labels = rng.random((40, 40)) < 0.5
    labels = pair_labels[pairs[:, 0], pairs[:, 1]]
    model = de.Classifier(["a", "b"], **FAST_PARAMETERS).fit(rows[:10_000], labels[:10_000])
    assert roc_auc_score(labels[10_000:], model.predict_proba(rows[10_000:])[:, 1]) > 0.98
    random_labels = rng.random(len(rows)) < 0.5
    assert (
        model.fit(rows[:10_000], random_labels[:10_000]).predict_proba(rows[10_000:]).std() < 0.06
    )


def test_duplicate_rows_do_not_leak_their_targets():
    random_labels = np.random.default_rng(0).random(len(X)) < 0.5
    row_indices = np.resize(np.arange(len(X)), 2 * len(X))
    model = de.Classifier(["shop"], **FAST_PARAMETERS).fit(
        X.iloc[row_indices], random_labels[row_indices]
    )
    assert model.predict_proba(X_TEST).std() < 0.12


@pytest.mark.parametrize("labels", [["low", "mid", "high"], [3.0, 1.0, 2.0], [True, False]])
def test_classes_are_sorted_and_mean_probabilities_match_frequencies(labels):
    y = pd.Series(labels).take(np.digitize(Y, [-1, 2.5][: len(labels) - 1])).to_numpy()
    model = de.Classifier(**FAST_PARAMETERS, epochs=10).fit(X.assign(y=y), "y")
    assert model.classes_.tolist() == sorted(labels)
    assert np.mean(model.predict(X) == y) > 0.9
    # These columns get no target encoding, whose prediction-time values include the row's target.
    rows = X[["member", "price"]]
    frequencies = [np.mean(y == label) for label in model.classes_]
    np.testing.assert_allclose(
        model.fit(rows, y).predict_proba(rows).mean(0), frequencies, rtol=0.001
    )


def test_rare_class_frequency_is_preserved_on_new_rows():
    (rows, target), (test_rows, _) = make_table(20_000), make_table(20_000, seed=1)
    y = np.random.default_rng(0).random(len(rows)) < 0.02 * 1.5**target
    model = de.Classifier(["shop"], **FAST_PARAMETERS).fit(rows, y)
    assert model.predict_proba(test_rows)[:, 1].mean() == pytest.approx(y.mean(), rel=0.02)


def test_probabilities_match_weighted_class_frequencies():
    rows, y = np.zeros((1000, 1)), np.arange(1000) % 4 == 0

    def fit_positive_probability(weights=None, **parameters):
        model = de.Classifier(**FAST_PARAMETERS, epochs=2, **parameters).fit(rows, y, weights)
        return pytest.approx(model.predict_proba(rows)[0, 1], abs=0.01)

    assert fit_positive_probability() == 0.25
    assert fit_positive_probability(class_weight="balanced") == 0.5
    assert fit_positive_probability(class_weight={True: 9}) == 0.75
    assert fit_positive_probability(np.where(y, 0.9, 0.1)) == 0.75


def test_quantiles_of_several_targets_cover_and_never_cross():
    rng = np.random.default_rng(0)
    x = rng.random((6000, 1))
    y = np.hstack([x, 1e9 - 50 * x]) + (0.1 + x) * rng.normal(size=(6000, 2))
    model = de.Regressor(quantiles=[0.9, 0.5, 0.1], **FAST_PARAMETERS).fit(x[:4000], y[:4000])
    upper, median, lower = model.predict_quantiles(x[4000:]).transpose(2, 0, 1)
    assert (lower <= median).all() and (median <= upper).all()
    np.testing.assert_allclose(((lower <= y[4000:]) & (y[4000:] <= upper)).mean(0), 0.8, atol=0.05)
    widths = (upper - lower)[:, 0]
    assert widths[x[4000:, 0] > 0.8].mean() > 3 * widths[x[4000:, 0] < 0.2].mean()
    np.testing.assert_allclose((model.predict(x[:4000]) - y[:4000]).mean(0), 0, atol=0.01)


def test_embeddings_are_labeled_and_usable_in_a_pipeline(regressor):
    shop_embeddings = regressor.embeddings("shop")
    assert shop_embeddings.index.tolist() == list(range(40))
    assert set(regressor.embeddings("city").index) == set(CITY_EFFECTS)
    pipeline = make_pipeline(clone(regressor).set_output(transform="pandas"), LinearRegression())
    assert pipeline.fit(X, Y).score(X_TEST, Y_TEST) > 0.85
    features = pipeline[0].transform(X_TEST)
    np.testing.assert_allclose(
        features[shop_embeddings.columns], shop_embeddings.loc[X_TEST["shop"]]
    )


def test_grid_search_selects_the_larger_epoch_count():
    search = GridSearchCV(de.Regressor(**FAST_PARAMETERS), {"epochs": [0.1, 10]}, cv=2).fit(X, Y)
    assert search.best_params_ == {"epochs": 10}


def test_partial_fit_learns_new_categories_and_retains_old_ones(regressor):
    model = pickle.loads(pickle.dumps(regressor))
    new_rows, target = make_table(seed=2)
    is_new = new_rows["city"] == "Oslo"
    new_rows.loc[is_new, "city"] = "Lima"
    model.partial_fit(new_rows, target + 3 * is_new)
    lima, oslo = (model.predict(X_TEST.assign(city=name)).mean() for name in ("Lima", "Oslo"))
    assert lima - oslo > 2
    assert model.score(X_TEST, Y_TEST) > 0.9


@pytest.mark.parametrize("row_count", [1, 3, 20])
def test_partial_fit_on_few_rows_preserves_accuracy(regressor, row_count):
    model = pickle.loads(pickle.dumps(regressor)).partial_fit(
        X_TEST[:row_count], Y_TEST[:row_count] + 2
    )
    assert model.score(X_TEST, Y_TEST) > 0.95


def test_text_is_parsed_with_the_formats_inferred_in_fit():
    rows = X.assign(shop=X["shop"].astype(str), day=X["day"].dt.strftime("%d/%m/%Y"))
    model = de.Regressor(**FAST_PARAMETERS, epochs=1).fit(rows, Y)
    row = rows[X["day"] == "2024-02-03"][:1]
    assert model.predict(row.assign(shop=row["shop"] + ".0")) == model.predict(X.loc[row.index])


def test_outlier_inputs_give_bounded_predictions(regressor):
    predictions = regressor.predict(X_TEST.assign(price=X_TEST["price"].abs() * 1e4))
    assert np.abs(predictions).max() < 3 * Y.abs().max()


def test_listed_classes_get_priors_from_the_training_rows():
    model = de.Classifier(**FAST_PARAMETERS, epochs=1).partial_fit(X, Y > 2, classes=[False, True])
    np.testing.assert_allclose(model.target_.class_priors[1], (Y > 2).mean())


def test_model_of_a_constant_target_scores_and_learns_a_varying_one():
    model = de.Regressor(**FAST_PARAMETERS, epochs=8).fit(X, np.full(len(X), 3.0))
    assert model.scores(X, Y)["MAE"][0] == pytest.approx((Y - 3).abs().mean())
    assert np.corrcoef(model.partial_fit(X, Y).predict(X), Y)[0, 1] > 0.5


def test_target_encoding_has_the_same_scale_in_training_and_prediction():
    code_columns, folds = [np.arange(8000) // 8 % 50 // 7], np.arange(8000) % FOLD_COUNT
    rows = EncodingRows(code_columns[0][None] % 3 - 1.0, folds, np.ones(8000, bool))
    encoding, fold_totals = TargetEncoding.fit([0], code_columns, rows)
    np.testing.assert_allclose(
        encoding.transform(code_columns), encoding.transform(code_columns, folds, fold_totals)
    )


def test_predicted_total_matches_when_predictions_are_clipped_at_zero():
    y = np.where(Y > 2.5, 100.0, 0)
    rows = X[["price", "member"]]
    total = de.Regressor(**FAST_PARAMETERS, epochs=5).fit(rows, y).predict(rows).sum()
    assert total == pytest.approx(y.sum(), rel=0.005)


def test_exhausted_time_budget_leaves_one_usable_network():
    model = de.Regressor(members=4, time_budget=1e-6).fit(X, Y)
    assert len(model.learning_curves()) == 1
    assert model.predict(X).mean() == pytest.approx(Y.mean(), abs=0.01)


@pytest.mark.parametrize(
    ("model", "rows", "y", "message"),
    [
        (de.Regressor(), X, Y.mask(X.index == 4).rename("sum"), "'sum' is NaN.*row 5"),
        (de.Regressor(), X, "city", "'city' must hold numbers"),
        (de.Regressor(), X.assign(price=["12o", *X["price"][1:]]), Y, "'price'.*holds '12o'"),
        (de.Regressor(), X, "absent", "no column 'absent'"),
        (de.Regressor(["shop_embeddings"]), X, Y, "'shop_embeddings'"),
        (de.Regressor(quantiles=[10]), X, Y, "between 0 and 1"),
        (de.Regressor(device="cuda:99"), X, Y, "device 'cuda:99' cannot be used"),
        (de.Regressor(), X[["city", "city"]], Y, "two columns named 'city'"),
        (de.Regressor(), np.zeros((2, 5001)), [1, 2], "5,001 columns is over the limit"),
        (de.Classifier(), X, Y, "needs a Regressor"),
        (de.Classifier(), X, np.ones(len(X)), "only one class"),
        (de.Classifier(class_weight={"x": 2}), X, "city", "'x' is not one of"),
    ],
)
def test_invalid_input_raises_value_error(model, rows, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(rows, y)


def test_failed_call_reports_its_cause_and_does_not_modify_the_model(regressor):
    expected = regressor.predict(X_TEST)
    with pytest.raises(ValueError, match="no column 'price'"):
        regressor.predict(X_TEST.drop(columns="price"))
    with pytest.raises(ValueError, match="'price' must hold numbers, but holds 'cheap'"):
        regressor.partial_fit(X_TEST.assign(price="cheap", city="Lima"), Y_TEST)
    np.testing.assert_array_equal(regressor.predict(X_TEST), expected)


def test_class_weight_may_name_an_absent_class():
    weights = {"a": 3, "b": 1, "absent": 5}
    model = de.Classifier(**FAST_PARAMETERS, epochs=1, class_weight=weights)
    rows, y = np.zeros((200, 1)), np.resize(["a", "b"], 200)
    assert model.fit(rows, y).predict_proba(rows)[0, 0] == pytest.approx(0.75, abs=0.01)


def test_many_classes_never_hold_the_outputs_of_all_rows():
    rows, y = np.random.default_rng(0).normal(size=(60_000, 1)), np.arange(60_000) % 200
    tracemalloc.start()
    try:
        de.Classifier(**FAST_PARAMETERS, epochs=0.01, hidden=8).fit(rows, y).predict(rows)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 60_000 * 200 * 8
