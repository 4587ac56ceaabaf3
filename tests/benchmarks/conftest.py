import pytest
import torch

from benchmarks.harness import measure


@pytest.fixture
def afresh():
    """Measuring on a CPU takes one thread, and keeps what it has measured."""
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    for cached in (measure.timing, measure.checked, measure._error):
        cached.cache_clear()
