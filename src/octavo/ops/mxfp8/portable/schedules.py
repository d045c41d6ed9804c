"""The two schedules that deal out chunks to programs, and the sum that ends dBias."""

import triton
import triton.language as tl

from octavo.ops.device_code import await_inputs
from octavo.ops.mxfp8.portable import members as lookup
from octavo.ops.mxfp8.portable.spec import Group, Offsets
from octavo.ops.mxfp8.portable.tile import quantize_tile

# Elements one by one take many registers, and a kernel gets as many as its hungriest branch: keep that tile small.
UNALIGNED_COLUMNS = tl.constexpr(64)
SIZES = ["members", "common_rows", "common_columns", "capacity"]
SIZE_TENSORS = ["first_dims", "last_dims", "sizes"]


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=SIZE_TENSORS)
def quantize_direct(
    tensors,
    first_dims,
    last_dims,
    sizes,
    members,
    common_rows,
    common_columns,
    capacity: tl.int64,
    SPEC: tl.constexpr,
    EARLY: tl.constexpr,
):
    """A program per chunk."""
    await_inputs(EARLY)
    group = Group(first_dims, last_dims, members, common_rows, common_columns, capacity.to(tl.int64))
    member, chunk, offsets = lookup.locate(group, tl.program_id(0), SPEC)
    rows, columns = lookup.sizes_of(group, member, SPEC)
    if lookup.fits(group, offsets, rows, columns) & (chunk < lookup.chunks_of(rows, columns, SPEC)):
        _quantize_chunks(tensors, offsets, rows, columns, chunk, chunk + 1, SPEC, False)
    lookup.record_sizes(group, sizes, SPEC)


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=SIZE_TENSORS)
def quantize_persistent(
    tensors,
    first_dims,
    last_dims,
    sizes,
    members,
    common_rows,
    common_columns,
    capacity: tl.int64,
    SPEC: tl.constexpr,
    EARLY: tl.constexpr,
):
    """Each worker takes an equal run of consecutive chunks, and walks the members that it crosses."""
    await_inputs(EARLY)
    group = Group(first_dims, last_dims, members, common_rows, common_columns, capacity.to(tl.int64))
    total = lookup.count_chunks(group, SPEC)
    share = (total - 1) // tl.num_programs(0) + 1
    first = tl.minimum(tl.program_id(0).to(tl.int64) * share, total).to(tl.int32)
    remaining = tl.minimum(share, total - first)
    if remaining > 0:
        member, chunk, offsets = lookup.locate(group, first, SPEC)
        while (remaining > 0) & (member < members):
            rows, columns = lookup.sizes_of(group, member, SPEC)
            count = tl.minimum(remaining, lookup.chunks_of(rows, columns, SPEC) - chunk)
            if lookup.fits(group, offsets, rows, columns) & (count > 0):
                _quantize_chunks(tensors, offsets, rows, columns, chunk, chunk + count, SPEC, True)
            extents = lookup.extents_of(group, rows, columns, SPEC)
            offsets = Offsets(
                offsets.data + extents.data,
                offsets.rowwise_scale + extents.rowwise_scale,
                offsets.columnwise_scale + extents.columnwise_scale,
                offsets.partial_sums + extents.partial_sums,
            )
            remaining -= count
            member += 1
            chunk = 0
    lookup.record_sizes(group, sizes, SPEC)


@triton.jit
def _quantize_chunks(tensors, offsets, rows, columns, first, stop, SPEC: tl.constexpr, MANY: tl.constexpr):
    """Chunks `first` to `stop` of one member, with vector accesses if its rows are aligned for them."""
    if not SPEC.aligned:
        _unaligned_chunks(tensors, offsets, rows, columns, first, stop, SPEC)
    elif not SPEC.columns_vary:  # noqa: SIM114 (decided while compiling, unlike the next)
        _aligned_chunks(tensors, offsets, rows, columns, first, stop, SPEC, MANY)
    elif ((offsets.data | columns) & (SPEC.vector - 1)) == 0:
        _aligned_chunks(tensors, offsets, rows, columns, first, stop, SPEC, MANY)
    else:
        _unaligned_chunks(tensors, offsets, rows, columns, first, stop, SPEC)


@triton.jit
def _aligned_chunks(tensors, offsets, rows, columns, first, stop, SPEC: tl.constexpr, MANY: tl.constexpr):
    # These change no value: they show the compiler the alignment.
    columns = columns // SPEC.vector * SPEC.vector
    offsets = Offsets(
        offsets.data // SPEC.vector * SPEC.vector,
        offsets.rowwise_scale // 4 * 4,
        offsets.columnwise_scale // 128 * 128,
        offsets.partial_sums // SPEC.vector * SPEC.vector,
    )
    if SPEC.descriptors:
        # Triton writes a descriptor to this program's scratch memory, and fences it before its first use.
        x = _describe(tensors.x + offsets.data, rows, columns, SPEC)
        descriptors = (x, _describe(tensors.grad + offsets.data, rows, columns, SPEC) if SPEC.gradient else None)
    else:
        descriptors = (None, None)
    if MANY:
        for chunk in tl.range(first, stop, num_stages=SPEC.stages, disable_licm=True):
            _aligned_chunk(tensors, descriptors, offsets, rows, columns, chunk, SPEC)
    else:
        _aligned_chunk(tensors, descriptors, offsets, rows, columns, first, SPEC)


@triton.jit
def _describe(start, rows, columns, SPEC: tl.constexpr):
    return tl.make_tensor_descriptor(start, [rows, columns], [columns, 1], [SPEC.chunk_rows, SPEC.chunk_columns])


@triton.jit
def _corner(chunk, columns, SPEC: tl.constexpr):
    across = lookup.steps(columns, SPEC.chunk_columns)
    return chunk // across * SPEC.chunk_rows, chunk % across * SPEC.chunk_columns


@triton.jit
def _aligned_chunk(tensors, descriptors, offsets, rows, columns, chunk, SPEC: tl.constexpr):
    top, left = _corner(chunk, columns, SPEC)
    ROWS: tl.constexpr = SPEC.chunk_rows
    COLUMNS: tl.constexpr = SPEC.chunk_columns
    LANE_ROWS: tl.constexpr = 32 * SPEC.vector // SPEC.strip
    quantize_tile(tensors, descriptors, offsets, rows, columns, top, left, SPEC, ROWS, COLUMNS, SPEC.strip, LANE_ROWS)


@triton.jit
def _unaligned_chunks(tensors, offsets, rows, columns, first, stop, SPEC: tl.constexpr):
    WIDTH: tl.constexpr = UNALIGNED_COLUMNS
    for chunk in tl.range(first, stop, num_stages=1):
        top, left = _corner(chunk, columns, SPEC)
        bottom = tl.minimum(top + SPEC.chunk_rows, lookup.stored_rows(rows, SPEC))
        right = tl.minimum(left + SPEC.chunk_columns, lookup.steps(columns, 128) * 128)
        for row in tl.range(top, bottom, 32, num_stages=1):
            for column in tl.range(left, right, WIDTH, num_stages=1, disable_licm=True):
                quantize_tile(tensors, (None, None), offsets, rows, columns, row, column, SPEC, 32, WIDTH, WIDTH, 32)


@triton.jit(do_not_specialize=["members", "common_rows", "capacity"], do_not_specialize_on_alignment=["first_dims"])
def sum_dbias(
    partial_sums,
    dbias,
    first_dims,
    members,
    common_rows,
    columns,
    capacity: tl.int64,
    SPEC: tl.constexpr,
    BLOCKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
):
    """Adds up members' partial sums in a fixed order. A program takes some columns of a run of members."""
    await_inputs(EARLY)
    group = Group(first_dims, None, members, common_rows, columns, capacity.to(tl.int64))
    share = tl.cdiv(members, tl.num_programs(1))
    first = tl.minimum(tl.program_id(1) * share, members)
    end, start = lookup.rows_and_blocks_before(group, first, SPEC)

    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    for member in range(first, tl.minimum(first + share, members)):
        rows = lookup.sizes_of(group, member, SPEC)[0]
        end += rows
        blocks = tl.where(end <= group.capacity // columns, lookup.steps(rows, 32), 0)
        sums = tl.zeros([BLOCKS, COLUMNS], tl.float32)
        for base in range(0, blocks, BLOCKS):
            block = base + tl.arange(0, BLOCKS)[:, None]
            sums += tl.load(partial_sums + (start + block) * columns + column, (block < blocks) & (column < columns), 0)
        tl.store(dbias + tl.cast(member, tl.int64) * columns + column, tl.sum(sums, 0), column < columns)
        start += blocks
