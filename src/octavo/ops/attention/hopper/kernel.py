"""Attention on Hopper. One warp loads K and V; one or two warpgroups attend with 64 rows each.

The FP8 accumulators keep about 14 bits and truncate: over 60K keys, values of mean 1 would drift by 42%. So every
`FOLD` tiles the sums move, rounded to BF16, into shared memory, and only the rounding's remainder stays behind.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from octavo.ops.attention import work
from octavo.ops.attention.device_code import (
    normalizers,
    row_factors,
    shape_scores,
    start_softmax,
    store_lse,
    store_rows,
    weigh,
)
from octavo.ops.attention.hopper.cache import allocate_tiles, clear_stale, in_key_order, keys_of_columns, load_tiles
from octavo.ops.attention.work import find_keys, find_rows
from octavo.ops.device_code import await_inputs
from octavo.ops.gluon import accumulator_layout, allocate_barriers, barrier

GROUP_ROWS = gl.constexpr(64)
# The sums are held in parts of this many dimensions, so that folding one part at a time spills no registers.
PART = gl.constexpr(128)
# The narrowest matrix instruction.
ONES = gl.constexpr(8)


@gluon.jit
def place_rows(span, GROUP: gl.constexpr, LAYOUT: gl.constexpr):
    """The tokens and heads of this warpgroup's rows, and whether they exist."""
    start, count, first_row = span
    rows = first_row + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, LAYOUT))
    return start + rows // GROUP, gl.program_id(1) * GROUP + rows % GROUP, rows < count * GROUP


@gluon.jit
def load_queries(queries, q, q_strides, span, GROUP: gl.constexpr):
    WIDTH: gl.constexpr = 128 // queries.dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, WIDTH], [8, 4], [4, 1], [1, 0])
    tokens, heads, live = place_rows(span, GROUP, LAYOUT)
    q += tokens.to(gl.int64) * q_strides[0] + heads * q_strides[1]
    dims = gl.arange(0, queries.shape[1], gl.SliceLayout(0, LAYOUT))
    queries.store(gl.load(q[:, None] + dims[None, :], live[:, None], other=0.0))
    fence_async_shared()
    barrier()


@gluon.jit
def by_row(vector, like):
    """A value per row, ready to multiply `like`. All accumulators give a thread the same rows, so nothing moves."""
    return gl.convert_layout(vector, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def visit(tile, state, shared, rows, bounds, softcap, alibi_slopes):
    """Add one tile of keys to the running `state`."""
    sums, peak, top, total = state
    queries, ones, k_ring, v_ring = shared
    k_tiles, k_landed, k_free = k_ring
    v_tiles, v_landed, v_free = v_ring
    positions, heads, factors = rows
    begin, whole_begin, whole_end, first_live, end_live, window = bounds
    DTYPE: gl.constexpr = queries.dtype
    KEYS: gl.constexpr = k_tiles.shape[1]
    SCORES: gl.constexpr = accumulator_layout(KEYS, DTYPE)
    stage, phase = (tile - begin) % k_tiles.shape[0], (tile - begin) // k_tiles.shape[0] & 1
    first_key, values = tile * KEYS, v_tiles.index(stage)
    if (first_key < first_live) | (first_key + KEYS > end_live):
        mbarrier.wait(v_landed.index(stage), phase)
        clear_stale(values, first_live - first_key, end_live - first_key)

    mbarrier.wait(k_landed.index(stage), phase)
    scores = gl.zeros([GROUP_ROWS, KEYS], gl.float32, SCORES)
    scores = warpgroup_mma(queries, k_tiles.index(stage).permute((1, 0)), scores, use_acc=False, is_async=True)
    scores = warpgroup_mma_wait(0, deps=(scores,))
    mbarrier.arrive(k_free.index(stage))

    keys = keys_of_columns(gl.arange(0, KEYS, gl.SliceLayout(0, SCORES)), DTYPE)
    distance = (positions - first_key)[:, None] - keys[None, :]
    scores, factors = shape_scores(scores, factors, distance, heads, softcap, alibi_slopes)
    if (tile < whole_begin) | (tile >= whole_end):
        scores = gl.where(distance.to(gl.uint32) < window.to(gl.uint32), scores, float("-inf"))
    weights, fade, peak, top = weigh(scores, factors, peak, top, DTYPE if DTYPE.is_fp8() else gl.float32)
    total *= fade
    if not DTYPE.is_fp8():
        total += gl.sum(weights, 1)
    weights = in_key_order(weights.to(DTYPE))

    WIDTH: gl.constexpr = sums[0].shape[1]
    PER_WORD: gl.constexpr = 32 // DTYPE.primitive_bitwidth
    operand = gl.convert_layout(weights, gl.DotOperandLayout(0, sums[0].type.layout, PER_WORD), assert_trivial=True)
    faded = [part * by_row(fade, part) for part in sums]
    mbarrier.wait(v_landed.index(stage), phase)
    running = ()
    for i in gl.static_range(len(sums)):
        part = values.slice(i * WIDTH, WIDTH).permute((1, 0)) if DTYPE.is_fp8() else values.slice(i * WIDTH, WIDTH, 1)
        running += (warpgroup_mma(operand, part, faded[i], is_async=True),)
    if DTYPE.is_fp8():
        # A product with ones sums the rounded weights, in fewer instructions than adding them would take.
        TOTALS: gl.constexpr = accumulator_layout(ONES, DTYPE)
        operand = gl.convert_layout(weights, gl.DotOperandLayout(0, TOTALS, PER_WORD), assert_trivial=True)
        totals = gl.zeros([GROUP_ROWS, ONES], gl.float32, TOTALS)
        running += (warpgroup_mma(operand, ones.permute((1, 0)), totals, use_acc=False, is_async=True),)
    finished = warpgroup_mma_wait(0, deps=running)
    mbarrier.arrive(v_free.index(stage))
    if DTYPE.is_fp8():
        total += gl.convert_layout(gl.max(finished[len(sums)], 1), total.type.layout, assert_trivial=True)
    return (finished,) if len(running) == 1 else finished[: len(sums)], peak, top, total


@gluon.jit
def fold(sums, folded, fade, KEEP: gl.constexpr):
    """Add what `folded` holds to `sums`. With `KEEP`, move the result's upper bits back there."""
    updated = ()
    for i in gl.static_range(len(sums)):
        held = folded.index(i)
        part = sums[i] + held.load(sums[i].type.layout).to(gl.float32) * by_row(fade, sums[i])
        if KEEP:
            upper = part.to(gl.bfloat16)
            held.store(upper)
            part -= upper.to(gl.float32)
            barrier()  # keeps the parts' loads apart, or they spill
        updated += (part,)
    return updated


@gluon.jit
def allocate_own(K, HEAD_DIM: gl.constexpr):
    """A warpgroup's own shared memory: its queries and, in FP8, the folded sums."""
    own = (allocate_tiles(K, 1, GROUP_ROWS, HEAD_DIM).index(0),)
    if K.dtype.is_fp8():
        WIDTH: gl.constexpr = min(HEAD_DIM, PART)
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16)
        own += (gl.allocate_shared_memory(gl.bfloat16, [HEAD_DIM // WIDTH, GROUP_ROWS, WIDTH], LAYOUT),)
    return own


@gluon.jit
def attend(warpgroup, common, GROUP: gl.constexpr, FOLD: gl.constexpr):
    """One warpgroup's 64 rows, from the queries to the output."""
    own, span = warpgroup
    cache, inputs, outputs, logs, options, context, bounds, end = common
    q_scale, alibi_slopes, sinks, q_descale, k_descale, v_descale, output_scale, softmax_scale, softcap = options
    queries, begin = own[0], bounds[0]
    shared = (queries,) + cache
    HEAD_DIM: gl.constexpr = queries.shape[1]
    WIDTH: gl.constexpr = min(HEAD_DIM, PART)
    SCORES: gl.constexpr = accumulator_layout(shared[2][0].shape[1], queries.dtype)
    SUMS: gl.constexpr = accumulator_layout(WIDTH, queries.dtype)
    token_count, head_count = outputs[3], outputs[4]
    tokens, heads, live = place_rows(span, GROUP, SCORES)
    factors = row_factors(tokens * head_count + heads, live, softmax_scale, q_scale, q_descale, k_descale)
    rows = context + tokens - span[0], heads, factors
    load_queries(queries, *inputs, span, GROUP)

    zero = gl.zeros([GROUP_ROWS, WIDTH], gl.float32, SUMS)
    state = ((zero, zero)[: HEAD_DIM // WIDTH],) + start_softmax(heads, sinks)
    if FOLD:
        folded = own[1]
        for i in gl.static_range(HEAD_DIM // WIDTH):
            folded.index(i).store(zero.to(gl.bfloat16))
        folded_top = state[2]
        # The first tile is folded on its own: it often holds one dominant key, beside which small sums would vanish.
        for first in range(begin + 1 - FOLD, end, FOLD):
            for tile in range(gl.maximum(first, begin), gl.minimum(first + FOLD, end)):
                state = visit(tile, state, shared, rows, bounds, softcap, alibi_slopes)
            if first + FOLD < end:
                state = (fold(state[0], folded, gl.exp2(folded_top - state[2]), True),) + state[1:]
                folded_top = state[2]
        state = (fold(state[0], folded, gl.exp2(folded_top - state[2]), False),) + state[1:]
    else:
        for tile in range(begin, end):
            state = visit(tile, state, shared, rows, bounds, softcap, alibi_slopes)

    sums, _, top, total = state
    store_lse(top, total, tokens * head_count + heads, live, *logs, token_count * head_count)
    shares = by_row(normalizers(total, v_descale, output_scale), zero)
    out_tokens, out_heads, out_live = place_rows(span, GROUP, SUMS)
    for i in gl.static_range(len(sums)):
        dims = i * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, SUMS))
        store_rows(sums[i] * shares, out_tokens, out_heads, dims, out_live, outputs, HEAD_DIM)


@gluon.jit(**work.VARYING)
def attention_kernel(
    K, V, q, q_strides, out, out_strides, lse, partial, partial_lse, query_starts, lengths,
    q_scale, alibi_slopes, sinks, q_descale, k_descale, v_descale, output_scale, softmax_scale, softcap, window,
    page_table, table_stride, sequences, tokens, one_tile_each, GROUP: gl.constexpr, HEAD_DIM: gl.constexpr,
    PAGE: gl.constexpr, WARPGROUPS: gl.constexpr, KEYS: gl.constexpr, STAGES: gl.constexpr, FOLD: gl.constexpr,
    EARLY: gl.constexpr,
):  # fmt: skip
    ROWS: gl.constexpr = WARPGROUPS * GROUP_ROWS
    k_tiles = allocate_tiles(K, STAGES, KEYS, HEAD_DIM)
    v_tiles = allocate_tiles(V, STAGES, V.block_shape[-2], V.block_shape[-1])
    k_ring = k_tiles, allocate_barriers(STAGES, 1), allocate_barriers(STAGES, WARPGROUPS)
    v_ring = v_tiles, allocate_barriers(STAGES, 1), allocate_barriers(STAGES, WARPGROUPS)
    ones = allocate_tiles(K, 1, ONES, KEYS).index(0)
    if FOLD:
        ones.store(
            gl.full([ONES, KEYS], 1.0, gl.float32, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])).to(K.dtype)
        )
        fence_async_shared()
    await_inputs(EARLY)

    sequence, first_row = find_rows(query_starts, sequences, one_tile_each, GROUP, ROWS)
    start = gl.load(query_starts + sequence).to(gl.int32)
    count = gl.load(query_starts + sequence + 1).to(gl.int32) - start
    context = gl.load(lengths + sequence).to(gl.int32) - count
    if (first_row < 0) | (first_row >= count * GROUP):
        return
    last_position = context + gl.minimum((first_row + ROWS - 1) // GROUP, count - 1)
    begin, whole_begin, whole_end, end = find_keys(context + first_row // GROUP, last_position, window, KEYS)
    bounds = begin, whole_begin, whole_end, context - window + 1, context + count, window
    outputs = out, out_strides, partial, tokens, gl.num_programs(1) * GROUP

    options = q_scale, alibi_slopes, sinks, q_descale, k_descale, v_descale, output_scale, softmax_scale, softcap
    common = (ones, k_ring, v_ring), (q, q_strides), outputs, (lse, partial_lse), options, context, bounds, end
    first = allocate_own(K, HEAD_DIM), (start, count, first_row)
    rings, pages = (k_ring, v_ring), (page_table + sequence.to(gl.int64) * table_stride, begin, end)
    if WARPGROUPS == 1:
        gl.warp_specialize(
            [(attend, (first, common, GROUP, FOLD)), (load_tiles, (K, V, rings, pages, PAGE))], [1], [24]
        )
    else:
        second = allocate_own(K, HEAD_DIM), (start, count, first_row + GROUP_ROWS)
        gl.warp_specialize(
            [
                (attend, (first, common, GROUP, FOLD)),
                (attend, (second, common, GROUP, FOLD)),
                (load_tiles, (K, V, rings, pages, PAGE)),
            ],
            [4, 1],
            [240, 24],
        )
