import pickle
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import deepembed_ext as de

from ..helpers import assert_matches_torch, randomize_norms
from .cases import build_case, compute_loss, count_kernel_calls, each_model, run_training_pass


def make_block(input_width, output_width):
    return nn.Linear(input_width, output_width), nn.ReLU(inplace=True), nn.BatchNorm1d(output_width)


class Model(nn.Module):
    """A typical user model, which mixes fusable layers with others."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 6, batch_first=True, bidirectional=True)
        self.stack = nn.ModuleList([nn.GRU(12, 5, batch_first=True)])
        self.head = nn.Sequential(
            nn.Tanh(), *make_block(5, 8), nn.GELU(), *make_block(8, 4), nn.Linear(4, 2)
        )
        self.gate = nn.Sequential(nn.Linear(2, 2), nn.Sigmoid())

    def forward(self, input):
        self.lstm.flatten_parameters()
        return self.gate(self.head(self.stack[0](self.lstm(input)[0])[0][:, -1]))


def get_module_classes(model):
    return {name: type(module) for name, module in model.named_modules()}


def test_only_classes_change_and_unfuse_restores_them():
    model = Model()
    before, tensors = get_module_classes(model), model.state_dict(keep_vars=True)
    fused_classes = {"lstm": de.nn.LSTM, "stack.0": de.nn.GRU, "head": de.nn.Sequential}
    for convert, expected in [(de.fuse, before | fused_classes)] * 2 + [(de.unfuse, before)] * 2:
        assert convert(model) is model and get_module_classes(model) == expected
        after = model.state_dict(keep_vars=True)
        assert list(after) == list(tensors) and all(after[key] is tensors[key] for key in after)
        assert all(isinstance(model.get_submodule(name), before[name]) for name in before)


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_a_fused_model_matches_the_original(backend, training):
    torch_module = randomize_norms(Model()).train(training)
    assert_matches_torch(
        backend, de.fuse(deepcopy(torch_module)), torch.randn(40, 4, 3), torch_module=torch_module
    )


def test_an_existing_optimizer_keeps_working():
    def train_model(model, conversions):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for convert in conversions:
            optimizer.zero_grad()
            compute_loss(convert(model)(input)).backward()
            optimizer.step()
        return model.state_dict()

    model, input = Model(), torch.randn(40, 4, 3)
    expected = train_model(deepcopy(model), [de.unfuse] * 4)
    assert_close(train_model(model, [de.unfuse, de.fuse, de.fuse, de.unfuse]), expected)


class DoubledGRU(nn.GRU):
    def forward(self, input):
        return super().forward(2 * input)


class CustomCell(nn.GRUCell):
    pass


def test_verbose_output_states_what_each_module_runs(capsys):
    model = nn.ModuleDict(
        {
            "unmodified": nn.LSTM(2, 2),
            "subclass": DoubledGRU(2, 2),
            "cell_subclass": CustomCell(2, 2),
            "projected": nn.LSTM(2, 3, proj_size=2),
            "float64": nn.GRU(2, 2).double(),
            "meta": nn.GRU(2, 2, device="meta"),
            "wide_lstm": nn.LSTM(2, 385),
            "wide_gru": nn.GRU(2, 200),
            "cell": nn.LSTMCell(2, 2),
            "table": nn.Embedding(2, 2),
            "bounded_table": nn.Embedding(2, 2, max_norm=1),
            "max_bag": nn.EmbeddingBag(2, 2, mode="max"),
            "tables": de.nn.MultiEmbedding([2]),
            "elman": nn.RNN(2, 2),
            "hooked": nn.GRU(2, 2),
            "patched": nn.GRU(2, 2),
            "head": nn.Sequential(*make_block(2, 2)),
            "reordered": nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.ReLU()),
            "no_linear": nn.Sequential(nn.BatchNorm1d(2), nn.ReLU()),
            "short": nn.Sequential(nn.Linear(2, 2), nn.ReLU()),
            "unrelated": nn.Sequential(nn.Linear(2, 2)),
            "already_fused": de.nn.GRU(2, 2),
        }
    )
    model["hooked"].register_full_backward_hook(lambda *_: None)
    model["patched"].forward = lambda input: input
    before = get_module_classes(model)
    de.fuse(deepcopy(model))
    assert not capsys.readouterr().out
    de.fuse(model, verbose=True)
    lines = capsys.readouterr().out.splitlines()
    assert lines == [
        "unmodified: LSTM fused",
        "subclass: DoubledGRU fused",
        "cell_subclass: CustomCell skipped: a subclass",
        "projected: LSTM skipped: no kernel covers proj_size",
        "float64: GRU converted, but runs PyTorch's op: no kernel covers torch.float64",
        "meta: GRU converted, but runs PyTorch's op: no kernel covers the device meta",
        "wide_lstm: LSTM converted, but runs PyTorch's op: it is faster at hidden_size=385",
        "wide_gru: GRU fused at the input sizes where that is faster",
        "cell: LSTMCell fused at the input sizes where that is faster",
        "table: Embedding fused at the input sizes where that is faster",
        "bounded_table: Embedding converted, but runs PyTorch's op: no kernel covers max_norm",
        "max_bag: EmbeddingBag converted, but runs PyTorch's op: no kernel covers mode='max'",
        "elman: RNN skipped: no kernel covers nn.RNN",
        "hooked: GRU skipped: hooks or a replaced forward",
        "patched: GRU skipped: hooks or a replaced forward",
        "head: Sequential fused on 2-D input, at the sizes where that is faster",
        "reordered: Sequential fused on 2-D input, at the sizes where that is faster",
        "no_linear: Sequential skipped: no unmodified Linear next to a BatchNorm1d "
        "or a supported activation",
        "short: Sequential skipped: too few layers to gain from fusing",
    ]
    after = get_module_classes(model)
    assert {name for name in before if after[name] is not before[name]} == {
        line.split(":")[0] for line in lines if "skipped" not in line
    }


@pytest.mark.parametrize(
    ("layer_class", "hidden_size", "step_count", "runs_kernel"),
    [
        (nn.LSTM, 384, 1, True),
        (nn.LSTM, 385, 8, False),
        (nn.GRU, 64, 1, True),
        (nn.GRU, 200, 1, False),
        (nn.GRU, 200, 8, True),
    ],
)
def test_a_wide_layer_runs_the_faster_op(layer_class, hidden_size, step_count, runs_kernel):
    layer, inputs = layer_class(2, hidden_size), [torch.randn(step_count, 2, 2)]
    with count_kernel_calls() as call_counts:
        actual = run_training_pass(de.fuse(deepcopy(layer)), inputs)
    assert call_counts["recurrent_forward"] == runs_kernel
    assert_close(actual, run_training_pass(layer, inputs))


def test_fused_tables_match_the_originals_and_can_be_wrapped():
    tables = nn.ModuleList([nn.Embedding(50, 3, padding_idx=0), nn.EmbeddingBag(50, 3)])
    fused, inputs = de.fuse(deepcopy(tables)), [torch.randint(50, (600, 7))]
    with count_kernel_calls() as call_counts:
        for actual, expected in zip(fused, tables, strict=True):
            assert_close(run_training_pass(actual, inputs), run_training_pass(expected, inputs))
    assert call_counts["embedding_forward"] == call_counts["embedding_bag_forward"] == 1
    assert_close(
        de.nn.MultiEmbedding.from_torch(fused[:1])(inputs[0][..., None]), tables[0](*inputs)
    )
    assert get_module_classes(de.unfuse(fused)) == get_module_classes(tables)


@pytest.mark.parametrize("is_nested", [False, True], ids=["root", "nested"])
def test_from_torch_shares_checkpoints_with_the_module_list(is_nested):
    def make_tables():
        return nn.ModuleList([nn.Embedding(5, 2), nn.Embedding(7, 3)])

    def nest(module):
        return nn.ModuleDict({"embeddings": module}) if is_nested else module

    tables, cats = make_tables(), torch.tensor([[4, 6], [0, 1]])
    wrapper = pickle.loads(pickle.dumps(de.nn.MultiEmbedding.from_torch(make_tables())))
    nest(wrapper).load_state_dict(nest(tables).state_dict())
    assert_close(nest(wrapper).state_dict(), nest(tables).state_dict())
    assert dict(wrapper.named_parameters()).keys() == dict(tables.named_parameters()).keys()
    assert_close(wrapper(cats), torch.cat([tables[0](cats[:, 0]), tables[1](cats[:, 1])], 1))

    constructed = de.nn.MultiEmbedding([5, 7], [2, 3])
    nest(wrapper).load_state_dict(nest(constructed).state_dict())
    assert_close(wrapper(cats), constructed(cats))
    assert wrapper.dims == [2, 3] and len(wrapper.tables) == 2


def test_a_hooked_layer_inside_a_fused_sequential_still_runs():
    torch_module = nn.Sequential(*make_block(3, 4), *make_block(4, 5))
    torch_module[3].register_forward_hook(lambda module, inputs, output: -output)
    fused, inputs = de.fuse(deepcopy(torch_module)), [torch.randn(20, 3)]
    assert type(fused) is de.nn.Sequential
    assert_close(run_training_pass(fused, inputs), run_training_pass(torch_module, inputs))


def test_a_block_may_be_used_twice():
    torch_module, inputs = nn.Sequential(*make_block(4, 4) * 2), [torch.randn(20, 4)]
    assert_close(
        run_training_pass(de.fuse(deepcopy(torch_module)), inputs),
        run_training_pass(torch_module, inputs),
    )


def test_three_dimensional_input_runs_the_torch_layers():
    torch_module, inputs = nn.Sequential(*make_block(3, 4)), [torch.randn(6, 4, 3)]
    assert_close(
        run_training_pass(de.fuse(deepcopy(torch_module)), inputs),
        run_training_pass(torch_module, inputs),
    )


@each_model
def test_unfuse_then_fuse_preserves_results(make_case):
    module, inputs = build_case(make_case, "cpu", 0.3)
    unfused_module = de.unfuse(deepcopy(module))
    assert not {de.nn.LSTM, de.nn.GRU, de.nn.MultiEmbedding, de.nn.BatchNormHead} & {
        *get_module_classes(unfused_module).values()
    }
    assert_close(
        run_training_pass(de.fuse(unfused_module), inputs),
        run_training_pass(module, inputs),
        rtol=0,
        atol=0,
    )


def test_a_relu_lstm_stays_fused():
    layer = de.nn.LSTM(2, 2, activation="relu")
    assert type(de.unfuse(layer)) is de.nn.LSTM
