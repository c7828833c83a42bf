import sys
from copy import deepcopy
from datetime import timedelta

import pytest
import torch
import torch.distributed as distributed
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from .cases import MODELS, run_training_pass

WORLD_SIZE = 2


def compare_with_the_mean_gradient(rank, store_path):
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", store_path.as_uri(), timedelta(seconds=120), world_size=WORLD_SIZE, rank=rank
    )
    for make_case in MODELS.values():
        torch.manual_seed(0)
        module, inputs = make_case(0.2)
        shards = [[input[index::WORLD_SIZE] for input in inputs] for index in range(WORLD_SIZE)]
        shard_grads = [run_training_pass(deepcopy(module), shard)["gradients"] for shard in shards]
        mean_grads = {
            name: sum(grads[name] for grads in shard_grads) / WORLD_SIZE for name in shard_grads[0]
        }
        parallel_module = DistributedDataParallel(module)
        for _ in range(2):  # the second pass fails if the first left a gradient unreduced
            assert_close(
                run_training_pass(module, shards[rank], parallel_module)["gradients"], mean_grads
            )
    distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.skipif(not distributed.is_available(), reason="this torch has no distributed support")
def test_two_processes_average_their_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(compare_with_the_mean_gradient, (tmp_path / "store",), WORLD_SIZE)
