"""The grouped MXFP8 product in torch: operands are rounded to MXFP8, and multiplied in FP32."""

from itertools import pairwise

import torch
from torch import Tensor

from octavo.formats import mx


def forward(x: Tensor, w: Tensor, offs: Tensor) -> Tensor:
    out = x.new_zeros(x.shape[0], w.shape[1])
    for expert, rows in _experts(offs, x.shape[0]):
        out[rows] = _multiply(rounded(x[rows]), rounded(w[expert]).T)
    return out


def backward(grad: Tensor, x: Tensor, w: Tensor, offs: Tensor, for_x: bool, for_w: bool) -> list[Tensor]:
    experts, found = _experts(offs, x.shape[0]), []
    if for_x:
        found.append(x_grad := x.new_zeros(x.shape))
        for expert, rows in experts:
            x_grad[rows] = _multiply(rounded(grad[rows]), rounded(w[expert], columnwise=True))
    if for_w:
        found.append(w_grad := w.new_zeros(w.shape))
        for expert, rows in experts:
            w_grad[expert] = _multiply(rounded(grad[rows], columnwise=True).T, rounded(x[rows], columnwise=True))
    return found


def rounded(matrix: Tensor, columnwise: bool = False) -> Tensor:
    """The values of `matrix` in MXFP8, as FP32."""
    return mx.dequantize(*mx.quantize(matrix, torch.float8_e4m3fn, columnwise=columnwise), columnwise=columnwise)


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    # Autocast would round the sums to 16 bits, and FP16 cannot even hold the operands.
    with torch.autocast(a.device.type, enabled=False):
        return a @ b


def _experts(offs: Tensor, capacity: int) -> list[tuple[int, slice]]:
    """The experts that have rows, and those rows."""
    bounds = list(pairwise([0, *offs.tolist()]))
    for expert, (start, end) in enumerate(bounds):
        if end < start:
            raise ValueError(f"offs must not be negative or decrease, but offs[{expert}] is {end}, after {start}")
        if end > capacity:
            raise ValueError(f"offs[{expert}] is {end}, beyond x's capacity of {capacity} rows")
    return [(expert, slice(start, end)) for expert, (start, end) in enumerate(bounds) if end > start]
