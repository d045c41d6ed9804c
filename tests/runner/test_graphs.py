"""The padded steps that graphs capture, run without a capture: on a CPU, in FP32, where free memory holds NaN."""

import random

import pytest
import torch

from octavo.checkpoint import open_checkpoint
from octavo.models import ModelOptions, load_model
from octavo.ops.backends import Backend
from octavo.runner.graphs import Graphs
from octavo.runner.shapes import MAX_GRAPH_TOKENS, Shape, graph_shapes
from octavo.scheduler.plan import Capacity
from tests.runner.test_executor import SMALL
from tests.support.core import check_greedy, greedy, pools_of, prompts_of, run, running_core
from tests.support.measures import PORTABLE
from tests.support.models import oracle, save_random_model

DEFAULT = Capacity(rows=256, pages=9999, slots=256, page_size=128, step_tokens=8192, max_model_len=9999)


def smallest(shapes, step):
    return next((shape for shape in shapes if shape.serves(step)), None)


def test_common_steps_have_a_graph_that_adds_no_tile_of_tokens():
    shapes = graph_shapes(DEFAULT)
    steps = [Shape(tokens, 1, 0) for tokens in range(1, MAX_GRAPH_TOKENS + 1)]
    steps += [Shape(rows, 0, rows) for rows in range(1, 257)]
    steps += [Shape(300, 12, 0), Shape(512, 2, 3), Shape(2048, 5, 200), Shape(256, 1, 255)]
    for step in steps:
        assert -(-smallest(shapes, step).tokens // 128) == -(-step.tokens // 128)
    assert smallest(shapes, Shape(512, 1, 0)) == Shape(512, 2, 0)
    assert [smallest(shapes, step) for step in (Shape(2049, 1, 0), Shape(100, 17, 0), Shape(1100, 1, 1))] == [None] * 3
    assert len(shapes) <= 52


def test_shapes_stay_within_any_capacity():
    rng = random.Random(0)
    for _ in range(200):
        tokens = int(2 ** rng.uniform(0, 13))
        rows = rng.randint(1, min(tokens, 600))
        shapes = graph_shapes(Capacity(rows, 1, 1, 128, tokens, 9999))
        assert all(max(s.chunks, s.decoding) <= min(rows, s.tokens) <= s.tokens <= tokens for s in shapes)
        assert all(smallest(shapes, Shape(count, 0, count)) for count in range(1, rows + 1))
        assert smallest(shapes, Shape(min(tokens, MAX_GRAPH_TOKENS), 1, min(rows - 1, 256)))


@pytest.fixture
def nan_when_unwritten():
    torch.use_deterministic_algorithms(True)  # which makes `torch.empty` fill with NaN and the largest integer
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("backend", PORTABLE)
def test_padded_steps_leave_the_answers_and_caches_of_exact_ones(tmp_path, device, backend, nan_when_unwritten):
    if device.type == "cuda":
        pytest.skip("FP32 models run on a CPU; test_core_gpu.py replays real graphs")
    folder = save_random_model(tmp_path, "qwen3_5_text", **SMALL)
    prompts = prompts_of(3, 2, 25, 4)
    # The first stops on the device while a later step names it. The third prefills over a row that pads decoding.
    params = [greedy(4, stop_token_ids=[oracle(folder).logprobs(prompts[0])[-1].argmax().item()])]
    params += [greedy(4), greedy(2, prompt_logprobs=1), greedy(2)]
    pools, replayed = [], []
    for padded, name in (False, "reference"), (True, backend):
        model = load_model(open_checkpoint(str(folder)), ModelOptions(dtype=torch.float32, backend=Backend(name)))
        with running_core(model, max_model_len=32, max_num_seqs=4, max_num_batched_tokens=12) as core:
            executor = core._runner.executor

            def step(packed, shape, executor=executor):
                replayed.append(shape)
                return executor.run(packed, shape)

            if padded:
                shapes = [Shape(3, 0, 3), Shape(12, 4, 3)]
                executor.graphs = Graphs(model, shapes, lambda work, rehearse: work)
                for shape in shapes:
                    executor.graphs.capture(shape, step)
            for prompt, answer in zip(prompts, run(core, prompts, params), strict=True):
                check_greedy(oracle(folder), prompt, answer)
            pools.append(pools_of(model))
    assert (len(replayed), set(replayed)) == (core.stats()["steps"], set(shapes))
    torch.testing.assert_close(*pools, equal_nan=True, atol=1e-3, rtol=1e-3)
