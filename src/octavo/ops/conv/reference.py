"""The causal convolution in torch."""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import silu


def convolve(
    x: Tensor,
    weight: Tensor,
    windows: Tensor,
    starts: Tensor,
    positions: Tensor,
    read_slots: Tensor,
    write_slots: Tensor,
) -> Tensor:
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    for n, (start, end) in enumerate(itertools.pairwise(starts.tolist())):
        if start < end:
            row = slice(n, n + 1)
            out[start:end] = convolve_rows(
                x[None, start:end], weight, windows, positions[start, None], read_slots[row], write_slots[row]
            )[0]
    return out


def convolve_rows(
    x: Tensor, weight: Tensor, windows: Tensor, first_positions: Tensor, read_slots: Tensor, write_slots: Tensor
) -> Tensor:
    """Rows of equal length: `x` is `[rows, length, channels]`."""
    length, width = x.shape[1], weight.shape[1]
    earlier = first_positions[:, None] + torch.arange(1 - width, 0, device=x.device)
    history = windows[read_slots[:, None], earlier % width].masked_fill(read_slots[:, None, None] == 0, 0)
    inputs = torch.cat([history, x], dim=1)

    kept = write_slots != 0
    windows[write_slots[kept, None], (earlier[kept] + length) % width] = inputs[kept, length:]

    inputs, taps = inputs.float(), weight.T.contiguous().float()
    total = inputs[:, :length] * taps[0]
    for tap in range(1, width):
        total.addcmul_(inputs[:, tap : tap + length], taps[tap])
    return silu(total, inplace=True).to(x.dtype)
