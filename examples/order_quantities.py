"""Next-day order quantities for the Rossmann stores, where shortage costs more than surplus.

    python examples/order_quantities.py --data DIR [--quick]

Also forecasts stores that were left out of training, and segments the stores by their embeddings.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))  # for examples.support

import deepembed_ext as de
from examples.support import data
from examples.support.arguments import parse_args

OVERAGE_COST, UNDERAGE_COST = 0.5, 1.0
# The newsvendor's critical ratio: the demand quantile that minimizes expected cost.
QUANTILE = round(UNDERAGE_COST / (UNDERAGE_COST + OVERAGE_COST), 4)
SEGMENT_COUNT = 4


def compute_order_costs(
    model: de.Forecaster, sales: pd.DataFrame, start: pd.Timestamp
) -> pd.DataFrame:
    """Returns the cost and service level of three ordering rules on `sales` from `start`."""
    days = model.roll(sales, start - pd.Timedelta(days=90))
    calibration_days, days = days[days["Date"] < start], days[days["Date"] >= start]
    markup = (calibration_days["Sales"] / calibration_days["forecast"]).quantile(QUANTILE)
    orders = {
        "the point forecast": days["forecast"],
        f"the point forecast x {markup:.3f}": markup * days["forecast"],
        f"the {QUANTILE:.3f} quantile": days[f"q{QUANTILE}"],
    }
    rows = [
        (
            de.metrics.asymmetric_cost(days["Sales"], order, OVERAGE_COST, UNDERAGE_COST)
            / len(days),
            (order >= days["Sales"]).mean(),
        )
        for order in orders.values()
    ]
    table = pd.DataFrame(rows, list(orders), ["cost per store and day", "days covered"])
    return table.assign(saving=1 - table.iloc[:, 0] / table.iloc[0, 0])


def compute_new_store_errors(
    model: de.Forecaster, history: pd.DataFrame, new_sales: pd.DataFrame, start: pd.Timestamp
) -> pd.Series:
    """Returns the MAE of four forecasts for stores that are absent from `history`."""
    days = new_sales[new_sales["Date"] >= start]
    # Give each day a unique id, so that its forecast uses no history.
    future = days.drop(columns="Sales").assign(Store=np.arange(-len(days), 0))
    from_attributes = model.predict(history.head(0), future)
    past_days, future_days = (
        frame.assign(weekday=frame["Date"].dt.day_of_week) for frame in (history, days)
    )
    group_medians = past_days.groupby(["StoreType", "Assortment", "weekday"])["Sales"].median()
    overall_median = history["Sales"].median()
    joined = future_days.join(group_medians.rename("median"), group_medians.index.names)
    forecasts = {
        "the median of all stores": overall_median,
        "the median of similar stores and weekdays": joined["median"].fillna(overall_median),
        "the network, from attributes": from_attributes["forecast"],
        "the network, with their history": model.roll(new_sales, start)["forecast"],
    }
    actual = days["Sales"].to_numpy()
    return pd.Series(
        {name: np.mean(np.abs(actual - forecast)) for name, forecast in forecasts.items()}
    )


def cluster_stores(model: de.Forecaster, history: pd.DataFrame) -> pd.DataFrame:
    """Clusters the store embeddings by k-means, and summarizes each cluster's sales."""
    vectors = model.embeddings("Store")
    labels = KMeans(SEGMENT_COUNT, n_init=10, random_state=0).fit_predict(vectors)
    by_day = history.groupby(["Store", history["Date"].dt.day_name()])["Sales"].mean().unstack()
    stores = history.groupby("Store")["Sales"].mean().to_frame("daily sales")
    for day in ("Monday", "Saturday"):
        stores[f"{day} / mean"] = by_day[day] / stores["daily sales"]
    groups = stores.loc[vectors.index].groupby(labels)
    return groups.mean().assign(stores=groups.size()).sort_values("Saturday / mean")


def run_study(task: data.SeriesTask, **settings: float) -> dict[str, pd.DataFrame | pd.Series]:
    is_new = task.table["Store"] % 10 == 0
    known_sales, new_sales = task.table[~is_new], task.table[is_new]
    history = known_sales[known_sales["Date"] < task.start]
    model = de.Forecaster(
        **task.get_forecaster_args(), quantiles=[QUANTILE], random_state=0, **settings
    )
    model.fit(history)
    return {
        "Ordering": compute_order_costs(model, known_sales, task.start),
        "MAE in stores left out of training": compute_new_store_errors(
            model, history, new_sales, task.start
        ),
        "Segments": cluster_stores(model, history),
    }


def main() -> None:
    args = parse_args(__doc__)
    settings = {"members": 1, "epochs": 1} if args.quick else {}
    for title, table in run_study(data.load_sales(args.data), **settings).items():
        print(f"{title}\n{table.round(3).to_string()}\n")


if __name__ == "__main__":
    main()
