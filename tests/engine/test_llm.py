"""`LLM` as users call it, with transformers as the oracle."""

import gc
import json
import shutil
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from octavo import LLM, SamplingParams
from octavo.models import CausalLM
from tests.support.models import edit_config, hub_model, oracle, random_tokens, save_random_model
from tests.support.processes import child_environment

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
CONTEXT = 300
EXACT = {"device": "cpu", "dtype": "float32", "backend": "reference", "max_model_len": CONTEXT}
# Only letters, a token each, so that tests can name the text that will come.
LETTERS = "abcdefghijklmnopqrstuvwxyz"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("model"), "qwen3_5", tokenizer=True)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def shared_llm(folder):
    with LLM(folder, **EXACT, max_num_batched_tokens=32) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    yield shared_llm
    assert gauges(shared_llm) == (0, 0, 0)


@pytest.fixture(scope="module")
def spelling(tokenizer):
    bias = dict.fromkeys(tokenizer.encode(LETTERS), 100)
    return replace(GREEDY, logit_bias=bias, frequency_penalty=2, presence_penalty=2, logprobs=1)


def gauges(llm):
    stats = llm.stats()
    return stats["running"], stats["waiting"], stats["pages_in_use"]


def completion(llm, prompt, params=GREEDY):
    return llm.generate(prompt, params)[0].outputs[0]


def test_prompts_of_both_kinds_equal_transformers_in_order(llm, folder, tokenizer):
    text, ids = "Grüezi 🌤", random_tokens(70)
    counts = [12, 5]
    params = [replace(GREEDY, max_tokens=count, logprobs=3, prompt_logprobs=2) for count in counts]
    results = llm.generate([text, {"prompt_token_ids": torch.tensor(ids)}], params)
    assert [result.prompt for result in results] == [text, None]
    for result, prompt, count in zip(results, [tokenizer.encode(text), ids], counts, strict=True):
        [output] = result.outputs
        assert result.prompt_token_ids == prompt
        assert output.token_ids == oracle(folder).greedy(prompt, count)
        assert (output.finish_reason, result.prompt_logprobs[0], result.num_cached_tokens) == ("length", None, 0)
        tokens = prompt + output.token_ids
        exact = oracle(folder).logprobs(tokens[:-1])
        for token, top, row in zip(tokens[1:], result.prompt_logprobs[1:] + output.logprobs, exact, strict=True):
            assert {token, *row.topk(2).indices.tolist()} <= set(top)
            assert top[token].logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert output.cumulative_logprob == pytest.approx(exact[-count:].amax(1).sum().item(), abs=1e-2)
    assert results[0].outputs[0].text == tokenizer.decode(results[0].outputs[0].token_ids, skip_special_tokens=True)
    assert llm.generate([]) == []


def test_smollm2_chats_as_in_transformers():
    name = hub_model()
    messages = [{"role": "user", "content": "Name a city in Switzerland."}]
    with LLM(name, **EXACT) as llm:
        [result] = llm.chat(messages, replace(GREEDY, max_tokens=6))
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert result.prompt_token_ids == prompt
    assert result.outputs[0].text == tokenizer.decode(oracle(name).greedy(prompt, 6), skip_special_tokens=True)


def test_chat_takes_one_conversation_or_several(llm, tokenizer):
    chats = [[{"role": "user", "content": text}] for text in ("Hi", "Bye")]
    results = llm.chat(chats, GREEDY)
    for chat, result in zip(chats, results, strict=True):
        assert result.prompt_token_ids == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert llm.chat(chats[1], GREEDY) == results[1:]
    begun = [*chats[0], {"role": "assistant", "content": "Hel"}]
    [continued] = llm.chat(begun, GREEDY, add_generation_prompt=False, continue_final_message=True)
    assert continued.prompt.endswith("assistant\nHel")


def test_a_template_file_and_another_tokenizer_replace_the_model_s(tmp_path, folder):
    bare = save_random_model(tmp_path / "bare", "qwen2")
    template = tmp_path / "template.jinja"
    template.write_text("{{ greeting }} {{ messages[0].content }} {{ tools[0].name }}")
    with LLM(bare, tokenizer=folder, chat_template=template, **EXACT) as llm:
        options = {"tools": [{"name": "search"}], "chat_template_kwargs": {"greeting": "Hello"}}
        assert llm.chat([{"role": "user", "content": "you"}], GREEDY, **options)[0].prompt == "Hello you search"


@pytest.mark.parametrize("max_tokens", [12, 7], ids=["midway", "on the last allowed token"])
def test_a_stop_string_across_tokens_ends_everything_together(llm, spelling, max_tokens):
    free = completion(llm, "Hi", spelling)
    stop = free.text[4:7]
    params = replace(spelling, stop=["?", stop], max_tokens=max_tokens)
    before = llm.stats()["generated_tokens"]
    output = completion(llm, "Hi", params)
    assert llm.stats()["generated_tokens"] - before == 7
    assert (output.text, output.finish_reason, output.stop_reason) == (free.text[:4], "stop", stop)
    assert (output.token_ids, output.logprobs) == (free.token_ids[:7], free.logprobs[:7])
    assert [piece.text for piece in llm.stream("Hi", params)] == [*free.text[:4], "", "", ""]


def test_a_stream_releases_what_was_no_stop_after_all(llm, spelling):
    free = completion(llm, "Hi", spelling)
    pieces = list(llm.stream("Hi", replace(spelling, stop=[free.text[2:4] + "?", free.text[-2:] + "?"])))
    assert [piece.text for piece in pieces[1:5]] == [free.text[1], "", "", free.text[2:5]]
    assert "".join(piece.text for piece in pieces) == free.text
    assert [piece.finish_reason for piece in pieces] == [None] * 11 + ["length"]


def test_min_tokens_holds_off_stop_strings_and_eos(llm, spelling):
    free = completion(llm, "Hi", spelling)
    assert completion(llm, "Hi", replace(spelling, stop=free.text[:2], min_tokens=2)).text == free.text
    assert completion(llm, "Hi", replace(spelling, stop=free.text[:3], min_tokens=2)).text == ""
    output = completion(llm, "Hi", SamplingParams(temperature=0, logit_bias={0: 100}, min_tokens=3))
    assert (output.token_ids[3:], output.finish_reason, output.stop_reason) == ([0], "stop", None)


def test_a_stop_token_stays_in_the_ids_but_not_in_the_text(llm, spelling):
    free = completion(llm, "Hi", spelling)
    output = completion(llm, "Hi", replace(spelling, stop_token_ids=[free.token_ids[3]]))
    assert (output.text, output.token_ids) == (free.text[:3], free.token_ids[:4])
    assert (output.finish_reason, output.stop_reason) == ("stop", free.token_ids[3])


def test_a_stop_string_may_name_a_special_token(llm, tokenizer):
    token = tokenizer.convert_tokens_to_ids("<|im_start|>")
    output = completion(llm, "Hi", replace(GREEDY, logit_bias={token: 100}, stop=["<|im_end|>", "<|im_start|>"]))
    assert (output.token_ids, output.finish_reason, output.stop_reason) == ([token], "stop", "<|im_start|>")


def test_eos_is_any_that_the_config_the_generation_config_or_the_tokenizer_names(tmp_path, folder):
    copy = shutil.copytree(folder, tmp_path / "model")
    edit_config(copy, text_config=json.loads((copy / "config.json").read_text())["text_config"] | {"eos_token_id": 10})
    (copy / "generation_config.json").write_text('{"eos_token_id": [11, 12]}')
    with LLM(copy, **EXACT) as llm:
        for token, length in {0: 1, 10: 1, 11: 1, 12: 1, 13: 3}.items():
            params = SamplingParams(max_tokens=3, logit_bias={token: 100})
            assert completion(llm, "Hi", params).token_ids == [token] * length
            assert completion(llm, "Hi", replace(params, ignore_eos=True)).token_ids == [token] * 3


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"do_sample": False, "temperature": 0.7, "max_new_tokens": 5}, {"temperature": 0, "max_tokens": 5}),
        ({"do_sample": True, "top_k": 1, "repetition_penalty": 1.5}, {"top_k": 1, "repetition_penalty": 1.5}),
        ({"temperature": 0.6, "top_p": 1e-6}, {"temperature": 0.6, "top_p": 1e-6}),
        ({"bos_token_id": 1}, {"temperature": 0}),
    ],
)
def test_the_generation_config_gives_the_defaults(tmp_path, folder, stored, expected):
    copy = shutil.copytree(folder, tmp_path / "model")
    (copy / "generation_config.json").write_text(json.dumps(stored))
    with LLM(copy, **EXACT) as llm:
        assert llm.get_default_sampling_params() == SamplingParams(**expected)
        assert llm.generate("Hi") == llm.generate("Hi", SamplingParams(**expected))


@pytest.mark.parametrize("max_tokens", [None, 1000])
def test_a_completion_ends_with_the_context(llm, max_tokens):
    output = completion(llm, {"prompt_token_ids": random_tokens(CONTEXT - 3)}, replace(GREEDY, max_tokens=max_tokens))
    assert (len(output.token_ids), output.finish_reason) == (3, "length")


def test_seeds_repeat_and_completions_differ(llm, folder):
    params = SamplingParams(n=3, seed=-5, max_tokens=6, ignore_eos=True, prompt_logprobs=0)
    first, next_seed = llm.generate(["Hi", "Hi"], [params, replace(params, seed=-4)])
    assert [output.index for output in first.outputs] == [0, 1, 2]
    assert len({tuple(output.token_ids) for output in first.outputs + next_seed.outputs}) == 6
    assert len(first.prompt_logprobs) == 2
    assert llm.generate("Hi", params)[0].outputs == first.outputs

    def unseeded(seed):
        with LLM(folder, seed=seed, **EXACT) as fresh:
            return [tuple(completion(fresh, "Hi", replace(params, seed=None, n=1)).token_ids) for _ in range(2)]

    once = unseeded(1)
    assert once == unseeded(1)
    assert len({*once, *unseeded(2)}) == 4


def test_sampling_params_may_be_changed_between_calls_but_not_during_one(llm):
    params = llm.get_default_sampling_params()
    params.temperature, params.max_tokens, params.ignore_eos = 0, 12, True
    assert llm.get_default_sampling_params() != params
    stream = llm.stream("Hi", params)
    params.temperature = -1
    assert [piece.token_ids[0] for piece in stream] == completion(llm, "Hi").token_ids
    with pytest.raises(ValueError, match="temperature"):
        llm.generate("Hi", params)


def test_prompts_may_come_in_any_ordered_collection(llm, tokenizer):
    texts = ["Hi", "Bye"]
    expected = llm.generate(texts, GREEDY)
    both = ({"prompt": text, "prompt_token_ids": list(torch.tensor(tokenizer.encode(text)))} for text in texts)
    assert llm.generate(np.array(texts), GREEDY) == llm.generate(both, GREEDY) == expected
    assert llm.generate([], GREEDY) == []
    with pytest.raises(ValueError, match="a prompt must be"):
        llm.generate(set(texts), GREEDY)


@pytest.mark.parametrize("setting", [partial(torch.autocast, "cpu"), partial(torch.device, "meta")])
def test_the_caller_s_torch_settings_change_nothing(llm, folder, setting):
    params = replace(GREEDY, logprobs=1)
    with setting(), LLM(folder, **EXACT, max_num_batched_tokens=32) as inside:
        results = inside.generate("Hi", params)
        assert torch.is_autocast_enabled("cpu") or torch.empty(0).is_meta
    assert results == llm.generate("Hi", params)


def test_paths_may_start_in_the_home_folder(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(folder, tmp_path / "model")
    (tmp_path / "plain.jinja").write_text("{{ messages[0].content }}!")
    with LLM("~/model", tokenizer="~/model", chat_template="~/plain.jinja", **EXACT) as llm:
        assert llm.chat([{"role": "user", "content": "Hi"}], GREEDY)[0].prompt == "Hi!"


def test_interleaved_streams_share_the_batch(llm):
    alone = [completion(llm, prompt).token_ids for prompt in ("Hi", "Bye")]
    before = llm.stats()["steps"]
    pairs = list(zip(llm.stream("Hi", GREEDY), llm.stream("Bye", GREEDY), strict=True))
    assert [[pair[side].token_ids[0] for pair in pairs] for side in (0, 1)] == alone
    assert llm.stats()["steps"] - before == 13


def test_threads_share_the_batch(llm):
    prompts = [f"Prompt {index}" for index in range(6)]
    params = replace(GREEDY, max_tokens=40)
    expected = [result.outputs[0].token_ids for result in llm.generate(prompts, params)]
    before, together = llm.stats()["steps"], threading.Barrier(len(prompts))

    def call(prompt):
        together.wait()
        return completion(llm, prompt, params).token_ids

    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(call, prompts)) == expected
    assert llm.stats()["steps"] - before < 40 * len(prompts) / 2


@pytest.mark.parametrize("ending", ["closed", "dropped", "collected"])
def test_an_abandoned_stream_ends_its_request_alone(llm, ending):
    expected = completion(llm, "Bye").token_ids
    other, holder = llm.stream("Bye", GREEDY), [llm.stream("Hi", replace(GREEDY, n=2, max_tokens=200))]
    first = next(other)
    next(holder[0])
    assert gauges(llm)[0] == 3
    if ending == "closed":
        holder[0].close()
    elif ending == "collected":
        holder.append(holder)
    del holder
    gc.collect()
    assert gauges(llm) == (1, 0, 1)
    assert [piece.token_ids[0] for piece in [first, *other]] == expected


@pytest.mark.parametrize("fault", [KeyboardInterrupt, MemoryError])
def test_an_interrupt_or_error_in_a_step_harms_no_other_request(llm, monkeypatch, request, fault):
    expected = completion(llm, "Bye").token_ids
    other = llm.stream("Bye", GREEDY)
    first, head = next(other), CausalLM.head
    # Background jobs start with SIGINT ignored.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )

    def faulty(model, normed):
        if fault is MemoryError:
            raise fault
        signal.raise_signal(signal.SIGINT)
        return head(model, normed)

    with monkeypatch.context() as patch, pytest.raises(fault):
        patch.setattr(CausalLM, "head", faulty)
        llm.generate(["Hi"] * 3, GREEDY)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert [piece.token_ids[0] for piece in [first, *other]] == expected
    assert completion(llm, "Bye").token_ids == expected


def test_close_frees_the_model_and_never_raises(folder):
    def models():
        return weakref.WeakSet(thing for thing in gc.get_objects() if type(thing) is CausalLM)

    earlier = models()
    llm = LLM(folder, **EXACT)
    own = models() - earlier
    stream = llm.stream("Hi", GREEDY)
    next(stream)
    assert len(own) == 1
    llm.close()
    llm.close()
    assert len(own) == 0
    for call in (lambda: next(stream), lambda: llm.generate("Hi")):
        with pytest.raises(ValueError, match="closed"):
            call()
    assert gauges(llm) == (0, 0, 0)


def test_dummy_weights_need_only_the_config(tmp_path, folder):
    shutil.copy(folder / "config.json", tmp_path)
    ids = {"prompt_token_ids": [5, 6]}
    with LLM(tmp_path, load_format="dummy", device=torch.device("cpu"), dtype=torch.float32) as llm:
        output = completion(llm, ids)
        assert (output.text, len(output.token_ids)) == ("", 12)
        for call in (
            lambda: llm.generate("Hi"),
            lambda: llm.chat([{"role": "user", "content": "Hi"}]),
            lambda: llm.generate(ids, SamplingParams(stop="a")),
        ):
            with pytest.raises(ValueError, match="needs a tokenizer"):
                call()


@pytest.mark.parametrize(("skip", "rows"), [(True, 1), (False, 10)])
def test_a_long_prompt_sends_one_row_through_the_head(tmp_path, skip, rows):
    model = save_random_model(tmp_path, "qwen2", num_hidden_layers=1, num_attention_heads=3)
    with LLM(model, device="cpu", max_num_batched_tokens=512, skip_unused_logits=skip) as llm:
        llm.generate({"prompt_token_ids": random_tokens(5000)}, SamplingParams(max_tokens=1))
        stats = llm.stats()
    counted = {"steps": 10, "prompt_tokens": 5000, "generated_tokens": 1, "logit_rows": rows}
    zeros = "cached_tokens draft_tokens accepted_tokens preemptions compilations running waiting pages_in_use"
    assert stats == counted | dict.fromkeys(zeros.split(), 0)


def test_the_package_and_the_commands_import_nothing_heavy():
    code = (
        "import sys, octavo, octavo.cli; octavo.SamplingParams(); assert 'torch' not in sys.modules;"
        "import octavo.ops; assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, env=child_environment())
