import torch
from torch import Tensor
from torch.nn.functional import silu

from octavo.formats.activation import Activation, InputFormat
from octavo.ops.quant.reference import emit_rows


def normalize(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * gain


def rms_norm(
    x: Tensor, gain: Tensor, eps: float, residual: Tensor | None, emit: InputFormat
) -> tuple[Activation, Tensor]:
    stream = x if residual is None else x + residual
    return emit_rows(normalize(stream, gain, eps), x.dtype, emit), stream


def gated_rms_norm(x: Tensor, gate: Tensor, gain: Tensor, eps: float, emit: InputFormat) -> Activation:
    return emit_rows(normalize(x, gain, eps).flatten(1) * silu(gate.float()), x.dtype, emit)
