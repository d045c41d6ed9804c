# mypy: allow-untyped-defs
"""Products of several tokens with panels of 16 columns. Strides and steps count bytes.

Each column's sum is taken line by line, so the width of the processor's vectors changes no result.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from octavo.ops.cpu.compiler import device_function, has_feature
from octavo.ops.cpu.elements import INT8, INT16, SIZES, f32, i16, i32, i64, pointer
from octavo.ops.cpu.vectors import (
    RUN,
    add_products,
    add_to,
    address_of,
    as_floats,
    load_run,
    load_vector,
    pick_lanes,
    prefetch,
    splat,
    split_halves,
)

LINE = 4 * RUN  # the bytes of a line that `transpose_runs` writes
# A tile's sums fill three quarters of the registers: 16 of 8 lanes with AVX2, and 32 of 16 lanes with AVX-512.
TILE_TOKENS = 6
_LANES, _ABREAST = (16, 4) if has_feature("avx512bw") else (8, 1)


@intrinsic(prefer_literal=True)
def transpose_runs(typing, kind, panel, factor, w, w_stride):
    """Widens a run from each of 8 rows of `w` into 8 columns of `panel`, whose lines have 16 columns of 4 bytes.

    Floats are multiplied by `factor` and fill 16 lines. INT8 fills 8 lines with pairs of INT16.
    """
    code = kind.literal_value

    def emit(context, builder, signature, args):
        panel, factor, w, w_stride = args[1:]
        runs = [load_run(builder, code, address_of(builder, w, (row, w_stride))) for row in range(8)]
        if code == INT8:
            squares = [[builder.bitcast(run, ir.VectorType(f32, 8)) for run in runs]]
        else:
            scaled = [split_halves(builder, builder.fmul(run, splat(builder, factor, RUN))) for run in runs]
            squares = [[halves[half] for halves in scaled] for half in range(2)]
        lines = [line for square in squares for line in _transpose(builder, square)]
        for index, line in enumerate(lines):
            builder.store(line, pointer(builder, address_of(builder, panel, (index, LINE)), line.type), align=1)

    return types.void(kind, types.int64, types.float32, types.int64, types.int64), emit


@device_function
def add_tiles(kind, out, out_stride, tokens, x, x_stride, panels, count, step, stride, lines):
    """`add_tile` for up to `TILE_TOKENS` tokens and any `count` of panels."""
    grouped = count - count % _ABREAST
    for index in range(0, grouped, _ABREAST):
        tile, panel = out + 4 * RUN * index, panels + step * index
        add_tile(kind, TILE_TOKENS, _ABREAST, tile, out_stride, tokens, x, x_stride, panel, step, stride, lines, None)
    for index in range(grouped, count):
        tile, panel = out + 4 * RUN * index, panels + step * index
        add_tile(kind, TILE_TOKENS, 1, tile, out_stride, tokens, x, x_stride, panel, step, stride, lines, None)


@intrinsic(prefer_literal=True)
def add_tile(typing, kind, height, abreast, out, out_stride, tokens, x, x_stride, panel, step, stride, lines, ahead):
    """Adds `x[:tokens, :lines] @ panel[:lines, :16]` to the FP32 `out`, for at most `height` tokens.

    So it does for `abreast` panels that lie `step` apart, whose results lie side by side. An element of an INT16 panel,
    and then of `x`, is a pair. Unless `ahead` is None, it prefetches from there as many bytes as it reads of one panel.
    """
    code, count, panels = kind.literal_value, height.literal_value, abreast.literal_value
    element_type, prefetches = i32 if code == INT16 else f32, ahead != types.none

    def emit(context, builder, signature, args):
        out, out_stride, tokens, x, x_stride, panel, step, stride, lines, ahead = args[3:]
        zero, vectors = ir.VectorType(element_type, _LANES)(None), panels * RUN // _LANES
        totals = [[cgutils.alloca_once_value(builder, zero) for _ in range(vectors)] for _ in range(count)]
        present = [builder.icmp_signed("<", i64(token), tokens) for token in range(count)]
        rows = [builder.select(present[token], address_of(builder, x, (token, x_stride)), x) for token in range(count)]
        with cgutils.for_range(builder, lines) as loop:
            if prefetches:
                prefetch(builder, address_of(builder, ahead, (loop.index, RUN * SIZES[code])))
            addresses = [address_of(builder, panel, (index, step), (loop.index, stride)) for index in range(panels)]
            line = [vector for address in addresses for vector in _load_line(builder, code, address)]
            for row, sums in zip(rows, totals, strict=True):
                element = builder.load(pointer(builder, address_of(builder, row, (loop.index, 4)), element_type))
                for total, vector in zip(sums, line, strict=True):
                    add_products(builder, total, builder.bitcast(splat(builder, element, _LANES), vector.type), vector)
        for token, sums in enumerate(totals):
            with builder.if_then(present[token]):
                for index, total in enumerate(sums):
                    address = address_of(builder, out, (token, out_stride), (index, 4 * _LANES))
                    add_to(builder, address, as_floats(builder, builder.load(total)))

    return types.void(kind, height, abreast, *[types.int64] * 9, types.int64 if prefetches else types.none), emit


def _load_line(builder, kind, address):
    line = load_vector(builder, address, i16, 2 * RUN) if kind == INT16 else load_run(builder, kind, address)
    return (line,) if _LANES == RUN else split_halves(builder, line)


def _transpose(builder, rows):
    """Of 8 vectors of 8: each round swaps one bit of the row's index with that bit of the lane's."""
    rows = list(rows)
    for bit in 1, 2, 4:
        low = [8 + lane - bit if lane & bit else lane for lane in range(8)]
        for row in (row for row in range(8) if not row & bit):
            a, b = rows[row], rows[row + bit]
            rows[row], rows[row + bit] = (
                pick_lanes(builder, a, low, b),
                pick_lanes(builder, a, [lane + bit for lane in low], b),
            )
    return rows
