"""RMS normalization."""

from torch import Tensor

from octavo.checkpoint.dummy import Normal
from octavo.checkpoint.weights import Weights
from octavo.formats.activation import PLAIN, Activation, InputFormat
from octavo.ops.backends import Backend
from octavo.ops.norm import rms_norm


class RmsNorm:
    """Multiplies by `offset + weight`: Qwen3.5 stores most of its gains less 1."""

    gain: Tensor  # FP32

    def __init__(self, weights: Weights, module: str, size: int, eps: float, backend: Backend, offset: int = 0) -> None:
        self.source = weights.tensor(f"{module}.weight", (size,), Normal(1 - offset, 0.1))
        self.eps, self.backend, self.offset = eps, backend, offset

    def load(self) -> None:
        self.gain = self.source.read().float() + self.offset

    @property
    def nbytes(self) -> int:
        return self.gain.nbytes

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, emit: InputFormat = PLAIN
    ) -> tuple[Activation, Tensor]:
        """The normalized `x + residual` in the forms that `emit` asks for, and that sum itself."""
        return rms_norm(x, self.gain, self.eps, residual=residual, emit=emit, backend=self.backend)
