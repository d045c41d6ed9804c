import sys

import pytest

from examples import train_moe


def test_mxfp8_halves_the_loss_and_ends_near_bf16(device):
    bf16, mxfp8 = (train_moe.train(product, 100, 128, device) for product in train_moe.PRODUCTS.values())
    assert mxfp8 != bf16
    assert train_moe.final_loss(mxfp8) <= mxfp8[0] / 2
    assert train_moe.final_loss(mxfp8) == pytest.approx(train_moe.final_loss(bf16), rel=0.02)


def test_the_command_plots_both_curves(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    plot = tmp_path / "loss.svg"
    monkeypatch.setattr(sys, "argv", ["train_moe.py", "--steps", "2", "--batch", "16", "--plot", str(plot)])
    train_moe.main()
    assert "BF16" in plot.read_text() and "MXFP8" in plot.read_text()
    assert "from BF16" in capsys.readouterr().out
