# mypy: allow-untyped-defs
"""The inner loops of products and attention, in LLVM's portable vectors. Strides and steps count bytes.

Floats meet FP32 inputs. INT8 meets INT16 inputs, since one instruction multiplies and adds pairs of those.
Weights are read in runs of 16, which is what both the plain and the shuffled layout keep together.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from octavo.ops.cpu.elements import INT8, SIZES, f32, i8, i16, i32, i64, pointer, stored_type, widen

RUN = 16
_FUSED = ("contract",)
_PAIRED = {16: "llvm.x86.avx2.pmadd.wd", 32: "llvm.x86.avx512.pmaddw.d.512"}
# Three rounds that reduce 8 vectors to one of their sums: these lanes of a pair meet those a distance on.
_FOLDS = [([0, 2, 8, 10, 4, 6, 12, 14], 1)] * 2 + [([0, 1, 2, 3, 8, 9, 10, 11], 4)]


@intrinsic(prefer_literal=True)
def add_dots(typing, kind, tokens, sums, factor, x, x_stride, w, w_stride, w_step, runs, ahead):
    """Adds `factor` times 8 dot products to `sums`: of `tokens` rows of `x`, each with `8 // tokens` rows of `w`.

    Meanwhile it prefetches as many bytes as it reads of `w`, from `ahead`, which may be any address.
    """
    code, count = kind.literal_value, tokens.literal_value
    rows, integer = 8 // count, code == INT8

    def emit(context, builder, signature, args):
        sums, factor, x, x_stride, w, w_stride, w_step, runs, ahead = args[2:]
        totals = [cgutils.alloca_once_value(builder, ir.VectorType(i32 if integer else f32, 8)(None)) for _ in range(8)]
        with cgutils.for_range(builder, runs) as loop:
            read = rows * RUN * SIZES[code]
            for line in range(0, read, 64):
                prefetch(builder, address_of(builder, ahead, (loop.index, read), (line, 1)))
            for row in range(rows):
                weights = load_run(builder, code, address_of(builder, w, (row, w_stride), (loop.index, w_step)))
                for token in range(count):
                    address = address_of(builder, x, (token, x_stride), (loop.index, RUN * (2 if integer else 4)))
                    inputs = load_vector(builder, address, i16 if integer else f32, RUN)
                    total = totals[token * rows + row]
                    if integer:
                        add_products(builder, total, inputs, weights)
                    else:
                        for pair in zip(split_halves(builder, inputs), split_halves(builder, weights), strict=True):
                            add_products(builder, total, *pair)
        # Lanes meet as floats, since their total could overflow 32 bits.
        vectors = [as_floats(builder, builder.load(total)) for total in totals]
        for lanes, distance in _FOLDS:
            picks = lanes, [lane + distance for lane in lanes]
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [builder.fadd(*(pick_lanes(builder, a, pick, b) for pick in picks)) for a, b in pairs]
        add_to(builder, sums, builder.fmul(vectors[0], splat(builder, factor, 8)))

    return types.void(kind, tokens, types.int64, types.float32, *[types.int64] * 7), emit


def address_of(builder, address, *terms):
    for term in terms:
        address = builder.add(address, builder.mul(*(i64(part) if isinstance(part, int) else part for part in term)))
    return address


def load_vector(builder, address, element, lanes):
    return builder.load(pointer(builder, address, ir.VectorType(element, lanes)), align=1)


def load_run(builder, kind, address):
    stored = load_vector(builder, address, stored_type(kind), RUN)
    return builder.sext(stored, ir.VectorType(i16, RUN)) if kind == INT8 else widen(builder, kind, stored)


def pick_lanes(builder, vector, lanes, second=None):
    return builder.shuffle_vector(vector, second or vector, ir.VectorType(i32, len(lanes))(list(lanes)))


def split_halves(builder, vector):
    half = vector.type.count // 2
    return pick_lanes(builder, vector, range(half)), pick_lanes(builder, vector, range(half, 2 * half))


def splat(builder, value, lanes):
    return pick_lanes(builder, builder.insert_element(ir.VectorType(value.type, 1)(None), value, i32(0)), [0] * lanes)


def as_floats(builder, vector):
    return vector if vector.type.element == f32 else builder.sitofp(vector, ir.VectorType(f32, vector.type.count))


def add_to(builder, address, vector):
    target = pointer(builder, address, vector.type)
    builder.store(builder.fadd(builder.load(target, align=1), vector), target, align=1)


def add_products(builder, total, a, b):
    if a.type.element == f32:
        builder.store(builder.fadd(builder.load(total), builder.fmul(a, b, flags=_FUSED), flags=_FUSED), total)
        return
    if builder.module.triple.startswith("x86"):
        # LLVM finds this instruction in the general form below, but not once an operand is a broadcast.
        pairs = call_intrinsic(builder, _PAIRED[a.type.count], ir.VectorType(i32, a.type.count // 2), a, b)
    else:
        products = builder.mul(*(builder.sext(operand, ir.VectorType(i32, RUN)) for operand in (a, b)))
        pairs = builder.add(*(pick_lanes(builder, products, range(first, RUN, 2)) for first in (0, 1)))
    builder.store(builder.add(builder.load(total), pairs), total)


def prefetch(builder, address):
    call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), pointer(builder, address, i8), i32(0), i32(3), i32(1))


def call_intrinsic(builder, name, result, *args):
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)
