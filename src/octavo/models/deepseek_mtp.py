"""DeepSeek-V4's multi-token prediction (MTP) head: a layer with a window alone, on the unmerged streams."""

from collections.abc import Callable

from torch import Tensor

from octavo.checkpoint.config import Config
from octavo.checkpoint.weights import Weights
from octavo.layers.batch import Batch
from octavo.layers.head import Vocabulary
from octavo.layers.linear import Linear, Part
from octavo.layers.norm import RmsNorm
from octavo.layers.options import ModelOptions
from octavo.layers.streams import StreamLayer, StreamNorm
from octavo.models.mtp import Mtp
from octavo.ops.streams.problem import STREAMS, Streams


class StreamMtp(Mtp):
    """Each stream starts as `e_proj(enorm(embedding)) + h_proj(hnorm(stream))`. Later drafts read its own streams."""

    layer: StreamLayer  # type: ignore[assignment]
    norm: StreamNorm  # type: ignore[assignment]
    rows_per_token = STREAMS

    def __init__(
        self,
        weights: Weights,
        config: Config,
        options: ModelOptions,
        vocabulary: Vocabulary,
        layer: StreamLayer,
        norm: Callable[[str], RmsNorm],
    ) -> None:
        self.vocabulary, self.layer, self.backend, hidden = vocabulary, layer, options.backend, config.hidden_size
        self.input_norms = norm("mtp.0.enorm"), norm("mtp.0.hnorm")
        self.e_proj = Linear([Part.declare(weights, "mtp.0.e_proj", hidden, hidden)], weights, options)
        self.h_proj = Linear([Part.declare(weights, "mtp.0.h_proj", hidden, hidden)], weights, options)
        self.norm = StreamNorm(weights, "mtp.0.hc_head.hc_", config, norm("mtp.0.norm"), merges=True)
        self._declare_head(weights, config)

    @property
    def _parts(self) -> tuple[RmsNorm | Linear | StreamLayer | StreamNorm, ...]:
        return *self.input_norms, self.e_proj, self.h_proj, self.layer, self.norm

    def load(self) -> None:
        for part in self._parts:
            part.load()
        self.head = self.vocabulary.quantized_head(self.head_scheme)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts) + self.head.nbytes

    def update_cache(self, next_token_ids: Tensor, hidden: Tensor, batch: Batch) -> None:
        self.layer.update_caches(self._streams(next_token_ids, hidden), batch)

    def __call__(
        self, next_token_ids: Tensor, hidden: Tensor, picks: Tensor | None, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        streams = self._streams(next_token_ids, hidden if picks is None else hidden.index_select(0, picks))
        normed, streams = self.norm(self.layer(streams, batch), self.head.input_format)
        return self._logits(normed), streams.values.flatten(1)

    def _streams(self, token_ids: Tensor, hidden: Tensor) -> Streams:
        enorm, hnorm = self.input_norms
        # -1 stands for no token, and where kernels are only compiled, the sampler leaves anything.
        embeddings = self.vocabulary.embed(token_ids.clamp(0, self.vocabulary.size - 1))
        [added] = self.e_proj(enorm(embeddings, None, self.e_proj.input_format)[0])
        [carried] = self.h_proj(hnorm(hidden.reshape(-1, added.shape[1]), None, self.h_proj.input_format)[0])
        return Streams(carried.unflatten(0, (-1, STREAMS)) + added[:, None])
