"""CUDA graphs of whole decode steps, one per bucket of rows."""

import bisect
import gc
from collections.abc import Callable

import torch
from torch import Tensor


def bucket_sizes(max_rows: int) -> list[int]:
    """Padding costs only the products, which take no longer for a few more rows, so the buckets are coarse."""
    sizes = [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, *range(192, max_rows, 64)]
    return [size for size in sizes if size < max_rows] + [max_rows]


class DecodeGraphs:
    def __init__(self, max_rows: int, vocab_size: int, device: torch.device) -> None:
        self.sizes = bucket_sizes(max_rows)
        self._rows = torch.zeros(max_rows, dtype=torch.int64, device=device)
        # The buckets share their outputs, or each would keep logits of its own alive.
        self._logits = torch.empty((max_rows, vocab_size), dtype=torch.float32, device=device)
        self._token_ids = torch.empty(max_rows, dtype=torch.int32, device=device)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def capture(self, size: int, step: Callable[[Tensor], tuple[Tensor, Tensor]]) -> None:
        """Capture `step`, which maps rows to logits and tokens. Begin with the largest: the rest reuse its memory."""

        def run() -> None:
            logits, token_ids = step(self._rows[:size])
            self._logits[:size].copy_(logits)
            self._token_ids[:size].copy_(token_ids)

        # A first run on padding loads the kernels and gives cuBLAS its workspace for this stream.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            run()
        graph = torch.cuda.CUDAGraph()
        # Collecting some other engine's graph in the middle would spoil the capture.
        collecting = gc.isenabled()
        gc.disable()
        try:
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                run()
        finally:
            if collecting:
                gc.enable()
        graph.replay()  # the first replay sends the graph to the device
        torch.cuda.synchronize()
        self._graphs[size] = graph

    def pad(self, rows: list[int]) -> list[int]:
        return rows + [0] * (self.sizes[bisect.bisect_left(self.sizes, len(rows))] - len(rows))

    def replay(self, padded_rows: Tensor) -> tuple[Tensor, Tensor]:
        """The step's logits and tokens, which the next replay overwrites."""
        size = len(padded_rows)
        self._rows[:size].copy_(padded_rows)
        self._graphs[size].replay()
        return self._logits[:size], self._token_ids[:size]
