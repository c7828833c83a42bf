import numpy as np
import pandas as pd
import pytest

import deepembed_ext as de

from ..analytics.synthetic import make_panel, make_table

pytestmark = pytest.mark.filterwarnings("error")
X, SIGNAL = make_table(600)
SALES = make_panel(2, 120)
SERIES_ARGS = "--id store --time date --target sales --horizon 5 --future promo --members 1"


def read_csv_as_text(path, **options):
    return pd.read_csv(path, dtype=str, keep_default_na=False, **options)


def test_predict_reads_with_the_saved_schema_and_keeps_cells_and_order(run_command):
    X.assign(y=SIGNAL).to_csv("train.csv")
    output = run_command("fit train.csv --target y --categorical shop --members 1 --out model")
    model_score, baseline_score = map(float, output.splitlines()[1].split()[1:])
    assert model_score < baseline_score / 2
    for city in ("007", "NA"):
        rows = X[X["city"] == city][::-1].assign(note="1,5", y=SIGNAL)
        rows.to_csv("new.csv", index=False)
        assert "MAE" in run_command("predict model new.csv --out out.csv")
        result = read_csv_as_text("out.csv")
        pd.testing.assert_frame_equal(
            result.drop(columns="prediction"), read_csv_as_text("new.csv")
        )
        np.testing.assert_array_equal(
            result["prediction"].map(float), de.load("model").predict(rows)
        )


def test_every_way_of_saving_a_table_gives_one_model(run_command):
    rows = X.assign(y=np.where(SIGNAL > 0, "yes", "no"))
    rows.to_csv("clean.csv.gz", index=False)
    rows.to_parquet("typed.parquet")
    rows.replace("=1+1", " =1+1").to_excel("sheet.xlsx", index=False, startrow=2)
    german_csv = rows.to_csv(sep=";", decimal=",", date_format="%d.%m.%Y", index=False)
    with open("decimal_comma.csv", "w", encoding="utf-8-sig") as file:
        file.write("Bericht\n\n" + german_csv.replace(";", " ; ").replace("\n", "\n\n", 9))
    results = []
    for name in ("clean.csv.gz", "typed.parquet", "sheet.xlsx", "decimal_comma.csv"):
        run_command(f"fit {name} --target y --members 1 --epochs 2 --out model")
        run_command(f"predict model {name} --out out.parquet")
        results.append(pd.read_parquet("out.parquet")[["prediction", "probability_yes"]])
        pd.testing.assert_frame_equal(results[-1], results[0], check_exact=True)


def test_several_targets_quantiles_weights_and_updating(run_command):
    X.assign(a=SIGNAL, b=-SIGNAL, w=2.5, leak=SIGNAL).to_parquet("rows.parquet")
    args = "--weight w --ignore leak --epochs 1"
    run_command(f"fit rows.parquet --target a b --quantiles 0.9 --members 1 {args} --out model")
    run_command(f"fit rows.parquet --update model {args} --out model")
    run_command("predict model rows.parquet --out out.xlsx")
    assert list(pd.read_excel("out.xlsx", engine="openpyxl"))[-4:] == [
        "prediction_a",
        "q0.9_a",
        "prediction_b",
        "q0.9_b",
    ]
    assert de.load("model").feature_names_in_.tolist() == list(X)


def test_forecast_equals_fit_then_predict(run_command):
    is_future = SALES["date"] >= "2023-04-27"
    SALES.assign(sales=SALES["sales"].mask(is_future)).to_csv("all.csv", index=False)
    SALES[~is_future].to_csv("history.csv", index=False)
    SALES[is_future].drop(columns="sales").to_csv("future.csv", index=False)
    assert "seasonal naive" in run_command(
        f"forecast all.csv {SERIES_ARGS} --out one.csv --plot one.png"
    )
    run_command(f"fit history.csv {SERIES_ARGS} --out model")
    run_command("predict model history.csv --future-data future.csv --out two.csv")
    result = pd.read_csv("one.csv")
    pd.testing.assert_frame_equal(result, pd.read_csv("two.csv"))
    assert result["date"].tolist() == SALES[is_future]["date"].astype(str).tolist()
    with open("one.png", "rb") as plot:
        assert plot.read(4) == b"\x89PNG"


def test_backtest_reports_the_error_of_what_it_writes(run_command):
    SALES.to_csv("sales.csv", index=False)
    output = run_command(f"backtest sales.csv {SERIES_ARGS} --start 2023-04-12 --out out.csv")
    result = pd.read_csv("out.csv")
    assert len(result) == 40 and result["cutoff"].nunique() == 4
    reported_mae = next(row for row in output.splitlines() if row.startswith("MAE")).split()[1]
    assert float(reported_mae) == pytest.approx(
        (result["forecast"] - result["sales"]).abs().mean(), 1e-4
    )


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("fit absent.csv --target sales --out out", "no such file"),
        ("fit sales.csv --target sale --out out", "no column 'sale'; it has 'store'"),
        ("fit sales.csv --out out", "--target"),
        ("fit sales.csv --target sales --out sales.csv", "is an input too"),
        ("fit sales.csv --target sales --out test.CSV", "is the name of a table"),
        ("fit sales.csv --target sales --out absent/out", "no directory absent"),
        ("fit sales.csv --target size --task regress --out out", "'small'"),
        ("fit sales.csv --target sales --time date --out out", "--horizon"),
        ("predict sales.csv sales.csv --out out.csv", "not a deepembed_ext model"),
        (f"forecast sales.csv {SERIES_ARGS} --out out.csv", "--future-data"),
        (f"forecast sales.csv {SERIES_ARGS} --out out.doc", "out.doc"),
        (
            f"backtest sales.csv {SERIES_ARGS} --start 2030-01-01 --out out.csv",
            "start must be after",
        ),
        (f"backtest sales.csv {SERIES_ARGS} --start 02/03/2023 --out out.csv", "--dates"),
    ],
)
def test_an_error_is_one_line_and_leaves_no_output(run_command, tmp_path, command_line, message):
    SALES.to_csv("sales.csv", index=False)
    assert message in run_command(command_line, exit_code=1)
    assert [path.name for path in tmp_path.iterdir()] == ["sales.csv"]


@pytest.mark.parametrize(
    ("content", "args", "message"),
    [
        (b"a;y\n1.234;1\n", "", "with --decimal '.' or --decimal ','"),
        (b"a;y\n1,5;1\n", "--decimal .", "that --decimal specifies"),
        (b"a,y\n01/02/2024,1\n", "", "with --dates day-first or --dates month-first"),
        (b"a,y\n13/02/2024,1\n", "--dates month-first", "as --dates or the model"),
        (b"sheet,y\n1,1\n2,1\n3,1\n4o,1\n", "", "codes, pass --categorical 'sheet'"),
        (b"1.5,2\n3.5,4\n", "", "pass --skip-rows 0 if"),
        (b"y\n1,5\n2,5\n", "", "pass --delimiter if"),
        (b"a,y\n\xf6,1\n", "", "pass --encoding (Excel"),
    ],
)
def test_errors_name_flags_instead_of_python_parameters(
    run_command, tmp_path, content, args, message
):
    (tmp_path / "data.csv").write_bytes(content)
    output = run_command(f"fit data.csv --target y --out model {args}", exit_code=1)
    assert message in output and "`" not in output


def test_the_order_of_text_dates_can_be_specified_for_parquet(run_command):
    rows = X.assign(y=SIGNAL)[X["day"].dt.day <= 12]
    rows.assign(day=rows["day"].dt.strftime("%d/%m/%Y")).to_parquet("text.parquet")
    args = "--target y --members 1 --epochs 1"
    assert "--dates" in run_command(f"fit text.parquet {args} --out model", 1)
    run_command(f"fit text.parquet {args} --dates day-first --out model")
    run_command("predict model text.parquet --dates day-first --out out.parquet")
    expected = de.Regressor(random_state=0, members=1, epochs=1).fit(rows, "y").predict(rows)
    np.testing.assert_array_equal(pd.read_parquet("out.parquet")["prediction"], expected)


def test_an_update_keeps_the_saved_settings_and_rejects_others(run_command):
    X.assign(y=SIGNAL > 0).to_csv("rows.csv", index=False)
    run_command("fit rows.csv --target y --members 1 --epochs 1 --out model")
    assert "--members" in run_command("fit rows.csv --update model --members 2 --out next", 1)
    run_command("fit rows.csv --update model --out next")
    assert de.load("next").epochs == 1
    X.assign(y="maybe").to_csv("new.csv", index=False)
    assert "Not scored: 'maybe'" in run_command("predict next new.csv --out out.csv")
