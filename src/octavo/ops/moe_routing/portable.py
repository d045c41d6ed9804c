"""Two kernels: the logits, with their sum split over programs where tokens are few, and a warp per token to choose."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.ops.backends import Backend
from octavo.ops.device_code import await_inputs, launch
from octavo.ops.gemm import thin
from octavo.ops.gemm.arranged import is_thin
from octavo.ops.moe_routing.problem import Router

# Keys below those of every merit.
_TAKEN = tl.constexpr(-(2**31) + 1)
_DROPPED = tl.constexpr(-(2**31) + 2)


def route(x: Tensor, router: Router, token_ids: Tensor | None, backend: Backend) -> tuple[Tensor, Tensor]:
    routing, logits = router.routing, _logits(x, router.weight, backend)
    tokens, splits, columns = logits.shape
    weights, ids = (x.new_empty((tokens, routing.slots), dtype=dtype) for dtype in (torch.float32, torch.int32))
    if router.table is not None:
        launch(
            table_kernel, (tokens,), x.device, logits, token_ids, router.table, float(routing.scale), weights, ids,
            router.chosen, splits, columns, routing.experts, routing.top_k, routing.slots, routing.renormalize,
            num_warps=1,
        )  # fmt: skip
        return weights, ids
    groups = routing.groups if routing.kept_groups < routing.groups else 1
    launch(
        choice_kernel, (tokens,), x.device, logits, router.bias, float(routing.scale), weights, ids, router.chosen,
        splits, columns, groups, routing.experts // groups, routing.kept_groups, routing.top_k, routing.scoring,
        routing.renormalize, routing.shared, num_warps=1,
    )  # fmt: skip
    return weights, ids


def _logits(x: Tensor, weight: Tensor, backend: Backend) -> Tensor:
    """`[tokens, splits, columns]`, yet to be summed over the splits."""
    if is_thin(x, weight, backend):
        return thin.multiply(x, weight, None, torch.float32)[:, None]
    (tokens, hidden), columns = x.shape, len(weight)
    tile = backend.tile("moe.logits", x.device, tokens)
    depth = tile["bytes"] // x.element_size()
    steps = triton.cdiv(hidden, depth * tile["splits"])
    splits = triton.cdiv(hidden, depth * steps)
    logits = x.new_empty((tokens, splits, columns), dtype=torch.float32)
    launch(
        logits_kernel, (triton.cdiv(tokens, tile["m"]) * triton.cdiv(columns, tile["n"]), splits), x.device,
        x, x.stride(0), weight, weight.stride(0), logits, tokens, columns, hidden, steps,
        tile["m"], tile["n"], depth, num_warps=tile["warps"], num_stages=tile["stages"],
    )  # fmt: skip
    return logits


@triton.jit(do_not_specialize=["M"])
def logits_kernel(
    x, x_stride, w, w_stride, out, M, N: tl.constexpr, K: tl.constexpr, STEPS: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    ACROSS: tl.constexpr = (N + TILE_N - 1) // TILE_N
    m = (tl.program_id(0) // ACROSS * TILE_M + tl.arange(0, TILE_M)).to(tl.int64)[:, None]
    n, split = (tl.program_id(0) % ACROSS * TILE_N + tl.arange(0, TILE_N))[None, :], tl.program_id(1)
    sums = tl.zeros([TILE_M, TILE_N], tl.float32)
    for step in range(STEPS):
        k = (split * STEPS + step) * TILE_K + tl.arange(0, TILE_K)
        inputs = tl.load(x + m * x_stride + k[None, :], (m < M) & (k < K)[None, :], other=0.0)
        weights = tl.load(w + n * w_stride + k[:, None], (n < N) & (k < K)[:, None], other=0.0)
        sums = tl.dot(inputs, weights, sums, input_precision="ieee")
    tl.store(out + (m * tl.num_programs(1) + split) * N + n, sums, (m < M) & (n < N))


@triton.jit
def sum_splits(logits, wanted, SPLITS: tl.constexpr, COLUMNS: tl.constexpr):
    total = tl.load(logits, wanted, other=0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(logits + split * COLUMNS, wanted, other=0.0)
    return total


@triton.jit
def softplus_root(logits):
    """A series stands in for the logarithm where adding 1 would lose the digits."""
    small = tl.exp(-tl.abs(logits))
    rest = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.sqrt(tl.maximum(logits, 0.0) + rest)


@triton.jit(do_not_specialize_on_alignment=["token_ids"])
def table_kernel(
    logits, token_ids, table, scale, weights, ids, chosen, SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SLOTS: tl.constexpr, RENORMALIZE: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    token, slots = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(SLOTS))
    routed = slots < TOP_K
    experts = tl.load(table + tl.load(token_ids + token) * TOP_K + slots, routed, other=EXPERTS)
    scores = softplus_root(sum_splits(logits + token * SPLITS * COLUMNS + experts, routed, SPLITS, COLUMNS))
    if RENORMALIZE:
        scores /= tl.sum(tl.where(routed, scores, 0.0)) + 1e-20
    tl.store(weights + token * SLOTS + slots, tl.where(routed, scores * scale, 1.0), slots < SLOTS)
    tl.store(ids + token * SLOTS + slots, experts, slots < SLOTS)
    tl.store(chosen + experts, 1, routed)


@triton.jit
def key_of(merit):
    """An integer that orders like a float and gives NaN a place. A warp reduces integers in one instruction."""
    bits = merit.to(tl.int32, bitcast=True)
    return tl.maximum(tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), _DROPPED + 1)


@triton.jit
def in_kept_groups(merits, GROUPS: tl.constexpr, KEPT: tl.constexpr):
    """For `merits` `[groups, members]`, with minus infinity for padding."""
    groups, members = tl.arange(0, merits.shape[0]), tl.arange(0, merits.shape[1])[None, :]
    best, place = tl.max(merits, 1, return_indices=True)
    second = tl.max(tl.where(members == place[:, None], -float("inf"), merits), 1)
    keys = tl.where(groups < GROUPS, key_of(best + second), _TAKEN)
    ahead = (keys[None, :] > keys[:, None]) | ((keys[None, :] == keys[:, None]) & (groups[None, :] < groups[:, None]))
    return (tl.sum(ahead.to(tl.int32), 1) < KEPT)[:, None]


@triton.jit
def choice_kernel(
    logits, bias, scale, weights, ids, chosen, SPLITS: tl.constexpr, COLUMNS: tl.constexpr, GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr, KEPT_GROUPS: tl.constexpr, TOP_K: tl.constexpr, SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr, SHARED: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    EXPERTS: tl.constexpr = GROUPS * MEMBERS
    token = tl.program_id(0).to(tl.int64)
    logits += token * SPLITS * COLUMNS
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))[:, None]
    members = tl.arange(0, triton.next_power_of_2(MEMBERS))[None, :]
    experts, real = groups * MEMBERS + members, (groups < GROUPS) & (members < MEMBERS)
    gate = tl.sigmoid(sum_splits(logits + EXPERTS, True, SPLITS, COLUMNS)) if SHARED == "gated" else 1.0
    scores = tl.where(real, sum_splits(logits + experts, real, SPLITS, COLUMNS), -float("inf"))
    if SCORING == "softmax":
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    elif SCORING == "sqrtsoftplus":
        scores = softplus_root(scores)
    else:
        scores = tl.sigmoid(scores)
    merits = scores if bias is None else scores + tl.load(bias + experts, real)
    keys = key_of(merits)
    if GROUPS > 1:
        keys = tl.where(in_kept_groups(tl.where(real, merits, -float("inf")), GROUPS, KEPT_GROUPS), keys, _DROPPED)
    keys = tl.where(real, keys, _TAKEN)

    slots = tl.full(keys.shape, -1, tl.int32)
    for slot in tl.static_range(TOP_K):
        wins = real & (experts == tl.min(tl.where(keys == tl.max(keys), experts, EXPERTS)))
        slots, keys = tl.where(wins, slot, slots), tl.where(wins, _TAKEN, keys)
    if RENORMALIZE:
        scores /= tl.sum(tl.where(slots >= 0, scores, 0.0)) + 1e-20
    first = token * (TOP_K if SHARED is None else TOP_K + 1)
    tl.store(weights + first + slots, scores * scale, slots >= 0)
    tl.store(ids + first + slots, experts, slots >= 0)
    tl.store(chosen + experts, 1, slots >= 0)
    if SHARED is not None:
        tl.store(weights + first + TOP_K, gate)
        tl.store(ids + first + TOP_K, EXPERTS)
