"""Times a pooled lookup and its sparse update on the CPU, against PyTorch and FBGEMM.

pip install torch==2.14.1 fbgemm-gpu-cpu==1.9.0
python benchmarks/sparse_fbgemm.py [TABLES ROWS WIDTH BAG_SIZE]

FBGEMM has no Adam on the CPU. Its optimizers do less: Adam reads and writes three values for each
weight, Adagrad two, and row-wise Adagrad and SGD about one.
"""

import argparse
from collections.abc import Sequence
from itertools import cycle

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor

from deepembed_ext.bench import measure, report, workloads

FBGEMM_OPTIMIZERS = {
    "FBGEMM Adagrad": EmbOptimType.EXACT_ADAGRAD,
    "FBGEMM row-wise Adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "FBGEMM SGD": EmbOptimType.EXACT_SGD,
}


def make_fbgemm_runner(
    tables: Sequence[Tensor], batches: Sequence[Sequence[Tensor]], optimizer: EmbOptimType
) -> measure.Runner:
    """A training step. The inputs are converted to FBGEMM's layout beforehand."""
    specs = [(*table.shape, EmbeddingLocation.HOST, ComputeDevice.CPU) for table in tables]
    module = SplitTableBatchedEmbeddingBagsCodegen(specs, optimizer=optimizer, learning_rate=1e-3)
    for target, table in zip(module.split_embedding_weights(), tables, strict=True):
        target.copy_(table.detach())
    indices = [torch.stack(list(batch)).flatten() for batch in batches]
    offsets = torch.arange(0, len(indices[0]) + 1, batches[0][0].shape[1])
    remaining_indices, grad = cycle(indices), torch.randn_like(module(indices[0], offsets))

    def run() -> Tensor:
        output = module(next(remaining_indices), offsets)
        output.backward(grad)  # includes the update
        return output.detach()

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="*", type=int, default=[26, 100_000, 64, 20])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    measure.retain_freed_memory()
    torch.manual_seed(0)
    case = workloads.make_sparse_step(*args.shape)
    runners = {
        name: runner
        for name, implementation in (("deepembed_ext", "fused"), ("PyTorch", "eager"))
        if (runner := case.make_runner(implementation, measure.CPU))
    }
    for name, optimizer in FBGEMM_OPTIMIZERS.items():
        runners[name] = make_fbgemm_runner(list(case.module.parameters()), case.inputs, optimizer)
    outputs = [run() for run in runners.values()]
    torch.testing.assert_close(outputs[1:], outputs[:1] * (len(outputs) - 1))
    for run in runners.values():
        run()
    seconds = measure.measure_median_seconds(runners, measure.CPU, args.rounds, 0.15)
    print(f"{report.get_processor_name()}, {torch.get_num_threads()} threads")
    for name, duration in seconds.items():
        print(f"{name:24} {duration * 1e3:8.2f} ms {duration / seconds['deepembed_ext']:6.2f}x")


if __name__ == "__main__":
    main()
