import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def use_single_thread():
    """Test workers run in parallel, and seeded fits are reproducible only at one thread count."""
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(previous_thread_count)


@pytest.fixture(autouse=True)
def assert_working_directory_stays_empty(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cwd")
    monkeypatch.chdir(directory)
    yield
    assert list(directory.iterdir()) == []
