"""Memory use must stay constant during long training runs."""

import gc
import os
from pathlib import Path

import pytest
import torch

import deepembed_ext as de

from .layer_cases import LAYER_CASES

STATM_PATH = Path("/proc/self/statm")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not STATM_PATH.exists(), reason="needs /proc")]


def get_resident_bytes():
    gc.collect()
    return int(STATM_PATH.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(
    ("name", "replay"),
    [("table network", False), ("series network", True), ("convolutional network", True)],
)
def test_memory_is_constant_over_ten_thousand_steps(name, replay, set_threads):
    set_threads(1)
    net, inputs = LAYER_CASES[name](0.1)
    inputs = [input[:30].repeat(100, *[1] * (input.dim() - 1)) for input in inputs]
    target, memory_samples = torch.randn_like(net(*inputs)), []

    def record_memory(history):
        if len(history.train_loss) in (10, 100):
            memory_samples.append(get_resident_bytes())
        return False

    history = de.fit(
        net, inputs, target, epochs=100, batch_size=30, replay=replay, stop=record_memory
    )
    assert len(history.step_loss) == 10_000
    # The history itself takes 32 bytes per step.
    assert memory_samples[1] - memory_samples[0] < 9000 * 120
