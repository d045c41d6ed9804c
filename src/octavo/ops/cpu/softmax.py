# mypy: allow-untyped-defs
"""A softmax that takes its scores a block at a time.

A query's running state is `width` weighted values, then the highest score so far, then the sum of the weights.
"""

import numpy as np

from octavo.ops.cpu.compiler import device_function
from octavo.ops.cpu.elements import F32, exp, larger, load, store

LOWEST = np.finfo(np.float32).min


@device_function
def begin(state, width):
    for index in range(width + 2):
        store(F32, state, index, 0)
    store(F32, state, width, LOWEST)


@device_function
def absorb(state, width, scores, count):
    """Turns `count` scores into weights, and rescales the state to match. The caller adds the weighted values."""
    before = highest = load(F32, state, width)
    for key in range(count):
        highest = larger(highest, load(F32, scores, key))
    total, shrink = np.float32(0), exp(before - highest)
    for key in range(count):
        weight = exp(load(F32, scores, key) - highest)
        store(F32, scores, key, weight)
        total += weight
    if highest != before:
        for index in range(width):
            store(F32, state, index, load(F32, state, index) * shrink)
    store(F32, state, width, highest)
    store(F32, state, width + 1, load(F32, state, width + 1) * shrink + total)


@device_function
def merge(state, other, width):
    highest = larger(load(F32, state, width), load(F32, other, width))
    own_share, other_share = exp(load(F32, state, width) - highest), exp(load(F32, other, width) - highest)
    for index in range(width + 2):
        store(F32, state, index, own_share * load(F32, state, index) + other_share * load(F32, other, index))
    store(F32, state, width, highest)


@device_function
def finish(kind, out, state, width, scale):
    """A query that has seen no key gets zeros."""
    total = load(F32, state, width + 1)
    factor = np.float32(0) if total == 0 else scale / total
    for index in range(width):
        store(kind, out, index, load(F32, state, index) * factor)
