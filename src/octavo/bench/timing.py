"""How kernels are timed: inside a graph, in turns, as medians."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

Call = Callable[[], object]
ROUNDS = 7
ROUND_SECONDS = 0.02
# Several times the L2 of any current card.
ROTATION_BYTES = 256 << 20


def copies_past_cache(nbytes: int, most: int = 64) -> int:
    """How many copies of an operand to rotate through, so that each is read from memory."""
    return min(most, math.ceil(ROTATION_BYTES / max(nbytes, 1)))


def time_in_turns(contenders: Mapping[str, Sequence[Call]], device: torch.device) -> dict[str, float]:
    """The median seconds per call of each contender. A contender's calls do the same work on different buffers."""
    timers = {name: _timer(calls, device) for name, calls in contenders.items()}
    # A card that is short of power is slowest just after the hungriest contender, so the order changes every round.
    order = random.Random(0)
    rounds = [{name: timers[name]() for name in order.sample(list(timers), len(timers))} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in contenders}


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written per second in a large copy: the ceiling of memory-bound kernels."""
    nbytes = (1 << 30) if device.type == "cuda" else ROTATION_BYTES
    source = torch.randint(1 << 31, (nbytes // 4,), dtype=torch.int32, device=device)
    target = torch.empty_like(source)
    if device.type != "cuda":
        return 2 * nbytes / time_in_turns({"copy": [lambda: target.copy_(source)]}, device)["copy"]
    # Not in a graph, where a copy becomes a node that can run on the slower copy engines.
    times = [gpu_seconds(lambda: target.copy_(source), 10) for _ in range(ROUNDS)]
    return 2 * nbytes / statistics.median(times)


def _timer(calls: Sequence[Call], device: torch.device) -> Callable[[], float]:
    def run_all() -> None:
        for call in calls:
            call()

    run_all()  # compiles
    if device.type != "cuda":
        return lambda: cpu_seconds(run_all) / len(calls)
    # Short calls repeat inside the graph, so that launching it does not count.
    passes = max(1, min(32 // len(calls), int(2e-3 / gpu_seconds(run_all, 1))))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(passes):
            run_all()
    replays = math.ceil(ROUND_SECONDS / gpu_seconds(graph.replay, 2))
    return lambda: gpu_seconds(graph.replay, replays) / (passes * len(calls))


def gpu_seconds(call: Call, repeats: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def cpu_seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
