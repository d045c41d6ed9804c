import pytest
import torch

from octavo.bench import gdn

CPU = torch.device("cpu")


def test_every_case_is_checked_and_timed():
    rows = list(gdn.measure(CPU))
    assert len({(row.case, row.contender) for row in rows}) == 6
    assert all(row.seconds > 0 and 0 < row.error < gdn.ERROR_LIMIT for row in rows)


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(gdn, "chunk_gated_delta_rule", lambda q, k, v, *gates, **options: (v, None))
    with pytest.raises(RuntimeError, match="octavo is wrong"):
        next(gdn.measure(CPU))
