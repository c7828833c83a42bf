"""PyTorch's own samples and error inputs for the recurrent modules."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import deepembed_ext as de

pytest.importorskip("expecttest", reason="torch.testing._internal imports it")

MODULE_NAMES = pytest.mark.parametrize("name", ["LSTM", "GRU", "LSTMCell", "GRUCell"])


def get_module_info(name):
    # Importing it freezes torch.backends' flags for the process, which other tests set.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_modules import module_db
    return next(info for info in module_db if info.module_cls is getattr(torch.nn, name))


def build_module(module_class, sample):
    torch.manual_seed(0)
    return module_class(*sample.constructor_input.args, **sample.constructor_input.kwargs)


def run_sample(module, sample):
    result = module(*sample.forward_input.args, **sample.forward_input.kwargs)
    return [leaf for leaf in tree_leaves(result) if leaf is not None and leaf.is_floating_point()]


@MODULE_NAMES
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_samples_match_torch(fallbacks, name, training):
    info = get_module_info(name)
    options = {} if name.endswith("Cell") else {"with_packed_sequence": True}
    samples = info.module_inputs_func(info, "cpu", torch.float32, False, training, **options)
    assert samples
    for sample in samples:
        modules = [
            build_module(getattr(namespace, name), sample) for namespace in (de.nn, torch.nn)
        ]
        actual, expected = [run_sample(module.train(training), sample) for module in modules]
        assert_close(actual, expected)
        for tensor, torch_tensor in zip(actual, expected, strict=True):
            assert torch_tensor._is_view() or not tensor._is_view()
        grads = [
            torch.autograd.grad(
                sum(tensor.square().sum() for tensor in tensors), list(module.parameters())
            )
            for module, tensors in zip(modules, (actual, expected), strict=True)
        ]
        scale = max(grad.abs().max().item() for grad in grads[1])
        assert_close(*grads, rtol=1e-4, atol=1e-5 * scale)


@MODULE_NAMES
def test_error_inputs_raise_as_in_torch(name):
    info = get_module_info(name)
    error_inputs = info.module_error_inputs_func(info, "cpu", torch.float32, False, True)
    assert error_inputs
    for error_input in error_inputs:
        sample = error_input.module_error_input
        with pytest.raises(error_input.error_type, match=error_input.error_regex):
            run_sample(build_module(getattr(de.nn, name), sample), sample)
