"""Padding, as graphs and the warm-up use it, through a whole model on the references and on the portable kernels."""

import pytest
import torch

from octavo.checkpoint import open_checkpoint
from octavo.models import ModelOptions, load_model
from octavo.ops.backends import Backend
from octavo.runner.executor import Executor
from octavo.runner.memory import allocate_pools
from octavo.runner.warmup import padding_plan
from octavo.scheduler.plan import Admission, Capacity, Chunk, StepPlan
from tests.support.core import Answer, cache_bytes, check_greedy, greedy, spoil_caches
from tests.support.measures import PORTABLE
from tests.support.models import oracle, random_tokens, save_random_model

CAPACITY = Capacity(rows=2, pages=3, slots=2, page_size=16, step_tokens=32, max_model_len=32)
SMALL = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}


@pytest.mark.parametrize("backend", PORTABLE)
def test_padding_changes_no_answer_and_no_cache(tmp_path, device, backend):
    if device.type == "cuda":
        pytest.skip("FP32 models run on a CPU; test_core_gpu.py pads real graphs")
    folder = save_random_model(tmp_path, "qwen3_5_text", **SMALL)
    model = load_model(open_checkpoint(str(folder)), ModelOptions(dtype=torch.float32, backend=Backend(backend)))
    model.reserve_positions(CAPACITY.max_model_len)
    allocate_pools(model.caches(), CAPACITY.pages, CAPACITY.slots, CAPACITY.page_size, device)
    spoil_caches(model)
    executor, prompt = Executor(model, CAPACITY), random_tokens(16)

    prefill = StepPlan(
        admissions=[Admission(2, 2, prompt, 16, 18, greedy(), 0, frozenset())],
        new_pages=[(2, 0, 3), (2, 1, 1)],
        chunks=[Chunk(2, 0, prompt, 0, 2, samples=True)],
        top_logprobs={0: 2},
    )
    first = executor.launch(prefill).wait()
    assert executor.launch(padding_plan(CAPACITY, 1, 3)).wait().token_ids == [-1, -1]
    second = executor.launch(StepPlan(decode_rows=[0, 2, 0], max_decode_length=32, top_logprobs={1: 2})).wait()

    assert (second.token_ids[::2], second.logit_rows) == ([-1, -1], 1)
    answer = Answer([first.token_ids[0], second.token_ids[1]], [first.logprobs[0], second.logprobs[1]])
    check_greedy(oracle(folder), prompt, answer)
    written = [(pool != 0xFF).any(1).nonzero().flatten().tolist() for pool in cache_bytes(model)]
    assert written == [[2], [2], [1, 3], [1, 3]]
