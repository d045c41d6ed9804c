"""Owns everything on the device but the weights: sizes it, warms it up, runs steps on it and frees it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from octavo.log import logger, warn_once
from octavo.models import CausalLM
from octavo.runner import memory
from octavo.runner.compilation import compile_counter, dry_run
from octavo.runner.executor import PIECE_ROWS, Executor
from octavo.runner.graphs import DecodeGraphs, bucket_sizes
from octavo.runner.results import PendingStep
from octavo.runner.settings import CoreSettings
from octavo.runner.warmup import padding_plan, warm_up_calls
from octavo.scheduler.plan import Capacity, StepPlan

# For what torch's allocator does not see or cannot use: kernels' code, the graphs themselves, fragments.
UNMEASURED_BYTES = 768 << 20


class Runner:
    def __init__(
        self, model: CausalLM, settings: CoreSettings, progress: Callable[[int, int], None] | None = None
    ) -> None:
        self._model = model
        self._on_gpu = model.device.type == "cuda"
        self.compilations = 0  # while serving; the warm-up should leave none
        with self._on_device():
            self.capacity = capacity = self._size(settings)
            memory.allocate_pools(model.caches(), capacity.pages, capacity.slots, capacity.page_size, model.device)
            self.executor = Executor(model, capacity, settings.skip_unused_logits)
            if self._on_gpu:
                self._warm_up(settings, progress or (lambda done, total: None))
        logger.info(
            "the cache holds %d tokens, for up to %d requests of up to %d tokens",
            capacity.pages * capacity.page_size,
            capacity.rows,
            capacity.max_model_len,
        )

    def submit(self, plan: StepPlan) -> PendingStep:
        with self._on_device():
            if not self._on_gpu:
                return self.executor.launch(plan)
            before = compile_counter().count
            step = self.executor.launch(plan)
            self.compilations += compile_counter().count - before
            step.ended = torch.cuda.current_stream().record_event()
            return step

    def close(self) -> None:
        """Free the graphs, the rows and the pools. The weights are the model's."""
        model = self._model
        with self._on_device():
            if self._on_gpu:
                torch.cuda.synchronize()
            del self.executor
            # The model may outlive this runner, so its pools give way to ones without memory.
            memory.allocate_pools(model.caches(), 1, 0, self.capacity.page_size, torch.device("meta"))
            if self._on_gpu:
                torch.cuda.empty_cache()

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        # Both settings are per thread, and any thread may call.
        with torch.inference_mode(), torch.cuda.device(self._model.device if self._on_gpu else -1):
            yield

    def _size(self, settings: CoreSettings) -> Capacity:
        model = self._model
        wanted = memory.wanted_capacity(settings, model.max_positions, model.device)
        model.reserve_positions(wanted.max_model_len)
        costs = memory.Costs.of(model.caches(), settings.page_size)
        if settings.kv_cache_memory_bytes is not None:
            capacity = memory.fit(wanted, settings, costs, settings.kv_cache_memory_bytes)
            needed = (capacity.pages + 1) * costs.page + (capacity.slots + 1) * costs.slot
            if self._on_gpu and needed > (free := _free_bytes()):
                raise ValueError(f"kv_cache_memory_bytes asks for {needed:,} bytes, and the GPU has {free:,} free")
            return capacity
        if not self._on_gpu:
            return memory.fit(wanted, settings, costs, memory.CPU_BUDGET)

        workspace = self._workspace_bytes(wanted)
        share = int(torch.cuda.mem_get_info()[1] * settings.gpu_memory_utilization) - model.weight_bytes
        budget = min(share, _free_bytes()) - workspace - costs.page - costs.slot
        # A row has marks, biases and a graph's logits: four bytes each for every token of the vocabulary.
        return memory.fit(wanted, settings, replace(costs, row=12 * model.vocab_size), budget)

    def _workspace_bytes(self, wanted: Capacity) -> int:
        """What steps need besides weights and pools, measured on the largest ones."""
        model = self._model
        memory.allocate_pools(model.caches(), 1, 1, wanted.page_size, model.device)
        executor = Executor(model, replace(wanted, rows=1))
        peaks = []

        def measure() -> None:
            # Graphs keep their own memory, so a decode step counts beside the largest step.
            for rows, tokens in (wanted.rows, 0), (wanted.rows - 1, wanted.step_tokens - wanted.rows + 1):
                torch.cuda.reset_peak_memory_stats()
                before = torch.cuda.memory_allocated()
                executor.launch(padding_plan(wanted, rows, tokens, long=True))
                peaks.append(torch.cuda.max_memory_allocated() - before)

        dry_run(measure)
        logprobs = 12 * max(PIECE_ROWS, wanted.rows) * model.vocab_size
        return sum(peaks) * 5 // 4 + logprobs + UNMEASURED_BYTES

    def _warm_up(self, settings: CoreSettings, progress: Callable[[int, int], None]) -> None:
        model, capacity, executor = self._model, self.capacity, self.executor
        if model.backend.name == "reference":
            if not settings.enforce_eager:
                warn_once("decoding runs without CUDA graphs: backend 'reference' reads sizes on the host")
            return
        calls = warm_up_calls(executor, eager_decode=settings.enforce_eager)
        sizes = [] if settings.enforce_eager else bucket_sizes(capacity.rows)[::-1]
        total = 2 * len(calls) + len(sizes)

        def compile_all() -> None:
            for size in sizes:
                executor.launch(padding_plan(capacity, size, 0, long=True))
            for done, call in enumerate(calls):
                progress(done, total)
                call()

        dry_run(compile_all)
        if sizes:
            executor.graphs = DecodeGraphs(capacity.rows, model.vocab_size, model.device)
            for done, size in enumerate(sizes, len(calls)):
                progress(done, total)
                executor.graphs.capture(size, functools.partial(executor.decode, max_length=capacity.max_model_len))
        # These load the kernels. They come last, since a capture empties torch's cache of memory.
        for done, call in enumerate(calls, len(calls) + len(sizes)):
            progress(done, total)
            call()
        torch.cuda.synchronize()
        progress(total, total)


def _free_bytes() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]
