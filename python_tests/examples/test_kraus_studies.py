"""Each script from its files to its printed table, on small synthetic data."""

import re
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

import deepembed_ext as de
from examples import insurance_risk, load_forecasting, sales_forecasting
from examples.support.kraus import classical, kraus_networks, model_comparison, scoring


@pytest.fixture
def run_study(tmp_path, monkeypatch, capsys, set_threads):
    """Returns the numbers in each printed row, for each table."""
    set_threads(1)
    monkeypatch.setattr(classical, "LANDMARK_COUNT", 60)
    monkeypatch.setattr(classical, "TREE_COUNT", 15)
    monkeypatch.setattr(kraus_networks, "MAX_EPOCHS", 8)
    # A count of epochs, unlike a time budget, gives the same model on a busy machine.
    monkeypatch.setattr(model_comparison, "QUICK_SECONDS", None)
    for name in ("Forecaster", "Classifier"):
        monkeypatch.setattr(de, name, partial(getattr(de, name), epochs=12, members=1))

    def run_study(study):
        directory = str(tmp_path)
        monkeypatch.setattr(
            sys, "argv", ["study", "--data", directory, "--out", directory, "--quick"]
        )
        study.main()
        tables = [
            {
                name: [float(cell.replace(",", "")) for cell in cells.split()]
                for name, cells in re.findall(r"(?m)^(\S.*?)((?: +-?[\d,.]*\d)+)$", text)
            }
            for text in capsys.readouterr().out.split("\n\n")
        ]
        return [table for table in tables if table]

    return run_study


def test_sales(tmp_path, monkeypatch, run_study):
    stores = pd.DataFrame({"Store": range(1, 9), "StoreType": "a", "Assortment": "c"})
    stores["CompetitionDistance"] = [np.nan, *range(100, 800, 100)]
    dates = pd.DataFrame({"Date": pd.date_range("2014-09-01", "2015-05-31")})
    sales = stores[["Store"]].merge(dates, how="cross").assign(StateHoliday="0", SchoolHoliday=0)
    weekday, noise = sales["Date"].dt.day_of_week, np.random.default_rng(0).normal(size=len(sales))
    sales["Open"] = (weekday < 6).astype(int)
    sales["Sales"] = sales["Open"] * ((6 + sales["Store"]) * (500 + 60 * weekday) + 100 * noise)
    sales.sample(frac=1, random_state=0).to_csv(tmp_path / "rossmann_sales.csv.gz", index=False)
    stores.to_csv(tmp_path / "rossmann_stores.csv", index=False)
    monkeypatch.setattr(sales_forecasting, "TRAIN_FRACTIONS", (0.05,))

    scores, by_size = run_study(sales_forecasting)
    errors = {name: row[0] for name, row in scores.items()}
    is_test, actual = sales["Date"] >= "2015-05-01", sales["Sales"].where(sales["Open"] == 1)
    naive = ((actual[is_test] - actual[~is_test].mean()) ** 2).mean()
    assert errors.pop("Mean") == pytest.approx(naive, abs=1)
    assert len(errors) == 13
    assert min(errors.values()) > 100**2 / 2 and max(errors.values()) < naive / 20
    subset_errors, full_errors = by_size.values()
    assert full_errors == pytest.approx(
        [errors[model_comparison.FOREST], errors[model_comparison.PROPOSED]], abs=1
    )
    assert subset_errors[1] > full_errors[1]
    for name in ("sales_by_training_size", "sales_store_map"):
        assert imread(tmp_path / f"{name}.png").std() > 0.05


def test_load(tmp_path, run_study):
    hours = pd.Series(pd.date_range("2012-08-20", "2012-10-24", freq="h", inclusive="left"))
    rate = 60 - 50 * np.cos(2 * np.pi * hours.dt.hour / 24)
    counts = np.random.default_rng(0).poisson(rate)
    bikes = pd.DataFrame(
        {"dteday": hours.dt.date, "hr": hours.dt.hour, "holiday": 0, "cnt": counts}
    )
    bikes.drop(index=700).to_csv(tmp_path / "bike_hourly.csv", index=False)
    tickets = pd.DataFrame({"hour": hours, "tickets": counts})
    tickets.to_csv(tmp_path / "tickets_hourly.csv", index=False)

    for scores, test_hours in zip(run_study(load_forecasting), (96, 168), strict=True):
        assert scores.pop("Mean")[0] == pytest.approx(50**2 / 2 + 60, rel=0.15)
        assert len(scores) == 12
        for name, (mse, mae, r2, cost, *_) in scores.items():
            assert 30 < mse < 200 and r2 > 0.8, name  # the noise alone gives 60
            assert cost == pytest.approx(mae * test_hours, abs=1)


def test_insurance(tmp_path, run_study):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.normal(size=1500), "car_cat": rng.integers(4, size=1500)})
    claims = (table["age"] + table["car_cat"] % 2 + rng.normal(size=1500) / 2 > 1.5).astype(int)
    table.assign(id=0, target=claims).to_csv(tmp_path / "porto_sample.csv", index=False)
    table["car_cat"] = table["car_cat"].map("B{}".format)
    table.assign(IDpol=0, ClaimNb=2 * claims).to_csv(tmp_path / "fremtpl2.csv", index=False)

    tables = run_study(insurance_risk)
    assert len(tables) == 2
    for scores in tables:
        flag_none, flag_all = scores.pop("Majority: flag nobody"), scores.pop("Flag everyone")
        assert flag_none[2] / 10 + flag_all[2] / 0.1 == pytest.approx(300)
        assert len(scores) == 11
        for name, (gini, auc, cost, _, hindsight, *_) in scores.items():
            assert auc > 0.88 and gini == pytest.approx(2 * auc - 1, abs=0.002), name
            assert hindsight <= cost < flag_none[2] / 5, name


@pytest.mark.parametrize(("policy_count", "claim_count"), [(1000, 36), (50, 20)])
def test_inferred_flag_all_cost_matches_the_scored_cost(policy_count, claim_count):
    actual = (np.arange(policy_count) < claim_count).astype(int)
    predictions = {"none": np.zeros(policy_count), "all": np.ones(policy_count)}
    unit_costs = insurance_risk.FALSE_POSITIVE_COST, insurance_risk.FALSE_NEGATIVE_COST
    costs = scoring.compute_risk_scores(predictions, "none", actual, *unit_costs)["cost"]
    inferred = insurance_risk.infer_flag_all_cost(costs["none"], actual.mean())
    assert inferred == pytest.approx(costs["all"])


@pytest.mark.parametrize(
    ("study", "file"),
    [
        (sales_forecasting, "rossmann_sales"),
        (load_forecasting, "bike_hourly"),
        (insurance_risk, "fremtpl2"),
    ],
)
def test_missing_data_error_names_the_file(run_study, study, file):
    with pytest.raises(SystemExit, match=file):
        run_study(study)
