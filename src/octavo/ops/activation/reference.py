import torch
from torch import Tensor

from octavo.formats.activation import Activation, InputFormat
from octavo.ops.quant.reference import emit_rows


def gated(gate: Tensor, x: Tensor, silu: bool, emit: InputFormat) -> Activation:
    opening = torch.nn.functional.silu(gate.float()) if silu else gate.float().sigmoid()
    return emit_rows((opening * x).flatten(1), x.dtype, emit)
