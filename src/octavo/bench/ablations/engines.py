"""Engines that differ in a switch, on as few loads of the weights as the switches allow, and their clocks."""

import contextlib
import gc
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from octavo.bench.ablations.sizes import Load
from octavo.engine.config import EngineConfig
from octavo.engine.startup import Engine, Loaded, load, start
from octavo.layers.attention import Attention
from octavo.layers.gdn import Gdn
from octavo.sampling_params import SamplingParams

# A timing this long is steady enough to need no repeat.
ENOUGH_SECONDS = 3.0


class Engines:
    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self._loaded: Loaded | None = None

    def loaded(self, **changes: Any) -> Loaded:
        """The model under `changes` to the config. An earlier result must not be kept: its weights may have to go."""
        config = replace(self.config, **changes)
        if self._loaded is None or _baked_in(self._loaded.config) != _baked_in(config):
            self._loaded = None
            gc.collect()
            self._loaded = load(config)
        for layer in self._loaded.model.layers:
            if isinstance(layer.mixer, Gdn):
                layer.mixer.pack = config.pack_projections
            if isinstance(layer.mixer, Attention) and config.kv_cache_dtype == "fp8":
                layer.mixer.query_quantization = config.query_quantization  # type: ignore[assignment]
        return replace(self._loaded, config=config)

    @contextlib.contextmanager
    def running(self, loads: Sequence[Load], **changes: Any) -> Iterator[Engine]:
        """An engine just large enough for `loads`, which keeps its warm-up short."""
        longest, most = max(load.prompt + load.output for load in loads), max(load.requests for load in loads)
        engine = start(self.loaded(max_model_len=longest, max_num_seqs=most, **changes))
        with contextlib.closing(engine.service):
            room = engine.capacity
            for requests, prompt, output in loads:
                if requests > room.rows or requests * math.ceil((prompt + output) / room.page_size) > room.pages:
                    raise ValueError(
                        f"{requests} requests of {prompt + output} tokens do not run at once: there is room for"
                        f" {room.rows} requests and {room.pages * room.page_size} tokens"
                    )
            yield engine


def total_seconds(engine: Engine, load: Load) -> float:
    """From submitting the requests until the last token is on the host."""
    return _arrivals(engine, load)[-1]


def token_seconds(engine: Engine, load: Load) -> float:
    """Between two tokens of the last request, which starts when all the others decode."""
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(_arrivals(engine, load)))


def medians(clocks: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, float]:
    """The clocks take turns."""
    rounds, began = [], time.perf_counter()
    for _ in range(repeats):
        rounds.append({name: clock() for name, clock in clocks.items()})
        if time.perf_counter() - began > ENOUGH_SECONDS * len(clocks):
            break
    return {name: statistics.median(seconds[name] for seconds in rounds) for name in clocks}


def _arrivals(engine: Engine, load: Load) -> list[float]:
    """The seconds from submission to each token of the request that ends last."""
    draw, vocabulary = random.Random(0), range(engine.builder.vocab_size)
    params = SamplingParams(temperature=0, max_tokens=load.output, ignore_eos=True)
    prompts = [{"prompt_token_ids": draw.choices(vocabulary, k=load.prompt)} for _ in range(load.requests)]
    requests = [engine.builder.from_prompt(prompt, params) for prompt in prompts]
    began = time.perf_counter()
    events = [(event.position, time.perf_counter() - began) for event in engine.service.run(requests)]
    return [seconds for position, seconds in events if position == events[-1][0]]


def _baked_in(config: EngineConfig) -> tuple[object, ...]:
    return config.kv_cache_dtype, config.tuned_tiles
