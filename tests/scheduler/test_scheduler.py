"""The scheduler against a model of the device, whose pages and slots hold the tokens that were written to them."""

import random
import zlib
from collections import deque

import pytest

from octavo.sampling_params import SamplingParams
from octavo.scheduler.plan import Capacity, Logprob, StepResult
from octavo.scheduler.request import Request
from octavo.scheduler.scheduler import Scheduler

STOP = 0


def next_token(context):
    return zlib.crc32(bytes(context)) % 24


def make_request(request_id, prompt, max_tokens, **settings):
    params = SamplingParams(**settings)
    return Request(request_id, list(prompt), len(prompt), len(prompt) + max_tokens, params, 0, frozenset([STOP]))


def completion(prompt, max_tokens):
    tokens = []
    while len(tokens) < max_tokens and STOP not in tokens:
        tokens.append(next_token(prompt + tokens))
    return tokens


class ModelDevice:
    """Draws from what it reads back from its pages, so one that was shared or lost changes the answer."""

    def __init__(self, capacity):
        self.capacity = capacity
        self.rows, self.tables, self.memory, self.slots = {}, {}, {}, {}

    def run(self, plan):
        rows = plan.decode_rows + [chunk.row for chunk in plan.chunks]
        assert len(set(rows)) == len(rows) > 0
        assert len(plan.decode_rows) + sum(len(chunk.token_ids) for chunk in plan.chunks) <= self.capacity.step_tokens
        for admission in plan.admissions:
            self.rows[admission.row] = {"admission": admission, "length": len(admission.token_ids), "done": False}
            self.tables[admission.row] = {}
        for row, index, page in plan.new_pages:
            assert 1 <= page <= self.capacity.pages
            self.tables[row][index] = page
        drawn = [self.decode(row, plan) for row in plan.decode_rows]
        for chunk in plan.chunks:
            context = self.write(chunk.row, chunk.start, chunk.token_ids, chunk.read_slot, chunk.write_slot)
            if chunk.samples:
                drawn.append(self.draw(chunk.row, context))
        logprobs = {index: {drawn[index]: Logprob(0, 1)} for index in plan.top_logprobs}
        scored = [[{token: Logprob(0, 1)} for token in chunk.scored_token_ids] for chunk in plan.chunks]
        return StepResult(drawn, logprobs, scored, len(drawn))

    def decode(self, row, plan):
        state = self.rows[row]
        assert state["length"] < state["admission"].max_length, "a step was launched beyond max_tokens"
        if state["done"]:
            return -1
        assert state["length"] <= plan.max_decode_length
        slot = state["admission"].slot
        return self.draw(row, self.write(row, state["length"] - 1, [state["last"]], slot, slot))

    def write(self, row, start, tokens, read_slot, write_slot):
        size = self.capacity.page_size
        places = [(self.tables[row][position // size], position % size) for position in range(start + len(tokens))]
        self.memory.update(zip(places[start:], tokens, strict=True))
        context = [self.memory[place] for place in places]
        if self.capacity.slots:
            assert 1 <= write_slot <= self.capacity.slots
            self.slots[write_slot] = (self.slots[read_slot] if read_slot else []) + tokens
            assert self.slots[write_slot] == context
        return context

    def draw(self, row, context):
        state = self.rows[row]
        assert len(context) == state["length"]
        token = next_token(context)
        state.update(length=len(context) + 1, last=token, done=token == STOP)
        return token


def check_holdings(scheduler, in_flight):
    running = list(scheduler.running.values())
    pages, slots = [page for request in running for page in request.pages], [r.slot for r in running if r.slot]
    assert len(set(pages)) == len(pages) == scheduler.pages.in_use
    assert len(set(slots)) == len(slots) == scheduler.slots.in_use
    assert len(running) == scheduler.rows.in_use
    for plan, owners in in_flight:
        for row in plan.decode_rows + [chunk.row for chunk in plan.chunks]:
            assert scheduler.running[row] is owners[row], "a row was given up while a step in flight names it"


def simulate(seed):
    rng = random.Random(seed)
    rows, depth = rng.randint(1, 6), rng.randint(1, 4)
    capacity = Capacity(rows, rng.randint(10, 20), rng.choice([0, rng.randint(1, rows)]), 4, rng.randint(rows, 24), 40)
    scheduler, device = Scheduler(capacity), ModelDevice(capacity)
    asked, heard, aborted, in_flight, results = {}, {}, set(), deque(), deque()
    for turn in range(5000):
        if len(asked) < 30 and rng.random() < 0.3:
            prompt = [rng.randrange(256) for _ in range(rng.randint(1, 25))]
            max_tokens, settings = rng.randint(1, 40 - len(prompt)), {"logprobs": 0, "prompt_logprobs": 0}
            asked[turn], heard[turn] = (prompt, max_tokens, rng.random() < 0.5), []
            scheduler.add(make_request(turn, prompt, max_tokens, **settings if asked[turn][2] else {}))
        if asked and rng.random() < 0.1:
            aborted.add(victim := rng.choice(list(asked)))
            scheduler.abort(victim)
        while len(in_flight) < depth and (plan := scheduler.plan()):
            in_flight.append((plan, dict(scheduler.running)))
            results.append(device.run(plan))
        assert bool(in_flight) == scheduler.busy, "the scheduler stalled"
        if rng.random() < 0.005:
            in_flight.clear()
            results.clear()
            scheduler.restart()
        if in_flight:
            in_flight.popleft()
            for update in scheduler.retire(results.popleft()):
                assert update.request_id not in aborted
                heard[update.request_id].append(update)
        check_holdings(scheduler, in_flight)
        if len(asked) == 30 and not scheduler.busy:
            return scheduler, asked, heard, aborted
    raise AssertionError("the requests never ended")


def test_random_arrivals_and_aborts_give_right_answers_and_leak_nothing():
    preemptions = 0
    for seed in range(100):
        scheduler, asked, heard, aborted = simulate(seed)
        assert (scheduler.rows.in_use, scheduler.pages.in_use, scheduler.slots.in_use) == (0, 0, 0)
        assert not scheduler.waiting
        assert scheduler.counters.generated_tokens == sum(map(len, heard.values()))
        preemptions += scheduler.counters.preemptions
        for request_id, (prompt, max_tokens, scored) in asked.items():
            updates, tokens = heard[request_id], completion(prompt, max_tokens)
            reasons = [None] * (len(tokens) - 1) + ["stop" if tokens[-1] == STOP else "length"]
            expected = list(zip(tokens, reasons, strict=True))[: len(updates) if request_id in aborted else None]
            assert [(*update.token_ids, update.finish_reason) for update in updates] == expected
            for index, update in enumerate(updates):
                assert update.logprobs == ([{update.token_ids[0]: Logprob(0, 1)}] if scored else None)
                whole = [None] + [{token: Logprob(0, 1)} for token in prompt[1:]]
                assert update.prompt_logprobs == (whole if scored and index == 0 else None)
    assert preemptions > 100


def test_decoding_rows_are_served_before_a_long_prompt():
    scheduler = Scheduler(Capacity(4, 100, 0, 4, 10, 100))
    scheduler.add(make_request(0, [1] * 3, 9))
    scheduler.add(make_request(1, [1] * 20, 9))
    plans = [scheduler.plan() for _ in range(4)]
    assert [(plan.decode_rows, [(len(c.token_ids), c.samples) for c in plan.chunks]) for plan in plans] == [
        ([], [(3, True), (7, False)]),
        ([1], [(9, False)]),
        ([1], [(4, True)]),
        ([1, 2], []),
    ]


@pytest.mark.parametrize(("request_id", "prompt", "max_tokens"), [(0, [1], 1), (1, [], 1), (1, [1], 0), (1, [1], 8)])
def test_a_request_that_could_never_run_is_refused(request_id, prompt, max_tokens):
    scheduler = Scheduler(Capacity(1, 2, 0, 4, 4, 8))
    scheduler.add(make_request(0, [1], 7))
    with pytest.raises(ValueError, match="request"):
        scheduler.add(make_request(request_id, prompt, max_tokens))
    assert list(scheduler.waiting) == [0]
