"""Decides whether a candidate beats the shipped tile. There are hundreds of races, so each is short."""

import math
import statistics
from collections.abc import Callable, Sequence

import torch

from octavo.bench.timing import Call, cpu_seconds, gpu_seconds

Timer = Callable[[], float]
ROUND_SECONDS = 0.002
LEAST_CALLS = 8  # in a graph, so that launching it does not count
HEAT_ROUNDS, FINAL_ROUNDS = 3, 9
# Two timings of one kernel in turns differ by about half of this.
NOISE = 0.02


def timer(calls: Sequence[Call], device: torch.device) -> Timer:
    """A function that gives the seconds per call. The calls' kernels must have run before."""
    if device.type != "cuda":
        return lambda: cpu_seconds(calls[0])
    passes = 1 if gpu_seconds(calls[0], 1) > ROUND_SECONDS / 2 else math.ceil(LEAST_CALLS / len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in [*calls] * passes:
            call()
    graph.replay()  # sends the graph to the device
    replays = math.ceil(ROUND_SECONDS / gpu_seconds(graph.replay, 1))
    return lambda: gpu_seconds(graph.replay, replays) / (passes * len(calls))


def race(contenders: Sequence[Sequence[Timer]]) -> tuple[int, list[float], list[float]]:
    """The winner's index, and the seconds per case of contender 0, the shipped tile, and of the winner.

    A contender has a timer per case. The best of many noisy timings flatters, so the fastest meets the shipped tile
    again. It must then gain more than the noise, lead in all rounds but one, and lose no case.
    """
    heats = [_medians(rounds) for rounds in _in_turns(contenders, HEAT_ROUNDS)]
    harmless = [index for index, seconds in enumerate(heats) if _loses_no_case(seconds, heats[0])]
    best = min(harmless, key=lambda index: statistics.geometric_mean(heats[index]))
    if _gain(heats[best], heats[0]) > 1 + NOISE:
        shipped, challenger = _in_turns([contenders[0], contenders[best]], FINAL_ROUNDS)
        gains = sorted(map(_gain, challenger, shipped))
        before, after = _medians(shipped), _medians(challenger)
        if statistics.median(gains) > 1 + NOISE and gains[1] > 1 and _loses_no_case(after, before):
            return best, before, after
    return 0, heats[0], heats[0]


def _in_turns(contenders: Sequence[Sequence[Timer]], rounds: int) -> list[list[list[float]]]:
    """Seconds by contender, round and case. The order alternates, since a card slows as it heats."""
    seconds: list[list[list[float]]] = [[] for _ in contenders]
    for turn in range(rounds):
        for index in range(len(contenders))[:: -1 if turn % 2 else 1]:
            seconds[index].append([case() for case in contenders[index]])
    return seconds


def _medians(rounds: Sequence[Sequence[float]]) -> list[float]:
    return [statistics.median(case) for case in zip(*rounds, strict=True)]


def _gain(seconds: Sequence[float], shipped: Sequence[float]) -> float:
    return statistics.geometric_mean(shipped) / statistics.geometric_mean(seconds)


def _loses_no_case(seconds: Sequence[float], shipped: Sequence[float]) -> bool:
    return all(ours <= theirs * (1 + NOISE) for ours, theirs in zip(seconds, shipped, strict=True))
