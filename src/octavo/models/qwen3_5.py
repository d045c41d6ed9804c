"""Qwen3.5, 3.6 and 3.8: GDN layers, with gated attention in every few. The MLPs are dense, or all experts."""

from octavo.checkpoint.config import Config
from octavo.checkpoint.weights import Weights
from octavo.layers.attention import Attention, AttentionStyle
from octavo.layers.decoder import DecoderLayer
from octavo.layers.gdn import Gdn
from octavo.layers.mlp import Mlp
from octavo.layers.moe import Moe
from octavo.layers.norm import RmsNorm
from octavo.layers.options import ModelOptions
from octavo.layers.rope import RopeTable
from octavo.models.causal_lm import CausalLM
from octavo.models.mtp import Mtp, require_mtp
from octavo.ops.moe_routing.problem import Routing


def qwen3_5(weights: Weights, config: Config, options: ModelOptions) -> CausalLM:
    gate = getattr(config, "output_gate_type", None)
    if gate not in (None, "silu", "swish"):
        raise ValueError(f"output_gate_type {gate!r} is not supported; Octavo computes 'swish'")
    prefix = "model.language_model" if weights.has_prefix("model.language_model.") else "model"
    # For text, the multimodal RoPE equals the ordinary one.
    rope = RopeTable(config, partial=True)
    bias = config.attention_bias
    style = AttentionStyle(qkv_bias=bias, out_bias=bias, qk_norm=True, norm_offset=1, gated=True)

    def norm(module: str) -> RmsNorm:
        return RmsNorm(weights, module, config.hidden_size, config.rms_norm_eps, options.backend, offset=1)

    def mixer(layer: str, kind: str) -> Attention | Gdn:
        if kind == "linear_attention":
            return Gdn(weights, f"{layer}.linear_attn", config, options)
        if kind == "full_attention":
            return Attention(weights, f"{layer}.self_attn", config, options, rope, style)
        raise ValueError(f"layer type {kind!r} is not supported for {config.model_type}")

    def mlp(module: str) -> Mlp | Moe:
        if config.model_type != "qwen3_5_moe_text":
            return Mlp(weights, module, config, options)
        routing = Routing(config.num_experts, config.num_experts_per_tok, shared="gated")
        shared = "shared_expert", config.shared_expert_intermediate_size
        return Moe(weights, module, config, options, routing, shared=shared)

    def decoder(layer: str, kind: str) -> DecoderLayer:
        return DecoderLayer(
            norm(f"{layer}.input_layernorm"),
            mixer(layer, kind),
            norm(f"{layer}.post_attention_layernorm"),
            mlp(f"{layer}.mlp"),
        )

    layers = [decoder(f"{prefix}.layers.{index}", kind) for index, kind in enumerate(config.layer_types)]
    model = CausalLM(weights, prefix, config, options, rope, layers, norm_offset=1)
    if options.mtp:
        require_mtp(weights, config, "mtp_num_hidden_layers", "mtp.fc.weight")
        model.mtp = Mtp(weights, config, options, model.vocabulary, decoder("mtp.layers.0", "full_attention"), norm)
    return model
