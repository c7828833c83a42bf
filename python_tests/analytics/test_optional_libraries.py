import subprocess
import sys

import pytest

SCRIPT = """
import sys
for name in ("polars", "openpyxl", "python_calamine", "shap", "optuna", "lightgbm"):
    sys.modules[name] = None  # importing it now raises ImportError
import pandas as pd
import deepembed_ext as de

table = pd.DataFrame({"store": list("ab") * 50, "day": range(100), "sales": range(100)})
assert len(de.Classifier(epochs=1).fit(table[["day"]], table["store"]).predict(table)) == 100
assert len(de.Regressor(epochs=1).fit(table[["store"]], table["sales"]).predict(table)) == 100
assert de.Forecaster
"""


@pytest.mark.slow
def test_estimators_fit_dataframes_without_optional_libraries(pytestconfig):
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, cwd=pytestconfig.rootpath)
