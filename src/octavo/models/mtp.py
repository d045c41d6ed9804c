"""A checkpoint's multi-token prediction (MTP) head: one decoder layer that guesses the token after next."""

from collections.abc import Callable

import torch
from torch import Tensor

from octavo.checkpoint.config import Config
from octavo.checkpoint.weights import Weights
from octavo.formats import Scheme
from octavo.formats.activation import PLAIN, Activation
from octavo.layers.batch import Batch
from octavo.layers.decoder import DecoderLayer
from octavo.layers.head import Vocabulary
from octavo.layers.linear import Linear, Part
from octavo.layers.norm import RmsNorm
from octavo.layers.options import ModelOptions
from octavo.ops import hardware
from octavo.ops.gemm.arranged import ArrangedWeight, linear
from octavo.ops.mtp import join_inputs

# The product for more rows writes only 16-bit outputs.
FP32_ROWS = 16


class NoMtpHeadError(ValueError):
    """Lets a caller to whom the head is optional go on without it."""


def require_mtp(weights: Weights, config: Config, count_field: str, tensor: str) -> None:
    """The config's `count_field` counts the head's layers, and `tensor` is one that every head has."""
    layers = getattr(config, count_field, 1)
    if not layers or not (weights.is_dummy or weights.has(tensor)):
        lack = f"tensor {tensor!r} is missing" if layers else f"its {count_field} is {layers}"
        raise NoMtpHeadError(
            f"speculative method 'mtp' needs an MTP head, and this checkpoint has none: {lack}; try 'ngram'"
        )
    if layers != 1:
        raise ValueError(f"{count_field} {layers!r} is not supported; Octavo runs an MTP head of one layer")
    if getattr(config, "mtp_use_dedicated_embeddings", False):
        raise ValueError("mtp_use_dedicated_embeddings is not supported; Octavo's MTP head shares the model's")


class Mtp:
    """At position t it reads the model's normalized hidden state t and token t + 1, and predicts token t + 2.

    Its logits come from an 8-bit copy of the LM head, which halves what a draft reads and can only cost a draft.
    """

    gains: Tensor
    head: ArrangedWeight
    rows_per_token = 1  # the most in any of its products

    def __init__(
        self,
        weights: Weights,
        config: Config,
        options: ModelOptions,
        vocabulary: Vocabulary,
        layer: DecoderLayer,
        norm: Callable[[str], RmsNorm],
    ) -> None:
        self.vocabulary, self.layer, self.backend = vocabulary, layer, options.backend
        self.input_norms = norm("mtp.pre_fc_norm_embedding"), norm("mtp.pre_fc_norm_hidden")
        self.norm, hidden = norm("mtp.norm"), config.hidden_size
        # Qwen's block layout leaves it unquantized.
        fc = weights.matrix("mtp.fc", hidden, 2 * hidden, (Scheme.FP8, Scheme.INT8))
        self.fc = Linear([Part(fc)], weights, options)
        self._declare_head(weights, config)

    def _declare_head(self, weights: Weights, config: Config) -> None:
        card = hardware.describe(weights.device)
        self.head_scheme = Scheme.INT8 if card.architecture == "cpu" or card.lacks_fp8 else Scheme.FP8
        weights.declared_bytes += self.vocabulary.table_source.rows * config.hidden_size

    def load(self) -> None:
        for child in (*self.input_norms, self.fc, self.layer, self.norm):
            child.load()
        self.gains = torch.cat([norm.gain for norm in self.input_norms])
        self.head = self.vocabulary.quantized_head(self.head_scheme)

    @property
    def nbytes(self) -> int:
        return 2 * self.gains.nbytes + self.fc.nbytes + self.layer.nbytes + self.norm.nbytes + self.head.nbytes

    def update_cache(self, next_token_ids: Tensor, hidden: Tensor, batch: Batch) -> None:
        """Cache the keys and values of the batch's positions, which needs neither attention nor the MLP."""
        self.layer.update_caches(self._input(next_token_ids, hidden, None), None, batch)

    def __call__(
        self, next_token_ids: Tensor, hidden: Tensor, picks: Tensor | None, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """FP32 logits from `hidden` or `hidden[picks]`, and the hidden states from which to draft further."""
        update, residual = self.layer(self._input(next_token_ids, hidden, picks), None, batch)
        normed, _ = self.norm(update, residual, PLAIN | self.head.input_format)
        return self._logits(normed), normed.require_plain()

    def _logits(self, normed: Activation) -> Tensor:
        dtype = torch.float32 if normed.tokens <= FP32_ROWS else self.vocabulary.dtype
        return self.vocabulary.joined(linear(normed, self.head, dtype=dtype, backend=self.backend).float())

    def _input(self, token_ids: Tensor, hidden: Tensor, picks: Tensor | None) -> Tensor:
        table, emit = self.vocabulary.table, self.fc.input_format
        ids: Tensor | None = token_ids
        if not (isinstance(table, Tensor) and self.vocabulary.is_whole):
            table, ids = self.vocabulary.embed(token_ids), None
        joined = join_inputs(table, ids, hidden, picks, self.gains, self.norm.eps, emit=emit, backend=self.backend)
        return self.fc(joined)[0]
