"""Attention problems on a paged cache, and their answers in FP64 from the unpaged keys."""

import itertools
import math

import torch

from octavo.formats import FP8
from octavo.ops import allocate_kv_cache, unified_attention


class Case:
    """Sequences of `(queries, keys)`. Pages are shuffled, and all memory without a live value holds 0xFF."""

    def __init__(
        self, device, sequences, *, heads=(6, 2), head_dim=64, dtype=torch.bfloat16, q_dtype=None, page_size=128,
        plain=False, v_mean=0.0, q_spread=1.0, first_page=1,
    ):  # fmt: skip
        self.device, self.sequences, self.page_size, self.dtype = device, sequences, page_size, dtype
        self.starts = [0, *itertools.accumulate(queries for queries, _ in sequences)]
        self.q = (self.draw(self.starts[-1], heads[0], head_dim) * q_spread).to(q_dtype or dtype)
        self.keys = [self.draw(length, heads[1], head_dim).to(dtype) for _, length in sequences]
        self.values = [(self.draw(length, heads[1], head_dim) + v_mean).to(dtype) for _, length in sequences]
        counts = [math.ceil(length / page_size) for _, length in sequences]
        self.table = torch.full((len(sequences), max([*counts, 1]) + 1), -1, dtype=torch.int32, device=device)
        for row, pages in zip(self.table, (torch.randperm(sum(counts)) + first_page).split(counts), strict=True):
            row[: len(pages)] = pages
        shape = first_page + sum(counts), page_size, heads[1], head_dim
        if plain:
            self.k, self.v = (torch.empty(shape, dtype=dtype, device=device) for _ in "kv")
        else:
            self.k, self.v = allocate_kv_cache(*shape, dtype, device)

    def draw(self, *shape):
        return torch.randn(*shape, device=self.device)

    def fill_cache(self, window):
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[self.dtype.itemsize]
        for cache, entries in ((self.k, self.keys), (self.v, self.values)):
            cache.view(bits).fill_(-1)
            for pages, (queries, length), stored in zip(self.table, self.sequences, entries, strict=True):
                first = max(length - queries - window + 1, 0) if window else 0
                at = torch.arange(first, length, device=self.device)
                cache.view(bits)[pages[at // self.page_size].long(), at % self.page_size] = stored[first:].view(bits)

    def arguments(self, out, window=None, softcap=0.0, q_descale=None, k_descale=None, v_descale=None, **keywords):
        self.fill_cache(window)
        lengths = [length for _, length in self.sequences]
        return dict(
            q=self.q, k=self.k, v=self.v, out=out, cu_seqlens_q=self.integers(self.starts),
            max_seqlen_q=max((queries for queries, _ in self.sequences), default=0), seqused_k=self.integers(lengths),
            max_seqlen_k=max(lengths, default=0), softmax_scale=self.q.shape[2] ** -0.5, causal=True,
            window_size=(window - 1, 0) if window else (-1, -1), block_table=self.table, softcap=softcap,
            q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, **keywords,
        )  # fmt: skip

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def blank(self, dtype=torch.bfloat16):
        return torch.full(self.q.shape, torch.nan, device=self.device).to(dtype)

    def run(self, backend, out_dtype=torch.bfloat16, **options):
        return unified_attention(**self.arguments(self.blank(out_dtype), **options), backend=backend)

    def exact(
        self, window=None, softcap=0.0, q_descale=1.0, k_descale=1.0, v_descale=1.0, output_scale=1.0, q_scale=None,
        alibi_slopes=None, sinks=None,
    ):  # fmt: skip
        """`(out, lse)`."""
        q = self.q.double() * q_descale * (1 if q_scale is None else q_scale[..., None])
        out, lse = torch.zeros_like(q), torch.zeros_like(q[..., 0])
        group = q.shape[1] // self.k.shape[2]
        for (queries, length), start, keys, values in zip(
            self.sequences, self.starts, self.keys, self.values, strict=False
        ):
            key_positions = torch.arange(length, device=self.device)
            behind = torch.arange(length - queries, length, device=self.device)[:, None] - key_positions
            for head in range(q.shape[1]):
                scores = q[start : start + queries, head] @ keys[:, head // group].double().T
                scores *= k_descale / math.sqrt(q.shape[2])
                if softcap:
                    scores = softcap * torch.tanh(scores / softcap)
                if alibi_slopes is not None:
                    scores -= alibi_slopes[head].double() * behind
                scores[(behind < 0) | (behind >= (window or math.inf))] = -math.inf
                sink = scores.new_full((queries, 1), -math.inf if sinks is None else sinks[head].item())
                scores = torch.cat([scores, sink], 1)
                weights = scores.softmax(1)[:, :-1].nan_to_num()
                out[start : start + queries, head] = weights @ values[:, head // group].double()
                lse[start : start + queries, head] = scores.logsumexp(1)
        return out * v_descale / output_scale, lse

    @property
    def tolerance(self):
        """FP8 products round the softmax weights to three bits; otherwise the 16-bit roundings are all there is."""
        return 0.032 if self.q.dtype == self.dtype == FP8 else 0.004
