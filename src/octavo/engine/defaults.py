"""What a checkpoint's generation_config.json recommends."""

from dataclasses import dataclass, field
from pathlib import Path

from octavo.checkpoint.config import eos_token_ids, read_json
from octavo.sampling_params import SamplingParams

_RANDOMNESS = ("temperature", "top_p", "top_k", "min_p")


@dataclass(frozen=True)
class GenerationDefaults:
    params: SamplingParams = field(default_factory=SamplingParams)
    eos_token_ids: tuple[int, ...] = ()


def read_generation_defaults(folder: Path) -> GenerationDefaults:
    path = folder / "generation_config.json"
    if not path.is_file():
        return GenerationDefaults()
    stored = read_json(path)
    names = {name: name for name in (*_RANDOMNESS, "repetition_penalty")} | {"max_new_tokens": "max_tokens"}
    values = {ours: stored[theirs] for theirs, ours in names.items() if stored.get(theirs) is not None}
    # As in transformers, a file that says nothing about sampling means greedy decoding.
    if not stored.get("do_sample", any(name in values for name in _RANDOMNESS)):
        values["temperature"] = 0.0
    try:
        return GenerationDefaults(SamplingParams(**values), eos_token_ids(stored))
    except ValueError as error:
        raise ValueError(f"in {path}: {error}") from None
