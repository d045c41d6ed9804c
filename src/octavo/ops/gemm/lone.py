"""The block-FP8 product of a lone token, for weights of some tens of MB. It sums in FP32, without matrix instructions.

Small programs fill every multiprocessor, and hold their rows in registers from before the previous kernel has ended.
"""

import triton
import triton.language as tl
from torch import Tensor

from octavo.formats import BLOCK
from octavo.ops.device_code import await_inputs, launch, let_next_start
from octavo.ops.fp8 import decoded, for_kernel
from octavo.ops.gemm.product import Product
from octavo.ops.tiles import Tile

RUN = tl.constexpr(16)  # the columns of one load by one thread
_BLOCK = tl.constexpr(BLOCK)


def multiply(product: Product, tile: Tile) -> Tensor:
    """For arranged weights, whose rows come in groups of 16. The tile's height must divide that."""
    x, w = for_kernel(product.x), for_kernel(product.w)
    bias = None if product.bias is None else product.bias.contiguous()
    out = x.new_empty((1, len(w)), dtype=product.dtype)
    launch(
        lone_kernel, (len(w) // tile["height"],), x.device, x, product.x_scale, product.x_scale.stride(1), w,
        product.w_scale, bias, out, w.shape[1], tile["height"], 32 * tile["warps"], num_warps=tile["warps"],
    )  # fmt: skip
    return out


@triton.jit
def widened(piece):
    """`[rows, threads, RUN]` in FP32."""
    return decoded(piece).to(tl.float32).reshape(piece.shape[0], piece.shape[1] // RUN, RUN)


@triton.jit(do_not_specialize=["x_scale_stride"])
def lone_kernel(
    x, x_scale, x_scale_stride, w, w_scale, bias, out, K: tl.constexpr, ROWS: tl.constexpr, THREADS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    PIECE: tl.constexpr = THREADS * RUN
    PIECES: tl.constexpr = (K + PIECE - 1) // PIECE
    BLOCKS: tl.constexpr = (K + _BLOCK - 1) // _BLOCK
    let_next_start(EARLY)
    first = tl.program_id(0) * ROWS
    n, columns, runs = first + tl.arange(0, ROWS), tl.arange(0, PIECE)[None, :], tl.arange(0, THREADS)[None, :]
    weights: tl.tuple = ()
    scales: tl.tuple = ()
    for i in tl.static_range(PIECES):
        k, block = i * PIECE + columns, (i * PIECE + runs * RUN) // _BLOCK
        weights += (tl.load(w + n[:, None].to(tl.int64) * K + k, k < K, other=0.0),)
        scales += (tl.load(w_scale + first // _BLOCK * BLOCKS + block, block < BLOCKS, other=0.0),)
    await_inputs(EARLY)
    sums = tl.zeros([ROWS, THREADS], tl.float32)
    for i in tl.static_range(PIECES):
        k, block = i * PIECE + columns, (i * PIECE + runs * RUN) // _BLOCK
        scale = scales[i] * tl.load(x_scale + block * x_scale_stride, block < BLOCKS, other=0.0)
        sums += tl.sum(widened(weights[i]) * widened(tl.load(x + k, k < K, other=0.0)), 2) * scale
    result = tl.sum(sums, 1)
    if bias is not None:
        result += tl.load(bias + n).to(tl.float32)
    tl.store(out + n, result)
