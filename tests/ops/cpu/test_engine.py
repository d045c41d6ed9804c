"""Threads, graphs and the fallback, through whole models."""

import logging
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from numba.core.codegen import get_host_cpu_features

from octavo import LLM, SamplingParams
from octavo.log import warn_once
from octavo.ops.cpu import rows
from octavo.ops.cpu.graph import Graph
from octavo.ops.cpu.launch import Crowding
from octavo.ops.norm import rms_norm
from tests.support.models import oracle, random_tokens, save_random_model
from tests.support.processes import ROOT, child_environment

TOKENS = random_tokens(140)
SETTINGS = dict(device="cpu", dtype="float32", backend="cpu", max_model_len=160)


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


def generate(llm, prompts, counts):
    params = [SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0) for count in counts]
    return [result.outputs[0] for result in llm.generate([{"prompt_token_ids": ids} for ids in prompts], params)]


def check_against_transformers(folder, prompt, output):
    tokens = list(output.token_ids)
    exact = oracle(folder).logits(prompt + tokens)[len(prompt) - 1 : -1].log_softmax(1).max(1)
    assert tokens == exact.indices.tolist()
    logprobs = [top[token].logprob for token, top in zip(tokens, output.logprobs, strict=True)]
    assert logprobs == pytest.approx(exact.values.tolist(), abs=1e-3)


@pytest.mark.parametrize("eager", [False, True])
def test_steps_match_transformers_across_a_page_and_replay_unless_eager(folder, replays, eager):
    prompts = [TOKENS[:120], TOKENS[:5]]
    with LLM(folder, enforce_eager=eager, **SETTINGS) as llm:
        for prompt, output in zip(prompts, generate(llm, prompts, [20, 6]), strict=True):
            check_against_transformers(folder, prompt, output)
    assert (len(replays), len(set(replays))) == ((0, 0) if eager else (17, 2))


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_quantized_steps_replay_as_they_run(folder, replays, quantization):
    outputs = []
    for eager in False, True:
        with LLM(folder, enforce_eager=eager, quantization=quantization, **SETTINGS) as llm:
            outputs += generate(llm, [TOKENS[:9]], [6])
    assert outputs[0].logprobs == outputs[1].logprobs and len(replays) == 4


def test_a_model_that_needs_torch_ops_is_never_replayed(tmp_path, replays, caplog):
    warn_once.cache_clear()
    folder = save_random_model(tmp_path, "llama", head_dim=24)
    with caplog.at_level(logging.WARNING, "octavo"), LLM(folder, **SETTINGS) as llm:
        check_against_transformers(folder, TOKENS[:9], *generate(llm, [TOKENS[:9]], [4]))
    assert not replays and "calls each op from Python" in caplog.text


def test_a_graph_keeps_what_its_launches_point_at():
    inputs = [torch.randn(2, 8), torch.ones(8)]
    graph, watched = Graph(lambda: rms_norm(*inputs, 1e-6)), [weakref.ref(x) for x in inputs]
    inputs.clear()
    x, _ = watched[0]().normal_(), watched[1]().fill_(2)
    graph.replay()
    torch.testing.assert_close(graph.outputs[0].plain, 2 * torch.rms_norm(x, [8], eps=1e-6))


def test_a_replay_stops_at_a_launch_that_fails():
    table, picks, addend = torch.ones(4, 8), torch.tensor([3]), torch.ones(1, 8)
    graph = Graph(lambda: (rows.add(rows.convert(table, 8, torch.float32, picks), addend),))
    picks[0], addend[0] = 4, 5
    with pytest.raises(ValueError, match="outside the vocabulary"):
        graph.replay()
    assert (graph.outputs[0] == 2).all()


def test_a_graph_notices_what_torch_computes():
    x, gain = torch.randn(2, 8), torch.ones(8)
    assert Graph(lambda: rms_norm(x[:1].contiguous(), gain, 1e-6)).obstacle is None
    assert "mul" in Graph(lambda: rms_norm(x * 2, gain, 1e-6)).obstacle
    assert "zero_" in Graph(lambda: (x.zero_(),)).obstacle


def test_engines_generate_from_several_threads_at_once(folder):
    expected = oracle(folder).greedy(TOKENS[:12], 10)

    def tokens(llm):
        return list(generate(llm, [TOKENS[:12]], [10])[0].token_ids)

    with LLM(folder, **SETTINGS) as first, LLM(folder, **SETTINGS) as second, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(tokens, [first, second] * 2)) == [expected] * 4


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


NORMALIZE = """
import torch
from octavo.ops.norm import rms_norm
x = torch.randn(2, 8)
torch.testing.assert_close(rms_norm(x, torch.ones(8), 1e-6)[0].plain, torch.rms_norm(x, [8], eps=1e-6))
"""
REFUSE = """
import pytest
with pytest.raises(ValueError, match="numba cannot be imported"):
    rms_norm(x, torch.ones(8), 1e-6, backend="cpu")
"""


def stderr_of(script, **variables):
    environment = child_environment(ROOT / "src") | variables
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.parametrize("error", ["ModuleNotFoundError", "AttributeError"])
def test_without_a_working_numba_torch_serves_and_says_why(tmp_path, error):
    (tmp_path / "numba.py").write_text(f"raise {error}")
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r})" + NORMALIZE + REFUSE
    assert stderr_of(script).count("numba cannot be imported") == 1


def test_kernels_run_though_their_cache_is_damaged(tmp_path):
    stderr_of(NORMALIZE, NUMBA_CACHE_DIR=str(tmp_path))
    for size, path in enumerate(tmp_path.rglob("*.nbi")):
        path.write_bytes(path.read_bytes()[: 40 * size])
    assert stderr_of(NORMALIZE, NUMBA_CACHE_DIR=str(tmp_path)).count("their cache is damaged") == 1


def test_kernels_run_with_nowhere_to_cache_them():
    script = "from numba.core.caching import CacheImpl; CacheImpl._locator_classes = []" + NORMALIZE
    assert stderr_of(script).count("their cache cannot be written") == 1


PRODUCTS = """
import torch
from octavo.formats import Scheme, quantize_weight
from octavo.formats.activation import Activation
from octavo.ops.cpu.compiler import has_feature
from octavo.ops.gemm.arranged import arrange_weight, linear
torch.manual_seed(0)
x = Activation(torch.randn(13, 700))
weights = [quantize_weight(torch.randn(112, 700), scheme) for scheme in (Scheme.FP8, Scheme.INT8, Scheme.INT8_BLOCK)]
products = [linear(x, arrange_weight(w, backend="cpu"), None, dtype=torch.float32, backend="cpu") for w in weights]
torch.save((has_feature("avx512bw"), torch.stack(products)), {path!r})
"""


def test_widened_products_are_the_same_with_and_without_avx_512(tmp_path):
    features = get_host_cpu_features()
    if "+avx512bw" not in features:
        pytest.skip("this processor has no AVX-512")
    runs = []
    for chosen in features, features.replace("+avx512", "-avx512"):
        stderr_of(PRODUCTS.format(path=str(tmp_path / "products.pt")), NUMBA_CPU_FEATURES=chosen)
        runs.append(torch.load(tmp_path / "products.pt"))
    (wide, with_it), (narrow, without_it) = runs
    assert wide and not narrow
    assert with_it.equal(without_it)
