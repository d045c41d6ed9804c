"""The checked inputs of one call."""

from dataclasses import dataclass
from numbers import Integral

import torch
from torch import Tensor

from octavo.formats import mx
from octavo.ops.checks import FLOATS, INDICES, check_tensor
from octavo.ops.mxfp8.layout import MAX_DIMENSION, MAX_ELEMENTS, MAX_MEMBERS, Layout

ACTIVATIONS = ("gelu", "silu", "relu", "qgelu", "srelu", "swiglu")


@dataclass(frozen=True, eq=False)
class Problem:
    """Contiguous tensors. `first_dims` holds row ends instead of row counts if `cumulative`."""

    x: Tensor
    grad: Tensor | None
    first_dims: Tensor | None
    last_dims: Tensor | None
    cumulative: bool
    activation: str | None
    dtype: torch.dtype
    layout: Layout


def describe(
    x: Tensor,
    num_groups: int | None,
    first_dims: Tensor | None,
    last_dims: Tensor | None,
    offs: Tensor | None,
    dtype: torch.dtype,
    activation: str | None,
    grad: Tensor | None,
    swizzle: bool,
) -> Problem:
    """Checks all that the host can see."""
    check_tensor("x", x, ("rows", "columns"), FLOATS)
    if dtype not in mx.DTYPES:
        raise ValueError(f"dtype must be torch.float8_e4m3fn or torch.float8_e5m2, not {dtype!r}")
    members = _count_members(x, num_groups, first_dims, last_dims, offs)
    first_dims = offs if first_dims is None else first_dims
    columns_vary = last_dims is not None
    shape = _quantized_shape(x, activation, grad, columns_vary)
    layout = Layout(shape, members, first_dims is not None, columns_vary, swizzle)
    if layout.representation == "same_both" and shape[0] % members:
        raise ValueError(f"x's {shape[0]} rows do not divide into num_groups={members} equal members")
    if layout.representation == "varying_both":
        if shape[0] != 1:
            raise ValueError(f"x must have shape [1, capacity] when both dimensions vary, not {list(shape)}")
    elif max(x.shape[0], x.shape[1]) > MAX_DIMENSION:
        raise ValueError(f"x has shape {list(x.shape)}; the limit is {MAX_DIMENSION} rows or columns")
    if x.numel() > MAX_ELEMENTS:
        raise ValueError(f"x has {x.numel()} elements; the limit is {MAX_ELEMENTS}")
    grad, first_dims, last_dims = (t if t is None else t.detach().contiguous() for t in (grad, first_dims, last_dims))
    return Problem(x.detach().contiguous(), grad, first_dims, last_dims, offs is not None, activation, dtype, layout)


def _count_members(
    x: Tensor, num_groups: int | None, first_dims: Tensor | None, last_dims: Tensor | None, offs: Tensor | None
) -> int:
    if num_groups is not None:
        if isinstance(num_groups, bool) or not isinstance(num_groups, Integral) or num_groups < 1:
            raise ValueError(f"num_groups must be a positive integer, not {num_groups!r}")
        num_groups = int(num_groups)
    if first_dims is not None and offs is not None:
        raise ValueError("give first_dims or offs, not both")
    members = num_groups
    for name, sizes in (("first_dims", first_dims), ("offs", offs), ("last_dims", last_dims)):
        if sizes is not None:
            check_tensor(name, sizes, ("members" if members is None else members,), INDICES, x.device)
            members = sizes.shape[0]
    if members is not None and members > MAX_MEMBERS:
        raise ValueError(f"the group has {members} members; the limit is {MAX_MEMBERS}")
    return 1 if members is None else members


def _quantized_shape(x: Tensor, activation: str | None, grad: Tensor | None, columns_vary: bool) -> tuple[int, int]:
    rows, columns = x.shape
    if activation is not None and activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    if activation == "swiglu":
        if columns_vary:
            raise ValueError("activation 'swiglu' needs a common last dimension, so it cannot take last_dims")
        if columns % 2:
            raise ValueError(f"activation 'swiglu' needs an even number of columns, gate then up, not {columns}")
        columns //= 2
    if grad is None:
        return rows, columns
    if activation is None:
        raise ValueError("grad needs the activation whose derivative it multiplies")
    check_tensor("grad", grad, (rows, columns), (x.dtype,), x.device)
    return rows, x.shape[1]
