import inspect
import itertools

import pytest
import torch

from octavo.ops.gdn import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from tests.support.delta_rule import exact_rule, unit
from tests.support.measures import ALL_BACKENDS, PORTABLE, relative_error

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# A few roundings to the inputs' dtype.
LIMITS = {BF16: 6e-3, FP16: 1e-3, FP32: 1e-5}
RULES = pytest.mark.parametrize(
    "rule", [chunk_gated_delta_rule, fused_recurrent_gated_delta_rule], ids=["chunk", "recurrent"]
)
BACKENDS = pytest.mark.parametrize("backend", PORTABLE)
WITH_HOPPER = pytest.mark.parametrize("backend", ALL_BACKENDS)
NORMALIZED = {"use_qk_l2norm_in_kernel": True, "output_final_state": True}


def inputs(tokens, device, dtype=BF16, heads=(1, 2), dims=(128, 128), batch=1):
    q, k = (torch.randn(batch, tokens, heads[0], dims[0], device=device).to(dtype) for _ in range(2))
    v = torch.randn(batch, tokens, heads[1], dims[1], device=device).to(dtype)
    g, beta = (torch.rand(batch, tokens, heads[1], device=device) for _ in range(2))
    return [q, k, v, -0.05 * g, beta]


def starts_of(lengths, device, dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype, device=device)


def indices(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_exact(tensors, starts, initial, out, final, limit, **options):
    """Judges each sequence alone, so that a long one hides no fault of a short one."""
    tensors, out = [x.flatten(0, 1) for x in tensors], out.flatten(0, 1)
    for n, (start, end) in enumerate(itertools.pairwise(starts)):
        exact_out, exact_state = exact_rule(*(x[start:end] for x in tensors), initial[n], **options)
        assert relative_error(out[start:end], exact_out) < limit
        assert final[n] is None or relative_error(final[n], exact_state) < limit


@RULES
@BACKENDS
@pytest.mark.parametrize(
    ("dtype", "heads", "dims", "index"),
    [
        (BF16, (1, 2), (128, 128), torch.int32),
        (FP16, (1, 1), (256, 40), torch.int64),
        (FP32, (2, 4), (20, 7), torch.int32),
    ],
)
def test_ragged_sequences_match_fp64(rule, backend, dtype, heads, dims, index, device):
    lengths = [0, 1, 65, 0, 3] if rule is fused_recurrent_gated_delta_rule else [0, 1, 63, 64, 0, 65, 200, 0]
    if rule is fused_recurrent_gated_delta_rule and device.type == "cpu":
        lengths[2] = 9
    tensors, starts = inputs(sum(lengths), device, dtype, heads, dims), starts_of(lengths, device, index)
    initial = torch.randn(len(lengths), heads[1], *dims, device=device)
    before = initial.clone()
    out, final = rule(*tensors, initial_state=initial, cu_seqlens=starts, backend=backend, **NORMALIZED)
    assert out.dtype == dtype and out.shape == tensors[2].shape and final.dtype == FP32
    assert torch.equal(initial, before) and torch.equal(final[0], initial[0])
    assert_exact(tensors, starts.tolist(), initial, out, final, LIMITS[dtype])


@RULES
@BACKENDS
def test_a_batch_of_strided_tensors_with_its_own_scale_and_no_state(rule, backend, device):
    q, k, v, g, beta = inputs(18, device, FP32, (1, 2), (16, 16), batch=3)
    q, k = torch.cat([unit(q), unit(k)], dim=2).split(1, dim=2)
    tensors = q, k, v.transpose(2, 3).contiguous().transpose(2, 3), g, beta.bfloat16()
    out, final = rule(*tensors, scale=0.7, backend=backend)
    assert final is None
    assert_exact(tensors, [0, 18, 36, 54], [None] * 3, out, [None] * 3, LIMITS[FP32], scale=0.7, normalize=False)


@WITH_HOPPER
@pytest.mark.parametrize("case", ["no decay", "strong decay", "resets", "one key", "similar keys", "zero keys"])
def test_hard_inputs_stay_accurate(backend, case, device):
    q, k, _, g, beta = tensors = inputs(192, device)
    if case == "strong decay":
        g *= 2000
    elif case == "resets":
        g[:, ::7], g[:, 100] = -1e4, -torch.inf
    else:
        g *= 1e-6
    if case in ("one key", "similar keys"):
        k.copy_(k[:, :1] + (0.1 * k if case == "similar keys" else 0))
        q += k
        beta.copy_(1 - 0.02 * beta)
    if case == "zero keys":
        k[:, ::2], q[:, ::3] = 0, 0
    starts, initial = starts_of([192], device), torch.randn(1, 2, 128, 128, device=device) / 10
    out, final = chunk_gated_delta_rule(
        *tensors, initial_state=initial, cu_seqlens=starts, backend=backend, **NORMALIZED
    )
    # With one key, 64 rounded corrections cancel down to one value.
    limit = LIMITS[BF16] * (4 if case in ("one key", "similar keys") else 1)
    assert_exact(tensors, [0, 192], initial, out, final, limit)


@BACKENDS
def test_short_keys_and_large_values_fit_fp16(backend, device):
    _, k, v, _, _ = tensors = inputs(40, device, FP16, (1, 1), (256, 40))
    k *= 1e-4
    v *= 1000
    starts, initial = starts_of([40], device, torch.int64), torch.zeros(1, 1, 256, 40, device=device)
    out, final = chunk_gated_delta_rule(
        *tensors, initial_state=initial, cu_seqlens=starts, backend=backend, **NORMALIZED
    )
    assert_exact(tensors, [0, 40], initial, out, final, LIMITS[FP16])


@RULES
@WITH_HOPPER
def test_slots_in_a_pool_of_nan(rule, backend, device):
    lengths, reads, writes = [3, 2, 4, 1, 0, 2], [0, 2, 3, 5, 6, 0], [1, 2, 4, 0, 7, 0]
    tensors, starts = inputs(sum(lengths), device), starts_of(lengths, device)
    pool = torch.full((9, 2, 128, 128), torch.nan, device=device)
    pool[[2, 3, 5, 6]] = torch.randn(4, 2, 128, 128, device=device)
    before = pool.clone()
    slots = {"read_slots": indices(device, *reads), "write_slots": indices(device, *writes)}
    out, state = rule(*tensors, initial_state=pool, cu_seqlens=starts, backend=backend, **slots, **NORMALIZED)
    assert state is pool
    initial, final = [before[n] if n else None for n in reads], [pool[n] if n else None for n in writes]
    assert_exact(tensors, starts.tolist(), initial, out, final, LIMITS[BF16])
    assert pool[[0, 8]].isnan().all() and torch.equal(pool[[3, 5, 6]], before[[3, 5, 6]])


@RULES
@BACKENDS
@pytest.mark.parametrize(("batch", "tokens"), [(0, 5), (2, 0)])
def test_nothing_to_do(rule, backend, batch, tokens, device):
    tensors = inputs(tokens, device, FP32, (1, 1), (16, 16), batch)
    out, final = rule(*tensors, output_final_state=True, backend=backend)
    assert out.shape == (batch, tokens, 1, 16)
    assert torch.equal(final, torch.zeros(batch, 1, 16, 16, device=device))


@RULES
def test_the_reference_matches_transformers(rule):
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    oracle = (
        qwen.torch_chunk_gated_delta_rule if rule is chunk_gated_delta_rule else qwen.torch_recurrent_gated_delta_rule
    )
    # Where flash-linear-attention is installed, a decorator would call that instead.
    oracle = inspect.unwrap(oracle)
    tensors = inputs(150, "cpu", FP32, (3, 3), (32, 24), batch=2)
    options = {"initial_state": torch.randn(2, 3, 32, 24), **NORMALIZED}
    for ours, theirs in zip(rule(*tensors, **options), oracle(*tensors, **options), strict=True):
        assert relative_error(ours, theirs) < LIMITS[FP32]


@RULES
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": torch.zeros(1, 4, 2, 9)}, "k must have shape"),
        ({"v": torch.zeros(1, 4, 3, 8)}, "multiple of the 2 key heads"),
        ({"v": torch.zeros(1, 4, 4, 257)}, "value head size"),
        ({"v": torch.zeros(1, 4, 4, 8).half()}, "v must have dtype float32"),
        ({"g": torch.zeros(1, 4, 2)}, "g must have shape"),
        ({"scale": torch.nan}, "scale"),
        ({"initial_state": torch.zeros(1, 4, 8, 8).half()}, "initial_state must have dtype"),
        ({"cu_seqlens": torch.tensor([0.0, 4.0])}, "cu_seqlens must have dtype"),
        ({"cu_seqlens": torch.tensor([0, 3, 2, 4])}, "must rise"),
        ({"cu_seqlens": torch.tensor([0, 5])}, "must rise"),
        ({"read_slots": torch.tensor([1])}, "go together"),
        (
            {
                "initial_state": torch.zeros(2, 4, 8, 8),
                "read_slots": torch.tensor([1]),
                "write_slots": torch.tensor([2]),
            },
            "write_slots must name slots from 0 to 1",
        ),
    ],
)
def test_bad_arguments_are_named(rule, changes, message):
    arguments = dict(zip(["q", "k", "v", "g", "beta"], inputs(4, "cpu", FP32, (2, 4), (8, 8)), strict=True))
    with pytest.raises(ValueError, match=message):
        rule(**arguments | changes)


@WITH_HOPPER
def test_nan_stays_in_its_sequence(backend, device):
    tensors, starts = inputs(90, device), starts_of([70, 20], device)
    for x in tensors:
        x[:, 70:] = torch.nan
    initial = torch.randn(2, 2, 128, 128, device=device)
    out, final = chunk_gated_delta_rule(
        *tensors, initial_state=initial, cu_seqlens=starts, backend=backend, **NORMALIZED
    )
    assert_exact(tensors, [0, 70], initial, out, final, LIMITS[BF16])
    assert out[:, 70:].isnan().all()


@pytest.mark.hopper
def test_the_hopper_kernel_on_small_fp16_heads_without_states(device):
    tensors = inputs(130, device, FP16, (2, 2), (64, 64), batch=2)
    out, _ = chunk_gated_delta_rule(*tensors, use_qk_l2norm_in_kernel=True, backend="hopper")
    assert_exact(tensors, [0, 130, 260], [None] * 2, out, [None] * 2, LIMITS[FP16])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ALL_BACKENDS[1:])
def test_long_sequences_are_accurate_and_repeat(backend, device):
    lengths = [1500, 0, 777, 1, 64]
    tensors, starts = inputs(sum(lengths), device, heads=(16, 48)), starts_of(lengths, device)
    options = {
        "initial_state": torch.randn(5, 48, 128, 128, device=device),
        "backend": backend,
        "cu_seqlens": starts,
        **NORMALIZED,
    }
    out, final = chunk_gated_delta_rule(*tensors, **options)
    assert_exact(tensors, starts.tolist(), options["initial_state"], out, final, LIMITS[BF16])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        again, final_again = chunk_gated_delta_rule(*tensors, **options)
    for _ in range(5):
        graph.replay()
        assert torch.equal(again, out) and torch.equal(final_again, final)


def run_both_rules(dtype, dims, backend):
    for rule in chunk_gated_delta_rule, fused_recurrent_gated_delta_rule:
        rule(*inputs(70, "cpu", dtype, (2, 4), dims), use_qk_l2norm_in_kernel=True, backend=backend)


@pytest.mark.parametrize(
    ("dtype", "dims", "backend"), [(FP16, (256, 256), "triton"), (FP32, (24, 40), "triton"), (FP16, (64, 64), "hopper")]
)
def test_the_kernels_compile_for_sm_90(compile_for_sm_90, dtype, dims, backend):
    builds = compile_for_sm_90(run_both_rules, dtype, dims, backend)
    assert len(builds) == 3
    for build in builds:
        build.check()


def test_the_hopper_kernel_says_why_it_refuses(compile_for_sm_90):
    with pytest.raises(ValueError, match="key heads of 64 or 128"):
        compile_for_sm_90(run_both_rules, BF16, (96, 128), "hopper")
