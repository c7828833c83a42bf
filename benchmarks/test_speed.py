"""The CPU workloads and baselines of `deepembed bench`, under pytest-benchmark.

pytest benchmarks -k "lstm and not compiled"
"""

import pytest
import torch

from deepembed_ext.bench.measure import CPU, retain_freed_memory, warm_up
from deepembed_ext.bench.report import list_implementations
from deepembed_ext.bench.workloads import WORKLOADS


@pytest.mark.parametrize("implementation", list_implementations(CPU))
@pytest.mark.parametrize("workload", WORKLOADS)
def test_speed(benchmark, monkeypatch, workload, implementation):
    monkeypatch.setenv("DEEPEMBED_STRICT", "1")
    retain_freed_memory()
    torch.manual_seed(0)
    torch.compiler.reset()
    run = WORKLOADS[workload]().make_runner(implementation, CPU)
    if run is None:
        pytest.skip(f"{implementation} does not apply to {workload}")
    warm_up(run, CPU)
    benchmark.group = workload
    assert torch.as_tensor(benchmark(run)).isfinite().all()
