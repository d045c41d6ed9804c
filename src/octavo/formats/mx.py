"""MXFP8: FP8 values in blocks of 32 that share a power-of-two scale, stored as its exponent byte."""

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 32
DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
# Tensor cores read scales in tiles of 128 lines by 4 blocks. A line is a row, or for columnwise blocks a column.
TILE_LINES = 128
TILE_BLOCKS = 4
BIAS = 127
MAX_SCALE = 254


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def scale_bytes(amax: Tensor, dtype: torch.dtype) -> Tensor:
    """The exponent byte of the smallest power of two that brings the FP32 `amax` into the range of `dtype`."""
    ratio = amax * (1 / torch.finfo(dtype).max)
    exponent = (ratio.view(torch.int32) + 0x7FFFFF) >> 23  # any mantissa bit carries into the exponent
    return exponent.clamp(max=MAX_SCALE).masked_fill(ratio <= 2.0**-BIAS, 0).to(torch.uint8)


def scale_values(scale: Tensor) -> Tensor:
    """`2 ** (scale - 127)` in FP32, where byte 0 is a subnormal number."""
    return (scale.int() << 23).clamp(min=1 << 22).view(torch.float32)


def quantize(x: Tensor, dtype: torch.dtype, *, columnwise: bool = False) -> tuple[Tensor, Tensor]:
    """Data `[M, K]` and scale bytes, `[M, ceil(K / 32)]` or columnwise `[ceil(M / 32), K]`, of the matrix `x`."""
    blocks, axis = _split(x.float(), columnwise)
    amax = blocks.abs().nan_to_num_(nan=0.0, posinf=torch.inf).amax(axis, keepdim=True)
    scale = scale_bytes(amax, dtype)
    limit = torch.finfo(dtype).max
    scaled = (blocks * scale_values(MAX_SCALE - scale)).clamp_(-limit, limit)
    # Devices disagree on the sign of a NaN, so all of them become the positive one.
    data = scaled.nan_to_num_(nan=torch.nan).to(dtype)
    return _join(data, x.shape, columnwise), scale.squeeze(axis)


def dequantize(data: Tensor, scale: Tensor, *, columnwise: bool = False, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values of what `quantize` returned."""
    blocks, axis = _split(data.to(torch.promote_types(dtype, torch.float32)), columnwise)
    return _join(blocks * scale_values(scale).unsqueeze(axis), data.shape, columnwise).to(dtype)


def stored_scale_shape(rows: int, columns: int, *, columnwise: bool, swizzle: bool) -> tuple[int, int]:
    """The shape of a matrix's scales with their padding, before any swizzling."""
    if columnwise:
        return round_up(ceil_div(rows, BLOCK), TILE_BLOCKS if swizzle else 1), round_up(columns, TILE_LINES)
    return round_up(rows, TILE_LINES if swizzle else 1), round_up(ceil_div(columns, BLOCK), TILE_BLOCKS)


def store_scales(scale: Tensor, rows: int, columns: int, *, columnwise: bool, swizzle: bool) -> Tensor:
    """The flat, zero-padded form in which the scales of a `[rows, columns]` matrix are stored."""
    height, width = stored_scale_shape(rows, columns, columnwise=columnwise, swizzle=swizzle)
    scale = pad(scale, (0, width - scale.shape[1], 0, height - scale.shape[0]))
    if not swizzle:
        return scale.flatten()
    lines = scale.T if columnwise else scale
    tiles = lines.reshape(len(lines) // TILE_LINES, 4, 32, lines.shape[1] // TILE_BLOCKS, TILE_BLOCKS)
    return tiles.transpose(1, 3).flatten()


def load_scales(stored: Tensor, rows: int, columns: int, *, columnwise: bool, swizzle: bool) -> Tensor:
    """Undoes `store_scales`."""
    height, width = stored_scale_shape(rows, columns, columnwise=columnwise, swizzle=swizzle)
    if swizzle:
        lines, blocks = (width, height) if columnwise else (height, width)
        tiles = stored.view(lines // TILE_LINES, blocks // TILE_BLOCKS, 32, 4, TILE_BLOCKS)
        scale = tiles.transpose(1, 3).reshape(lines, blocks)
        scale = scale.T if columnwise else scale
    else:
        scale = stored.view(height, width)
    return scale[: ceil_div(rows, BLOCK), :columns] if columnwise else scale[:rows, : ceil_div(columns, BLOCK)]


def _split(x: Tensor, columnwise: bool) -> tuple[Tensor, int]:
    """`x` in three dimensions, and the one that runs along a block. Zeros fill a partial last block."""
    dim = 0 if columnwise else 1
    if missing := -x.shape[dim] % BLOCK:
        x = pad(x, (0, 0, 0, missing) if columnwise else (0, missing))
    return x.unflatten(dim, (x.shape[dim] // BLOCK, BLOCK)), dim + 1


def _join(blocks: Tensor, shape: torch.Size, columnwise: bool) -> Tensor:
    return (blocks.flatten(0, 1) if columnwise else blocks.flatten(1, 2))[: shape[0], : shape[1]]
