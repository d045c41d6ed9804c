"""The one problem that the three products reduce to."""

from typing import NamedTuple

import torch
from torch import Tensor

from octavo.ops.checks import dtype_name

# With up to this many rows of weights, tiles of 64 give each multiprocessor one program at most.
NARROW = 8192


class Product(NamedTuple):
    """`(x * x_scale) @ (w * w_scale).T + bias` for `x` `[M, K]` and `w` `[N, Kw]`, with x zero-padded to `Kw`."""

    x: Tensor
    w: Tensor
    x_scale: Tensor
    w_scale: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    shuffled: bool = False
    blocked: bool = False  # scales per 128 of K, and of N for the weights
    # No kernel in flight writes `w`, so it may be read before the previous kernel has ended.
    constant_weights: bool = False

    @property
    def traits(self) -> dict[str, object]:
        """What tile rules can match. Tiles are looked up by K, then by the padded K."""
        n, padded_k = self.w.shape
        shape = {"n": n, "narrow": n <= NARROW, "k": (self.x.shape[1], padded_k)}
        return {"dtype": dtype_name(self.w.dtype), "blocked": self.blocked, **shape}
