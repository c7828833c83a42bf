import gc

import pytest
import torch

from .backends import BACKENDS
from .helpers import make_backend_fixture


def pytest_collection_finish():
    gc.freeze()  # so that later collections skip the imported modules and the test items


@pytest.fixture(autouse=True)
def set_seed_and_strict_mode(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("DEEPEMBED_STRICT", "1")


@pytest.fixture
def fallbacks(monkeypatch, set_seed_and_strict_mode):
    """Allows PyTorch fallbacks, which are otherwise errors in the tests."""
    monkeypatch.delenv("DEEPEMBED_STRICT")


backend = make_backend_fixture(BACKENDS)


@pytest.fixture
def set_threads():
    previous_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous_count)
