"""Threads, graphs and the fallback, through whole models."""

import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from octavo import LLM, SamplingParams
from octavo.log import warn_once
from octavo.ops.cpu.graph import Graph
from octavo.ops.cpu.launch import Crowding
from octavo.ops.norm import rms_norm
from tests.support.models import oracle, random_tokens, save_random_model
from tests.support.processes import ROOT, child_environment
from tests.support.stepping import Stepper, load, logits_of

TOKENS = random_tokens(140)


@pytest.fixture(scope="module", params=["qwen2", "qwen3_5"])
def folder(request, tmp_path_factory):
    return save_random_model(
        tmp_path_factory.mktemp("model"), request.param, head_dim=32, intermediate_size=176, hidden_size=96
    )


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], Graph.replay
    monkeypatch.setattr(Graph, "replay", lambda graph: (calls.append(graph), replay(graph)))
    return calls


def test_replayed_steps_match_transformers_across_a_page_and_after_new_pools(folder, replays):
    model, exact = load(folder, dtype=torch.float32), oracle(folder).logits(TOKENS)
    with torch.inference_mode():
        torch.testing.assert_close(logits_of(model, TOKENS, decoded=20), exact, atol=1e-3, rtol=0)
    assert len(replays) == 19

    stepper = Stepper(model, 200, rows=2)
    stepper.step(prefill={0: TOKENS[:5], 1: TOKENS[:30]})
    for step in range(4):
        with torch.inference_mode(step == 0):
            logits = stepper.step(decode={1: [TOKENS[30 + step]], 0: [TOKENS[5 + step]]})
        torch.testing.assert_close(logits, exact[[30 + step, 5 + step]], atol=1e-3, rtol=0)
    assert len(replays) == 22 and len(set(replays)) == 2


def test_a_model_that_needs_torch_ops_is_never_replayed(tmp_path, replays, caplog):
    warn_once.cache_clear()
    folder = save_random_model(tmp_path, "llama", head_dim=24)
    with caplog.at_level(logging.WARNING, "octavo"):
        logits = logits_of(load(folder, dtype=torch.float32), TOKENS[:9], decoded=3)
    torch.testing.assert_close(logits, oracle(folder).logits(TOKENS[:9]), atol=1e-3, rtol=0)
    assert not replays and "calls each op from Python" in caplog.text


def test_a_graph_notices_what_torch_computes():
    x, gain = torch.randn(2, 8), torch.ones(8)
    assert Graph(lambda: rms_norm(x[:1].contiguous(), gain, 1e-6)).obstacle is None
    assert "mul" in Graph(lambda: rms_norm(x * 2, gain, 1e-6)).obstacle
    assert "zero_" in Graph(lambda: (x.zero_(),)).obstacle


def test_engines_generate_from_several_threads_at_once(folder):
    expected = oracle(folder).greedy(TOKENS[:12], 10)

    def generate(llm):
        params = SamplingParams(temperature=0, max_tokens=10, ignore_eos=True)
        return list(llm.generate([{"prompt_token_ids": TOKENS[:12]}], params)[0].outputs[0].token_ids)

    settings = dict(device="cpu", dtype="float32", backend="cpu", max_model_len=64)
    with LLM(folder, **settings) as first, LLM(folder, **settings) as second, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(generate, [first, second] * 2)) == [expected] * 4


def test_stalling_threads_are_halved_and_tried_again_ever_later():
    crowding = Crowding()
    crowding.observe(8, seconds=1, stalled=0.1, now=1)
    assert crowding.threads(8, now=1) == 8
    crowding.observe(8, seconds=1, stalled=0.5, now=2)
    assert [crowding.threads(8, now) for now in (2.05, 2.15)] == [4, 8]
    crowding.observe(8, seconds=1, stalled=0.5, now=3)
    assert [crowding.threads(8, now) for now in (3.15, 3.25)] == [4, 8]
    crowding.observe(8, seconds=1, stalled=0, now=4)
    crowding.observe(2, seconds=1, stalled=0.5, now=5)
    assert [crowding.threads(8, now) for now in (5.05, 5.15)] == [1, 8]


WITHOUT_NUMBA = """
import sys, pytest, torch
sys.modules["numba"] = None
from octavo.ops.norm import rms_norm
x = torch.randn(2, 8)
torch.testing.assert_close(rms_norm(x, torch.ones(8), 1e-6)[0].plain, torch.rms_norm(x, [8], eps=1e-6))
with pytest.raises(ValueError, match="numba cannot be imported"):
    rms_norm(x, torch.ones(8), 1e-6, backend="cpu")
"""


def test_without_numba_torch_serves_and_says_why():
    command = [sys.executable, "-c", WITHOUT_NUMBA]
    done = subprocess.run(command, capture_output=True, text=True, env=child_environment(ROOT / "src"))
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("numba cannot be imported") == 1
