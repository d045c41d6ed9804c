"""Low-precision LLM kernels, and a small inference engine built on them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from octavo.engine.llm import LLM
    from octavo.engine.results import CompletionOutput, RequestOutput, StreamOutput
    from octavo.sampling_params import SamplingParams

__all__ = ["LLM", "CompletionOutput", "RequestOutput", "SamplingParams", "StreamOutput"]

# Imported at first use, so that `octavo.ops` does not pay for transformers, nor `octavo --help` for torch.
_HOMES = {
    "LLM": "engine.llm",
    "CompletionOutput": "engine.results",
    "RequestOutput": "engine.results",
    "StreamOutput": "engine.results",
    "SamplingParams": "sampling_params",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'octavo' has no attribute {name!r}")
    return getattr(importlib.import_module(f"octavo.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
