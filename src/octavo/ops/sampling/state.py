"""What the sampler keeps on the device about each row, and advances as it draws."""

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor


class Field(IntEnum):
    """The columns of `SamplerState.table`. Those from TEMPERATURE on hold the bits of an FP32."""

    LENGTH = 0  # tokens known, which is the position of the next draw; 0 once the row is done
    LAST_TOKEN = 1
    MIN_LENGTH = 2  # stop tokens are barred below it
    MAX_LENGTH = 3
    SEED_LOW = 4
    SEED_HIGH = 5
    ADJUSTS = 6  # whether the row has biases or penalties
    TOP_K = 7  # 0 keeps every token
    TEMPERATURE = 8  # 0 is greedy
    TOP_P = 9
    MIN_P = 10
    REPETITION_PENALTY = 11
    FREQUENCY_PENALTY = 12
    PRESENCE_PENALTY = 13


# A mark is two flags, plus DRAWN for each time that the token was drawn.
STOPS, IN_PROMPT, DRAWN = 1, 2, 4
# Scores are clamped to this size, and NaN counts as the lowest, so that any logits give a valid token.
SCORE_LIMIT = 1e30


@dataclass(frozen=True)
class SamplerState:
    table: Tensor  # [rows, len(Field)], int32
    marks: Tensor  # [rows, vocabulary], int32
    biases: Tensor  # [rows, vocabulary], FP32

    @staticmethod
    def allocate(rows: int, vocab_size: int, device: torch.device) -> "SamplerState":
        """Every row starts done. Whoever starts one clears its marks and biases."""
        return SamplerState(
            torch.zeros((rows, len(Field)), dtype=torch.int32, device=device),
            torch.empty((rows, vocab_size), dtype=torch.int32, device=device),
            torch.empty((rows, vocab_size), dtype=torch.float32, device=device),
        )
