"""Steps made of padding that reach every kernel variant, so that nothing compiles while serving. They set no state."""

import functools
import itertools
from collections.abc import Callable

import torch

from octavo.ops import tiles
from octavo.runner.executor import PIECE_ROWS, Executor
from octavo.scheduler.plan import Capacity, Chunk, StepPlan


def padding_plan(capacity: Capacity, decoding: int, prefilling: int, *, long: bool, samples: bool = True) -> StepPlan:
    """A step of so many tokens of each phase, which stand at the start of the context or, if `long`, at its end."""
    context = capacity.max_model_len
    sizes = [min(context, prefilling - done) for done in range(0, prefilling, context)]
    return StepPlan(
        decode_rows=[0] * decoding,
        max_decode_length=context if long else 1,
        chunks=[Chunk(0, context - size if long else 0, [0] * size, 0, 0, samples) for size in sizes],
    )


def warm_up_calls(executor: Executor, eager_decode: bool) -> list[Callable[[], object]]:
    """Kernels vary with the tile for the token count, with the phases present, and with whether keys are split."""
    model, capacity = executor.model, executor.capacity
    limits = tiles.token_limits(model.backend.table(model.device))

    def counts(most: int) -> list[int]:
        powers = (1 << power for power in range(11))
        return sorted({count for count in (*limits, *powers, 3, most) if count <= most})

    plans = []
    for size in counts(capacity.step_tokens):
        # The last layer does less for a chunk that draws no token, and a decoding row shifts a chunk's alignment.
        plans.append(padding_plan(capacity, 0, size, long=False))
        plans.append(padding_plan(capacity, 0, size, long=True, samples=False))
        if size > 1:
            plans.append(padding_plan(capacity, 1, size - 1, long=True))
    for rows, long in itertools.product(counts(capacity.rows), (False, True)):
        if rows < capacity.step_tokens:
            plans.append(padding_plan(capacity, rows, 1, long=long))
        if eager_decode:
            plans.append(padding_plan(capacity, rows, 0, long=long))

    def head(rows: int) -> None:
        executor.logits(torch.zeros((rows, model.hidden_size), dtype=model.dtype, device=model.device))

    calls: list[Callable[[], object]] = [functools.partial(executor.launch, plan) for plan in plans]
    return calls + [functools.partial(head, rows) for rows in counts(PIECE_ROWS)]
