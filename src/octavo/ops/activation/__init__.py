"""Gates, fused with the quantization that the next projection needs."""

from torch import Tensor

from octavo.formats.activation import PLAIN, Activation, InputFormat
from octavo.ops.activation import reference
from octavo.ops.backends import Backend
from octavo.ops.checks import FLOATS, check_tensor, with_dense_rows
from octavo.ops.cpu import refusal as cpu_refusal


def silu_and_mul(gate: Tensor, up: Tensor, *, emit: InputFormat = PLAIN, backend: Backend | str = "auto") -> Activation:
    """`SiLU(gate) * up`, each `[tokens, K]`."""
    check_tensor("gate", gate, ("tokens", "K"), FLOATS)
    check_tensor("up", up, gate.shape, [gate.dtype], gate.device)
    return _gated(gate[:, None], up[:, None], True, emit, Backend.of(backend))


def sigmoid_and_mul(
    gate: Tensor, x: Tensor, *, emit: InputFormat = PLAIN, backend: Backend | str = "auto"
) -> Activation:
    """`sigmoid(gate) * x`, each `[tokens, H, D]`, as rows of `H * D`."""
    check_tensor("gate", gate, ("tokens", "H", "D"), FLOATS)
    check_tensor("x", x, gate.shape, [gate.dtype], gate.device)
    return _gated(gate, x, False, emit, Backend.of(backend))


def _gated(gate: Tensor, x: Tensor, silu: bool, emit: InputFormat, backend: Backend) -> Activation:
    choice = backend.choose("gated activation", x.device, cpu=None if emit.scheme else cpu_refusal)
    if choice == "reference":
        return reference.gated(gate, x, silu, emit)
    if choice == "cpu":
        from octavo.ops.activation import cpu

        return Activation(cpu.gated(with_dense_rows(gate), with_dense_rows(x), silu))
    from octavo.ops.activation import portable

    return portable.gated(with_dense_rows(gate), with_dense_rows(x), silu, emit, backend)
