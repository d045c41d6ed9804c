"""The MXFP8 quantizer's schedules and chunks on each layout: the measurements behind its tile table."""

from collections.abc import Iterator

import torch

from octavo.bench.measurement import Measurement
from octavo.bench.mxfp8 import REPRESENTATIONS, checked_call, draw_members, quantized_bytes
from octavo.bench.timing import copy_bandwidth, time_in_turns
from octavo.ops import hardware
from octavo.ops.backends import Backend

FIELDS = "schedule", "load", "rows", "columns", "warps", "stages", "registers", "workers"
VARIANTS = [
    ("direct", "vector", 32, 256, 4, 1, 128, 4),
    ("direct", "vector", 128, 128, 8, 1, 128, 2),
    ("persistent", "vector", 32, 256, 4, 3, 168, 3),
    ("persistent", "vector", 128, 128, 8, 2, 128, 2),
    ("persistent", "descriptor", 32, 256, 4, 3, 168, 3),
    ("persistent", "descriptor", 128, 128, 8, 3, 128, 2),
    ("persistent", "descriptor", 128, 256, 16, 3, 128, 1),
]


def measure(device: torch.device) -> Iterator[Measurement]:
    if hardware.describe(device).architecture != "sm_90":
        return  # these tiles are sized for Hopper
    bandwidth = copy_bandwidth(device)
    for representation in REPRESENTATIONS:
        members = draw_members(representation, 64, 512, 7168, ragged=False)
        x, options = members.draw(device), members.arguments(device) | {"columnwise": True}
        calls = {}
        for variant in VARIANTS:
            backend = Backend("triton", overrides={"mxfp8.quantize": dict(zip(FIELDS, variant, strict=True))})
            calls["{}, {}, {} x {}".format(*variant)] = [checked_call(x, options, (False, True), backend)]
        for name, seconds in time_in_turns(calls, device).items():
            rate = (x.nbytes + quantized_bytes(x.numel(), 2)) / seconds
            case, share = f"{representation}, both directions", rate / bandwidth
            yield Measurement("mxfp8_schedules", case, name, seconds, rate / 1e12, "TB/s", share, "copy bandwidth")
