import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError

import deepembed_ext as de

SMALL_MODEL_PARAMETERS = {"random_state": 0, "epochs": 10, "hidden": 16}


@pytest.fixture
def labeled_data():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"category": rng.choice(list("abc"), 300), "x": rng.normal(size=300)})
    return X, 100 + 10 * X["x"] + 20 * (X["category"] == "a")


def test_classifier_samples_center_on_predict_proba_and_do_not_modify_the_model(labeled_data):
    X, y = labeled_data
    model = de.Classifier(members=2, **SMALL_MODEL_PARAMETERS).fit(
        X, np.where(y > 105, "high", "low")
    )
    probabilities = model.predict_proba(X)
    samples = de.sample(model, X, 101, seed=0)
    assert samples.shape == (101, 300, 2) and samples.std(0).min() > 0
    np.testing.assert_allclose(samples.sum(2), 1)
    assert np.abs(samples.mean(0) - probabilities).mean() < 0.03
    np.testing.assert_array_equal(model.predict_proba(X), probabilities)
    np.testing.assert_array_equal(de.sample(model, X, 101, seed=0), samples)


def test_samples_without_dropout_alternate_between_networks(labeled_data):
    X, y = labeled_data
    targets = pd.DataFrame({"y": y, "z": -y})
    model = de.Regressor(members=2, dropout=0, quantiles=[0.9], **SMALL_MODEL_PARAMETERS).fit(
        X, targets
    )
    samples = de.sample(model, X, 4)
    assert np.allclose(samples[0], samples[2]) and not np.allclose(samples[0], samples[1])
    np.testing.assert_allclose(samples.mean(0), model.predict(X), rtol=1e-5)


def test_regressor_output_dropout_stays_disabled(labeled_data):
    X, y = labeled_data[0][["x"]], labeled_data[1]
    model = de.Regressor(members=1, network="plain", **SMALL_MODEL_PARAMETERS).fit(X, y)
    np.testing.assert_allclose(de.sample(model, X, 2), [model.predict(X)] * 2, rtol=1e-5)


@pytest.mark.parametrize("id_column", ["shop", None])
def test_forecast_samples_are_in_the_order_of_predict(id_column):
    shops = pd.DataFrame({"shop": [10, 9, 100] if id_column else [9]})
    rows = shops.merge(pd.DataFrame({"time": range(43)}), how="cross")
    rows["promo"] = rows["time"] % 3
    rows["y"] = rows["shop"] * (5 + rows["promo"])
    history, future = rows[rows["time"] < 40], rows[rows["time"] >= 40].drop(columns="y")
    model = de.Forecaster(
        3, id_column, future=["promo"], members=1, dropout=0, **SMALL_MODEL_PARAMETERS
    ).fit(history)
    expected = model.predict(history, future)["forecast"]
    np.testing.assert_allclose(de.sample(model, history, 2, future=future), [expected] * 2, 1e-5)


def test_unfitted_model_raises_not_fitted_error(labeled_data):
    with pytest.raises(NotFittedError):
        de.sample(de.Regressor(), labeled_data[0])
