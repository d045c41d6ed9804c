"""Builds the model's inputs on the device, from what was uploaded and what the device already knows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from octavo.layers.batch import Batch, Rows
from octavo.runner.rows import DeviceRows
from octavo.scheduler.plan import Chunk


@dataclass(frozen=True)
class Inputs:
    token_ids: Tensor  # [tokens], int64
    batch: Batch


def decode_inputs(state: DeviceRows, rows: Tensor, max_length: int) -> Inputs:
    """One token for each of `rows`. Nothing here depends on the host, so a graph can capture it."""
    lengths = state.lengths[rows]
    # A row may have finished since the step was planned. It then pads, and its caches are left alone.
    rows = rows * (lengths > 0)
    positions = (lengths - 1).clamp_(min=0)
    slots = state.slots[rows]
    count = len(rows)
    query_starts = torch.arange(count + 1, dtype=torch.int32, device=rows.device)
    phase = Rows(slice(0, count), query_starts, lengths, state.page_table[rows], slots, slots, 1, max_length)
    return Inputs(state.last_tokens[rows].long(), Batch(positions, _locations(state, rows, positions), phase, None))


def chunk_lists(chunks: Sequence[Chunk]) -> dict[str, list[int]]:
    """What `prefill_inputs` needs on the device."""
    token_ids: list[int] = []
    token_rows: list[int] = []
    positions: list[int] = []
    for chunk in chunks:
        token_ids += chunk.token_ids
        token_rows += [chunk.row] * len(chunk.token_ids)
        positions += range(chunk.start, chunk.start + len(chunk.token_ids))
    return {
        "token_ids": token_ids,
        "token_rows": token_rows,
        "positions": positions,
        "chunk_rows": [chunk.row for chunk in chunks],
        "query_starts": [0, *accumulate(len(chunk.token_ids) for chunk in chunks)],
        "lengths": [chunk.start + len(chunk.token_ids) if chunk.row else 0 for chunk in chunks],
        "read_slots": [chunk.read_slot for chunk in chunks],
        "write_slots": [chunk.write_slot for chunk in chunks],
    }


def prefill_inputs(
    state: DeviceRows, chunks: Sequence[Chunk], sent: Mapping[str, Tensor], decode: Inputs | None
) -> Inputs:
    """The chunks' tokens, after those of `decode`."""
    token_ids, positions = sent["token_ids"], sent["positions"].int()
    locations = _locations(state, sent["token_rows"], positions)
    first = len(decode.token_ids) if decode else 0
    phase = Rows(
        slice(first, first + len(token_ids)),
        sent["query_starts"].int(),
        sent["lengths"].int(),
        state.page_table[sent["chunk_rows"]],
        sent["read_slots"].int(),
        sent["write_slots"].int(),
        max_query_len=max(len(chunk.token_ids) for chunk in chunks),
        max_length=max(chunk.start + len(chunk.token_ids) for chunk in chunks),
    )
    if decode is None:
        return Inputs(token_ids, Batch(positions, locations, None, phase))
    positions = torch.cat([decode.batch.positions, positions])
    locations = torch.cat([decode.batch.cache_locations, locations])
    return Inputs(torch.cat([decode.token_ids, token_ids]), Batch(positions, locations, decode.batch.decode, phase))


def _locations(state: DeviceRows, rows: Tensor, positions: Tensor) -> Tensor:
    positions = positions.long()
    pages = state.page_table[rows, positions // state.page_size]
    return (positions % state.page_size).add_(pages, alpha=state.page_size).masked_fill_(pages == 0, -1)
