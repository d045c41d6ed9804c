"""The products beside torch's, on the shapes of Qwen3.5-27B and on GLM-4.5-Air's K of 10944."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from octavo.bench.measurement import Measurement, relative_error, require_correct
from octavo.bench.timing import Call, copies_past_cache, copy_bandwidth, time_in_turns
from octavo.formats import BLOCK, QuantizedTensor, Scheme, quantize_activation, quantize_weight
from octavo.ops import gemm_a8w8_blockscale, gemm_a8w8_bpreshuffle, shuffle_weight

# N x K: the GDN and attention inputs, their output, the MLP's two, and a K that 128 does not divide.
SHAPES = (16384, 5120), (96, 5120), (14336, 5120), (5120, 6144), (34816, 5120), (5120, 17408), (4096, 10944)
ERROR_LIMIT = 0.003
# Up to this many tokens, reading the weights bounds a product.
MEMORY_BOUND = 64
# Smaller weights take so few microseconds that the launch counts as much as the bandwidth.
STREAMED_BYTES = 80_000_000

Multiply = Callable[[], Tensor]


def measure(device: torch.device) -> Iterator[Measurement]:
    bandwidth = copy_bandwidth(device)
    if device.type != "cuda":
        yield from compare(device, Scheme.FP8, 16, 256, 696, bandwidth)
        return
    for tokens in (8192, 512, 64, 16, 1):
        for scheme in (Scheme.FP8, Scheme.FP8_BLOCK):
            for n, k in SHAPES:
                whole_blocks = scheme is Scheme.FP8 or n % BLOCK == k % BLOCK == 0  # torch refuses others
                if whole_blocks and (tokens > MEMORY_BOUND or n * k >= STREAMED_BYTES):
                    yield from compare(device, scheme, tokens, n, k, bandwidth)
        if tokens <= MEMORY_BOUND:
            yield from compare_packed(device, tokens)


def draw(device: torch.device, scheme: Scheme, m: int, n: int, k: int, mean: float) -> tuple[QuantizedTensor, ...]:
    x, w = (torch.empty(rows, k, device=device).normal_(mean) for rows in (m, n))
    return quantize_activation(x, scheme), quantize_weight(w, scheme)


def contenders(x: QuantizedTensor, w: QuantizedTensor) -> dict[str, Multiply]:
    """Each reads a copy of the weights of its own."""
    if w.scheme is Scheme.FP8_BLOCK:
        x_scale = x.scale.T.contiguous().T
        ours = partial(gemm_a8w8_blockscale, x.values, w.values.clone(), x_scale, w.scale)
    else:
        x_scale = x.scale
        ours = partial(gemm_a8w8_bpreshuffle, x.values, shuffle_weight(w.values, pad_k_to=32), x_scale, w.scale)
    if not x.values.is_cuda or (w.scheme is Scheme.FP8_BLOCK and len(x.values) % 4):  # torch refuses that M
        return {"octavo": ours}
    theirs = partial(torch._scaled_mm, x.values, w.values.clone().T, x_scale, w.scale.T, out_dtype=torch.bfloat16)
    return {"octavo": ours, "torch": theirs}


def compare(device: torch.device, scheme: Scheme, m: int, n: int, k: int, bandwidth: float) -> Iterator[Measurement]:
    case = f"{scheme}, M={m}, {n} x {k}"
    # Sums drift where the data share a sign, so the error is taken on a mean of 0.5, and the time on a mean of 0.
    x, w = draw(device, scheme, m, n, k, mean=0.5)
    sample = slice(None, None, -(-m // 128))
    exact = x.dequantize(torch.float64)[sample] @ w.dequantize(torch.float64).T
    errors = {name: relative_error(multiply()[sample], exact) for name, multiply in contenders(x, w).items()}
    require_correct(case, errors["octavo"], ERROR_LIMIT)
    x, w = draw(device, scheme, m, n, k, mean=0.0)
    copies = [contenders(x, w) for _ in range(copies_past_cache(n * k, most=16) if x.values.is_cuda else 1)]
    seconds = time_in_turns({name: [copy[name] for copy in copies] for name in errors}, device)
    for name, time in seconds.items():
        if m <= MEMORY_BOUND:
            rate = (n * k + m * k + 2 * m * n) / time
            yield Measurement(
                "gemm", case, name, time, rate / 1e12, "TB/s", rate / bandwidth, "copy bandwidth", errors[name]
            )
        else:
            ratio, baseline = (seconds["torch"] / time, "torch") if name == "octavo" else (None, None)
            yield Measurement(
                "gemm", case, name, time, 2 * m * n * k / time / 1e12, "TFLOP/s", ratio, baseline, errors[name]
            )


def compare_packed(device: torch.device, m: int) -> Iterator[Measurement]:
    """The GDN input projections as one product, beside our two and torch's two."""
    (wide, k), (narrow, _) = SHAPES[:2]
    x, w = draw(device, Scheme.FP8, m, wide + narrow, k, mean=0.0)
    parts = [QuantizedTensor(w.values[rows], w.scale[rows], w.scheme) for rows in (slice(wide), slice(wide, None))]
    case, peer = f"packed GDN input, M={m}", "torch, two products"
    exact = x.dequantize(torch.float64) @ w.dequantize(torch.float64).T
    require_correct(case, relative_error(contenders(x, w)["octavo"](), exact), ERROR_LIMIT)

    def both(pair: list[dict[str, Multiply]], name: str) -> list[Tensor]:
        return [multiply[name]() for multiply in pair]

    pairs = [[contenders(x, part) for part in parts] for _ in range(copies_past_cache(w.values.nbytes))]
    calls: dict[str, list[Call]] = {
        "octavo, packed": [contenders(x, w)["octavo"] for _ in pairs],
        "octavo, two products": [partial(both, pair, "octavo") for pair in pairs],
        peer: [partial(both, pair, "torch") for pair in pairs],
    }
    seconds = time_in_turns(calls, device)
    for name, time in seconds.items():
        yield Measurement("gemm", case, name, time, ratio=seconds[peer] / time, baseline=peer)
