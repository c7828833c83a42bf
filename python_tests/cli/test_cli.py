import os
import re
import subprocess
import sys

import pytest

from deepembed_ext import _C
from deepembed_ext.bench import measure
from deepembed_ext.bench.workloads import WORKLOADS
from deepembed_ext.cli import doctor, main


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_demo_beats_the_naive_forecast(tmp_path):
    # In a separate process, because it changes malloc's settings.
    command = [sys.executable, "-m", "deepembed_ext", "demo", "--stores", "12", "--epochs", "5"]
    command += ["--output-directory", str(tmp_path)]
    output = subprocess.check_output(command, text=True)
    naive_mae, fused_mae, torch_mae = map(int, re.findall(r"(?m)^[ndP].{27} +(\d+)", output))
    assert max(fused_mae, torch_mae) < 0.8 * naive_mae
    assert (tmp_path / "sales.csv").exists()


def test_doctor_checks_every_instruction_set(capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert all(re.search(rf"{isa} +LSTM .* ok", report) for isa in _C.supported_isas())


def test_doctor_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "compute_error_ratios", lambda *_, **__: {"output 0": float("nan")})
    assert main(["doctor"]) == 1
    assert "FAILED: output 0" in capsys.readouterr().out


def test_an_error_is_one_line(capsys):
    assert main(["bench", "nothing"]) == 1
    assert re.fullmatch(r"deepembed: no workload matches 'nothing'.*\n", capsys.readouterr().err)


@pytest.mark.parametrize("workload", ["step/load", "step/sales"])
def test_training_takes_at_most_half_of_pytorch_memory(workload):
    case = WORKLOADS[workload]()
    runners = [case.make_runner(name, measure.CPU) for name in ("fused", "eager")]
    for run in runners:
        run()
    fused_bytes, torch_bytes = map(measure.measure_peak_bytes, runners)
    assert fused_bytes <= torch_bytes / 2


def test_freeing_a_preexisting_block_does_not_lower_the_peak():
    assert measure.compute_peak_bytes([-1000, 30, 50, -30, 10]) == 80


def test_help_does_not_import_torch():
    code = "import sys, deepembed_ext.cli as cli; cli.build_parser(); print('torch' in sys.modules)"
    assert run_python(code).stdout == "False\n"


def test_the_instruction_set_can_be_forced():
    code = "import deepembed_ext.nn, deepembed_ext._C as C; print(C.active_isa())"
    assert run_python(code, DEEPEMBED_ISA="baseline").stdout == "baseline\n"
    assert (
        "'avx9' is not one that this processor runs"
        in run_python(code, DEEPEMBED_ISA="avx9").stderr
    )


def test_a_missing_binary_says_what_to_do():
    result = run_python(
        "import sys; sys.modules['deepembed_ext._C'] = None; import deepembed_ext.nn"
    )
    assert re.search("ImportError: .*make build", result.stderr)
