"""The scales of an FP8 cache: the checkpoint's, or bounds that follow from the weights.

A bound is loose, but E4M3 is a floating-point format: its relative error stays the same over a range of 28,000 to 1.
"""

import math

import torch
from torch import Tensor

from octavo.checkpoint.dummy import Normal
from octavo.checkpoint.weights import Source, Weights
from octavo.formats import QuantizedTensor, scale_for
from octavo.layers.linear import Part
from octavo.layers.norm import RmsNorm
from octavo.layers.rope import RopeTable

# Rounding a projection's input to E4M3 can enlarge it by 1/16; the rest covers 16-bit roundings.
_HEADROOM = 1.125


def declare_stored_scale(weights: Weights, module: str, letter: str) -> Source | None:
    """The scale of "k" or "v", under whichever of its spellings the checkpoint has."""
    for spelling in (f"{letter}_scale", f"{letter}_proj.{letter}_scale", f"{letter}_proj.output_scale"):
        if weights.has(f"{module}.{spelling}"):
            return weights.tensor(f"{module}.{spelling}", (1,), Normal(1, 0))
    return None


def read_stored_scale(source: Source) -> Tensor:
    scale = source.read().float()
    if not 0 < scale.item() < math.inf:
        raise ValueError(f"tensor {source.name!r} is {scale.item()}, but a scale must be positive and finite")
    return scale


def key_scale(key: Part, input_gain: Tensor, key_norm: RmsNorm | None, head_dim: int, rope: RopeTable) -> Tensor:
    if key_norm is not None:
        # A normalized head has length sqrt(D), and RoPE keeps the length of each pair.
        return _scale(key_norm.gain.abs() * math.sqrt(head_dim) * max(rope.magnitude, 1))
    bounds = _output_bounds(key, input_gain).view(-1, head_dim)
    first, second = bounds[:, : rope.dims].chunk(2, 1)
    return _scale(torch.cat((first.hypot(second) * rope.magnitude, bounds[:, rope.dims :]), 1))


def value_scale(value: Part, input_gain: Tensor) -> Tensor:
    return _scale(_output_bounds(value, input_gain))


def _output_bounds(part: Part, input_gain: Tensor) -> Tensor:
    """The largest magnitude of each output, by Cauchy-Schwarz: before its gain, the input has length sqrt(H)."""
    lengths = []
    for _, rows in part.matrix.segments():
        exact = rows.dequantize() if isinstance(rows, QuantizedTensor) else rows.float()
        lengths.append(torch.linalg.vector_norm(exact * input_gain, dim=1))
    bounds = torch.cat(lengths) * math.sqrt(len(input_gain))
    return bounds if part.bias is None else bounds + part.bias.read().abs()


def _scale(bounds: Tensor) -> Tensor:
    return scale_for(bounds.max().reshape(1) * _HEADROOM)
