import os

import pytest


@pytest.fixture(autouse=True)
def quick_device_functions(monkeypatch):
    """The interpreter patches the whole language at each call of a device function. Once per module and launch does."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    from triton.runtime import interpreter

    launch, patched = interpreter.GridExecutor.__call__, set()

    def launch_afresh(executor, *args, **options):
        patched.clear()
        return launch(executor, *args, **options)

    def call(function, *args, **options):
        if function.fn.__module__ not in patched:
            patched.add(function.fn.__module__)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*args, **options)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)
