"""Keeps Ctrl-C out of the middle of a step, where it could lose tokens that belong to other callers."""

import contextlib
import signal
import threading
from collections.abc import Iterator

# Python handlers of these commonly raise: Ctrl-C, a polite kill and a timeout.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)]


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[None]:
    """Signals that arrive inside the block are handled when it ends."""
    if threading.current_thread() is not threading.main_thread():  # where alone Python runs handlers
        yield
        return
    handlers = {number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))}
    arrived: list[int] = []
    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: arrived.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in arrived:
            handlers[number](number, None)
