"""DeepSeek-V4's residual streams, its routers and its clamped gate."""

import torch

from octavo.ops.activation import silu_and_mul
from octavo.ops.moe_routing import arrange_router, route
from octavo.ops.moe_routing.problem import Routing
from octavo.ops.streams import arrange_gates, read_streams, settle_streams
from octavo.ops.streams.problem import BLOCK_LOGITS, MIXING, STREAMS, Streams
from octavo.selftest.table import Probe, case

HIDDEN = 1024


def _streams(probe: Probe, tokens: int) -> Streams:
    return Streams(probe.normal(tokens, STREAMS, HIDDEN), probe.scales(tokens, MIXING), probe.normal(tokens, HIDDEN))


@case(read_streams, 0.01, tokens=3)
@case(read_streams, 0.01, "16-bit", tokens=17)
def block_input(probe: Probe, tokens: int) -> object:
    weight = probe.normal(BLOCK_LOGITS, STREAMS * HIDDEN, dtype=torch.float32) / HIDDEN**0.5
    gates = arrange_gates(weight, probe.scales(3), probe.scales(BLOCK_LOGITS), norm_eps=1e-6, eps=1e-6, rounds=20)
    return read_streams(_streams(probe, tokens), gates, probe.scales(HIDDEN), backend=probe.backend)


@case(settle_streams, 0.01)
def last_mix(probe: Probe) -> object:
    return settle_streams(_streams(probe, 3), backend=probe.backend)


@case(route, 1e-4, by=["softplus", "table"])
def deepseek_routing(probe: Probe, by: str) -> object:
    weight, table = probe.normal(16, HIDDEN, spread=HIDDEN**-0.5), probe.integers(16, 9, 2) if by == "table" else None
    router = arrange_router(Routing(16, 2, "sqrtsoftplus", shared="plain"), weight, None, table)
    return route(probe.normal(5, HIDDEN), router, probe.integers(9, 5), backend=probe.backend)


@case(silu_and_mul, 0.01, clamp=0.5)
def clamped_silu(probe: Probe, clamp: float) -> object:
    return silu_and_mul(*probe.normal(2, 3, HIDDEN), limit=clamp, backend=probe.backend)
