"""Allocates a result's tensors, or checks those of an earlier one. Their sizes depend on capacity alone."""

import torch

from octavo.formats import mx
from octavo.ops.checks import check_tensor
from octavo.ops.mxfp8.problem import Problem
from octavo.ops.mxfp8.result import MXFP8Group

Buffers = dict[str, tuple[tuple[int, ...], torch.dtype] | None]


def needed(problem: Problem, rowwise: bool, columnwise: bool, dbias: bool, data_dtype: torch.dtype) -> Buffers:
    """The shape and dtype of each tensor of the result."""
    layout = problem.layout
    if not rowwise and not columnwise:
        raise ValueError("no direction to quantize in: set rowwise, columnwise or both")
    if dbias and layout.columns_vary:
        raise ValueError("dbias needs a common last dimension, so it cannot be combined with last_dims")
    data = layout.shape, data_dtype
    return {
        "rowwise_data": data if rowwise else None,
        "rowwise_scale": ((layout.scale_capacity(columnwise=False),), torch.uint8) if rowwise else None,
        "columnwise_data": data if columnwise else None,
        "columnwise_scale": ((layout.scale_capacity(columnwise=True),), torch.uint8) if columnwise else None,
        "dbias": ((layout.members, layout.shape[1]), problem.x.dtype) if dbias else None,
        "_partial_sums": ((layout.most_tiles(mx.BLOCK, 1),), torch.float32) if dbias else None,
        "_sizes": ((2, layout.members), torch.int64),
    }


def allocate(problem: Problem, buffers: Buffers) -> MXFP8Group:
    tensors = {name: spec and problem.x.new_empty(spec[0], dtype=spec[1]) for name, spec in buffers.items()}
    return MXFP8Group(**tensors, _layout=problem.layout)  # type: ignore[arg-type]


def check_reusable(out: MXFP8Group, problem: Problem, buffers: Buffers) -> None:
    if not isinstance(out, MXFP8Group):
        raise ValueError(f"out must be an earlier result of group_quantize_mxfp8, not {type(out).__name__}")
    for name in ("shape", "members", "representation", "swizzle"):
        had, needed = getattr(out._layout, name), getattr(problem.layout, name)
        if had != needed:
            raise ValueError(f"out was made with {name} {had}, and this call has {needed}")
    for name, spec in buffers.items():
        tensor = getattr(out, name)
        if (tensor is None) != (spec is None):
            raise ValueError(f"out was made {'without' if spec else 'with'} {name}, unlike this call")
        if spec is not None:
            check_tensor(f"out.{name}", tensor, spec[0], (spec[1],), problem.x.device)
            if not tensor.is_contiguous():
                raise ValueError(f"out.{name} must be contiguous")
