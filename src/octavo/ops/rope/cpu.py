# mypy: allow-untyped-defs
"""Norms, rotation and the cache write on a CPU. A task is one token."""

import functools

import numpy as np
import torch
from torch import Tensor

from octavo.formats import FP8, FP8_MAX
from octavo.formats.quantized import MIN_SCALE
from octavo.ops.cpu.compiler import device_function
from octavo.ops.cpu.elements import (
    E4M3,
    F32,
    KINDS,
    SIZES,
    as_float,
    load,
    magnitude_bits,
    scalar_or_one,
    scratch,
    store,
    unpack,
)
from octavo.ops.cpu.launch import Kernel
from octavo.ops.norm.cpu import inverse_rms
from octavo.ops.rope.reference import CacheTarget, QueryQuantization, Rotation

MAX_HEAD_DIM = 1024


def refusal(q: Tensor) -> str | None:
    return f"it takes heads of at most {MAX_HEAD_DIM}, not {q.shape[2]}" if q.shape[2] > MAX_HEAD_DIM else None


def rope_and_cache(
    q: Tensor, k: Tensor, v: Tensor, rotation: Rotation, target: CacheTarget, quantization: QueryQuantization
) -> tuple[Tensor, Tensor | None]:
    tokens, heads, head_dim = q.shape
    out = q.new_empty(q.shape, dtype=q.dtype if quantization == "none" else FP8)
    out_scale = q.new_empty((tokens, heads), dtype=torch.float32) if quantization == "per_token" else None
    gains = [None if gain is None else gain.contiguous() for gain in (rotation.q_gain, rotation.k_gain)]
    kernel = _rope(*(KINDS[x.dtype] for x in (q, out, target.k, rotation.positions, target.locations)))
    kernel(
        tokens,
        *(q, *q.stride()[:2], k, *k.stride()[:2], v, *v.stride()[:2]),
        *(target.k, *target.k.stride(), target.v, *target.v.stride()),
        *(out, out_scale, *gains, float(rotation.eps), target.k_scale, target.v_scale),
        *(rotation.positions, rotation.cos_sin, *rotation.cos_sin.shape, target.locations),
        *(heads, *target.k.shape[:3], head_dim),
    )
    return out, out_scale


@functools.cache
def _rope(kind: int, out_kind: int, cache_kind: int, position_kind: int, location_kind: int) -> Kernel:
    def rope(token, arguments):
        q, q_stride, q_head_stride, k, k_stride, k_head_stride, v, v_stride, v_head_stride = unpack(arguments, 9)
        keys, values = unpack(arguments + 8 * 9, 5), unpack(arguments + 8 * 14, 5)
        out, out_scale, q_gain, k_gain, eps, k_scale, v_scale = unpack(arguments + 8 * 19, 7)
        positions, table, table_length, turned, locations = unpack(arguments + 8 * 26, 5)
        heads, pages, page_size, kv_heads, width = unpack(arguments + 8 * 31, 5)
        position, location = load(position_kind, positions, token), load(location_kind, locations, token)
        if not 0 <= position < table_length or location >= pages * page_size:
            return 1
        angles, row, size = table + 4 * position * turned, scratch(MAX_HEAD_DIM), SIZES[kind]

        for head in range(heads):
            _rotate(kind, row, q + (token * q_stride + head * q_head_stride) * size, width, q_gain, eps, angles, turned)
            scale = scalar_or_one(k_scale if out_kind == E4M3 else 0)
            if out_scale:
                largest = magnitude_bits(0)
                for index in range(width):
                    largest = max(largest, magnitude_bits(load(F32, row, index)))
                scale = max(as_float(largest) / np.float32(FP8_MAX), np.float32(MIN_SCALE))
                store(F32, out_scale, token * heads + head, scale)
            for index in range(width):
                store(out_kind, out, (token * heads + head) * width + index, load(F32, row, index) / scale)
        if location < 0:
            return 0
        page, offset = location // page_size, location % page_size
        for head in range(kv_heads):
            _rotate(kind, row, k + (token * k_stride + head * k_head_stride) * size, width, k_gain, eps, angles, turned)
            _write(F32, cache_kind, keys, page, offset, head, row, width, k_scale)
            value = v + (token * v_stride + head * v_head_stride) * size
            _write(kind, cache_kind, values, page, offset, head, value, width, v_scale)
        return 0

    return Kernel(rope, "positions must lie within cos_sin, and slot_mapping within the cache")


@device_function
def _rotate(kind, row, x, width, gain, eps, angles, turned):
    """Fills the FP32 `row` with the head `x`, normalized if there is a `gain`, and turned."""
    for index in range(width):
        store(F32, row, index, load(kind, x, index))
    if gain:
        factor = inverse_rms(F32, row, width, as_float(eps))
        for index in range(width):
            store(F32, row, index, load(F32, row, index) * factor * load(F32, gain, index))
    half = turned // 2
    for index in range(half):
        cos, sin = load(F32, angles, index), load(F32, angles, half + index)
        first, second = load(F32, row, index), load(F32, row, half + index)
        store(F32, row, index, first * cos - second * sin)
        store(F32, row, half + index, second * cos + first * sin)


@device_function
def _write(kind, cache_kind, cache, page, offset, head, x, width, scale):
    address, page_stride, slot_stride, head_stride, stride = cache
    start = page * page_stride + offset * slot_stride + head * head_stride
    divisor = scalar_or_one(scale if cache_kind == E4M3 else 0)
    for index in range(width):
        store(cache_kind, address, start + index * stride, load(kind, x, index) / divisor)
