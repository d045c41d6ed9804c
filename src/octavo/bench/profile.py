"""Ranks the kernels of some work by the time that they take, from torch's profiler."""

import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from octavo.bench.measurement import Measurement
from octavo.log import logger

ROWS = 30
NAME_LENGTH = 80
_CATEGORIES = {"cuda": ("kernel", "gpu_memcpy", "gpu_memset"), "cpu": ("cpu_op",)}


def profile(suite: str, work: Callable[[], object], passes: int, device: torch.device) -> Iterator[Measurement]:
    """`work` makes `passes` equal passes, and the times are those of one. On a CPU, torch's ops stand for kernels."""
    on_gpu = device.type == "cuda"
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        work()
        if on_gpu:
            torch.cuda.synchronize(device)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        trace = json.loads(path.read_text(encoding="utf-8", errors="replace"), strict=False)["traceEvents"]
    if events := [event for event in trace if event.get("cat") in _CATEGORIES[device.type]]:
        yield from rank(suite, events, passes)
    else:
        logger.warning("the profiler recorded no kernels for the %s", suite)


def rank(suite: str, events: Sequence[Mapping[str, Any]], passes: int) -> Iterator[Measurement]:
    """Events have a start `ts` and a duration `dur` in µs. The rows add up to the time from the first to the last.

    Under dependent launch a kernel starts early and waits, so it is charged only from where its predecessor ends.
    """
    spent: defaultdict[str, float] = defaultdict(float)
    calls: Counter[str] = Counter()
    ordered = sorted(events, key=lambda event: (event["ts"], -event["dur"]))
    frontier, idle = ordered[0]["ts"], 0.0
    for event in ordered:
        start, end = event["ts"], event["ts"] + event["dur"]
        if end <= frontier:  # inside another op
            continue
        # One kernel serves many shapes, which their grids tell apart.
        name = f"{event['name'][:NAME_LENGTH]} {event.get('args', {}).get('grid', '')}".strip()
        spent[name] += end - max(start, frontier)
        calls[name] += 1
        idle += max(0, start - frontier)
        frontier = end
    ranked = sorted(spent, key=lambda name: -spent[name])
    rows = {f"{calls[name] / passes:g} x {name}": spent[name] for name in ranked[:ROWS]}
    if rest := ranked[ROWS:]:
        rows[f"{sum(calls[name] for name in rest) / passes:g} x others"] = sum(spent[name] for name in rest)
    rows["idle between kernels"] = idle
    total = frontier - ordered[0]["ts"]
    for case, microseconds in {**rows, "total": total}.items():
        yield Measurement(suite, case, "octavo", microseconds / passes / 1e6, 100 * microseconds / total, "%")
