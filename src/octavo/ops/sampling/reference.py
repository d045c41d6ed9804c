"""The sampler in torch, a row at a time. It reads the rows' settings on the host, so no graph can capture it."""

import math
from typing import TypeVar

import torch
from torch import Tensor

from octavo.ops.sampling.state import DRAWN, IN_PROMPT, SCORE_LIMIT, STOPS, Field, SamplerState

Bits = TypeVar("Bits", int, Tensor)
WORD = 0xFFFFFFFF


def sample(logits: Tensor, rows: Tensor, state: SamplerState) -> Tensor:
    tokens = [_advance(row_logits, row, state) for row_logits, row in zip(logits, rows.tolist(), strict=True)]
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def _advance(logits: Tensor, row: int, state: SamplerState) -> int:
    entry, marks = state.table[row], state.marks[row]
    fields = entry[: Field.TEMPERATURE].tolist() + entry[Field.TEMPERATURE :].view(torch.float32).tolist()
    length = fields[Field.LENGTH]
    if length == 0:
        return -1

    scores = logits
    if fields[Field.ADJUSTS]:
        scores = scores + state.biases[row]
        counts, penalty = marks // DRAWN, fields[Field.REPETITION_PENALTY]
        scores = torch.where(marks >= IN_PROMPT, torch.where(scores > 0, scores / penalty, scores * penalty), scores)
        scores = scores - fields[Field.FREQUENCY_PENALTY] * counts - fields[Field.PRESENCE_PENALTY] * (counts > 0)
    if fields[Field.TEMPERATURE]:
        scores = scores / fields[Field.TEMPERATURE]
    scores = scores.nan_to_num(-SCORE_LIMIT).clamp_(-SCORE_LIMIT, SCORE_LIMIT)
    if length < fields[Field.MIN_LENGTH]:
        scores.masked_fill_(marks & STOPS != 0, -SCORE_LIMIT)

    if fields[Field.TEMPERATURE]:
        kept = survivors(scores, fields[Field.TOP_K], fields[Field.TOP_P], fields[Field.MIN_P])
        noise = gumbel_noise(kept, fields[Field.SEED_LOW], fields[Field.SEED_HIGH], length)
        token = int(kept[(scores[kept] + noise).argmax()])
    else:
        token = int(scores.argmax())

    marks[token] += DRAWN
    done = int(marks[token]) & STOPS or length + 1 >= fields[Field.MAX_LENGTH]
    entry[Field.LENGTH] = 0 if done else length + 1
    entry[Field.LAST_TOKEN] = token
    return token


def survivors(scores: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    """The tokens that pass the filters, each of which comes down to a lowest score."""
    floor = float(scores.topk(top_k).values[-1]) if 0 < top_k < len(scores) else -math.inf
    if top_p < 1:
        candidates = scores[scores >= floor]
        shares = candidates.double().softmax(0)
        # Tokens this rare sum to less than 1 - top_p, and are not worth sorting.
        likely = shares >= (1 - top_p) / len(shares) / 2
        shares, order = shares[likely].sort(descending=True)
        last = min(int((shares.cumsum(0) < top_p).sum()), len(order) - 1)
        floor = float(candidates[likely][order[last]])
    if min_p > 0:
        floor = max(floor, float(scores.max() + math.log(min_p)))
    return (scores >= floor).nonzero().squeeze(1)


def gumbel_noise(tokens: Tensor, seed_low: int, seed_high: int, position: int) -> Tensor:
    first = _mix(seed_low ^ _mix(position + 0x61C88647))
    second = _mix(seed_high ^ _mix(first + position))
    uniform = (_mix(_mix(tokens ^ first) + second).float() + 0.5) * 2.0**-32
    # Winners come from uniforms near 0, where FP32 is finest.
    return -(-(-uniform.clamp_(max=1 - 2.0**-24)).log1p()).log()


def _mix(bits: Bits) -> Bits:
    """A bijection of 32-bit words in which every input bit reaches every output bit."""
    bits = bits & WORD
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD & WORD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97 & WORD
    return bits ^ (bits >> 15)
