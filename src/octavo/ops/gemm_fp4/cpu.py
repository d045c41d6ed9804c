# mypy: allow-untyped-defs
"""The 4-bit product on a CPU, on weights in the checkpoint's order. It takes the arguments of the 8-bit kernels.

32 bytes hold 64 columns, and a table look-up turns them into four vectors of INT16. Vector q has the columns 4i + q, so
the inputs are put in that order too. Each 32-bit lane then sums 8 neighbouring columns, which share a scale.
"""

import functools

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from octavo.formats import fp4
from octavo.ops.cpu.elements import (
    E4M3,
    F32,
    INT16,
    KINDS,
    SIZES,
    UNITS,
    f32,
    i8,
    i16,
    i32,
    load,
    pointer,
    scratch,
    store,
    unpack,
    widen,
)
from octavo.ops.cpu.launch import Kernel
from octavo.ops.cpu.panels import LINE, TILE_TOKENS, add_tiles, transpose_runs
from octavo.ops.cpu.rows import convert
from octavo.ops.cpu.vectors import (
    RUN,
    add_products,
    address_of,
    as_floats,
    call_intrinsic,
    load_vector,
    pick_lanes,
    prefetch,
    splat,
    split_halves,
)
from octavo.ops.gemm.cpu import PANEL_DEPTH, PANEL_FLOATS, PANEL_ROWS, finish_sums, scale_for_int16
from octavo.ops.gemm.shuffle import ROWS
from octavo.ops.gemm_fp4.product import CPU_COLUMNS, Product

# Up to this many tokens the weights stream straight into dot products, two tokens at a time.
STREAMED_TOKENS = 16
_STAGED_FLOATS = 8 * PANEL_DEPTH
# Doubled, the values are integers. They are decoded into the high bytes of INT16 lanes.
_TABLE = [int(2 * sign * magnitude) for sign in (1, -1) for magnitude in fp4.MAGNITUDES]
_UNIT = 1 / 512


def multiply(product: Product) -> Tensor:
    w, bias, tokens = product.w, product.bias, len(product.x)
    n, k, streamed = len(w), 2 * w.shape[1], tokens <= STREAMED_TOKENS
    x, x_scale = prepare_inputs(product.x, k, streamed)
    if bias is not None and bias.dtype != torch.float32:
        bias = convert(bias[None], n, torch.float32)
    out = torch.empty((tokens, n), dtype=torch.float32, device=x.device)
    kernel, rows = (streamed_kernel, ROWS) if streamed else (paneled_kernel, PANEL_ROWS)
    inputs, weights = (x, k * x.element_size(), x_scale), (w, k // 2, 0, product.row_scale, product.scale)
    kernel(product.block)(-(-n // rows), out, *inputs, *weights, bias, tokens, n, k)
    return out if product.dtype == torch.float32 else convert(out, n, product.dtype)


def prepare_inputs(x: Tensor, columns: int, streamed: bool) -> tuple[Tensor, Tensor | None]:
    """`x` padded to `columns` and in the kernels' order: INT16 with a scale per token if `streamed`, or else FP32."""
    values = x.new_empty((len(x), columns), dtype=torch.int16 if streamed else torch.float32)
    scale = x.new_empty(len(x), dtype=torch.float32) if streamed else None
    _reordering(KINDS[x.dtype], streamed)(len(x), values, scale, x, x.stride(0), x.shape[1], columns)
    return values, scale


@functools.cache
def _reordering(kind: int, rounds: bool) -> Kernel:
    def fp4_inputs(token, arguments):
        out, scales, x, x_stride, width, columns = unpack(arguments, 6)
        x += token * x_stride * SIZES[kind]
        inverse = scale_for_int16(kind, x, width, scales, token) if rounds else np.float32(1)
        for index in range(columns):
            value = load(kind, x, index) * inverse if index < width else np.float32(0)
            place = token * columns + (index & -CPU_COLUMNS) + (index & 3) * RUN + (index >> 2 & RUN - 1)
            if rounds:
                store(INT16, out, place, np.int32(np.rint(value)))
            else:
                store(F32, out, place, value)
        return 0

    return Kernel(fp4_inputs)


@functools.cache
def streamed_kernel(block: int) -> Kernel:
    """A task is 16 rows of weights. It prefetches the next 16, which the same thread will most likely take."""

    def fp4_streamed(task, arguments):
        out, x, x_stride, x_scale, w, w_stride, _, row_scale, scale, bias, tokens, n, k = unpack(arguments, 13)
        sums = scratch(8)
        for row in range(task * ROWS, (task + 1) * ROWS, 4):
            weights, scales = w + row * w_stride, scale + row * (k // block)
            for token in range(0, tokens, 2):
                count, inputs = min(2, tokens - token), x + token * x_stride
                if count == 1:
                    _dots(block, 1, sums, inputs, x_stride, weights, scales, k)
                else:
                    _dots(block, 2, sums, inputs, x_stride, weights, scales, k)
                for index in range(count):
                    target = out + 4 * (token + index) * n
                    finish_sums(target, sums + 16 * index, token + index, row, 4, x_scale, row_scale, bias)
        return 0

    return Kernel(fp4_streamed)


@functools.cache
def paneled_kernel(block: int) -> Kernel:
    """A task is 64 rows of weights. It widens up to 512 of their columns at a time, and passes all tokens over them."""

    def fp4_paneled(task, arguments):
        out, x, x_stride, x_scale, w, w_stride, _, row_scale, scale, bias, tokens, n, k = unpack(arguments, 13)
        first, panels, staged = task * PANEL_ROWS, scratch(PANEL_FLOATS), scratch(_STAGED_FLOATS)
        rows = min(PANEL_ROWS, n - first)
        for token in range(tokens):
            for row in range(rows):
                store(F32, out, token * n + first + row, 0)
        for start in range(0, k, PANEL_DEPTH):
            lines = min(PANEL_DEPTH, k - start)
            for top in range(0, rows, 8):
                for index in range(8):
                    row = first + top + index
                    weights, scales = w + row * w_stride + start // 2, scale + (row * k + start) // block
                    _widen(block, staged + 4 * index * lines, weights, scales, lines)
                for line in range(0, lines, RUN):
                    panel = panels + 4 * (top // ROWS * ROWS * lines + line * ROWS + top % ROWS)
                    transpose_runs(F32, panel, np.float32(1), staged + 4 * line, 4 * lines)
            for token in range(0, tokens, TILE_TOKENS):
                count, inputs = min(TILE_TOKENS, tokens - token), x + token * x_stride + 4 * start
                tile = out + 4 * (token * n + first)
                add_tiles(F32, tile, 4 * n, count, inputs, x_stride, panels, rows // ROWS, LINE * lines, LINE, lines)
        for token in range(tokens):
            target = out + 4 * token * n
            finish_sums(target, target + 4 * first, token, first, rows, x_scale, row_scale, bias)
        return 0

    return Kernel(fp4_paneled)


@intrinsic(prefer_literal=True)
def _dots(typing, block, tokens, sums, x, x_stride, w, scales, k):
    """Stores the dot products of `tokens` rows of `x` with 4 rows of `w`, as `sums[token, row]`."""
    size, count = block.literal_value, tokens.literal_value

    def emit(context, builder, signature, args):
        sums, x, x_stride, w, scales, k = args[2:]
        w_stride, scale_stride, steps = (builder.udiv(k, k.type(part)) for part in (2, size, CPU_COLUMNS))
        totals = [cgutils.alloca_once_value(builder, ir.VectorType(f32, 8)(None)) for _ in range(4 * count)]
        with cgutils.for_range(builder, steps) as loop:
            for line in 0, 64:
                prefetch(builder, address_of(builder, w, (ROWS, w_stride), (loop.index, 128), (line, 1)))
            for row in range(4):
                weights = _decode(builder, address_of(builder, w, (row, w_stride), (loop.index, 32)))
                factors = _factors(builder, size, address_of(builder, scales, (row, scale_stride)), loop.index)
                for token in range(count):
                    part = cgutils.alloca_once_value(builder, ir.VectorType(i32, 8)(None))
                    for quarter, vector in enumerate(weights):
                        address = address_of(builder, x, (token, x_stride), (loop.index, 128), (quarter, 32))
                        add_products(builder, part, load_vector(builder, address, i16, RUN), vector)
                    add_products(builder, totals[4 * token + row], as_floats(builder, builder.load(part)), factors)
        for index, total in enumerate(totals):
            lanes = builder.load(total)
            while lanes.type.count > 1:
                lanes = builder.fadd(*split_halves(builder, lanes))
            value = builder.fmul(builder.extract_element(lanes, i32(0)), f32(_unit(size)))
            builder.store(value, pointer(builder, address_of(builder, sums, (index, 4)), f32))

    return types.void(block, tokens, *[types.int64] * 6), emit


@intrinsic(prefer_literal=True)
def _widen(typing, block, out, w, scales, columns):
    """Stores a row's weights as FP32, in the order of the inputs."""
    size = block.literal_value

    def emit(context, builder, signature, args):
        out, w, scales, columns = args[1:]
        with cgutils.for_range(builder, builder.udiv(columns, columns.type(CPU_COLUMNS))) as loop:
            factors = builder.fmul(_factors(builder, size, scales, loop.index), splat(builder, f32(_unit(size)), 8))
            factors = pick_lanes(builder, factors, [lane // 2 for lane in range(RUN)])
            for quarter, vector in enumerate(_decode(builder, address_of(builder, w, (loop.index, 32)))):
                values = builder.fmul(as_floats(builder, vector), factors)
                address = address_of(builder, out, (loop.index, 4 * CPU_COLUMNS), (quarter, 4 * RUN))
                builder.store(values, pointer(builder, address, values.type), align=1)

    return types.void(block, *[types.int64] * 4), emit


def _decode(builder, address):
    words = load_vector(builder, address, i16, RUN)
    even, odd = (
        _look_up(builder, builder.and_(codes, _constant(words, 0x0F0F)))
        for codes in (words, builder.lshr(words, _constant(words, 4)))
    )
    low = [builder.shl(values, _constant(words, 8)) for values in (even, odd)]
    return low + [builder.and_(values, _constant(words, 0xFF00)) for values in (even, odd)]


def _look_up(builder, words):
    """Each byte's entry of `_TABLE`."""
    codes = builder.bitcast(words, ir.VectorType(i8, 2 * RUN))
    if _has_byte_shuffle(builder):
        values = call_intrinsic(builder, "llvm.x86.avx2.pshuf.b", codes.type, codes.type(2 * _TABLE), codes)
        return builder.bitcast(values, words.type)
    values = size = builder.and_(codes, _constant(codes, 7))
    for edge in 4, 6, 6:  # past each, the steps between values grow by one
        beyond = call_intrinsic(builder, "llvm.usub.sat.v32i8", codes.type, size, _constant(codes, edge))
        values = builder.add(values, beyond)
    values = builder.select(builder.icmp_unsigned("==", codes, size), values, builder.neg(values))
    return builder.bitcast(values, words.type)


def _has_byte_shuffle(builder):
    return builder.module.triple.startswith("x86")


def _factors(builder, block, scales, step):
    """For each 8 of a step's columns their scale, less `_unit`."""
    count = CPU_COLUMNS // block
    stored = load_vector(builder, address_of(builder, scales, (step, count)), i8, count)
    stored = pick_lanes(builder, stored, [lane * count // 8 for lane in range(8)])
    if block == fp4.NV_BLOCK:
        return widen(builder, E4M3, stored)
    exponents = builder.zext(stored, ir.VectorType(i32, 8))  # byte 0, which means 2^-127, gives 0
    return builder.bitcast(builder.shl(exponents, _constant(exponents, 23)), ir.VectorType(f32, 8))


def _unit(block):
    return _UNIT * (float(UNITS[E4M3]) if block == fp4.NV_BLOCK else 1)


def _constant(like, value):
    return like.type([value] * like.type.count)
