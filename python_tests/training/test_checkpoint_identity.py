"""A checkpoint resumes only the fit that wrote it."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, StackDataset, Subset, SubsetRandomSampler, TensorDataset

import deepembed_ext as de
from deepembed_ext.training import state

from .test_fit import assert_same_state
from .test_input_formats import Rows

X, Y = torch.randn(2, 40, 1, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(state, "_MAX_CHECKPOINT_TIME_FRACTION", 1e9)


def make_loader(dataset):
    return DataLoader(dataset, 8, shuffle=True, generator=torch.Generator().manual_seed(0))


DATA_FORMS = {
    "tensors": lambda y: {"inputs": X, "target": y},
    "dict": lambda y: {"inputs": {"input": y.numpy()}, "target": X},
    "windows": lambda y: {"inputs": de.Windows(y[:, 0], 1), "target": X},
    "weights": lambda y: {"inputs": X, "target": Y, "weights": y[:, 0].abs()},
    "validation": lambda y: {"inputs": X, "target": Y, "validation": (X, y)},
    "stream": lambda y: {
        "inputs": de.Stream(40, lambda _: zip(X.split(8), y.split(8), strict=True))
    },
    "loader": lambda y: {"inputs": make_loader(Subset(TensorDataset(X, y), range(40)))},
    "custom dataset": lambda y: {"inputs": make_loader(StackDataset(X, y.numpy()))},
    "iterable": lambda y: {"inputs": DataLoader(Rows(TensorDataset(X, y)), 8)},
    "validation loader": lambda y: {
        "inputs": DataLoader(TensorDataset(X, Y), 8, shuffle=True),
        "validation": DataLoader(Rows(TensorDataset(X, y)), 13),
    },
}


def interrupt_second_epoch(history):
    if len(history.train_loss) == 2:
        raise InterruptedError
    return False


@pytest.mark.parametrize("form", DATA_FORMS)
def test_only_the_same_data_resumes(form):
    net, make_data, changed = nn.Linear(1, 1), DATA_FORMS[form], Y.clone()
    net_copy, settings = deepcopy(net), {"epochs": 3, "batch_size": 8, "checkpoint": "fit.pt"}
    changed[-1] += 1
    torch.manual_seed(1)
    expected = de.fit(net, **make_data(Y), **{**settings, "checkpoint": None})
    torch.manual_seed(1)
    with pytest.raises(InterruptedError):
        de.fit(net_copy, **make_data(Y), stop=interrupt_second_epoch, **settings)
    for _ in ("interrupted", "finished"):
        with pytest.raises(ValueError, match=r"fit\.pt .* other data"):
            de.fit(net_copy, **make_data(changed), **settings)
        assert de.fit(net_copy, **make_data(Y.clone()), **settings).step_loss == expected.step_loss
        assert_same_state(net, net_copy)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("loss", "mse", "mae"),
        ("loss", lambda y, t: (y - t) ** 2, lambda y, t: (y - t) ** 4),
        ("loss", nn.HuberLoss(delta=1.0), nn.HuberLoss(delta=2.0)),
        ("weight_decay", 0.0, 0.1),
        ("schedule", "constant", "cosine"),
        ("optimizer", torch.optim.Adam, torch.optim.RMSprop),
        ("validation", None, (X, Y)),
        ("net", *(nn.Sequential(nn.Dropout(rate), nn.Linear(1, 1)) for rate in (0.1, 0.2))),
        (
            "inputs",
            *(
                DataLoader(TensorDataset(X, Y), 8, sampler=SubsetRandomSampler(indices))
                for indices in (range(20), range(20, 40))
            ),
        ),
    ],
)
def test_other_settings_do_not_resume(name, first, second):
    arguments = {"net": nn.Linear(1, 1), "inputs": X, "epochs": 1, "checkpoint": "fit.pt"}
    arguments["target"] = None if name == "inputs" else Y
    assert (
        de.fit(**arguments | {name: first}).step_loss
        == de.fit(**arguments | {name: first}).step_loss
    )
    with pytest.raises(ValueError, match=r"fit\.pt .* with other"):
        de.fit(**arguments | {name: second})


def test_random_data_resumes_only_an_interrupted_fit():
    rng, net, settings = np.random.default_rng(0), nn.Linear(1, 1), {"checkpoint": "fit.pt"}
    stream = de.Stream(40, lambda _: [(rng.normal(size=(40, 1)), Y)])
    with pytest.raises(InterruptedError):
        de.fit(net, stream, stop=interrupt_second_epoch, **settings)
    assert len(de.fit(net, stream, **settings).train_loss) == 10
    with pytest.raises(ValueError, match="differs on each read"):
        de.fit(net, stream, **settings)


def test_checkpoint_of_other_data_is_not_resumed():
    x = torch.randn(1024, 3, generator=torch.Generator().manual_seed(0))
    de.fit(de.DeepEmbeddedDNN([], 3), (None, x), x[:, 0], epochs=10, lr=1e-2, checkpoint="fit.pt")
    net = de.DeepEmbeddedDNN([], 3)
    try:
        de.fit(net, (None, x), -x[:, 0], epochs=10, lr=1e-2, checkpoint="fit.pt")
    except ValueError as error:
        assert "fit.pt" in str(error)
    else:
        assert ((de.predict(net, (None, x))[:, 0] + x[:, 0]) ** 2).mean() < 0.5
