import json

import pytest
import torch

from octavo.bench import kernels
from octavo.bench.measurement import Measurement
from octavo.bench.report import Report
from tests.support.commands import refusal_of, run_octavo

ROWS = [
    Measurement("gemm", "[bold]4096 x $N$", "octavo", 25e-6, 1250.4, "TFLOP/s", 1.08, "torch", 0.0018),
    Measurement("gemm", "[bold]4096 x $N$", "torch", 27e-6, 1157.8, "TFLOP/s"),
    Measurement("drift", "128K keys", "octavo", error=0.01),
]


def test_a_run_that_fails_leaves_what_it_had_measured(capsys, tmp_path):
    def failing():
        yield from ROWS
        raise RuntimeError("wrong result")

    report = Report("kernels", torch.device("cpu"), {}, tmp_path / "out.json", tmp_path / "out.PNG")
    with pytest.raises(RuntimeError, match="wrong result"):
        report.collect(failing())
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "[bold]4096 x $N$ octavo 25 µs 1,250 TFLOP/s 1.08 x torch 0.18%" in lines
    assert "128K keys 1%" in lines
    assert [Measurement(**row) for row in json.loads((tmp_path / "out.json").read_text())["measurements"]] == ROWS
    assert (tmp_path / "out.PNG").read_bytes().startswith(b"\x89PNG")


def test_the_kernels_command_runs_the_suites_that_are_named(capsys, monkeypatch):
    monkeypatch.setattr(kernels, "measure", lambda suites, device: (row for row in ROWS if row.suite in suites))
    outcome = run_octavo(capsys, "bench", "kernels", "--suite", "drift", "--device", "cpu")
    assert (outcome.code, "128K keys" in outcome.out, "TFLOP/s" in outcome.out) == (0, True, False)
    assert "'attention'" in refusal_of(capsys, "bench", "kernels", "--suite", "unknown")
    assert "device must be" in refusal_of(capsys, "bench", "kernels", "--device", "tpu")
