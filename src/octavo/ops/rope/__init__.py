"""Everything between the QKV projection and attention, in one kernel."""

from typing import get_args

import torch
from torch import Tensor

from octavo.ops.backends import Backend
from octavo.ops.checks import INDICES, check_tensor, with_dense_rows
from octavo.ops.cpu import refusal as cpu_refusal
from octavo.ops.kv_cache import check_write
from octavo.ops.rope import reference
from octavo.ops.rope.reference import QueryQuantization


def rope_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    locations: Tensor,
    *,
    q_gain: Tensor | None = None,
    k_gain: Tensor | None = None,
    eps: float = 1e-6,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    query_quantization: QueryQuantization = "none",
    backend: Backend | str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """Normalize and rotate `q` and `k`, write `k` and `v` to the caches, and quantize `q`.

    `q` is `[tokens, Hq, D]`; `k` and `v` are `[tokens, Hkv, D]`. `cos_sin` is FP32 `[positions, R]`, cosines and then
    sines, and turns the first R dimensions. Returns the queries and, under "per_token", their scales `[tokens, Hq]`.
    """
    check_write(k, v, k_cache, v_cache, locations, k_scale, v_scale)
    tokens, _, head_dim = k.shape
    check_tensor("q", q, (tokens, "Hq", head_dim), [k.dtype], k.device)
    check_tensor("positions", positions, (tokens,), INDICES, k.device)
    check_tensor("cos_sin", cos_sin, ("positions", "R"), [torch.float32], k.device)
    if cos_sin.shape[1] % 2 or not 0 < cos_sin.shape[1] <= head_dim:
        raise ValueError(f"cos_sin must have an even width of at most {head_dim}, not {cos_sin.shape[1]}")
    for name, gain in (("q_gain", q_gain), ("k_gain", k_gain)):
        if gain is not None:
            check_tensor(name, gain, (head_dim,), [torch.float32], k.device)
    if query_quantization not in get_args(QueryQuantization):
        raise ValueError(f"query_quantization must be one of {get_args(QueryQuantization)}, not {query_quantization!r}")
    backend = Backend.of(backend)
    rotation = reference.Rotation(positions.contiguous(), cos_sin.contiguous(), q_gain, k_gain, eps)
    target = reference.CacheTarget(k_cache, v_cache, locations.contiguous(), k_scale, v_scale)
    choice = backend.choose("rope_and_cache", q.device, cpu=lambda: cpu_refusal() or _cpu_refusal(q))
    if choice == "reference":
        return reference.rope_and_cache(q, k, v, rotation, target, query_quantization)
    q, k, v = map(with_dense_rows, (q, k, v))
    if choice == "cpu":
        from octavo.ops.rope import cpu

        return cpu.rope_and_cache(q, k, v, rotation, target, query_quantization)
    from octavo.ops.rope import portable

    return portable.rope_and_cache(q, k, v, rotation, target, query_quantization, backend)


def _cpu_refusal(q: Tensor) -> str | None:
    from octavo.ops.rope import cpu

    return cpu.refusal(q)
