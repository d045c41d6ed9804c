"""What is tuned: the work of a model's layers on random data, per range of token counts."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from octavo.bench.attention import Workload
from octavo.bench.timing import copies_past_cache
from octavo.formats import FP8, Scheme
from octavo.layers.attention import Attention
from octavo.layers.decoder import DecoderLayer
from octavo.layers.gdn import Gdn
from octavo.layers.linear import Linear, Pack
from octavo.layers.moe import Moe
from octavo.layers.sparse_attention import SparseAttention
from octavo.ops.backends import Backend
from octavo.ops.gdn.mix import MixSlots, gdn_mix
from octavo.ops.gemm.arranged import ArrangedWeight, linear
from octavo.ops.gemm_fp4 import Fp4Weight
from octavo.ops.mmq.arranged import GgmlWeight
from octavo.ops.quant import quantize_input
from octavo.ops.tiles import Table, look_up, token_limits

PRODUCT_LIMITS = 8, 16, 32, 64, 128, 256, 512, 1024, 2048
# The engine's default step. What wins there serves longer steps too.
LONGEST_STEP = 8192
# Beyond this many tokens, where the weights come from makes no difference.
ROTATED_TOKENS = 1024
# Up to this many queries per sequence, attention counts as decoding.
DECODE_QUERIES = 8
PAGE_SIZE = 128
# The tiles of the kernel that feeds a product are not on trial.
FEEDER = Backend("triton", tuned=False)

Run = Callable[[Backend], Sequence[Tensor]]
_PRODUCTS = ("gemm.", "mmq.")


@dataclass(frozen=True)
class Case:
    """`runs` do the same work on different buffers. The first one's results are checked, after `reset`."""

    runs: Sequence[Run]
    reset: Callable[[], object] = lambda: None


@dataclass(frozen=True)
class Trial:
    """Decides the tiles of the kernels whose names begin with one of `kernels`, for a range of token counts."""

    name: str
    kernels: tuple[str, ...]
    min_tokens: int
    max_tokens: int | None
    cases: Sequence[Callable[[], Case]]  # made when needed, since all at once would fill the card
    error_limit: float  # of the worst row, against the reference


@dataclass(frozen=True)
class Limits:
    """The most that the engine will be asked for."""

    tokens: int
    rows: int
    context: int


def trials(layers: Sequence[DecoderLayer], limits: Limits, table: Table, device: torch.device) -> Iterator[Trial]:
    """Packing comes last, so that it compares products that are tuned."""
    weights = {
        (_format_name(pack.weight), len(pack.weight.values), pack.weight.columns): (pack.weight, projection.dtype)
        for layer in layers
        for projection, packs in _projections(layer)
        for pack in packs
        if pack.weight.scale is not None  # the others are cuBLAS's
    }
    for (scheme, n, k), (weight, dtype) in weights.items():
        for first, last, tokens in _ranges(_product_limits(weight, table), limits.tokens):
            case = partial(_product, weight, dtype, tokens)
            yield Trial(f"{scheme} product, {n} x {k}", _PRODUCTS, first, last, [case], 0.01)
    mixers = [layer.mixer for layer in layers if isinstance(layer.mixer, Attention | Gdn)]
    for mixer in mixers:
        yield from (
            _attention_trials(mixer, limits, device) if isinstance(mixer, Attention) else _gdn_trials(mixer, limits)
        )
    for mixer in mixers:
        if isinstance(mixer, Gdn) and len(mixer.projections.packs) == 1:
            ends = _product_limits(mixer.projections.packs[0].weight, table) | _tile_limits(table, "gdn.packing")
            for first, last, tokens in _ranges(ends, limits.tokens):
                yield Trial("GDN projections", ("gdn.packing",), first, last, [partial(_packing, mixer, tokens)], 0.01)


def _product_limits(weight: ArrangedWeight, table: Table) -> set[int]:
    """No range may span two shipped tiles of the weight's kernels, or a candidate would replace one it never met."""
    eight_bit = _tile_limits(table, "gemm.hopper", "gemm.portable")
    if isinstance(weight, GgmlWeight):
        own = _tile_limits(table, "mmq.hopper", "mmq.portable")
    elif isinstance(weight, Fp4Weight):
        own = _tile_limits(table, "gemm.fp4_hopper", "gemm.fp4_portable")
        if weight.scheme is Scheme.MXFP4:  # which may take the FP8 product for many tokens
            own |= _tile_limits(table, "mxfp4.inputs")
            own |= {limit for limit in eight_bit if look_up(table, "mxfp4.inputs", limit)["fp8"]}
    else:
        own = _tile_limits(table, "gemm.thin") if weight.scale is None else eight_bit
    return {*PRODUCT_LIMITS, *own}


def _tile_limits(table: Table, *kernels: str) -> set[int]:
    return set(token_limits(Table({kernel: table.rules[kernel] for kernel in kernels})))


def _format_name(weight: ArrangedWeight) -> str:
    return weight.kind.name if isinstance(weight, GgmlWeight) else str(weight.scheme)


def _projections(layer: DecoderLayer) -> list[tuple[Linear, list[Pack]]]:
    mixer: Attention | Gdn | SparseAttention = layer.mixer
    if isinstance(mixer, Gdn):
        first = [(mixer.projections, mixer.projections.packs + mixer.apart)]
    elif isinstance(mixer, SparseAttention):
        first = [(mixer.latents, mixer.latents.packs), (mixer.queries, mixer.queries.packs)]
    else:
        first = [(mixer.qkv, mixer.qkv.packs)]
    dense = layer.mlp.shared if isinstance(layer.mlp, Moe) else layer.mlp
    others = [mixer.out, dense.gate_up, dense.down] if dense else [mixer.out]
    return [*first, *((projection, projection.packs) for projection in others)]


def _ranges(limits: Iterable[int], most: int) -> Iterator[tuple[int, int | None, int]]:
    """Each range's first and last count, and the count to measure."""
    first = 0
    for last in sorted(limit for limit in limits if limit < most):
        yield first, last, last
        first = last + 1
    yield first, None if most >= LONGEST_STEP else most, most


def _copies(nbytes: int, device: torch.device) -> int:
    return copies_past_cache(nbytes) if device.type == "cuda" else 1


def _rotated(weight: ArrangedWeight, tokens: int) -> list[ArrangedWeight]:
    copies = _copies(weight.nbytes, weight.values.device) if tokens <= ROTATED_TOKENS else 1
    return [weight, *(replace(weight, values=weight.values.clone()) for _ in range(copies - 1))]


def _product(weight: ArrangedWeight, dtype: torch.dtype, tokens: int) -> Case:
    """As in a step: the weights come from memory, and a small kernel stands between two products."""
    x = torch.randn(tokens, weight.columns, dtype=dtype, device=weight.values.device)

    def run(weight: ArrangedWeight, backend: Backend) -> list[Tensor]:
        return [linear(quantize_input(x, weight.input_format, backend=FEEDER), weight, dtype=dtype, backend=backend)]

    return Case([partial(run, rotated) for rotated in _rotated(weight, tokens)])


def _packing(layer: Gdn, tokens: int) -> Case:
    [pack] = layer.projections.packs
    x = torch.randn(tokens, layer.config.hidden_size, dtype=layer.projections.dtype, device=layer.device)

    def run(weight: ArrangedWeight, backend: Backend) -> list[Tensor]:
        projections = copy.copy(layer.projections)
        projections.packs = [replace(pack, weight=weight)]
        projections.options = replace(projections.options, backend=backend)
        packed = backend.tile("gdn.packing", layer.device, tokens, **layer.packing_traits)["packed"]
        inputs = quantize_input(x, layer.input_format, backend=FEEDER)
        return projections(inputs, None if packed else projections.split_before(2))

    return Case([partial(run, rotated) for rotated in _rotated(pack.weight, tokens)])


def _attention_trials(layer: Attention, limits: Limits, device: torch.device) -> Iterator[Trial]:
    def case(batch: int, queries: int, keys: int) -> Case:
        batch, queries = min(batch, limits.rows), min(queries, limits.tokens, limits.context)
        keys = -(-min(keys, limits.context) // PAGE_SIZE) * PAGE_SIZE
        q_dtype = layer.out.dtype if layer.query_quantization == "none" else FP8
        heads = layer.heads, layer.kv_heads, layer.head_dim
        copies = _copies(batch * layer.cache.page_bytes(keys), device) if queries == 1 else 1
        loads = [Workload(device, heads, batch, queries, keys, q_dtype, layer.cache.dtype) for _ in range(copies)]
        return Case([partial(lambda load, backend: [load.run(backend)], load) for load in loads])

    # Rounding the softmax weights to FP8 costs about 2.7% on values of mean 0.
    error_limit = 0.05 if layer.cache.dtype == FP8 else 0.01
    decodes = [partial(case, batch, 1, keys) for batch, keys in ((1, 16384), (16, 16384), (64, 4096))]
    yield Trial("attention", ("attention.",), 0, DECODE_QUERIES, decodes, error_limit)
    if min(limits.tokens, limits.context) > DECODE_QUERIES:
        prefills = [partial(case, 1, queries, keys) for queries, keys in ((512, 8192), (4096, 16384))]
        yield Trial("attention", ("attention.",), DECODE_QUERIES + 1, None, prefills, error_limit)


def _gdn_trials(layer: Gdn, limits: Limits) -> Iterator[Trial]:
    prefills = [partial(_gdn, layer, 1, length) for length in sorted({min(512, limits.tokens), limits.tokens})]
    yield Trial("GDN prefill", ("conv", "gdn.prepare", "gdn.scan", "gdn.hopper"), 0, None, prefills, 0.02)
    for first, last, rows in _ranges((1, 4, 16), min(limits.rows, 64)):
        yield Trial(
            "GDN decode", ("gdn.step",), first, None if rows == 64 else last, [partial(_gdn, layer, rows, None)], 0.02
        )


def _gdn(layer: Gdn, rows: int, length: int | None) -> Case:
    """`rows` prefill `length` tokens each, or decode."""
    mixer, device, tokens = layer.mixer, layer.device, rows * (length or 1)
    weights, heads = mixer.weights, mixer.weights.value_heads
    random = partial(torch.randn, dtype=layer.out.dtype, device=device)
    widths = [weights.channels, heads * weights.value_dim, heads, heads]
    projected = random(tokens, -(-sum(widths) // 16) * 16)
    qkv, _, b, a = projected[:, : sum(widths)].split(widths, dim=1)
    count = partial(torch.arange, dtype=torch.int32, device=device)
    positions, starts = count(tokens) + PAGE_SIZE, count(rows + 1) * length if length else None
    slots = 1 + rows * (1 if length else _copies(rows * mixer.states.slot_bytes, device))
    windows = random(slots, *mixer.windows.shape)
    states = random(slots, *mixer.states.shape, dtype=torch.float32) / 10
    checked = windows[1 : rows + 1], states[1 : rows + 1]
    initial = [pool.clone() for pool in checked]

    def run(own: Tensor, backend: Backend) -> list[Tensor]:
        out = qkv.new_empty((tokens, heads, weights.value_dim))
        gdn_mix(out, qkv, b, a, weights, MixSlots(windows, states, own, own), positions, starts, backend=backend)
        return [out, *checked]

    def reset() -> None:
        for pool, values in zip(checked, initial, strict=True):
            pool.copy_(values)

    return Case([partial(run, own.clone()) for own in count(1, slots).split(rows)], reset)
