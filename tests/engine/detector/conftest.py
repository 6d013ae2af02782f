import pytest
import torch

from tests.engine.detector.tiny import write_tiny_detector


@pytest.fixture(autouse=True)
def single_thread():
    """One torch thread: on tiny tensors, synchronisation dominates, by 10 times on a loaded machine."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def detector_paths(tmp_path):
    """The paths of a three-class config and its checkpoint."""
    return write_tiny_detector(tmp_path, ["Car", "Truck", "Person"])
