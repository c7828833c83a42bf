"""`deepembed doctor`: reports the build, and checks the kernels against PyTorch in float64."""

import os
import platform
from collections.abc import Iterator, Sequence
from itertools import product

import torch

from .. import _C, __version__, nn
from ..bench.report import get_processor_name
from ..bench.workloads import make_random_inputs
from ..fusion import make_unfused_copy
from ..networks import DeepEmbeddedDNN
from ..ops import native
from ..ops.recurrent_dispatch import CANDIDATES, force_kernels
from ..parity import compute_error_ratios
from ..training.self_check import measure_training_errors


def _iterate_test_cases() -> Iterator[tuple[str, torch.nn.Module, Sequence[torch.Tensor]]]:
    torch.manual_seed(0)
    cardinalities = [1115, 4, 2]
    yield (
        "MultiEmbedding",
        nn.MultiEmbedding(cardinalities),
        make_random_inputs(cardinalities, 3, 70, 9),
    )
    yield (
        "MultiEmbeddingBag",
        nn.MultiEmbeddingBag(cardinalities, sparse=[False, True, False]),
        make_random_inputs(cardinalities, 0, 70, 9)[:1],
    )
    yield "LSTM", nn.LSTM(18, 40), [torch.randn(9, 70, 18)]
    yield "wide LSTM", nn.LSTM(70, 128), [torch.randn(3, 6, 70)]
    yield "wider LSTM", nn.LSTM(5, 136), [torch.randn(3, 4, 5)]
    yield "GRU", nn.GRU(18, 40), [torch.randn(9, 70, 18)]
    yield "BatchNormHead", nn.BatchNormHead(18, [40, 24], 3), [torch.randn(70, 18)]
    yield "tall head", nn.BatchNormHead(4, [9], 2), [torch.randn(1100, 4)]
    yield "very tall head", nn.BatchNormHead(4, [9], 2), [torch.randn(4100, 4)]
    yield (
        "large MultiEmbedding",
        nn.MultiEmbedding([20_000], 8),
        make_random_inputs([20_000], 1, 8200),
    )
    network = DeepEmbeddedDNN(cardinalities, 3, hidden=40, dropout=0)
    yield "DeepEmbeddedDNN", network, make_random_inputs(cardinalities, 3, 70)


def _print_result(label: str, name: str, ratios: dict[str, float]) -> bool:
    failed = [result for result, ratio in ratios.items() if not ratio <= 1]
    status = f"FAILED: {', '.join(failed)}" if failed else "ok"
    print(f"  {label:9} {name:30} {max(ratios.values()):4.0%} of the allowed error  {status}")
    return not failed


def _check_layers(label: str, device: str) -> bool:
    passed = True
    for name, module, inputs in _iterate_test_cases():
        ratios = compute_error_ratios(module, make_unfused_copy(module), inputs, device=device)
        passed &= _print_result(label, name, ratios)
    return passed


def _check_tensor_cores(device: str, capability: int) -> bool:
    passed = True
    for name, candidate in CANDIDATES.items():
        if not candidate.forward or candidate.min_capability > capability:
            continue
        for layer, dtype in product((nn.LSTM, nn.GRU), (torch.float32, torch.float16)):
            module, inputs = layer(18, candidate.forward[0] - 3), [torch.randn(3, 6, 18)]
            with force_kernels(name):
                ratios = compute_error_ratios(
                    module, make_unfused_copy(module), inputs, device=device, dtype=dtype, tf32=True
                )
            precision = "TF32" if dtype == torch.float32 else "float16"
            passed &= _print_result(device, f"{layer.__name__} {name} {precision}", ratios)
    return passed


def _check_gpu(index: int) -> bool:
    device = f"cuda:{index}"
    if error := native.find_gpu_error(torch.device(device)):
        print(f"  {device:9} FAILED: the CUDA kernels are {error}")
        return False
    # Forces the float32 kernels, even at sizes that the dispatch table assigns to cuDNN.
    with force_kernels(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        passed = _check_layers(device, device)
    for name, ratio in measure_training_errors(device).items():
        passed &= _print_result(device, name, {name: ratio})
    return passed & _check_tensor_cores(device, native.get_compute_capability(index))


def run() -> int:
    os.environ["DEEPEMBED_STRICT"] = "1"
    active_isa = _C.active_isa()
    print(f"deepembed_ext {__version__}, built by {_C.compiler} with torch {_C.built_with_torch}")
    print(f"torch {torch.__version__}, Python {platform.python_version()}")
    print(f"CPU: {get_processor_name()}, {torch.get_num_threads()} threads")
    print(f"CPU kernels in use: {active_isa} (available: {', '.join(_C.supported_isas())})")
    print(f"CUDA kernels: {native.cuda_status}")
    gpus = range(torch.cuda.device_count() if "cuda" in native.devices else 0)
    for index in gpus:
        print(f"GPU {index}: {torch.cuda.get_device_name(index)}")
    print("Outputs and gradients against PyTorch in float64:")
    passed = True
    for isa in _C.supported_isas():
        _C.select_isa(isa)
        passed &= _check_layers(isa, "cpu")
    _C.select_isa(active_isa)
    for index in gpus:
        passed &= _check_gpu(index)
    print("All checks passed." if passed else "Some checks FAILED.")
    return 0 if passed else 1
