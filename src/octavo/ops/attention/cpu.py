"""Attention on a CPU. Decoding reads the pages in place; longer queries go through torch's fused attention."""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from octavo.formats import FP8
from octavo.ops.attention import MAX_HEAD_DIM
from octavo.ops.attention.problem import NO_WINDOW, Problem
from octavo.ops.attention.reference import scalar
from octavo.ops.cpu.elements import (
    E4M3,
    E4M3_UNIT,
    F32,
    KINDS,
    SIZES,
    as_float,
    exp,
    load,
    scalar_or_one,
    scratch,
    store,
    unpack,
)
from octavo.ops.cpu.launch import Kernel
from octavo.ops.cpu.vectors import RUN, add_dots, add_tile

# A task serves this many query heads of one KV head, and takes their keys in blocks.
TASK_HEADS = 4
BLOCK_KEYS = 64
QUERY_FLOATS, SCORE_FLOATS = TASK_HEADS * MAX_HEAD_DIM, TASK_HEADS * BLOCK_KEYS
# A sequence's keys are split until there are about this many tasks. A graph replays them at any length.
TASKS = 16
# Queries after a context need a mask, and go in pieces so that it stays small.
MASKED_QUERIES = 256
LOWEST = float(np.finfo(np.float32).min)


def refusal(problem: Problem) -> str | None:
    for name in ("softcap", "alibi_slopes", "sinks", "lse", "output_scale"):
        if getattr(problem, name) is not None:
            return f"it does not take {name}"
    if problem.window != NO_WINDOW:
        return "it does not take a window"
    return "it does not write FP8" if problem.out.dtype == FP8 else None


def attend(problem: Problem) -> None:
    k, v = problem.k, problem.v
    if problem.max_query_len == 1 and k.shape[3] % RUN == 0 and k.stride(3) == v.stride(3) == 1:
        _decode(problem)
        return
    starts = problem.query_starts.tolist()
    for sequence, length in enumerate(problem.lengths.tolist()):
        start, end = starts[sequence : sequence + 2]
        first_seeing = max(start, end - length)
        if start < first_seeing:
            problem.out[start:first_seeing] = 0
        if first_seeing < end:
            _prefill(problem, slice(first_seeing, end), problem.page_table[sequence], length)


def _prefill(problem: Problem, tokens: slice, pages: Tensor, length: int) -> None:
    q = problem.q[tokens].float()
    if problem.q_scale is not None:
        q = q * problem.q_scale[tokens, :, None]
    q, out = q.transpose(0, 1)[None], problem.out[tokens].transpose(0, 1)[None]
    keys, values = (_gather(cache, pages, length) for cache in (problem.k, problem.v))
    scale = float(problem.softmax_scale * scalar(problem.q_descale) * scalar(problem.k_descale))
    fused = functools.partial(scaled_dot_product_attention, scale=scale, enable_gqa=True)
    context = length - q.shape[2]
    if problem.v_descale is not None:
        values *= scalar(problem.v_descale)
    if context == 0:
        out.copy_(fused(q, keys, values, is_causal=True))
        return
    for first in range(0, q.shape[2], MASKED_QUERIES):
        piece = slice(first, min(first + MASKED_QUERIES, q.shape[2]))
        seen = context + piece.stop
        mask = q.new_full((piece.stop - first, seen), -torch.inf).triu_(context + first + 1)
        out[:, :, piece] = fused(q[:, :, piece], keys[:, :, :seen], values[:, :, :seen], mask)


def _gather(cache: Tensor, pages: Tensor, length: int) -> Tensor:
    """A copy of a sequence's entries: `[1, Hkv, length, D]` in FP32."""
    _, page_size, heads, head_dim = cache.shape
    out = torch.empty((1, heads, length, head_dim), dtype=torch.float32, device=cache.device)
    kernel = _gathering(KINDS[cache.dtype], KINDS[pages.dtype])
    kernel(-(-length // page_size), out, cache, *cache.stride(), *cache.shape, pages, length)
    return out


@functools.cache
def _gathering(kind: int, page_kind: int) -> Kernel:
    def gathering(task, arguments):
        out, cache, page_stride, slot_stride, head_stride, stride = unpack(arguments, 6)
        pages, page_size, heads, width, table, length = unpack(arguments + 8 * 6, 6)
        page, first = load(page_kind, table, task), task * page_size
        if not 0 <= page < pages:
            return 1
        for head in range(heads):
            for slot in range(min(page_size, length - first)):
                source = page * page_stride + slot * slot_stride + head * head_stride
                target = (head * length + first + slot) * width
                for index in range(width):
                    store(F32, out, target + index, load(kind, cache, source + index * stride))
        return 0

    return Kernel(gathering, "block_table names a page that the cache does not have")


def _decode(problem: Problem) -> None:
    q, k, v, out = problem.q, problem.k, problem.v, problem.out
    starts, lengths, table = problem.query_starts.contiguous(), problem.lengths.contiguous(), problem.page_table
    rows, (_, heads, width) = len(lengths), q.shape
    teams = k.shape[2] * -(-problem.group // TASK_HEADS)
    splits = -(-TASKS // (rows * teams))
    # For each split: the weighted values, then the highest score and the sum of the weights.
    partials = q.new_empty((rows, heads, splits, width + 2), dtype=torch.float32)
    q_scale = None if problem.q_scale is None else problem.q_scale.contiguous()
    _scan(*(KINDS[x.dtype] for x in (q, k, starts, lengths, table)))(
        rows * teams * splits,
        *(partials, splits, q, *q.stride()[:2], q_scale, problem.q_descale, problem.k_descale),
        *(k, *k.stride()[:3], v, *v.stride()[:3]),
        *(starts, lengths, table, table.stride(0), table.shape[1]),
        *(*k.shape, problem.group, float(problem.softmax_scale)),
    )
    _merge(KINDS[out.dtype], KINDS[starts.dtype])(
        rows, out, *out.stride()[:2], partials, starts, problem.v_descale, _unit(k), heads, splits, width
    )


def _unit(cache: Tensor) -> float:
    return E4M3_UNIT if cache.dtype == FP8 else 1.0


@functools.cache
def _scan(q_kind: int, kind: int, start_kind: int, length_kind: int, page_kind: int) -> Kernel:
    def scan(task, arguments):
        partials, splits, q, q_stride, q_head_stride, q_scale, q_descale, k_descale = unpack(arguments, 8)
        k, k_page, k_slot, k_head, v, v_page, v_slot, v_head = unpack(arguments + 8 * 8, 8)
        starts, lengths, table, table_stride, table_width = unpack(arguments + 8 * 16, 5)
        pages, page_size, kv_heads, width, group, softmax_scale = unpack(arguments + 8 * 21, 6)
        teams, size = (group + TASK_HEADS - 1) // TASK_HEADS, SIZES[kind]
        split, team = task % splits, task // splits % teams
        kv_head, row = task // (splits * teams) % kv_heads, task // (splits * teams * kv_heads)
        token, length = load(start_kind, starts, row), load(length_kind, lengths, row)
        brought = load(start_kind, starts, row + 1) - token
        if brought != 1 or length > table_width * page_size:
            return 1 if brought else 0

        first_head, heads = kv_head * group + team * TASK_HEADS, min(TASK_HEADS, group - team * TASK_HEADS)
        queries, scores = scratch(QUERY_FLOATS), scratch(SCORE_FLOATS)
        sums_stride = 4 * splits * (width + 2)
        sums = partials + (row * kv_heads * group + first_head) * sums_stride + 4 * split * (width + 2)
        scale = as_float(softmax_scale) * scalar_or_one(q_descale) * scalar_or_one(k_descale)
        for head in range(heads):
            factor = scale * scalar_or_one(q_scale and q_scale + 4 * (token * kv_heads * group + first_head + head))
            for index in range(width):
                query = load(q_kind, q, token * q_stride + (first_head + head) * q_head_stride + index)
                store(F32, queries, head * width + index, query * factor)
            for index in range(width + 2):
                store(F32, sums + head * sums_stride, index, LOWEST if index == width else 0)

        share = ((length + splits - 1) // splits + RUN - 1) // RUN * RUN
        position, end = split * share, min(length, (split + 1) * share)
        unit = np.float32(E4M3_UNIT if kind == E4M3 else 1)
        while position < end:
            page, slot = load(page_kind, table, row * table_stride + position // page_size), position % page_size
            if not 0 <= page < pages:
                return 1
            count = min(BLOCK_KEYS, page_size - slot, end - position)
            keys = k + (page * k_page + slot * k_slot + kv_head * k_head) * size
            values = v + (page * v_page + slot * v_slot + kv_head * v_head) * size
            for index in range(SCORE_FLOATS):
                store(F32, scores, index, 0)
            # The last 8 keys may reach past the sequence, though not past its page. Their scores are not read.
            for key in range(0, count, 8):
                eight, ahead = keys + key * k_slot * size, values + key * v_slot * size
                for head in range(heads):
                    own, query = scores + 4 * (head * BLOCK_KEYS + key), queries + 4 * head * width
                    add_dots(kind, 1, own, unit, query, 0, eight, k_slot * size, RUN * size, width // RUN, ahead)
                    ahead = eight + 16 * k_slot * size
            for head in range(heads):
                own, total = scores + 4 * head * BLOCK_KEYS, sums + head * sums_stride
                highest = load(F32, total, width)
                for key in range(count):
                    highest = max(highest, load(F32, own, key))
                shrink, weights = exp(load(F32, total, width) - highest), np.float32(0)
                for key in range(count):
                    weight = exp(load(F32, own, key) - highest)
                    store(F32, own, key, weight)
                    weights += weight
                for index in range(width):
                    store(F32, total, index, load(F32, total, index) * shrink)
                store(F32, total, width, highest)
                store(F32, total, width + 1, load(F32, total, width + 1) * shrink + weights)
            for index in range(0, width, RUN):
                tile, panel = sums + 4 * index, values + index * size
                add_tile(
                    kind, TASK_HEADS, tile, sums_stride, heads, scores, 4 * BLOCK_KEYS, panel, v_slot * size, count
                )
            position += count
        return 0

    return Kernel(scan, "a sequence has more queries than max_seqlen_q, or a page that the cache does not have")


@functools.cache
def _merge(kind: int, start_kind: int) -> Kernel:
    def merge(row, arguments):
        out, out_stride, head_stride, partials, starts, v_descale, unit, heads, splits, width = unpack(arguments, 10)
        token, merged = load(start_kind, starts, row), scratch(MAX_HEAD_DIM)
        if load(start_kind, starts, row + 1) == token:
            return 0
        for head in range(heads):
            first = partials + 4 * (row * heads + head) * splits * (width + 2)
            highest, weights = np.float32(LOWEST), np.float32(0)
            for split in range(splits):
                highest = max(highest, load(F32, first, split * (width + 2) + width))
            for index in range(width):
                store(F32, merged, index, 0)
            for split in range(splits):
                partial = first + 4 * split * (width + 2)
                share = exp(load(F32, partial, width) - highest)
                weights += share * load(F32, partial, width + 1)
                for index in range(width):
                    store(F32, merged, index, load(F32, merged, index) + share * load(F32, partial, index))
            factor = np.float32(0) if weights == 0 else as_float(unit) * scalar_or_one(v_descale) / weights
            for index in range(width):
                store(kind, out, token * out_stride + head * head_stride + index, load(F32, merged, index) * factor)
        return 0

    return Kernel(merge)
