"""Turns Python functions into native ones, through numba's cache on disk."""

import functools
import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.codegen import get_host_cpu_features

from octavo.log import logger, warn_once

# Sums may be reordered, so that they vectorize. NaN and infinity keep their meaning.
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}

device_function = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


def has_feature(name: str) -> bool:
    """Whether numba compiles for this extension of the instruction set. It caches each set of them apart."""
    chosen = numba.config.CPU_FEATURES
    return f"+{name}" in (get_host_cpu_features() if chosen is None else chosen).split(",")


def compile_function(function: Callable[..., Any], arguments: int) -> Any:
    """A C function of 64-bit integers. The values in its closure are constants, and each set is cached apart."""
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    # numba names cache files after the function, and notices changes to the function's own file alone.
    function.__qualname__ = "_".join([function.__name__, *(str(int(value)) for value in constants), _shared_digest()])
    signature = numba.int64(*[numba.int64] * arguments)
    try:
        compiled = numba.cfunc(signature, cache=True, **_OPTIONS)(function)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        compiled = numba.cfunc(signature, **_OPTIONS)(function)
        flaw = "cannot be written" if isinstance(error, OSError | RuntimeError) else "is damaged"
        warn_once(f"CPU kernels compile at every start, since their cache {flaw}; set NUMBA_CACHE_DIR to a new folder")
    if not compiled.cache_hits:
        _announce_compilation()
    return compiled


@functools.cache
def _announce_compilation() -> None:
    logger.info("compiling CPU kernels, which takes some seconds; later runs load them from disk")


@functools.cache
def _shared_digest() -> str:
    """Of every file from which a kernel may take a function or a constant."""
    package = Path(__file__).parents[2]
    names = [str(path.relative_to(package)) for part in ("formats", "ops") for path in (package / part).rglob("*.py")]
    for_cpu = (name for name in sorted(names) if "hopper" not in name and "portable" not in name)
    sources = b"".join((package / name).read_bytes() for name in for_cpu)
    return hashlib.sha256(sources).hexdigest()[:8]
