from copy import deepcopy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import deepembed_ext as de
from deepembed_ext.fusion import make_unfused_copy
from deepembed_ext.training.optimizers import AdamW

from ..helpers import make_random_cats


def create_problem(row_count=256, output_count=1, dropout=0.0):
    cats, nums = make_random_cats([6, 3], row_count), torch.randn(row_count, 2)
    target = cats[:, 0] / 3 - nums[:, 0] + 0.1 * torch.randn(row_count)
    return de.DeepEmbeddedDNN([6, 3], 2, 16, 1, output_count, dropout), (cats, nums), target


def assert_same_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_losses_match_a_torch_loop_at_every_step(backend):
    net, (cats, nums), target = create_problem()
    torch_module, expected = make_unfused_copy(net), []
    optimizer = torch.optim.AdamW(torch_module.parameters(), 3e-3, weight_decay=0.1)
    for indices in torch.arange(256).split(64) * 5:
        optimizer.zero_grad()
        expected.append(
            F.mse_loss(torch_module(cats[indices], nums[indices])[:, 0], target[indices])
        )
        expected[-1].backward()
        optimizer.step()
    settings = {"epochs": 5, "batch_size": 64, "lr": 3e-3, "weight_decay": 0.1, "shuffle": False}
    history = de.fit(net, (cats, nums), target, device=backend.device, **settings)
    assert history.step_loss == pytest.approx(torch.stack(expected).tolist(), rel=1e-4)
    assert not net.training


@pytest.mark.parametrize("size", [1, 17, 40_001])
def test_adam_kernel_equals_torch(backend, size):
    if backend.runs_cuda_kernels:
        pytest.skip("a CPU-only op")
    parameters = [torch.randn(size), torch.randn(3, 5)]
    torch_parameters = [parameter.double() for parameter in parameters]
    optimizers = (
        AdamW(parameters, 0.01, 0.2),
        torch.optim.AdamW(torch_parameters, 0.01, weight_decay=0.2),
    )
    for step in range(6):
        for index in range(2):
            parameters[index].grad = (
                None if (step, index) == (2, 0) else torch.randn_like(parameters[index])
            )
            torch_parameters[index].grad = (
                None if parameters[index].grad is None else parameters[index].grad.double()
            )
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(parameters, [parameter.float() for parameter in torch_parameters])


@pytest.mark.parametrize("width", [3, 37, 5000])
def test_a_large_table_trains_as_if_its_gradient_were_dense(width):
    cardinality = 2**20 // width
    net = de.DeepEmbeddedDNN([5, cardinality], 1, 8, dims=[2, width])
    cats = torch.stack(
        [torch.randint(5, (40,)), torch.randint(9, (40,)) * (cardinality - 1) // 8], 1
    )
    inputs, target, net_copy = (cats, torch.randn(40, 1)), torch.randn(40), deepcopy(net)
    sparse_grad_flags = []
    step = AdamW.step

    def record_step(optimizer, closure):
        loss = step(optimizer, closure)
        sparse_grad_flags.append(any(p.grad.is_sparse for p in optimizer.param_groups[0]["params"]))
        return loss

    for model, optimizer in ((net, None), (net_copy, torch.optim.AdamW)):
        torch.manual_seed(1)
        settings = {"epochs": 2, "batch_size": 20, "weight_decay": 0.1, "optimizer": optimizer}
        with mock.patch.object(AdamW, "step", record_step):
            de.fit(model, inputs, target, **settings)
    assert sparse_grad_flags == [True] * 4
    torch.testing.assert_close(net.embedding.state_dict(), net_copy.embedding.state_dict())
    net(*inputs).sum().backward()
    assert not net.embedding.tables[1].weight.grad.is_sparse


@pytest.mark.parametrize("loss", ["mse", "mae", "huber", "cross_entropy", "quantile"])
@pytest.mark.parametrize("is_series", [False, True])
def test_replay_is_bit_identical(loss, is_series):
    net, inputs, target = create_problem(150, dropout=0.2)
    if is_series:
        net = de.DeepEmbeddedLSTM([6, 3], 2, 8, lstm_layers=2)
        inputs, target = [de.Windows(x, 4) for x in inputs], target[3:]
    settings = {"loss": loss, "weights": torch.rand(len(target)), "epochs": 2, "batch_size": 32}
    settings |= {"quantiles": [0.3] if loss == "quantile" else None, "schedule": "one_cycle"}
    net_copy, losses = deepcopy(net), []
    for model, replay in ((net, None), (net_copy, False)):
        torch.manual_seed(1)
        losses.append(de.fit(model, inputs, target.sigmoid(), replay=replay, **settings).step_loss)
    assert losses[0] == losses[1]
    assert_same_state(net, net_copy)


@pytest.mark.parametrize("site", ["module", "parameter", "loss"])
def test_hooks_and_custom_losses_run_on_every_step(site):
    net, inputs, target = create_problem()
    calls, loss = [], "mse"
    if site == "module":
        net.head.register_forward_hook(lambda *_: calls.append(1))
    elif site == "parameter":
        net.projection.weight.register_hook(lambda _: calls.append(1))
    else:
        loss = lambda *pair: calls.append(1) or F.mse_loss(*pair)  # noqa: E731
    de.fit(net, inputs, target, loss=loss, epochs=2, batch_size=64)
    assert len(calls) == 8


def create_constant_net(output_count):
    net = nn.Linear(1, output_count)
    return net, torch.zeros(1000, 1)


@pytest.mark.parametrize(
    ("loss", "options", "expected"),
    [
        ("mse", {}, [1 / 3]),
        ("mae", {}, [1 / 4]),
        ("huber", {}, [1 / 3]),
        ("quantile", {"quantiles": [0.1, 0.9]}, [0.01, 0.81]),
        ("mse", {"weights": torch.linspace(0, 1, 1000)}, [1 / 2]),
        (lambda y, t: (y - 2 * t) ** 2, {"weights": torch.linspace(0, 1, 1000)}, [1.0]),
        (nn.MSELoss(), {}, [1 / 3]),
    ],
)
def test_each_loss_converges_to_its_minimizer(loss, options, expected):
    net, zeros = create_constant_net(len(expected))
    target = torch.linspace(0, 1, 1000) ** 2
    de.fit(net, zeros, target, loss=loss, lr=0.05, epochs=60, schedule="cosine", **options)
    assert net.bias.tolist() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("output_count", [1, 2])
def test_cross_entropy_finds_the_base_rate(output_count):
    net, zeros = create_constant_net(output_count)
    labels = (torch.arange(1000) < 200).numpy()
    de.fit(net, zeros, labels, loss="cross_entropy", lr=0.1, epochs=40, schedule="cosine")
    rate = net.bias.sigmoid() if output_count == 1 else net.bias.softmax(0)[1]
    assert rate.item() == pytest.approx(0.2, abs=0.01)


@pytest.mark.parametrize(
    "optimizer_class",
    [
        torch.optim.SGD,
        torch.optim.RMSprop,
        partial(torch.optim.LBFGS, line_search_fn="strong_wolfe"),
    ],
)
@pytest.mark.parametrize("as_instance", [False, True])
def test_any_torch_optimizer(optimizer_class, as_instance):
    net, inputs, target = create_problem()
    settings = (
        {"optimizer": optimizer_class(net.parameters(), 0.02)}
        if as_instance
        else {"optimizer": optimizer_class, "lr": 0.02}
    )
    history = de.fit(net, inputs, target, epochs=20, batch_size=128, schedule="cosine", **settings)
    assert history.train_loss[-1] < 0.6 * history.train_loss[0]
    assert not as_instance or settings["optimizer"].param_groups[0]["lr"] == 0.02


def test_schedule_gets_the_completed_fraction_and_scales_the_rate():
    net, inputs, target = create_problem()
    initial_state, fractions = deepcopy(list(net.parameters())), []
    de.fit(
        net, inputs, target, epochs=2, batch_size=128, schedule=lambda x: fractions.append(x) or 0
    )
    assert fractions == [0, 0.25, 0.5, 0.75]
    assert all(map(torch.equal, initial_state, net.parameters()))


@pytest.mark.parametrize("patience", [None, 2])
def test_the_best_epoch_is_restored(patience):
    net, inputs, target = create_problem()
    history = de.fit(net, inputs, target, validation=(inputs, -target), patience=patience, lr=0.01)
    assert history.best_epoch == history.validation_loss.index(min(history.validation_loss)) < 5
    assert len(history.train_loss) == (history.best_epoch + 3 if patience else 10)
    restored_loss = F.mse_loss(de.predict(net, inputs)[:, 0], -target).item()
    assert restored_loss == pytest.approx(min(history.validation_loss))


def test_a_nan_raises_an_error_that_names_its_source_and_restores_the_state():
    net, (cats, nums), target = create_problem()
    initial_state, nums[100, 1] = deepcopy(net), torch.nan
    with pytest.raises(FloatingPointError, match="NaN or infinity is in input 1"):
        de.fit(net, (cats, nums), target)
    assert_same_state(net, initial_state)


@pytest.mark.parametrize(("row_count", "batch_size"), [(65, 64), (3, 2), (2, 64), (100, 64)])
def test_every_row_is_used_once_and_no_batch_has_a_single_row(row_count, batch_size):
    net, batches = nn.Linear(1, 1), []
    net.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0].flatten()))
    de.fit(
        net,
        torch.arange(float(row_count))[:, None],
        torch.zeros(row_count),
        epochs=1,
        batch_size=batch_size,
    )
    assert (
        sorted(torch.cat(batches).tolist()) == list(range(row_count)) and min(map(len, batches)) > 1
    )


def test_numpy_float64_equals_tensors():
    net, inputs, target = create_problem()
    net_copy = deepcopy(net)
    de.fit(net, inputs, target, shuffle=False)
    de.fit(
        net_copy, (inputs[0].numpy(), inputs[1].double().numpy()), target.tolist(), shuffle=False
    )
    assert_same_state(net, net_copy)


def test_sparse_tables_train():
    net = nn.Sequential(de.nn.MultiEmbedding([6, 3], sparse=[True, False]), nn.Linear(4, 1))
    cats = make_random_cats([6, 3], 256)
    history = de.fit(net, cats, cats[:, 0] % 2, lr=0.1, epochs=40)
    assert history.train_loss[-1] < 0.01


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": torch.zeros(255)}, "same row count"),
        ({"target": torch.zeros(256, 2)}, "target has"),
        ({"loss": "l3"}, "loss must be"),
        ({"loss": "quantile"}, "quantiles="),
        ({"loss": "quantile", "quantiles": [0.1, 0.9]}, "2 outputs"),
        ({"loss": "cross_entropy"}, "from 0 to 1"),
        ({"weights": -torch.ones(256)}, "not negative"),
        ({"weights": torch.ones(256), "loss": F.mse_loss}, "each row"),
        ({"patience": 2}, "needs validation"),
        ({"validation": 0.1}, "validation must be"),
        ({"epochs": 0}, "epochs"),
        ({"lr": -1.0}, "negative"),
        ({"schedule": "linear"}, "schedule"),
    ],
)
def test_invalid_settings_raise_value_error_and_preserve_the_state(change, message):
    net, inputs, target = create_problem()
    initial_state = deepcopy(net)
    with pytest.raises(ValueError, match=message):
        de.fit(net, inputs, **{"target": target} | change)
    assert_same_state(net, initial_state)


def test_progress_bar_is_shown_only_on_request(capsys):
    de.fit(*create_problem(), epochs=2)
    assert capsys.readouterr() == ("", "")
    de.fit(*create_problem(), epochs=2, progress=True)
    assert "512/512" in capsys.readouterr().err


def test_a_last_update_that_gives_nan_weights_is_reverted():
    net, zeros = create_constant_net(1)
    initial_state = deepcopy(net)
    with pytest.raises(FloatingPointError, match="weights became NaN"):
        de.fit(net, zeros[:8], zeros[:8], loss=lambda y, _: (y * 0).sqrt(), epochs=1)
    assert_same_state(net, initial_state)


def test_an_interrupt_preserves_the_completed_steps():
    def schedule(fraction):
        if fraction > 0.5:
            raise KeyboardInterrupt
        return 1.0

    net, inputs, target = create_problem()
    with pytest.raises(KeyboardInterrupt):
        de.fit(net, inputs, target, epochs=1, batch_size=64, schedule=schedule)
    assert net.head[2].num_batches_tracked == 3


@pytest.mark.parametrize("has_validation", [False, True])
def test_autocast_around_fit_uses_the_updated_weights(has_validation):
    net, zeros = create_constant_net(1)
    data = zeros, zeros + 3
    settings = {"lr": 0.2, "epochs": 30, "validation": data if has_validation else None}
    with torch.autocast("cpu"):
        de.fit(net, *data, schedule="cosine", **settings)
    assert net.bias.item() == pytest.approx(3, abs=0.05)


def test_trains_under_anomaly_detection():
    with torch.autograd.set_detect_anomaly(True):
        history = de.fit(*create_problem(), lr=0.01)
    assert history.train_loss[-1] < history.train_loss[0]


@pytest.mark.parametrize("name", ["epochs", "batch_size", "patience"])
def test_counts_must_be_integers(name):
    net, inputs, target = create_problem(20)
    with pytest.raises(ValueError, match=f"{name} must be an integer"):
        de.fit(net, inputs, target, validation=(inputs, target), **{name: 2.5})
