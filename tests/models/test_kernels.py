"""Whole models on the GPU kernels, which the interpreter runs where there is no GPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from octavo.ops.backends import Backend
from tests.support.measures import relative_error
from tests.support.models import Oracle, mean_kl, random_tokens, save_random_model
from tests.support.stepping import Stepper, load, logits_of

pytest.importorskip("triton")

FP8 = {"dtype": torch.bfloat16, "quantization": "fp8", "kv_cache_dtype": "fp8"}
SMALL = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "num_attention_heads": 4,
}


def test_a_hybrid_model_on_the_portable_kernels(tmp_path, device):
    folder, tokens = save_random_model(tmp_path, "qwen3_5", dtype=torch.bfloat16, **SMALL), random_tokens(7)
    exact = Oracle(folder).logits(tokens)
    for options, limit in (({"dtype": torch.bfloat16}, 0.002), (FP8, 0.1)):
        model = load(folder, device=device, backend=Backend("triton"), **options)
        assert mean_kl(exact, logits_of(model, tokens, decoded=1)) < limit


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "dtype"), [("llama", torch.float16), ("qwen3", torch.bfloat16)])
def test_other_families_on_the_gpu(tmp_path, device, family, dtype):
    folder, tokens = save_random_model(tmp_path, family, dtype=dtype), random_tokens(131)
    model = load(folder, device=device)
    assert model.dtype == dtype
    assert mean_kl(Oracle(folder).logits(tokens), logits_of(model, tokens, decoded=4)) < 0.002


class TorchKernels(TorchDispatchMode):
    """Lists the torch ops that would launch a kernel."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and "empty" not in op.__name__:
            self.names.append(op.__name__)
        return op(*args, **kwargs or {})


def test_no_torch_kernel_runs_between_ours(tmp_path, device, monkeypatch):
    folder = save_random_model(tmp_path, "qwen3_5", **SMALL)
    backend = Backend("auto" if device.type == "cuda" else "triton")
    stepper = Stepper(load(folder, device=device, backend=backend, **FP8), 7, rows=2)
    stepper.lengths[0] = 6
    token_ids, batch = stepper.batch(decode={0: [5]}, prefill={1: random_tokens(6)})
    embeddings = stepper.model.embed(token_ids)
    if device.type == "cpu":
        monkeypatch.setattr("triton.runtime.interpreter.GridExecutor.__call__", lambda *args, **kwargs: None)
    stepper.model.forward(embeddings, batch)
    with TorchKernels() as kernels:
        stepper.model.forward(embeddings, batch)
    assert kernels.names == ["add.Tensor"]  # of the stream's two terms, after the last layer


@pytest.mark.gpu
def test_a_decode_step_replays_from_a_graph(tmp_path, device):
    model = load(save_random_model(tmp_path, "qwen3_5", **SMALL), device=device, **FP8)
    tokens = random_tokens(7)
    expected = logits_of(model, tokens, decoded=1)[-1:]
    stepper = Stepper(model, 7)
    stepper.step(prefill={0: tokens[:-1]})
    token_ids, batch = stepper.batch(decode={0: [0]})
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model.head(model.final_norm(model.forward(model.embed(token_ids), batch)))
    token_ids.fill_(tokens[-1])
    graph.replay()
    assert relative_error(logits.cpu(), expected) < 1e-6
