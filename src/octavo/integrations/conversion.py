"""`accelerate`: checks a whole transformers model, and then replaces the blocks of its layers one layer at a time."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from octavo import arguments
from octavo.formats import QUANTIZATIONS, Scheme
from octavo.formats.activation import Activation
from octavo.integrations.blocks import Attention, Gdn, Mlp, cache_argument
from octavo.integrations.guards import guard
from octavo.integrations.modules import Norm
from octavo.ops.activation import gelu_and_mul, silu_and_mul
from octavo.ops.backends import Backend
from octavo.ops.checks import FLOATS
from octavo.ops.gdn.problem import check_heads

Model = TypeVar("Model", bound=nn.Module)


class _Family(NamedTuple):
    layer: str  # the class of its decoder layers
    norm_offset: int = 0
    outer_norms: bool = False  # each block has a norm after it too
    activation_field: str = "hidden_act"


_FAMILIES = {
    "llama": _Family("LlamaDecoderLayer"),
    "mistral": _Family("MistralDecoderLayer"),
    "gemma3_text": _Family("Gemma3DecoderLayer", 1, True, "hidden_activation"),
    "qwen2": _Family("Qwen2DecoderLayer"),
    "qwen3": _Family("Qwen3DecoderLayer"),
    "qwen3_5_text": _Family("Qwen3_5DecoderLayer", 1),
}
_GATES: dict[str, Callable[..., Activation]] = {
    "silu": silu_and_mul,
    "swish": silu_and_mul,
    "gelu_pytorch_tanh": gelu_and_mul,
}


def accelerate(model: Model, *, quantization: str | None = "fp8", backend: Backend | str = "auto") -> Model:
    """Put our products, norms, packed projections and GDN kernels into a transformers model, in place. Returns it.

    `quantization` is "fp8", "int8", "fp8_block", "mxfp4" or None. The embeddings, the LM head, a vision tower and the
    choice of `attn_implementation` stay as they are. The model must be on its device and in its dtype, and afterwards
    is for inference only. A model that is refused, with a ValueError, is left untouched.
    """
    arguments.choice("quantization", quantization, (None, *map(str, QUANTIZATIONS)))
    backend, scheme = Backend.of(backend), Scheme(quantization) if quantization else None
    family, gate, layers = _inspect(model, backend)
    dtype = layers[0].mlp.down_proj.weight.dtype
    with torch.no_grad():
        for layer in layers:
            _convert(layer, family, gate, scheme, backend)
    guard(model, layers, dtype)
    return model


def require_known(config: Any) -> None:
    if config.model_type not in _FAMILIES:
        raise ValueError(f"accelerate does not know model type {config.model_type!r}; it knows {', '.join(_FAMILIES)}")


def _inspect(model: Any, backend: Backend) -> tuple[_Family, Callable[..., Activation], list[Any]]:
    """Everything that can be refused is refused here."""
    if not isinstance(model, PreTrainedModel):
        raise ValueError(f"accelerate takes a transformers model, not {type(model).__name__}")
    config = model.config.get_text_config()
    require_known(config)
    family = _FAMILIES[config.model_type]
    activation = getattr(config, family.activation_field)
    hybrid = "linear_attention" in (getattr(config, "layer_types", None) or ())
    arguments.choice(family.activation_field, activation, ("silu", "swish") if hybrid else tuple(_GATES))
    if hybrid:
        heads = config.linear_num_key_heads, config.linear_num_value_heads
        check_heads(*heads, config.linear_key_head_dim, config.linear_value_head_dim)
    layers = {
        name: module
        for name, module in model.named_modules()
        if type(module).__name__ == family.layer and _is_from_transformers(module)
    }
    if not layers:
        raise ValueError(f"accelerate does not know the code of {type(model).__name__}: it has no {family.layer}")
    for name, layer in layers.items():
        _check_layer(name, layer, backend)
    return family, _GATES[activation], list(layers.values())


def _check_layer(prefix: str, layer: Any, backend: Backend) -> None:
    if isinstance(layer.mlp, Mlp):
        raise ValueError("this model is accelerated already")
    for name, module in layer.named_modules(prefix=prefix):
        known = type(module) is nn.Linear if "_proj" in name else _is_from_transformers(module)
        if not known and type(module) not in (nn.Conv1d, nn.SiLU):
            raise ValueError(
                f"accelerate does not know {name}, a {type(module).__module__}.{type(module).__name__}: "
                "load the model unquantized, and merge its adapters first"
            )
    cache_argument(layer.linear_attn if hasattr(layer, "linear_attn") else layer.self_attn)
    first = layer.mlp.down_proj.weight
    for name, weight in layer.named_parameters(prefix):
        if type(weight) is not nn.Parameter or weight.dtype not in FLOATS:
            raise ValueError(f"{name} is quantized or sharded; accelerate needs plain floating-point weights")
        if weight.device.type not in ("cpu", "cuda"):
            raise ValueError(f"{name} is on {weight.device}; accelerate needs loaded weights on a CPU or a GPU")
        if weight.device != first.device or (weight.ndim > 1 and weight.dtype != first.dtype):
            raise ValueError(f"{name} differs in device or dtype from the other weights of its layer")
    backend.require(first.device)


def _is_from_transformers(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.")


def _convert(
    layer: Any, family: _Family, gate: Callable[..., Activation], scheme: Scheme | None, backend: Backend
) -> None:
    """The layer keeps its own `forward`. It is changed only once all is built, and then its old weights are freed."""

    def norm(name: str) -> Norm:
        return Norm(getattr(layer, name), family.norm_offset, backend)

    mlp_norm = "pre_feedforward_layernorm" if family.outer_norms else "post_attention_layernorm"
    new: dict[str, nn.Module] = {"mlp": Mlp(layer.mlp, norm(mlp_norm), gate, scheme)}
    new |= {name: nn.Identity() for name in ("input_layernorm", mlp_norm)}
    if family.outer_norms:
        new |= {name: norm(name) for name in ("post_attention_layernorm", "post_feedforward_layernorm")}
    if hasattr(layer, "linear_attn"):
        new["linear_attn"] = Gdn(layer.linear_attn, norm("input_layernorm"), scheme)
    else:
        # transformers finds attention modules by their class, so this one stays as a shell around ours.
        host, eager = layer.self_attn, sys.modules[type(layer).__module__].eager_attention_forward
        attention = Attention(host, norm("input_layernorm"), family.norm_offset, scheme, eager)
        for name, _ in list(host.named_children()):
            delattr(host, name)
        host.fused, host.forward = attention, functools.partial(attention, host)
    for name, module in new.items():
        setattr(layer, name, module)
