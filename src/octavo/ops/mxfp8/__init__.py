"""Quantizes a group of ragged matrices to MXFP8. `docs/mxfp8.md` has the contract."""

import torch
from torch import Tensor

from octavo.ops.backends import Backend
from octavo.ops.mxfp8 import buffers, reference
from octavo.ops.mxfp8.layout import Layout
from octavo.ops.mxfp8.problem import Problem, describe
from octavo.ops.mxfp8.result import MXFP8Group, MXFP8Member

__all__ = ["MXFP8Group", "MXFP8Member", "group_quantize_mxfp8"]


def group_quantize_mxfp8(
    x: Tensor,
    *,
    num_groups: int | None = None,
    first_dims: Tensor | None = None,
    last_dims: Tensor | None = None,
    offs: Tensor | None = None,
    rowwise: bool = True,
    columnwise: bool = False,
    dtype: torch.dtype = torch.float8_e4m3fn,
    activation: str | None = None,
    grad: Tensor | None = None,
    dbias: bool = False,
    swizzle: bool = False,
    out: MXFP8Group | None = None,
    backend: Backend | str = "auto",
) -> MXFP8Group:
    """Quantize row-major members that lie back to back in `x` (BF16, FP16 or FP32). No block spans two members.

    | Given                        | `x`                         |
    | `num_groups` (1 by default)  | `[num_groups * M, K]`       |
    | `first_dims`, or `offs`      | `[capacity >= sum M, K]`    |
    | `last_dims`                  | `[M, capacity >= sum K]`    |
    | `first_dims` and `last_dims` | `[1, capacity >= elements]` |

    Sizes are int32 or int64 `[members]` on `x`'s device; `offs` is `first_dims` summed up. What is quantized is
    `activation(x)` or, with `grad`, the gradient at `x`; `dbias` adds each member's column sums of it. `out` is an
    earlier result of a call with the same shapes and options, and is overwritten and returned.

    On a GPU the host never reads the sizes: a negative one counts as zero, and the members from the first that
    exceeds the capacity on are left out. On a CPU both are a ValueError.
    """
    backend = Backend.of(backend)
    for name, flag in (("rowwise", rowwise), ("columnwise", columnwise), ("dbias", dbias), ("swizzle", swizzle)):
        if isinstance(flag, Tensor) or flag not in (False, True):
            raise ValueError(f"{name} must be True or False, not {type(flag).__name__}")
    problem = describe(x, num_groups, first_dims, last_dims, offs, dtype, activation, grad, bool(swizzle))
    needed = buffers.needed(problem, rowwise, columnwise, dbias, dtype)
    if out is None:
        out = buffers.allocate(problem, needed)
    else:
        buffers.check_reusable(out, problem, needed)
    if torch.compiler.is_compiling():
        _fill_traced(problem, out, backend)
    else:
        _fill(problem, out, backend)
    return out


def _fill(problem: Problem, out: MXFP8Group, backend: Backend) -> None:
    if backend.choose("group_quantize_mxfp8", problem.x.device) == "reference":
        reference.group_quantize(problem, out)
    else:
        from octavo.ops.mxfp8 import portable

        portable.group_quantize(problem, out, backend)


def _fill_traced(problem: Problem, out: MXFP8Group, backend: Backend) -> None:
    if backend.overrides:
        raise ValueError("tile overrides cannot be used under torch.compile")
    _fill_op(
        *(problem.x, problem.grad, problem.first_dims, problem.last_dims, problem.cumulative, problem.activation),
        *(problem.dtype, problem.layout.swizzle, backend.name, backend.tuned),
        *(out.rowwise_data, out.rowwise_scale, out.columnwise_data, out.columnwise_scale),
        *(out.dbias, out._partial_sums, out._sizes),
    )


@torch.library.custom_op(
    "octavo::group_quantize_mxfp8",
    mutates_args=("row_data", "row_scale", "column_data", "column_scale", "dbias", "partial_sums", "sizes"),
)
def _fill_op(
    x: Tensor,
    grad: Tensor | None,
    first_dims: Tensor | None,
    last_dims: Tensor | None,
    cumulative: bool,
    activation: str | None,
    dtype: torch.dtype,
    swizzle: bool,
    backend: str,
    tuned: bool,
    row_data: Tensor | None,
    row_scale: Tensor | None,
    column_data: Tensor | None,
    column_scale: Tensor | None,
    dbias: Tensor | None,
    partial_sums: Tensor | None,
    sizes: Tensor,
) -> None:
    """`_fill` as one node of a compiled graph, which takes only tensors and plain values."""
    rows, columns = next(data for data in (row_data, column_data) if data is not None).shape
    layout = Layout((rows, columns), sizes.shape[1], first_dims is not None, last_dims is not None, swizzle)
    out = MXFP8Group(row_data, row_scale, column_data, column_scale, dbias, partial_sums, sizes, layout)
    _fill(Problem(x, grad, first_dims, last_dims, cumulative, activation, dtype, layout), out, Backend(backend, tuned))
