import json
import os
import platform
import resource
from contextlib import closing
from unittest import mock

import pytest
import torch

from deepembed_ext.bench import measure, report
from deepembed_ext.bench.cases import Case
from deepembed_ext.bench.worker import Worker
from deepembed_ext.cli import main

pytestmark = pytest.mark.slow


def test_step_and_loop_share_one_baseline_timing(tmp_path, capsys):
    path = tmp_path / "results.json"
    workloads = ["step/claims", "embedding/claims", "loop/claims"]
    assert main(["bench", *workloads, "--rounds", "2", "--no-compile", "--json", str(path)]) == 0
    content = json.loads(path.read_text())
    step, loop, embedding = content["results"]
    assert [result["workload"] for result in (step, embedding, loop)] == workloads
    assert step["milliseconds"]["eager"] == loop["milliseconds"]["eager"]
    assert step["speedup_range"][0] <= step["speedup"] <= step["speedup_range"][1]
    assert loop["peak_bytes"]["fused"] > 0
    if platform.libc_ver()[0] == "glibc":
        assert content["machine"]["allocator"] == "retains freed memory"
    assert "| step/claims" in capsys.readouterr().out


def test_speedup_compares_the_fastest_fused_and_baseline_times():
    samples = {"fused": [4, 4, 4], "fused_graph": [1, 2, 3], "eager": [9, 9, 9], "graph": [4, 6, 6]}
    result = report.compare_timings(samples)
    assert (result["speedup"], result["speedup_range"]) == (3, [2, 4])
    assert report.compare_timings({"eager": [1]})["speedup"] is None


class FaultyCase(Case):
    def make_runner(self, implementation, device):
        if implementation == "graph":
            raise RuntimeError("capture failed")
        return (lambda: os._exit(1)) if implementation == "compiled" else lambda: torch.ones(4)


def register_faulty_case(function, *arguments):
    with mock.patch.dict(report.WORKLOADS, faulty=lambda: FaultyCase(None, ())):
        return function(*arguments)


class FaultyCaseWorker(Worker):
    def call(self, function, *arguments):
        return super().call(register_faulty_case, function, *arguments)


def test_a_crash_or_an_error_affects_only_one_implementation():
    implementations = ["fused", "graph", "eager", "compiled"]
    with closing(FaultyCaseWorker(False)) as worker:
        (result,) = report.run_workloads(
            ["faulty"], implementations, measure.CPU, 1, worker, worker
        )
    assert list(result["milliseconds"]) == ["fused", "eager"] and result["speedup"]
    assert result["errors"]["graph"] == "RuntimeError: capture failed"
    assert result["errors"]["compiled"].startswith("BrokenProcessPool")


def test_torch_compile_runs_in_a_separate_process_on_a_gpu():
    workers = [mock.Mock(**{"call.return_value": {}}) for _ in range(2)]
    with mock.patch.object(report.native, "is_gpu", return_value=True):
        list(report.run_workloads(["step/load"], ["fused", "compiled"], measure.CPU, 1, *workers))
    entries = [worker.call.call_args.args[1] for worker in workers]
    assert entries == [[("step/load", "fused")], [("step/load", "compiled")]]


def count_page_faults_of_reallocation():
    for _ in range(4):
        initial_fault_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        bytearray(2**28)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - initial_fault_count


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_a_worker_reuses_freed_memory():
    with closing(Worker(retains_memory=True)) as worker:
        # Fresh memory would take 128 faults even in huge pages.
        assert worker.call(count_page_faults_of_reallocation) < 32
