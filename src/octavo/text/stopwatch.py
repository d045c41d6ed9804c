"""The clock behind the limits on a grammar's work."""

import gc
import time

# Shorter laps always count: asking about collections would make a usual mask a fifth slower.
_LONG_SECONDS = 0.01


class Stopwatch:
    """Counts this thread's processor time, so that a busy machine refuses nothing more."""

    def __init__(self) -> None:
        self._collections = _full_collections()
        self.restart()

    def restart(self) -> None:
        self._began = time.thread_time()

    def lap(self) -> float:
        """Seconds since the last lap or restart, but 0 for the first long lap after a full garbage collection.

        That takes seconds in a process with many objects, and runs in whichever thread happens to allocate.
        """
        now = time.thread_time()
        seconds, self._began = now - self._began, now
        if seconds > _LONG_SECONDS and (collections := _full_collections()) != self._collections:
            self._collections = collections
            return 0.0
        return seconds


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])
