"""DeepSeek-V4's attention: a short window in the row's slot, and compressed entries in its pages."""

import copy
from functools import partial

import torch
from torch import Tensor

from octavo import arguments
from octavo.checkpoint.config import Config
from octavo.checkpoint.dummy import Normal
from octavo.checkpoint.runs import of_heads
from octavo.checkpoint.weights import Weights
from octavo.formats.activation import PLAIN, Activation, InputFormat
from octavo.layers.batch import Batch, Rows
from octavo.layers.branch import Branch
from octavo.layers.caches import Cache, SlotCache
from octavo.layers.compression import INDEXED_RATIO, Compression
from octavo.layers.draft_logs import MAX_VERIFIED_TOKENS
from octavo.layers.linear import Linear, Part
from octavo.layers.norm import RmsNorm
from octavo.layers.options import ModelOptions
from octavo.layers.rope import RopeTable
from octavo.ops.block_diagonal import block_diagonal, block_diagonal_format
from octavo.ops.indexer import MAX_TOP_K
from octavo.ops.latents import check_head_size, norm_latents
from octavo.ops.quant import quantize_input
from octavo.ops.rings import keep_latest
from octavo.ops.sequences import Sequences
from octavo.ops.sparse_attention import MAX_HEAD_DIM, sparse_attention
from octavo.ops.sparse_attention.problem import SparseProblem
from octavo.parallel import Sharding
from octavo.parallel.sizes import check_groups

# Each slot and snapshot holds a whole window in every layer.
MAX_WINDOW = 8192


class SparseRopes:
    """One table for the layers that have only a window, and one for those with a compressor."""

    def __init__(self, config: Config) -> None:
        def table(label: str) -> RopeTable:
            own = copy.copy(config)
            own.rope_parameters = dict(config.rope_parameters[label])
            return RopeTable(own, partial=True)

        self.main, self.compress = table("main"), table("compress")
        self.max_positions = self.compress.max_positions

    def reserve(self, positions: int, device: torch.device) -> None:
        for table in self.main, self.compress:
            table.reserve(positions, device)


class SparseAttention:
    """`ratio` is the tokens per compressed entry, or 0 for the window alone.

    The window and the compressors' tails are rings with spare cells, so verified drafts need no log and no commit.
    """

    sinks: Tensor

    def __init__(
        self,
        weights: Weights,
        module: str,
        config: Config,
        options: ModelOptions,
        ropes: SparseRopes,
        ratio: int,
        branch: Branch | None = None,
    ) -> None:
        """The rings are written on the `branch`, which the caller must join."""
        self.rope, self.branch = ropes.compress if ratio else ropes.main, branch
        _check(config, options, self.rope.dims, ratio)
        self.heads, self.head_dim, self.window = config.num_attention_heads, config.head_dim, config.sliding_window
        self.groups, self.group_rank = config.o_groups, config.o_lora_rank
        self.eps, self.backend = config.rms_norm_eps, options.backend
        hidden, rank, width = config.hidden_size, config.q_lora_rank, self.heads * self.head_dim

        def projections(columns: int, rows: dict[str, int]) -> Linear:
            parts = [Part.declare(weights, f"{module}.{name}", count, columns) for name, count in rows.items()]
            return Linear(parts, weights, options)

        queries = {"q_b_proj": width}
        if ratio == INDEXED_RATIO:
            queries["compressor.indexer.q_b_proj"] = config.index_n_heads * config.index_head_dim
        self.latents = projections(hidden, {"q_a_proj": rank, "kv_proj": self.head_dim})
        self.queries = projections(rank, queries)
        self.grouped = projections(width // self.groups, {"o_a_proj": self.groups * self.group_rank})
        self.out = projections(self.groups * self.group_rank, {"o_b_proj": hidden})
        self.q_norm = RmsNorm(weights, f"{module}.q_a_norm", rank, self.eps, self.backend)
        self.kv_norm = RmsNorm(weights, f"{module}.kv_norm", self.head_dim, self.eps, self.backend)
        self.sink_source = weights.tensor(f"{module}.sinks", (self.heads,), Normal(0, 1))
        self._share(options.sharding)

        self.ring = SlotCache((self.window + MAX_VERIFIED_TOKENS, self.head_dim), weights.dtype)
        self.caches: list[Cache] = [self.ring]
        self.compression: Compression | None = None
        if ratio:
            self.compression = Compression(weights, f"{module}.compressor", config, options, self.rope, ratio)
            self.caches += [self.compression.tails, self.compression.entries]

    def _share(self, sharding: Sharding) -> None:
        """By head. The keys, the compressor and the indexer serve all heads, so every rank has them whole.

        Where ranks outnumber the groups, each has some columns of one group's `o_a_proj`: their sum is still the whole.
        """
        check_groups(self.groups, sharding.size)
        self._own, groups = sharding.heads(self.heads, self.groups)
        [grouped], [reduced] = self.grouped.parts, of_heads(groups, self.group_rank)
        [queries] = of_heads(self._own, self.head_dim)
        first = queries.start % grouped.matrix.columns
        self.queries.keep_rows((queries,), *((range(part.matrix.rows),) for part in self.queries.parts[1:]))
        self.grouped.parts = [grouped.share((reduced,), range(first, first + len(queries) // len(groups)))]
        self.out.keep_columns(reduced)
        self.group, self.heads, self.groups = sharding.group, len(self._own), len(groups)

    def load(self, input_gain: Tensor | None = None) -> None:
        """`input_gain` is for other attention layers' sake, which load through the same call."""
        for child in self._children:
            child.load()
        self.sinks = self.sink_source.read()[self._own.start : self._own.stop].float().clone()
        [part], [pack] = self.grouped.parts, self.grouped.packs
        self._cuts_blocks = part.pads_input or bool(pack.kept)
        self._grouped_format = PLAIN if self._cuts_blocks else block_diagonal_format(pack.weight, self.group_rank)

    @property
    def input_format(self) -> InputFormat:
        own = self.latents.input_format
        return own | self.compression.projections.input_format if self.compression else own

    @property
    def nbytes(self) -> int:
        return sum(child.nbytes for child in self._children) + self.sinks.nbytes

    def decode_bytes(self, context: float) -> float:
        """What one row's step reads and writes of the caches."""
        window = (min(context, self.window) + 1) * self.head_dim * self.ring.dtype.itemsize
        return window + (self.compression.decode_bytes(context) if self.compression else 0)

    def update_caches(self, x: Activation, batch: Batch) -> None:
        """All that later steps need. Without a compressor, the batch's page tables are not read."""
        phases = [_sequences(rows, batch) for rows in batch.phases]
        latest = [self._latents(x, batch)[1]]
        if self.compression:
            latest.append(self.compression.write_entries(x, phases)[0])
        self._keep(latest, batch, phases)

    def __call__(self, x: Activation, batch: Batch, outputs: Tensor | None = None) -> Tensor:
        """`[tokens, hidden]`, or only the rows of the token indices `outputs`. Every token is cached."""
        phases = [_sequences(rows, batch) for rows in batch.phases]
        latent, kv = self._latents(x, batch)
        q, *index_q = self.queries(latent)
        latest, entries = [kv], None
        if self.compression:
            for_tails, head_weights = self.compression.write_entries(x, phases)
            entries = self.compression.visible(index_q[0] if index_q else None, head_weights, phases)
            latest.append(for_tails)
        q = q.unflatten(1, (self.heads, self.head_dim))
        problem = SparseProblem(q, kv, self.ring.pool, self.window, entries, self.sinks, self.rope.cos_sin, self.eps)
        mixed = sparse_attention(problem, phases, self.groups, emit=self._grouped_format, backend=self.backend)
        # Only now, since a chunk overwrites the window of its first tokens.
        keep = partial(self._keep, latest, batch, phases)
        if self.branch:
            self.branch.start(keep, x.tokens)
        else:
            keep()
        out = self.out(self._reduce(mixed))[0]
        return self.group.sum(out if outputs is None else out.index_select(0, outputs))

    def _reduce(self, mixed: Activation) -> Activation:
        weight, emit = self.grouped.packs[0].weight, self.out.input_format
        if self._cuts_blocks:  # only `Linear` pads and trims, so every group meets every group's rows
            crossed = self.grouped(mixed)[0].unflatten(1, (self.groups, -1)).unflatten(0, (-1, self.groups))
            return quantize_input(crossed.diagonal(0, 1, 2).mT.flatten(1), emit, backend=self.backend)
        return block_diagonal(
            mixed, weight, self.groups, self.group_rank, dtype=self.out.dtype, emit=emit, backend=self.backend
        )

    @property
    def _children(self) -> list[Linear | RmsNorm | Compression]:
        children = self.latents, self.queries, self.grouped, self.out, self.q_norm, self.kv_norm, self.compression
        return [child for child in children if child]

    def _latents(self, x: Activation, batch: Batch) -> tuple[Activation, Tensor]:
        q, kv = self.latents(x)
        gains, cos_sin, emit = (self.q_norm.gain, self.kv_norm.gain), self.rope.cos_sin, self.queries.input_format
        return norm_latents(q, kv, *gains, self.eps, batch.positions, cos_sin, emit=emit, backend=self.backend)

    def _keep(self, latest: list[Tensor], batch: Batch, phases: list[Sequences]) -> None:
        rings = [cache.pool for cache in self.caches if isinstance(cache, SlotCache)]
        for rows, sequences in zip(batch.phases, phases, strict=True):
            keep_latest(rings, latest, sequences, rows.snapshots, backend=self.backend)


def _sequences(rows: Rows, batch: Batch) -> Sequences:
    first, tokens = rows.tokens.start, rows.tokens.stop - rows.tokens.start
    width = rows.max_query_len if rows is batch.decode else 0
    slots = rows.read_slots, rows.write_slots
    return Sequences(first, tokens, width, rows.query_starts, rows.lengths, rows.max_length, rows.page_table, *slots)


def _check(config: Config, options: ModelOptions, rotated: int, ratio: int) -> None:
    if options.kv_cache_dtype == "fp8":
        raise ValueError(
            f"kv_cache_dtype 'fp8' is not supported for {config.model_type}, whose cache is compressed already;"
            " use 'auto'"
        )
    limits = {"head_dim": MAX_HEAD_DIM, "sliding_window": MAX_WINDOW, "o_groups": config.num_attention_heads}
    limits |= {"q_lora_rank": 1 << 16, "o_lora_rank": 1 << 16}
    if ratio == INDEXED_RATIO:
        limits |= {"index_topk": MAX_TOP_K, "index_n_heads": 128, "index_head_dim": 256}
    for name, most in limits.items():
        arguments.integer(name, getattr(config, name), 1, most)
        if name.endswith("head_dim"):
            check_head_size(name, getattr(config, name), rotated)
    if config.num_attention_heads % config.o_groups:
        raise ValueError(f"o_groups {config.o_groups} does not divide num_attention_heads {config.num_attention_heads}")
