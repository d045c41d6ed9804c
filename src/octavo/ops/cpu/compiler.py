"""Turns Python functions into native ones, through numba's cache on disk."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from octavo.log import logger, warn_once

# Sums may be reordered, so that they vectorize. NaN and infinity keep their meaning.
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}

device_function = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


def compile_function(function: Callable[..., Any], arguments: int) -> Any:
    """A C function of 64-bit integers. The values in its closure are constants, and each set is cached apart."""
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    # numba names cache files after the function, and notices changes to the function's own file alone.
    function.__qualname__ = "_".join([function.__name__, *(str(int(value)) for value in constants), _shared_digest()])
    signature = numba.int64(*[numba.int64] * arguments)
    try:
        compiled = numba.cfunc(signature, cache=True, **_OPTIONS)(function)
    except (OSError, RuntimeError):
        compiled = numba.cfunc(signature, **_OPTIONS)(function)
        warn_once("the CPU kernels compile at every start; set NUMBA_CACHE_DIR to a folder that can be written")
    if not compiled.cache_hits:
        _announce_compilation()
    return compiled


@functools.cache
def _announce_compilation() -> None:
    logger.info("compiling CPU kernels, which takes some seconds; later runs load them from disk")


@functools.cache
def _shared_digest() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:8]
