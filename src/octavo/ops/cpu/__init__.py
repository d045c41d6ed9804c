"""What the CPU kernels share. Most of it imports numba, so ask `refusal` first."""

import functools
import platform
import sys


@functools.cache
def refusal() -> str | None:
    """Why no CPU kernel runs in this process, or None."""
    if sys.platform == "win32":
        return "its threads need a POSIX system"
    try:
        import numba
        from llvmlite import binding
    except Exception as error:  # beside a NumPy that it does not fit, it fails in many ways
        return f"numba cannot be imported ({error})"
    if numba.config.DISABLE_JIT:
        return "NUMBA_DISABLE_JIT is set"
    if platform.machine() == "x86_64":
        features = binding.get_host_cpu_features()
        if numba.config.CPU_NAME or not all(features.get(name) for name in ("avx2", "fma", "f16c")):
            return "it must be compiled for a processor with AVX2, FMA and F16C"
    return None
