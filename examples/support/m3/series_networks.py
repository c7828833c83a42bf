"""One small network per series, trained together to amortize the overhead of each step.

Each network maps `[windows, series, lags]` to `[windows, series, horizon]`. No weights are shared.
"""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import deepembed_ext as de

HIDDEN_SIZE, LEARNING_RATE = 20, 1e-2


class BatchedLinear(nn.Module):
    """One linear layer per series, on inputs of shape [series, windows, in_features]."""

    def __init__(self, series_count: int, in_features: int, out_features: int) -> None:
        super().__init__()
        bound = in_features**-0.5
        self.weight = nn.Parameter(
            torch.empty(series_count, in_features, out_features).uniform_(-bound, bound)
        )
        # 0.5 is the midpoint of the scaled targets, and makes the ReLU units active initially.
        self.bias = nn.Parameter(torch.full((series_count, 1, out_features), 0.5))

    def forward(self, values: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, values, self.weight)


class FeedForward(nn.Module):
    def __init__(self, series_count: int, lag_count: int, horizon: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            BatchedLinear(series_count, lag_count, HIDDEN_SIZE),
            nn.ReLU(),
            BatchedLinear(series_count, HIDDEN_SIZE, horizon),
        )

    def forward(self, windows: Tensor) -> Tensor:
        return self.layers(windows.transpose(0, 1)).transpose(0, 1)


class ReluLSTM(nn.Module):
    def __init__(self, series_count: int, horizon: int) -> None:
        super().__init__()
        self.lstms = nn.ModuleList(
            de.nn.LSTM(1, HIDDEN_SIZE, activation="relu") for _ in range(series_count)
        )
        self.head = BatchedLinear(series_count, HIDDEN_SIZE, horizon)

    def forward(self, windows: Tensor) -> Tensor:
        by_series = windows.permute(1, 2, 0)[..., None].contiguous()
        final_states = [
            lstm(x, last_only=True)[0] for lstm, x in zip(self.lstms, by_series, strict=True)
        ]
        return self.head(torch.stack(final_states)).transpose(0, 1)


class TorchReluLSTM(nn.Module):
    """A copy of a `ReluLSTM` in PyTorch ops, with one batched GEMM per step for all series."""

    def __init__(self, network: ReluLSTM) -> None:
        super().__init__()
        parameters = [
            (lstm.weight_ih_l0, lstm.bias_ih_l0, lstm.bias_hh_l0, lstm.weight_hh_l0)
            for lstm in network.lstms
        ]
        i, f, g, o = (
            torch.stack([torch.column_stack(lstm_parameters) for lstm_parameters in parameters])
            .detach()
            .chunk(4, 1)
        )
        self.weight = nn.Parameter(torch.cat([i, f, o, g], 1))
        self.head = deepcopy(network.head)

    def forward(self, windows: Tensor) -> Tensor:
        # Two rows of ones carry the biases. Windows come last, so that each gate is one block.
        first_step, *later_steps = F.pad(
            windows.permute(2, 1, 0)[:, :, None], (0, 0, 0, 2), value=1.0
        )
        gates, g = (self.weight[..., :3] @ first_step).split(3 * HIDDEN_SIZE, 1)
        i, _, o = gates.sigmoid().chunk(3, 1)
        c = i * g.relu()  # never negative, so h = o * c needs no second ReLU
        for x in later_steps:
            gates, g = torch.bmm(self.weight, torch.cat([x, o * c], 1)).split(3 * HIDDEN_SIZE, 1)
            i, f, o = gates.sigmoid().chunk(3, 1)
            c = torch.addcmul(f * c, i, g.relu())
        return self.head((o * c).mT).transpose(0, 1)


def train(network: nn.Module, inputs: Tensor, targets: Tensor, step_count: int) -> None:
    """Runs `step_count` full-batch Adam steps, as one epoch to avoid per-epoch overhead."""
    rows = torch.arange(len(inputs)).repeat(step_count)
    de.fit(
        network,
        inputs[rows],
        targets[rows],
        epochs=1,
        batch_size=len(inputs),
        shuffle=False,
        lr=LEARNING_RATE,
        replay=True,
        progress=False,
    )


def train_with_torch(network: nn.Module, inputs: Tensor, targets: Tensor, step_count: int) -> None:
    """Applies the same updates as `train`, with a PyTorch loop."""
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)
    for _ in range(step_count):
        optimizer.zero_grad()
        F.mse_loss(network(inputs), targets).backward()
        optimizer.step()
