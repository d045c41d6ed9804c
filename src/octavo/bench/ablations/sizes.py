"""How large the ablations are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch


class Load(NamedTuple):
    """Requests that are submitted together, and the tokens of each."""

    requests: int
    prompt: int
    output: int


@dataclass(frozen=True)
class Sizes:
    prompts: Sequence[int]
    loads: Sequence[Load]
    chunks: Sequence[int]
    decodes: Sequence[Load]
    projected_tokens: Sequence[int]
    padded_tokens: Sequence[int]
    padded_rows: int
    repeats: int = 3

    @property
    def chunked_prompt(self) -> int:
        """Even the largest chunk size leaves one chunk whose logits nobody reads."""
        return 2 * max(self.chunks)

    @staticmethod
    def for_device(device: torch.device) -> "Sizes":
        if device.type != "cuda":
            return Sizes((128, 512), [Load(4, 128, 16)], (32, 128), [Load(1, 16, 16)], (1, 16, 128), (1, 16), 64)
        return Sizes(
            prompts=(8192, 61440, 131072),
            loads=[Load(4, 61440, 600), Load(16, 61440, 600)],
            chunks=(512, 2048, 16384),
            decodes=[Load(1, 128, 128), Load(16, 128, 128)],
            projected_tokens=[1 << power for power in range(12)],
            padded_tokens=(1, 16, 512, 8192),
            padded_rows=4096,
        )
