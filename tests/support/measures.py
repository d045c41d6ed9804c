import pytest

# Parameters for `backend`. "triton" runs in the interpreter where there is no GPU.
PORTABLE = ["reference", "triton"]
ALL_BACKENDS = [*PORTABLE, pytest.param("hopper", marks=pytest.mark.hopper)]


def relative_error(actual, exact):
    """Relative L2 error in FP64. NaN fails every comparison."""
    actual, exact = actual.double(), exact.double()
    return ((actual - exact).norm() / exact.norm().clamp(min=1e-300)).item()
