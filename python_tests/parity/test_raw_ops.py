"""The compiled ops validate their arguments when they are called directly."""

import pytest
import torch

from deepembed_ext.ops import native

from ..raw_calls import make_raw_calls, skip_without_kernel

OP_NAMES = list(make_raw_calls("cpu"))


def corrupt_argument(argument):
    """Yields variants of `argument` that are invalid in any call."""
    if isinstance(argument, list):
        yield argument[:-1] if argument else [1, 2, 3]
        for index, element in enumerate(argument):
            for corrupted in corrupt_argument(element):
                yield [*argument[:index], corrupted, *argument[index + 1 :]]
    elif isinstance(argument, torch.Tensor):
        yield argument.double()
        yield argument[None]
        if argument.dim():
            yield argument[..., :0]


@pytest.mark.parametrize("op_name", OP_NAMES)
def test_every_corrupted_argument_raises(backend, op_name):
    skip_without_kernel(op_name, backend.runs_cuda_kernels)
    arguments, call = make_raw_calls(backend.device)[op_name], getattr(native.kernels, op_name)
    for index, argument in enumerate(arguments):
        for corrupted in corrupt_argument(argument):
            if op_name == "embedding_forward" and index == 1 and corrupted.numel() == 0:
                continue  # no numeric columns is allowed
            if op_name == "gather_batch" and index == 0 and len(corrupted) == len(argument):
                continue  # a source may have any dtype and shape
            with pytest.raises((RuntimeError, ValueError), match=r"\w+ \w+"):
                call(*arguments[:index], corrupted, *arguments[index + 1 :])
    backend.check_data_errors(call(*arguments))


@pytest.mark.parametrize("dropout_rate", [-0.1, 1.1, float("nan")])
def test_dropout_rate_is_checked(backend, dropout_rate):
    arguments = make_raw_calls(backend.device)["embedding_forward"]
    with pytest.raises(ValueError, match="between 0 and 1"):
        native.kernels.embedding_forward(*arguments[:-1], dropout_rate)


def test_a_sparse_tensor_raises(backend):
    cats, nums, tables, *other_arguments = make_raw_calls(backend.device)["embedding_forward"]
    with pytest.raises((RuntimeError, NotImplementedError)):
        native.kernels.embedding_forward(
            cats, nums, [table.to_sparse() for table in tables], *other_arguments
        )


def test_failed_allocation_raises_out_of_memory_error(backend):
    grad = torch.ones(1, 1, device=backend.device)
    cats = torch.zeros(1, 1, dtype=torch.int64, device=backend.device)
    # Before 2.13, torch's own message does not cross the stable ABI.
    message = r"(?i)tried to allocate" if torch.__version__ >= "2.13" else "out of memory"
    with pytest.raises(torch.OutOfMemoryError, match=message):
        native.kernels.embedding_backward(grad, cats, [2**58], [1], [True], None, 0)
