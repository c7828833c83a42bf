"""Subclasses of the estimators with other constructor parameters."""

import numpy as np
import pytest
from sklearn.base import clone

import deepembed_ext as de

from ..synthetic import ROLES, make_panel, make_table

FAST_PARAMETERS = {"members": 1, "epochs": 1, "random_state": 0}


class NarrowRegressor(de.Regressor):
    def __init__(self, width=4, callback=print):
        super().__init__(hidden=2 * width, **FAST_PARAMETERS)
        self.width, self.callback = width, callback


class ThresholdClassifier(de.Classifier):
    def __init__(self, threshold=0.5, dropout=0.1):
        super().__init__(dropout=dropout, hidden=8, **FAST_PARAMETERS)
        self.threshold = threshold


class SalesForecaster(de.Forecaster):
    def __init__(self, days=2):
        super().__init__(days, **ROLES, hidden=8, **FAST_PARAMETERS)
        self.days = days


X, Y = make_table(100)


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (NarrowRegressor(), (X, Y)),
        (ThresholdClassifier(0.3), (X, Y > 0)),
        (SalesForecaster(), (make_panel(2, 40),)),
    ],
)
def test_clone_fit_save_load_and_tune(model, data, tmp_path):
    assert clone(model).get_params() == model.get_params()
    result = de.tune(model, *data, trials=1, folds=2, sampler="random")
    assert type(result.model) is type(model) and result.model.hidden <= 256
    result.model.save(tmp_path / "model")
    loaded_model = de.load(tmp_path / "model")
    assert type(loaded_model) is type(model).__base__
    assert loaded_model.hidden == result.model.hidden
    np.testing.assert_equal(loaded_model.ensemble_.weights, result.model.ensemble_.weights)


def test_tuning_covers_the_parameters_of_the_subclass():
    settings = {"trials": 1, "folds": 2, "sampler": "random"}
    result = de.tune(NarrowRegressor(), X, Y, space={"width": [3]}, **settings)
    assert result.model.ensemble_.network_config.hidden_size == 6
    assert list(de.tune(ThresholdClassifier(), X, Y > 0, **settings).settings) == ["dropout"]
