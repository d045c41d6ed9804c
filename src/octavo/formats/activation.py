"""The input of a projection, as the kernel before it emits it."""

from dataclasses import dataclass

from torch import Tensor

from octavo.formats.quantized import QuantizedTensor, Scheme

# Quantized operands are zero-padded to this many columns, the depth of one 8-bit matrix instruction.
COLUMN_MULTIPLE = 32


@dataclass(frozen=True)
class InputFormat:
    """The forms of their input that one or several projections read."""

    plain: bool = True
    scheme: Scheme | None = None

    def __or__(self, other: "InputFormat") -> "InputFormat":
        """What serves both. Of two schemes the first is emitted; the other's reader quantizes the plain form."""
        clash = None not in (self.scheme, other.scheme) and self.scheme is not other.scheme
        return InputFormat(self.plain or other.plain or clash, self.scheme or other.scheme)


PLAIN = InputFormat()


@dataclass(frozen=True)
class Activation:
    """`[tokens, K]` values in the model's dtype, quantized and padded to `COLUMN_MULTIPLE`, or both."""

    plain: Tensor | None = None
    quantized: QuantizedTensor | None = None

    @property
    def tokens(self) -> int:
        return len(self.quantized.values) if self.quantized is not None else len(self.require_plain())

    def require_plain(self) -> Tensor:
        if self.plain is None:
            raise ValueError("this activation was emitted without its unquantized form")
        return self.plain
