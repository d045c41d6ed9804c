# mypy: allow-untyped-defs
"""A GDN layer's decode step on a CPU: the convolution, and then one token of the rule for each row."""

import functools
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from octavo.ops.cpu.compiler import device_function
from octavo.ops.cpu.elements import F32, KINDS, SIZES, load, scratch, sigmoid, store, unpack
from octavo.ops.cpu.launch import Kernel
from octavo.ops.gdn.problem import MAX_HEAD_DIM, NORM_EPSILON, Gates

if TYPE_CHECKING:
    from octavo.ops.gdn.mix import MixSlots, MixWeights

TASK_CHANNELS = 512


def convolve_and_step(
    out: Tensor, qkv: Tensor, gates: Gates, weights: "MixWeights", slots: "MixSlots", positions: Tensor
) -> None:
    assert gates.a_log is not None and gates.dt_bias is not None
    (rows, channels), conv, windows = qkv.shape, weights.conv, slots.windows
    mixed = qkv.new_empty(qkv.shape)
    _convolution(*(KINDS[x.dtype] for x in (qkv, conv, positions, slots.read, slots.write)))(
        rows * -(-channels // TASK_CHANNELS),
        *(mixed, qkv, qkv.stride(0), conv, *conv.stride(), positions, slots.read, slots.write),
        *(windows, *windows.stride(), *windows.shape),
    )
    a, b, a_log, dt_bias = gates.g, gates.beta, gates.a_log.to(torch.float32), gates.dt_bias.to(torch.float32)
    _step(*(KINDS[x.dtype] for x in (qkv, a, b, slots.read, slots.write)))(
        rows * weights.value_heads,
        *(out, mixed, a, a.stride(0), b, b.stride(0), a_log, dt_bias, slots.read, slots.write),
        *(slots.states, *slots.states.shape, weights.key_heads),
    )


@functools.cache
def _convolution(kind: int, weight_kind: int, position_kind: int, read_kind: int, write_kind: int) -> Kernel:
    """A window is a ring: the input at position p lies at `p % width`."""

    def convolution(task, arguments):
        out, x, x_stride, weight, weight_stride, tap_stride, positions, reads, writes = unpack(arguments, 9)
        windows, slot_stride, ring_stride, stride, slots, width, channels = unpack(arguments + 8 * 9, 7)
        blocks = (channels + TASK_CHANNELS - 1) // TASK_CHANNELS
        row, first = task // blocks, task % blocks * TASK_CHANNELS
        count, totals = min(TASK_CHANNELS, channels - first), scratch(TASK_CHANNELS)
        read, write = load(read_kind, reads, row), load(write_kind, writes, row)
        if not (0 <= read < slots and 0 <= write < slots):
            return 1
        for index in range(count):
            store(F32, totals, index, 0)
        for tap in range(width):
            ring = (load(position_kind, positions, row) + 1 + tap) % width * ring_stride
            for channel in range(first, first + count):
                if tap == width - 1:
                    value = load(kind, x, row * x_stride + channel)
                else:
                    value = load(kind, windows, read * slot_stride + ring + channel * stride) if read else np.float32(0)
                if write and tap:
                    store(kind, windows, write * slot_stride + ring + channel * stride, value)
                value *= load(weight_kind, weight, channel * weight_stride + tap * tap_stride)
                store(F32, totals, channel - first, load(F32, totals, channel - first) + value)
        for index in range(count):
            total = load(F32, totals, index)
            store(kind, out, row * channels + first + index, total * sigmoid(total))
        return 0

    return Kernel(convolution, "a row names a slot that the pools do not have")


@functools.cache
def _step(kind: int, a_kind: int, b_kind: int, read_kind: int, write_kind: int) -> Kernel:
    """A task is one value head. It reads the state twice, the second time from the cache."""

    def step(task, arguments):
        out, mixed, a, a_stride, b, b_stride, a_log, dt_bias, reads, writes = unpack(arguments, 10)
        states, slots, heads, key_dim, value_dim, key_heads = unpack(arguments + 8 * 10, 6)
        row, head, size = task // heads, task % heads, SIZES[kind]
        read, write = load(read_kind, reads, row), load(write_kind, writes, row)
        if not (0 <= read < slots and 0 <= write < slots):
            return 1
        mixed += row * (2 * key_heads * key_dim + heads * value_dim) * size
        q = mixed + head // (heads // key_heads) * key_dim * size
        k, v = q + key_heads * key_dim * size, mixed + (2 * key_heads * key_dim + head * value_dim) * size
        q_factor = _inverse_length(kind, q, key_dim) / np.sqrt(np.float32(key_dim))
        k_factor = _inverse_length(kind, k, key_dim)
        rate = load(a_kind, a, row * a_stride + head) + load(F32, dt_bias, head)
        softplus = rate if rate > 20 else np.log1p(np.exp(rate))
        decay = np.float32(np.exp(-np.exp(load(F32, a_log, head)) * softplus))
        beta = sigmoid(load(b_kind, b, row * b_stride + head))

        correction, result, zeros = scratch(MAX_HEAD_DIM), scratch(MAX_HEAD_DIM), scratch(MAX_HEAD_DIM)
        for index in range(value_dim):
            store(F32, correction, index, beta * load(kind, v, index))
            store(F32, result, index, 0)
            store(F32, zeros, index, 0)
        line = 4 * value_dim
        source, source_line = (states + (read * heads + head) * key_dim * line, line) if read else (zeros, 0)
        for key in range(key_dim):
            factor, old = beta * decay * k_factor * load(kind, k, key), source + key * source_line
            for index in range(value_dim):
                store(F32, correction, index, load(F32, correction, index) - factor * load(F32, old, index))
        updated = scratch(MAX_HEAD_DIM)
        for key in range(key_dim):
            key_value, query = k_factor * load(kind, k, key), q_factor * load(kind, q, key)
            for index in range(value_dim):
                state = decay * load(F32, source + key * source_line, index) + key_value * load(F32, correction, index)
                store(F32, updated, index, state)
                store(F32, result, index, load(F32, result, index) + query * state)
            if write:  # in a loop of its own, since one that may write what it reads does not vectorize
                for index in range(value_dim):
                    store(
                        F32, states + ((write * heads + head) * key_dim + key) * line, index, load(F32, updated, index)
                    )
        for index in range(value_dim):
            store(kind, out, task * value_dim + index, load(F32, result, index))
        return 0

    return Kernel(step, "a row names a slot that the pools do not have")


@device_function
def _inverse_length(kind, x, width):
    total = np.float32(NORM_EPSILON)
    for index in range(width):
        total += load(kind, x, index) * load(kind, x, index)
    return np.float32(1) / np.sqrt(total)
