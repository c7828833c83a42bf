"""Loads the public data sets as the tasks that docs/data.md defines."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike


def read_csv(directory: Path, name: str, **options: Any) -> pd.DataFrame:
    """Reads `name`.csv or `name`.csv.gz from `directory`, passing `options` to pandas."""
    path = min(directory.glob(f"{name}.csv*"), default=None)
    if path is None:
        raise SystemExit(f"{directory} has no {name}.csv or {name}.csv.gz: see docs/data.md")
    return pd.read_csv(path, **options)


@dataclass
class TableTask:
    """Binary classification of `target` from `features`, whose `categorical` columns are named."""

    features: pd.DataFrame
    target: pd.Series
    categorical: list[str]

    def split(self) -> tuple["TableTask", "TableTask"]:
        """Returns the training rows and the test rows. Every fifth row is a test row."""
        is_test = np.arange(len(self.target)) % 5 == 0
        return self.take(~is_test), self.take(is_test)

    def take(self, rows: ArrayLike) -> "TableTask":
        """Returns the task restricted to `rows`, which are positions or a boolean mask."""
        return TableTask(self.features.iloc[rows], self.target.iloc[rows], self.categorical)


@dataclass
class SeriesTask:
    """Forecasting of `table` from the time `start` onward, one horizon at a time.

    The other fields are the de.Forecaster arguments of the same names.
    """

    table: pd.DataFrame
    start: pd.Timestamp | int
    horizon: int
    time: str
    target: str
    id: str | None = None
    static: list[str] = field(default_factory=list)
    future: list[str] = field(default_factory=list)
    season: int | None = None

    def get_forecaster_args(self) -> dict[str, Any]:
        """Returns the keyword arguments that configure a de.Forecaster for this task."""
        return {name: value for name, value in vars(self).items() if name not in ("table", "start")}


def _make_table_task(features: pd.DataFrame, target: pd.Series) -> TableTask:
    """Treats every non-numeric column as categorical."""
    return TableTask(features, target, list(features.select_dtypes(exclude="number")))


def load_claims(directory: Path) -> TableTask:
    """Loads freMTPL2: whether a motor policy has a claim."""
    table = read_csv(directory, "fremtpl2").drop(columns="IDpol")
    return _make_table_task(table, (table.pop("ClaimNb") > 0).astype(int))


def load_porto(directory: Path) -> TableTask:
    """Loads the Porto Seguro sample: whether a motor policy has a claim."""
    table = read_csv(directory, "porto_sample").drop(columns="id")
    target = table.pop("target")
    return TableTask(table, target, [name for name in table if name.endswith("_cat")])


def load_access(directory: Path) -> TableTask:
    """Loads Amazon's employee access requests: whether a request is approved."""
    table = read_csv(directory, "amazon_access")
    target = table.pop("ACTION")
    return TableTask(table, target, list(table))


def load_bank(directory: Path) -> TableTask:
    """Loads the bank marketing calls: whether a customer subscribes."""
    table = read_csv(directory, "bank_marketing", sep=";").drop(columns="duration")
    return _make_table_task(table, (table.pop("y") == "yes").astype(int))


def load_sales(directory: Path, promo: bool = False) -> SeriesTask:
    """Loads the Rossmann stores' daily sales. `promo` adds the Promo covariate."""
    days = read_csv(directory, "rossmann_sales", dtype={"StateHoliday": str}, parse_dates=["Date"])
    days = days[(days["Open"] == 1) & (days["Sales"] > 0)]
    table = days.merge(read_csv(directory, "rossmann_stores"), on="Store", validate="many_to_one")
    static = ["StoreType", "Assortment", "CompetitionDistance"]
    future = ["StateHoliday", "SchoolHoliday", *(["Promo"] if promo else [])]
    table = table[["Store", "Date", "Sales", *static, *future]]
    table = table.sort_values(["Store", "Date"], ignore_index=True)
    return SeriesTask(
        table, pd.Timestamp("2015-05-01"), 1, "Date", "Sales", "Store", static, future
    )


def load_bike_rentals(directory: Path) -> SeriesTask:
    """Loads hourly bike rentals. An hour with no row counts as 0 rentals."""
    rows = read_csv(directory, "bike_hourly", parse_dates=["dteday"])
    counts = rows["cnt"].set_axis(rows["dteday"] + pd.to_timedelta(rows["hr"], unit="h"))
    table = counts.asfreq("h", fill_value=0).rename_axis("hour").reset_index()
    table["holiday"] = table["hour"].dt.normalize().map(rows.groupby("dteday")["holiday"].max())
    return SeriesTask(table, pd.Timestamp("2012-10-20"), 24, "hour", "cnt", future=["holiday"])


def load_tickets(directory: Path) -> SeriesTask:
    """Loads hourly ticket counts. The test set is the last tenth, starting at a midnight."""
    table = read_csv(directory, "tickets_hourly", parse_dates=["hour"])
    start = table["hour"].iloc[len(table) * 9 // 10].normalize()
    return SeriesTask(table, start, 24, "hour", "tickets")


def load_m3(directory: Path) -> SeriesTask:
    """Loads the monthly M3 series, numbering months so that each test set starts at t=0."""
    table = read_csv(directory, "m3_monthly")
    is_test = table.pop("split") == "test"
    table["t"] -= table["t"].where(is_test).groupby(table["series"]).transform("min").astype(int)
    return SeriesTask(table, 0, 18, "t", "value", "series", ["category"], season=12)
