"""Counts Triton's compilations, and runs many of them at once."""

import contextvars
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any


class CompileCounter:
    """Counts the kernels that this process builds, or loads from Triton's cache on disk."""

    def __init__(self) -> None:
        from triton import knobs

        self.count = 0
        self._earlier_hook = knobs.runtime.jit_post_compile_hook
        knobs.runtime.jit_post_compile_hook = self

    def __call__(self, **details: Any) -> Any:
        self.count += 1
        return self._earlier_hook(**details) if self._earlier_hook else None


@functools.cache
def compile_counter() -> CompileCounter:
    return CompileCounter()


_dry = contextvars.ContextVar("dry", default=False)
_patching = threading.Lock()


def dry_run(work: Callable[[], object]) -> None:
    """Call `work` with each Triton launch replaced by a compilation in a pool of threads, and wait for those.

    The kernels' outputs stay unwritten. Launches in other threads are not affected.
    """
    import triton

    def compile_all() -> None:
        _dry.set(True)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as threads, triton.AsyncCompileMode(threads):
            work()

    with _patching:
        run = triton.JITFunction.run

        # Triton compiles in the background only for launches marked as warm-up, and has no switch that marks them.
        def run_or_compile(kernel: Any, *args: Any, warmup: bool, **options: Any) -> Any:
            return run(kernel, *args, warmup=warmup or _dry.get(), **options)

        triton.JITFunction.run = run_or_compile
        try:
            contextvars.copy_context().run(compile_all)
        finally:
            triton.JITFunction.run = run
