"""de.optim.SparseAdam against torch's."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import deepembed_ext as de
from deepembed_ext.bench.measure import measure_peak_bytes
from deepembed_ext.fusion import make_unfused_copy
from deepembed_ext.training.optimizers import create_default_optimizers

from ..helpers import make_random_cats


def make_sparse_grad(shape, rows):
    values = torch.randn(len(rows), *shape[1:])
    return torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=False)


def make_optimizer(optimizer_class, tables, device, dtype):
    tables = [nn.Parameter(table.to(device, dtype, copy=True)) for table in tables]
    settings = {"lr": torch.tensor(0.03), "betas": (0.5, 0.9), "eps": 1e-3, "maximize": True}
    groups = [{"params": tables[:2], **settings}, {"params": tables[2:]}]
    return tables, optimizer_class(groups, lr=0.01)


def run_steps(tables, optimizer, grads_by_step):
    for grads in grads_by_step:
        for table, grad in zip(tables, grads, strict=True):
            table.grad = None if grad is None else grad.to(table)
        optimizer.step()
    return [*tables, optimizer.state_dict()["state"]]


def test_steps_and_state_match_torch(backend):
    tables = [torch.randn(shape) for shape in [(1, 1), (9, 70), (5000, 3), (300, 16), (40, 5)]]
    grads_by_step = [
        [
            make_sparse_grad(table.shape, torch.randint(len(table), (count,)))
            for table, count in zip(tables, counts, strict=True)
        ]
        for counts in ([3, 50, 400, 150, 1], [1, 0, 130, 500, 9], [9, 9, 9, 9, 9])
    ]
    grads_by_step[1][0], grads_by_step[1][3] = None, grads_by_step[1][3].coalesce()
    actual, expected = (
        run_steps(*make_optimizer(optimizer_class, tables, device, dtype), grads_by_step)
        for optimizer_class, device, dtype in [
            (de.optim.SparseAdam, backend.device, torch.float32),
            (torch.optim.SparseAdam, "cpu", torch.float64),
        ]
    )
    assert_close(actual, expected, check_dtype=False, check_device=False, rtol=1e-5, atol=2e-6)


def test_checkpoints_are_interchangeable_and_other_parameters_take_torch_update(fallbacks):
    tables = [torch.randn(6, 4), torch.randn(4, 6).t(), torch.randn(6), torch.randn(6, 2, 2)]
    grads = [make_sparse_grad(table.shape, torch.randint(6, (5,))) for table in tables]
    results = []
    classes = de.optim.SparseAdam, torch.optim.SparseAdam
    for first_class, second_class in (classes, classes[::-1], classes[1:] * 2):
        parameters, optimizer = make_optimizer(first_class, tables, "cpu", torch.float32)
        run_steps(parameters, optimizer, [grads])
        parameters, resumed = make_optimizer(second_class, parameters, "cpu", torch.float32)
        resumed.load_state_dict(optimizer.state_dict())
        results.append(run_steps(parameters, resumed, [grads]))
    assert_close(results[:2], results[2:] * 2)


@pytest.mark.parametrize("module_class", [de.nn.MultiEmbedding, de.nn.MultiEmbeddingBag])
def test_training_matches_torch(backend, module_class):
    module = module_class([40, 6], 4, padding_idx=[None, 0], sparse=True)
    unfused_module = make_unfused_copy(module)
    batches = make_random_cats([40, 6], 3, 2, 8, 2)
    for net, optimizer_class, device in [
        (module.to(backend.device), de.optim.SparseAdam, backend.device),
        (unfused_module, torch.optim.SparseAdam, "cpu"),
    ]:
        optimizer = optimizer_class(net.parameters(), 0.1)
        for accumulated_batches in batches.to(device):
            optimizer.zero_grad()
            for batch in accumulated_batches:
                net(batch).exp().sum().backward()
            optimizer.step()
    assert_close(module.cpu().state_dict(), unfused_module.state_dict())


@pytest.mark.parametrize("rows", [[0, 2, 4], [-1, 2], [3, 4, 1], [4]])
def test_an_invalid_index_changes_no_table(backend, rows):
    tables = [torch.randn(4, 2) for _ in range(3)]
    parameters, optimizer = make_optimizer(de.optim.SparseAdam, tables, backend.device, None)
    grads = [make_sparse_grad((4, 2), torch.tensor(indices)) for indices in ([1], [2, 0], rows)]
    with pytest.raises(IndexError, match="table 2 takes indices 0 to 3"):
        backend.check_data_errors(run_steps(parameters, optimizer, [grads]))
    assert all(map(torch.equal, tables, (parameter.cpu() for parameter in parameters)))
    assert not any(state["exp_avg"].any() for state in optimizer.state.values())


def test_a_dense_gradient_raises_before_any_update():
    module = de.nn.MultiEmbeddingBag([4, 4], sparse=[True, False])
    originals = deepcopy(module.state_dict())
    module(make_random_cats([4, 4], 2, 2)).sum().backward()
    with pytest.raises(RuntimeError, match="does not support dense gradients"):
        de.optim.SparseAdam(module.parameters()).step()
    assert_close(module.state_dict(), originals, rtol=0, atol=0)


def test_the_thread_count_changes_no_bit(set_threads):
    tables = [torch.randn(2000, 20) for _ in range(3)]
    grads = [make_sparse_grad((2000, 20), torch.randint(2000, (3000,))) for _ in tables]
    results = []
    for thread_count in (1, 2, 5):
        set_threads(thread_count)
        parameters, optimizer = make_optimizer(de.optim.SparseAdam, tables, "cpu", None)
        results.append(run_steps(parameters, optimizer, [grads] * 2))
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_a_step_allocates_in_proportion_to_the_batch():
    module = de.nn.MultiEmbeddingBag([100_000], 4, sparse=True)
    (_, optimizer), input = create_default_optimizers(module, 0.1, 0), make_random_cats([99], 8, 4)
    assert type(optimizer) is de.optim.SparseAdam

    def run_step():
        optimizer.zero_grad()
        module(input).sum().backward()
        optimizer.step()

    run_step()
    assert measure_peak_bytes(run_step) < 10_000
