"""Input that could give a wrong result, or destroy a file, with exit code 0."""

import datetime as dt
import gc
import resource
import signal
from contextlib import chdir, contextmanager
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest

import deepembed_ext as de
from deepembed_ext.analytics.files import read_table
from deepembed_ext.cli import main

pytestmark = pytest.mark.filterwarnings("error")
FAST_ARGS = "--members 1 --epochs 1"


def make_customers(row_count=400, seed=0):
    rng = np.random.default_rng(seed)
    customers = pd.DataFrame(
        {
            "city": rng.choice(["Oslo", "Lima", "Pune"], row_count),
            "zip": rng.choice(["01234", "00501", "90210"], row_count),
            "income": rng.uniform(900, 9000, row_count).round(2),
        }
    )
    effects = 900 * (customers["city"] == "Oslo") + 700 * (customers["zip"] == "01234")
    noise = rng.normal(0, 50, row_count)
    return customers.assign(amount=(0.5 * customers["income"] + effects + noise).round(2))


CUSTOMERS, NEW_CUSTOMERS = make_customers(), make_customers(seed=1)


def add_totals(label):
    totals = {"city": label, "zip": "", **CUSTOMERS[["income", "amount"]].sum().round(2)}
    return pd.concat([CUSTOMERS, pd.DataFrame([totals])])


def add_currency(rows):
    return rows.assign(income=rows["income"].map("USD {:.2f}".format))


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    """Its training file has a row of totals, a currency code and a column of identifiers."""
    with chdir(directory := tmp_path_factory.mktemp("model")):
        rows = add_currency(add_totals("Gesamt"))
        rows.assign(email=[f"p{index}@x" for index in range(401)]).to_csv("t.csv", index=False)
        assert main(["fit", "t.csv", "--target", "amount", "--members", "1", "--out", "model"]) == 0
    return directory / "model"


@pytest.mark.parametrize(
    "change",
    [
        add_currency,
        lambda rows: rows.assign(city=rows["city"].str.upper()),
        lambda rows: rows.assign(zip=rows["zip"].astype(int)),
        lambda rows: rows.rename(columns=str.title),
    ],
)
def test_resaved_file_gives_same_predictions(run_command, model_path, change):
    change(NEW_CUSTOMERS).to_csv("test.csv", index=False)
    assert "Warning" not in run_command(f"predict {model_path} test.csv --out out.csv")
    assert (pd.read_csv("out.csv")["prediction"] - NEW_CUSTOMERS["amount"]).abs().mean() < 130


@pytest.mark.parametrize("label", ["", "Gesamt", "Subtotal"])
def test_totals_row_is_not_training_data(label):
    model = de.Regressor(members=1, epochs=1, random_state=0)
    expected = model.fit(CUSTOMERS, "amount").predict(NEW_CUSTOMERS)
    with pytest.warns(UserWarning, match="row 401.*`keep_totals=True`"):
        model.fit(add_totals(label), "amount")
    np.testing.assert_array_equal(model.predict(NEW_CUSTOMERS), expected)


def test_fit_reports_how_it_read_each_column(run_command):
    add_currency(add_totals("")).assign(note=None, extra=1).to_csv("t.csv", index=False)
    output = run_command(f"fit t.csv --target Amount --ignore extra {FAST_ARGS} --out model")
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert "totals (line 402)" in lines[0] and "--keep-totals" in lines[0]
    assert lines[-7:-1] == [
        "city category, 3 labels",
        "zip category, 3 labels",
        "income number, in USD",
        "note dropped: empty",
        "Amount target, number",
        "extra not a feature",
    ]


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("income", None, "'income' is empty in every row"),
        ("city", "", "'city' is empty in every row"),
        ("city", "OSL", "'city' has no category from training"),
    ],
)
def test_unusable_column_is_rejected(run_command, model_path, column, value, message):
    model, rows = de.load(model_path), NEW_CUSTOMERS.assign(**{column: value})
    with pytest.raises(ValueError, match=message):
        model.predict(rows)
    assert np.isfinite(model.predict(rows[:1])).all()
    rows.to_parquet("t.parquet")
    assert message in run_command(f"predict {model_path} t.parquet --out out.csv", 1)
    assert not Path("out.csv").exists()
    run_command(f"predict {model_path} t.parquet --out out.csv --allow-unknown")


def test_uncached_formulas_and_other_currencies_are_rejected(run_command, model_path):
    NEW_CUSTOMERS[:9].assign(income="=1+1").to_excel("t.xlsx", index=False)
    assert "formulas" in run_command(f"predict {model_path} t.xlsx --out out.csv", 1)
    with pytest.raises(ValueError, match="'5 kr' is not in USD"):
        de.load(model_path).predict(NEW_CUSTOMERS[:1].assign(income="5 kr"))


def test_partly_unknown_column_is_reported(run_command, model_path):
    rows = NEW_CUSTOMERS.assign(city=["Rome"] * 40 + ["Oslo"] * 360)
    with pytest.warns(UserWarning, match="'city'.*'Rome', in 40 of 400 rows"):
        de.load(model_path).predict(rows)
    rows[39:].to_csv("t.csv", index=False)
    assert "in 1 of 361 rows" in run_command(f"predict {model_path} t.csv --out out.csv")


def test_new_ids_and_sparse_columns_are_ordinary_input():
    rows = CUSTOMERS.assign(
        patient=[f"P{index // 10}" for index in range(400)], note=["x"] * 20 + [None] * 380
    )
    model = de.Regressor(members=1, epochs=1).fit(rows, "amount")
    with pytest.warns(UserWarning, match="'patient'"):
        model.predict(rows.assign(patient="P999", note=None))
    with pytest.raises(ValueError, match="'patient'"):
        model.predict(rows.assign(patient=rows["patient"].str[1:]))


def test_model_keeps_the_decimal_mark_and_the_date_format(run_command):
    days = pd.date_range("2024-01-01", periods=400)
    rows = CUSTOMERS.assign(day=days.strftime("%y-%m-%d"))
    rows.to_csv("t.csv", index=False, sep=";", decimal=",")
    args = f"t.csv --target amount {FAST_ARGS} --out model"
    assert "--date-format '%y-%m-%d'" in run_command(f"fit {args}", 1)
    run_command(f"fit {args} --date-format %y-%m-%d")
    model, row = de.load("model"), rows[:1].drop(columns="amount").assign(income="1.234")
    expected = model.predict(row.assign(income=1234, day=days[0]))
    assert model.predict(row) == expected
    row.to_csv("new.csv", index=False, sep=";")
    assert model.predict("new.csv") == expected
    row.to_csv("new.csv", index=False)
    assert "--decimal" in run_command("predict model new.csv --out out.csv", 1)
    text_rows = CUSTOMERS.assign(income=CUSTOMERS["income"].astype(str).str.replace(".", ","))
    assert model.fit(text_rows, "amount").predict(row) == model.predict(row.assign(income=1234))


@pytest.mark.parametrize("date_format", ["%y-%m-%d", "%b-%d", "%d%m%Y", "%y%m%d"])
def test_dates_are_read_correctly_or_rejected(run_command, date_format):
    dates = pd.date_range("2024-01-01", periods=70).strftime(date_format)
    pd.DataFrame({"date": dates, "sales": 100 + np.arange(70) % 7}).to_csv("t.csv", index=False)
    command_line = (
        f"forecast t.csv --time date --target sales --horizon 2 {FAST_ARGS} --out out.csv"
    )
    assert "--date-format" in run_command(command_line, 1)
    if date_format != "%b-%d":
        run_command(f"{command_line} --date-format {date_format}")
        assert pd.read_csv("out.csv", dtype=str)["date"][0] == "2024-03-11"


def test_forecaster_drops_totals_and_checks_covariates():
    rows = CUSTOMERS[["income", "amount"]].assign(time=np.arange(400), constant=1)
    history, future = pd.concat([rows[:390], rows[:390].sum().to_frame().T]), rows[390:]
    model = de.Forecaster(3, target="amount", future=["income", "constant"], members=1, epochs=1)
    with pytest.warns(UserWarning, match="totals"):
        assert model.fit(history).predict(history, future)["time"].tolist() == [390, 391, 392]
    pd.testing.assert_frame_equal(
        model.predict(rows[:390], future.drop(columns="constant")),
        model.predict(rows[:390], future),
    )
    with pytest.raises(ValueError, match="'income'"):
        model.predict(rows[:390], future.assign(income=np.nan))


def test_excel_output_keeps_numbers_dates_and_text(run_command, model_path):
    rows = NEW_CUSTOMERS[:2].assign(count=["7", "NA"], day="2024-01-31", note="_x0041_")
    rows.to_csv("t.csv", index=False)
    run_command(f"predict {model_path} t.csv --out out.xlsx")
    cells = read_table("out.xlsx").cells
    expected = rows.assign(count=[7, "NA"], day=dt.date(2024, 1, 31))
    assert cells[rows.columns].to_numpy().tolist() == expected.to_numpy().tolist()
    assert "h" not in openpyxl.load_workbook("out.xlsx").active["F2"].number_format


def test_partition_keys_come_only_from_below_the_path(tmp_path):
    frame = pl.DataFrame({"x": [1.5, 2.5], "year": [2023, 2024]})
    frame.write_parquet(directory := tmp_path / "run=3" / "data", partition_by="year", mkdir=True)
    frame.write_parquet(path := tmp_path / "run=3" / "t.parquet")
    for source in (directory, path):
        assert read_table(source).values.to_dict("list") == frame.to_dict(as_series=False)


def test_output_does_not_replace_another_type_of_file(run_command, model_path):
    CUSTOMERS.to_csv("t.csv", index=False)
    Path("notes").write_text("text")
    Path("model.csv").write_bytes(model_path.read_bytes())
    assert "not a model" in run_command("fit t.csv --target amount --out notes", 1)
    assert "another type" in run_command(f"predict {model_path} t.csv --out model.csv", 1)
    with pytest.raises(ValueError, match="name of a table"):
        de.load(model_path).save("t.csv")


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz", "out.parquet", "out.xlsx"])
def test_write_failure_prints_one_line(run_command, model_path, name):
    NEW_CUSTOMERS.to_csv("t.csv", index=False)
    with limit_file_size(2000):
        output = run_command(f"predict {model_path} t.csv --out {name}", 1)
        gc.collect(1)  # a finalizer that raises would print a traceback
    assert name in output and [path.name for path in Path().iterdir()] == ["t.csv"]


def test_wide_file_is_rejected_from_its_header(run_command):
    names = ",".join(f"x{index}" for index in range(5001))
    Path("t.csv").write_text(
        f"{names},y\n{'1,' * 5001}1\na ragged row, which reading would report\n"
    )
    assert "5,001 columns is over the limit" in run_command("fit t.csv --target y --out model", 1)
    with pytest.raises(ValueError, match="5,001 columns is over the limit"):
        de.Regressor().fit("t.csv", "y")
