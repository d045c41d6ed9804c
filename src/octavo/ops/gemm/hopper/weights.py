"""A tile of weights on its way through shared memory to the tensor cores, plain or preshuffled.

The preshuffled layout's runs of 16 rows by 16 bytes are the tensor cores' own unswizzled operand layout. A descriptor
over `[K / 16, N / 16, 256]` therefore copies a tile that they read as it lands.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from octavo.ops.gemm.product import Product
from octavo.ops.gluon import describe, reinterpret, tma_load


def describe_weights(product: Product, rows: int, depth: int) -> TensorDescriptor:
    w = product.w
    if not product.shuffled:
        return describe(w, [len(w), product.x.shape[1]], w.stride(), [rows, depth])
    n, k = w.shape
    return describe(w, [k // 16, n // 16, 256], [256, 16 * k, 1], [depth // 16, rows // 16, 256], swizzle=False)


@gluon.jit
def load_weights(W, n, k, landed, buffer):
    if len(W.block_shape) == 3:
        tma_load(W, [k // 16, n // 16, 0], landed, buffer)
    else:
        tma_load(W, [n, k], landed, buffer)


@gluon.constexpr_function
def unswizzled_layout(rows, depth):
    """Bytes in the order `[k // 16, n, k % 16]`."""
    steps = [[0, 1 << bit] for bit in range(depth.bit_length() - 1)]
    return gl.SharedLinearLayout(steps[:4] + [[1 << bit, 0] for bit in range(rows.bit_length() - 1)] + steps[4:])


@gluon.jit
def as_operand(buffer):
    """The `[n, k]` matrix in a buffer that `load_weights` has filled."""
    if len(buffer.shape) == 3:
        ROWS: gl.constexpr = buffer.shape[1] * 16
        DEPTH: gl.constexpr = buffer.shape[0] * 16
        return reinterpret(buffer, buffer.dtype, [ROWS, DEPTH], unswizzled_layout(ROWS, DEPTH))
    else:
        return buffer
