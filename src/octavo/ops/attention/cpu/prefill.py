# mypy: allow-untyped-defs
"""Many queries for each sequence. A task passes the keys of one KV head over a block of its (token, head) pairs."""

import functools
import itertools

from octavo.ops.attention import MAX_HEAD_DIM
from octavo.ops.attention.cpu.pages import find_block
from octavo.ops.attention.problem import Problem
from octavo.ops.cpu import softmax
from octavo.ops.cpu.elements import F32, KINDS, SIZES, UNITS, as_float, load, scalar_or_one, scratch, store, unpack
from octavo.ops.cpu.launch import Kernel
from octavo.ops.cpu.panels import LINE, TILE_TOKENS, add_tiles, transpose_runs
from octavo.ops.cpu.vectors import RUN

TASK_QUERIES = 16 * TILE_TOKENS
BLOCK_KEYS = 128
STATE_FLOATS, KEY_FLOATS = TASK_QUERIES * (MAX_HEAD_DIM + 2), BLOCK_KEYS * MAX_HEAD_DIM
SCORE_FLOATS = TILE_TOKENS * BLOCK_KEYS


def attend(problem: Problem) -> None:
    q, k, v, out = problem.q, problem.k, problem.v, problem.out
    starts, lengths, table = problem.query_starts.contiguous(), problem.lengths.contiguous(), problem.page_table
    # Without torch's ops, so that a graph can record the verification of drafts.
    longest = max(end - start for start, end in itertools.pairwise(starts.tolist()))
    blocks = -(-longest * problem.group // TASK_QUERIES)
    q_scale = None if problem.q_scale is None else problem.q_scale.contiguous()
    _prefill(*(KINDS[x.dtype] for x in (q, k, out, starts, lengths, table)))(
        len(lengths) * k.shape[2] * blocks,
        *(out, *out.stride()[:2], q, *q.stride()[:2], q_scale, problem.q_descale, problem.k_descale, problem.v_descale),
        *(k, *k.stride()[:3], v, *v.stride()[:3]),
        *(starts, lengths, table, table.stride(0), blocks),
        *(*k.shape, problem.group, float(problem.softmax_scale), problem.window),
    )


@functools.cache
def _prefill(q_kind: int, kind: int, out_kind: int, start_kind: int, length_kind: int, page_kind: int) -> Kernel:
    def prefill(task, arguments):
        out, out_stride, out_head_stride, q, q_stride, q_head_stride = unpack(arguments, 6)
        q_scale, q_descale, k_descale, v_descale = unpack(arguments + 8 * 6, 4)
        strided = _, _, k_slot, _, _, _, v_slot, _ = unpack(arguments + 8 * 10, 8)
        starts, lengths, table, table_stride, blocks = unpack(arguments + 8 * 18, 5)
        pages, page_size, kv_heads, width, group, softmax_scale, window = unpack(arguments + 8 * 23, 7)
        first, kv_head, row = task % blocks * TASK_QUERIES, task // blocks % kv_heads, task // (blocks * kv_heads)
        start = load(start_kind, starts, row)
        tokens = load(start_kind, starts, row + 1) - start
        pairs, context = min(TASK_QUERIES, tokens * group - first), load(length_kind, lengths, row) - tokens
        if pairs <= 0:
            return 0

        queries, states = scratch(STATE_FLOATS), scratch(STATE_FLOATS)
        panels, scores = scratch(KEY_FLOATS), scratch(SCORE_FLOATS)
        size, pitch = SIZES[kind], 4 * (width + 2)
        scale = as_float(softmax_scale) * scalar_or_one(q_descale) * scalar_or_one(k_descale)
        for pair in range(pairs):
            token, head = start + (first + pair) // group, kv_head * group + (first + pair) % group
            factor = scale * scalar_or_one(q_scale and q_scale + 4 * (token * kv_heads * group + head))
            for index in range(width):
                query = load(q_kind, q, token * q_stride + head * q_head_stride + index)
                store(F32, queries + pair * pitch, index, query * factor)
            softmax.begin(states + pair * pitch, width)

        position = max(0, context + first // group + 1 - window) // RUN * RUN
        end = context + (first + pairs - 1) // group + 1
        pools = strided, pages, page_size, size
        while position < end:
            page = load(page_kind, table, row * table_stride + position // page_size)
            keys, values, count = find_block(pools, page, position, min(BLOCK_KEYS, end - position), kv_head)
            if not count:
                return 1
            # The last 16 keys may reach past the sequence, though not past its page. Their scores are not read.
            for key in range(0, (count + RUN - 1) // RUN * RUN, 8):
                for index in range(0, width, RUN):
                    panel = panels + 4 * (key // RUN * RUN * width + index * RUN + key % RUN)
                    transpose_runs(kind, panel, UNITS[kind], keys + (key * k_slot + index) * size, k_slot * size)
            for low in range(0, pairs, TILE_TOKENS):
                height = min(TILE_TOKENS, pairs - low)
                reach = min(count, context + (first + low + height - 1) // group + 1 - position)
                behind = max(0, context + (first + low) // group + 1 - window - position)
                if reach <= behind:
                    continue
                for index in range(SCORE_FLOATS):
                    store(F32, scores, index, 0)
                key = behind // RUN * RUN
                tile, inputs, panel = scores + 4 * key, queries + low * pitch, panels + 4 * key * width
                runs = (reach - key + RUN - 1) // RUN
                add_tiles(F32, tile, 4 * BLOCK_KEYS, height, inputs, pitch, panel, runs, LINE * width, LINE, width)
                for pair in range(low, low + height):
                    own, beyond = scores + 4 * (pair - low) * BLOCK_KEYS, context + (first + pair) // group + 1
                    seen = max(0, min(reach, beyond - position))
                    unseen = max(0, min(seen, beyond - window - position))
                    softmax.absorb(states + pair * pitch, width, own + 4 * unseen, seen - unseen)
                    for key in range(behind, unseen):
                        store(F32, own, key, 0)
                    for key in range(seen, reach):
                        store(F32, own, key, 0)
                # Values behind every query's window may be NaN, which no weight of zero cancels.
                weights, step, depth = scores + 4 * behind, v_slot * size, reach - behind
                tile, panel, runs = states + low * pitch, values + behind * step, width // RUN
                add_tiles(kind, tile, pitch, height, weights, 4 * BLOCK_KEYS, panel, runs, RUN * size, step, depth)
            position += count

        for pair in range(pairs):
            token, head = start + (first + pair) // group, kv_head * group + (first + pair) % group
            target = out + (token * out_stride + head * out_head_stride) * SIZES[out_kind]
            softmax.finish(out_kind, target, states + pair * pitch, width, UNITS[kind] * scalar_or_one(v_descale))
        return 0

    return Kernel(prefill, "block_table names a page that the cache does not have")
