"""Joins what the host sent about a step with what only the device knows, in one launch."""

import torch

from octavo.ops.backends import Backend
from octavo.ops.checks import check_tensor
from octavo.ops.cpu import refusal as cpu_refusal
from octavo.ops.step_inputs import reference
from octavo.ops.step_inputs.problem import ChunkField, RowTables, Sent, StepInputs, TokenField


def step_inputs(sent: Sent, tables: RowTables, *, backend: Backend | str = "auto") -> StepInputs:
    """The positions, cache locations and sequences of a step. Mutates the token ids in `sent`.

    The decoding rows stand for the step's last tokens, one each. A row that is running puts its last token there.
    One that is done, as row 0 always is, leaves the token as it was sent and becomes a sequence of length 0 without
    pages or a slot.
    """
    device = tables.page_table.device
    check_tensor("decode_rows", sent.decode_rows, ["decoding"], [torch.int64], device)
    check_tensor("tokens", sent.tokens, [len(TokenField), "tokens"], [torch.int64], device)
    check_tensor("chunks", sent.chunks, [len(ChunkField), "chunks"], [torch.int64], device)
    if len(sent.decode_rows) > sent.tokens.shape[1]:
        raise ValueError(f"{len(sent.decode_rows)} decoding rows need as many tokens, not {sent.tokens.shape[1]}")
    if not all(tensor.is_contiguous() for tensor in (*sent, tables.slots, tables.page_table)):
        raise ValueError("what was sent, the slots and the page table must be contiguous")
    choice = Backend.of(backend).choose("step_inputs", device, cpu=cpu_refusal)
    if choice == "reference":
        return reference.step_inputs(sent, tables)
    if choice == "cpu":
        from octavo.ops.step_inputs import cpu

        return cpu.step_inputs(sent, tables)
    from octavo.ops.step_inputs import portable

    return portable.step_inputs(sent, tables)
