"""Explanations of table models whose targets are a known function of the features."""

import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure
from sklearn.exceptions import NotFittedError

import deepembed_ext as de
from deepembed_ext.analytics.explanation.embedding_map import _classify_outliers

pytestmark = pytest.mark.filterwarnings("error")
FAST_PARAMETERS = {"members": 1, "epochs": 15, "random_state": 0}
SHOPS = np.array([f"{level}{index}" for level in ("low", "high") for index in range(8)])


@pytest.fixture(scope="module")
def table():
    rng, row_count = np.random.default_rng(0), 2000
    shops = rng.integers(16, size=row_count)
    frame = pd.DataFrame(
        {
            "x": rng.uniform(-1, 1, row_count),
            "shop": SHOPS[shops],
            "noise": rng.normal(size=row_count),
            "day": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(rng.integers(9, size=row_count), "D"),
        }
    )
    return frame.assign(y=4 * frame["x"] + 2 * (shops >= 8))


@pytest.fixture(scope="module")
def model(table):
    return de.Regressor(**FAST_PARAMETERS).fit(table, "y")


@pytest.fixture(scope="module")
def explanation(model, table):
    return de.explain(model, table, rows=400)


def test_scores_equal_model_scores(explanation, model, table):
    expected = model.scores(table, "y")
    assert list(explanation.scores()) == ["model", "mean"]
    assert explanation.scores().loc["MAE"].tolist() == pytest.approx(expected["MAE"])


def test_importance_is_the_error_that_shuffling_adds(explanation):
    importance = explanation.importance().table["importance"]
    # Shuffling a term adds twice its variance to the squared error.
    expected = {"x": (2 * 16 / 3) ** 0.5, "shop": 2**0.5, "noise": 0, "day": 0}
    assert importance.to_dict() == pytest.approx(expected, abs=0.3)
    assert list(importance.index[:2]) == ["x", "shop"]


def test_without_targets_importance_is_the_change_in_prediction(model, table):
    explanation = de.explain(model, table.drop(columns="y"))
    assert explanation.scores().empty
    assert explanation.importance().table["importance"]["x"] == pytest.approx(4 * 2 / 3, abs=0.15)


@pytest.mark.parametrize("column", ["x", "shop", "day"])
def test_dependence_is_the_mean_of_public_predictions(model, table, column):
    rows = table[:50]
    curve = de.explain(model, rows).partial_dependence(column, points=4).table["prediction"]
    expected = [model.predict(rows.assign(**{column: value})).mean() for value in curve.index]
    assert len(curve) == 4
    assert curve.tolist() == pytest.approx(expected)


def test_shapley_values_recover_the_additive_terms(explanation, model, table):
    shapley = explanation.shapley(rows=40)
    rows = table.iloc[shapley.table.index]
    assert list(shapley.table) == ["x", "shop", "noise", "day"]
    np.testing.assert_allclose(shapley.base + shapley.table.sum(axis=1), model.predict(rows))
    assert (shapley.table["x"] - 4 * rows["x"]).std() < 0.15
    assert (shapley.table["shop"] - 2 * rows["shop"].str.startswith("high")).std() < 0.15
    assert shapley.table[["noise", "day"]].abs().mean().max() < 0.1


def test_one_row_is_explained_against_the_training_population(model, table, tmp_path):
    model.save(tmp_path / "model")
    rows = table.nlargest(5, "x").drop(columns="y")
    single = de.explain(de.load(tmp_path / "model"), rows[:1])
    shapley = single.shapley()
    assert shapley.base == pytest.approx(model.predict(table).mean(), abs=0.05)
    assert shapley.table.iloc[0][["x", "shop"]].tolist() == pytest.approx(
        [4, 1 if rows["shop"].iloc[0].startswith("high") else -1], abs=0.3
    )
    np.testing.assert_allclose(
        de.explain(model, rows).shapley().table.loc[0], shapley.table.loc[0], atol=1e-9
    )
    assert single.importance().table["importance"]["x"] == pytest.approx(4, abs=0.3)
    curve = single.partial_dependence("x").table["prediction"]
    assert curve.iloc[-1] - curve.iloc[0] == pytest.approx(8, abs=0.6)
    assert len(single.partial_dependence("shop").table) == 16
    assert set(single.partial_dependence("day").table.index) == set(table["day"])
    single.report(tmp_path / "report.html")


def test_explanation_of_one_row_is_not_zero():
    rng = np.random.default_rng(0)
    customers = pd.DataFrame({"income": rng.uniform(900, 9000, 400).round(2)})
    customers["amount"] = 0.5 * customers["income"] + rng.normal(0, 50, 400)
    model = de.Regressor(**FAST_PARAMETERS).fit(customers, "amount")
    richest = customers.nlargest(1, "income").drop(columns="amount")
    assert de.explain(model, richest).shapley().table["income"].iloc[0] > 1000


@pytest.mark.parametrize("copy_count", [1, 3])
def test_the_reference_has_the_distribution_but_no_training_value(copy_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=400)
    rows = pd.DataFrame({"a": x, "b": x + 0.3 * rng.normal(size=400), "flag": np.arange(400) < 3})
    rows = pd.concat([rows.assign(flag=rows["flag"] * 1.0, y=x)] * copy_count)
    model = de.Regressor(keep=["a"], members=1, epochs=3, random_state=0).fit(rows, "y")
    numbers = model.reference_.numbers[:, :2]
    assert not np.isin(numbers, rows[["a", "b"]]).any()
    assert not np.isin(model.reference_.column_values["a"], x).any()
    assert numbers.std(0) == pytest.approx(rows[["a", "b"]].std(), rel=0.05)
    assert np.corrcoef(numbers.T)[0, 1] > 0.85
    assert list(de.explain(model, rows[-1:]).partial_dependence("flag").table.index) == [0, 1]
    model.partial_fit(rows[: len(rows) // 4].assign(a=10.0), "y")
    assert (model.reference_.numbers[:, 0] == 10).mean() == pytest.approx(0.2, abs=0.01)


def test_embedding_map_clusters_similar_categories(explanation, table):
    map_table = explanation.embedding_map("shop", neighbours=3).table
    is_high = map_table.index.str.startswith("high")
    assert map_table["rows"].to_dict() == table["shop"].value_counts().to_dict()
    assert map_table["effect"][is_high].mean() - map_table["effect"][
        ~is_high
    ].mean() == pytest.approx(2, abs=0.2)
    for shop, neighbors in map_table["neighbours"].items():
        assert shop not in neighbors
        assert [neighbor[:-1] for neighbor in neighbors] == [shop[:-1]] * 3
    points = map_table[["x", "y"]].to_numpy()
    nearest = np.linalg.norm(points - points[:, None], axis=2).argsort()[:, 1]
    assert (is_high[nearest] == is_high).all()
    assert (map_table["stands_out"] == "").all()


@pytest.mark.parametrize("level", [0, 100])
def test_only_large_differences_are_outliers(level):
    differences = np.array([*np.linspace(-1, 1, 30), 30, -30])
    assert _classify_outliers(level + differences, np.full(32, level)).tolist() == [""] * 30 + [
        "above",
        "below",
    ]


@pytest.mark.parametrize(
    "convert", [pl.from_pandas, pa.Table.from_pandas, lambda frame: frame.iloc[:, ::-1]]
)
def test_importance_is_independent_of_library_and_column_order(explanation, model, table, convert):
    converted = de.explain(model, convert(table), rows=400)
    pd.testing.assert_frame_equal(converted.importance().table, explanation.importance().table)


def test_output_selects_a_class_with_array_input():
    X = np.random.default_rng(0).uniform(size=(600, 10))
    y = np.array(["a", "b", "c"])[(3 * X[:, 1]).astype(int)]
    model = de.Classifier(**FAST_PARAMETERS).fit(X, y)
    curve = de.explain(model, X, output="c").partial_dependence("x1").table["prediction"]
    assert curve.iloc[0] < 0.1 and curve.iloc[-1] > 0.9
    assert de.explain(model, X, y).importance(1).table.index[0] == "x1"

    # Ten columns have more coalitions than the default count, so they are sampled.
    state = np.random.get_state()[1].copy()
    first, second = (de.explain(model, X, output="a").shapley(5, 4) for _ in range(2))
    assert (np.random.get_state()[1] == state).all()
    pd.testing.assert_frame_equal(first.table, second.table)
    expected = model.predict_proba(X[first.table.index])[:, 0]
    np.testing.assert_allclose(first.base + first.table.sum(axis=1), expected, atol=1e-9)


def test_output_selects_a_target(table):
    frame = table[["x", "noise"]].assign(a=table["x"], b=table["noise"])
    model = de.Regressor(quantiles=[0.1, 0.9], keep=["x", "noise"], **FAST_PARAMETERS).fit(
        frame, ["a", "b"]
    )
    for output, source_column in (("a", "x"), ("b", "noise")):
        assert de.explain(model, frame, output=output).importance().table.index[0] == source_column


def test_missing_values_and_unknown_categories(model, table):
    rows = table[:200].copy()
    rows.loc[:9, "y"], rows.loc[10:40, "shop"], rows["noise"] = np.nan, "new", np.nan
    explanation = de.explain(model, rows)
    assert "190 rows" in repr(explanation)
    assert "new" not in explanation.embedding_map("shop").table.index
    assert len(explanation.partial_dependence("noise").table) == 20
    empty_column_model = de.Regressor(members=1, epochs=1).fit(rows[10:], "y")
    with pytest.raises(ValueError, match="'noise' has no value"):
        de.explain(empty_column_model, rows).partial_dependence("noise")


def test_plots_use_the_ax_argument(explanation):
    for result in (
        explanation.importance(),
        explanation.partial_dependence("day"),
        explanation.shapley(rows=40),
        explanation.embedding_map("shop", neighbours=3),
    ):
        ax = Figure().subplots()
        assert result.plot(ax) is ax
        assert ax.has_data()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, table: de.explain(model, table.drop(columns="x")), "no column 'x'"),
        (lambda model, table: de.explain(model, table, rows=0), "rows must be"),
        (lambda model, table: de.explain(model, table, start=3), "start is for a Forecaster"),
        (
            lambda model, table: de.explain(model, table, output="z"),
            "not one of the model's targets",
        ),
        (
            lambda model, table: de.explain(model, table).partial_dependence("z"),
            "'z' has no partial",
        ),
        (lambda model, table: de.explain(model, table).shapley(coalitions=3), "at least 8"),
        (lambda model, table: de.explain(model, table).embedding_map("x"), "'x' has no embeddings"),
        (
            lambda model, table: de.explain(model, table[:2]).embedding_map("shop"),
            "needs 3 categories",
        ),
    ],
)
def test_invalid_arguments_raise_value_error(model, table, call, message):
    with pytest.raises(ValueError, match=message):
        call(model, table)


def test_unfitted_or_unsupported_model_raises(table):
    with pytest.raises(NotFittedError):
        de.explain(de.Regressor(), table)
    with pytest.raises(TypeError, match="not a str"):
        de.explain("model.safetensors", table)


def test_without_shap_the_error_names_the_extra(model, table, monkeypatch):
    monkeypatch.setitem(sys.modules, "shap", None)
    with pytest.raises(ImportError, match=r"\[explain\]"):
        de.explain(model, table).shapley()


def test_text_dates_use_the_fitted_day_month_order(table):
    dates = table["day"].mask(table.index == 0, pd.Timestamp("2020-01-31"))
    rows = table.assign(day=dates.dt.strftime("%d/%m/%Y"))
    model = de.Regressor(members=1, epochs=1).fit(rows, "y")
    assert set(de.explain(model, rows[1:])._adapter.sample["day"]) == set(dates[1:])
