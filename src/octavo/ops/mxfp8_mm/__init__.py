"""The differentiable grouped product of a mixture of experts, on MXFP8 operands."""

from typing import Any

import torch
from torch import Tensor

from octavo.ops.backends import Backend
from octavo.ops.checks import FLOATS, INDICES, check_tensor
from octavo.ops.mxfp8_mm import reference


def mxfp8_grouped_mm(x: Tensor, w: Tensor, offs: Tensor, *, backend: Backend | str = "auto") -> Tensor:
    """`x[offs[e - 1] : offs[e]] @ w[e].T` for each expert e, as `[M, N]` in `x`'s dtype.

    `x` is `[M, K]`, `w` is `[E, N, K]` of the same dtype, and `offs` `[E]` holds the cumulative row ends, int32 or
    int64. The product and both gradients each quantize their operands to E4M3, per expert, in blocks along the
    dimension that they sum, and add in FP32. Rows from `offs[-1]` on are not read, and are zero in every result.
    """
    backend = Backend.of(backend)
    check_tensor("x", x, ("M", "K"), FLOATS)
    check_tensor("w", w, ("E", "N", x.shape[1]), (x.dtype,), x.device)
    check_tensor("offs", offs, (w.shape[0],), INDICES, x.device)
    if not w.shape[0]:
        raise ValueError("w must hold at least one expert")
    if backend.overrides and torch.compiler.is_compiling():
        raise ValueError("tile overrides cannot be used under torch.compile")
    return _GroupedProduct.apply(x, w, offs, backend)


class _GroupedProduct(torch.autograd.Function):
    """Keeps the original operands: the gradients sum along other dimensions, and so need other blocks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, offs: Tensor, backend: Backend) -> Tensor:
        ctx.save_for_backward(x, w, offs)
        ctx.backend = backend
        if torch.compiler.is_compiling():
            return _forward_op(x, w, offs, backend.name, backend.tuned)
        return _forward(x, w, offs, backend)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        x, w, offs = ctx.saved_tensors
        for_x, for_w = ctx.needs_input_grad[:2]
        if torch.compiler.is_compiling():
            found = _backward_op(grad, x, w, offs, for_x, for_w, ctx.backend.name, ctx.backend.tuned)
        else:
            found = _backward(grad, x, w, offs, for_x, for_w, ctx.backend)
        return found[0] if for_x else None, found[-1] if for_w else None, None, None


def _forward(x: Tensor, w: Tensor, offs: Tensor, backend: Backend) -> Tensor:
    if backend.choose("mxfp8_grouped_mm", x.device) == "reference":
        return reference.forward(x, w, offs)
    from octavo.ops.mxfp8_mm import portable

    return portable.forward(x, w, offs.contiguous(), backend)


def _backward(
    grad: Tensor, x: Tensor, w: Tensor, offs: Tensor, for_x: bool, for_w: bool, backend: Backend
) -> list[Tensor]:
    """The gradients that are asked for, x's first."""
    if backend.choose("mxfp8_grouped_mm", x.device) == "reference":
        return reference.backward(grad, x, w, offs, for_x, for_w)
    from octavo.ops.mxfp8_mm import portable

    return portable.backward(grad, x, w, offs.contiguous(), for_x, for_w, backend)


@torch.library.custom_op("octavo::mxfp8_grouped_mm", mutates_args=())
def _forward_op(x: Tensor, w: Tensor, offs: Tensor, backend: str, tuned: bool) -> Tensor:
    return _forward(x, w, offs, Backend(backend, tuned))


@torch.library.custom_op("octavo::mxfp8_grouped_mm_backward", mutates_args=())
def _backward_op(
    grad: Tensor, x: Tensor, w: Tensor, offs: Tensor, for_x: bool, for_w: bool, backend: str, tuned: bool
) -> list[Tensor]:
    return _backward(grad, x, w, offs, for_x, for_w, Backend(backend, tuned))


@_forward_op.register_fake
def _forward_shape(x: Tensor, w: Tensor, offs: Tensor, backend: str, tuned: bool) -> Tensor:
    return x.new_empty(x.shape[0], w.shape[1])


@_backward_op.register_fake
def _backward_shapes(
    grad: Tensor, x: Tensor, w: Tensor, offs: Tensor, for_x: bool, for_w: bool, backend: str, tuned: bool
) -> list[Tensor]:
    return [operand.new_empty(operand.shape) for operand, wanted in ((x, for_x), (w, for_w)) if wanted]
