"""The product for few tokens. A program streams 64 rows of weights through a deep ring of buffers.

The weights take the matrix instruction's fixed side of 64 rows, so a single token wastes little. Constant weights
start to load before the previous kernel has ended, which keeps the memory busy between the products of a decode step.
"""

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from octavo.formats import BLOCK
from octavo.ops.device_code import await_inputs, launch
from octavo.ops.gemm.hopper.weights import as_operand, describe_weights, load_weights
from octavo.ops.gemm.product import Product
from octavo.ops.gluon import accumulator_layout, allocate_barriers, barrier, describe_matrix, retire_barriers, tma_load
from octavo.ops.tiles import Tile

MOST_TOKENS = 128  # in one tile
ROWS = gl.constexpr(64)
_BLOCK = gl.constexpr(BLOCK)


def multiply(product: Product, out: Tensor, tile: Tile) -> None:
    (m, k), n = product.x.shape, out.shape[1]
    launch(
        streaming_kernel, (triton.cdiv(m, tile["m"]) * triton.cdiv(n, ROWS.value),), out.device,
        describe_matrix(product.x, [tile["m"], tile["k"]]), describe_weights(product, ROWS.value, tile["k"]),
        product.x_scale, *product.x_scale.stride(), product.w_scale, *product.w_scale.stride(), product.bias, out,
        m, n, k, tile["stages"], product.blocked, product.constant_weights, num_warps=4,
    )  # fmt: skip


@gluon.jit
def block_scales(x_scale, x_stride, w_scale, w_stride, step, K, BLOCKS: gl.constexpr):
    """For each block of a step, the scales of the tokens and of the weights."""
    scales: gl.tuple = ()
    for i in gl.static_range(BLOCKS):
        block = gl.minimum(step * BLOCKS + i, (K - 1) // _BLOCK)  # the operands are zero past K
        scales += (gl.load(x_scale + block * x_stride), gl.load(w_scale + block * w_stride))
    return scales


@gluon.jit
def add_blocks(sums, w, x, scales):
    """All of a step's blocks multiply at once, each into a sum of its own, which is then scaled."""
    BLOCKS: gl.constexpr = len(scales) // 2
    parts: gl.tuple = ()
    for i in gl.static_range(BLOCKS):
        w_block, x_block = w.slice(i * _BLOCK, _BLOCK, 1), x.slice(i * _BLOCK, _BLOCK, 1)
        parts += (warpgroup_mma(w_block, x_block.permute((1, 0)), gl.zeros_like(sums), use_acc=False, is_async=True),)
    finished = warpgroup_mma_wait(0, deps=parts)
    for i in gl.static_range(BLOCKS):
        sums += (finished if BLOCKS == 1 else finished[i]) * (scales[2 * i] * scales[2 * i + 1])[None, :]
    return sums


@gluon.jit(do_not_specialize=["M", "K", "x_scale_block_stride", "w_scale_stride"])
def streaming_kernel(
    X, W, x_scale, x_scale_stride, x_scale_block_stride, w_scale, w_scale_stride, w_scale_block_stride, bias, out,
    M, N, K, STAGES: gl.constexpr, BLOCKED: gl.constexpr, CONSTANT_WEIGHTS: gl.constexpr, EARLY: gl.constexpr,
):  # fmt: skip
    TOKENS: gl.constexpr = X.block_shape[0]
    DEPTH: gl.constexpr = X.block_shape[1]
    STAGE_BYTES: gl.constexpr = (TOKENS + ROWS) * DEPTH
    LAYOUT: gl.constexpr = accumulator_layout(TOKENS, X.dtype)
    first_m = gl.program_id(0) % gl.cdiv(M, TOKENS) * TOKENS
    first_n = gl.program_id(0) // gl.cdiv(M, TOKENS) * ROWS
    steps = gl.cdiv(K, DEPTH)
    inputs = gl.allocate_shared_memory(X.dtype, [STAGES] + X.block_shape, X.layout)
    weights = gl.allocate_shared_memory(W.dtype, [STAGES] + W.block_shape, W.layout)
    landed = allocate_barriers(STAGES, 1)

    if not CONSTANT_WEIGHTS:
        await_inputs(EARLY)
    for stage in range(gl.minimum(steps, STAGES)):
        mbarrier.expect(landed.index(stage), STAGE_BYTES)
        load_weights(W, first_n, stage * DEPTH, landed.index(stage), weights.index(stage))
    await_inputs(EARLY)
    for stage in range(gl.minimum(steps, STAGES)):
        tma_load(X, [first_m, stage * DEPTH], landed.index(stage), inputs.index(stage))

    tokens = gl.minimum(first_m + gl.arange(0, TOKENS, gl.SliceLayout(0, LAYOUT)), M - 1)
    rows = gl.minimum(first_n + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), N - 1)
    x_scale += tokens * x_scale_stride
    if BLOCKED:
        BLOCKS: gl.constexpr = DEPTH // _BLOCK
        w_scale += first_n // _BLOCK * w_scale_stride
        upcoming = block_scales(x_scale, x_scale_block_stride, w_scale, w_scale_block_stride, 0, K, BLOCKS)
    else:
        token_scales, row_scales = gl.load(x_scale), gl.load(w_scale + rows * w_scale_stride)

    zero = gl.zeros([ROWS, TOKENS], gl.int32 if X.dtype == gl.int8 else gl.float32, LAYOUT)
    sums = zero
    for step in range(steps):
        stage = step % STAGES
        w, x = as_operand(weights.index(stage)), inputs.index(stage)
        if BLOCKED:
            scales = upcoming  # read a step ahead, to hide their latency
            upcoming = block_scales(x_scale, x_scale_block_stride, w_scale, w_scale_block_stride, step + 1, K, BLOCKS)
        mbarrier.wait(landed.index(stage), step // STAGES & 1)
        # Each step starts from zero: the tensor cores keep only about 14 bits of an FP8 sum.
        if BLOCKED:
            sums = add_blocks(sums, w, x, scales)
        else:
            sums += warpgroup_mma(w, x.permute((1, 0)), zero, use_acc=False)
        if step + STAGES < steps:
            barrier()  # all four warps have read the stage
            mbarrier.expect(landed.index(stage), STAGE_BYTES)
            load_weights(W, first_n, (step + STAGES) * DEPTH, landed.index(stage), weights.index(stage))
            tma_load(X, [first_m, (step + STAGES) * DEPTH], landed.index(stage), inputs.index(stage))
    retire_barriers(landed)

    result = sums.to(gl.float32)
    if not BLOCKED:
        result = result * token_scales[None, :] * row_scales[:, None]
    if bias is not None:
        result += gl.load(bias + rows).to(gl.float32)[:, None]
    BY_TOKEN: gl.constexpr = gl.BlockedLayout([4, 1], [16, 2], [1, 4], [0, 1])
    n = first_n + gl.arange(0, ROWS, gl.SliceLayout(1, BY_TOKEN))[:, None]
    m = first_m + gl.arange(0, TOKENS, gl.SliceLayout(0, BY_TOKEN))[None, :]
    result = gl.convert_layout(result.to(out.dtype.element_ty), BY_TOKEN)
    gl.store(out + m.to(gl.int64) * N + n, result, (m < M) & (n < N))
