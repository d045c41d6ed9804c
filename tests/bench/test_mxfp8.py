import pytest
import torch

from octavo.bench import mxfp8, timing


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(mxfp8, "copy_bandwidth", lambda device: 1e10)


def test_every_layout_and_peer_has_its_rows():
    rows = list(mxfp8.measure(torch.device("cpu")))
    ours = [row.case for row in rows if row.contender == "octavo"]
    assert len(set(ours)) == len(ours) == 2 * 4 * 4 + 1 + 2
    assert {row.contender for row in rows} == {"octavo", mxfp8.LOOP, mxfp8.TORCH}
    assert all(row.seconds > 0 and row.rate > 0 and row.ratio > 0 for row in rows)


def test_a_wrong_result_is_not_timed(monkeypatch):
    quantize = mxfp8.group_quantize_mxfp8

    def wrong_unless_reference(x, backend, **options):
        return quantize(x if backend == "reference" else 2 * x, backend=backend, **options)

    monkeypatch.setattr(mxfp8, "group_quantize_mxfp8", wrong_unless_reference)
    with pytest.raises(RuntimeError, match="is wrong"):
        next(mxfp8.measure(torch.device("cpu")))
