"""Draws each row's next token and commits it, without the host."""

import torch
from torch import Tensor

from octavo.ops.backends import Backend
from octavo.ops.checks import INDICES, check_tensor, with_dense_rows
from octavo.ops.cpu import refusal as cpu_refusal
from octavo.ops.sampling import reference
from octavo.ops.sampling.state import SamplerState


def sample(logits: Tensor, rows: Tensor, state: SamplerState, *, backend: Backend | str = "auto") -> Tensor:
    """Draw from FP32 `logits` [n, vocabulary] for `rows` [n] of `state`, and return the int32 tokens [n].

    Biases, penalties, temperature, top-k, top-p and min-p apply in that order, as in transformers, and a tie at a
    filter's edge is kept whole. The token is the survivor with the highest score plus Gumbel noise, which depends on
    the row's seed, the position and the token alone.

    Mutates `state`: the row gains the token, and is done if that stops it or brings it to its greatest length.
    A row that is done gives -1 and stays as it is; only such a row may be named twice.
    """
    device = state.table.device
    check_tensor("logits", logits, ("n", state.marks.shape[1]), (torch.float32,), device)
    check_tensor("rows", rows, (len(logits),), INDICES, device)
    backend = Backend.of(backend)
    choice = backend.choose("sample", device, cpu=cpu_refusal)
    if choice == "reference":
        return reference.sample(logits, rows, state)
    if choice == "cpu":
        from octavo.ops.sampling import cpu

        return cpu.sample(with_dense_rows(logits), rows.contiguous(), state)
    from octavo.ops.sampling import portable

    return portable.sample(with_dense_rows(logits), rows.contiguous(), state, backend)
