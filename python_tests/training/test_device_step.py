"""`fit` with its per-step inputs in device memory, and several fits in one graph."""

import subprocess
import sys
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch

import deepembed_ext as de
from deepembed_ext.analytics.core import ensemble_training
from deepembed_ext.bench import measure, workloads
from deepembed_ext.ops import dispatch
from deepembed_ext.training import cuda_graph, device_step, state
from deepembed_ext.training.cuda_graph import GraphCache

from ..backends import EMULATED, GPUS
from ..helpers import make_backend_fixture, make_random_cats

backend = make_backend_fixture([EMULATED[0], *GPUS])


def create_problem(row_count=48, dropout=0.3):
    cats, nums = make_random_cats([6, 3], row_count), torch.randn(row_count, 2)
    return de.DeepEmbeddedDNN([6, 3], 2, 8, 1, 1, dropout), (cats, nums), nums[:, 0] + cats[:, 1]


def fit_copy(backend, net, *data, seed=1, **settings):
    net = deepcopy(net)
    torch.manual_seed(seed)
    settings = {"epochs": 3, "batch_size": 8, "schedule": "one_cycle", **settings}
    history = de.fit(net, *data, device=backend.device, **settings)
    return {"step_loss": torch.tensor(history.step_loss), **net.state_dict()}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture
def recorded_graphs(backend, monkeypatch):
    graphs, graph_class = [], torch.cuda.CUDAGraph
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graphs.append(graph_class()) or graphs[-1])
    return graphs


def test_a_seed_reproduces_a_fit_however_its_steps_are_run(backend, monkeypatch):
    problem = create_problem()
    expected = fit_copy(backend, *problem)
    assert_equal(fit_copy(backend, *problem, replay=False), expected)
    monkeypatch.setattr(device_step, "_MAX_SECONDS_PER_READ", 1e9)
    monkeypatch.setattr(device_step, "RING_BUFFER_SIZE", 4)
    assert_equal(fit_copy(backend, *problem), expected)


def test_each_step_and_seed_has_distinct_masks(backend):
    settings = {"lr": 0.0, "epochs": 8, "batch_size": 48, "shuffle": False}
    problem = create_problem()
    losses = [fit_copy(backend, *problem, seed=seed, **settings)["step_loss"] for seed in (1, 2)]
    assert len(torch.cat(losses).unique()) == 16


def test_ops_use_the_supplied_seeds_and_then_draw_new_ones():
    with dispatch.supply_seeds(torch.tensor([5, 6])):
        seeds = [int(dispatch.draw_seed(torch.empty(0))) for _ in range(4)]
    assert seeds[:2] == [5, 6] and len(set(seeds)) == 4
    assert int(dispatch.draw_seed(torch.empty(0))) not in seeds


def test_a_recomputed_forward_pass_has_the_same_masks(backend):
    class Wrapper(torch.nn.Module):
        def __init__(self, net, recomputes):
            super().__init__()
            self.net, self.recomputes = net, recomputes

        def forward(self, *inputs):
            if self.recomputes:
                return torch.utils.checkpoint.checkpoint(self.net, *inputs, use_reentrant=False)
            return self.net(*inputs)

    net, *data = create_problem()
    results = [
        fit_copy(backend, Wrapper(net, recomputes), *data, epochs=1) for recomputes in (False, True)
    ]
    assert_equal(results[0]["step_loss"], results[1]["step_loss"])


@pytest.mark.parametrize("loss", ["huber", "cross_entropy", lambda y, t: (y - t).abs() ** 1.5])
def test_a_shuffled_weighted_fit_matches_torch(backend, loss):
    net, inputs, target = create_problem(53, dropout=0.0)
    settings = {"loss": loss, "weights": torch.rand(53), "epochs": 1}  # the last batch has 5 rows
    torch_settings = {**settings, "optimizer": torch.optim.AdamW, "weight_decay": 0.0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "randperm", lambda count: torch.arange(count) * 7 % count)
        actual = fit_copy(backend, net, inputs, target.sigmoid(), **settings)
        expected = fit_copy(backend, net, inputs, target.sigmoid(), **torch_settings)
    torch.testing.assert_close(actual["step_loss"], expected["step_loss"], rtol=1e-4, atol=0)


def test_chunks_of_any_size_match_in_memory_training(backend, recorded_graphs):
    net = de.DeepEmbeddedLSTM([], 2, 4)
    series, target = torch.randn(66, 2), torch.randn(64)
    cats = torch.empty(64, 3, 0, dtype=torch.int64)

    def iterate_chunks(epoch):
        for indices in torch.arange(64).split([16, 8, 32, 8]):
            windows = de.Windows(series[indices[0] : indices[-1] + 3].numpy(), 3)
            yield (cats[indices], windows), target[indices]

    actual = fit_copy(backend, net, de.Stream(64, iterate_chunks), shuffle=False)
    assert len(recorded_graphs) == 1  # the buffers grew during its warm-up
    assert_equal(
        actual, fit_copy(backend, net, (cats, de.Windows(series, 3)), target, shuffle=False)
    )


def test_a_live_autograd_graph_turns_replay_off_with_a_warning(backend, recorded_graphs):
    net, inputs, target = create_problem()
    output = net.to(backend.device)(*(tensor.to(backend.device) for tensor in inputs))
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        de.fit(net, inputs, target, epochs=1, batch_size=8)
    assert not recorded_graphs
    del output
    de.fit(net, inputs, target, epochs=1, batch_size=8)
    assert len(recorded_graphs) == 1


def test_a_module_that_stores_an_activation_is_replayed(backend, recorded_graphs):
    class StoringLinear(torch.nn.Linear):
        def forward(self, input):
            self.activation = super().forward(input)
            return self.activation

    problem = StoringLinear(2, 1), torch.randn(48, 2), torch.randn(48)
    assert_equal(fit_copy(backend, *problem, replay=True), fit_copy(backend, *problem))
    assert len(recorded_graphs) == 1


INVALIDATED_CAPTURE_SCRIPT = """
import pytest, torch, deepembed_ext as de
data = torch.randn(48, 2), torch.randn(48)
settings = {"batch_size": 8, "device": "cuda", "replay": True}
with pytest.raises(RuntimeError, match="captur"):
    de.fit(torch.nn.Linear(2, 1), *data, loss=lambda y, t: (y - t) * y.sum().item(), **settings)
assert torch.cuda.current_stream() == torch.cuda.default_stream()
assert len(de.fit(torch.nn.Linear(2, 1), *data, **settings).train_loss) == 10
"""


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.skipif(not GPUS, reason="needs a GPU")
def test_fit_works_after_an_invalidated_capture(pytestconfig):
    command = [sys.executable, "-c", INVALIDATED_CAPTURE_SCRIPT]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath)


def test_the_least_recently_used_graph_is_freed(backend, monkeypatch):
    monkeypatch.setattr(cuda_graph, "MAX_CAPTURE_COUNT", 2)
    cache, totals = GraphCache(torch.device(backend.device)), torch.zeros(3, device=backend.device)
    branches = [
        cuda_graph.Branch(index, lambda total=total: total.add_(1))
        for index, total in enumerate(totals)
    ]
    for index in [0] * 5 + [1] * 5 + [0, 2, 0, 1]:
        cache.run_branches([branches[index]])
    assert list(cache._graphs) == [(0,), (1,)] and totals.tolist() == [7, 6, 1]


def test_a_resumed_fit_is_bit_identical(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(state, "_MAX_CHECKPOINT_TIME_FRACTION", 1e9)
    problem = create_problem()
    settings = {"average": 0.3, "validation": problem[1:], "checkpoint": tmp_path / "fit.pt"}

    def raise_after_two_epochs(history):
        if len(history.train_loss) == 2:
            raise OSError
        return False

    with pytest.raises(OSError):
        fit_copy(backend, *problem, stop=raise_after_two_epochs, **settings)
    expected = fit_copy(backend, *problem, **{**settings, "checkpoint": None})
    assert_equal(fit_copy(backend, *problem, seed=2, **settings), expected)


def test_the_checkpoint_of_another_optimizer_raises_value_error(backend, tmp_path):
    problem, settings = create_problem(), {"lr": 2**-10, "checkpoint": tmp_path / "fit.pt"}
    fit_copy(backend, *problem, epochs=1, optimizer=torch.optim.AdamW, **settings)
    with pytest.raises(ValueError, match="with other optimizer"):
        fit_copy(backend, *problem, epochs=1, **settings)


def test_a_time_budget_ends_the_fit_and_its_schedule(backend, monkeypatch):
    progress = []
    monkeypatch.setattr(state.TrainingState, "seconds", property(lambda _: len(progress)))
    settings = {"epochs": 9, "max_seconds": 10, "schedule": lambda x: progress.append(x) or 1}
    assert len(fit_copy(backend, *create_problem(), **settings)["step_loss"]) == 11
    assert progress == pytest.approx([index / 10 for index in range(11)])


@pytest.mark.parametrize("loss", ["mse", "cross_entropy"])
@pytest.mark.parametrize("is_series", [False, True])
def test_a_captured_step_has_only_this_packages_ops(backend, recorded_graphs, loss, is_series):
    if backend.device == "cuda":
        pytest.skip("reads the emulated graph's ops")
    net, inputs, target = create_problem()
    if is_series:
        net = de.DeepEmbeddedLSTM([6, 3], 2, 8)
        inputs, target = [de.Windows(source, 9) for source in inputs], target[8:]
    fit_copy(backend, net, inputs, target > 1, loss=loss, epochs=1)
    names = [op.name() for op, *_ in recorded_graphs[0].calls]
    names = [name for name in names if name != "aten::_unsafe_view"]
    assert all(name.startswith("deepembed") for name in names), names


@pytest.mark.cuda
@pytest.mark.skipif(not GPUS, reason="needs a GPU")
@pytest.mark.parametrize("name", ["load", "sales", "claims"])
def test_a_replayed_step_takes_at_most_twelve_launches(name):
    device = torch.device("cuda")
    step = workloads.WORKLOADS[f"step/{name}"]().make_runner("fused_graph", device)
    measure.warm_up(step, device)
    assert len(measure.list_gpu_events(step)) <= 12


def fit_ensemble(backend, **settings):
    rng = np.random.default_rng(0)
    features = pd.DataFrame({"shop": rng.choice(list("abcd"), 60), "price": rng.normal(size=60)})
    labels = features["price"] + rng.normal(size=60) > 0
    settings = {"members": 5, "hidden": 4, "layers": 1, "learning_rate": 0.1, **settings}
    model = de.Classifier(random_state=0, device=backend.device, **settings)
    return model.fit(features, labels).ensemble_


@pytest.fixture
def branch_counts(monkeypatch):
    counts, run_branches = [], GraphCache.run_branches

    def count_branches(cache, branches):
        counts.append(len(branches))
        run_branches(cache, branches)

    monkeypatch.setattr(GraphCache, "run_branches", count_branches)
    return counts


@pytest.mark.slow
def test_parallel_networks_equal_sequential_ones(backend, monkeypatch, branch_counts):
    parallel = fit_ensemble(backend)
    # Three early-stopping runs that end at different epochs, then two refit runs.
    epoch_counts = [len(curve["train_loss"]) for curve in parallel.curves]
    assert len(set(epoch_counts[:3])) > 1 and (branch_counts[0], branch_counts[-1]) == (3, 2)
    monkeypatch.setattr(ensemble_training, "_MAX_PARALLEL_NETWORKS", 1)
    sequential = fit_ensemble(backend)
    assert parallel.curves == sequential.curves
    np.testing.assert_equal(parallel.weights, sequential.weights)


def test_resumed_parallel_networks_are_bit_identical(backend, monkeypatch, tmp_path, branch_counts):
    monkeypatch.setattr(state, "_MAX_CHECKPOINT_TIME_FRACTION", 1e9)
    settings = {"members": 2, "epochs": 20}
    expected = fit_ensemble(backend, **settings)
    step_count, save = len(branch_counts), state.TrainingState.save

    def save_and_interrupt(state, *arguments):
        save(state, *arguments)
        if len(state.history.train_loss) == 2:  # the second network is an epoch behind
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(state.TrainingState, "save", save_and_interrupt)
        fit_ensemble(backend, checkpoint=tmp_path / "fit", **settings)
    branch_counts.clear()
    resumed = fit_ensemble(backend, checkpoint=tmp_path / "fit", **settings)
    assert len(branch_counts) < step_count and set(branch_counts) == {1, 2}
    np.testing.assert_equal(resumed.weights, expected.weights)


def test_parallel_networks_share_the_time_budget(backend, monkeypatch, branch_counts):
    # A clock that advances by one second for each launch of a graph.
    monkeypatch.setattr("time.perf_counter", lambda: len(branch_counts) + 1e-3)
    ensemble = fit_ensemble(backend, time_budget=20)
    assert len(ensemble.weights) == 5 and 18 <= len(branch_counts) <= 20
