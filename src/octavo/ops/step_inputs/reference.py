"""A step's inputs in torch."""

import torch

from octavo.ops.step_inputs.problem import RowTables, Sent, StepInputs


def step_inputs(sent: Sent, tables: RowTables) -> StepInputs:
    token_ids, token_rows, positions = sent.tokens
    chunk_rows, ends, chunk_lengths, read_slots, write_slots = sent.chunks
    lengths = tables.lengths[sent.decode_rows]
    running = lengths > 0
    rows = sent.decode_rows * running
    slots = tables.slots[rows]

    first = len(token_ids) - len(rows)
    token_ids[first:] = torch.where(running, tables.last_tokens[rows], token_ids[first:])
    token_rows = torch.cat([token_rows[:first], torch.where(running, rows, token_rows[first:])])
    positions = torch.cat([positions[:first], torch.where(running, lengths - 1, positions[first:])])
    pages = tables.page_table[token_rows, positions // tables.page_size]
    return StepInputs(
        positions=positions.int(),
        cache_locations=(positions % tables.page_size).add_(pages, alpha=tables.page_size).masked_fill_(pages == 0, -1),
        chunk_starts=torch.cat([ends.new_zeros(1), ends]).int(),
        decode_starts=torch.arange(len(rows) + 1, dtype=torch.int32, device=rows.device),
        lengths=torch.cat([chunk_lengths, lengths]).int(),
        page_table=tables.page_table[torch.cat([chunk_rows, rows])],
        read_slots=torch.cat([read_slots, slots]).int(),
        write_slots=torch.cat([write_slots, slots]).int(),
    )
