"""Decode steps on a CPU replay recorded launches. Called from Python, a small model's ops take twice as long."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from octavo.log import warn_once
from octavo.runner.shapes import Shape

if TYPE_CHECKING:
    from octavo.ops.cpu.graph import Graph

# A graph keeps every layer's activations, and with more rows than this Python hardly shows.
MAX_ROWS = 8


class CpuGraphs:
    """A graph for each number of rows, recorded by the first step that has it."""

    def __init__(self) -> None:
        self._graphs: dict[Shape, tuple[Graph, Tensor]] = {}
        self._obstructed = False

    def serves(self, shape: Shape) -> bool:
        return 0 < shape.decoding <= MAX_ROWS and not self._obstructed

    def run(
        self, step: Callable[[Tensor, Shape], tuple[Tensor, ...]], packed: Tensor, shape: Shape
    ) -> tuple[Tensor, Tensor]:
        """`step(packed, shape)`: the logits, which are valid until the next call, and the tokens."""
        from octavo.ops.cpu.graph import Graph

        if shape in self._graphs:
            graph, fixed = self._graphs[shape]
            fixed.copy_(packed)
            graph.replay()
        else:
            fixed = packed.clone()
            graph = Graph(lambda: step(fixed, shape))
            if graph.obstacle is None:
                self._graphs[shape] = graph, fixed
            else:
                self._obstructed = True
                warn_once(f"decoding calls each op from Python, since this model needs torch's {graph.obstacle}")
        logits, token_ids = graph.outputs
        return logits, token_ids.clone()
