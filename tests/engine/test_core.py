"""The core on a CPU, in FP32. Every core here starts on pools full of NaN."""

import threading
from dataclasses import replace

import pytest
import torch

from octavo.runner.executor import PIECE_ROWS
from octavo.runner.memory import Costs
from octavo.sampling_params import SamplingParams
from tests.support.core import (
    add,
    cache_bytes,
    check_greedy,
    collect,
    drain,
    greedy,
    load_fp32,
    pools_of,
    prompts_of,
    run,
    running_core,
)
from tests.support.models import FAMILIES, hub_model, oracle, random_tokens, save_random_model
from tests.support.reference_data import reference_path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")


@pytest.fixture(scope="module")
def model(folder):
    return load_fp32(folder)


@pytest.fixture
def head_rows(model, monkeypatch):
    """The rows of each call to the final norm and to the head."""
    calls = {"final_norm": [], "head": []}

    def count(name, method):
        monkeypatch.setattr(model, name, lambda hidden: calls[name].append(len(hidden)) or method(hidden))

    for name in calls:
        count(name, getattr(model, name))
    return calls


def budget(model, pages, slots):
    costs = Costs.of(model.caches(), 16)
    return pages * costs.page + slots * costs.slot


def check_parity(path, chunks):
    """A mixed batch at each chunk size, with more requests than slots and too few pages for them."""
    model, prompts = load_fp32(path), prompts_of(15, 14, 29, 1, 17)
    params = [greedy(prompt_logprobs=2 if index % 2 == 0 else None) for index in range(len(prompts))]
    for chunk in chunks:
        settings = {"max_model_len": 40, "max_num_seqs": 3, "kv_cache_memory_bytes": budget(model, 5, 3)}
        with running_core(model, max_num_batched_tokens=chunk, **settings) as core:
            answers = run(core, prompts, params)
            assert core.stats()["preemptions"] > 0
        for prompt, one, answer in zip(prompts, params, answers, strict=True):
            assert (len(answer.token_ids), answer.finish_reason) == (6, "length")
            assert (answer.prompt_logprobs is None) == (one.prompt_logprobs is None)
            check_greedy(oracle(path), prompt, answer)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(tmp_path, family):
    check_parity(save_random_model(tmp_path, family), chunks=(13, 64))


def test_tiny_hybrid_matches_transformers():
    check_parity(reference_path("tiny-hybrid"), chunks=(13, 64))


def test_smollm2_matches_transformers():
    check_parity(hub_model(), chunks=(24,))


@pytest.mark.parametrize("chunk", [1, 2, 63, 64, 65, 512])
def test_any_chunk_size_matches_transformers(model, folder, chunk):
    [prompt] = prompts_of(130)
    with running_core(model, max_num_batched_tokens=chunk) as core:
        [answer] = run(core, [prompt], greedy(prompt_logprobs=1))
    check_greedy(oracle(folder), prompt, answer)


def test_short_prompts_on_a_used_slot_are_not_taken_for_decode(model, folder):
    """Also a chunk plus or minus one, and a page plus one."""
    prompts = prompts_of(*range(1, 10), 17, 31, 32, 33)
    with running_core(model, max_num_seqs=1, max_num_batched_tokens=32) as core:
        for prompt, answer in zip(prompts, run(core, prompts, greedy(3)), strict=True):
            check_greedy(oracle(folder), prompt, answer)


def test_neither_batch_nor_chunks_change_the_answer(model):
    prompt, others = random_tokens(2100, seed=99), prompts_of(*[3] * 63)
    params = SamplingParams(max_tokens=4, temperature=0.9, top_p=0.9, seed=5)
    tokens = []
    for chunk, company in (64, []), (512, others), (2048, []):
        with running_core(model, max_model_len=2200, max_num_seqs=64, max_num_batched_tokens=chunk) as core:
            tokens.append(run(core, [*company, prompt], params)[-1].token_ids)
    assert tokens[0] == tokens[1] == tokens[2]


def test_preemption_keeps_seeds_penalties_and_limits(model):
    prompts = prompts_of(12, 13, 14)
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": 0.4}
    biases = {5: 6.0, 6: 6.0, 7: 6.0, 9: 20.0}
    params = SamplingParams(max_tokens=40, min_tokens=30, stop_token_ids=[9], logit_bias=biases, top_k=9, **penalties)
    each = [replace(params, seed=seed) for seed in (-1, 2**63, 7)]
    with running_core(model) as core:
        roomy = run(core, prompts, each)
    with running_core(model, max_model_len=64, max_num_seqs=3, kv_cache_memory_bytes=budget(model, 6, 3)) as core:
        assert run(core, prompts, each) == roomy
        stats = core.stats()
    assert stats["preemptions"] > 0
    assert (stats["prompt_tokens"], stats["generated_tokens"], stats["logit_rows"]) == (39, 93, 93)
    assert {(len(answer.token_ids), answer.token_ids[-1], answer.finish_reason) for answer in roomy} == {
        (31, 9, "stop")
    }


@pytest.mark.parametrize("depth", [1, 2, 4])
def test_stops_end_a_request_while_later_steps_are_in_flight(model, depth):
    [prompt] = prompts_of(14)
    params = SamplingParams(max_tokens=8, seed=3, logprobs=0, repetition_penalty=100)
    with running_core(model, steps_in_flight=depth) as core:
        [whole] = run(core, [prompt], params)
        assert len(set(whole.token_ids)) == 8
        *stopped, again = run(
            core, [prompt] * 9, [*(replace(params, stop_token_ids=[token]) for token in whole.token_ids), params]
        )
        assert core.stats()["logit_rows"] == core.stats()["generated_tokens"] == 8 + 36 + 8
    assert again.token_ids == whole.token_ids
    for count, answer in enumerate(stopped, 1):
        assert (answer.token_ids, answer.finish_reason) == (whole.token_ids[:count], "stop")
        assert [list(entries) for entries in answer.logprobs] == [[token] for token in answer.token_ids]


def test_a_finished_row_leaves_its_caches_alone(model):
    with running_core(model, max_num_seqs=1) as core:
        run(core, prompts_of(5), greedy(1, logit_bias={9: 100}, stop_token_ids=[9]))
        expected = cache_bytes(model)
        run(core, prompts_of(5), greedy(8, logit_bias={9: 100}, stop_token_ids=[9]))
        assert core.stats()["steps"] == 3
        assert all(map(torch.equal, cache_bytes(model), expected))


@pytest.mark.parametrize(("skip", "rows"), [(True, 1), (False, 10)])
def test_a_long_prompt_sends_one_row_through_the_head(model, head_rows, skip, rows):
    with running_core(model, max_model_len=5001, max_num_batched_tokens=512, skip_unused_logits=skip) as core:
        run(core, prompts_of(5000), greedy(1))
        assert (core.stats()["steps"], core.stats()["logit_rows"]) == (10, rows)
    assert head_rows == {"final_norm": [1] * rows, "head": [1] * rows}


def test_prompt_logprobs_pass_the_head_in_pieces_on_a_full_cache(tmp_path, monkeypatch):
    model = load_fp32(save_random_model(tmp_path, "qwen2", num_hidden_layers=1, num_attention_heads=3))
    rows, head = [], model.head
    monkeypatch.setattr(model, "head", lambda normed: rows.append(len(normed)) or head(normed))
    settings = {"max_model_len": 8192, "max_num_batched_tokens": 8192, "kv_cache_memory_bytes": budget(model, 512, 0)}
    with running_core(model, **settings) as core:
        [answer] = run(core, prompts_of(8191), greedy(1, prompt_logprobs=2))
        assert core.stats()["logit_rows"] == sum(rows) == 8191
    assert max(rows) == PIECE_ROWS
    check_greedy(oracle(tmp_path), prompts_of(8191)[0], answer)


def test_each_request_gets_as_many_logprobs_as_it_asks_for(model):
    with running_core(model) as core:
        answers = run(core, prompts_of(3, 3, 3, 3), [greedy(2, logprobs=top) for top in (20, None, 0, 2)])
    assert [[len(entries) for entries in answer.logprobs] for answer in answers] == [[20, 20], [], [1, 1], [2, 2]]


@pytest.mark.parametrize("steps", [0, 1, 6], ids=["queued", "in prefill", "in decode"])
def test_an_abort_returns_memory_within_two_steps(model, folder, steps):
    kept, dropped = prompts_of(4, 60)
    answers = {}
    with running_core(model, max_num_batched_tokens=16) as core:
        add(core, 0, kept, greedy(12))
        add(core, 1, dropped, greedy(100))
        for _ in range(steps):
            collect(core, answers)
        assert (answers.pop(1, None) is not None) == (steps == 6)
        core.abort(1)
        core.abort(1)
        for _ in range(2):
            collect(core, answers)
        assert [core.stats()[gauge] for gauge in ("running", "waiting", "pages_in_use")] == [1, 0, 1]
        assert list(drain(core, answers)) == [0]
    check_greedy(oracle(folder), kept, answers[0])


def test_an_interrupt_in_the_middle_of_a_step_loses_nothing(model, folder, monkeypatch):
    def interrupt(normed):
        monkeypatch.undo()
        raise KeyboardInterrupt

    prompts, answers = prompts_of(5, 70), {}
    with running_core(model, max_num_batched_tokens=16) as core:
        for index, prompt in enumerate(prompts):
            add(core, index, prompt, greedy(prompt_logprobs=1))
        collect(core, answers)
        monkeypatch.setattr(model, "head", interrupt)
        with pytest.raises(KeyboardInterrupt):
            core.step()
        finisher = threading.Thread(target=drain, args=(core, answers))
        finisher.start()
        finisher.join()
    for index, prompt in enumerate(prompts):
        assert answers[index].finish_reason == "length"
        check_greedy(oracle(folder), prompt, answers[index])


def test_the_smallest_budget_serves_requests_of_full_length(model):
    with running_core(model, max_model_len=32, max_num_seqs=10**6, kv_cache_memory_bytes=budget(model, 2, 1)) as core:
        answers = run(core, prompts_of(31, 1), [greedy(1), greedy(31)])
    assert [len(answer.token_ids) for answer in answers] == [1, 31]


def test_close_frees_the_pools_and_keeps_the_counters(model):
    with running_core(model) as core:
        add(core, 0, [1, 2, 3], greedy())
        core.step()
    core.close()
    assert not core.busy
    assert core.stats()["generated_tokens"] == 1
    assert all(pool.is_meta for pool in pools_of(model))
    with pytest.raises(ValueError, match="closed"):
        core.step()
