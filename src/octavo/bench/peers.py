"""transformers on the same checkpoint: work to time in turns with ours, and logits to judge ours by."""

import functools
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

from octavo.bench.measurement import Measurement
from octavo.checkpoint import open_checkpoint
from octavo.engine.config import EngineConfig
from octavo.engine.startup import Loaded
from octavo.layers.batch import Batch, Rows
from octavo.models import CausalLM
from octavo.ops.checks import dtype_name
from octavo.runner.memory import allocate_pools

# The KL divergence is taken over Python's own manual: a prompt, and then tokens that take a step each.
PROMPT_TOKENS, DECODED_TOKENS = 512, 32
PAGE_SIZE = 128


def require_comparable(config: EngineConfig) -> None:
    if config.load_format == "dummy" or config.hf_overrides:
        raise ValueError("--peers runs a checkpoint as it is stored, so it takes neither dummy weights nor overrides")
    if open_checkpoint(config.model, revision=config.revision).stored_scheme is not None:
        raise ValueError("--peers needs an unquantized checkpoint; choose Octavo's format with --quantization")


class Peers:
    """On a CPU either of FP32 and BF16 may be the faster. The first of `models` is the most exact."""

    def __init__(self, loaded: Loaded) -> None:
        from transformers import AutoModelForCausalLM
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        self._loaded, self._device = loaded, loaded.model.device
        folder = open_checkpoint(loaded.config.model, revision=loaded.config.revision).folder
        dtypes = (torch.float32, torch.bfloat16) if self._device.type == "cpu" else (torch.bfloat16,)
        self.models: dict[str, Any] = {}
        for dtype in dtypes:
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, trust_remote_code=False)
            self.models[f"transformers {dtype_name(dtype)}"] = model.to(self._device)

    @torch.inference_mode()
    def accuracy(self) -> list[Measurement]:
        """Call it before the engine starts, since it allocates the model's caches. Also warms the peers up."""
        model, tokenizer = self._loaded.model, self._loaded.tokenizer
        count = min(PROMPT_TOKENS + DECODED_TOKENS, model.max_positions)
        text = torch.tensor(tokenizer.encode(topics["objects"] + topics["types"])[:count]) if tokenizer else None
        token_ids = (self._random(1, count)[0] if text is None else text).to(self._device)
        logits = {name: peer(token_ids[None]).logits[0] for name, peer in self.models.items()}
        oracle = next(iter(logits))
        exact = logits.pop(oracle).float().log_softmax(1)
        logits = {"octavo": torch.cat(list(_own_logits(model, token_ids))), **logits}
        case = f"mean KL from {oracle}, {len(token_ids)} tokens"
        return [
            Measurement("accuracy", case, name, rate=_mean_kl(exact, values), unit="nats")
            for name, values in logits.items()
        ]

    def prefill(self, length: int) -> dict[str, Callable[[], object]]:
        prompt = self._random(1, length)
        return {name: functools.partial(_first_token, model, prompt) for name, model in self.models.items()}

    def decode(self, batch: int, context: int, steps: int) -> dict[str, Callable[[], object]]:
        """Each call continues the same rows by `steps` tokens."""
        generations = {name: _Generation(model, self._random(batch, context)) for name, model in self.models.items()}
        for generation in generations.values():
            generation.advance(2)
        return {name: functools.partial(generation.advance, steps) for name, generation in generations.items()}

    def _random(self, rows: int, length: int) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.randint(self._loaded.model.vocab_size, (rows, length), generator=generator).to(self._device)


class _Generation:
    """Greedy decoding by bare forward calls, which is quicker than `generate`."""

    def __init__(self, model: Any, prompts: Tensor) -> None:
        self._model, self._token_ids, self._cache = model, prompts, None

    @torch.inference_mode()
    def advance(self, steps: int) -> list[list[int]]:
        for _ in range(steps):
            out = self._model(self._token_ids, past_key_values=self._cache, use_cache=True, logits_to_keep=1)
            self._token_ids, self._cache = out.logits.argmax(-1), out.past_key_values
        return self._token_ids.tolist()


def _first_token(model: Any, prompt: Tensor) -> None:
    _Generation(model, prompt).advance(1)


def _own_logits(model: CausalLM, token_ids: Tensor) -> Iterator[Tensor]:
    count, device = len(token_ids), model.device
    pages = -(-count // PAGE_SIZE)
    model.reserve_positions(count)
    allocate_pools(model.caches(), pages, 1, PAGE_SIZE, device)

    def integers(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    ends = range(max(1, count - DECODED_TOKENS), count + 1)
    for start, end in zip([0, *ends], ends, strict=False):
        size, table, slots = end - start, integers(*range(1, pages + 1))[None], (integers(min(start, 1)), integers(1))
        rows = Rows(slice(0, size), integers(0, size), integers(end), table, *slots, size, end)
        positions = integers(*range(start, end))
        batch = Batch(positions, positions.long() + PAGE_SIZE, rows if start else None, None if start else rows)
        yield model.head(model.final_norm(model.forward(model.embed(token_ids[start:end]), batch)))
    allocate_pools(model.caches(), 1, 0, PAGE_SIZE, torch.device("meta"))


def _mean_kl(exact: Tensor, logits: Tensor) -> float:
    return float((exact.exp() * (exact - logits.float().log_softmax(1))).sum(1).mean())
