"""The grouped MXFP8 product in Triton.

A GPU with block-scaled matrix instructions multiplies FP8 data and scales as they are. On the others the quantizer
writes the same values as BF16, which holds them exactly, and BF16 instructions multiply those.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.formats import mx
from octavo.ops import hardware
from octavo.ops.backends import Backend
from octavo.ops.device_code import await_inputs, launch
from octavo.ops.mxfp8 import MXFP8Group, buffers
from octavo.ops.mxfp8.portable import group_quantize
from octavo.ops.mxfp8.portable import members as lookup
from octavo.ops.mxfp8.portable.spec import Group, Walk
from octavo.ops.mxfp8.problem import describe
from octavo.ops.tiles import Tile

BLOCK_SCALED = ("sm_100", "sm_103", "sm_120", "sm_121", "gfx950")
OPERAND_DTYPES = {"fp8": torch.float8_e4m3fn, "bf16": torch.bfloat16}
LOOKUP = 128


def forward(x: Tensor, w: Tensor, offs: Tensor, backend: Backend) -> Tensor:
    out = x.new_empty(x.shape[0], w.shape[1])
    tile = _tile(x.device, backend)
    rows, weights = _quantize(x, offs, True, False, tile, backend), _quantize(w, None, True, False, tile, backend)
    _multiply_rows(rows, weights, offs, out, tile)
    return out


def backward(
    grad: Tensor, x: Tensor, w: Tensor, offs: Tensor, for_x: bool, for_w: bool, backend: Backend
) -> list[Tensor]:
    tile = _tile(x.device, backend)
    grads, found = _quantize(grad, offs, for_x, for_w, tile, backend), []
    if for_x:
        found.append(x.new_empty(x.shape))
        _multiply_rows(grads, _quantize(w, None, False, True, tile, backend), offs, found[-1], tile)
    if for_w:
        found.append(w.new_empty(w.shape))
        _multiply_columns(grads, _quantize(x, offs, False, True, tile, backend), offs, found[-1], tile)
    return found


def _tile(device: torch.device, backend: Backend) -> Tile:
    return backend.tile("mxfp8.product", device, 0, block_scaled=hardware.describe(device).architecture in BLOCK_SCALED)


def _quantize(
    operand: Tensor, offs: Tensor | None, rowwise: bool, columnwise: bool, tile: Tile, backend: Backend
) -> MXFP8Group:
    """Rows with their `offs`, or weights without."""
    experts = operand.shape[0] if offs is None else None
    problem = describe(operand.flatten(0, -2), experts, None, None, offs, torch.float8_e4m3fn, None, None, False)
    needed = buffers.needed(problem, rowwise, columnwise, False, OPERAND_DTYPES[tile["operands"]])
    out = buffers.allocate(problem, needed)
    group_quantize(problem, out, backend)
    return out


def _walk(tile: Tile) -> Walk:
    """Members of one column, so that a chunk is a tile's rows and a data offset is a row."""
    return Walk(True, False, cumulative=True, swizzle=False, chunk_rows=tile["rows"], chunk_columns=1, lookup=LOOKUP)


def _multiply_rows(a: MXFP8Group, w: MXFP8Group, offs: Tensor, out: Tensor, tile: Tile) -> None:
    (capacity, width), experts = out.shape, offs.shape[0]
    columnwise = w.rowwise_data is None
    weights = (w.columnwise_data, w.columnwise_scale) if columnwise else (w.rowwise_data, w.rowwise_scale)
    # The spare rows count as one more member.
    row_tiles = (capacity + (experts + 1) * (tile["rows"] - 1)) // tile["rows"]
    launch(
        rows_times_weights,
        (row_tiles * mx.ceil_div(width, tile["columns"]),),
        out.device,
        *(a.rowwise_data, a.rowwise_scale, *weights, offs, out, experts, capacity, width, a._layout.shape[1]),
        *(_walk(tile), columnwise, tile["rows"], tile["columns"], tile["depth"]),
        num_warps=tile["warps"],
        num_stages=tile["stages"],
    )


def _multiply_columns(a: MXFP8Group, b: MXFP8Group, offs: Tensor, out: Tensor, tile: Tile) -> None:
    experts, height, width = out.shape
    launch(
        columns_times_columns,
        (experts * mx.ceil_div(height, tile["rows"]) * mx.ceil_div(width, tile["columns"]),),
        out.device,
        *(a.columnwise_data, a.columnwise_scale, b.columnwise_data, b.columnwise_scale, offs, out),
        *(experts, a._layout.shape[0], height, width, _walk(tile), tile["rows"], tile["columns"], tile["depth"]),
        num_warps=tile["warps"],
        num_stages=tile["stages"],
    )


@triton.jit(do_not_specialize=["experts", "capacity"], do_not_specialize_on_alignment=["offs"])
def rows_times_weights(
    a,
    a_scale,
    w,
    w_scale,
    offs,
    out,
    experts,
    capacity,
    width,
    depth,
    WALK: tl.constexpr,
    W_COLUMNWISE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
):
    """Each expert's rows of `a` times its weights, which are `[width, depth]`, or `[depth, width]` if columnwise."""
    await_inputs(EARLY)
    group = Group(offs, None, experts, capacity, tl.full((), 1, tl.int32), capacity.to(tl.int64))
    across = tl.cdiv(width, COLUMNS)
    expert, chunk, offsets = lookup.locate(group, tl.program_id(0) // across, WALK)
    rows = lookup.sizes_of(group, expert, WALK)[0]
    start = offsets.data
    # Rows that no expert has get a sum over nothing.
    live = (expert < experts) & (start + rows <= capacity)
    rows = tl.where(live, rows, tl.maximum(capacity - start, 0).to(tl.int32))
    if chunk < lookup.steps(rows, ROWS):
        row = chunk * ROWS + tl.arange(0, ROWS)
        column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
        a_scales = lookup.steps(depth, 128) * 4
        if W_COLUMNWISE:
            w_scale += expert.to(tl.int64) * lookup.steps(depth, 32) * (lookup.steps(width, 128) * 128)
        else:
            w_scale += expert.to(tl.int64) * width * a_scales
        left = (a + start * depth, a_scale + start * a_scales, row, rows)
        right = (w + expert.to(tl.int64) * width * depth, w_scale, column, width)
        sums = _product(left, right, depth, tl.where(live, depth, 0), False, W_COLUMNWISE, DEPTH)
        target = out + (start + row[:, None]) * width + column[None, :]
        tl.store(target, sums, (row[:, None] < rows) & (column[None, :] < width))


@triton.jit(do_not_specialize=["experts", "capacity"], do_not_specialize_on_alignment=["offs"])
def columns_times_columns(
    a,
    a_scale,
    b,
    b_scale,
    offs,
    out,
    experts,
    capacity,
    height,
    width,
    WALK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
):
    """`a.T @ b` over each expert's rows, into `[experts, height, width]`."""
    await_inputs(EARLY)
    group = Group(offs, None, experts, capacity, tl.full((), 1, tl.int32), capacity.to(tl.int64))
    down, across = tl.cdiv(height, ROWS), tl.cdiv(width, COLUMNS)
    expert = tl.program_id(0) // (down * across)
    row = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    start, blocks = lookup.rows_and_blocks_before(group, expert, WALK)
    depth = lookup.sizes_of(group, expert, WALK)[0]
    left = (a + start * height, a_scale + blocks * (lookup.steps(height, 128) * 128), row, height)
    right = (b + start * width, b_scale + blocks * (lookup.steps(width, 128) * 128), column, width)
    sums = _product(left, right, depth, tl.where(start + depth <= capacity, depth, 0), True, True, DEPTH)
    target = out + (expert.to(tl.int64) * height + row[:, None]) * width + column[None, :]
    tl.store(target, sums, (row[:, None] < height) & (column[None, :] < width))


@triton.jit
def _product(
    left, right, depth, stop, LEFT_COLUMNWISE: tl.constexpr, RIGHT_COLUMNWISE: tl.constexpr, STEP: tl.constexpr
):
    """An operand is its data, its scales, the lines to multiply, and how many lines it has."""
    sums = tl.zeros((left[2].shape[0], right[2].shape[0]), tl.float32)
    for first in range(0, stop, STEP):
        k = first + tl.arange(0, STEP)
        a = _data(left, k[None, :], left[2][:, None], depth, LEFT_COLUMNWISE)
        b = _data(right, k[:, None], right[2][None, :], depth, RIGHT_COLUMNWISE)
        if a.dtype == tl.bfloat16:
            sums = tl.dot(a, b, sums)
        else:
            block = first // 32 + tl.arange(0, STEP // 32)
            a_scale = _scales(left, block[None, :], depth, LEFT_COLUMNWISE)
            b_scale = _scales(right, block[None, :], depth, RIGHT_COLUMNWISE)
            sums = tl.dot_scaled(a, a_scale, "e4m3", b, b_scale, "e4m3", sums)
    return sums


@triton.jit
def _data(operand, k, line, depth, COLUMNWISE: tl.constexpr):
    lines = operand[3]
    at = k.to(tl.int64) * lines + line if COLUMNWISE else line.to(tl.int64) * depth + k
    return tl.load(operand[0] + at, (line < lines) & (k < depth), other=0.0)


@triton.jit
def _scales(operand, block, depth, COLUMNWISE: tl.constexpr):
    line, lines = operand[2][:, None], operand[3]
    if COLUMNWISE:
        blocks = lookup.steps(depth, 32)
        at = block.to(tl.int64) * (lookup.steps(lines, 128) * 128) + line
    else:
        blocks = lookup.steps(depth, 128) * 4
        at = line.to(tl.int64) * blocks + block
    return tl.load(operand[1] + at, (line < lines) & (block < blocks), other=0)
