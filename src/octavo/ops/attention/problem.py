"""The arguments of one attention call, once they are checked."""

from typing import NamedTuple

from torch import Tensor

from octavo.ops.checks import dtype_name

# Longer than any sequence, and small enough to subtract from a 32-bit position.
NO_WINDOW = 1 << 30


class Problem(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    query_starts: Tensor
    lengths: Tensor
    page_table: Tensor
    max_query_len: int
    max_length: int
    softmax_scale: float
    window: int  # visible keys, the query's own included
    softcap: float | None
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    output_scale: Tensor | None
    q_scale: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    lse: Tensor | None

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return self.q.shape[1] // self.k.shape[2]

    @property
    def traits(self) -> dict[str, object]:
        """What tile rules can match."""
        return {
            "head_dim": self.q.shape[2],
            "group": self.group,
            "q": dtype_name(self.q.dtype),
            "kv": dtype_name(self.k.dtype),
        }
