"""The activations and their slopes, in FP32. Each maps 0 to 0, so masked elements stay out of maxima and sums."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _gate(x, SPEC: tl.constexpr):
    if SPEC.gate_cubic == 0:
        exponent = x * (-LOG2_E * SPEC.gate_linear)
    else:
        exponent = x * (x * x * (-LOG2_E * SPEC.gate_cubic) - LOG2_E * SPEC.gate_linear)
    return 1 / (1 + tl.exp2(exponent))


@triton.jit
def value(x, SPEC: tl.constexpr):
    if SPEC.activation == "relu":
        result = tl.where(x <= 0, 0.0, x)
    elif SPEC.activation == "srelu":
        result = tl.where(x <= 0, 0.0, x * x)
    else:
        result = x * _gate(x, SPEC)
    return result


@triton.jit
def slope(x, SPEC: tl.constexpr):
    if SPEC.activation == "relu":
        result = tl.where(x > 0, 1.0, tl.where(x <= 0, 0.0, x))
    elif SPEC.activation == "srelu":
        result = tl.where(x <= 0, 0.0, 2 * x)
    else:
        gate = _gate(x, SPEC)
        if SPEC.gate_cubic == 0:
            result = gate + x * gate * (1 - gate) * SPEC.gate_linear
        else:
            result = gate + x * gate * (1 - gate) * (x * x * (3 * SPEC.gate_cubic) + SPEC.gate_linear)
    return result
