"""Keeps the caller's torch settings out of the engine."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def torch_defaults() -> Iterator[None]:
    """Autocast would change the precision unseen, and a default device would move the host's buffers."""
    with contextlib.ExitStack() as stack:
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device().type != "cpu":  # only then: this context slows every call of torch
            stack.enter_context(torch.device("cpu"))
        yield
