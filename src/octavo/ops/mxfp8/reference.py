"""Grouped MXFP8 quantization in torch, a member at a time. It reads the sizes on the host."""

import math

import torch
from torch import Tensor

from octavo.formats import mx
from octavo.ops.mxfp8.layout import Place
from octavo.ops.mxfp8.problem import Problem
from octavo.ops.mxfp8.result import MXFP8Group

# Smooth activations are x * sigmoid(a * x + b * x**3). For GeLU that is the tanh form, without its cancellation.
SIGMOID_GATES = {
    "gelu": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)),
    "silu": (1.0, 0.0),
    "qgelu": (1.702, 0.0),
    "swiglu": (1.0, 0.0),
}
# A member goes in bands of whole blocks of about this size, so that the FP32 temporaries stay in a CPU's cache.
BAND_ELEMENTS = 1 << 19


def group_quantize(problem: Problem, out: MXFP8Group) -> None:
    layout = problem.layout
    sizes = read_sizes(problem)
    out._sizes.copy_(torch.tensor(sizes, dtype=torch.int64))
    row = 0
    for index, place in enumerate(layout.places(*sizes)):
        x, grad = problem.x, problem.grad
        if layout.columns_vary:
            x = x.view(-1)[place.data].view(place.rows, place.columns)
            grad = None if grad is None else grad.view(-1)[place.data].view_as(x)
        else:
            x = x[row : row + place.rows]
            grad = None if grad is None else grad[row : row + place.rows]
            row += place.rows
        sums = _quantize_member(problem, x, grad, place, out)
        if out.dbias is not None:
            out.dbias[index] = sums


def _quantize_member(problem: Problem, x: Tensor, grad: Tensor | None, place: Place, out: MXFP8Group) -> Tensor | float:
    """Stores one member, and returns its column sums if there is a dBias."""
    sums: Tensor | float = 0.0
    if not place.rows * place.columns:
        return sums
    stored = {columnwise: views for columnwise in (False, True) if (views := out._stored(place, columnwise))}
    scales: dict[bool, list[Tensor]] = {columnwise: [] for columnwise in stored}
    height = mx.round_up(mx.ceil_div(BAND_ELEMENTS, place.columns), mx.BLOCK)
    for top in range(0, place.rows, height):
        band = slice(top, top + height)
        values = activate(x[band].float(), None if grad is None else grad[band].float(), problem.activation)
        if out.dbias is not None:
            sums = sums + values.sum(0)
        if problem.activation is not None:
            values = values.to(x.dtype).float()
        for columnwise, (data, _) in stored.items():
            data[band], scale = mx.quantize(values, problem.dtype, columnwise=columnwise)
            scales[columnwise].append(scale)
    for columnwise, (data, flat) in stored.items():
        scale = torch.cat(scales[columnwise])
        flat.copy_(mx.store_scales(scale, *data.shape, columnwise=columnwise, swizzle=problem.layout.swizzle))
    return sums


def read_sizes(problem: Problem) -> tuple[list[int], list[int]]:
    """Each member's rows and columns, checked."""
    layout = problem.layout
    rows = [layout.common_rows] * layout.members if problem.first_dims is None else problem.first_dims.tolist()
    if problem.cumulative:
        rows = [end - start for start, end in zip([0, *rows], rows, strict=False)]
    columns = [layout.shape[1]] * layout.members if problem.last_dims is None else problem.last_dims.tolist()
    layout.check_sizes(rows, columns)
    return rows, columns


def activate(x: Tensor, grad: Tensor | None, activation: str | None) -> Tensor:
    """The activation of `x` or, given `grad`, the gradient at `x`."""
    if activation is None:
        return x
    if activation != "swiglu":
        return _value(x, activation) if grad is None else _slope(x, activation) * grad
    gate, up = x.tensor_split(2, dim=1)
    if grad is None:
        return _value(gate, activation) * up
    return torch.cat([_slope(gate, activation) * up * grad, _value(gate, activation) * grad], dim=1)


def _value(x: Tensor, activation: str) -> Tensor:
    if activation in SIGMOID_GATES:
        a, b = SIGMOID_GATES[activation]
        return x * torch.sigmoid(x * (a + b * x * x if b else a))
    positive = x.masked_fill(x <= 0, 0)
    return positive * positive if activation == "srelu" else positive


def _slope(x: Tensor, activation: str) -> Tensor:
    if activation in SIGMOID_GATES:
        a, b = SIGMOID_GATES[activation]
        gate = torch.sigmoid(x * (a + b * x * x if b else a))
        return gate + x * gate * (1 - gate) * (a + 3 * b * x * x if b else a)
    positive = x.masked_fill(x <= 0, 0)
    return 2 * positive if activation == "srelu" else positive.masked_fill(x > 0, 1)
