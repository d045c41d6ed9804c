"""The product for many tokens. One program per multiprocessor walks over tiles of 128 tokens.

One warp loads, and two warpgroups multiply 64 tokens each. Their FP8 accumulators keep about 14 bits and truncate, so
a long sum drifts by several percent. There are no registers for a second FP32 copy; instead, every `FOLD` steps the
top 16 bits of each sum move into packed registers, and only the small remainder stays in the accumulator.
"""

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from octavo.formats import BLOCK
from octavo.ops import hardware
from octavo.ops.device_code import await_inputs, launch
from octavo.ops.gemm.device_code import place_tile
from octavo.ops.gemm.hopper.weights import as_operand, describe_weights, load_weights
from octavo.ops.gemm.product import Product
from octavo.ops.gluon import accumulator_layout, allocate_barriers, barrier, describe_matrix, join_pairs, split_columns, split_pairs, tma_load, tma_store
from octavo.ops.tiles import Tile

TOKENS = gl.constexpr(128)
HALF = gl.constexpr(64)  # one warpgroup's tokens
DEPTH = gl.constexpr(BLOCK)  # of a step
PIECE = gl.constexpr(BLOCK)  # columns written at a time, and that share a block scale


def multiply(product: Product, out: Tensor, tile: Tile) -> None:
    (m, k), n = product.x.shape, out.shape[1]
    tiles = triton.cdiv(m, TOKENS.value) * triton.cdiv(n, tile["n"])
    launch(
        persistent_kernel, (min(tiles, hardware.describe(out.device).multiprocessors),), out.device,
        describe_matrix(product.x, [TOKENS.value, DEPTH.value]), describe_weights(product, tile["n"], DEPTH.value),
        describe_matrix(out, [HALF.value, PIECE.value]), product.x_scale, *product.x_scale.stride(),
        product.w_scale.contiguous(), product.w_scale.shape[1], product.bias, m, n, k, tiles,
        tile["n"], tile["stages"], tile["band"], 0 if product.blocked else tile["fold"] // DEPTH.value, tile.get('sync', True), num_warps=4,
    )  # fmt: skip


@gluon.jit
def load(X, W, ring, sizes, COLUMNS: gl.constexpr, BAND: gl.constexpr):
    inputs, weights, landed, free = ring
    M, N, steps, tiles = sizes
    STAGES: gl.constexpr = inputs.shape[0]
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        m, n = place_tile(tile, M, N, TOKENS, COLUMNS, BAND)
        for k in range(0, steps * DEPTH, DEPTH):
            stage = count % STAGES
            mbarrier.wait(free.index(stage), (count // STAGES & 1) ^ 1)
            mbarrier.expect(landed.index(stage), (TOKENS + COLUMNS) * DEPTH)
            tma_load(X, [m, k], landed.index(stage), inputs.index(stage))
            load_weights(W, n, k, landed.index(stage), weights.index(stage))
            count += 1


@gluon.jit
def accumulate(sums, ring, count, steps, GROUP: gl.constexpr, SYNC: gl.constexpr):
    """Add the next `steps` stages to `sums`, with one step always queued behind the running one."""
    inputs, weights, landed, free = ring
    STAGES: gl.constexpr = inputs.shape[0]
    gl.assume(steps > 0)
    if SYNC:
        for step in range(count, count + steps):
            stage = step % STAGES
            mbarrier.wait(landed.index(stage), step // STAGES & 1)
            x, w = inputs.index(stage).slice(GROUP * HALF, HALF), as_operand(weights.index(stage))
            sums = warpgroup_mma_wait(0, deps=(warpgroup_mma(x, w.permute((1, 0)), sums, is_async=True),))
            mbarrier.arrive(free.index(stage))
    else:
        running = warpgroup_mma_init(sums)
        for step in range(count, count + steps):
            stage = step % STAGES
            mbarrier.wait(landed.index(stage), step // STAGES & 1)
            x, w = inputs.index(stage).slice(GROUP * HALF, HALF), as_operand(weights.index(stage))
            running = warpgroup_mma(x, w.permute((1, 0)), running, is_async=True)
            running = warpgroup_mma_init(warpgroup_mma_wait(1, deps=(running,)))
            mbarrier.arrive(free.index((step + STAGES - 1) % STAGES), pred=step > count)
        sums = warpgroup_mma_wait(0, deps=(running,))
        mbarrier.arrive(free.index((count + steps - 1) % STAGES))
    return sums


@gluon.jit
def pin(values):
    """Finish computing `values` here. Left alone, the compiler starts the next work first, and spills."""
    return warpgroup_mma_wait(0, deps=(values,))


@gluon.jit
def add_tops(sums, tops, SIGN: gl.constexpr):
    """`sums` plus or minus their packed tops. An odd column's top is the whole word, its neighbour's bits included."""
    even, odd = split_pairs(sums)
    even += SIGN * (tops << 16).to(gl.float32, bitcast=True)
    odd += SIGN * tops.to(gl.float32, bitcast=True)
    return join_pairs(even, odd, sums)


@gluon.jit
def take_tops(sums):
    even, odd = split_pairs(sums)
    return gl.inline_asm_elementwise("prmt.b32 $0, $1, $2, 0x7632;", "=r,r,r", [even, odd], gl.int32, True, 1)


@gluon.jit
def sum_folded(ring, count, steps, COLUMNS: gl.constexpr, FOLD: gl.constexpr, GROUP: gl.constexpr, SYNC: gl.constexpr):
    zero = gl.zeros([HALF, COLUMNS], gl.float32, accumulator_layout(COLUMNS, gl.float8e4nv))
    # The warpgroups fold at different steps, so that one of them keeps the tensor cores busy.
    FIRST: gl.constexpr = FOLD - GROUP * (FOLD // 2)
    sums = accumulate(zero, ring, count, gl.minimum(FIRST, steps), GROUP, SYNC)
    if COLUMNS == PIECE:
        for start in range(FIRST, steps, FOLD):
            sums += accumulate(zero, ring, count + start, gl.minimum(FOLD, steps - start), GROUP, SYNC)
    else:
        tops = gl.zeros_like(take_tops(sums))
        for start in range(FIRST, steps, FOLD):
            sums = add_tops(sums, tops, 1.0)
            tops = take_tops(sums)
            sums = accumulate(add_tops(sums, tops, -1.0), ring, count + start, gl.minimum(FOLD, steps - start), GROUP, SYNC)
        sums = pin(add_tops(sums, tops, 1.0))
    return sums


@gluon.jit
def write(OUT, staged, values, m, n):
    tma.store_wait(0)
    barrier()  # the previous piece has left the buffer
    staged.store(values.to(OUT.dtype))
    fence_async_shared()
    barrier()
    tma_store(OUT, [m, n], staged)


@gluon.jit
def tile_scaled_by_rows(
    ring, count, m, n, sizes, scales, bias, COLUMNS: gl.constexpr, FOLD: gl.constexpr, GROUP: gl.constexpr, SYNC: gl.constexpr
):
    M, N, steps, _ = sizes
    x_scale, x_scale_stride, _, w_scale, _ = scales
    LAYOUT: gl.constexpr = accumulator_layout(COLUMNS, ring[0].dtype)
    SPREAD: gl.constexpr = gl.BlockedLayout([COLUMNS // 128], [32], [4], [0])
    # The scales are read first, to hide their latency. Spread over the threads they take two registers, not 64.
    tokens, columns = m + gl.arange(0, HALF, gl.SliceLayout(1, LAYOUT)), n + gl.arange(0, COLUMNS, SPREAD)
    token_scales = gl.load(x_scale + tokens * x_scale_stride, tokens < M)
    column_scales = gl.load(w_scale + columns, columns < N)
    if ring[0].dtype == gl.int8:
        sums = accumulate(gl.zeros([HALF, COLUMNS], gl.int32, LAYOUT), ring, count, steps, GROUP, SYNC).to(gl.float32)
    else:
        sums = sum_folded(ring, count, steps, COLUMNS, FOLD, GROUP, SYNC)
    sums = sums * token_scales[:, None] * gl.convert_layout(column_scales, gl.SliceLayout(0, LAYOUT))[None, :]
    if bias is not None:
        biases = gl.load(bias + columns, columns < N).to(gl.float32)
        sums += gl.convert_layout(biases, gl.SliceLayout(0, LAYOUT))[None, :]
    return split_columns(sums, PIECE)


@gluon.jit
def tile_scaled_by_blocks(ring, count, m, n, sizes, scales, COLUMNS: gl.constexpr, GROUP: gl.constexpr):
    """Each step's product is scaled and added in FP32, a piece at a time, so nothing needs folding."""
    inputs, weights, landed, free = ring
    M, N, steps, _ = sizes
    x_scale, x_scale_stride, x_scale_block_stride, w_scale, w_scale_stride = scales
    STAGES: gl.constexpr = inputs.shape[0]
    PIECES: gl.constexpr = COLUMNS // PIECE
    LAYOUT: gl.constexpr = accumulator_layout(PIECE, inputs.dtype)
    zero = gl.zeros([HALF, PIECE], gl.float32, LAYOUT)
    # 32-bit offsets take half the registers of pointers.
    of_tokens = gl.minimum(m + gl.arange(0, HALF, gl.SliceLayout(1, LAYOUT)), M - 1) * x_scale_stride
    of_pieces, sums = (), ()
    for i in gl.static_range(PIECES):
        of_pieces += (gl.minimum(n + i * PIECE, N - 1) // PIECE * w_scale_stride,)
        sums += (zero,)
    token_scales, piece_scales = gl.load(x_scale + of_tokens), [gl.load(w_scale + at) for at in of_pieces]
    for step in range(count, count + steps):
        factors = [token_scales * scale for scale in piece_scales]
        # Scales are read a step ahead, to hide their latency.
        of_tokens += x_scale_block_stride
        of_pieces = [at + 1 for at in of_pieces]
        more = step + 1 < count + steps
        token_scales = gl.load(x_scale + of_tokens, more)
        piece_scales = [gl.load(w_scale + at, more) for at in of_pieces]
        stage = step % STAGES
        mbarrier.wait(landed.index(stage), step // STAGES & 1)
        x = inputs.index(stage).slice(GROUP * HALF, HALF)
        updated, part = (), zero
        for i in gl.static_range(PIECES):
            w = weights.index(stage).slice(i * PIECE, PIECE)
            part = warpgroup_mma(x, w.permute((1, 0)), part, use_acc=False, is_async=True)
            part = warpgroup_mma_wait(0, deps=(part,))
            if i == PIECES - 1:
                mbarrier.arrive(free.index(stage))
            updated += (pin(sums[i] + part * factors[i][:, None]),)
        sums = updated
    return sums


@gluon.jit
def multiply_half(
    OUT, staged, ring, sizes, scales, bias,
    COLUMNS: gl.constexpr, BAND: gl.constexpr, FOLD: gl.constexpr, GROUP: gl.constexpr, SYNC: gl.constexpr,
):  # fmt: skip
    """One warpgroup's half of each tile."""
    M, N, steps, tiles = sizes
    gl.assume(steps > 0)
    for turn in range(gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0))):
        m, n = place_tile(gl.program_id(0) + turn * gl.num_programs(0), M, N, TOKENS, COLUMNS, BAND)
        m += GROUP * HALF
        # Not a running total: Triton 3.6 drops a loop's variable that only bounds inner loops.
        count = turn * steps
        if FOLD:
            pieces = tile_scaled_by_rows(ring, count, m, n, sizes, scales, bias, COLUMNS, FOLD, GROUP, SYNC)
        else:
            pieces = tile_scaled_by_blocks(ring, count, m, n, sizes, scales, COLUMNS, GROUP)
        for i in gl.static_range(len(pieces)):
            write(OUT, staged, pieces[i], m, n + i * PIECE)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["M", "K", "tiles", "x_scale_block_stride", "w_scale_stride"])
def persistent_kernel(
    X, W, OUT, x_scale, x_scale_stride, x_scale_block_stride, w_scale, w_scale_stride, bias,
    M, N, K, tiles, COLUMNS: gl.constexpr, STAGES: gl.constexpr, BAND: gl.constexpr, FOLD: gl.constexpr,
    SYNC: gl.constexpr, EARLY: gl.constexpr,
):  # fmt: skip
    """`FOLD` is 0 for block scales."""
    inputs = gl.allocate_shared_memory(X.dtype, [STAGES] + X.block_shape, X.layout)
    weights = gl.allocate_shared_memory(W.dtype, [STAGES] + W.block_shape, W.layout)
    staged = gl.allocate_shared_memory(OUT.dtype, [2] + OUT.block_shape, OUT.layout)
    ring = inputs, weights, allocate_barriers(STAGES, 1), allocate_barriers(STAGES, 2)
    sizes = M, N, gl.cdiv(K, DEPTH), tiles
    scales = x_scale, x_scale_stride, x_scale_block_stride, w_scale, w_scale_stride
    await_inputs(EARLY)
    gl.warp_specialize(
        [
            (multiply_half, (OUT, staged.index(0), ring, sizes, scales, bias, COLUMNS, BAND, FOLD, 0, SYNC)),
            (multiply_half, (OUT, staged.index(1), ring, sizes, scales, bias, COLUMNS, BAND, FOLD, 1, SYNC)),
            (load, (X, W, ring, sizes, COLUMNS, BAND)),
        ],
        [4, 1],
        [240, 24],
    )
