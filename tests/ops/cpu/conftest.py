import pytest
import torch

from octavo.ops.cpu import refusal


@pytest.fixture(autouse=True)
def three_threads():
    """An odd number, so that shares are uneven. The suite's other tests run on one."""
    if reason := refusal():
        pytest.skip(f"no CPU kernel runs: {reason}")
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)
