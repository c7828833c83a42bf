"""Synthetic tables and series with known structure."""

import numpy as np
import pandas as pd

FAST_PARAMETERS = {"members": 1, "random_state": 0}
CITY_EFFECTS = {"007": 2.0, "NA": -2.0, "Oslo": 0.0, "Pécs": 1.0, "=1+1": -1.0}


def make_table(row_count=1500, seed=0):
    """Returns features, and a target that is additive in text, code, boolean, date and number."""
    rng = np.random.default_rng(seed)
    features = pd.DataFrame(
        {
            "city": rng.choice(list(CITY_EFFECTS), row_count),
            "shop": rng.integers(40, size=row_count),
            "member": rng.random(row_count) < 0.4,
            "day": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(rng.integers(300, size=row_count), "D"),
            "price": rng.normal(size=row_count).round(2),
        }
    )
    target = (
        features["city"].map(CITY_EFFECTS).astype(float)
        + features["shop"] % 2
        + features["member"]
        + 2 * (features["day"].dt.day_of_week >= 5)
        - features["price"]
    )
    return features, target - 1.5


def make_panel(series_count=6, day_count=240, seed=0):
    """Returns daily sales with a level by store size, weekly seasonality and a 50% promo uplift."""
    rng = np.random.default_rng(seed)
    stores = pd.DataFrame({"store": [f"s{index}" for index in range(series_count)]})
    stores["size"] = np.resize(["small", "large"], series_count)
    rows = stores.merge(
        pd.DataFrame({"date": pd.date_range("2023-01-02", periods=day_count)}), "cross"
    )
    rows["promo"] = (rng.random(len(rows)) < 0.3).astype(int)
    level = np.where(rows["size"] == "large", 1000, 100)
    mean = level * (1 + 0.05 * rows["date"].dt.day_of_week) * (1 + 0.5 * rows["promo"])
    return rows.assign(sales=mean * (1 + 0.03 * rng.normal(size=len(rows))))


ROLES = {"id": "store", "time": "date", "target": "sales", "static": ["size"], "future": ["promo"]}
