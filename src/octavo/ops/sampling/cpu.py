# mypy: allow-untyped-defs
"""The sampler on a CPU. A task is one row; each filter comes down to a lowest score, which bisection finds."""

import functools

import numpy as np
import torch
from torch import Tensor

from octavo.ops.cpu.compiler import device_function
from octavo.ops.cpu.elements import F32, INT32, KINDS, as_float, exp, larger, load, magnitude_bits, store, unpack
from octavo.ops.cpu.launch import Kernel
from octavo.ops.sampling.reference import WORD
from octavo.ops.sampling.state import DRAWN, IN_PROMPT, SCORE_LIMIT, STOPS, Field, SamplerState

FIELDS = len(Field)
LIMIT = np.float32(SCORE_LIMIT)


def sample(logits: Tensor, rows: Tensor, state: SamplerState) -> Tensor:
    count, size = logits.shape
    tokens, work = logits.new_empty(count, dtype=torch.int32), logits.new_empty((count, 2, size))
    tables = state.table, state.marks, state.biases, len(state.table)
    _sampling(KINDS[rows.dtype])(count, tokens, work, logits, logits.stride(0), size, rows, *tables)
    return tokens


@functools.cache
def _sampling(row_kind: int) -> Kernel:
    def sampling(task, arguments):
        tokens, work, logits, stride, size, rows, table, marks, biases, table_rows = unpack(arguments, 10)
        row = load(row_kind, rows, task)
        if not 0 <= row < table_rows:
            return 1
        entry, marks, biases = table + 4 * row * FIELDS, marks + 4 * row * size, biases + 4 * row * size
        length, token = load(INT32, entry, Field.LENGTH.value), -1
        if length:
            scores, weights = work + 8 * task * size, work + (8 * task + 4) * size
            highest = _score(scores, logits + 4 * task * stride, size, entry, marks, biases)
            if load(F32, entry, Field.TEMPERATURE.value):
                token = _draw(scores, weights, size, highest, _floor(scores, weights, size, highest, entry), entry)
            else:
                token = 0
                while load(F32, scores, token) < highest:
                    token += 1
            mark = load(INT32, marks, token)
            done = mark & STOPS or length + 1 >= load(INT32, entry, Field.MAX_LENGTH.value)
            store(INT32, marks, token, mark + DRAWN)
            store(INT32, entry, Field.LENGTH.value, 0 if done else length + 1)
            store(INT32, entry, Field.LAST_TOKEN.value, token)
        store(INT32, tokens, task, token)
        return 0

    return Kernel(sampling, "rows names a row that the sampler's state does not have")


@device_function
def _score(scores, logits, size, entry, marks, biases):
    """Fills `scores`, and returns the highest."""
    if load(INT32, entry, Field.ADJUSTS.value):
        penalty = load(F32, entry, Field.REPETITION_PENALTY.value)
        frequency = load(F32, entry, Field.FREQUENCY_PENALTY.value)
        presence = load(F32, entry, Field.PRESENCE_PENALTY.value)
        for token in range(size):
            score, mark = load(F32, logits, token) + load(F32, biases, token), load(INT32, marks, token)
            if mark >= IN_PROMPT:
                score = score / penalty if score > 0 else score * penalty
            if mark >= DRAWN:
                score = score - frequency * np.float32(mark // DRAWN) - presence
            store(F32, scores, token, score)
        logits = scores
    temperature = load(F32, entry, Field.TEMPERATURE.value) or np.float32(1)
    for token in range(size):
        score = load(F32, logits, token) / temperature
        store(F32, scores, token, min(score, LIMIT) if score > -LIMIT else -LIMIT)
    if load(INT32, entry, Field.LENGTH.value) < load(INT32, entry, Field.MIN_LENGTH.value):
        for token in range(size):
            if load(INT32, marks, token) & STOPS:
                store(F32, scores, token, -LIMIT)
    highest = -LIMIT
    for token in range(size):
        highest = larger(highest, load(F32, scores, token))
    return highest


@device_function
def _floor(scores, weights, size, highest, entry):
    """The lowest score that passes the filters. Fills `weights` with the odds against the likeliest token."""
    floor, top_k = -LIMIT, load(INT32, entry, Field.TOP_K.value)
    top_p, min_p = load(F32, entry, Field.TOP_P.value), load(F32, entry, Field.MIN_P.value)
    if 0 < top_k < size:
        for token in range(size):
            store(F32, weights, token, 1)
        floor = _bisect(scores, weights, size, floor, highest, np.float64(top_k))
    for token in range(size):
        store(F32, weights, token, exp(load(F32, scores, token) - highest))
    if top_p < 1:
        floor = _bisect(scores, weights, size, floor, highest, top_p * _weigh(scores, weights, size, floor))
    return max(floor, highest + np.log(min_p)) if min_p > 0 else floor


@device_function
def _bisect(scores, weights, size, lowest, highest, wanted):
    """The highest floor above which the weights reach `wanted`. Floats are searched in the order of their bits."""
    low, high = _rank(lowest), _rank(highest)
    while low < high:
        middle = (low + high + 1) >> 1
        if _weigh(scores, weights, size, _ranked(middle)) >= wanted:
            low = middle
        else:
            high = middle - 1
    return _ranked(low)


@device_function
def _rank(value):
    return -np.int64(magnitude_bits(value)) if value < 0 else np.int64(magnitude_bits(value))


@device_function
def _ranked(rank):
    return as_float(-rank | 1 << 31 if rank < 0 else rank)


@device_function
def _weigh(scores, weights, size, floor):
    total = np.float64(0)
    for token in range(size):
        weight = load(F32, weights, token)
        total += weight if load(F32, scores, token) >= floor else np.float32(0)
    return total


@device_function
def _draw(scores, weights, size, highest, floor, entry):
    position = load(INT32, entry, Field.LENGTH.value)
    first = _mix(load(INT32, entry, Field.SEED_LOW.value) ^ _mix(position + 0x61C88647))
    second = _mix(load(INT32, entry, Field.SEED_HIGH.value) ^ _mix(first + position))
    winner, best, bar = 0, np.float32(-np.inf), np.float32(0)
    for token in range(size):
        if load(F32, scores, token) >= floor:
            uniform = (np.float32(_mix(_mix(token ^ first) + second)) + np.float32(0.5)) * np.float32(2.0**-32)
            # The noise is below -log(uniform), which rules out most tokens without a logarithm.
            if load(F32, weights, token) >= uniform * bar:
                noise = -np.log(-np.log1p(-min(uniform, np.float32(1 - 2.0**-24))))
                noisy = load(F32, scores, token) + noise
                if noisy > best:
                    winner, best, bar = token, noisy, exp(noisy - highest - np.float32(1))
    return winner


@device_function
def _mix(bits):
    bits &= WORD
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD & WORD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97 & WORD
    return bits ^ (bits >> 15)
