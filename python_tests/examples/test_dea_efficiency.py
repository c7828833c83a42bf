import re

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog

from examples import dea_efficiency as study
from examples.support.dea import dea, dea_networks

# One input and one output. The last unit lies inside the frontier through the other three.
X, Y = np.array([[2.0], [4], [8], [6]]), np.array([[1.0], [4], [6], [2]])
EXPECTED_SCORES = {
    ("crs", "input"): [1 / 2, 1, 3 / 4, 1 / 3],
    ("crs", "output"): [2, 1, 4 / 3, 3],
    ("vrs", "input"): [1, 1, 1, (2 + 2 / 3) / 6],
    ("vrs", "output"): [1, 1, 1, 5 / 2],
}


@pytest.mark.parametrize("model", EXPECTED_SCORES, ids="-".join)
@pytest.mark.parametrize("scale", [1, 1e12])
def test_scores_match_a_known_frontier(model, scale):
    assert dea.compute_efficiency(X * scale, Y / scale, *model) == pytest.approx(
        EXPECTED_SCORES[model]
    )


def test_scores_match_the_thesis_example():
    assert study.compute_exact_scores(study.THESIS_EXAMPLE[:, :4]) == pytest.approx(
        study.THESIS_EXAMPLE[:, 4], abs=1e-4
    )


@pytest.mark.parametrize("returns", ["crs", "vrs"])
def test_batches_agree_with_each_units_dual_program(monkeypatch, returns):
    monkeypatch.setattr(dea, "PROGRAMS_PER_CALL", 24)
    values = np.random.default_rng(0).uniform(2, 10, (2, 3, 6, 5))
    x, y = values[..., :3], values[..., 3:]
    scores = dea.compute_efficiency(x, y, returns)
    assert scores.shape == (2, 3, 6)
    for *set_index, unit in np.ndindex(scores.shape):
        inputs, outputs = x[tuple(set_index)], y[tuple(set_index)]
        dual_result = linprog(
            -np.r_[np.zeros(3), outputs[unit], 1],
            A_ub=np.c_[-inputs, outputs, np.ones(6)],
            b_ub=np.zeros(6),
            A_eq=[np.r_[inputs[unit], np.zeros(3)]],
            b_eq=[1],
            bounds=[(0, None)] * 5 + [(None, None) if returns == "vrs" else (0, 0)],
        )
        assert scores[(*set_index, unit)] == pytest.approx(-dual_result.fun)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, Y[1:]), "a row for each unit"),
        ((X[:, 0], Y[:, 0]), "a row for each unit"),
        ((X - 2, Y), "positive and finite"),
        ((X, Y * np.nan), "positive and finite"),
        ((X, Y, "drs"), "returns must be"),
    ],
)
def test_invalid_input_raises_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        dea.compute_efficiency(*arguments)


def test_a_wrong_published_score_stops_the_study(tmp_path, monkeypatch, set_threads):
    schools = pd.DataFrame({"firm": range(4), "x1": X[:, 0], "y1": Y[:, 0]})
    schools.to_csv(tmp_path / "dea_schools.csv", sep=";", index=False)
    scores = pd.DataFrame({name: EXPECTED_SCORES[name, "output"] for name in ("vrs", "crs")})
    scores.to_csv(tmp_path / "dea_schools_scores.csv", index=False)
    assert max(study.compute_solver_errors(tmp_path).values()) < 1e-4

    scores.assign(vrs=1).to_csv(tmp_path / "dea_schools_scores.csv", index=False)
    monkeypatch.setattr("sys.argv", ["dea_efficiency.py", "--data", str(tmp_path)])
    with pytest.raises(SystemExit, match="schools, output VRS"):
        study.main()


@pytest.mark.parametrize(
    ("network", "sizes"),
    [
        (dea_networks.Stacked, (3, 4, 16)),
        (dea_networks.EncoderDecoder, (3, 4, 16)),
        (dea_networks.Bidirectional, (4, 16)),
        (dea_networks.Attention, (4, 16)),
    ],
)
def test_score_can_depend_on_preceding_and_following_units(network, sizes, set_threads):
    set_threads(1)
    sets = np.random.default_rng(0).uniform(2, 10, (2200, 3, 4))
    scores = (sets[..., 0].sum(1, keepdims=True) - sets[..., 0]) / 20
    scorer = study.train_scorer(network(*sizes), sets[200:], scores[200:], epochs=10)
    assert np.abs(scorer(sets[:200]) - scores[:200]).mean() < 0.05  # a constant scores 0.13


def test_small_study_prints_expected_errors(capsys, set_threads):
    set_threads(1)
    study.run_study(set_count=1000, epochs=6)
    rows = re.findall(r"(?m)^(\S.{17}) +(0\.\d{4})", capsys.readouterr().out)
    errors = {name.strip(): float(error) for name, error in rows}
    assert len(errors) == 7
    assert errors["constant"] == pytest.approx(0.21, abs=0.015)
    assert errors["linear program"] == 0
    assert errors["bidirectional"] < 0.17
