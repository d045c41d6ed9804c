# mypy: allow-untyped-defs
"""How kernels reach memory. An address is an integer, and a kind, known when compiling, says what lies there."""

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from octavo.formats import FP8, FP8_MAX
from octavo.ops.cpu.compiler import device_function

F32, BF16, F16, E4M3, INT8, INT16, INT32, INT64 = range(8)
_DTYPES = torch.float32, torch.bfloat16, torch.float16, FP8, torch.int8, torch.int16, torch.int32, torch.int64
KINDS = {dtype: kind for kind, dtype in enumerate(_DTYPES)}
SIZES = tuple(dtype.itemsize for dtype in _DTYPES)
# What `widen`'s results must be multiplied by. It reads E4M3's bits as an FP16 number, which is 256 times smaller.
UNITS = tuple(np.float32(256 if dtype == FP8 else 1) for dtype in _DTYPES)

i8, i16, i32, i64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
f32 = ir.FloatType()


def stored_type(kind):
    return f32 if kind == F32 else ir.IntType(8 * SIZES[kind])


def pointer(builder, address, element):
    return builder.inttoptr(address, element.as_pointer())


def widen(builder, kind, stored):
    """Emits the conversion of stored floats, one or a vector, to FP32. See `UNITS`."""
    lanes = getattr(stored.type, "count", None)

    def like(element):
        return ir.VectorType(element, lanes) if lanes else element

    def constant(element, value):
        return like(element)([value] * lanes if lanes else value)

    if kind == F32:
        return stored
    if kind == BF16:
        return builder.bitcast(builder.shl(builder.zext(stored, like(i32)), constant(i32, 16)), like(f32))
    if kind == E4M3:
        stored = builder.and_(builder.shl(builder.sext(stored, like(i16)), constant(i16, 7)), constant(i16, 0xBF80))
    return builder.fpext(builder.bitcast(stored, like(ir.HalfType())), like(f32))


def _narrow(builder, kind, value):
    """Emits the rounding of one FP32 value to the nearest of `kind`, ties to even. E4M3 saturates."""
    if kind == F32:
        return value
    if kind == F16:
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), i16)
    is_nan = builder.fcmp_unordered("uno", value, value)

    def without_low_bits(bits, count):
        odd = builder.and_(builder.lshr(bits, i32(count)), i32(1))
        return builder.lshr(builder.add(builder.add(bits, i32((1 << count - 1) - 1)), odd), i32(count))

    bits = builder.bitcast(value, i32)
    if kind == BF16:
        return builder.trunc(builder.select(is_nan, i32(0x7FC0), without_low_bits(bits, 16)), i16)
    size = builder.bitcast(builder.and_(bits, i32(0x7FFFFFFF)), f32)
    size = builder.select(builder.fcmp_ordered("<", size, f32(FP8_MAX)), size, f32(FP8_MAX))
    normal = builder.sub(without_low_bits(builder.bitcast(size, i32), 20), i32((127 - 7) << 3))
    # Beside 2^14, FP32 has the spacing of E4M3's subnormal numbers, 2^-9.
    subnormal = builder.and_(builder.bitcast(builder.fadd(size, f32(2.0**14)), i32), i32(0xF))
    code = builder.select(builder.fcmp_ordered("<", size, f32(2.0**-6)), subnormal, normal)
    sign = builder.and_(builder.lshr(bits, i32(24)), i32(0x80))
    return builder.trunc(builder.or_(builder.select(is_nan, i32(0x7F), code), sign), i8)


@intrinsic(prefer_literal=True)
def load(typing, kind, address, index):
    """Element `index` from `address`, as an FP32 number or a 64-bit integer."""
    code = kind.literal_value

    def emit(context, builder, signature, args):
        stored = builder.load(builder.gep(pointer(builder, args[1], stored_type(code)), [args[2]]))
        if code >= INT8:
            return builder.sext(stored, i64)
        value = widen(builder, code, stored)
        return builder.fmul(value, f32(float(UNITS[code]))) if code == E4M3 else value

    return (types.int64 if code >= INT8 else types.float32)(kind, types.int64, types.int64), emit


@intrinsic(prefer_literal=True)
def store(typing, kind, address, index, value):
    code = kind.literal_value

    def emit(context, builder, signature, args):
        element = stored_type(code)
        stored = builder.trunc(args[3], element) if code >= INT8 else _narrow(builder, code, args[3])
        builder.store(stored, builder.gep(pointer(builder, args[1], element), [args[2]]))

    return types.void(kind, types.int64, types.int64, types.int64 if code >= INT8 else types.float32), emit


@intrinsic(prefer_literal=True)
def unpack(typing, address, count):
    """A kernel's arguments, as integers. `as_float` recovers those that were floats."""

    def emit(context, builder, signature, args):
        return builder.load(pointer(builder, args[0], ir.ArrayType(i64, count.literal_value)))

    return types.UniTuple(types.int64, count.literal_value)(types.int64, count), emit


@intrinsic
def as_float(typing, bits):
    """The FP32 number whose bits are the low 32 of an integer."""
    return types.float32(types.int32), lambda context, builder, signature, args: builder.bitcast(args[0], f32)


@intrinsic(prefer_literal=True)
def scratch(typing, floats):
    """The address of room for so many FP32 numbers on the stack."""

    def emit(context, builder, signature, args):
        room = cgutils.alloca_once(builder, f32, size=floats.literal_value)
        room.align = 64
        return builder.ptrtoint(room, i64)

    return types.int64(floats), emit


@intrinsic
def magnitude_bits(typing, value):
    """An integer that orders like `abs(value)`, NaN last. Unlike floats, these have a maximum that vectorizes."""

    def emit(context, builder, signature, args):
        return builder.and_(builder.bitcast(args[0], i32), i32(0x7FFFFFFF))

    return types.int32(types.float32), emit


@intrinsic
def larger(typing, a, b):
    """A maximum that vectorizes. Beside NaN it may give either argument."""

    def emit(context, builder, signature, args):
        maximum = cgutils.get_or_insert_function(builder.module, ir.FunctionType(f32, [f32, f32]), "llvm.maxnum.f32")
        return builder.call(maximum, args, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), emit


@device_function
def scalar_or_one(address):
    return load(F32, address, 0) if address else np.float32(1)


@device_function
def exp(x):
    """`e ** x` within 4e-6, in arithmetic that vectorizes. It gives 0 below -87, and stops growing at 88."""
    bounded = np.float32(-87) if x < np.float32(-87) else np.float32(88) if x > np.float32(88) else x
    power = np.rint(bounded * np.float32(1.4426950408889634))
    rest = bounded - power * np.float32(0.6931471805599453)
    series = np.float32(1 / 720) * rest + np.float32(1 / 120)
    series = (series * rest + np.float32(1 / 24)) * rest + np.float32(1 / 6)
    series = ((series * rest + np.float32(1 / 2)) * rest + np.float32(1)) * rest + np.float32(1)
    return np.float32(0) if x < np.float32(-87) else series * as_float((np.int32(power) + 127) << 23)


@device_function
def sigmoid(x):
    return np.float32(1) / (np.float32(1) + exp(-x))
