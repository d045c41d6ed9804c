"""DeepSeek-V4: four residual streams, a window beside compressed entries, and experts in every layer."""

from torch import Tensor

from octavo import arguments
from octavo.checkpoint.config import COMPRESS_RATIOS, Config
from octavo.checkpoint.weights import Weights
from octavo.layers.batch import Batch
from octavo.layers.branch import Branch
from octavo.layers.moe import Moe
from octavo.layers.norm import RmsNorm
from octavo.layers.options import ModelOptions
from octavo.layers.sparse_attention import SparseAttention, SparseRopes
from octavo.layers.streams import StreamLayer, StreamNorm
from octavo.models.causal_lm import CausalLM
from octavo.models.deepseek_mtp import StreamMtp
from octavo.models.mtp import require_mtp
from octavo.ops.moe_routing.problem import Routing
from octavo.ops.streams import settle_streams
from octavo.ops.streams.problem import STREAMS, Streams

MAX_SINKHORN_ROUNDS = 1000
# What Octavo computes, where the config could say otherwise.
_FIXED = {
    "hc_mult": STREAMS,
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "n_shared_experts": 1,
    "num_key_value_heads": 1,
    "attention_bias": False,
    "mlp_bias": False,
}


class DeepseekV4(CausalLM):
    """Its hidden state is the four streams side by side, `[tokens, 4 * hidden]`, until `final_norm` merges them."""

    layers: list[StreamLayer]  # type: ignore[assignment]
    norm: StreamNorm  # type: ignore[assignment]

    def __init__(self, weights: Weights, config: Config, options: ModelOptions) -> None:
        _check(config)
        # Attention starts work on the branch, and the layer's experts join it.
        ropes, branch = SparseRopes(config), Branch(options.backend, options.device)
        routing = Routing(
            config.n_routed_experts, config.num_experts_per_tok, "sqrtsoftplus", scale=config.routed_scaling_factor,
            shared="plain",
        )  # fmt: skip

        def norm(module: str) -> RmsNorm:
            return RmsNorm(weights, module, config.hidden_size, config.rms_norm_eps, options.backend)

        def experts(module: str, hashed: bool) -> Moe:
            shape = config.vocab_size, routing.top_k
            table = weights.table(f"{module}.gate.tid2eid", shape, routing.experts) if hashed else None
            return Moe(
                weights, module, config, options, routing, bias=not hashed, table=table, branch=branch,
                shared=("shared_experts", config.moe_intermediate_size), limit=float(config.swiglu_limit),
            )  # fmt: skip

        def layer(module: str, ratio: int, hashed: bool) -> StreamLayer:
            return StreamLayer(
                StreamNorm(weights, f"{module}.attn_hc.", config, norm(f"{module}.input_layernorm")),
                SparseAttention(weights, f"{module}.self_attn", config, options, ropes, ratio, branch),
                StreamNorm(weights, f"{module}.ffn_hc.", config, norm(f"{module}.post_attention_layernorm")),
                experts(f"{module}.mlp", hashed),
            )

        layers = [
            layer(f"model.layers.{index}", COMPRESS_RATIOS[kind], router == "hash_moe")
            for index, (kind, router) in enumerate(zip(config.layer_types, config.mlp_layer_types, strict=True))
        ]
        super().__init__(weights, "model", config, options, ropes, layers)  # type: ignore[arg-type]
        self.norm = StreamNorm(weights, "model.hc_head.hc_", config, self.norm, merges=True)  # type: ignore[arg-type]
        self.hidden_size = STREAMS * config.hidden_size
        if options.mtp:
            require_mtp(weights, config, "num_nextn_predict_layers", "mtp.0.e_proj.weight")
            self.mtp = StreamMtp(weights, config, options, self.vocabulary, layer("mtp.0", 0, False), norm)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.vocabulary.embed(token_ids).repeat(1, STREAMS)

    def forward(self, embeddings: Tensor, batch: Batch, outputs: Tensor | None = None) -> Tensor:
        streams = Streams(embeddings.unflatten(1, (STREAMS, -1)))
        for layer in self.layers[:-1]:
            streams = layer(streams, batch)
        if outputs is not None and len(outputs) == 0:
            self.layers[-1].update_caches(streams, batch)
            return embeddings[:0]
        return settle_streams(self.layers[-1](streams, batch, outputs), backend=self.backend).flatten(1)

    def final_norm(self, hidden: Tensor) -> Tensor:
        return self.norm(Streams(hidden.unflatten(1, (STREAMS, -1))))[0].require_plain()

    def draft_features(self, hidden: Tensor, normed: Tensor | None = None) -> Tensor:
        return hidden


def _check(config: Config) -> None:
    for name, value in _FIXED.items():
        if (stated := getattr(config, name)) != value:
            raise ValueError(f"{name} {stated!r} is not supported for deepseek_v4; Octavo computes {value!r}")
    for kind in dict.fromkeys(config.layer_types):
        if (ratio := config.compress_rates.get(kind, 0)) != COMPRESS_RATIOS[kind]:
            raise ValueError(
                f"a ratio of {ratio!r} for {kind} in compress_rates is not supported; "
                f"Octavo computes {COMPRESS_RATIOS[kind]}"
            )
    arguments.integer("hc_sinkhorn_iters", config.hc_sinkhorn_iters, 1, MAX_SINKHORN_ROUNDS)
    arguments.integer("n_routed_experts", config.n_routed_experts, 1)
    arguments.number("hc_eps", config.hc_eps, 0, 1)
    arguments.number("swiglu_limit", config.swiglu_limit, 0, 1e30, above_low=True)
    arguments.number("routed_scaling_factor", config.routed_scaling_factor, 0, 1e6)
