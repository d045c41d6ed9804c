"""The package's logger."""

import functools
import logging

logger = logging.getLogger("octavo")


@functools.lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    """Say why a slower or less exact path is taken, without repeating it at every call."""
    logger.warning("%s", message)
