"""Attention on Hopper: which problems the kernel takes, and its launch."""

import torch
from torch import Tensor

from octavo.formats import FP8
from octavo.ops.attention import work
from octavo.ops.attention.hopper.cache import describe_cache
from octavo.ops.attention.hopper.kernel import GROUP_ROWS, attention_kernel
from octavo.ops.attention.problem import Problem
from octavo.ops.backends import Backend
from octavo.ops.checks import dtype_name
from octavo.ops.device_code import launch
from octavo.ops.tiles import Tile

HEAD_DIMS = (64, 128, 256)


def refusal(problem: Problem, backend: Backend) -> str | None:
    q, k, v = problem.q, problem.k, problem.v
    if q.dtype != k.dtype or q.dtype == torch.float32:
        return f"it takes FP8, BF16 or FP16 throughout, not {dtype_name(q.dtype)} queries on {dtype_name(k.dtype)} keys"
    if q.shape[2] not in HEAD_DIMS:
        return f"it takes head sizes of {HEAD_DIMS}, not {q.shape[2]}"
    keys = _tile(problem, backend)["keys"]
    if k.shape[1] % keys:
        return f"it takes pages of a multiple of {keys} tokens, not {k.shape[1]}"
    if k.dtype == FP8 and not (k.transpose(1, 2).is_contiguous() and v.permute(0, 2, 3, 1).is_contiguous()):
        return "it takes FP8 caches in the layout of allocate_kv_cache"
    if k.dtype != FP8 and not (_aligned(k) and _aligned(v)):
        return "it takes caches whose heads are contiguous and start on multiples of 16 bytes"
    return None


def attend(problem: Problem, backend: Backend) -> None:
    tile = _tile(problem, backend)
    divided = work.divide(problem, tile["warpgroups"] * GROUP_ROWS.value, tile["keys"], tile["programs"])
    fold = tile["fold"] // tile["keys"] if problem.k.dtype == FP8 else 0
    launch(
        attention_kernel, divided.grid, problem.k.device, *describe_cache(problem.k, problem.v, tile["keys"]),
        *work.kernel_arguments(problem, divided), tile["warpgroups"], tile["keys"], tile["stages"], fold, num_warps=4,
    )  # fmt: skip
    work.merge(problem, divided)


def _tile(problem: Problem, backend: Backend) -> Tile:
    return backend.tile("attention.hopper", problem.q.device, problem.max_query_len, **problem.traits)


def _aligned(cache: Tensor) -> bool:
    strides = cache.stride()
    return strides[3] == 1 and cache.data_ptr() % 16 == 0 and all(s > 0 and s % 8 == 0 for s in strides[:3])
