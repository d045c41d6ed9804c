"""Counts Triton's compilations, and runs many of them at once."""

import contextvars
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any


class CompileCounter:
    """Counts the kernels that this process builds, or loads from Triton's cache on disk."""

    def __init__(self) -> None:
        from triton import knobs

        self.count = 0
        # Not `jit_post_compile_hook`: once that is set, a kernel whose constants are not JSON fails to compile.
        self._earlier_listener = knobs.compilation.listener
        knobs.compilation.listener = self

    def __call__(self, **details: Any) -> None:
        self.count += 1
        if self._earlier_listener:
            self._earlier_listener(**details)


@functools.cache
def compile_counter() -> CompileCounter:
    return CompileCounter()


def dry_run(work: Callable[[], object]) -> None:
    """Call `work` with each Triton launch replaced by a compilation in a pool of threads, and wait for those.

    The kernels' outputs stay unwritten. Launches in other threads are not affected.
    """
    import triton

    from octavo.ops.device_code import instead_of_launch

    seen = set()

    def compile_once(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> None:
        # Triton is slow to recognize a kernel that is still compiling, and every layer asks for the same ones.
        # A variant that this rough key hides compiles at its first real launch.
        key = id(kernel), grid, _traits(args), str(options)
        if key not in seen:
            seen.add(key)
            kernel.run(*args, grid=grid, warmup=True, **options)

    def compile_all() -> None:
        instead_of_launch.set(compile_once)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as threads, triton.AsyncCompileMode(threads):
            work()

    contextvars.copy_context().run(compile_all)


def _traits(argument: object) -> object:
    if isinstance(argument, tuple):
        return tuple(map(_traits, argument))
    return argument if isinstance(argument, int) else getattr(argument, "dtype", type(argument))
