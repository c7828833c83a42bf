import numpy as np
import pandas as pd
import pytest

from deepembed_ext.analytics.files import ReadOptions, read_table
from deepembed_ext.analytics.preprocessing.total_rows import find_frame_totals

RNG = np.random.default_rng(0)
ORDERS = pd.DataFrame(
    {
        "region": np.repeat(["North", "South"], 60),
        "city": np.repeat(["Oslo", "Bergen", "Lima", "Pune"], [25, 35, 59, 1]),
        "day": pd.date_range("2024-01-01", periods=120).astype(str),
        "count": RNG.integers(1, 9, 120),
        "amount": RNG.lognormal(5, 1, 120).round(2),
    }
)
NUMBERS = ["count", "amount"]


def make_total(rows, **labels):
    return pd.DataFrame([{**labels, **rows[NUMBERS].sum().round(2), "is_total": True}])


def add_subtotals(rows, column, make_labels, is_above=False):
    blocks = []
    for label, group in rows.groupby(column, sort=False):
        blocks += [group, make_total(group, **make_labels(label))][:: -1 if is_above else 1]
    return pd.concat(blocks)


SUBTOTALS = add_subtotals(ORDERS, "city", lambda city: {"city": f"{city} Ergebnis"})
SHUFFLED = ORDERS.sample(frac=1, random_state=0)
TABLES = {
    "last": [ORDERS, make_total(ORDERS)],
    "first": [make_total(ORDERS, city="Kokku"), ORDERS],
    "middle": [ORDERS[:50], make_total(ORDERS, day="Kopā"), ORDERS[50:]],
    "first and last": [make_total(ORDERS), ORDERS, make_total(ORDERS)],
    "with ordinary labels": [ORDERS, make_total(ORDERS, **ORDERS.iloc[0, :3])],
    "with an average": [ORDERS, make_total(ORDERS).assign(count=4.5)],
    "rounded": [ORDERS, make_total(ORDERS).round()],
    "one subtotal": [ORDERS[:40], make_total(ORDERS[:40], city="Zwischenstand"), ORDERS[40:]],
    "subtotals and total": [SUBTOTALS, make_total(ORDERS, city="Gesamtergebnis")],
    "subtotals above": [add_subtotals(ORDERS, "city", lambda city: {"city": city}, True)],
    "pages": [add_subtotals(SHUFFLED, np.arange(120) // 10, lambda _: {"city": "Siirto"})],
    "nested": [
        *(
            block
            for _, rows in ORDERS.groupby("region")
            for block in (
                add_subtotals(rows, "city", lambda city: {"city": city}),
                make_total(rows),
            )
        ),
        make_total(ORDERS),
    ],
    "summary": [
        SHUFFLED,
        *(make_total(rows, region=f"Jami {name}") for name, rows in ORDERS.groupby("region")),
    ],
}


@pytest.mark.parametrize("name", TABLES)
def test_totals_are_found_in_files_and_dataframes(tmp_path, name):
    frame = pd.concat(TABLES[name], ignore_index=True)
    expected = np.flatnonzero(frame["is_total"].notna()).tolist()
    frame = frame[ORDERS.columns]
    assert find_frame_totals(frame).tolist() == expected
    frame.to_csv(path := tmp_path / "t.csv", index=False, sep=";", decimal=",")
    with pytest.warns(UserWarning, match="dropped rows of totals"):
        table = read_table(path)
    assert table.dropped_rows == tuple(f"line {row + 2}" for row in expected)
    assert table.values["amount"].sum() == pytest.approx(ORDERS["amount"].sum())
    assert len(read_table(path, {"day": "text"}, ReadOptions(keep_totals=True)).cells) == len(frame)


def test_totals_of_few_rows_or_mixed_signs_are_found():
    for rows in (ORDERS[["amount"]][:8], pd.DataFrame(RNG.normal(size=(30, 2)))):
        frame = pd.concat([rows[:3], rows.sum().to_frame().T, rows[3:]])
        assert find_frame_totals(frame).tolist() == [3]


def test_a_label_confirms_the_total_of_a_small_table():
    frame = pd.DataFrame({"name": ["x", "y", "合計"], "count": [1, 2, 3]})
    assert find_frame_totals(frame).tolist() == [2]
    assert not len(find_frame_totals(frame.assign(name=list("xyz"))))


@pytest.mark.parametrize(
    "columns",
    [
        {"x": [1, *2 ** np.arange(40)]},
        {"x": [1, 2, 3] * 100, "label": list("abc") * 100},
        {"x": [0] * 97 + [100, 200, 300], "flag": [1, 1] + [0] * 98},
        {"dose": [10, 10, 20] * 50, "arm": ["low", "low", "high"] * 50},
        {"x": np.repeat(RNG.random(50), 2), "copy": ["a", None] * 50},
        {"x": ORDERS["amount"], "cumulative": ORDERS["amount"].cumsum()},
        {"x": [*ORDERS["amount"], 999_999], "brand": ["Shell"] * 120 + ["Total"]},
        {"x": [*ORDERS["amount"], -ORDERS["amount"].sum()]},
    ],
)
def test_ordinary_rows_are_kept(columns):
    assert not len(find_frame_totals(pd.DataFrame(columns)))


def test_random_tables_have_no_totals():
    rng = np.random.default_rng(1)
    for row_count in rng.integers(3, 200, 40):
        frame = pd.DataFrame(rng.pareto(1, (row_count, 3)).round(rng.integers(3)))
        frame["label"] = rng.choice([*"abcdef", None], row_count)
        assert not len(find_frame_totals(frame.mask(rng.random(frame.shape) < 0.05)))


def test_a_series_that_sums_the_others_is_kept(tmp_path):
    sales = ORDERS.assign(day=np.repeat(ORDERS["day"][:40].to_numpy(), 3), city=list("abc") * 40)
    rows = add_subtotals(sales, "day", lambda day: {"day": day, "city": "all"})
    rows = pd.concat([rows, make_total(sales, city="all")])[["day", "city", "amount"]]
    rows.to_csv(path := tmp_path / "t.csv", index=False)
    with pytest.warns(UserWarning, match="line 162"):
        assert read_table(path, series_columns=["day", "city"]).dropped_rows == ("line 162",)
