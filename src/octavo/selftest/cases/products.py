"""The dense products and the experts. K is long enough to fill every pipeline, and N ends inside a tile."""

from dataclasses import replace

import torch
from torch import Tensor

from octavo import ops
from octavo.formats import Scheme, quantize_activation, quantize_weight
from octavo.formats.activation import Activation
from octavo.formats.ggml import TYPES, GgmlTensor
from octavo.ops.gemm.arranged import arrange_weight, linear
from octavo.ops.gemm_fp4 import Fp4Weight, arrange_fp4
from octavo.ops.mmq import expand, mmq
from octavo.ops.moe_routing import arrange_router, route
from octavo.ops.moe_routing.problem import Routing
from octavo.selftest.table import Probe, case

N, K = 272, 1024
EXPERTS, WIDTH = 16, 128


def _operands(probe: Probe, tokens: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return probe.normal(tokens, K, dtype=dtype, spread=20), probe.normal(N, K, dtype=dtype, spread=20)


@case(ops.gemm_a8w8_bpreshuffle, 0.01, "fp8", tokens=[5, 70, 600])
def preshuffled(probe: Probe, tokens: int) -> object:
    x, w = _operands(probe, tokens, probe.fp8)
    scales = probe.scales(tokens, 1), probe.scales(N, 1)
    return ops.gemm_a8w8_bpreshuffle(x, ops.shuffle_weight(w), *scales, backend=probe.backend)


@case(ops.gemm_a8w8, 0.01, "int8", tokens=[5, 150])
def plain_int8(probe: Probe, tokens: int) -> object:
    scales, bias = (probe.scales(tokens, 1), probe.scales(N, 1)), probe.normal(N, spread=1e4)
    return ops.gemm_a8w8(*_operands(probe, tokens, torch.int8), *scales, bias, backend=probe.backend)


@case(ops.gemm_a8w8_blockscale, 0.01, "fp8", tokens=[5, 150])
def blockscaled(probe: Probe, tokens: int) -> object:
    scales = probe.scales(tokens, K // 128), probe.scales(-(-N // 128), K // 128)
    return ops.gemm_a8w8_blockscale(*_operands(probe, tokens, probe.fp8), *scales, backend=probe.backend)


def _exact_in_fp8(probe: Probe, tokens: int) -> Activation:
    """Some backends round these inputs and others do not, which then makes no difference."""
    return Activation(quantize_activation(probe.normal(tokens, K), Scheme.FP8).values.bfloat16() / 128)


@case(linear, 0.01, rows=96, tokens=5)
def thin_product(probe: Probe, rows: int, tokens: int) -> object:
    """Unquantized, as GDN's b and a are."""
    weight = arrange_weight(probe.normal(rows, K), backend=probe.backend)
    return linear(Activation(probe.normal(tokens, K)), weight, dtype=torch.bfloat16, backend=probe.backend)


@case(linear, 0.01, "fp8", scheme=Scheme.FP8, tokens=5)
def engine_product(probe: Probe, scheme: Scheme, tokens: int) -> object:
    """With the weights laid out and converted as they are at loading."""
    weight = arrange_weight(quantize_weight(probe.normal(N, K), scheme), backend=probe.backend)
    return linear(_exact_in_fp8(probe, tokens), weight, dtype=torch.bfloat16, backend=probe.backend)


@case(linear, 0.01, rows=1536, columns=4096)
def lone_product(probe: Probe, rows: int, columns: int) -> object:
    """One token in block FP8, in a shape for which a table may name the lone kernel."""
    weight = arrange_weight(quantize_weight(probe.normal(rows, columns), Scheme.FP8_BLOCK), backend=probe.backend)
    signs = probe.normal(1, columns).sign()  # exact in FP8
    return linear(Activation(signs), weight, dtype=torch.bfloat16, backend=probe.backend)


@case(Fp4Weight.multiply, 0.01, "16-bit", scheme=Scheme.MXFP4, tokens=[5, 70])
@case(Fp4Weight.multiply, 0.01, "16-bit", scheme=Scheme.NVFP4, tokens=600)
@case(Fp4Weight.multiply, 0.01, scheme=Scheme.MXFP4, tokens=600)  # where a table says so, in FP8
def four_bit_product(probe: Probe, scheme: Scheme, tokens: int) -> object:
    weight = arrange_fp4(quantize_weight(probe.normal(N, K), scheme), backend=probe.backend)
    return linear(_exact_in_fp8(probe, tokens), weight, dtype=torch.bfloat16, backend=probe.backend)


def ggml_weight(probe: Probe, name: str, rows: int, columns: int) -> GgmlTensor:
    """Every byte is a valid code. Those of the side, as halves of a scale, give a finite one of modest size."""
    zeros = GgmlTensor.zeros(TYPES[name], rows, columns, probe.device)
    codes = probe.integers(256, *zeros.codes.shape, dtype=torch.uint8)
    return replace(zeros, codes=codes, scales=probe.integers(16, *zeros.scales.shape, dtype=torch.uint8) + 24)


# For many tokens, Hopper's path leaves the inputs unrounded.
@case(mmq, 0.02, "int8", kind="Q4_K", tokens=[5, 600])
@case(mmq, 0.02, "int8", kind="Q8_0", tokens=70)
def ggml_product(probe: Probe, kind: str, tokens: int) -> object:
    return mmq(probe.normal(tokens, 512), ggml_weight(probe, kind, N, 512), backend=probe.backend)


@case(expand, 0.004, kind="Q6_K")
def ggml_rows(probe: Probe, kind: str) -> object:
    return expand(ggml_weight(probe, kind, 16, K), torch.bfloat16, probe.indices([9, 0, 15]), backend=probe.backend)


def _stack(probe: Probe, weights: str, n: int, k: int) -> tuple[Tensor, Tensor | None]:
    if weights == "bf16":
        return probe.normal(EXPERTS, n, k, spread=k**-0.5), None
    if weights == "mxfp4":
        values = probe.integers(256, EXPERTS, n, k // 2, dtype=torch.uint8)
        return values, probe.integers(3, EXPERTS, n, k // 32, dtype=torch.uint8) + 120
    scales = (n // 128, k // 128) if weights == "fp8_block" else (n, 1)
    return probe.normal(EXPERTS, n, k, dtype=probe.fp8), probe.scales(EXPERTS, *scales) * k**-0.5


# The CPU's kernels leave out both roundings to FP8.
@case(ops.fused_moe, 0.1, "fp8", weights="fp8", tokens=[2, 200])
@case(ops.fused_moe, 0.1, "fp8", weights="fp8_block", tokens=[20, 600])
@case(ops.fused_moe, 0.015, "16-bit", weights="bf16", tokens=[20, 600])
@case(ops.fused_moe, 0.015, "16-bit", weights="mxfp4", tokens=[20, 200, 600])
def experts(probe: Probe, weights: str, tokens: int) -> object:
    (w1, w1_scale), (w2, w2_scale) = _stack(probe, weights, 2 * WIDTH, K), _stack(probe, weights, K, WIDTH)
    routes = probe.scales(tokens, 2), probe.integers(4, tokens, 2) * 5
    x = probe.normal(tokens, K)
    return ops.fused_moe(x, w1, w2, *routes, w1_scale=w1_scale, w2_scale=w2_scale, backend=probe.backend)


@case(route, 1e-4, "16-bit", tokens=[5, 130])
def routing(probe: Probe, tokens: int) -> object:
    experts = 144  # too many for the thin product
    router = arrange_router(Routing(experts, 2), probe.normal(experts, K, spread=K**-0.5))
    return route(probe.normal(tokens, K), router, backend=probe.backend)
