"""The clock behind the limits on a grammar's work."""

import gc
import time

# Shorter laps always count: asking about collections would make a usual mask a fifth slower.
_LONG_SECONDS = 0.1


class Stopwatch:
    """Counts this thread's processor time, so that a busy machine refuses nothing more.

    A full garbage collection takes seconds in a process with many objects, and runs in whichever thread happens to
    allocate. So the first long lap after one counts as 0. No later lap does, or a process that collects often in
    other threads would have no limit.
    """

    def __init__(self) -> None:
        self._collections, self._excused = _full_collections(), False
        self.restart()

    def restart(self) -> None:
        self._began = time.thread_time()

    def lap(self) -> float:
        """Seconds since the last lap or restart."""
        now = time.thread_time()
        seconds, self._began = now - self._began, now
        if seconds > _LONG_SECONDS and not self._excused and _full_collections() != self._collections:
            self._excused = True
            return 0.0
        return seconds


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])
