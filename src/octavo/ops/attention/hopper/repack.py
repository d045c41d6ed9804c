"""Copies the keys and values of a call into the layout and dtype that the Hopper kernel reads.

A prefill multiplies each key with thousands of rows, so one more pass over the keys costs it about a percent. That
gives plain caches, small pages and 16-bit queries on an FP8 cache the speed of our own layout.
"""

import torch
import triton
import triton.language as tl

from octavo.ops.attention.portable import load_tile
from octavo.ops.attention.problem import Problem
from octavo.ops.device_code import await_inputs, launch
from octavo.ops.kv_cache import allocate_kv_cache

PAGE = tl.constexpr(128)
KEYS = tl.constexpr(64)  # of one program
# With fewer rows per sequence on average, the portable kernel is done before the copy has paid for itself.
FEWEST_ROWS = 256
MOST_BYTES = 2 << 30


def pays(problem: Problem) -> bool:
    sequences, (_, _, heads, head_dim) = len(problem.lengths), problem.k.shape
    nbytes = 2 * sequences * _pages_each(problem) * PAGE.value * heads * head_dim * problem.q.element_size()
    return len(problem.q) * problem.group >= FEWEST_ROWS * sequences and nbytes <= MOST_BYTES


def repack(problem: Problem) -> Problem:
    """The same problem on a temporary cache in the queries' dtype."""
    k, v, device = problem.k, problem.v, problem.k.device
    sequences, pages, (_, page_size, heads, head_dim) = len(problem.lengths), _pages_each(problem), k.shape
    new_k, new_v = allocate_kv_cache(sequences * pages, PAGE.value, heads, head_dim, problem.q.dtype, device)
    launch(
        repack_kernel, (pages * PAGE.value // KEYS.value, sequences, heads), device, k, k.stride(), v, v.stride(),
        new_k, new_k.stride(), new_v, new_v.stride(), problem.query_starts.contiguous(), problem.lengths.contiguous(),
        problem.page_table, problem.page_table.stride(0), problem.window, page_size, head_dim, num_warps=8,
    )  # fmt: skip
    table = torch.arange(sequences * pages, dtype=torch.int32, device=device).view(sequences, pages)
    return problem._replace(k=new_k, v=new_v, page_table=table)


def _pages_each(problem: Problem) -> int:
    # Not by `max_length`, which may only steer the dispatch: a graph can replay with longer sequences.
    return max(1, triton.cdiv(problem.page_table.shape[1] * problem.k.shape[1], PAGE.value))


@triton.jit
def copy_tile(source, source_strides, target, target_strides, pages, offsets, live, HEAD_DIM: tl.constexpr):
    head, dims = tl.program_id(2).to(tl.int64), tl.arange(0, HEAD_DIM)
    tile = load_tile(source + head * source_strides[2], source_strides, pages, offsets, live, dims, HEAD_DIM)
    first = (tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * KEYS
    target += first // PAGE * target_strides[0] + first % PAGE * target_strides[1] + head * target_strides[2]
    at = tl.arange(0, KEYS)[:, None] * target_strides[1] + dims[None, :] * target_strides[3]
    tl.store(target + at, tile.to(target.dtype.element_ty))


@triton.jit(
    do_not_specialize=["table_stride", "window"],
    do_not_specialize_on_alignment=["query_starts", "lengths", "page_table"],
)
def repack_kernel(
    k, k_strides, v, v_strides, new_k, new_k_strides, new_v, new_v_strides, query_starts, lengths,
    page_table, table_stride, window, OLD_PAGE: tl.constexpr, HEAD_DIM: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    sequence, first = tl.program_id(1), tl.program_id(0) * KEYS
    count = tl.load(query_starts + sequence + 1) - tl.load(query_starts + sequence)
    end_live = tl.load(lengths + sequence)
    first_live = end_live - count - window + 1
    if (count > 0) & (first < end_live) & (first + KEYS > first_live):
        keys = first + tl.arange(0, KEYS)
        live = (keys >= first_live) & (keys < end_live)
        pages = tl.load(page_table + sequence.to(tl.int64) * table_stride + keys // OLD_PAGE, live).to(tl.int64)
        copy_tile(k, k_strides, new_k, new_k_strides, pages, keys % OLD_PAGE, live, HEAD_DIM)
        copy_tile(v, v_strides, new_v, new_v_strides, pages, keys % OLD_PAGE, live, HEAD_DIM)
