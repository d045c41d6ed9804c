import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import apply_rotary_pos_emb

from octavo.formats import FP8
from octavo.ops import allocate_kv_cache, write_kv_cache
from octavo.ops.rope import rope_and_cache
from tests.support.measures import PORTABLE, relative_error

BF16 = torch.bfloat16
UNTOUCHED = 3.0


def filled_cache(dtype, device, *, plain=False, head_dim=64, pages=8):
    shape = pages, 16, 2, head_dim
    caches = (
        [torch.empty(shape, dtype=dtype, device=device) for _ in "kv"]
        if plain
        else allocate_kv_cache(*shape, dtype, device)
    )
    return [cache.fill_(UNTOUCHED) for cache in caches]


def scattered(tokens, device):
    locations = torch.randperm(128, device=device)[:tokens]
    locations[1::4] = -1
    return locations


def holding(x, locations, like):
    """What a cache should hold, as `[locations, heads, D]`."""
    expected = torch.full_like(like.double().flatten(0, 1), UNTOUCHED)
    expected[locations[locations >= 0]] = x[locations >= 0].double()
    return expected


@pytest.mark.parametrize("backend", PORTABLE)
@pytest.mark.parametrize(("dtype", "plain"), [(BF16, False), (FP8, False), (FP8, True)])
@pytest.mark.parametrize("tokens", [0, 5, 70])
def test_write(device, backend, dtype, plain, tokens):
    caches, locations = filled_cache(dtype, device, plain=plain, head_dim=40), scattered(tokens, device)
    key, value = torch.randn(tokens, 2, 2, 40, device=device).bfloat16().unbind(2)
    value[:1, 0, 0] = 2000
    scales = torch.tensor([0.3], device=device), torch.tensor(1.7, device=device)
    write_kv_cache(key, value, *caches, locations, *scales, backend=backend)
    for x, cache, scale in zip((key, value), caches, scales, strict=True):
        stored = (x.double() / scale.double()).float().clamp(-448, 448).to(FP8) if dtype == FP8 else x
        assert torch.equal(cache.double().flatten(0, 1), holding(stored, locations, cache))


@pytest.mark.gpu
def test_write_beyond_32_bit_offsets(device):
    pages = (1 << 31) // (16 * 2 * 64) + 2
    k, v = filled_cache(FP8, device, pages=pages)
    x = torch.randn(1, 2, 64, device=device).to(FP8).bfloat16()
    write_kv_cache(x, x, k, v, torch.tensor([pages * 16 - 1], dtype=torch.int32, device=device))
    assert torch.equal(k[-1, -1].bfloat16(), x[0]) and torch.equal(v[-1, -1].bfloat16(), x[0])


@pytest.mark.parametrize("backend", PORTABLE)
@pytest.mark.parametrize(
    ("tokens", "head_dim", "rotary", "normed", "dtype", "quantization"),
    [
        (5, 256, 64, True, FP8, "per_token"),
        (70, 64, 64, False, FP8, "k_scale"),
        (70, 40, 10, True, BF16, "none"),
    ],
)
def test_rope_and_cache(device, backend, tokens, head_dim, rotary, normed, dtype, quantization):
    caches, locations = filled_cache(dtype, device, head_dim=head_dim), scattered(tokens, device)
    q = torch.randn(tokens, 3, 2 * head_dim, device=device).bfloat16()[..., :head_dim]
    k, v = torch.randn(tokens, 2, 2, head_dim, device=device).bfloat16().unbind(1)
    positions, angles = torch.randint(50, (tokens,), device=device).int(), torch.randn(50, rotary // 2, device=device)
    gains = [torch.randn(head_dim, device=device) if normed else None for _ in "qk"]
    if normed:
        gains[0] *= 100  # K's scale would clip these queries
    k_scale, v_scale = torch.tensor([0.05], device=device), torch.tensor([0.2], device=device)
    queries, q_scale = rope_and_cache(
        q, k, v, positions, torch.cat([angles.cos(), angles.sin()], 1), *caches, locations, q_gain=gains[0],
        k_gain=gains[1], eps=1e-2, k_scale=k_scale, v_scale=v_scale, query_quantization=quantization, backend=backend,
    )  # fmt: skip

    inputs = [
        torch.nn.functional.rms_norm(x.double(), [head_dim], gain.double(), 1e-2) if normed else x.double()
        for x, gain in zip((q, k), gains, strict=True)
    ]
    turns = angles[positions].double().repeat(1, 2)
    exact_q, exact_k = apply_rotary_pos_emb(*inputs, turns.cos(), turns.sin())
    tolerance = 0.03 if dtype == FP8 else 0.003
    descale = {"per_token": q_scale, "k_scale": k_scale, "none": torch.ones_like(k_scale)}[quantization]
    assert queries.dtype == dtype and (q_scale is not None) == (quantization == "per_token")
    assert relative_error(queries.double() * descale[..., None], exact_q) < tolerance
    kept = locations >= 0
    for exact, cache, scale in ((exact_k, caches[0], k_scale), (v, caches[1], v_scale)):
        stored = cache.double().flatten(0, 1)
        assert relative_error(stored[locations[kept]] * (scale if dtype == FP8 else 1), exact[kept]) < tolerance
        stored[locations[kept]] = UNTOUCHED
        assert (stored == UNTOUCHED).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((0, 16, 1, 64, BF16), "num_pages"), ((1, 24, 1, 64, BF16), "page_size"), ((1, 16, 1, 64, torch.int8), "dtype")],
)
def test_allocate_refuses(arguments, message):
    with pytest.raises(ValueError, match=message):
        allocate_kv_cache(*arguments, "cpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(key=torch.zeros(1, 3, 64)), "key must have shape"),
        (dict(value=torch.zeros(2, 2, 64)), "value must have shape"),
        (dict(slot_mapping=torch.zeros(1)), "slot_mapping must have dtype"),
        (dict(slot_mapping=torch.tensor([128])), "the cache has 128 slots"),
        (dict(k_scale=torch.tensor([1.0, 2.0])), "k_scale"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_write_refuses(change, message):
    k, v = filled_cache(FP8, "cpu")
    x = torch.zeros(1, 2, 64)
    with pytest.raises(ValueError, match=message):
        write_kv_cache(**dict(key=x, value=x, k=k, v=v, slot_mapping=torch.tensor([0])) | change)
