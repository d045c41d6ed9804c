"""The clock behind the limits on a grammar's work."""

import gc
import time


class Stopwatch:
    """Counts this thread's processor time, so that a busy machine refuses nothing more."""

    def __init__(self) -> None:
        self._restart()

    def lap(self) -> float:
        """Seconds since the last lap, or 0 if a full garbage collection fell into it.

        That takes seconds in a process with many objects, and runs in whichever thread happens to allocate.
        """
        seconds = time.thread_time() - self._began
        if _full_collections() != self._collections:
            seconds = 0.0
        self._restart()
        return seconds

    def _restart(self) -> None:
        # Counted before the clock is read here, and after it in `lap`, so that no timed collection is missed.
        self._collections = _full_collections()
        self._began = time.thread_time()


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])
