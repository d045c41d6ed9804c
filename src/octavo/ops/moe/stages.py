"""The stages of a mixture of experts, on the backend that suits its weights: group, multiply twice, and combine."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from octavo.formats import Scheme
from octavo.formats.activation import PLAIN, Activation, InputFormat
from octavo.ops.activation import silu_and_mul
from octavo.ops.backends import Backend
from octavo.ops.cpu import refusal as cpu_refusal
from octavo.ops.gemm_fp4.product import CPU_COLUMNS
from octavo.ops.moe import reference
from octavo.ops.moe.problem import Experts, Groups, Stack
from octavo.ops.quant import quantize_input

HOPPER_ROWS = 128


def apply_experts(
    x: Activation,
    experts: Experts,
    weights: Tensor,
    ids: Tensor,
    *,
    shared: Tensor | None = None,
    await_shared: Callable[[], None] | None = None,
    backend: Backend,
) -> Tensor:
    """`[tokens, hidden]`. `weights` and `ids` are contiguous `[tokens, slots]`, and `x` has its plain form.

    `shared` is the output of an expert that ran elsewhere. It takes the weight of the last slot, and is read only
    after `await_shared`.
    """
    plain = x.require_plain()
    if len(plain) == 0:
        return torch.empty_like(plain)
    choice = _choose(experts, backend)
    multiply = multiply_down = _group(experts.gate_up, ids, plain.dtype, choice, backend)
    if type(experts.down) is not type(experts.gate_up):
        multiply_down = _group(experts.down, ids, plain.dtype, choice, backend)
    if choice == "reference":
        combine = reference.combine
    elif choice == "cpu":
        from octavo.ops.moe.cpu import combine
    else:
        from octavo.ops.moe.portable.combine import combine

    emit = _input_format(experts.gate_up, choice)
    if emit.scheme and (x.quantized is None or x.quantized.scheme is not emit.scheme):
        x = quantize_input(plain, emit, backend=backend)
    gate, up = (half[:, : experts.width] for half in multiply(x, experts.gate_up).chunk(2, 1))
    hidden = silu_and_mul(gate, up, limit=experts.limit, emit=_input_format(experts.down, choice), backend=backend)
    rows = multiply_down(hidden, experts.down)
    if await_shared:
        await_shared()
    return combine(rows, ids, weights, len(experts), shared, plain.shape[1])


def input_format(experts: Experts, backend: Backend) -> InputFormat:
    return PLAIN | _input_format(experts.gate_up, _choose(experts, backend))


def multiply_on_gpu(x: Activation, stack: Stack, groups: Groups, dtype: torch.dtype, backend: Backend) -> Tensor:
    """`[pairs, N]`: each pair's row of `x` times its expert. `x` has a row per token, or per pair."""
    inputs, scale = stack.operands(x)
    refusal = None
    if stack.four_bit:
        refusal = partial(_four_bit_refusal, inputs, stack)
    elif groups.rows == HOPPER_ROWS and stack.scheme is not Scheme.INT8_BLOCK:
        # Smaller tiles are bound by reading the weights, which needs no more than the portable kernel.
        refusal = partial(_gathering_refusal, inputs, stack.values, dtype)
    if backend.choose("fused_moe", inputs.device, hopper=refusal) == "hopper":
        from octavo.ops.moe.hopper import four_bit, gathering

        if stack.four_bit:
            return four_bit.multiply(inputs, stack, groups, backend)
        return gathering.multiply(inputs, scale, stack, groups, dtype, backend)
    from octavo.ops.moe.portable import product

    return product.multiply(inputs, scale, stack, groups, dtype, backend)


def _group(
    stack: Stack, ids: Tensor, dtype: torch.dtype, choice: str, backend: Backend
) -> Callable[[Activation, Stack], Tensor]:
    """Sorts the pairs, and returns the product for stacks like this one."""
    count = len(stack.values)
    if stack.is_ggml:
        from octavo.ops.mmq import experts

        return experts.group(ids, count, choice, backend)
    if choice == "reference":
        return partial(reference.multiply, ids=ids, dtype=dtype)
    if choice == "cpu":
        from octavo.ops.moe import cpu

        return partial(cpu.multiply, runs=cpu.group(ids, count))
    from octavo.ops.moe.portable import sorting

    groups = sorting.group(ids, count, backend, four_bit=stack.four_bit)
    return partial(multiply_on_gpu, groups=groups, dtype=dtype, backend=backend)


def _choose(experts: Experts, backend: Backend) -> str:
    return backend.choose("fused_moe", experts.down.values.device, cpu=lambda: cpu_refusal() or _cpu_refusal(experts))


def _input_format(stack: Stack, choice: str) -> InputFormat:
    return InputFormat(False, stack.scheme) if stack.rounds_inputs and choice != "cpu" else PLAIN


def _cpu_refusal(experts: Experts) -> str | None:
    for stack in experts.gate_up, experts.down:
        rows, multiple = stack.values.shape[1], CPU_COLUMNS if stack.four_bit else 16
        if rows % 16 or stack.columns % multiple:
            return f"an expert of {rows} x {stack.columns} is no multiple of 16 x {multiple}"
        if not all(tensor.is_contiguous() for tensor in (stack.values, stack.scale) if tensor is not None):
            return "the weights and their scales are not contiguous"
    return None


def _four_bit_refusal(x: Tensor, stack: Stack) -> str | None:
    if x.dtype != torch.bfloat16:
        return "the weights have 4 bits, and x is not BF16"
    if x.shape[1] % 128:
        return f"the weights have 4 bits, and 128 does not divide K = {x.shape[1]}"
    if not all(t.is_contiguous() and t.data_ptr() % 16 == 0 for t in (stack.values, stack.scale) if t is not None):
        return "the weights and their scales are not contiguous from a multiple of 16 bytes"
    return None


def _gathering_refusal(x: Tensor, w: Tensor, dtype: torch.dtype) -> str | None:
    if dtype.itemsize != 2:
        return "x does not have 16 bits"
    if any(size % 16 for size in (x.shape[1], x.stride(0), w.stride(1), x.data_ptr(), w.data_ptr())):
        return f"the rows of the inputs or the weights (K = {w.shape[2]}) do not start on multiples of 16"
    if not w.stride(1) or w.stride(0) != w.shape[1] * w.stride(1):
        return "the experts do not lie back to back"
    return "the inputs have 2^31 elements or more" if len(x) * x.stride(0) >= 1 << 31 else None
