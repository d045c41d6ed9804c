from torch import Tensor

from octavo.formats import BLOCK, QuantizedTensor, Scheme
from octavo.ops.gemm.product import Product
from octavo.ops.gemm.shuffle import unshuffle_weight
from octavo.ops.references import like_a_kernel


@like_a_kernel
def multiply(product: Product) -> Tensor:
    x = product.x
    w = (unshuffle_weight(product.w) if product.shuffled else product.w)[:, : x.shape[1]]
    if product.blocked:
        inputs = QuantizedTensor(x, product.x_scale, Scheme.FP8_BLOCK).dequantize()
        out = inputs @ QuantizedTensor(w, product.w_scale, Scheme.FP8_BLOCK, BLOCK).dequantize().T
    else:
        out = x.float() @ w.float().T * product.x_scale * product.w_scale.T
    return (out if product.bias is None else out + product.bias).to(product.dtype)
