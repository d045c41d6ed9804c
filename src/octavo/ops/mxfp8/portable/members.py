"""Finds members on the device, from their sizes alone. Chunks are numbered member by member, then row by row."""

import triton
import triton.language as tl

from octavo.ops.mxfp8 import layout
from octavo.ops.mxfp8.portable.spec import Offsets

MAX_DIMENSION = tl.constexpr(layout.MAX_DIMENSION)


@triton.jit
def _given_sizes(group, index, SPEC: tl.constexpr):
    """The rows and columns of the members `index`. Past the last member, one of them is zero."""
    exists = index < group.members
    if SPEC.rows_vary:
        rows = tl.load(group.first_dims + index, exists, other=0)
        if SPEC.cumulative:
            rows -= tl.load(group.first_dims + index - 1, exists & (index > 0), other=0)
    else:
        rows = tl.where(exists, group.rows, 0)
    if SPEC.columns_vary:
        columns = tl.load(group.last_dims + index, exists, other=0)
    else:
        columns = group.columns
    return rows, columns


@triton.jit
def sizes_of(group, index, SPEC: tl.constexpr):
    rows, columns = _given_sizes(group, index, SPEC)
    if SPEC.rows_vary:
        rows = tl.minimum(tl.maximum(rows, 0), MAX_DIMENSION).to(tl.int32)
    if SPEC.columns_vary:
        columns = tl.minimum(tl.maximum(columns, 0), MAX_DIMENSION).to(tl.int32)
    return rows, columns


@triton.jit
def record_sizes(group, sizes, SPEC: tl.constexpr):
    """Copy the sizes into the result, unchanged, so that the host can later tell bad ones."""
    first = tl.program_id(0).to(tl.int64) * SPEC.lookup
    while first < group.members:
        index = first + tl.arange(0, SPEC.lookup)
        rows, columns = _given_sizes(group, index, SPEC)
        tl.store(sizes + index, rows, index < group.members)
        tl.store(sizes + group.members + index, columns, index < group.members)
        first += tl.num_programs(0).to(tl.int64) * SPEC.lookup


@triton.jit
def steps(size, STEP: tl.constexpr):
    """`ceil(size / STEP)` of a size that is not negative, which makes it a shift."""
    return (tl.cast(size + (STEP - 1), tl.uint32) // STEP).to(tl.int32)


@triton.jit
def stored_rows(rows, SPEC: tl.constexpr):
    """Rows that have scales. Swizzling pads them, and chunks cover the padding so that it is zeroed."""
    if SPEC.swizzle:
        rows = steps(rows, 128) * 128
    return rows


@triton.jit
def chunks_of(rows, columns, SPEC: tl.constexpr):
    return steps(stored_rows(rows, SPEC), SPEC.chunk_rows) * steps(columns, SPEC.chunk_columns)


@triton.jit
def extents_of(group, rows, columns, SPEC: tl.constexpr):
    """How much of each buffer a member takes. The data's extent saturates, so that no sum of them overflows."""
    height, tiles = stored_rows(rows, SPEC), steps(columns, 128)
    return Offsets(
        tl.minimum(rows.to(tl.int64) * columns, group.capacity + 1),
        height.to(tl.int64) * tiles * 4,
        steps(height, 32).to(tl.int64) * tiles * 128,
        steps(rows, 32).to(tl.int64) * columns,
    )


@triton.jit
def fits(group, offsets, rows, columns):
    """The one bounds check: the other buffers have room for any members whose data fits."""
    return offsets.data + rows.to(tl.int64) * columns <= group.capacity


@triton.jit
def count_chunks(group, SPEC: tl.constexpr):
    if SPEC.rows_vary or SPEC.columns_vary:
        counts = tl.full([SPEC.lookup], 0, tl.int32)
        for first in range(0, group.members, SPEC.lookup):
            rows, columns = sizes_of(group, first + tl.arange(0, SPEC.lookup), SPEC)
            counts += chunks_of(rows, columns, SPEC)
        total = tl.maximum(tl.sum(counts), 0)
    else:
        total = group.members * chunks_of(group.rows, group.columns, SPEC)
    return total


@triton.jit
def locate(group, chunk, SPEC: tl.constexpr):
    """The member that holds `chunk`, the chunk's number within it, and the member's offsets.

    Past the last chunk the member is `group.members`, which is empty.
    """
    if SPEC.rows_vary or SPEC.columns_vary:
        member, within, offsets = _scan(group, chunk, SPEC)
    else:
        each = tl.maximum(chunks_of(group.rows, group.columns, SPEC), 1)
        member, within = chunk // each, chunk % each
        one = extents_of(group, group.rows, group.columns, SPEC)
        offsets = Offsets(member * one[0], member * one[1], member * one[2], member * one[3])
    return member, within, offsets


@triton.jit
def _scan(group, chunk, SPEC: tl.constexpr):
    """Sums over the members that end before `chunk`. Lanes keep their own sums, to be reduced only once."""
    members = tl.full([SPEC.lookup], 0, tl.int32)
    chunks = tl.full([SPEC.lookup], 0, tl.int32)
    zeros = tl.full([SPEC.lookup], 0, tl.int64)
    data, rowwise_scale, columnwise_scale, partial_sums = zeros, zeros, zeros, zeros
    first, seen = 0, 0
    while (first < group.members) & (seen <= chunk):
        index = first + tl.arange(0, SPEC.lookup)
        rows, columns = sizes_of(group, index, SPEC)
        counts = chunks_of(rows, columns, SPEC)
        before = (seen + tl.cumsum(counts, 0) <= chunk) & (index < group.members)
        extents = extents_of(group, tl.where(before, rows, 0), columns, SPEC)
        members += before.to(tl.int32)
        chunks += tl.where(before, counts, 0)
        data += extents.data
        rowwise_scale += extents.rowwise_scale
        columnwise_scale += extents.columnwise_scale
        partial_sums += extents.partial_sums
        first += SPEC.lookup
        if first < group.members:
            seen += tl.sum(counts)
    offsets = Offsets(tl.sum(data), tl.sum(rowwise_scale), tl.sum(columnwise_scale), tl.sum(partial_sums))
    # Absurd sizes can overflow the count of chunks.
    return tl.sum(members), tl.maximum(chunk - tl.sum(chunks), 0), offsets


@triton.jit
def rows_and_blocks_before(group, member, SPEC: tl.constexpr):
    """The rows, and the blocks of 32 rows, of all members before `member`."""
    rows = tl.full([SPEC.lookup], 0, tl.int64)
    blocks = tl.full([SPEC.lookup], 0, tl.int64)
    for first in range(0, member, SPEC.lookup):
        index = first + tl.arange(0, SPEC.lookup)
        heights = tl.where(index < member, sizes_of(group, index, SPEC)[0], 0)
        rows += heights
        blocks += steps(heights, 32)
    return tl.sum(rows), tl.sum(blocks)
