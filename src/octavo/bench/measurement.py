"""One row of a benchmark's table."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Measurement:
    """What one contender achieved on one case. Fields that do not apply are None."""

    suite: str
    case: str
    contender: str
    seconds: float | None = None
    rate: float | None = None
    unit: str | None = None  # of `rate`: "TFLOP/s", "TB/s", "tok/s", "GB"
    ratio: float | None = None  # speed relative to `baseline`
    baseline: str | None = None  # another contender, or "copy bandwidth"
    error: float | None = None  # relative L2 against FP64


def relative_error(actual: Tensor, exact: Tensor) -> float:
    return float((actual.double() - exact.double()).norm() / exact.double().norm())


def require_correct(what: str, error: float, limit: float) -> float:
    """Returns `error`. A wrong result is never timed."""
    if not error <= limit:
        raise RuntimeError(f"{what} is wrong: its error is {error:.2%}, above {limit:.2%}")
    return error
