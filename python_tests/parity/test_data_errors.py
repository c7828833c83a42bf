"""A GPU raises an invalid index or length in a later call, so the error names the source op."""

from contextlib import suppress

import pytest
import torch

import deepembed_ext as de
from deepembed_ext.training.cuda_graph import Graph
from deepembed_ext.training.optimizers import CapturableAdamW

from ..backends import EMULATED, GPUS
from ..helpers import make_backend_fixture

backend = make_backend_fixture([EMULATED[0], *GPUS])


def make_embedding(backend, cardinalities):
    """The module, and valid indices for it."""
    cats = torch.zeros(4, len(cardinalities), dtype=torch.int64, device=backend.device)
    return de.nn.MultiEmbedding(cardinalities, 2).to(backend.device), cats


def wait_for_device(backend):
    if backend.device == "cuda":
        torch.cuda.synchronize()


def test_bad_index_raised_in_another_model_names_its_tables(backend):
    module, cats = make_embedding(backend, [10, 4])
    other_module, other_cats = make_embedding(backend, [7, 4])
    other_module(other_cats)
    module(cats + 4)
    wait_for_device(backend)
    with pytest.raises(IndexError, match=r"forward pass of an embedding .* sizes 10x2, 4x2\)"):
        other_module(other_cats)
    assert backend.check_data_errors(other_module(other_cats)).isfinite().all()


def test_bad_index_in_a_replay_names_the_captured_op(backend):
    module, cats = make_embedding(backend, [11, 3])
    graph = Graph(module.requires_grad_(False), torch.device(backend.device))
    for _ in range(Graph.WARM_UP_CALLS + 1):
        graph(cats)
    other_module, other_cats = make_embedding(backend, [12, 3])
    other_module(other_cats)
    with pytest.raises(IndexError, match=r"holds index 3, .* sizes 11x2, 3x2\)"):
        backend.check_data_errors(graph(cats + 3))


def test_bad_index_in_a_replayed_step_changes_no_parameter(backend):
    module, cats = make_embedding(backend, [13, 3])
    parameters = list(module.parameters())
    optimizer = CapturableAdamW(parameters, 0.1, 0.1)

    def run_step(cats):
        loss = module(cats).square().sum()
        optimizer.update(torch.autograd.grad(loss, parameters))
        return loss.detach()

    graph = Graph(run_step, torch.device(backend.device))
    for _ in range(Graph.WARM_UP_CALLS + 1):
        graph(cats)
    originals = [parameter.detach().clone() for parameter in parameters]
    with pytest.raises(IndexError, match="holds index 3"):
        backend.check_data_errors(graph(cats + 3))
    assert all(map(torch.equal, originals, parameters))
    backend.check_data_errors(graph(cats))
    assert not any(map(torch.equal, originals, parameters))


@pytest.mark.parametrize("dropout_rate", [0.0, 0.5])
def test_sparse_gradient_holds_no_bad_index(backend, dropout_rate):
    module = de.nn.MultiEmbedding([5], 2, dropout_rate, sparse=True).to(backend.device)
    output = module(torch.tensor([[-1], [2], [5]], device=backend.device))
    with suppress(IndexError):  # as if the host had run ahead of the forward kernel
        backend.check_data_errors(output)
    output.sum().backward()
    grad = module.tables[0].weight.grad
    assert set(grad._indices().flatten().tolist()) <= set(range(5))
    assert not grad.to_dense()[[0, 1, 3, 4]].any()


def test_a_long_list_of_tables_is_truncated(backend):
    module, cats = make_embedding(backend, [3] * 40)
    with pytest.raises(IndexError, match=r"sizes (3x2, ){31}3x2 and 8 more\)"):
        backend.check_data_errors(module(cats - 1))


@pytest.mark.parametrize("module_class", [de.nn.LSTM, de.nn.GRU])
def test_bad_length_names_its_layer(backend, module_class):
    module, input = module_class(3, 8).to(backend.device), torch.randn(4, 2, 3).to(backend.device)
    source = f"forward pass of an? {module_class.__name__} with input_size=3 and hidden_size=8"
    with pytest.raises(ValueError, match=rf"lengths\[1\] is 5, .*{source}"):
        backend.check_data_errors(module(input, lengths=[4, 5]))
