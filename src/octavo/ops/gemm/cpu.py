# mypy: allow-untyped-defs
"""Products on a CPU. Weights are read as they are stored; inputs are FP32, or INT16 where the weights are INT8."""

import functools

import numpy as np
import torch
from torch import Tensor

from octavo.formats import BLOCK
from octavo.ops.cpu.compiler import device_function
from octavo.ops.cpu.elements import (
    F32,
    INT8,
    INT16,
    KINDS,
    SIZES,
    UNITS,
    as_float,
    load,
    magnitude_bits,
    scratch,
    store,
    unpack,
)
from octavo.ops.cpu.launch import Kernel
from octavo.ops.cpu.panels import LINE, TILE_TOKENS, add_tiles, transpose_runs
from octavo.ops.cpu.rows import convert
from octavo.ops.cpu.vectors import RUN, add_dots
from octavo.ops.gemm.shuffle import ROWS

# Up to this many tokens the weights stream straight into dot products. More repay widening them first.
STREAMED_TOKENS = 8
# 512 products of INT8 and INT16 just fit in 32 bits. A dot product spreads over 8 such sums.
PANEL_DEPTH = 512
DOT_DEPTH = 8 * PANEL_DEPTH
PANEL_ROWS = 64
PANEL_FLOATS = PANEL_ROWS * PANEL_DEPTH
TILE_FLOATS = TILE_TOKENS * PANEL_ROWS
INT16_MAX = 32767


def torch_is_faster(tokens: int, dtype: torch.dtype) -> bool:
    """For unquantized operands of one dtype. Torch can use a processor's BF16 instructions, unlike these kernels."""
    return tokens > STREAMED_TOKENS and dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()


def multiply(
    x: Tensor, w: Tensor, scale: Tensor | None, bias: Tensor | None, dtype: torch.dtype, shuffled: bool, blocked: bool
) -> Tensor:
    """`x @ (w * scale).T + bias`. `w` and `scale` are contiguous, and 16 divides both sizes of `w`."""
    tokens, (n, k), x_scale = x.shape[0], w.shape, None
    if w.dtype == torch.int8:
        x, x_scale = to_int16(x, k)
    elif x.dtype != torch.float32 or x.shape[1] != k:
        x = convert(x, k, torch.float32)
    if bias is not None and bias.dtype != torch.float32:
        bias = convert(bias[None], n, torch.float32)
    out = torch.empty((tokens, n), dtype=torch.float32, device=x.device)
    size = w.element_size()
    w_stride, w_step = (RUN, ROWS * RUN) if shuffled else (k * size, RUN * size)
    kernel, rows = (streamed_kernel, ROWS) if tokens <= STREAMED_TOKENS else (paneled_kernel, PANEL_ROWS)
    scales = (None, scale) if blocked else (scale, None)
    kernel(KINDS[w.dtype])(
        -(-n // rows), out, x, x.stride(0) * x.element_size(), x_scale, w, w_stride, w_step, *scales, bias, tokens, n, k
    )
    return out if dtype == torch.float32 else convert(out, n, dtype)


@functools.cache
def streamed_kernel(kind: int) -> Kernel:
    """A task is 16 rows of weights. It prefetches the next 16, which the same thread will most likely take."""

    def streamed(task, arguments):
        out, x, x_stride, x_scale, w, w_stride, w_step, row_scale, block_scale, bias, tokens, n, k = unpack(
            arguments, 13
        )
        size, first = SIZES[kind], task * ROWS
        group, sums = w + first * k * size, scratch(8)
        depth = BLOCK if block_scale else DOT_DEPTH
        for token in range(0, tokens, 2):
            count = min(2, tokens - token)
            rows = 8 // count
            ahead = group + ROWS * k * size
            for row in range(0, ROWS, rows):
                for index in range(8):
                    store(F32, sums, index, 0)
                for start in range(0, k, depth):
                    factor = _weight_factor(kind, block_scale, first, start, k)
                    inputs = x + token * x_stride + start * (2 if kind == INT8 else 4)
                    weights, runs = group + row * w_stride + start // RUN * w_step, min(depth, k - start) // RUN
                    if count == 1:
                        add_dots(kind, 1, sums, factor, inputs, x_stride, weights, w_stride, w_step, runs, ahead)
                    else:
                        add_dots(kind, 2, sums, factor, inputs, x_stride, weights, w_stride, w_step, runs, ahead)
                    ahead += rows * runs * RUN * size
                for index in range(count):
                    target = out + 4 * (token + index) * n
                    finish_sums(
                        target, sums + 4 * index * rows, token + index, first + row, rows, x_scale, row_scale, bias
                    )
        return 0

    return Kernel(streamed)


@functools.cache
def paneled_kernel(kind: int) -> Kernel:
    """A task is 64 rows of weights. It widens up to 512 of their columns at a time, and passes all tokens over them."""
    panel_kind, per_line = (INT16, 2) if kind == INT8 else (F32, 1)

    def paneled(task, arguments):
        out, x, x_stride, x_scale, w, w_stride, w_step, row_scale, block_scale, bias, tokens, n, k = unpack(
            arguments, 13
        )
        first, panels = task * PANEL_ROWS, scratch(PANEL_FLOATS)
        rows = min(PANEL_ROWS, n - first)
        pieces = (k + PANEL_DEPTH - 1) // PANEL_DEPTH
        # An INT16 panel cannot hold its scales, so it spans one block, and the sums are scaled.
        scales_sums, sums = kind == INT8 and block_scale != 0, scratch(TILE_FLOATS)
        depth = BLOCK if scales_sums else (k // RUN + pieces - 1) // pieces * RUN
        for start in range(0, k, depth):
            columns = min(depth, k - start)
            lines = columns // per_line
            for row in range(0, rows, ROWS):
                for column in range(0, columns, RUN):
                    factor = _weight_factor(kind, block_scale, first, start + column, k)
                    weights = w + (first + row) * k * SIZES[kind] + (start + column) // RUN * w_step
                    for half in range(2):
                        panel = panels + 4 * (row * lines + column // per_line * ROWS + 8 * half)
                        transpose_runs(kind, panel, factor, weights + 8 * half * w_stride, w_stride)
            for token in range(0, tokens, TILE_TOKENS):
                count, inputs = min(TILE_TOKENS, tokens - token), x + token * x_stride + 4 * start // per_line
                if start == 0:
                    for index in range(token, token + count):
                        for row in range(rows):
                            store(F32, out, index * n + first + row, 0)
                tile, abreast = out + 4 * (token * n + first), rows // ROWS
                into, pitch = (sums, 4 * PANEL_ROWS) if scales_sums else (tile, 4 * n)
                for index in range(TILE_FLOATS if scales_sums else 0):
                    store(F32, sums, index, 0)
                add_tiles(panel_kind, into, pitch, count, inputs, x_stride, panels, abreast, LINE * lines, LINE, lines)
                if scales_sums:
                    _add_scaled(tile, n, sums, count, rows, _weight_factor(kind, block_scale, first, start, k))
                if start + columns == k:
                    for index in range(token, token + count):
                        target = out + 4 * index * n
                        finish_sums(target, target + 4 * first, index, first, rows, x_scale, row_scale, bias)
        return 0

    return Kernel(paneled)


@device_function
def _weight_factor(kind, block_scale, row, column, k):
    if not block_scale:
        return UNITS[kind]
    return UNITS[kind] * load(F32, block_scale, row // BLOCK * ((k + BLOCK - 1) // BLOCK) + column // BLOCK)


@device_function
def _add_scaled(tile, n, sums, tokens, rows, factor):
    for token in range(tokens):
        for row in range(rows):
            at = token * n + row
            store(F32, tile, at, load(F32, tile, at) + factor * load(F32, sums, token * PANEL_ROWS + row))


@device_function
def finish_sums(out, sums, token, first, count, x_scale, row_scale, bias):
    """Scales a token's `count` sums, and stores them from column `first` of its row `out`."""
    factor = load(F32, x_scale, token) if x_scale else np.float32(1)
    for index in range(count):
        value = load(F32, sums, index) * factor
        if row_scale:
            value *= load(F32, row_scale, first + index)
        if bias:
            value += load(F32, bias, first + index)
        store(F32, out, first + index, value)


def to_int16(x: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    """`x` padded to `columns`, with a scale per token."""
    tokens = x.shape[0]
    values, scale = x.new_empty((tokens, columns), dtype=torch.int16), x.new_empty(tokens, dtype=torch.float32)
    _rounding(KINDS[x.dtype])(tokens, values, scale, x, x.stride(0), x.shape[1], columns)
    return values, scale


@device_function
def scale_for_int16(kind, x, width, scales, token):
    """Stores the scale of the token's row `x`, and returns its inverse."""
    largest = magnitude_bits(1e-30)  # a row of zeros needs a scale too
    for index in range(width):
        largest = max(largest, magnitude_bits(load(kind, x, index)))
    store(F32, scales, token, as_float(largest) / np.float32(INT16_MAX))
    return np.float32(INT16_MAX) / as_float(largest)


@functools.cache
def _rounding(kind: int) -> Kernel:
    def rounding(token, arguments):
        out, scales, x, x_stride, width, columns = unpack(arguments, 6)
        x, out = x + token * x_stride * SIZES[kind], out + 2 * token * columns
        inverse = scale_for_int16(kind, x, width, scales, token)
        for index in range(width):
            store(INT16, out, index, np.int32(np.rint(load(kind, x, index) * inverse)))
        for index in range(width, columns):
            store(INT16, out, index, 0)
        return 0

    return Kernel(rounding)
