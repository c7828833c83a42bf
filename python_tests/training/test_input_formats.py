"""DataLoaders, dict inputs, and a class target for each step."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, StackDataset, TensorDataset

import deepembed_ext as de

from .test_fit import assert_same_state, create_problem

SETTINGS = {"epochs": 2, "batch_size": 32, "shuffle": False, "schedule": "cosine", "lr": 0.01}


class Rows(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[index] for index in range(len(self.dataset)))


class DictNetwork(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, batch):
        return self.net(batch["cats"], batch["nums"])


@pytest.mark.parametrize("form", ["flat", "grouped", "dict inputs", "dict", "iterable"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_data_loader_equals_tensors(form, is_weighted):
    net, (cats, nums), target = create_problem(64)
    net_copy, target = deepcopy(net), target.abs()  # a valid target that is also valid as weights
    weights = torch.tensor([0.5, 1.5] * 32) if is_weighted else None
    labels = {"y": target, "w": weights} if is_weighted else {"y": target}
    dataset = {
        "flat": TensorDataset(cats, nums, *labels.values()),
        "grouped": StackDataset(TensorDataset(cats, nums), *labels.values()),
        "dict inputs": StackDataset(StackDataset(nums=nums, cats=cats), *labels.values()),
        "dict": StackDataset(nums=nums, cats=cats, **labels),
        "iterable": Rows(TensorDataset(cats, nums, *labels.values())),
    }[form]
    keys = {"target": "y", "weights": "w" if is_weighted else None} if form == "dict" else {}
    validation = (cats, nums), target, weights
    expected = de.fit(net, (cats, nums), target, weights=weights, validation=validation, **SETTINGS)
    loader, uneven_loader = DataLoader(dataset, 32), DataLoader(dataset, 27)
    actual = de.fit(net_copy, loader, validation=uneven_loader, **keys, **SETTINGS)
    assert actual.step_loss == expected.step_loss
    assert actual.validation_loss == pytest.approx(expected.validation_loss)
    assert_same_state(net, net_copy)
    torch.testing.assert_close(de.predict(net, uneven_loader), de.predict(net, (cats, nums)))


def test_a_data_loader_and_dicts_on_every_backend(backend):
    net, (cats, nums), target = create_problem(65)  # the last batch has one row
    net_copy, settings = deepcopy(net), {**SETTINGS, "schedule": "constant"}
    batches = [({"cats": cats[:32], "nums": nums[:32]}, target[:32])] + [
        ({"nums": nums[rows], "cats": cats[rows]}, target[rows])
        for rows in (slice(32, 64), slice(64, 65))
    ]
    expected = de.fit(net, (cats, nums), target, device=backend.device, **settings)
    actual = de.fit(net_copy, DataLoader(batches, None), device=backend.device, **settings)
    assert actual.step_loss == pytest.approx(expected.step_loss, rel=1e-5)


def test_predict_does_not_pass_labels_as_an_optional_input():
    net = de.DeepEmbeddedLSTM([5], 2, 4, out_features=3)  # its third input is `lengths`
    inputs = torch.randint(5, (8, 3, 1)), torch.randn(8, 3, 2)
    loader = DataLoader(TensorDataset(*inputs, torch.randint(1, 3, (8,))), 4)
    with pytest.raises(ValueError, match="group the inputs"):
        de.predict(net, loader)
    de.fit(net, loader, loss="cross_entropy", epochs=1)
    torch.testing.assert_close(de.predict(net, loader), de.predict(net, inputs))


def test_replay_matches_dict_inputs_by_key():
    class Difference(nn.Linear):
        def forward(self, left, right):
            return super().forward(left - right)

    net, (left, right, target) = Difference(1, 1), torch.randn(3, 8, 1)
    chunks = [({"left": left, "right": right}, target), ({"right": right, "left": left}, target)]
    history = de.fit(net, de.Stream(16, lambda _: chunks), lr=0, replay=True, shuffle=False)
    assert len(set(history.step_loss)) == 1


@pytest.mark.parametrize("is_one_argument", [False, True])
def test_dict_inputs_equal_a_tuple(is_one_argument):
    net, (cats, nums), target = create_problem(64, dropout=0.2)
    model = DictNetwork(deepcopy(net)) if is_one_argument else deepcopy(net)
    inputs, results = {"nums": nums.numpy(), "cats": cats}, []
    for module, data in ((net, (cats, nums)), (model, inputs)):
        torch.manual_seed(0)
        de.fit(module, data, target, validation=(data, target), replay=True, **SETTINGS)
        results.append([de.predict(module, data), de.sample(module, data, 3, seed=0)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_invalid_and_ambiguous_batches_raise_value_error():
    class Masked(nn.Linear):
        def forward(self, input, mask=None):
            return super().forward(input)

    net, (cats, nums), target = create_problem(8)
    with pytest.raises(ValueError, match=r"keys \['cat', 'nums'\]"):
        de.predict(net, {"cat": cats, "nums": nums})
    with pytest.raises(ValueError, match="among their keys"):
        de.fit(net, DataLoader(StackDataset(cats=cats, nums=nums, y=target), 4))
    with pytest.raises(ValueError, match="must not be arrays"):
        de.fit(net, DataLoader(TensorDataset(cats, nums), 4), target)
    with pytest.raises(ValueError, match="group the inputs"):
        de.fit(Masked(2, 1), DataLoader(TensorDataset(nums, target, target.abs()), 4))
    de.fit(Masked(2, 1), DataLoader(TensorDataset(nums, nums > 0, target.abs()), 4), epochs=1)


@pytest.mark.parametrize(
    ("step_count", "class_count", "form"),
    [
        (5, 3, "labels"),
        (3, 3, "labels"),
        (1, 3, "labels"),
        (5, 1, "labels"),
        (5, 3, "probabilities"),
        (5, 3, "classes first"),
    ],
)
def test_a_class_for_each_step_matches_torch(backend, step_count, class_count, form):
    if backend.runs_cuda_kernels and (step_count != 5 or form == "classes first"):
        pytest.skip("the other cases cover the kernel's arguments")
    inputs, weights = torch.randn(12, step_count, 4), torch.rand(12)
    labels, net = torch.randint(max(class_count, 2), (12, step_count)), nn.Linear(4, class_count)
    torch_module, expected = deepcopy(net), []
    optimizer = torch.optim.AdamW(torch_module.parameters(), 0.1, weight_decay=0)
    for _ in range(3):
        optimizer.zero_grad()
        logits = torch_module(inputs)
        logits = F.pad(logits, (1, 0)) if class_count == 1 else logits
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        expected.append((losses.view(12, -1).mean(1) * weights).sum() / weights.sum())
        expected[-1].backward()
        optimizer.step()
    if form == "classes first":
        net.register_forward_hook(lambda _, __, output: output.mT.contiguous())
    target = F.one_hot(labels, class_count).float() if form == "probabilities" else labels
    settings = {
        "loss": "cross_entropy",
        "epochs": 3,
        "lr": 0.1,
        "replay": not backend.runs_cuda_kernels,
    }
    validation = inputs, target, weights
    history = de.fit(
        net,
        inputs,
        target,
        weights=weights,
        validation=validation,
        device=backend.device,
        **settings,
    )
    expected = torch.stack(expected).tolist()
    assert history.step_loss == pytest.approx(expected, rel=1e-4)
    assert history.validation_loss[:2] == pytest.approx(expected[1:], rel=1e-4)


def test_step_labels_are_checked_against_the_class_axis():
    net, inputs = nn.Linear(4, 3), torch.randn(6, 5, 4)
    with pytest.raises(ValueError, match="labels 0 to 2"):
        de.fit(net, inputs, torch.full((6, 5), 3), loss="cross_entropy")
    with pytest.raises(ValueError, match="without the class axis"):
        de.fit(net, inputs, torch.zeros(6, 4), loss="cross_entropy")
