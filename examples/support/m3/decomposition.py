"""Goyal et al.'s preprocessing (STL, min-max scaling and lag windows) and its inverse."""

import numpy as np
import torch
from statsmodels.tsa.seasonal import STL
from torch import Tensor


class Decomposition:
    """Decomposes `histories`, shape [series, time]. A network forecasts the remainder."""

    def __init__(self, histories: np.ndarray, season: int, horizon: int) -> None:
        # The paper specifies neither STL's settings nor how to extrapolate the trend. A slowly
        # changing season and a constant trend did best on the last 18 training months of M3.
        stl_results = [
            STL(values, season, seasonal=13, seasonal_deg=0).fit() for values in histories
        ]
        self.baseline = np.array(
            [
                result.trend[-1] + np.resize(result.seasonal[-season:], horizon)
                for result in stl_results
            ]
        )
        remainder = np.array([result.resid for result in stl_results])
        self.minimum, self.span = remainder.min(1)[:, None], np.ptp(remainder, axis=1)[:, None]
        scaled = (remainder - self.minimum) / np.where(self.span > 0, self.span, 1)
        self.scaled, self.horizon = torch.from_numpy(scaled).float(), horizon

    def make_windows(self, lag_count: int) -> tuple[Tensor, Tensor]:
        """Returns inputs [windows, series, lag_count] and targets [windows, series, horizon]."""
        windows = self.scaled.unfold(1, lag_count + self.horizon, 1).transpose(0, 1)
        return windows[..., :lag_count].contiguous(), windows[..., lag_count:].contiguous()

    def forecast(self, network: torch.nn.Module, lag_count: int) -> np.ndarray:
        """Adds trend and season to `network`'s forecast from the last `lag_count` remainders."""
        with torch.no_grad():
            scaled = network(self.scaled[None, :, -lag_count:])[0].numpy()
        return self.baseline + self.minimum + self.span * scaled
