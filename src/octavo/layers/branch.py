"""A second chain of kernels in a CUDA graph. With few tokens kernels wait on latency, so two chains can overlap."""

from collections.abc import Callable
from typing import TypeVar

import torch

from octavo.ops.backends import Backend

Result = TypeVar("Result")


class Branch:
    """Outside a capture, and where the tile table says so, work runs in line."""

    def __init__(self, backend: Backend, device: torch.device) -> None:
        self._backend, self._device = backend, device
        self._stream: torch.cuda.Stream | None = None
        self._running: list[Callable[[], object]] = []

    def start(self, work: Callable[[], Result], tokens: int) -> Result:
        """`work` follows all that has been launched. Until `join`, nothing may read its results or write its inputs."""
        capturing = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if not capturing or not self._backend.tile("branch", self._device, tokens)["beside"]:
            return work()
        self._stream = self._stream or torch.cuda.Stream(self._device)
        self._stream.wait_stream(torch.cuda.current_stream())
        self._running.append(work)  # it holds the inputs, whose memory the main chain would otherwise reuse
        with torch.cuda.stream(self._stream):
            return work()

    def join(self) -> None:
        if self._stream and self._running:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._running.clear()
