"""Random weights, for benchmarks."""

import zlib
from typing import NamedTuple

import torch
from torch import Tensor


class Normal(NamedTuple):
    """How a tensor's values are spread in a trained model, roughly."""

    mean: float
    deviation: float


class DummyTensors:
    """Has every tensor that a model needs. The same rows of the same name always come out the same."""

    def draw(self, name: str, rows: range, row_shape: tuple[int, ...], normal: Normal, device: torch.device) -> Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(f"{name}:{rows.start}".encode()))
        values = torch.empty((len(rows), *row_shape), dtype=torch.float32, device=device)
        return values.normal_(*normal, generator=generator)
