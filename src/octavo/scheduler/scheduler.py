"""Continuous batching under one token budget per step.

Plans are made before earlier results are known, so they reserve upper bounds. A request gives back its row, pages and
slot only when the last step that names them has retired.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field

from octavo.scheduler.plan import Admission, Capacity, Chunk, StepPlan, StepResult
from octavo.scheduler.pool import Pool
from octavo.scheduler.request import Request, Update


@dataclass(slots=True)
class Counters:
    steps: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    logit_rows: int = 0
    preemptions: int = 0


@dataclass(slots=True)
class _Step:
    """A plan, and the requests that its results belong to."""

    plan: StepPlan = field(default_factory=StepPlan)
    drawing: list[Request] = field(default_factory=list)
    prefilling: list[Request] = field(default_factory=list)


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.counters = Counters()
        self._requests: dict[int, Request] = {}  # those that have not ended, oldest first
        self.restart()

    def restart(self) -> None:
        """Forget the steps in flight and queue every request again, from the tokens that it has."""
        self.rows = Pool(self.capacity.rows)
        self.pages = Pool(self.capacity.pages)
        self.slots = Pool(self.capacity.slots)
        self.waiting = OrderedDict(self._requests)
        self.running: dict[int, Request] = {}  # by row, oldest first
        self._in_flight: deque[_Step] = deque()
        for request in self.waiting.values():
            request.row, request.slot, request.pages, request.steps_in_flight = 0, 0, [], 0

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._in_flight)

    def add(self, request: Request) -> None:
        if request.id in self._requests:
            raise ValueError(f"request {request.id} has already been added")
        if not 0 < request.prompt_length < request.max_length <= self.capacity.max_model_len:
            raise ValueError(
                f"a request needs at least 1 prompt token and 1 new token, and at most {self.capacity.max_model_len}"
                f" in all, not {request.prompt_length} and {request.max_length - request.prompt_length}"
            )
        self._requests[request.id] = self.waiting[request.id] = request

    def abort(self, request_id: int) -> None:
        """End a request without an update. One that has already ended is ignored."""
        if request := self._requests.get(request_id):
            self._end(request)

    def abort_all(self) -> None:
        """End every request and forget the steps in flight."""
        self._requests.clear()
        self.restart()

    def plan(self) -> StepPlan | None:
        """The next step, or None if there is nothing to run until a step in flight retires."""
        decoding = self._decoding()
        while (growing := self._growing(decoding)) and len(growing) > self.pages.free:
            # A step in flight may free pages, and a victim must know all its tokens to resume from them.
            if self._in_flight:
                return None
            self._preempt(next(reversed(self.running.values())))
            decoding = self._decoding()

        step = _Step()
        for request in growing:
            self._add_page(request, step.plan)
        self._plan_decode(decoding, step)
        self._plan_prefill(self.capacity.step_tokens - len(decoding), step)
        if not (decoding or step.prefilling):
            return None
        step.plan.top_logprobs = {
            index: request.params.logprobs
            for index, request in enumerate(step.drawing)
            if request.params.logprobs is not None
        }
        self._in_flight.append(step)
        self.counters.steps += 1
        return step.plan

    def retire(self, result: StepResult) -> list[Update]:
        """Settle the oldest step in flight."""
        step = self._in_flight.popleft()
        self.counters.logit_rows += result.logit_rows
        for request, logprobs in zip(step.prefilling, result.prompt_logprobs, strict=True):
            if request.prompt_logprobs is not None:
                request.prompt_logprobs += logprobs

        updates = []
        for index, (request, token_id) in enumerate(zip(step.drawing, result.token_ids, strict=True)):
            if request.ended:
                continue
            if len(request.token_ids) == request.prompt_length:
                self.counters.prompt_tokens += request.prompt_length
            request.token_ids.append(token_id)
            reason = request.finish_reason()
            drawn = [result.logprobs[index]] if index in result.logprobs else None
            updates.append(Update(request.id, [token_id], drawn, request.prompt_logprobs, reason))
            request.prompt_logprobs = None
            if reason:
                self._end(request)
        self.counters.generated_tokens += len(updates)

        for request in step.drawing[: len(step.plan.decode_rows)] + step.prefilling:
            request.steps_in_flight -= 1
            if request.ended and not request.steps_in_flight:
                self._release(request)
        return updates

    def _decoding(self) -> list[Request]:
        """The rows past their prefill whose last token has not been planned yet."""
        return [
            request
            for request in self.running.values()
            if request.prefill_length <= request.planned < request.max_length - 1 and not request.ended
        ]

    def _growing(self, decoding: list[Request]) -> list[Request]:
        page_size = self.capacity.page_size
        return [request for request in decoding if request.planned >= len(request.pages) * page_size]

    def _plan_decode(self, decoding: list[Request], step: _Step) -> None:
        for request in decoding:
            request.planned += 1
            request.steps_in_flight += 1
        step.drawing += decoding
        step.plan.decode_rows = [request.row for request in decoding]
        step.plan.max_decode_length = max((request.planned for request in decoding), default=0)

    def _plan_prefill(self, budget: int, step: _Step) -> None:
        for request in self.running.values():
            if budget and request.planned < request.prefill_length and not request.ended:
                budget -= self._plan_chunk(request, budget, step)
        while budget and (admitted := self._admit(step.plan)):
            budget -= self._plan_chunk(admitted, budget, step)

    def _plan_chunk(self, request: Request, budget: int, step: _Step) -> int:
        start, end = request.planned, min(request.planned + budget, request.prefill_length)
        chunk = Chunk(
            request.row,
            start,
            request.token_ids[start:end],
            read_slot=request.slot if start else 0,
            write_slot=request.slot,
            samples=end == request.prefill_length,
        )
        if request.prompt_logprobs is not None:
            chunk.scored_token_ids = request.token_ids[start + 1 : end + 1]
            chunk.scored_top = request.params.prompt_logprobs or 0
        request.planned = end
        request.steps_in_flight += 1
        step.plan.chunks.append(chunk)
        step.prefilling.append(request)
        if chunk.samples:
            step.drawing.append(request)
        return end - start

    def _admit(self, plan: StepPlan) -> Request | None:
        """Start the oldest waiting request. It takes its whole prompt's pages, so a prefill never stalls halfway."""
        if not (self.waiting and self.rows.free) or (self.slots.size and not self.slots.free):
            return None
        request = next(iter(self.waiting.values()))
        pages = -(-len(request.token_ids) // self.capacity.page_size)
        if pages > self.pages.free:
            return None
        del self.waiting[request.id]
        request.row = self.rows.take()
        request.slot = self.slots.take() if self.slots.size else 0
        request.planned, request.prefill_length = 0, len(request.token_ids)
        if request.params.prompt_logprobs is not None and request.prefill_length == request.prompt_length:
            request.prompt_logprobs = [None]
        for _ in range(pages):
            self._add_page(request, plan)
        self.running[request.row] = request
        plan.admissions.append(
            Admission(
                request.row,
                request.slot,
                request.token_ids.copy(),
                request.prompt_length,
                request.max_length,
                request.params,
                request.seed,
                request.stop_token_ids,
            )
        )
        return request

    def _add_page(self, request: Request, plan: StepPlan) -> None:
        page = self.pages.take()
        plan.new_pages.append((request.row, len(request.pages), page))
        request.pages.append(page)

    def _preempt(self, request: Request) -> None:
        self._release(request)
        self.waiting[request.id] = request
        self.waiting.move_to_end(request.id, last=False)
        self.counters.preemptions += 1

    def _end(self, request: Request) -> None:
        del self._requests[request.id]
        request.ended = True
        if not request.row:
            del self.waiting[request.id]
        elif not request.steps_in_flight:
            self._release(request)

    def _release(self, request: Request) -> None:
        del self.running[request.row]
        self.rows.give_back(request.row)
        self.pages.give_back(*request.pages)
        if request.slot:
            self.slots.give_back(request.slot)
        request.row, request.slot, request.pages = 0, 0, []
