"""The model families, and loading them."""

from octavo.layers.options import ModelOptions

__all__ = ["ModelOptions"]
