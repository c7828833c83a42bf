"""`deepembed demo`: trains one network on the fused kernels and on PyTorch's modules."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ..bench.measure import retain_freed_memory
from ..fusion import make_unfused_copy
from ..networks import DeepEmbeddedLSTM
from ..training import Windows, fit, predict
from .demo_data import DAY_COUNT, generate_sales, write_demo_files

_TEST_DAYS, _WINDOW_DAYS = 56, 28
_TARGET_SCALE = 4  # gives the centered log sales about unit variance
_LEARNING_RATE = 1e-2


def run(store_count: int, epochs: int, output_directory: Path) -> int:
    """Trains on `store_count` stores for `epochs`, then writes CSV files to `output_directory`."""
    retain_freed_memory()  # the allocator setting with which PyTorch is fastest
    torch.manual_seed(0)
    sales, codes = generate_sales(store_count)
    _compare_with_pytorch(sales, codes, epochs)
    print()
    write_demo_files(output_directory, sales, promotions=codes[..., 2])
    return 0


def _compare_with_pytorch(sales: Tensor, codes: Tensor, epochs: int) -> None:
    store_count = len(sales)
    mean_log_sales = sales[:, :-_TEST_DAYS].log().mean(1, keepdim=True)
    targets = (sales.log() - mean_log_sales) * _TARGET_SCALE
    lagged_targets = targets.roll(1, 1)[..., None]
    row_indices = torch.arange(store_count * DAY_COUNT).view(store_count, DAY_COUNT)
    train_indices = row_indices[:, _WINDOW_DAYS:-_TEST_DAYS].flatten()
    test_indices = row_indices[:, -_TEST_DAYS:].flatten()

    def make_windows(end_indices: Tensor) -> list[Windows]:
        return [
            Windows(features.flatten(0, 1), _WINDOW_DAYS, end_indices - _WINDOW_DAYS + 1)
            for features in (codes, lagged_targets)
        ]

    def compute_mae(forecast: Tensor) -> float:
        return float((forecast - sales[:, -_TEST_DAYS:]).abs().mean())

    print(
        f"Synthetic daily sales of {store_count} stores: "
        f"{len(train_indices):,} windows of {_WINDOW_DAYS} days."
    )
    print(f"Forecasting each of the last {_TEST_DAYS} days, one day ahead.\n")
    fused_network = DeepEmbeddedLSTM([store_count, 7, 2], n_numeric=1)
    torch_network = make_unfused_copy(fused_network)
    # Created before timing starts, because constructing torch's first optimizer takes a second.
    torch_optimizer = torch.optim.Adam(torch_network.parameters(), _LEARNING_RATE, fused=True)
    train = partial(fit, epochs=epochs, schedule="one_cycle")
    train_data = make_windows(train_indices), targets.flatten()[train_indices]
    fused_seconds = train(fused_network, *train_data, lr=_LEARNING_RATE).seconds
    torch_seconds = train(torch_network, *train_data, optimizer=torch_optimizer).seconds

    print(f"{'':28}{'mean absolute error':>20}{'training':>10}")
    print(f"{'naive (same day last week)':28}{compute_mae(sales[:, -_TEST_DAYS - 7 : -7]):20.0f}")
    for name, network, seconds in (
        ("deepembed_ext", fused_network, fused_seconds),
        ("PyTorch", torch_network, torch_seconds),
    ):
        outputs = predict(network, make_windows(test_indices)).view(store_count, _TEST_DAYS)
        forecast = (outputs / _TARGET_SCALE + mean_log_sales).exp()
        print(f"{name:28}{compute_mae(forecast):20.0f}{seconds:8.1f} s")
    print(f"\nThe same network trained {torch_seconds / fused_seconds:.1f}x as fast.")
