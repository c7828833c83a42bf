"""The HTML report, and the command that writes it."""

import sys
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

import deepembed_ext as de
from deepembed_ext.cli import main

pytestmark = pytest.mark.filterwarnings("error")
CATEGORIES = ["<script>a</script>", r"$\nope{$", "$5 to $9", "R&D", '"quoted"', "東京", "007", "_x"]
COLUMN, TARGET = "<b>$a_$", "<i>$y^$"


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = [], [], {}
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.setdefault(self.tags[-1] if self.tags else None, []).append(data.strip())


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("explain"), np.random.default_rng(0)
    codes, x = rng.integers(9, size=400), rng.normal(size=400)
    table = pd.DataFrame({COLUMN: np.array([*CATEGORIES, None])[codes], "x": x})
    table[TARGET] = np.where(codes + x > 4, "yes", "no")
    table.to_csv(directory / "data.csv", index=False)
    de.Classifier(members=1, random_state=0).fit(table, TARGET).save(
        directory / "model.safetensors"
    )
    return directory


def run_explain(directory, output_path, *args, data="data.csv"):
    inputs = (str(directory / name) for name in ("model.safetensors", data))
    return main(["explain", *inputs, "--out", str(output_path), *args])


@pytest.fixture(scope="module")
def page(directory):
    assert run_explain(directory, directory / "report.html", "--of", "no") == 0
    return ParsedPage(directory / "report.html")


def test_report_has_every_section(page):
    assert page.texts["h1"][0] == f"What drives the probability of {TARGET} = no"
    assert list(filter(None, page.texts["h2"])) == [
        "Scores",
        "Learning curve",
        "Permutation importance",
        "Shapley values",
        "Partial dependence",
        f"Embedding map of {COLUMN}",
    ]
    assert "class shares" in page.texts["th"]
    assert "validation" in page.texts["text"]


def test_report_is_self_contained(page):
    assert page.links
    assert all(link.startswith(("#", "data:")) for link in page.links)


def test_names_are_escaped(page):
    assert not {"script", "b", "i"} & set(page.tags)
    for tag in ("td", "text"):
        assert {*CATEGORIES, COLUMN, "(missing)"} <= set(page.texts[tag])


def test_report_is_written_without_shap_or_targets(directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "shap", None)
    (tmp_path / "new.csv").write_text(f"{COLUMN},x\nR&D,1\n")
    assert run_explain(directory, tmp_path / "report.html", data=tmp_path / "new.csv") == 0
    assert "[explain]" in capsys.readouterr().out
    assert (
        "This data has no targets to score the model on."
        in ParsedPage(tmp_path / "report.html").texts["p"]
    )


@pytest.mark.parametrize(
    ("output_name", "args", "message"),
    [
        ("report.csv", [], "must end in .html"),
        ("absent/report.html", [], "there is no directory"),
        ("report.html", ["--of", "maybe"], "not one of the model's classes"),
        ("report.html", ["--start", "2020-01-01"], "start is for a Forecaster"),
    ],
)
def test_invalid_argument_prints_one_line_and_writes_no_file(
    directory, tmp_path, capsys, output_name, args, message
):
    assert run_explain(directory, tmp_path / output_name, *args) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())
