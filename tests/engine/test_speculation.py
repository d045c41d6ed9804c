"""Speculation changes no answer: in FP32 on a CPU, on pools full of NaN, against a plain run and transformers."""

import itertools
from collections import Counter
from dataclasses import replace

import pytest
import torch

from octavo import LLM
from octavo.bench.simulation import script_drafts
from octavo.ops.backends import Backend
from octavo.runner.drafters import step_costs
from octavo.runner.graphs import Graphs
from octavo.runner.memory import Costs
from octavo.runner.shapes import Shape, graph_shapes
from octavo.sampling_params import SamplingParams
from octavo.scheduler.depth import Acceptance, DepthPolicy
from octavo.speculation import Speculation
from tests.ops.test_sampling import misfit
from tests.runner.test_executor import SMALL
from tests.runner.test_graphs import nan_when_unwritten  # noqa: F401
from tests.support.core import (
    LOGPROB_TOLERANCE,
    Residues,
    add,
    check_greedy,
    collect,
    drain,
    greedy,
    prompts_of,
    run,
    running_core,
)
from tests.support.measures import relative_error
from tests.support.models import oracle, random_tokens, save_random_model
from tests.support.mtp import MtpOracle, save_mtp_model
from tests.support.stepping import load

MTP, NGRAM = (Speculation(method, adaptive=False) for method in ("mtp", "ngram"))
# Hot enough that an untrained drafter, which shares the noise, is often right.
HOT = SamplingParams(
    temperature=3, max_tokens=24, logprobs=2, frequency_penalty=0.4, repetition_penalty=1.2, top_p=0.95
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_mtp_model(tmp_path_factory.mktemp("model"), **SMALL)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder, dtype=torch.float32, mtp=True)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return load(save_random_model(tmp_path_factory.mktemp("dense"), "qwen2"), dtype=torch.float32)


def name_of(value):
    return f"{value.method}-{value.depth}" if isinstance(value, Speculation) else value


def seeded(params, count):
    return [replace(params, seed=seed) for seed in range(count)]


def plain_answers(model, prompts, each):
    with running_core(model) as core:
        return run(core, prompts, each)


def check_equal(answers, plain):
    for ours, theirs in zip(answers, plain, strict=True):
        assert (ours.token_ids, ours.finish_reason) == (theirs.token_ids, theirs.finish_reason)
        for top, expected in zip(ours.logprobs, theirs.logprobs, strict=True):
            assert top.keys() == expected.keys()
            assert all(abs(top[token].logprob - expected[token].logprob) <= LOGPROB_TOLERANCE for token in top)


def script(core, prompts, answers, wrong=lambda request, position: False):
    """Request i, whose seed is i, drafts its answer but for the positions that are `wrong`."""
    rows = torch.zeros((len(prompts), core.max_model_len), dtype=torch.int32)
    for request, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        for position, token in enumerate(answer.token_ids, len(prompt)):
            rows[request, position] = token ^ wrong(request, position)
    script_drafts(core, range(len(prompts)), rows)


def pad_to_graphs(core, shapes):
    """Steps take the shapes and shared buffers of graphs, without a capture. Returns the shapes as they are used."""
    executor, replayed = core._runner.executor, set()
    executor.graphs, executor.cpu_graphs = Graphs(executor.model, shapes, lambda work, rehearse: work), None
    for shape in shapes:
        executor.graphs.capture(shape, lambda packed, shape: replayed.add(shape) or executor.run(packed, shape))
        executor.graphs.capture_drafting(shape, executor.draft)
    return replayed


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize("speculation", [MTP, NGRAM, replace(MTP, depth=6, adaptive=True)], ids=name_of)
def test_prompts_a_b_a_and_a_next_turn_equal_a_plain_run(model, speculation, caching):
    first, second = prompts_of(45, 19)
    loops = greedy(24, logit_bias=dict.fromkeys([5, 6, 7], 8.0), seed=0)  # which n-grams can foresee
    params = loops if speculation.method == "ngram" else replace(HOT, seed=0)
    plain = plain_answers(model, [first, second, first], params)
    prompts = [first, second, first, first + plain[0].token_ids + second]
    plain += plain_answers(model, prompts[3:], params)
    settings = {"speculation": speculation, "enable_prefix_caching": caching, "max_num_batched_tokens": 20}
    with running_core(model, **settings) as core:
        answers = [run(core, [prompt], params)[0] for prompt in prompts]
        stats = core.stats()
    check_equal(answers, plain)
    assert [answer.cached_tokens for answer in answers] == ([0, 0, 44, 68] if caching else [0] * 4)
    assert 0 < stats["accepted_tokens"] < stats["draft_tokens"]
    assert stats["generated_tokens"] == 4 * 24


@pytest.mark.parametrize("hybrid", [True, False])
def test_every_acceptance_count_at_every_place_around_a_page_and_a_snapshot(model, dense, hybrid):
    """The first verification starts on each of a page's last positions. Its reply ends in a snapshot, and goes on."""
    model, cases = model if hybrid else dense, list(itertools.product(range(12, 18), range(4)))
    prompts = [random_tokens(length - 1, seed) for seed, (length, _) in enumerate(cases)]
    each = [greedy(6 + seed % 4, seed=seed) for seed in range(len(cases))]
    plain = plain_answers(model, prompts, each)
    turns = [prompt + answer.token_ids + [9] for prompt, answer in zip(prompts, plain, strict=True)]
    plain_turns = plain_answers(model, turns, each)
    settings = {"speculation": MTP if hybrid else NGRAM, "enable_prefix_caching": True, "max_num_seqs": 24}
    with running_core(model, **settings) as core:
        script(core, prompts, plain, lambda request, position: position == sum(cases[request]))
        answers = {}
        for request in range(len(cases)):
            add(core, request, prompts[request], each[request])
        collect(core, answers), collect(core, answers)
        assert [len(answers[request].token_ids) - 2 for request in answers] == [accepted for _, accepted in cases]
        check_equal(drain(core, answers).values(), plain)
        script(core, turns, plain_turns)
        answers = run(core, turns, each)
    check_equal(answers, plain_turns)
    assert all(answer.cached_tokens >= len(turn) - 3 for answer, turn in zip(answers, turns, strict=True))


def test_stops_and_limits_inside_accepted_drafts(model):
    """What follows shows that the state went no further than the reply did."""
    [prompt], base = prompts_of(14), replace(HOT, seed=0, max_tokens=12)
    tokens = plain_answers(model, [prompt], base)[0].token_ids
    each = [replace(base, stop_token_ids=[token]) for token in tokens[5:9]]
    each += [replace(base, max_tokens=count) for count in range(6, 10)]
    each += [replace(each[1], max_tokens=7), replace(each[1], min_tokens=7), replace(each[1], min_tokens=6)]
    plain = plain_answers(model, [prompt] * len(each), each)
    assert [len(answer.token_ids) for answer in plain] == [6, 7, 8, 9, 6, 7, 8, 9, 7, 12, 7]
    turns = [prompt + answer.token_ids + [9] for answer in plain]
    plain_turns = plain_answers(model, turns, greedy(2))
    with running_core(model, speculation=MTP, enable_prefix_caching=True) as core:
        script(core, [prompt], [replace(plain[0], token_ids=tokens)])
        for params, answer, turn, turn_answer in zip(each, plain, turns, plain_turns, strict=True):
            core.reset_prefix_cache()
            # The second request makes the steps deep up to the first one's end.
            accepted = core.stats()["accepted_tokens"]
            check_equal(run(core, [prompt, turns[0][::-1]], [params, greedy(9, seed=1)])[:1], [answer])
            assert core.stats()["accepted_tokens"] - accepted >= 3
            [continued] = run(core, [turn], greedy(2))
            check_equal([continued], [turn_answer])
            assert continued.cached_tokens == len(turn) - 2


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize("speculation", [MTP, NGRAM], ids=name_of)
def test_mixed_steps_eviction_preemption_and_the_end_of_the_context(model, speculation, caching):
    costs, (shared, *ends) = Costs.of(model.caches(), 16), prompts_of(21, 9, 10, 19, 26)
    small = {"max_model_len": 64, "max_num_seqs": 3, "kv_cache_memory_bytes": 7 * costs.page + 3 * costs.slot}
    prompts = [shared + end for end in ends[:3]] + ends
    each = seeded(replace(HOT, logit_bias=dict.fromkeys(range(5, 9), 20.0)), len(prompts))
    plain = plain_answers(model, prompts, each)
    settings = {"speculation": speculation, "enable_prefix_caching": caching, "max_num_batched_tokens": 24}
    with running_core(model, **settings, **small) as core:
        for _ in range(2):
            check_equal(run(core, prompts, each), plain)
        stats = core.stats()
    assert stats["preemptions"] > 0 < stats["accepted_tokens"]
    assert (stats["cached_tokens"] > 0) == caching


@pytest.mark.parametrize("speculation", [None, MTP], ids=name_of)
def test_masked_rows_run_beside_free_ones_through_chunks_padded_graphs_and_preemption(model, folder, speculation):
    prompts, costs = prompts_of(20, 9, 30, 5), Costs.of(model.caches(), 16)
    each = [greedy(20, seed=0), replace(HOT, seed=1), replace(HOT, seed=2), replace(HOT, seed=3)]

    def answers_of(core):
        for index, (prompt, params) in enumerate(zip(prompts, each, strict=True)):
            add(core, index, prompt, params, None if index % 2 else Residues(len(prompt)))
        return [answer for _, answer in sorted(drain(core, {}).items())]

    with running_core(model, steps_in_flight=1, enforce_eager=True) as core:
        expected = answers_of(core)
    check_equal(expected[1::2], plain_answers(model, prompts[1::2], each[1::2]))
    exact = oracle(folder).logits(prompts[0] + expected[0].token_ids[:-1])[19:]
    barred = torch.arange(model.vocab_size) % 3 != torch.arange(20, 40)[:, None] % 3
    assert expected[0].token_ids == exact.masked_fill(barred, -torch.inf).argmax(1).tolist()

    small = {"max_model_len": 64, "max_num_seqs": 4, "kv_cache_memory_bytes": 8 * costs.page + 4 * costs.slot}
    with running_core(model, speculation=speculation, max_num_batched_tokens=16, enforce_eager=True, **small) as core:
        pad_to_graphs(core, [shape for shape in graph_shapes(core.capacity) if shape.decoding > 2])
        if speculation:
            script(core, prompts, expected, lambda request, position: position % 5 == request)
        check_equal(answers_of(core), expected)
        assert core.stats()["preemptions"] > 0
        assert (core.stats()["accepted_tokens"] > 30) == bool(speculation)


def test_the_drafter_sees_what_transformers_layers_would_after_chunks_mixed_steps_and_rejections(
    model, folder, monkeypatch
):
    (prompt, late), passes, answers = prompts_of(37, 30), [], {}
    call = type(model.mtp).__call__

    def recording(mtp, token_ids, hidden, picks, batch):
        logits, normed = call(mtp, token_ids, hidden, picks, batch)
        passes.append((int(batch.positions[0]), int(token_ids[0]), normed[0].clone()))
        return logits, normed

    monkeypatch.setattr(type(model.mtp), "__call__", recording)
    with running_core(model, speculation=MTP, max_num_batched_tokens=10, enforce_eager=True) as core:
        add(core, 0, prompt, replace(HOT, seed=0))
        for _ in range(6):
            collect(core, answers)
        add(core, 1, late, greedy(1))
        token_ids = prompt + drain(core, answers)[0].token_ids
        assert 0 < core.stats()["accepted_tokens"] < core.stats()["draft_tokens"]
    exact, drafts = MtpOracle(folder), []
    for index, (position, token, normed) in enumerate(passes[:15]):
        drafts = [*drafts, token] if index % 3 else []
        assert relative_error(normed, exact(token_ids[: position + 2 - len(drafts)], drafts)) < 1e-4
    assert max(later[0] - earlier[0] for earlier, later in itertools.pairwise(passes[:15])) > 2


def test_sampled_output_keeps_the_distribution_and_too_ready_an_acceptance_does_not(model, folder, monkeypatch):
    """The first two tokens, of which the second is drafted, against transformers' distribution."""
    prompt, tokens, count = random_tokens(3), list(range(10, 16)), 400
    params = SamplingParams(max_tokens=3, logit_bias=dict.fromkeys(tokens, 40.0), temperature=1.5)
    exact = oracle(folder)
    first = (exact.logits(prompt)[-1, tokens] / 1.5).softmax(0)
    second = torch.stack([(exact.logits([*prompt, token])[-1, tokens] / 1.5).softmax(0) for token in tokens])
    shares = (first[:, None] * second).flatten().double()

    def pairs():
        with running_core(model, speculation=replace(MTP, depth=1), max_num_seqs=100, max_model_len=16) as core:
            answers = run(core, [prompt] * count, seeded(params, count))
            assert core.stats()["draft_tokens"] >= count * 0.7
        return torch.tensor([(a.token_ids[0] - 10) * len(tokens) + a.token_ids[1] - 10 for a in answers])

    assert misfit(pairs(), shares) < 4

    from octavo.ops.sampling import cpu

    def lenient(drawn, rows, width, state, commit=cpu.commit):
        drawn[::width] = state.drafts[rows, 0] if width > 1 else drawn
        return commit(drawn, rows, width, state)

    monkeypatch.setattr(cpu, "commit", lenient)
    assert misfit(pairs(), shares) > 4


def test_the_depth_falls_to_zero_and_comes_back(model):
    [prompt], params, depths = prompts_of(5), greedy(400, seed=0, logprobs=None), []
    with running_core(model, max_model_len=512) as core:
        plain = run(core, [prompt], params)
    with running_core(model, speculation=Speculation("mtp"), max_model_len=512) as core:
        script(core, [prompt], plain, lambda request, position: position < 160)
        submit = core._runner.submit
        core._runner.submit = lambda plan: depths.append(plan.depth) or submit(plan)
        check_equal(run(core, [prompt], params), plain)
    assert depths[1] > 0
    assert Counter(depths[20:155])[0] >= 125
    assert depths[-12:-3] == [3] * 9


def test_drafts_must_be_better_where_they_cost_more(tmp_path, dense):
    """Each token brings experts of its own, and a CPU must widen quantized weights for each."""

    def least_rate(model):
        policy = DepthPolicy({1: 1}, step_costs(model, NGRAM))
        return next(rate for rate in range(100) if policy.choose([Acceptance(rate, 100)], 1))

    experts = load(save_random_model(tmp_path / "experts", "qwen3_moe", num_experts=30), dtype=torch.float32)
    quantized = load(save_random_model(tmp_path / "quantized", "qwen2"), quantization="int8")
    assert least_rate(dense) < min(least_rate(experts), least_rate(quantized))


@pytest.mark.parametrize(("backend", "speculation"), [("reference", NGRAM), ("triton", MTP)], ids=name_of)
def test_padded_graphs_give_the_answers_of_exact_steps(folder, device, backend, speculation, nan_when_unwritten):  # noqa: F811
    if device.type == "cuda":
        pytest.skip("FP32 models run on a CPU; test_speculation_tiny_hybrid.py replays real graphs")
    prompts, each = prompts_of(3, 14), seeded(greedy(6), 2)
    model = load(folder, dtype=torch.float32, mtp=True, backend=Backend("reference"))
    each[0] = replace(each[0], stop_token_ids=[plain_answers(model, prompts, each)[0].token_ids[3]])
    plain = plain_answers(model, prompts, each)
    model = load(folder, dtype=torch.float32, mtp=True, backend=Backend(backend))
    settings = {"max_model_len": 32, "max_num_seqs": 3, "max_num_batched_tokens": 12, "enable_prefix_caching": True}
    with running_core(model, speculation=replace(speculation, depth=2), **settings) as core:
        shapes = [Shape(3, 0, 3), Shape(6, 0, 3, 1), Shape(9, 0, 3, 2), Shape(12, 3, 2)]
        replayed = pad_to_graphs(core, shapes)
        script(core, prompts, plain, lambda request, position: position == 16)
        answers = run(core, prompts, each)
        assert core.stats()["accepted_tokens"] >= 3
    assert replayed >= set(shapes[2:])
    check_equal(answers, plain)
    check_greedy(oracle(folder), prompts[1], answers[1])


def test_a_cpu_replays_drafting_and_verification_from_graphs(tmp_path):
    model = load(save_mtp_model(tmp_path, **SMALL, hidden_size=128, intermediate_size=160), mtp=True)
    if not model.on_cpu_kernels:
        pytest.skip("no CPU kernel runs")
    prompts, each = prompts_of(5, 9), seeded(HOT, 2)
    plain = plain_answers(model, prompts, each)
    for speculation in MTP, NGRAM:
        with running_core(model, speculation=speculation) as core:
            check_equal(run(core, prompts, each), plain)
            recorded = core._runner.executor.cpu_graphs._graphs
        assert {("draft", Shape(8, 0, 2, 3)), ("run", Shape(8, 0, 2, 3))} <= recorded.keys()


def test_a_verification_that_goes_to_torch_costs_later_steps_no_graph(tmp_path, monkeypatch):
    model = load(save_random_model(tmp_path, "qwen2", hidden_size=128, intermediate_size=160), dtype=torch.float32)
    if not model.on_cpu_kernels:
        pytest.skip("no CPU kernel runs")
    # As BF16 products do on processors with instructions for them.
    monkeypatch.setattr("octavo.ops.gemm.cpu.torch_is_faster", lambda tokens, dtype: tokens > 8)
    with running_core(model, speculation=NGRAM) as core:
        run(core, prompts_of(5, 6, 7), greedy(8))
        run(core, prompts_of(5), greedy(8))
        assert ("run", Shape(4, 0, 1, 3)) in core._runner.executor.cpu_graphs._graphs


def test_a_stop_string_inside_accepted_drafts_ends_text_ids_and_logprobs_together(tmp_path):
    folder = save_random_model(tmp_path, "qwen2", tokenizer=True)
    repeats = greedy(20, logit_bias={70: 100.0})
    with LLM(folder, device="cpu", speculative_config={"method": "ngram"}) as llm:
        letter = llm.generate("Hi", repeats)[0].outputs[0].text[0]
        for count in range(5, 9):
            before = llm.stats()
            pieces = list(llm.stream(letter * 4, replace(repeats, stop=letter * count)))
            gained = {name: value - before[name] for name, value in llm.stats().items()}
            assert (gained["generated_tokens"], gained["accepted_tokens"]) == (count, count - len(pieces))
            assert len(pieces) < count
            assert ("".join(piece.text for piece in pieces), pieces[-1].finish_reason) == ("", "stop")
            assert sum(len(piece.token_ids) for piece in pieces) == sum(len(p.logprobs) for p in pieces) == count
        assert llm.stats()["pages_in_use"] == 0


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("mtp", "speculative_config must be a dict"),
        ({}, "method must be one of 'mtp', 'ngram', not None"),
        ({"method": "eagle"}, "method must be one of 'mtp', 'ngram', not 'eagle'"),
        ({"method": "mtp", "num_speculative_tokens": 0}, "num_speculative_tokens must be an integer from 1 to 15"),
        ({"method": "ngram", "num_speculative_tokens": 16}, "num_speculative_tokens must be an integer from 1 to 15"),
        ({"method": "ngram", "num_speculative_tokens": True}, "num_speculative_tokens must be an integer"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 3}, "prompt_lookup_max must be .* from 4"),
        ({"method": "mtp", "model": "other"}, "each key of speculative_config .* not 'model'"),
        ({"method": "mtp"}, "needs an MTP head, and a llama checkpoint has none"),
    ],
)
def test_a_bad_config_is_named(tmp_path, config, cause):
    with pytest.raises(ValueError, match=cause):
        LLM(save_random_model(tmp_path, "llama"), speculative_config=config)
