"""100 samples of Monte Carlo dropout, against a PyTorch loop. The inputs are synthetic.

    python benchmarks/sampling.py

Times are the median CPU time on one thread, with the implementations interleaved.
"""

import statistics
import time
from functools import partial

import torch

import deepembed_ext as de
from deepembed_ext.bench.measure import retain_freed_memory
from deepembed_ext.bench.workloads import (
    CLAIMS_CARDINALITIES,
    SALES_CARDINALITIES,
    make_random_inputs,
)
from deepembed_ext.fusion import make_unfused_copy

SAMPLE_COUNT, REPEAT_COUNT = 100, 7
# Network class, cardinalities, numeric column count, hidden size, and time axis of the inputs.
NETWORKS = {
    "DNN, 64 wide": (de.DeepEmbeddedDNN, CLAIMS_CARDINALITIES, 43, 64, ()),
    "DNN, 256 wide": (de.DeepEmbeddedDNN, CLAIMS_CARDINALITIES, 43, 256, ()),
    "LSTM, 28 steps": (de.DeepEmbeddedLSTM, SALES_CARDINALITIES, 4, 32, (28,)),
}


def sample_with_torch_loop(
    torch_module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]
) -> torch.Tensor:
    with torch.inference_mode():
        return torch.stack([torch_module(*inputs) for _ in range(SAMPLE_COUNT)])


def main() -> None:
    retain_freed_memory()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"{'':16}{'rows':>6}{'torch loop':>13}{'de.sample':>13}{'ratio':>7}")
    for name, (network_class, cardinalities, numeric_count, hidden, time_shape) in NETWORKS.items():
        net = network_class(cardinalities, numeric_count, hidden).eval()
        torch_module = make_unfused_copy(net).train()
        for module in torch_module.modules():
            if isinstance(module, torch.nn.BatchNorm1d):
                module.eval()
        for row_count in (1, 32, 256, *([] if time_shape else [1024])):
            inputs = make_random_inputs(cardinalities, numeric_count, row_count, *time_shape)
            runs = (
                partial(sample_with_torch_loop, torch_module, inputs),
                partial(de.sample, net, inputs, SAMPLE_COUNT),
            )
            times: tuple[list[float], ...] = [], []
            for _ in range(1 + REPEAT_COUNT):
                for run, run_times in zip(runs, times, strict=True):
                    start_time = time.process_time()
                    run()
                    run_times.append(1000 * (time.process_time() - start_time))
            torch_time, fused_time = (statistics.median(run_times[1:]) for run_times in times)
            print(
                f"{name:16}{row_count:6}{torch_time:10.1f} ms{fused_time:10.1f} ms"
                f"{fused_time / torch_time:7.2f}"
            )


if __name__ == "__main__":
    main()
