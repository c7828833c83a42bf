"""Valid arguments for calling each compiled op directly."""

import pytest
import torch

from deepembed_ext import reference
from deepembed_ext.ops import native

from .helpers import SEED, make_random_cats

_CPU_ONLY = ("adam_step",)
_GPU_ONLY = ("capturable_adam_step", "gather_batch", "loss_forward_backward")


def skip_without_kernel(op_name, is_gpu):
    if op_name in (_CPU_ONLY if is_gpu else _GPU_ONLY):
        pytest.skip("this device has no kernel for the op")


def make_raw_calls(device):
    """Maps each op's name to a list of valid arguments on `device`."""

    def make_tensors(*shapes):
        return [torch.randn(shape, device=device) for shape in shapes]

    def make_counters(count):
        return torch.zeros(count, dtype=torch.int64, device=device)

    seed, cats = SEED.to(device), make_random_cats([5, 3], 4).to(device)
    lengths = torch.tensor([3, 1, 2, 3], device=device)
    layer_tensors = [
        *make_tensors((3, 4, 2), (4, 5), (4, 5)),
        lengths,
        *make_tensors((20, 2), (20, 5)),
    ]
    recurrent_arguments = [*layer_tensors, *make_tensors(20, 20), 0, False, False, False, True, []]
    recurrent_saved = native.kernels.recurrent_forward(*recurrent_arguments)[3]
    head_tensors = [*make_tensors((4, 3)), make_tensors((5, 3), 5, 5, 5, (2, 5), 2)]
    buffers = [*make_tensors(5), torch.ones(5, device=device), torch.tensor(0, device=device)]
    linear_flags = reference.HAS_WEIGHT | reference.HAS_BIAS
    stage_flags = [linear_flags | reference.HAS_NORM | reference.USES_BATCH, linear_flags]
    head_settings = [stage_flags, [reference.LEAKY_RELU], [0.1], [0.0, 0.5]]
    head_arguments = [*head_tensors, buffers, *head_settings, [0.1], [1e-5], seed, [], True]
    head_saved = native.kernels.head_forward(*head_arguments)[1]
    fold_tensors = make_tensors((4, 3), 4, (5, 4))
    bag_tables, bag_indices = make_tensors((5, 2), (3, 4)), [cats[:, :1], cats[:, 1]]
    bag_offsets = torch.tensor([0, 1, 1, 3], device=device)
    bag_arguments = [bag_tables, bag_indices, [bag_offsets], make_tensors((4, 1), 4), [-1, 2]]
    bag_arguments += [False, False]
    return {
        "embedding_bag_forward": [*bag_arguments, True, seed, 0.5],
        "embedding_bag_backward": [
            *make_tensors((4, 6)),
            *bag_arguments,
            *([5, 3], [2, 4], [0, 1], seed, 0.5),
        ],
        "sparse_adam_step": [
            make_tensors((4, 3)),
            [lengths[None]],
            make_tensors((4, 3)),
            make_tensors((4, 3)),
            [torch.ones(4, 3, device=device)],
            *([0.1], [0.9], [0.99], [1e-8], [False]),
        ],
        "embedding_forward": [cats, *make_tensors((4, 2)), make_tensors((5, 2), (3, 4)), seed, 0.5],
        "embedding_backward": [
            *make_tensors((4, 8)),
            cats,
            [5, 3],
            [2, 4],
            [True, False],
            seed,
            0.5,
        ],
        "recurrent_forward": recurrent_arguments,
        "recurrent_backward": [
            *make_tensors((3, 4, 5), (4, 5), (4, 5)),
            recurrent_saved,
            *layer_tensors,
            0,
            False,
            False,
            True,
            True,
            [],
        ],
        "head_forward": head_arguments,
        "head_backward": [
            *make_tensors((4, 2)),
            head_saved,
            *head_tensors,
            *head_settings,
            seed,
            [],
            True,
        ],
        "fold_forward": [*fold_tensors, *make_tensors(5)],
        "fold_backward": [*make_tensors((5, 3), 5), *fold_tensors],
        "capturable_adam_step": [
            make_tensors((2, 3)),
            make_tensors((2, 3)),
            [torch.ones(2, 6, device=device)],
            [make_counters(2)],
            *make_tensors(1),
            *(0.9, 0.99, 1e-8, 0.0),
        ],
        "gather_batch": [
            [cats, *make_tensors((6, 2))],
            [0, 3],
            [lengths],
            lengths.flip(0),
            2,
            make_counters(3),
            *make_tensors(4, 1),
            seed,
            5,
        ],
        "loss_forward_backward": [
            *make_tensors((4, 2, 3), (4, 2, 1), 4, 3),
            4,
            *make_tensors(2),
            make_counters(1),
            make_counters(1),
        ],
        "adam_step": [
            make_tensors((2, 3)),
            make_tensors((4, 3)),
            [torch.tensor([1, 0, 1, 1], device=device)],
            [torch.ones(2, 6, device=device)],
            [1],
            0.1,
            0.9,
            0.99,
            1e-8,
            0.0,
        ],
    }
