"""Decode steps on a CPU replay recorded launches. Called from Python, a small model's ops take twice as long."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from octavo.layers.batch import Batch
from octavo.log import warn_once

if TYPE_CHECKING:
    from octavo.ops.cpu.graph import Graph

# A graph keeps every layer's activations, and with more rows than this Python hardly shows.
MAX_ROWS = 8
_ROW_TENSORS = "query_starts", "lengths", "page_table", "read_slots", "write_slots"


class CpuGraphs:
    """A graph for each number of rows, recorded by the first step that has it."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, tuple[Graph, list[Tensor]]] = {}
        self._addresses: list[int] = []
        self._obstructed = False

    def serves(self, batch: Batch) -> bool:
        decoding = batch.prefill is None and batch.decode is not None and batch.decode.max_query_len == 1
        return decoding and 0 < len(batch.positions) <= MAX_ROWS and not self._obstructed

    def run(
        self,
        layers: Callable[[Tensor, Batch], tuple[Tensor, ...]],
        embeddings: Tensor,
        batch: Batch,
        pools: Sequence[Tensor],
    ) -> tuple[Tensor, ...]:
        """`layers(embeddings, batch)`, valid until the next call. `pools` are what they read that can be replaced."""
        from octavo.ops.cpu.graph import Graph

        assert batch.decode is not None
        addresses = [part for pool in pools for part in (pool.data_ptr(), *pool.shape)]
        if addresses != self._addresses:
            self._graphs, self._addresses = {}, addresses
        inputs = [embeddings, batch.positions, batch.cache_locations]
        inputs += [getattr(batch.decode, name) for name in _ROW_TENSORS]
        key = tuple((x.shape, x.dtype) for x in inputs)
        if key in self._graphs:
            graph, fixed = self._graphs[key]
            for target, source in zip(fixed, inputs, strict=True):
                target.data.copy_(source)
            graph.replay()
            return graph.outputs

        fixed = [x.new_empty(x.shape).copy_(x) for x in inputs]
        rows = dataclasses.replace(batch.decode, **dict(zip(_ROW_TENSORS, fixed[3:], strict=True)))  # type: ignore[arg-type]
        graph = Graph(lambda: layers(fixed[0], Batch(fixed[1], fixed[2], rows, None)))
        if graph.obstacle is None:
            self._graphs[key] = graph, fixed
        else:
            self._obstructed = True
            warn_once(f"decoding calls each op from Python, since this model's shapes need torch's {graph.obstacle}")
        return graph.outputs
