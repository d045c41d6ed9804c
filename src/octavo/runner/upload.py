"""Sends all the integers of a step to the device in one copy."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor


def upload(lists: Mapping[str, Sequence[int]], device: torch.device) -> dict[str, Tensor]:
    """The lists as int64 tensors on `device`, without waiting for the device."""
    # Even starts keep each part aligned to 16 bytes, on which Triton specializes.
    starts = np.cumsum([0, *(len(values) + len(values) % 2 for values in lists.values())]).tolist()
    # torch reuses a pinned buffer only after the copy from it has run.
    host = torch.empty(starts[-1], dtype=torch.int64, pin_memory=device.type == "cuda")
    staged = host.numpy()
    parts = [slice(start, start + len(values)) for start, values in zip(starts, lists.values(), strict=False)]
    for part, values in zip(parts, lists.values(), strict=True):
        staged[part] = values
    sent = host.to(device, non_blocking=True)
    return {name: sent[part] for name, part in zip(lists, parts, strict=True)}
