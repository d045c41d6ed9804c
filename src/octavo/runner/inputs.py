"""A step as one list of integers on the host, and as the model's inputs on the device.

The chunks' tokens come first and the decoding rows' last, with any padding between them. Rows that pad the decoding
phase stand before the real ones and may overlap the chunks, so they take no tokens from a step.
"""

from torch import Tensor

from octavo.layers.batch import Batch, Rows
from octavo.ops.backends import Backend
from octavo.ops.step_inputs import step_inputs
from octavo.ops.step_inputs.problem import ChunkField, RowTables, Sent, TokenField
from octavo.runner.shapes import Shape
from octavo.scheduler.plan import StepPlan


def pack(plan: StepPlan, shape: Shape) -> list[int]:
    """The parts of a `Sent`, padded to `shape`. Zeros alone are a step that is all padding."""
    token_ids: list[int] = []
    token_rows: list[int] = []
    positions: list[int] = []
    chunks = []
    for chunk in plan.chunks:
        length = chunk.start + len(chunk.token_ids)
        token_ids += chunk.token_ids
        token_rows += [chunk.row] * len(chunk.token_ids)
        positions += range(chunk.start, length)
        chunks.append((chunk.row, len(token_ids), length if chunk.row else 0, chunk.read_slot, chunk.write_slot))
    chunks += [(0, len(token_ids), 0, 0, 0)] * (shape.chunks - len(chunks))

    packed = [0] * (shape.decoding - len(plan.decode_rows)) + plan.decode_rows
    for field in token_ids, token_rows, positions:
        packed += field + [0] * (shape.tokens - len(field))
    return packed + [value for field in zip(*chunks, strict=True) for value in field]


def part_sizes(shape: Shape) -> list[int]:
    return [shape.decoding, len(TokenField) * shape.tokens, len(ChunkField) * shape.chunks]


def unpack(packed: Tensor, shape: Shape) -> Sent:
    decode_rows, tokens, chunks = packed.split(part_sizes(shape))
    return Sent(decode_rows, tokens.view(len(TokenField), shape.tokens), chunks.view(len(ChunkField), shape.chunks))


def build_batch(
    sent: Sent, tables: RowTables, plan: StepPlan | None, max_model_len: int, backend: Backend
) -> tuple[Tensor, Batch]:
    """The token ids and the batch. Without a `plan` nothing depends on the host, so a graph can capture it."""
    decoding, tokens, chunks = (part.shape[-1] for part in sent)
    inputs = step_inputs(sent, tables, backend=backend)

    def phase(first_token: int, starts: Tensor, sequences: slice, max_query_len: int, max_length: int) -> Rows:
        own = (x[sequences] for x in (inputs.lengths, inputs.page_table, inputs.read_slots, inputs.write_slots))
        lengths, page_table, read_slots, write_slots = own
        return Rows(
            slice(first_token, tokens), starts, lengths, page_table, read_slots, write_slots, max_query_len, max_length
        )

    decode = prefill = None
    if decoding:
        longest = plan.max_decode_length if plan else max_model_len
        decode = phase(tokens - decoding, inputs.decode_starts, slice(chunks, None), 1, longest)
    if chunks:
        largest = max(len(chunk.token_ids) for chunk in plan.chunks) if plan else tokens
        longest = max(chunk.start + len(chunk.token_ids) for chunk in plan.chunks) if plan else max_model_len
        prefill = phase(0, inputs.chunk_starts, slice(chunks), largest, longest)
    return sent.tokens[TokenField.ID], Batch(inputs.positions, inputs.cache_locations, decode, prefill)
