"""The error of FP8 attention by context length, where the sums of other kernels drift."""

from collections.abc import Iterator

import torch

from octavo.bench.attention import QWEN, Workload
from octavo.bench.measurement import Measurement

DATA = {
    "V of mean 1": {"v_mean": 1.0, "q_spread": 1.0},
    "V of mean 1, flat scores": {"v_mean": 1.0, "q_spread": 0.02},
    "V of mean 0": {"v_mean": 0.0, "q_spread": 1.0},
}
# Sequences and queries. Splitting the keys shortens the sums and hides drift,
# so the first two fill an H100 without it.
PHASES = {"prefill": (1, 682), "decode": (33, 1), "decode, split": (1, 1)}


def measure(device: torch.device) -> Iterator[Measurement]:
    on_gpu = device.type == "cuda"
    for keys in (1024, 4096, 16384, 61440, 131072) if on_gpu else (1024,):
        for phase, (batch, queries) in PHASES.items():
            for name, data in DATA.items():
                size = (batch, queries) if on_gpu else (min(batch, 2), min(queries, 16))
                load = Workload(device, QWEN, *size, keys, v_mean=data["v_mean"], q_spread=data["q_spread"])
                yield Measurement("drift", f"{phase}, {keys} keys", name, error=load.error())
