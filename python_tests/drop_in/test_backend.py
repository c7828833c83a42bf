"""`torch.compile(backend="deepembed")`: which ops its graphs run, and that they match eager."""

import tomllib
from contextlib import nullcontext
from copy import deepcopy
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import deepembed_ext as de
from deepembed_ext import reference
from deepembed_ext.compiler import compile_graph
from deepembed_ext.ops.recurrent_dispatch import force_kernels

from ..helpers import SEED, fix_dropout_seed, make_random_cats, randomize_norms
from .cases import count_kernel_calls, each_device, run_training_pass

CARDINALITIES = [5, 9, 3, 7]


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


class FunctionModel(nn.Module):
    """Calls `function(self, *inputs)`. The keyword arguments are its submodules."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def compile_copy(model, **options):
    model_copy = deepcopy(model)
    return model_copy, torch.compile(model_copy, backend="deepembed", fullgraph=True, **options)


def assert_matches_eager(model, inputs, compiled_pair=None, **tolerances):
    """Returns the number of calls of each op in one pass of the compiled model."""
    model_copy, compiled = compiled_pair or compile_copy(model)
    for context in (nullcontext(), count_kernel_calls()):  # the first pass traces
        with context as call_counts:
            actual = run_training_pass(model_copy, deepcopy(inputs), compiled)
        results = actual, run_training_pass(model, deepcopy(inputs))
        # Equal sparse gradients may differ in whether their rows are coalesced.
        assert_close(*tree_map_only(torch.Tensor, torch.Tensor.to_dense, results), **tolerances)
    return call_counts


def make_tables(widths=(4, 4, 4, 4)):
    return nn.ModuleList(map(nn.Embedding, CARDINALITIES, widths))


def embed_columns(model, cats):
    return [table(cats[..., index]) for index, table in enumerate(model.tables)]


def embed_slices(model, cats):
    return [table(cats[:, index : index + 1]) for index, table in enumerate(model.tables)]


def reuse_one_lookup(model, cats, nums):
    embeddings = embed_columns(model, cats)
    return torch.cat(embeddings, 1).mul_(2), embeddings[1]


def modify_one_lookup(model, cats, nums):
    embeddings = embed_columns(model, cats)
    embeddings[1].mul_(2)
    return torch.cat(embeddings, 1)


def modify_indices_before_cat(model, cats, nums):
    with torch.no_grad():
        embeddings = embed_columns(model, cats)
        cats[:, 1].zero_()
        output = torch.cat(embeddings, 1)
    return output * nums[:, :1]


def modify_table_before_cat(model, cats, nums):
    embeddings = embed_columns(model, cats)
    model.tables[0].weight.detach().add_(1)
    return torch.cat(embeddings, 1)


def enable_grad_before_cat(model, cats, nums):
    with torch.no_grad():
        embeddings = embed_columns(model, cats)
    return torch.cat([*embeddings, nums], 1)


def modify_nums_before_cat(model, cats, nums):
    embeddings, nums = torch.cat(embed_columns(model, cats), 1), nums.exp()
    return torch.cat([embeddings, nums.clone().mul_(2)], 1)


# A forward function, and the number of calls of the op.
LOOKUP_CASES = {
    "cat with nums": (lambda m, cats, nums: torch.cat([*embed_columns(m, cats), nums], 1), 1),
    "nums first": (lambda m, cats, nums: torch.cat([nums, *embed_columns(m, cats)], dim=-1), 1),
    "double nums": (
        lambda m, cats, nums: torch.cat([*embed_columns(m, cats), nums.double()], 1),
        1,
    ),
    "reversed": (lambda m, cats, nums: torch.cat(embed_columns(m, cats)[::-1], 1), 1),
    "extra columns": (
        lambda m, cats, nums: torch.cat(embed_columns(m, cats.repeat(1, 2)[:, None]), 2),
        1,
    ),
    "unbind": (
        lambda m, cats, nums: torch.cat([m.tables[i](x) for i, x in enumerate(cats.unbind(1))], 1),
        1,
    ),
    "rows": (
        lambda m, cats, nums: torch.cat([t(cats[i, :] % 3) for i, t in enumerate(m.tables)], 1),
        1,
    ),
    "stack": (lambda m, cats, nums: torch.stack(embed_columns(m, cats), 1).mul_(2), 1),
    "unsqueeze": (
        lambda m, cats, nums: torch.cat([x.unsqueeze(1) for x in embed_columns(m, cats)], 1),
        1,
    ),
    "slices": (lambda m, cats, nums: torch.cat(embed_slices(m, cats), 1), 1),
    "unequal slices": (
        lambda m, cats, nums: torch.cat([*embed_slices(m, cats), m.tables[1](cats[:, :2])], 1),
        0,
    ),
    "stack on the last axis": (lambda m, cats, nums: torch.stack(embed_columns(m, cats), 2), 0),
    "cat of batches": (lambda m, cats, nums: torch.cat(embed_columns(m, cats)), 0),
    "shared table": (lambda m, cats, nums: m.tables[1](cats.repeat(100, 1)).view(-1, 16), 1),
    "few indices": (lambda m, cats, nums: m.tables[1](cats), 0),
    "repeated operands": (lambda m, cats, nums: torch.cat(embed_columns(m, cats) * 2, 1), 0),
    "reused lookup": (reuse_one_lookup, 0),
    "modified lookup": (modify_one_lookup, 0),
    "modified indices": (modify_indices_before_cat, 0),
    "modified table": (modify_table_before_cat, 0),
    "grad mode": (enable_grad_before_cat, 0),
    "modified nums": (modify_nums_before_cat, 1),
}


def make_tabular_inputs(batch_size=12, device="cpu"):
    cats = make_random_cats(CARDINALITIES, batch_size)
    return [cats.to(device), torch.randn(batch_size, 3, device=device)]


@each_device
@pytest.mark.parametrize(("function", "call_count"), LOOKUP_CASES.values(), ids=LOOKUP_CASES)
def test_lookups(device, function, call_count):
    model = FunctionModel(function, tables=make_tables()).to(device)
    inputs = make_tabular_inputs(device=device)
    call_counts = assert_matches_eager(model, inputs, rtol=1e-4, atol=1e-5)
    assert call_counts["embedding_forward"] == call_count


@pytest.mark.parametrize(
    ("options", "call_count"),
    [
        ({"padding_idx": 1}, 1),
        ({"_freeze": True}, 1),
        ({"max_norm": 0.5}, 0),
        ({"scale_grad_by_freq": True}, 0),
        ({"dtype": torch.float64}, 0),
    ],
    ids=str,
)
def test_table_options(options, call_count):
    model = FunctionModel(LOOKUP_CASES["cat with nums"][0], tables=make_tables([1, 2, 3, 4]))
    model.tables[1] = nn.Embedding(9, 2, **options)
    assert assert_matches_eager(model, make_tabular_inputs())["embedding_forward"] == call_count


def test_dropout_applies_to_the_embeddings_only_and_only_in_training():
    def forward(model, cats, nums):
        return torch.cat([model.dropout(torch.cat(embed_columns(model, cats), 1)), nums], 1)

    model = FunctionModel(forward, tables=make_tables(), dropout=nn.Dropout(0.25))
    compiled, inputs = compile_copy(model)[1], make_tabular_inputs(500)
    output, expected = compiled(*inputs), model.eval()(*inputs)
    assert type(output.grad_fn).__name__ == "_EmbeddingBackward"
    is_retained = output[:, :16] != 0
    assert is_retained.float().mean() == pytest.approx(0.75, abs=0.02)
    assert_close(output, torch.cat([expected[:, :16] * is_retained / 0.75, inputs[1]], 1))
    assert_close(compiled.eval()(*inputs), expected)


@pytest.mark.parametrize(
    ("options", "call_count"),
    [({"mode": "sum", "padding_idx": 1}, 1), ({"sparse": True}, 0), ({"mode": "max"}, 0)],
    ids=str,
)
def test_bags(options, call_count):
    def forward(model, indices, weights):
        weights = weights if model.bag.mode == "sum" else None
        return model.bag(indices, torch.arange(0, 2100, 7), weights)

    model = FunctionModel(forward, bag=nn.EmbeddingBag(500, 3, **options))
    inputs = [torch.randint(500, (2100,)), torch.randn(2100)]
    compiled_pair = compile_copy(de.fuse(deepcopy(model)))
    call_counts = assert_matches_eager(model, inputs, compiled_pair)
    assert call_counts["embedding_bag_forward"] == call_count


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_a_large_dropout_uses_the_kernels_mask(is_recurrent):
    input = torch.randn(10, 40, 30, requires_grad=True)
    packed = nn.utils.rnn.pack_padded_sequence(input, [10] * 40)
    layer = de.nn.GRU(30, 30, num_layers=2, dropout=0.25)
    compiled = torch.compile(lambda input: F.dropout(input, 0.25), backend="deepembed")
    with fix_dropout_seed():
        output = layer(packed)[0].data.view_as(input) if is_recurrent else compiled(input)
    expected = input
    if is_recurrent:
        weights = [(None, None, None, *tensors, reference.GRU) for tensors in layer.all_weights]
        expected = reference.recurrent(input, *weights[0])[0]
    expected = reference.dropout(expected, 0.25, SEED, 0)
    if is_recurrent:
        expected = reference.recurrent(expected, *weights[1])[0]
    assert_close(output, expected)
    assert_close(*(torch.autograd.grad(result.sum(), input) for result in (output, expected)))


def test_an_invalid_index_raises_index_error():
    model = FunctionModel(LOOKUP_CASES["stack"][0], tables=make_tables())
    cats, nums = make_tabular_inputs()
    cats[3, 2] = 3
    with pytest.raises(IndexError, match="column 2"):
        compile_copy(model)[1](cats, nums)


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["deepembed"]
    assert resolve_name(target) is compile_graph


@each_device
def test_fused_layers_run_their_kernels(device):
    model = randomize_norms(de.DeepEmbeddedLSTM(CARDINALITIES, 2, dropout=0.0)).to(device)
    inputs = [make_random_cats(CARDINALITIES, 12, 5).to(device), torch.randn(12, 5, 2).to(device)]
    call_counts = assert_matches_eager(model, inputs, rtol=1e-3, atol=1e-4)
    assert call_counts["embedding_backward"] == call_counts["recurrent_backward"] == 1


def make_chain_model(function, norm_options=None):
    return randomize_norms(
        FunctionModel(
            function,
            input_norm=nn.BatchNorm1d(6),
            first=nn.Linear(6, 6),
            norm=nn.BatchNorm1d(6, **norm_options or {}),
            last=nn.Linear(6, 6, bias=False),
            frozen=nn.Linear(6, 6).requires_grad_(False),
        )
    )


def run_block(model, input):
    return model.last(F.relu(model.norm(model.first(input)), inplace=True))


def return_hidden_features(model, input):
    hidden = F.silu(model.norm(model.first(input)))
    return model.last(model.last(hidden).relu()), hidden


def reuse_preactivation(model, input):
    hidden = model.first(input)
    return model.last(hidden.relu_()) + hidden


def activate_input_in_place(model, input):
    hidden = input * 2
    return model.first(F.relu(F.dropout(hidden, 0.0), inplace=True)).relu() + hidden


def add_residual_in_place(model, input):
    hidden = input * 2
    hidden += F.gelu(model.frozen(hidden))
    return hidden


def disable_grad_within_chain(model, input):
    hidden = model.first(input)
    with torch.no_grad():
        hidden = hidden.relu()
    return model.last(hidden)


def interleave_shared_norm(model, input):
    left, right = model.first(input), model.last(input)
    right = model.norm(right)
    return model.norm(left).relu() + right


# A forward function, and the number of calls of the op in training mode.
CHAIN_CASES = {
    "block": (run_block, 1),
    "input norm": (lambda m, x: m.norm(F.leaky_relu(m.first(m.input_norm(x)), 0.2)).mul_(2), 1),
    "repeated block": (lambda m, x: run_block(m, run_block(m, x)), 1),
    "sequence": (lambda m, x: m.last(F.gelu(m.first(x.view(4, 6, 6)), approximate="tanh")), 1),
    "channel norm": (lambda m, x: m.norm(m.first(x.view(4, 6, 6))), 0),
    "broadcast bias": (lambda m, x: F.linear(x, m.first.weight, m.first.bias[:1]).relu(), 0),
    "hidden features": (return_hidden_features, 2),
    "reused preactivation": (reuse_preactivation, 0),
    "in-place input": (activate_input_in_place, 1),
    "in-place residual": (add_residual_in_place, 0),
    "grad mode": (disable_grad_within_chain, 0),
    "shared norm": (interleave_shared_norm, 1),
    "checkpoint": (lambda m, x: checkpoint(lambda x: m.first(x).relu(), x, use_reentrant=False), 2),
}


@each_device
@pytest.mark.parametrize(("function", "call_count"), CHAIN_CASES.values(), ids=CHAIN_CASES)
def test_chains(device, function, call_count):
    model, inputs = make_chain_model(function).to(device), [torch.randn(24, 6, device=device)]
    with force_kernels():  # most of these chains are too short for the op to be faster
        assert assert_matches_eager(model, inputs)["head_forward"] == call_count


@pytest.mark.parametrize(
    ("width", "row_count", "has_norm", "call_count"),
    [(8, 8, False, 0), (8, 2048, False, 1), (512, 64, True, 1), (512, 65, True, 0)],
)
def test_a_chain_runs_the_faster_op(width, row_count, has_norm, call_count):
    norms = [nn.BatchNorm1d(width)] * has_norm
    model = nn.Sequential(nn.Linear(width, width), *norms, nn.SiLU(), nn.Linear(width, 1))
    for net in (de.fuse(deepcopy(model)), compile_copy(model)[1])[not has_norm :]:
        with count_kernel_calls() as call_counts:
            net(torch.randn(row_count, width))
        assert call_counts["head_forward"] == call_count


@pytest.mark.parametrize(
    "options", [{}, {"affine": False}, {"track_running_stats": False}, {"momentum": None}], ids=str
)
def test_batch_norm_options_in_both_modes(options):
    model, inputs = make_chain_model(run_block, options), [torch.randn(24, 6)]
    model_copy = deepcopy(model)
    compiled_pair = model_copy, torch.compile(model_copy, backend="deepembed")
    for training in (True, False):
        model_copy.train(training)
        call_counts = assert_matches_eager(model.train(training), inputs, compiled_pair)
    if "momentum" not in options:  # Dynamo breaks the graph at a cumulative average
        assert call_counts["head_backward"] == 1


def make_tabular_model(dropout_rate=0.0):
    """The layers of fastai's TabularModel."""

    def forward(model, cats, nums):
        embeddings = model.dropout(torch.cat(embed_columns(model, cats), 1))
        return model.head(torch.cat([embeddings, model.input_norm(nums)], 1))

    block = nn.Linear(19, 8, bias=False), nn.ReLU(True), nn.BatchNorm1d(8), nn.Dropout(dropout_rate)
    return FunctionModel(
        forward,
        tables=make_tables(),
        dropout=nn.Dropout(dropout_rate),
        input_norm=nn.BatchNorm1d(3),
        head=nn.Sequential(*block, nn.Linear(8, 2)),
    )


@pytest.mark.parametrize("convert", [de.unfuse, de.fuse])
def test_one_dynamic_graph_handles_every_batch_size(convert):
    model = make_tabular_model()
    model_copy, _ = compiled_pair = compile_copy(model, dynamic=True)
    convert(model_copy)
    assert_matches_eager(model, make_tabular_inputs(41), compiled_pair)
    with torch.compiler.set_stance("fail_on_recompile"):
        call_counts = assert_matches_eager(model, make_tabular_inputs(67), compiled_pair)
    assert call_counts["embedding_forward"] == call_counts["head_forward"] == 1
    assert list(model_copy.state_dict()) == list(model.state_dict())


def test_autocast_gives_eager_dtypes():
    model, inputs = make_tabular_model(), make_tabular_inputs(200)
    compiled = compile_copy(model)[1]
    with torch.autocast("cpu"), count_kernel_calls() as call_counts:
        assert_close(compiled(*inputs), model(*inputs), rtol=0.03, atol=0.03)
    assert call_counts["head_forward"] == 1


def test_dropout_in_a_chain_has_its_rate():
    model = make_chain_model(lambda m, x: F.dropout(F.gelu(m.first(x)), 0.25, m.training))
    compiled, input = compile_copy(model)[1], torch.randn(2000, 6)
    output, expected = compiled(input), model.eval()(input)
    assert type(output.grad_fn).__name__ == "_HeadBackward"
    assert (output != 0).float().mean() == pytest.approx(0.75, abs=0.02)
    assert_close(output, expected * (output != 0) / 0.75)
    assert_close(compiled.eval()(input), expected)
