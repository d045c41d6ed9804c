"""The causal convolution in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from octavo.ops.backends import Backend
from octavo.ops.conv.device_code import locate_tile, ring_entry, silu
from octavo.ops.device_code import await_inputs, launch


def convolve(
    backend: Backend,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    windows: Tensor,
    starts: Tensor,
    positions: Tensor,
    read_slots: Tensor,
    write_slots: Tensor,
) -> None:
    (tokens, channels), sequences, width = x.shape, len(read_slots), weight.shape[1]
    if not tokens or not sequences:
        return
    tile = backend.tile("conv", x.device, tokens)
    # Only a sequence's first tile may reach back into the window.
    tile_tokens = max(tile["tokens"], triton.next_power_of_2(width))
    grid = ((tokens // tile_tokens + sequences) * triton.cdiv(channels, tile["channels"]),)
    # Left to Triton, a slice of unaligned rows would compile anew whenever it happened to start on a boundary.
    aligned = x.stride(0) % 16 == 0 and x.data_ptr() % 16 == 0
    launch(
        _convolve, grid, x.device,
        out, x, weight, windows, starts, positions, read_slots, write_slots, x.stride(0), sequences,
        CHANNELS=channels, WIDTH=width, ALIGNED=aligned, TILE_T=tile_tokens, TILE_C=tile["channels"],
        TILE_W=triton.next_power_of_2(width), num_warps=tile["warps"],
    )  # fmt: skip


@triton.jit(
    do_not_specialize=["sequences"],
    do_not_specialize_on_alignment=["x", "starts", "positions", "read_slots", "write_slots"],
)
def _convolve(
    out, x, weight, windows, starts, positions, read_slots, write_slots, x_stride, sequences,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, ALIGNED: tl.constexpr, TILE_T: tl.constexpr, TILE_C: tl.constexpr,
    TILE_W: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    across = (CHANNELS + TILE_C - 1) // TILE_C
    sequence, start, length, first = locate_tile(starts, 0, sequences, tl.program_id(0) // across, TILE_T)
    if first >= length:
        return
    channel = (tl.program_id(0) % across * TILE_C + tl.arange(0, TILE_C))[None, :]
    live = channel < CHANNELS
    row = tl.arange(0, TILE_T)[:, None]
    inside = live & (first + row < length)
    x += (start + first) * x_stride
    if ALIGNED:
        x = tl.multiple_of(x, 16)

    total = tl.zeros((TILE_T, TILE_C), tl.float32)
    for back in tl.static_range(WIDTH):
        # Loaded first, the tap takes the inputs' layout, and not the other way round.
        tap = _tap(weight, channel, live, back, WIDTH)
        inputs = tl.load(x + ((row - back) * x_stride + channel), inside & (first + row >= back), 0.0)
        total += inputs.to(tl.float32) * tap

    # The one program that reads a window also writes it, so the two slots may be the same.
    if first == 0:
        position = tl.load(positions + start)
        read, write = tl.load(read_slots + sequence), tl.load(write_slots + sequence)
        source = windows + read.to(tl.int64) * (WIDTH * CHANNELS) + channel
        for back in tl.static_range(1, WIDTH):
            tap, entry = _tap(weight, channel, live, back, WIDTH), ring_entry(position + row - back, WIDTH)
            inputs = tl.load(source + entry * CHANNELS, live & (row < back) & (read != 0), 0.0)
            total += inputs.to(tl.float32) * tap

        last = length - WIDTH + 1 + tl.arange(0, TILE_W)[:, None]
        entry = ring_entry(position + last, WIDTH) * CHANNELS
        kept = live & (last < length) & (write != 0)
        new = tl.load(x + (last.to(tl.int64) * x_stride + channel), kept & (last >= 0))
        old = tl.load(source + entry, kept & (last < 0) & (read != 0), 0.0)
        tl.debug_barrier()
        target = windows + write.to(tl.int64) * (WIDTH * CHANNELS) + channel
        tl.store(target + entry, tl.where(last >= 0, new, old), kept)

    tl.store(out + (start + first) * CHANNELS + (row * CHANNELS + channel), silu(total), inside)


@triton.jit
def _tap(weight, channel, live, back, WIDTH: tl.constexpr):
    return tl.load(weight + channel * WIDTH + (WIDTH - 1 - back), live, 0.0).to(tl.float32)
