"""Makropoulos's networks for DEA. Each maps `[sets, units, columns]` to `[sets, units]`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import deepembed_ext as de


class Stacked(nn.Module):
    """Two LSTM layers, whose last state gives every unit's score."""

    def __init__(self, unit_count: int, column_count: int, hidden_size: int) -> None:
        super().__init__()
        self.lstm = de.nn.LSTM(column_count, hidden_size, num_layers=2, batch_first=True)
        self.scores = nn.Linear(hidden_size, unit_count)

    def forward(self, sets: Tensor) -> Tensor:
        return self.scores(self.lstm(sets, last_only=True)[0])


class EncoderDecoder(nn.Module):
    """The decoder reads the encoder's last state at each step. Its last state gives all scores."""

    def __init__(self, unit_count: int, column_count: int, hidden_size: int) -> None:
        super().__init__()
        self.encoder = de.nn.LSTM(column_count, hidden_size, batch_first=True)
        self.decoder = de.nn.LSTM(hidden_size, hidden_size, batch_first=True)
        self.scores = nn.Linear(hidden_size, unit_count)

    def forward(self, sets: Tensor) -> Tensor:
        final_state, _ = self.encoder(sets, last_only=True)
        repeated = final_state[:, None].expand(-1, sets.shape[1], -1)
        return self.scores(self.decoder(repeated, last_only=True)[0])


class Bidirectional(nn.Module):
    """Scores each unit at its own step, where the two directions have seen all of its peers."""

    def __init__(self, column_count: int, hidden_size: int) -> None:
        super().__init__()
        self.lstm = de.nn.LSTM(
            column_count, hidden_size, num_layers=2, batch_first=True, bidirectional=True
        )
        self.score = nn.Linear(2 * hidden_size, 1)

    def forward(self, sets: Tensor) -> Tensor:
        return self.score(self.lstm(sets)[0]).squeeze(-1)


class Attention(nn.Module):
    """At each unit, the decoder reads the encoder's state and the states that it attends to."""

    def __init__(self, column_count: int, hidden_size: int, head_count: int = 4) -> None:
        super().__init__()
        self.head_count = head_count
        self.encoder = de.nn.LSTM(column_count, hidden_size, batch_first=True)
        self.query_key_value = nn.Linear(hidden_size, 3 * hidden_size)
        self.decoder = de.nn.LSTM(2 * hidden_size, hidden_size, batch_first=True)
        self.score = nn.Linear(hidden_size, 1)

    def forward(self, sets: Tensor) -> Tensor:
        states, _ = self.encoder(sets)
        projections = self.query_key_value(states).unflatten(-1, (3, self.head_count, -1))
        context = F.scaled_dot_product_attention(*projections.permute(2, 0, 3, 1, 4))
        decoded, _ = self.decoder(torch.cat([states, context.transpose(1, 2).flatten(2)], -1))
        return self.score(decoded).squeeze(-1)
