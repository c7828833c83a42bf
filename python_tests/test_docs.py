import inspect
import re
from operator import attrgetter
from pathlib import Path

import pytest

import deepembed_ext as de
from benchmarks import publish
from deepembed_ext.analytics import files
from deepembed_ext.analytics.explanation.explanation import Explanation
from deepembed_ext.analytics.preprocessing.size_limits import LIMITS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, fallbacks, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    links = re.findall(r"\]\((?!http)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_has_every_public_name_with_its_arguments():
    listed = dict(re.findall(r"\| `de\.([\w.]+)(.*?)` \|", (ROOT / "docs/api.md").read_text()))
    public = {*dir(de), *(f"nn.{name}" for name in de.nn.__all__)}
    public |= {f"optim.{name}" for name in de.optim.__all__}
    assert public - listed.keys() == {"__version__", "metrics", "nn", "optim"}
    for name, arguments in listed.items():
        parameters = inspect.signature(attrgetter(name)(de)).parameters.values()
        bare = inspect.Signature(
            [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        )
        assert arguments in ("", str(bare)), name


def iterate_public_callables():
    names = re.findall(r"\| `de\.([\w.]+)", (ROOT / "docs/api.md").read_text())
    exports = [attrgetter(name)(de) for name in names]
    for export in [*exports, *(getattr(files, name) for name in files.__all__), Explanation]:
        yield export
        for name, method in inspect.getmembers(export, inspect.isroutine):
            if not name.startswith("_"):
                yield method


def test_docstrings_name_every_parameter():
    undocumented = set()
    for function in iterate_public_callables():
        if not (getattr(function, "__module__", None) or "").startswith("deepembed_ext"):
            continue
        words = set(re.findall(r"\w+", inspect.getdoc(function) or ""))
        names = set(inspect.signature(function).parameters) - {"self", "args", "kwargs"}
        if not words or names - words:
            undocumented.add((function.__qualname__, *sorted(names - words)))
    assert undocumented == set()


def test_the_limits_are_those_enforced():
    page = (ROOT / "docs/limits.md").read_text()
    assert [name for name, limit in LIMITS.items() if f"| {limit:,} | {name}" not in page] == []


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_figures_are_those_of_the_committed_results(page):
    text = page.read_text(encoding="utf-8")
    assert "<!-- end -->" in text and publish.render_sections(text) == text
