"""What the ops' references have in common."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def like_a_kernel(reference: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a reference record no gradients and ignore the caller's autocast, as the kernels do."""

    @functools.wraps(reference)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return reference(*args, **kwargs)

    return run
