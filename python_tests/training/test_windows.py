import pytest
import torch

import deepembed_ext as de
from deepembed_ext.bench.measure import measure_peak_bytes


def test_windows_equal_their_stack():
    series, starts = torch.randn(30, 3), torch.tensor([25, 0, 7, 7])
    windows, stack = (
        de.Windows(series, 5, starts),
        torch.stack([series[start : start + 5] for start in starts]),
    )
    assert windows.shape == stack.shape
    assert torch.equal(windows[:], stack)
    assert torch.equal(de.predict(torch.nn.Identity(), windows, batch_size=3), stack)
    assert len(de.Windows(series, 5)) == 26


def test_windows_serve_as_a_target_of_many_steps():
    series = torch.sin(torch.arange(600) / 3)
    past, future = de.Windows(series[:-4, None], 12), de.Windows(series[12:], 4)
    net = de.DeepEmbeddedLSTM([], 1, 16, out_features=4, dropout=0)
    history = de.fit(net, (None, past), future, lr=0.02, batch_size=64, schedule="cosine")
    assert history.train_loss[-1] < 0.02


def test_only_a_batch_of_windows_is_built():
    series = torch.randn(200_000, 4)
    windows = de.Windows(series, 500)
    assert measure_peak_bytes(lambda: windows.take(torch.arange(8))) < 2 * 8 * 500 * 4 * 4


@pytest.mark.parametrize(
    ("length", "starts"), [(0, None), (11, None), (3, [8]), (3, [-1]), (3, [0.5])]
)
def test_a_window_outside_the_series_raises_value_error(length, starts):
    with pytest.raises(ValueError, match=r"length|start"):
        de.Windows(torch.zeros(10), length, starts)
