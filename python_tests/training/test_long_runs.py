"""Streams, averaging, time budgets, checkpoints and several processes."""

import subprocess
import sys
from copy import deepcopy

import pytest
import torch

import deepembed_ext as de
from deepembed_ext.training import state

from .test_fit import assert_same_state, create_problem

UNSHUFFLED_SETTINGS = {
    "epochs": 3,
    "batch_size": 32,
    "shuffle": False,
    "schedule": "cosine",
    "lr": 0.01,
}


@pytest.mark.parametrize("replay", [True, False])
def test_a_stream_matches_in_memory_training(replay):
    net, (cats, nums), target = create_problem()
    net_copy, weights = deepcopy(net), torch.tensor([0.5] * 128 + [1.5] * 128)

    def iterate_chunks(epoch):
        for indices in torch.arange(256).split(64):
            yield (cats[indices], nums[indices].numpy()), target[indices], weights[indices]

    de.fit(net, (cats, nums), target, weights=weights, **UNSHUFFLED_SETTINGS)
    de.fit(net_copy, de.Stream(256, iterate_chunks), replay=replay, **UNSHUFFLED_SETTINGS)
    assert_same_state(net, net_copy)
    with pytest.raises(ValueError, match="no rows"):
        de.fit(net, de.Stream(256, lambda epoch: []))


def test_the_average_of_every_step_is_their_mean():
    net = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(net.weight)
    settings = {"loss": lambda output, _: -output, "optimizer": torch.optim.SGD, "lr": 1.0}
    de.fit(net, torch.ones(8, 1), torch.ones(8), epochs=5, batch_size=1, average=1.0, **settings)
    assert net.weight.item() == pytest.approx(sum(range(4, 41, 4)) / 10)


def test_a_time_budget_speeds_the_schedule_up_and_ends_it(monkeypatch):
    fractions = []
    monkeypatch.setattr(state.TrainingState, "seconds", property(lambda _: len(fractions)))
    de.fit(
        *create_problem(),
        epochs=99,
        batch_size=32,
        max_seconds=10,
        schedule=lambda fraction: fractions.append(fraction) or 1,
    )
    assert fractions == pytest.approx([index / 10 for index in range(11)])


def test_each_epoch_trains_in_training_mode():
    net, inputs, target = create_problem()
    de.fit(net, inputs, target, epochs=3, replay=False, stop=lambda _: not net.head.eval())
    assert net.head[2].num_batches_tracked == 3


def test_stop_ends_training():
    assert (
        len(de.fit(*create_problem(), stop=lambda history: len(history.train_loss) == 2).train_loss)
        == 2
    )


@pytest.mark.parametrize("optimizer", [None, torch.optim.Adam])
def test_a_resumed_fit_is_bit_identical(optimizer, tmp_path, monkeypatch):
    monkeypatch.setattr(state, "_MAX_CHECKPOINT_TIME_FRACTION", 1e9)
    net, inputs, target = create_problem(dropout=0.2)
    settings = {**UNSHUFFLED_SETTINGS, "shuffle": True, "average": 0.3, "optimizer": optimizer}
    settings |= {"validation": (inputs, target), "checkpoint": tmp_path / "fit.pt"}
    net_copy = deepcopy(net)

    def raise_after_two_epochs(history):
        if len(history.train_loss) == 2:
            raise OSError

        return False

    torch.manual_seed(1)
    expected = de.fit(net, inputs, target, **{**settings, "checkpoint": None})
    torch.manual_seed(1)
    with pytest.raises(OSError):
        de.fit(net_copy, inputs, target, stop=raise_after_two_epochs, **settings)
    with pytest.raises(ValueError, match="with other epochs"):
        de.fit(net_copy, inputs, target, **{**settings, "epochs": 4})
    assert de.fit(net_copy, inputs, target, **settings).step_loss == expected.step_loss
    assert_same_state(net, net_copy)


WORKER_SCRIPT = """
import sys, torch, deepembed_ext as de
rank, directory = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
net, inputs, target, settings = torch.load(f"{directory}/problem", weights_only=False)
net.projection.bias.data += rank
de.fit(net, [input[rank::2] for input in inputs], target[rank::2], distributed=True, **settings)
torch.save(net.state_dict(), f"{directory}/{rank}")
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_two_processes_equal_one_with_twice_the_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    _, inputs, target = create_problem()
    net = de.DeepEmbeddedDNN([6, 3], 2, 16, layers=0, dropout=0.0)
    torch.save((net, inputs, target, UNSHUFFLED_SETTINGS), tmp_path / "problem")
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER_SCRIPT, rank, tmp_path]) for rank in "01"
    ]
    assert [worker.wait(300) for worker in workers] == [0, 0]
    de.fit(net, inputs, target, **{**UNSHUFFLED_SETTINGS, "batch_size": 64})
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / rank), net.state_dict())
