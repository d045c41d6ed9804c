# mypy: allow-untyped-defs
"""One query for each sequence. A task scans a part of the keys for a few heads; a second kernel merges the parts."""

import functools

import torch

from octavo.ops.attention import MAX_HEAD_DIM
from octavo.ops.attention.cpu.pages import find_block
from octavo.ops.attention.problem import Problem
from octavo.ops.cpu import softmax
from octavo.ops.cpu.elements import F32, KINDS, SIZES, UNITS, as_float, load, scalar_or_one, scratch, store, unpack
from octavo.ops.cpu.launch import Kernel
from octavo.ops.cpu.panels import add_tile
from octavo.ops.cpu.vectors import RUN, add_dots

TASK_HEADS = 4
BLOCK_KEYS = 64
QUERY_FLOATS, SCORE_FLOATS = TASK_HEADS * MAX_HEAD_DIM, TASK_HEADS * BLOCK_KEYS
# Keys are split until there are about this many tasks, whatever the lengths, since a graph replays them at any.
TASKS = 16


def attend(problem: Problem) -> None:
    q, k, v, out = problem.q, problem.k, problem.v, problem.out
    starts, lengths, table = problem.query_starts.contiguous(), problem.lengths.contiguous(), problem.page_table
    rows, (_, heads, width) = len(lengths), q.shape
    teams = k.shape[2] * -(-problem.group // TASK_HEADS)
    splits = -(-TASKS // (rows * teams))
    states = q.new_empty((rows, heads, splits, width + 2), dtype=torch.float32)
    q_scale = None if problem.q_scale is None else problem.q_scale.contiguous()
    _scan(*(KINDS[x.dtype] for x in (q, k, starts, lengths, table)))(
        rows * teams * splits,
        *(states, splits, q, *q.stride()[:2], q_scale, problem.q_descale, problem.k_descale),
        *(k, *k.stride()[:3], v, *v.stride()[:3]),
        *(starts, lengths, table, table.stride(0), table.shape[1]),
        *(*k.shape, problem.group, float(problem.softmax_scale), problem.window),
    )
    _merge(*(KINDS[x.dtype] for x in (out, v, starts)))(
        rows, out, *out.stride()[:2], states, starts, problem.v_descale, heads, splits, width
    )


@functools.cache
def _scan(q_kind: int, kind: int, start_kind: int, length_kind: int, page_kind: int) -> Kernel:
    def scan(task, arguments):
        states, splits, q, q_stride, q_head_stride, q_scale, q_descale, k_descale = unpack(arguments, 8)
        strided = _, _, k_slot, _, _, _, v_slot, _ = unpack(arguments + 8 * 8, 8)
        starts, lengths, table, table_stride, table_width = unpack(arguments + 8 * 16, 5)
        pages, page_size, kv_heads, width, group, softmax_scale, window = unpack(arguments + 8 * 21, 7)
        teams, size = (group + TASK_HEADS - 1) // TASK_HEADS, SIZES[kind]
        split, team = task % splits, task // splits % teams
        kv_head, row = task // (splits * teams) % kv_heads, task // (splits * teams * kv_heads)
        token, length = load(start_kind, starts, row), load(length_kind, lengths, row)
        brought = load(start_kind, starts, row + 1) - token
        if brought != 1 or length > table_width * page_size:
            return 1 if brought else 0

        first_head, heads = kv_head * group + team * TASK_HEADS, min(TASK_HEADS, group - team * TASK_HEADS)
        queries, scores = scratch(QUERY_FLOATS), scratch(SCORE_FLOATS)
        pitch = 4 * splits * (width + 2)
        states += (row * kv_heads * group + first_head) * pitch + 4 * split * (width + 2)
        scale = as_float(softmax_scale) * scalar_or_one(q_descale) * scalar_or_one(k_descale)
        for head in range(heads):
            factor = scale * scalar_or_one(q_scale and q_scale + 4 * (token * kv_heads * group + first_head + head))
            for index in range(width):
                query = load(q_kind, q, token * q_stride + (first_head + head) * q_head_stride + index)
                store(F32, queries, head * width + index, query * factor)
            softmax.begin(states + head * pitch, width)

        begin = max(0, length - window) // 8 * 8
        share = ((length - begin + splits - 1) // splits + BLOCK_KEYS - 1) // BLOCK_KEYS * BLOCK_KEYS
        position, end = begin + split * share, min(length, begin + (split + 1) * share)
        pools = strided, pages, page_size, size
        while position < end:
            page = load(page_kind, table, row * table_stride + position // page_size)
            keys, values, count = find_block(pools, page, position, min(BLOCK_KEYS, end - position), kv_head)
            if not count:
                return 1
            for index in range(SCORE_FLOATS):
                store(F32, scores, index, 0)
            # The last 8 keys may reach past the sequence, though not past its page. Their scores are not read.
            for key in range(0, count, 8):
                eight, ahead = keys + key * k_slot * size, values + key * v_slot * size
                for head in range(heads):
                    own, query = scores + 4 * (head * BLOCK_KEYS + key), queries + 4 * head * width
                    add_dots(kind, 1, own, UNITS[kind], query, 0, eight, k_slot * size, RUN * size, width // RUN, ahead)
                    ahead = eight
            # Likewise, the first 8 may start behind the window.
            behind = max(0, length - window - position)
            weights, seen = scores + 4 * behind, count - behind
            for head in range(heads):
                softmax.absorb(states + head * pitch, width, weights + 4 * head * BLOCK_KEYS, seen)
            # The keys' loop has prefetched these values, and this one prefetches the next keys, perhaps another task's.
            position, ahead = position + count, keys
            if position < length:
                page = load(page_kind, table, row * table_stride + position // page_size)
                ahead = find_block(pools, page, position, 0, kv_head)[0]
            for index in range(0, width, RUN):
                tile, panel, step = states + 4 * index, values + (behind * v_slot + index) * size, v_slot * size
                add_tile(kind, TASK_HEADS, 1, tile, pitch, heads, weights, 4 * BLOCK_KEYS, panel, 0, step, seen, ahead)
                ahead += count * RUN * size
        return 0

    return Kernel(scan, "a sequence has more queries than max_seqlen_q, or a page that the cache does not have")


@functools.cache
def _merge(kind: int, cache_kind: int, start_kind: int) -> Kernel:
    def merge(row, arguments):
        out, out_stride, head_stride, states, starts, v_descale, heads, splits, width = unpack(arguments, 9)
        token, scale = load(start_kind, starts, row), UNITS[cache_kind] * scalar_or_one(v_descale)
        if load(start_kind, starts, row + 1) > token:
            for head in range(heads):
                state = states + 4 * (row * heads + head) * splits * (width + 2)
                for split in range(1, splits):
                    softmax.merge(state, state + 4 * split * (width + 2), width)
                softmax.finish(kind, out + (token * out_stride + head * head_stride) * SIZES[kind], state, width, scale)
        return 0

    return Kernel(merge)
