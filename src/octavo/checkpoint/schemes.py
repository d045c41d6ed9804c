"""The quantization that a checkpoint's config declares."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from octavo import arguments
from octavo.formats import BLOCK, Scheme

_SUPPORTED = f"Octavo reads unquantized checkpoints, and quant_method 'fp8' in blocks of {BLOCK} x {BLOCK}"


@dataclass(frozen=True)
class StoredScheme:
    """For real weights the stored dtype decides what is quantized; `excluded` is needed for dummy ones."""

    scheme: Scheme
    excluded: tuple[str, ...]

    def covers(self, module: str) -> bool:
        return not any(_dotted(name) in _dotted(module) for name in self.excluded)


def declared_scheme(stored: dict[str, Any], folder: Path) -> StoredScheme | None:
    declared = stored.get("quantization_config") or (stored.get("text_config") or {}).get("quantization_config")
    if not declared:
        if (folder / "hf_quant_config.json").exists():
            raise ValueError(f"quant_method 'modelopt' (hf_quant_config.json) is not supported; {_SUPPORTED}")
        return None
    if not isinstance(declared, dict):
        raise arguments.refusal("the config's quantization_config", "a dict", declared)
    wanted = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK], "activation_scheme": "dynamic", "fmt": "e4m3"}
    given = {"activation_scheme": "dynamic", "fmt": "e4m3"} | declared
    for key, value in wanted.items():
        if given.get(key) != value:
            raise ValueError(f"{key} {given.get(key)!r} in quantization_config is not supported; {_SUPPORTED}")
    excluded = declared.get("modules_to_not_convert") or declared.get("ignored_layers") or []
    if not isinstance(excluded, list) or not all(isinstance(name, str) for name in excluded):
        raise arguments.refusal("the excluded modules of quantization_config", "a list of names", excluded)
    return StoredScheme(Scheme.FP8_BLOCK, tuple(excluded))


def _dotted(module: str) -> str:
    return f".{module}.".replace(".language_model.", ".")
