"""transformers on the same checkpoint: work to time in turns with ours, and logits to judge ours by."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

from octavo.bench.measurement import Measurement
from octavo.checkpoint import Checkpoint, open_checkpoint
from octavo.engine.config import EngineConfig
from octavo.engine.startup import Loaded
from octavo.layers.batch import Batch, Rows
from octavo.log import logger
from octavo.models import CausalLM
from octavo.ops.checks import dtype_name
from octavo.runner.memory import allocate_pools

# The KL divergence is taken over Python's own manual: a prompt, and then tokens that take a step each.
PROMPT_TOKENS, DECODED_TOKENS = 512, 32
PAGE_SIZE = 128
# The least that both sides' caches and activations can do with.
WORKING_BYTES = 2 << 30

Work = Callable[[], object]


def require_comparable(config: EngineConfig) -> None:
    checkpoint = _open(config)
    if checkpoint.stored_scheme is not None and not checkpoint.dummy:
        raise ValueError("--peers needs an unquantized checkpoint; choose Octavo's format with --quantization")


class Peers:
    """On a CPU either of FP32 and BF16 may be the faster. The first of `models` is the most exact."""

    def __init__(self, loaded: Loaded) -> None:
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        self._loaded, self._device = loaded, loaded.model.device
        self._checkpoint, self._on_gpu = _open(loaded.config), self._device.type == "cuda"
        if self._on_gpu:
            _require_room(self._checkpoint, _free_bytes(self._device))
        self.models: dict[str, Any] = {}
        for dtype in (torch.bfloat16,) if self._on_gpu else (torch.float32, torch.bfloat16):
            model = build_peer(self._checkpoint, dtype, self._device)
            self.models[peer_name(model)] = model
        # The engine takes what is free when it starts, so half is held back for the peer's activations and caches.
        held_back = _free_bytes(self._device) // 2 if self._on_gpu else 0
        self._held_back: Tensor | None = torch.empty(held_back, dtype=torch.uint8, device=self._device)

    @torch.inference_mode()
    def accuracy(self) -> list[Measurement]:
        """Call it before the engine starts, since it allocates the model's caches. Also warms the peers up."""
        model, tokenizer = self._loaded.model, self._loaded.tokenizer
        count = min(PROMPT_TOKENS + DECODED_TOKENS, model.max_positions)
        text = torch.tensor(tokenizer.encode(topics["objects"] + topics["types"])[:count]) if tokenizer else None
        token_ids = (self._random(1, count)[0] if text is None else text).to(self._device)
        logits = {name: peer(token_ids[None]).logits[0] for name, peer in self.models.items()}
        if self._checkpoint.dummy:
            logger.info("the logits are not compared: with dummy weights, transformers draws its own")
            return []
        oracle = next(iter(logits))
        exact = logits.pop(oracle).float().log_softmax(1)
        logits = {"octavo": torch.cat(list(_own_logits(model, token_ids))), **logits}
        case = f"mean KL from {oracle}, {len(token_ids)} tokens"
        return [
            Measurement("accuracy", case, name, rate=_mean_kl(exact, values), unit="nats")
            for name, values in logits.items()
        ]

    def prefill(self, length: int) -> dict[str, Work]:
        def prepare(model: Any) -> Work:
            work = functools.partial(first_token, model, self._random(1, length))
            if self._on_gpu:  # kernels are compiled and chosen for each new length
                work()
            return work

        return self._prepared(f"prefill of {length}", prepare)

    def decode(self, batch: int, context: int, steps: int) -> dict[str, Work]:
        """Each call continues the same rows by `steps` tokens."""

        def prepare(model: Any) -> Work:
            generation = _Generation(model, self._random(batch, context))
            generation.advance(2)
            return functools.partial(generation.advance, steps)

        return self._prepared(f"decode of {batch} x {context}", prepare)

    def _prepared(self, case: str, prepare: Callable[[Any], Work]) -> dict[str, Work]:
        self._held_back, works = None, {}
        for name, model in self.models.items():
            try:
                works[name] = prepare(model)
            except torch.OutOfMemoryError:
                logger.warning("%s is left out of the %s: it runs out of memory", name, case)
        return works

    def _random(self, rows: int, length: int) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.randint(self._loaded.model.vocab_size, (rows, length), generator=generator).to(self._device)


class _Generation:
    """Greedy decoding by bare forward calls, which is quicker than `generate`."""

    def __init__(self, model: Any, prompts: Tensor) -> None:
        self._model, self._token_ids, self._cache = model, prompts, None
        # transformers has renamed the argument and the output. An older release takes `cache` too, and ignores it.
        self._cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    @torch.inference_mode()
    def advance(self, steps: int) -> list[list[int]]:
        for _ in range(steps):
            out = self._model(self._token_ids, use_cache=True, logits_to_keep=1, **{self._cache_name: self._cache})
            self._token_ids, self._cache = out.logits.argmax(-1), out[self._cache_name]
        return self._token_ids.tolist()


def _open(config: EngineConfig) -> Checkpoint:
    return open_checkpoint(
        config.model, revision=config.revision, hf_overrides=config.hf_overrides, load_format=config.load_format
    )


def build_peer(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> Any:
    from transformers import AutoModelForCausalLM

    if checkpoint.gguf:
        raise ValueError("the comparison with transformers needs a safetensors checkpoint, not a GGUF file")
    config, options = copy.deepcopy(checkpoint.config), {"dtype": dtype, "trust_remote_code": False}
    if checkpoint.dummy or device.type == "meta":
        with device:  # a GPU draws billions of weights in a second, and a CPU in minutes
            return AutoModelForCausalLM.from_config(config, **options).eval()
    return AutoModelForCausalLM.from_pretrained(checkpoint.folder, config=config, **options).to(device)


def peer_name(model: Any) -> str:
    name = f"transformers {dtype_name(model.dtype)}"
    if model.device.type == "cuda" and "linear_attention" in (getattr(model.config, "layer_types", None) or ()):
        # transformers has imported it by now if it could. Without it, its GDN is ten times slower.
        name += " with FLA" if "fla.ops.gated_delta_rule" in sys.modules else " without FLA"
    return name


def _require_room(checkpoint: Checkpoint, free: int) -> None:
    weights = build_peer(checkpoint, torch.bfloat16, torch.device("meta")).get_memory_footprint()
    if weights + WORKING_BYTES > free:
        raise ValueError(
            f"--peers needs {weights / 1e9:.1f} GB for transformers' weights and {WORKING_BYTES / 1e9:.1f} GB to work"
            f" in, and the GPU has {free / 1e9:.1f} GB free beside Octavo's; compare fewer layers, as with"
            """ --load-format dummy --hf-overrides '{"num_hidden_layers": 8}'"""
        )


def _free_bytes(device: torch.device) -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def first_token(model: Any, prompt: Tensor) -> None:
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
