# mypy: allow-untyped-defs
"""The norms on a CPU. A task is one token."""

import functools

import numpy as np
from torch import Tensor

from octavo.ops.cpu.compiler import device_function
from octavo.ops.cpu.elements import F32, KINDS, SIZES, as_float, load, sigmoid, store, unpack
from octavo.ops.cpu.launch import Kernel


def rms_norm(x: Tensor, gain: Tensor, eps: float, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    out = x.new_empty(x.shape)
    stream, residual_stride = (x, 0) if residual is None else (x.new_empty(x.shape), residual.stride(0))
    tokens, width = x.shape
    _norm(KINDS[x.dtype])(tokens, out, stream, x, x.stride(0), residual, residual_stride, gain, float(eps), width)
    return out, stream


def gated_rms_norm(x: Tensor, gate: Tensor, gain: Tensor, eps: float) -> Tensor:
    out = gate.new_empty(gate.shape)
    _gated_norm(KINDS[x.dtype])(len(x), out, x, *x.stride()[:2], gate, gate.stride(0), gain, float(eps), *x.shape[1:])
    return out


@device_function
def inverse_rms(kind, x, width, eps):
    total = np.float32(0)
    for index in range(width):
        total += load(kind, x, index) * load(kind, x, index)
    return np.float32(1) / np.sqrt(total / np.float32(width) + eps)


@functools.cache
def _norm(kind: int) -> Kernel:
    def norm(token, arguments):
        out, stream, x, x_stride, residual, residual_stride, gain, eps, width = unpack(arguments, 9)
        x += token * x_stride * SIZES[kind]
        if residual:
            stream += token * width * SIZES[kind]
            for index in range(width):
                store(kind, stream, index, load(kind, x, index) + load(kind, residual, token * residual_stride + index))
            x = stream
        factor = inverse_rms(kind, x, width, as_float(eps))
        for index in range(width):
            store(kind, out, token * width + index, load(kind, x, index) * factor * load(F32, gain, index))
        return 0

    return Kernel(norm)


@functools.cache
def _gated_norm(kind: int) -> Kernel:
    def gated_norm(token, arguments):
        out, x, token_stride, head_stride, gate, gate_stride, gain, eps, heads, width = unpack(arguments, 10)
        for head in range(heads):
            row = x + (token * token_stride + head * head_stride) * SIZES[kind]
            factor = inverse_rms(kind, row, width, as_float(eps))
            for index in range(width):
                opening = load(kind, gate, token * gate_stride + head * width + index)
                value = load(kind, row, index) * factor * load(F32, gain, index) * opening * sigmoid(opening)
                store(kind, out, (token * heads + head) * width + index, value)
        return 0

    return Kernel(gated_norm)
