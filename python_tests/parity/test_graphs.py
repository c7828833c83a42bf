"""Capture and replay: real CUDA graphs on a GPU, and their mock under the emulator."""

import gc
import weakref
from contextlib import nullcontext
from copy import deepcopy

import pytest
import torch

import deepembed_ext as de
from deepembed_ext.bench import report, workloads
from deepembed_ext.training.cuda_graph import Graph

from ..backends import EMULATED, GPUS
from ..helpers import make_backend_fixture, make_random_cats
from ..layer_cases import LAYER_CASES, get_first_output

backend = make_backend_fixture([EMULATED[0], *GPUS])


def capture_forward_backward(backend, make_case, dropout_rate):
    module, inputs = make_case(dropout_rate)
    module, inputs = module.to(backend.device), [input.to(backend.device) for input in inputs]

    def run_eagerly(*inputs):
        output = get_first_output(module(*inputs))
        return output.detach(), *torch.autograd.grad(output.sin().sum(), [*module.parameters()])

    graph = Graph(run_eagerly, torch.device(backend.device))
    for _ in range(Graph.WARM_UP_CALLS + 1):
        graph(*inputs)
    return graph, run_eagerly, inputs


@pytest.mark.parametrize("make_case", LAYER_CASES.values(), ids=LAYER_CASES)
def test_a_replay_reads_new_inputs(backend, make_case):
    graph, run_eagerly, inputs = capture_forward_backward(backend, make_case, 0.0)
    inputs = [input.flip(0) for input in inputs]
    torch.testing.assert_close(graph(*inputs), run_eagerly(*inputs))


@pytest.mark.parametrize("make_case", LAYER_CASES.values(), ids=LAYER_CASES)
def test_each_replay_draws_a_new_mask(backend, make_case):
    graph, _, inputs = capture_forward_backward(backend, make_case, 0.5)
    assert not torch.equal(graph(*inputs)[0].clone(), graph(*inputs)[0])


def test_a_replayed_backward_uses_the_forward_mask(backend):
    def make_case(dropout_rate):
        return de.nn.MultiEmbedding([40], 4, dropout_rate), [torch.arange(40)[:, None]]

    graph, _, inputs = capture_forward_backward(backend, make_case, 0.5)
    for _ in range(2):
        output, grad = graph(*inputs)
        assert torch.equal(output == 0, grad == 0)


@pytest.mark.parametrize("optimizer", [None, torch.optim.SGD], ids=["captured", "outside"])
def test_fit_with_replay_matches_fit_without(backend, optimizer):
    net = de.DeepEmbeddedLSTM([5], 1, hidden=8, dropout=0)
    inputs = de.Windows(make_random_cats([5], 57), 3), de.Windows(torch.randn(57, 1), 3)
    settings = {"epochs": 5, "batch_size": 24, "schedule": "one_cycle", "shuffle": False}
    settings |= {"optimizer": optimizer, "lr": 0.01, "device": backend.device}
    net_copy, target = deepcopy(net), torch.randn(55)
    replayed_losses = de.fit(net, inputs, target, **settings).step_loss
    assert replayed_losses == pytest.approx(
        de.fit(net_copy, inputs, target, replay=False, **settings).step_loss
    )
    torch.testing.assert_close(net.state_dict(), net_copy.state_dict())


def test_fit_reports_a_bad_index_and_keeps_the_weights(backend):
    net, cats = de.DeepEmbeddedDNN([5, 3], 0, hidden=4, layers=1), make_random_cats([5, 3], 48)
    cats[-1, 1] = 3
    initial_state = deepcopy(net.state_dict())
    with pytest.raises(IndexError, match="column 1 holds index 3"):
        de.fit(net, cats, torch.randn(48), batch_size=8, shuffle=False, device=backend.device)
    torch.testing.assert_close(net.cpu().state_dict(), initial_state)


@pytest.fixture
def disabled_garbage_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("optimizer", [None, torch.optim.SGD], ids=["captured", "outside"])
@pytest.mark.parametrize("error", [None, OSError, KeyboardInterrupt])
def test_fit_frees_its_graphs_and_memory(
    backend, monkeypatch, disabled_garbage_collector, optimizer, error
):
    graphs, graph_class = [], torch.cuda.CUDAGraph

    def create_graph():
        graphs.append(weakref.ref(graph := graph_class()))
        return graph

    def stop(history):
        assert graphs[-1]() is not None
        if error:
            raise error
        return True

    def run_fit():
        net, cats = de.DeepEmbeddedDNN([5], 0, hidden=4, layers=1), make_random_cats([5], 48)
        settings = {"batch_size": 8, "optimizer": optimizer, "device": backend.device}
        with pytest.raises(error) if error else nullcontext() as raised:
            de.fit(net, cats, torch.randn(48), stop=stop, **settings)
        assert [graph() for graph in graphs] == [None] * len(graphs)  # despite the traceback
        del raised
        return weakref.ref(net.projection.weight)

    monkeypatch.setattr(torch.cuda, "CUDAGraph", create_graph)
    assert run_fit()() is None
    if backend.device == "cuda":
        allocated_bytes = torch.cuda.memory_allocated()
        run_fit()
        assert torch.cuda.memory_allocated() == allocated_bytes


def test_an_error_in_a_parallel_branch_ends_the_capture_and_is_raised(backend):
    totals, calls = torch.zeros(2, device=backend.device), []

    def fail_during_capture():
        calls.append(totals[1].add_(1))
        if len(calls) == Graph.WARM_UP_CALLS + 1:
            raise OSError

    graph = Graph(lambda: totals[0].add_(1), totals.device, side_functions=[fail_during_capture])
    for _ in range(Graph.WARM_UP_CALLS):
        graph()
    with pytest.raises(OSError):
        graph()
    totals.zero_()
    for _ in range(2):
        graph()
    assert totals.tolist() == [2, 2]


def capture_split_k_gemms():
    """A graph whose forward and backward GEMMs both use the cuBLAS workspace."""
    left, right = (torch.randn(64, 32768, device="cuda").bfloat16() for _ in range(2))
    weight = torch.randn(64, 64, device="cuda").bfloat16().requires_grad_()

    def run_gemms():
        return left @ right.T, *torch.autograd.grad(weight @ left, weight, right)

    graph = Graph(run_gemms, torch.device("cuda"))
    for _ in range(Graph.WARM_UP_CALLS + 1):
        expected = [result.clone() for result in graph()]
    return graph, expected


@pytest.mark.cuda
@pytest.mark.skipif(not GPUS, reason="needs a GPU")
def test_a_graph_outlives_the_cublas_workspaces_that_torch_compile_frees():
    capture_split_k_gemms()  # leaves a stream with a cached workspace for the next capture
    for _ in range(2):
        graph, expected = capture_split_k_gemms()
        torch._C._cuda_clearCublasWorkspaces()  # as mode="reduce-overhead" does when it records
        torch.cuda.empty_cache()
        canaries = [torch.zeros(8 << 20, device="cuda") for _ in range(8)]
        torch.testing.assert_close(list(graph()), expected, rtol=0, atol=0)
        assert not any(canary.any() for canary in canaries)


@pytest.mark.parametrize(
    "case",
    [
        lambda: workloads.make_series_step([3], 1, 2, 6, 2),
        lambda: workloads.make_recurrent(de.nn.GRU, 2, 4, 8),
    ],
    ids=["step", "layer"],
)
def test_the_gpu_benchmark_runs_every_contender(backend, monkeypatch, case):
    monkeypatch.setitem(workloads.WORKLOADS, "small", case)
    device = torch.device(backend.device)
    implementations = report.list_implementations(device, include_compiled=False)
    measurements = report.measure_entries([("small", name) for name in implementations], device, 1)
    assert not any(measurement.error for measurement in measurements.values()), measurements
    timed = {name for (_, name), measurement in measurements.items() if measurement.seconds}
    assert {"fused", "fused_graph", "eager", "graph", "fused_cpu"} <= timed
