"""The demo's synthetic data, and its CSV files. Nothing here needs the extra "analytics"."""

import csv
import datetime as dt
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from .._utils.atomic_write import atomic_write

DAY_COUNT = 392
_FUTURE_DAY_COUNT = 14
_FIRST_DAY = dt.date(2024, 1, 1)
_PROMOTION_RATE = 0.25
# The additive effect of each plan on the log-odds of churn.
_PLAN_EFFECTS = {"monthly": 1.5, "annual": -0.5, "two-year": -2.0}

type CsvRow = Sequence[object]


def generate_sales(store_count: int) -> tuple[Tensor, Tensor]:
    """Samples daily sales from torch's global generator.

    Returns:
        The sales, shape [store_count, DAY_COUNT], and the codes of store, weekday and promotion,
        shape [store_count, DAY_COUNT, 3].
    """
    store, day = torch.meshgrid(torch.arange(store_count), torch.arange(DAY_COUNT), indexing="ij")
    promotion = torch.rand(store_count, DAY_COUNT) < _PROMOTION_RATE
    log_sales = (
        (8.5 + 0.3 * torch.randn(store_count, 1))
        + (0.2 * torch.randn(4, 7))[store % 4, day % 7]
        + (0.1 + 0.3 * torch.rand(store_count, 1)) * promotion
        + 0.01 * torch.randn(store_count, DAY_COUNT).cumsum(1)
        + 0.05 * torch.randn(store_count, DAY_COUNT)
    )
    return log_sales.exp(), torch.stack([store, day % 7, promotion], -1)


def write_demo_files(output_directory: Path, sales: Tensor, promotions: Tensor) -> None:
    """Writes the CSV files that do not exist yet in `output_directory`, and prints their paths.

    `sales` and `promotions` have shape [store_count, DAY_COUNT].
    """
    rng = random.Random(0)
    sales_rows = list(_generate_sales_rows(sales, promotions, rng))
    customer_header = ("customer", "plan", "region", "months", "support_calls", "churned")
    customers = [_generate_customer(number, rng) for number in range(1, 2201)]
    output_directory.mkdir(parents=True, exist_ok=True)
    _write_new_csv(
        output_directory / "sales.csv",
        [("store", "date", "promotion", "sales"), *sales_rows],
        f"the sales above, and {_FUTURE_DAY_COUNT} days to forecast",
    )
    _write_new_csv(
        output_directory / "customers.csv",
        [customer_header, *customers[:2000]],
        "synthetic customers, and whether each churned",
    )
    _write_new_csv(
        output_directory / "new_customers.csv",
        (row[:-1] for row in [customer_header, *customers[2000:]]),
        "customers to score",
    )


def _generate_sales_rows(sales: Tensor, promotions: Tensor, rng: random.Random) -> Iterator[CsvRow]:
    dates = [_FIRST_DAY + dt.timedelta(days) for days in range(DAY_COUNT + _FUTURE_DAY_COUNT)]
    for store_index in range(len(sales)):
        # Future rows have a planned promotion and an empty target.
        future_promotions = [int(rng.random() < _PROMOTION_RATE) for _ in range(_FUTURE_DAY_COUNT)]
        store_promotions = promotions[store_index].tolist() + future_promotions
        store_sales = sales[store_index].round().long().tolist() + [None] * _FUTURE_DAY_COUNT
        for row in zip(dates, store_promotions, store_sales, strict=True):
            yield f"S{store_index + 1:03}", *row


def _generate_customer(number: int, rng: random.Random) -> CsvRow:
    plan, region = rng.choice(list(_PLAN_EFFECTS)), rng.choice(["north", "south", "east", "west"])
    months, support_calls = rng.randint(1, 60), rng.randint(0, 5)
    log_odds = _PLAN_EFFECTS[plan] - 0.05 * months + 0.5 * support_calls - 0.5 * (region == "west")
    churned = "yes" if log_odds + rng.gauss(0, 1.5) > 0 else "no"
    return f"C{number:04}", plan, region, months, support_calls, churned


def _write_new_csv(path: Path, rows: Iterable[CsvRow], description: str) -> None:
    if os.path.lexists(path):
        print(f"Did not overwrite {path}, which already exists")
        return
    with (
        atomic_write(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        csv.writer(file, lineterminator="\n").writerows(rows)
    print(f"Wrote {path}: {description}")
