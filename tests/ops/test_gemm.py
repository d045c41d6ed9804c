import logging
import math
import random

import pytest
import torch

from octavo.formats import FP8, Scheme, quantize_weight
from octavo.formats.activation import Activation
from octavo.log import warn_once
from octavo.ops import gemm_a8w8, gemm_a8w8_blockscale, gemm_a8w8_bpreshuffle, shuffle_weight
from octavo.ops.backends import Backend
from octavo.ops.gemm.arranged import arrange_weight, linear
from octavo.ops.quant import quantize_input
from octavo.ops.tiles import architecture_table
from tests.support.measures import ALL_BACKENDS, PORTABLE, relative_error

# Rounding the result to BF16 alone costs 0.17%.
TOLERANCE = 0.003


def draw(rows, columns, dtype, device, mean=0.0):
    if dtype == torch.int8:
        return torch.randint(-128, 128, (rows, columns), dtype=dtype, device=device)
    return (torch.randn(rows, columns, device=device) + mean).to(dtype)


def per_row_problem(m, n, k, dtype, device, mean=0.0):
    x, w = draw(m, k, dtype, device, mean), draw(n, k, dtype, device, mean)
    x_scale, w_scale = (torch.rand(rows, 1, device=device) + 0.5 for rows in (m, n))
    return x, w, x_scale, w_scale, (x.double() * x_scale) @ (w.double() * w_scale).T


def block_problem(m, n, k, device, mean=0.0):
    x, w = draw(m, k, FP8, device, mean), draw(n, k, FP8, device, mean)
    x_scale = torch.rand(m, math.ceil(k / 128), device=device) + 0.1
    w_scale = torch.rand(math.ceil(n / 128), math.ceil(k / 128), device=device) + 0.1
    of_k, of_n = torch.arange(k, device=device) // 128, torch.arange(n, device=device) // 128
    return x, w, x_scale, w_scale, (x.double() * x_scale[:, of_k]) @ (w.double() * w_scale[of_n][:, of_k]).T


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32])
def test_shuffle_follows_the_published_offsets(dtype):
    n, k, padded, run = 32, 40, 64, 16 // dtype.itemsize
    w = torch.randint(1, 100, (2, n, k), dtype=dtype)
    shuffled = shuffle_weight(w, pad_k_to=32)
    expected = torch.zeros(2, n * padded, dtype=dtype)
    for row in range(n):
        for column in range(k):
            offset = row // 16 * 16 * padded + column // run * 16 * run + row % 16 * run + column % run
            expected[:, offset] = w[:, row, column]
    assert shuffled.shape == (2, n, padded) and torch.equal(shuffled.flatten(1), expected)
    assert (shuffled.is_shuffled, shuffled.aiter_original_k, shuffled.aiter_padded_k) == (True, k, padded)
    assert not hasattr(shuffle_weight(shuffled.clone()), "aiter_padded_k")


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((24, 32), {}, "N must be"),
        ((16, 48), {}, "K must be"),
        ((16, 48), dict(pad_k_to=24), "K must be"),
        ((16, 32), dict(pad_k_to=-1), "pad_k_to"),
        ((16, 32), dict(layout=(32, 32)), "layout"),
        ((16, 32), dict(layout=16), "layout"),
        ((32,), {}, "shape"),
    ],
)
def test_shuffle_refuses(shape, options, message):
    with pytest.raises(ValueError, match=message):
        shuffle_weight(torch.zeros(shape, dtype=torch.int8), **options)


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize("dtype", [FP8, torch.int8])
@pytest.mark.parametrize("m", [0, 1, 64, 65, 300, 1100])
def test_per_row_products_match_fp64(device, backend, dtype, m):
    n, k = (528, 2864) if device.type == "cuda" else (96, 304)
    x, w, x_scale, w_scale, exact = per_row_problem(m, n, k, dtype, device)
    bias = torch.randn(n, device=device) * (k**0.5 if dtype == FP8 else 1e5)
    # A copy loses the attributes of a shuffled weight.
    shuffled = gemm_a8w8_bpreshuffle(
        x, shuffle_weight(w, pad_k_to=128).clone(), x_scale, w_scale, bias, backend=backend
    )
    plain = gemm_a8w8(x, w, x_scale, w_scale, backend=backend)
    assert shuffled.shape == plain.shape == (m, n) and plain.dtype == torch.bfloat16
    assert relative_error(shuffled, exact + bias) < TOLERANCE
    assert relative_error(plain, exact) < TOLERANCE


@pytest.mark.parametrize("backend", [*PORTABLE, "auto"])
@pytest.mark.parametrize(("n", "k"), [(48, 1), (96, 130), (48, 696), (96, 10944)])
def test_padding_changes_no_value(device, backend, n, k):
    x, w, x_scale, w_scale, exact = per_row_problem(3, n, k, FP8, device)
    # What lies beside the rows of x must not be read.
    surrounded = torch.full((3, k + 16), torch.nan, device=device).to(FP8)
    surrounded[:, :k] = x
    outs = [
        gemm_a8w8_bpreshuffle(surrounded[:, :k], shuffle_weight(w, pad_k_to=to), x_scale, w_scale, backend=backend)
        for to in (32, 512)
    ]
    assert torch.equal(*outs)
    assert relative_error(outs[0], exact) < TOLERANCE


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize("m", [0, 1, 65, 300, 1100])
def test_block_product_matches_fp64(device, backend, m):
    *operands, exact = block_problem(m, *((904, 2864) if device.type == "cuda" else (136, 304)), device)
    assert relative_error(gemm_a8w8_blockscale(*operands, backend=backend), exact) < TOLERANCE


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_any_n_and_output_dtype(device, backend, dtype):
    *operands, exact = per_row_problem(1100 if device.type == "cuda" else 20, 37, 64, FP8, device)
    out = gemm_a8w8(*operands, dtype=dtype, backend=backend)
    assert out.dtype == dtype and relative_error(out, exact) < 0.001


@pytest.mark.parametrize("seed", range(6))
def test_random_shapes(device, seed):
    size = random.Random(seed).randint
    m, n, k = size(1, 70), size(1, 200), size(1, 400)
    *operands, exact = per_row_problem(m, n, k, FP8, device)
    assert relative_error(gemm_a8w8(*operands, backend="triton"), exact) < TOLERANCE
    *operands, exact = block_problem(m, n, k, device)
    assert relative_error(gemm_a8w8_blockscale(*operands, backend="triton"), exact) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ALL_BACKENDS[1:])
@pytest.mark.parametrize("m", [1, 64, 4200])
def test_long_sums_do_not_drift(device, backend, m):
    x, w, x_scale, w_scale, exact = per_row_problem(m, 5120, 17408, FP8, device, mean=0.5)
    out = gemm_a8w8_bpreshuffle(x, shuffle_weight(w), x_scale, w_scale, backend=backend)
    assert relative_error(out, exact) < TOLERANCE
    *operands, exact = block_problem(m, 5120, 17408, device, mean=0.5)
    assert relative_error(gemm_a8w8_blockscale(*operands, backend=backend), exact) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ALL_BACKENDS[1:])
def test_outputs_beyond_32_bit_offsets(device, backend):
    x, w = draw(8650, 64, FP8, device), draw(248320, 64, FP8, device)
    ones = torch.ones(248320, 1, device=device)
    out = gemm_a8w8(x, w, ones[:8650], ones, backend=backend)
    assert relative_error(out[-3:], x[-3:].double() @ w.double().T) < TOLERANCE


@pytest.mark.hopper
def test_unaligned_rows_are_logged(device, caplog):
    warn_once.cache_clear()
    with caplog.at_level(logging.WARNING, "octavo"):
        gemm_a8w8(*per_row_problem(3, 48, 130, FP8, device)[:4])
    assert "multiples of 16 bytes" in caplog.text


@pytest.mark.parametrize("backend", ["reference", "triton", "auto"])
def test_int8_blocks(device, backend):
    x, w = torch.randn(20, 300, device=device), torch.randn(150, 300, device=device)
    w[128:] *= 4
    w[:, 128:256] /= 8
    quantized = quantize_weight(w, Scheme.INT8_BLOCK)
    out = linear(Activation(x), arrange_weight(quantized, backend=backend), dtype=torch.float32, backend=backend)
    assert relative_error(out[:, :150], x.double() @ w.double().T) < 0.02


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize("scheme", [Scheme.FP8, Scheme.INT8, Scheme.FP8_BLOCK])
def test_arranged_weights_and_their_views(device, backend, scheme):
    x, w = torch.randn(5, 136, device=device), torch.randn(150, 136, device=device)
    quantized = quantize_weight(w, scheme)
    weight = arrange_weight(quantized, backend=Backend(backend))
    assert weight.shuffled == (scheme is not Scheme.FP8_BLOCK)
    whole = linear(Activation(x), weight, dtype=torch.float32, backend=backend)
    assert relative_error(whole[:, :150], x @ quantized.dequantize().T) < 0.04
    assert (whole[:, 150:] == 0).all()
    tail = weight.rows(128, 150)
    assert tail.values.untyped_storage().data_ptr() == weight.values.untyped_storage().data_ptr()
    torch.testing.assert_close(linear(Activation(x), tail, dtype=torch.float32, backend=backend), whole[:, 128:])


@pytest.mark.parametrize("backend", PORTABLE)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 96, 2100), (3, 5, 40), (1, 130, 4104)])
def test_thin_unquantized_products(device, backend, m, n, k):
    x, w = torch.randn(m, k + 8, device=device).bfloat16()[:, :k], torch.randn(n, k, device=device).bfloat16()
    bias = torch.randn(n, device=device).bfloat16()
    out = linear(Activation(x), arrange_weight(w, backend=backend), bias, dtype=torch.bfloat16, backend=backend)
    assert relative_error(out, x.double() @ w.double().T + bias) < TOLERANCE


def check_lone_product(n, k, backend, device):
    # Blocks of unlike sizes show a scale that is taken from the wrong one.
    sizes = (0.2 + torch.rand(math.ceil(n / 128) + 1, math.ceil(k / 128))).to(device)
    sizes = sizes.repeat_interleave(128, 0).repeat_interleave(128, 1)[:, :k]
    w = quantize_weight(torch.randn(n, k, device=device) * sizes[:n], Scheme.FP8_BLOCK)
    weight = arrange_weight(w, backend=backend)
    x = quantize_input((torch.randn(1, k, device=device) + 0.5) * sizes[-1], weight.input_format, backend=backend)
    bias = torch.randn(len(weight.values), device=device)
    out = linear(x, weight, bias, dtype=torch.float32, backend=backend)
    exact = x.quantized.dequantize()[:, :k].double() @ w.dequantize().double().T + bias[:n]
    assert relative_error(out[:, :n], exact) < 1e-5  # the matrix instructions would lose more


@pytest.mark.parametrize(("height", "warps", "n", "k"), [(16, 2, 150, 136), (4, 1, 272, 1300), (1, 4, 16, 2048)])
def test_lone_product_matches_fp64(device, monkeypatch, height, warps, n, k):
    monkeypatch.setattr("octavo.ops.gemm.arranged.multiply", None)
    check_lone_product(n, k, Backend("triton", overrides={"gemm.lone": {"height": height, "warps": warps}}), device)


@pytest.mark.hopper
@pytest.mark.parametrize("rule", architecture_table("sm_90").rules["gemm.lone"][:-1], ids=lambda rule: str(rule.when))
def test_each_shipped_lone_tile(device, rule):
    check_lone_product(rule.when["n"], rule.when["k"], Backend(), device)


@pytest.mark.hopper
@pytest.mark.parametrize(("tokens", "stages"), [(128, 6), (192, 5), (256, 4)])
def test_each_tile_for_many_tokens(device, tokens, stages):
    backend = Backend("hopper", overrides={"gemm.hopper": {"m": tokens, "stages": stages}})
    x, w, x_scale, w_scale, exact = per_row_problem(4200, 1104, 1408, FP8, device)
    bias = torch.randn(1104, device=device) * exact.std().float()
    out = gemm_a8w8_bpreshuffle(x, shuffle_weight(w), x_scale, w_scale, bias, backend=backend)
    assert relative_error(out, exact + bias) < TOLERANCE
    *operands, exact = block_problem(4200, 1104, 1408, device)
    assert relative_error(gemm_a8w8_blockscale(*operands, backend=backend), exact) < TOLERANCE


def test_autocast_and_gradients_do_not_reach_the_reference():
    x, w, x_scale, w_scale, exact = per_row_problem(4, 16, 64, FP8, "cpu")
    with torch.autocast("cpu", torch.bfloat16):
        out = gemm_a8w8(x, w, x_scale.requires_grad_(), w_scale, dtype=torch.float32, backend="reference")
    assert not out.requires_grad and relative_error(out, exact) < 1e-6


def test_a_short_weight_raises_both_errors():
    x, w, x_scale, w_scale, _ = per_row_problem(2, 16, 64, FP8, "cpu")
    for kind in (ValueError, RuntimeError):
        with pytest.raises(kind, match=r"WQ K >= XQ K.*32.*64"):
            gemm_a8w8_bpreshuffle(x, shuffle_weight(w[:, :32]), x_scale, w_scale)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(xq=torch.zeros(2, 64)), "xq must have dtype"),
        (dict(xq=torch.zeros(1, 2, 64, dtype=FP8)), "xq must have shape"),
        (dict(wq=torch.zeros(16, 64, dtype=torch.int8)), "wq must have dtype"),
        (dict(wq=torch.zeros(16, 80, dtype=FP8)), "shuffle_weight"),
        (dict(x_scale=torch.ones(2)), "x_scale"),
        (dict(w_scale=torch.ones(16, 1, dtype=torch.bfloat16)), "w_scale"),
        (dict(bias=torch.ones(15)), "bias"),
        (dict(dtype=torch.int32), "dtype must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(change, message):
    arguments = dict(zip(("xq", "wq", "x_scale", "w_scale"), per_row_problem(2, 16, 64, FP8, "cpu"), strict=False))
    with pytest.raises(ValueError, match=message):
        gemm_a8w8_bpreshuffle(**arguments | change)


def test_plain_products_refuse_shuffled_weights_and_wrong_blocks():
    x, w, x_scale, w_scale, _ = block_problem(2, 256, 256, "cpu")
    with pytest.raises(ValueError, match="shuffled"):
        gemm_a8w8_blockscale(x, shuffle_weight(w), x_scale, w_scale)
    with pytest.raises(ValueError, match=r"w_scale must have shape \[2, 2\]"):
        gemm_a8w8_blockscale(x, w, x_scale, w_scale[:1])
