"""RMS norms, fused with the quantization that the next projection needs. Gains are FP32."""

import torch
from torch import Tensor

from octavo.formats.activation import PLAIN, Activation, InputFormat
from octavo.ops.backends import Backend
from octavo.ops.checks import FLOATS, check_tensor, with_dense_rows
from octavo.ops.cpu import refusal as cpu_refusal
from octavo.ops.norm import reference


def rms_norm(
    x: Tensor,
    gain: Tensor,
    eps: float,
    *,
    residual: Tensor | None = None,
    emit: InputFormat = PLAIN,
    backend: Backend | str = "auto",
) -> tuple[Activation, Tensor]:
    """Normalize the rows of the stream `x + residual`, `[tokens, K]`. Returns them and the stream."""
    check_tensor("x", x, ("tokens", "K"), FLOATS)
    check_tensor("gain", gain, x.shape[1:], [torch.float32], x.device)
    if residual is not None:
        check_tensor("residual", residual, x.shape, [x.dtype], x.device)
    backend = Backend.of(backend)
    choice = backend.choose("rms_norm", x.device, cpu=None if emit.scheme else cpu_refusal)
    if choice == "reference":
        return reference.rms_norm(x, gain, eps, residual, emit)
    residual = None if residual is None else with_dense_rows(residual)
    if choice == "cpu":
        from octavo.ops.norm import cpu

        normed, stream = cpu.rms_norm(with_dense_rows(x), gain.contiguous(), eps, residual)
        return Activation(normed), stream
    from octavo.ops.norm import portable

    return portable.rms_norm(with_dense_rows(x), gain.contiguous(), eps, residual, emit, backend)


def gated_rms_norm(
    x: Tensor, gate: Tensor, gain: Tensor, eps: float, *, emit: InputFormat = PLAIN, backend: Backend | str = "auto"
) -> Activation:
    """Normalize each head of `x` `[tokens, H, D]`, and multiply by SiLU of `gate` `[tokens, H * D]`."""
    check_tensor("x", x, ("tokens", "H", "D"), FLOATS)
    tokens, heads, head_dim = x.shape
    check_tensor("gate", gate, (tokens, heads * head_dim), [x.dtype], x.device)
    check_tensor("gain", gain, (head_dim,), [torch.float32], x.device)
    backend = Backend.of(backend)
    choice = backend.choose("gated_rms_norm", x.device, cpu=None if emit.scheme else cpu_refusal)
    if choice == "reference":
        return reference.gated_rms_norm(x, gate, gain, eps, emit)
    if choice == "cpu":
        from octavo.ops.norm import cpu

        return Activation(cpu.gated_rms_norm(with_dense_rows(x), with_dense_rows(gate), gain.contiguous(), eps))
    from octavo.ops.norm import portable

    return portable.gated_rms_norm(
        with_dense_rows(x.flatten(1)), with_dense_rows(gate), gain.contiguous(), eps, emit, backend
    )
