"""The model families, and loading them."""

from octavo.layers.options import ModelOptions
from octavo.models.causal_lm import CausalLM
from octavo.models.loading import load_model

__all__ = ["CausalLM", "ModelOptions", "load_model"]
