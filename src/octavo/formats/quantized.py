"""Matrices of 8-bit values with FP32 scales."""

from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor
from torch.nn.functional import pad

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
INT8_MAX = 127.0
BLOCK = 128
# The smallest normal FP32 number: the scale of a block of zeros, which must not be divided by zero.
MIN_SCALE = 2.0**-126


class Scheme(StrEnum):
    """How both operands of a product are quantized."""

    FP8 = "fp8"  # a scale per row
    INT8 = "int8"  # a scale per row
    FP8_BLOCK = "fp8_block"  # a scale per 128 x 128 weights, and per 128 activations of a token

    @property
    def dtype(self) -> torch.dtype:
        return torch.int8 if self is Scheme.INT8 else FP8


@dataclass(frozen=True)
class QuantizedTensor:
    """A matrix whose real value is `values` times `scale`.

    `values` is `[rows, columns]`. `scale` is FP32 with one entry per block: `[rows, 1]` in the per-row schemes, and
    `[ceil(rows / block_rows), ceil(columns / 128)]` in the block scheme.
    """

    values: Tensor
    scale: Tensor
    scheme: Scheme
    block_rows: int = 1

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        rows, columns = self.values.shape
        scale = self.scale
        if self.scheme is Scheme.FP8_BLOCK:
            scale = _spread(scale, (self.block_rows, BLOCK), rows, columns)
        exact = torch.promote_types(dtype, torch.float32)
        return (self.values.to(exact) * scale).to(dtype)


def largest_value(dtype: torch.dtype) -> float:
    return INT8_MAX if dtype == torch.int8 else torch.finfo(dtype).max


def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to the nearest value of an 8-bit `dtype`. Torch's own cast can turn large values into NaN."""
    limit = largest_value(dtype)
    x = x.clamp(-limit, limit)
    return (x.round() if dtype == torch.int8 else x).to(dtype)


def scale_for(amax: Tensor, dtype: torch.dtype = FP8) -> Tensor:
    """The FP32 scale that maps a magnitude of `amax` to the largest value of `dtype`."""
    amax = amax.float()
    # On a GPU torch divides by a Python number through its reciprocal, which rounds differently.
    return (amax / amax.new_full((), largest_value(dtype))).clamp(min=MIN_SCALE)


def quantize(x: Tensor, scheme: Scheme, block_rows: int) -> QuantizedTensor:
    """Quantize the matrix `x` with scales taken from its own largest magnitudes."""
    rows, columns = x.shape
    x = x.float()
    if scheme is Scheme.FP8_BLOCK:
        padded = pad(x.abs(), (0, -columns % BLOCK, 0, -rows % block_rows))
        blocks = padded.view(padded.shape[0] // block_rows, block_rows, padded.shape[1] // BLOCK, BLOCK)
        scale = scale_for(blocks.amax((1, 3)))
        divisor = _spread(scale, (block_rows, BLOCK), rows, columns)
    else:
        scale = divisor = scale_for(x.abs().amax(1, keepdim=True), scheme.dtype)
    return QuantizedTensor(saturate(x / divisor, scheme.dtype), scale, scheme, block_rows)


def quantize_weight(weight: Tensor, scheme: Scheme) -> QuantizedTensor:
    return quantize(weight, scheme, BLOCK if scheme is Scheme.FP8_BLOCK else 1)


def quantize_activation(x: Tensor, scheme: Scheme) -> QuantizedTensor:
    return quantize(x, scheme, 1)


def _spread(scale: Tensor, block: tuple[int, int], rows: int, columns: int) -> Tensor:
    return scale.repeat_interleave(block[0], 0)[:rows].repeat_interleave(block[1], 1)[:, :columns]
