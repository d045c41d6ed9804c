"""Trains a small mixture of experts twice, in BF16 and in MXFP8, and plots both loss curves.

The model predicts the next byte of Python's own standard library. Both runs start from the same weights and see the
same batches; only the experts' products differ.

    python examples/train_moe.py --plot moe_loss.png
"""

import argparse
import dataclasses
import inspect
import statistics
import time
import typing
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, silu

from octavo.ops import mxfp8_grouped_mm

CONTEXT, WIDTH, HIDDEN, EXPERTS, TOP_K = 8, 128, 128, 8, 2
GroupedProduct = Callable[[Tensor, Tensor, Tensor], Tensor]


def bf16_grouped_mm(x: Tensor, w: Tensor, offs: Tensor) -> Tensor:
    parts = x.tensor_split(offs[:-1].tolist())
    return torch.cat([rows @ weight.T for rows, weight in zip(parts, w, strict=True)])


PRODUCTS: dict[str, GroupedProduct] = {"BF16": bf16_grouped_mm, "MXFP8": mxfp8_grouped_mm}


class Experts(nn.Module):
    """A routed SwiGLU layer with FP32 master weights."""

    def __init__(self, product: GroupedProduct) -> None:
        super().__init__()
        self.product = product
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.gate_up = nn.Parameter(torch.randn(EXPERTS, 2 * HIDDEN, WIDTH) * WIDTH**-0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) * HIDDEN**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        logits, choices = self.router(x).topk(TOP_K)
        # Sorted by expert, the tokens form one ragged group.
        experts, order = choices.flatten().sort(stable=True)
        offs = torch.searchsorted(experts, torch.arange(EXPERTS, device=x.device), right=True)
        gate, up = self.product(x[order // TOP_K].bfloat16(), self.gate_up.bfloat16(), offs).chunk(2, dim=1)
        outputs = self.product(silu(gate) * up, self.down.bfloat16(), offs)
        outputs = outputs[order.argsort()].view(-1, TOP_K, WIDTH)
        return (logits.softmax(1)[..., None] * outputs).sum(1)


def build_model(product: GroupedProduct) -> nn.Module:
    """No path leads around the experts, so the loss shows what their precision costs."""
    embedding = nn.Embedding(256, WIDTH // CONTEXT)
    return nn.Sequential(embedding, nn.Flatten(), Experts(product), nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256))


def train(product: GroupedProduct, steps: int, batch: int, device: torch.device) -> list[float]:
    """The loss at each step."""
    source = "".join(map(inspect.getsource, (argparse, dataclasses, inspect, statistics, typing)))
    windows = torch.tensor(list(source.encode()), device=device).unfold(0, CONTEXT + 1, 1)
    torch.manual_seed(0)
    model = build_model(product).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = []
    for _ in range(steps):
        sample = windows[torch.randint(len(windows), (batch,))]
        loss = cross_entropy(model(sample[:, :-1]), sample[:, -1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def final_loss(losses: list[float]) -> float:
    """The mean over the last tenth of the steps."""
    return statistics.fmean(losses[-max(len(losses) // 10, 1) :])


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small mixture of experts in BF16 and in MXFP8.")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plot", type=Path, default=Path("moe_loss.png"))
    options = parser.parse_args()
    if min(options.steps, options.batch) < 1:
        parser.error("--steps and --batch must be at least 1")
    if not options.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {options.plot.parent}")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        parser.error("the plot needs matplotlib, which Octavo's 'plot' extra installs")

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    finals = {}
    for name, product in PRODUCTS.items():
        start = time.perf_counter()
        losses = train(product, options.steps, options.batch, torch.device(options.device))
        finals[name] = final_loss(losses)
        print(f"{name}: loss {losses[0]:.3f} -> {finals[name]:.3f} in {time.perf_counter() - start:.0f} s", flush=True)
        axes.plot(losses, label=name, linewidth=0.8, alpha=0.8)
    axes.set(xlabel="step", ylabel="loss (nats per byte)")
    axes.legend()
    figure.savefig(options.plot)
    print(f"MXFP8 ends {finals['MXFP8'] / finals['BF16'] - 1:+.2%} from BF16; the curves are in {options.plot}")


if __name__ == "__main__":
    main()
