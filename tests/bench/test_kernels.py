"""The suites that have no test of their own, at their small CPU sizes."""

import pytest
import torch

from octavo.bench import attention, kernels

CPU = torch.device("cpu")


@pytest.mark.parametrize("suite", ["attention", "gemm", "scheduler"])
def test_a_suite_times_every_case(suite):
    rows = list(kernels.measure([suite], CPU))
    assert rows and all(row.suite == suite and row.seconds > 0 for row in rows)


def test_drift_reports_errors():
    errors = [row.error for row in kernels.measure(["drift"], CPU)]
    assert len(errors) == 9 and all(0 < error < attention.ERROR_LIMIT for error in errors)


def test_wrong_attention_is_not_timed(monkeypatch):
    attend = attention.unified_attention
    monkeypatch.setattr(attention, "unified_attention", lambda *args, **options: 1.1 * attend(*args, **options))
    with pytest.raises(RuntimeError, match="is wrong"):
        next(attention.measure(CPU))


def test_an_unknown_suite_is_refused_before_any_runs():
    with pytest.raises(ValueError, match="suite must be one of"):
        next(kernels.measure(["scheduler", "atention"], CPU))
