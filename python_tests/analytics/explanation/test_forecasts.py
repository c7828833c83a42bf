"""Explanations of a Forecaster, compared with its forecasts for modified tables."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import deepembed_ext as de

from ..synthetic import make_panel

pytestmark = pytest.mark.filterwarnings("error")
STORE_COUNT, DAY_COUNT = 8, 210
ROLES = {
    "id": "store",
    "static": ["kind", "size"],
    "future": ["promo", "event"],
    "past": ["visits", "sky"],
}


@pytest.fixture(scope="module")
def sales():
    rng, row_count = np.random.default_rng(0), STORE_COUNT * DAY_COUNT
    store, day = np.indices((STORE_COUNT, DAY_COUNT)).reshape(2, -1)
    promo = rng.integers(2, size=row_count)
    return pd.DataFrame(
        {
            "store": store,
            "time": pd.Timestamp("2020-01-01") + pd.to_timedelta(day, "D"),
            "y": 100 + 10 * store + 20 * promo + rng.normal(size=row_count),
            "kind": np.array(["a", "b"])[store % 2],
            "size": np.where(store == 3, np.nan, store),
            "promo": promo,
            "event": rng.choice(["fair", "match", "none"], row_count),
            "visits": rng.normal(size=row_count),
            "sky": rng.choice(["sun", "rain"], row_count),
        }
    )


@pytest.fixture(scope="module")
def model(sales):
    return de.Forecaster(3, **ROLES, members=1, epochs=20, hidden=32, random_state=0).fit(sales)


@pytest.fixture(scope="module")
def lstm_model(sales):
    parameters = {"members": 1, "epochs": 1, "hidden": 8, "network": "plain", "random_state": 0}
    return de.Forecaster(3, **ROLES, quantiles=[0.1, 0.9], **parameters).fit(sales)


@pytest.fixture(scope="module")
def explanation(model, sales):
    return de.explain(model, sales)


def test_the_last_fifth_is_scored(explanation, model, sales):
    expected = model.scores(sales, sales["time"][DAY_COUNT - DAY_COUNT // 5])
    assert explanation.scores().loc["MAE"].tolist() == pytest.approx(expected["MAE"])


def test_promotion_and_history_are_most_important(explanation):
    importance = explanation.importance().table["importance"]
    assert list(importance.index[:2]) == ["y", "promo"]
    assert importance.iloc[2] < 1
    curve = explanation.partial_dependence("promo").table["prediction"]
    assert curve[1] - curve[0] == pytest.approx(20, abs=2)


@pytest.mark.parametrize("model_fixture", ["model", "lstm_model"])
@pytest.mark.parametrize("column", ["kind", "size", "promo", "event", "visits", "sky"])
def test_dependence_is_the_forecast_from_an_edited_table(request, sales, model_fixture, column):
    model, last_time = request.getfixturevalue(model_fixture), sales["time"].max()
    curve = (
        de.explain(model, sales, start=last_time).partial_dependence(column, 2).table["prediction"]
    )
    is_edited = (sales["time"] == last_time) | (column not in ROLES["future"])
    assert len(curve) == 2
    for value, mean in curve.items():
        edited = sales.assign(**{column: sales[column].mask(is_edited, value)})
        assert mean == pytest.approx(model.roll(edited, last_time)["forecast"].mean(), rel=1e-7)


def test_shapley_values_add_up_to_the_forecasts(model, sales):
    start = sales["time"][DAY_COUNT - 9]
    shapley = de.explain(model, sales, start=start).shapley(20, 6)
    rows = shapley.data.astype({"store": int}).merge(model.roll(sales, start), on=["store", "time"])
    np.testing.assert_allclose(shapley.base + shapley.table.sum(axis=1), rows["forecast"])
    assert (shapley.table["promo"] - 20 * rows["promo"]).std() < 2


def test_one_forecast_is_explained_against_the_training_population(model, sales, tmp_path):
    model.save(tmp_path / "model")
    start, rows = sales["time"].max(), sales[sales["store"] == 7]
    single = de.explain(de.load(tmp_path / "model"), rows, start=start)
    shapley = single.shapley(coalitions=60)
    assert shapley.base == pytest.approx(sales["y"].mean(), abs=2)
    assert shapley.table.iloc[0][["y", "promo"]].tolist() == pytest.approx(
        [35, 20 * rows["promo"].iloc[-1] - 10], abs=4
    )
    together = de.explain(model, sales, start=start).shapley(coalitions=60)
    np.testing.assert_allclose(
        together.table[together.data["store"] == "7"], shapley.table, 0, 1e-6
    )
    assert list(single.importance().table.index[:2]) == ["y", "promo"]
    assert list(single.partial_dependence("promo").table.index) == [0, 1]


def test_id_effect_is_the_mean_forecast_of_its_series(model, sales):
    start = sales["time"][DAY_COUNT - 9]
    map_table = de.explain(model, pl.from_pandas(sales), start=start).embedding_map("store").table
    expected = model.roll(sales, start).groupby("store")["forecast"].mean()
    assert map_table["effect"].to_dict() == pytest.approx(expected.to_dict())


def test_id_is_the_source_of_only_its_embedding(explanation, model):
    adapter, table_index = explanation._adapter, model.get_embedded_columns()["store"][0]
    code_sources, numeric_sources = adapter.source_columns
    column_index = adapter.columns.index("store")
    assert np.flatnonzero(code_sources == column_index).tolist() == [table_index]
    assert column_index not in numeric_sources


@pytest.mark.parametrize("model_fixture", ["model", "lstm_model"])
def test_every_feature_has_one_source_and_every_column_is_a_source(request, sales, model_fixture):
    model = request.getfixturevalue(model_fixture)
    forecasts = model.create_rolling_forecasts(sales, sales["time"].max())
    batch = forecasts.features.build_batch(forecasts.grid_indices, forecasts.steps_ahead)
    code_sources, numeric_sources = forecasts.features.get_feature_sources()
    assert (len(code_sources), len(numeric_sources)) == (batch.cats[0].size, batch.nums[0].size)
    assert {source.column for source in code_sources + numeric_sources} == set(sales)


def test_short_new_and_incomplete_series_with_composite_ids(tmp_path):
    rows = pd.MultiIndex.from_product([["p", "q"], range(9), range(20)], names=["a", "b", "time"])
    rows = rows.to_frame(index=False).assign(y=lambda frame: frame["b"] + frame["time"] % 3)
    model = de.Forecaster(2, ["a", "b"], members=1, epochs=1, random_state=0).fit(rows)
    data = pd.concat([rows.sample(frac=0.9, random_state=0), rows[-1:].assign(a="new")])
    explanation = de.explain(model, data, start=0, rows=30)
    explanation.report(tmp_path / "report.html")
    assert explanation.importance().table.index[0] == "y"
    with pytest.raises(ValueError, match="too short"):
        explanation.embedding_map("b")


def test_one_series_without_covariates(tmp_path):
    series = pd.DataFrame({"time": range(40), "y": np.arange(40) % 4})
    model = de.Forecaster(2, members=1, epochs=1, random_state=0).fit(series)
    de.explain(model, series).report(tmp_path / "report.html")
    assert "Shapley values" in (tmp_path / "report.html").read_text("utf-8")


def test_invalid_arguments_raise_value_error(model, sales, explanation):
    with pytest.raises(ValueError, match="not for a Forecaster"):
        de.explain(model, sales, "y")
    with pytest.raises(ValueError, match="no value of 'y' from 2030-01-01"):
        de.explain(model, sales, start="2030-01-01")
    with pytest.raises(ValueError, match="'time' has no partial dependence"):
        explanation.partial_dependence("time")


def test_backtest_tune_and_explain_accept_an_index_with_text_dates():
    rows = make_panel(2, 120)
    rows = rows.assign(date=rows["date"].dt.strftime("%d.%m.%Y")).set_index(["store", "date"])
    model = de.Forecaster(5, "store", "date", "sales", members=1, epochs=1)
    assert model.backtest(rows, "01.04.2023")["date"].min() == pd.Timestamp("2023-04-01")
    assert de.tune(model, rows, trials=1, folds=1, refit=False).score > 0
    assert "sales" in de.explain(model.fit(rows), rows, rows=50).importance().table.index
