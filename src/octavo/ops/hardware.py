"""What the ops need to know about a device."""

import functools
import os
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Hardware:
    architecture: str  # "cpu", "sm_90", "gfx942"
    multiprocessors: int
    runs_triton: bool
    # Whether a kernel may start before its predecessor on the stream has ended.
    dependent_launch: bool = False
    name: str = ""  # of a GPU: "NVIDIA H200"


@functools.cache
def describe(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return Hardware(device.type, 1, runs_triton=os.environ.get("TRITON_INTERPRET") == "1")
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Hardware(card.gcnArchName.split(":")[0], card.multi_processor_count, runs_triton=True, name=card.name)
    return Hardware(f"sm_{card.major}{card.minor}", card.multi_processor_count, True, card.major >= 9, card.name)
