"""Grouped MXFP8: the quantizer against copy bandwidth, and the product against torch's BF16 one."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from octavo.bench.measurement import Measurement, relative_error, require_correct
from octavo.bench.timing import Call, copies_past_cache, copy_bandwidth, time_in_turns
from octavo.formats import mx
from octavo.ops.backends import Backend
from octavo.ops.mxfp8 import MXFP8Group, group_quantize_mxfp8
from octavo.ops.mxfp8_mm import mxfp8_grouped_mm
from octavo.ops.mxfp8_mm.reference import rounded

SUITE = "mxfp8"
LOOP, TORCH = "loop over members", "torch BF16"
E4M3 = torch.float8_e4m3fn
REPRESENTATIONS = ("same both", "varying first", "varying last", "varying both")
DIRECTIONS = {"rowwise": (False,), "columnwise": (True,), "both directions": (False, True)}  # columnwise or not


@dataclass(frozen=True)
class Members:
    """The sizes of a group, of which the representation says which are common."""

    representation: str
    rows: list[int]
    columns: list[int]

    @property
    def elements(self) -> list[int]:
        return [m * k for m, k in zip(self.rows, self.columns, strict=True)]

    def draw(self, device: torch.device) -> Tensor:
        shape = {"varying last": (self.rows[0], -1), "varying both": (1, -1)}.get(
            self.representation, (-1, self.columns[0])
        )
        return torch.randn(sum(self.elements), dtype=torch.bfloat16, device=device).view(shape)

    def arguments(self, device: torch.device) -> dict[str, Any]:
        sizes: dict[str, Any] = {"num_groups": len(self.rows)}
        if self.representation in ("varying first", "varying both"):
            sizes["first_dims"] = torch.tensor(self.rows, device=device)
        if self.representation in ("varying last", "varying both"):
            sizes["last_dims"] = torch.tensor(self.columns, device=device)
        return sizes

    def split(self, x: Tensor) -> list[Tensor]:
        return [part.view(m, -1) for part, m in zip(x.flatten().split(self.elements), self.rows, strict=True)]


def measure(device: torch.device) -> Iterator[Measurement]:
    on_gpu = device.type == "cuda"
    bandwidth = copy_bandwidth(device)
    shape = (64, 512, 7168) if on_gpu else (2, 256, 512)
    for ragged in (False, True):
        for representation in REPRESENTATIONS:
            members = draw_members(representation, *shape, ragged)
            name = f"{shape[0]} x ~{shape[1]} x {shape[2]}, {representation}{', ragged' if ragged else ''}"
            # Peers are slow to compile and to capture, so each gets the one layout that suits it.
            loop = not ragged and representation == "varying first"
            compiled = not ragged and representation == "same both" and on_gpu
            yield from _measure_quantizer(name, members, device, bandwidth, loop, compiled)
    yield from _measure_small_members(256 if on_gpu else 8, device, bandwidth)
    for experts, rows, n, k in [(64, 512, 2048, 7168), (8, 4096, 2048, 7168)] if on_gpu else [(2, 64, 64, 128)]:
        yield from _measure_product(experts, rows, n, k, device)


def draw_members(representation: str, count: int, rows: int, columns: int, ragged: bool) -> Members:
    """Sizes around `rows` x `columns`: multiples of 128, or if `ragged` any rows and columns in multiples of 32."""
    draw = random.Random(0)
    row_step, column_step = (1, 32) if ragged else (128, 128)
    heights = [draw.randrange(rows // 2, rows * 3 // 2 + 1, row_step) for _ in range(count)]
    widths = [draw.randrange(columns - 256, columns + 257, column_step) for _ in range(count)]
    if representation in ("same both", "varying last"):
        heights = [rows - 13 * ragged] * count
    if representation in ("same both", "varying first"):
        widths = [columns - 32 * ragged] * count
    return Members(representation, heights, widths)


def _measure_quantizer(
    name: str, members: Members, device: torch.device, bandwidth: float, loop: bool, compiled: bool
) -> Iterator[Measurement]:
    x, sizes = members.draw(device), members.arguments(device)
    for label, directions in DIRECTIONS.items():
        options = {"rowwise": False in directions, "columnwise": True in directions}
        contenders = {"octavo": [checked_call(x, sizes | options, directions)]}
        if loop:
            contenders[LOOP] = [_loop(members.split(x), options)]
        if compiled:
            contenders["torch.compile"] = [partial(torch.compile(_torch_quantize, dynamic=False), x, directions)]
        nbytes = x.nbytes + quantized_bytes(x.numel(), len(directions))
        for contender, seconds in time_in_turns(contenders, device).items():
            yield _against_copy(f"{name}, {label}", contender, seconds, nbytes, bandwidth)

    dbias = "last_dims" not in sizes
    call = checked_call(x, sizes | {"activation": "gelu", "grad": members.draw(device), "dbias": dbias}, (False,))
    seconds = time_in_turns({"octavo": [call]}, device)["octavo"]
    nbytes = 2 * x.nbytes + quantized_bytes(x.numel(), 1) + dbias * len(members.rows) * x[0].nbytes
    yield _against_copy(f"{name}, GeLU gradient{' with dBias' if dbias else ''}", "octavo", seconds, nbytes, bandwidth)


def _measure_small_members(count: int, device: torch.device, bandwidth: float) -> Iterator[Measurement]:
    draw = random.Random(0)
    members = Members("varying first", [draw.randint(1, 64) for _ in range(count)], [2048] * count)
    elements, sizes = sum(members.elements), members.arguments(device)
    inputs = [members.draw(device) for _ in range(copies_past_cache(2 * elements, 8))]
    contenders = {
        "octavo": [checked_call(x, sizes, (False,)) for x in inputs],
        LOOP: [_loop(members.split(x), {}) for x in inputs],
    }
    times = time_in_turns(contenders, device)
    case, nbytes = f"{count} x up to 64 x 2048, rowwise", 2 * elements + quantized_bytes(elements, 1)
    seconds = times["octavo"]
    yield Measurement(SUITE, case, "octavo", seconds, nbytes / seconds / 1e12, "TB/s", times[LOOP] / seconds, LOOP)
    yield _against_copy(case, LOOP, times[LOOP], nbytes, bandwidth)


def _measure_product(experts: int, rows: int, n: int, k: int, device: torch.device) -> Iterator[Measurement]:
    draw = random.Random(0)
    # Multiples of 16 rows, which every version of torch's product accepts.
    counts = [draw.randrange(rows // 2, rows * 3 // 2 + 1, 16) for _ in range(experts)]
    offs = torch.tensor(counts, device=device).cumsum(0).int()
    x, w, grad = (
        torch.randn(shape, dtype=torch.bfloat16, device=device)
        for shape in [(sum(counts), k), (experts, n, k), (sum(counts), n)]
    )

    def step() -> tuple[Tensor, ...]:
        operands = x.detach().requires_grad_(), w.detach().requires_grad_()
        out = mxfp8_grouped_mm(*operands, offs)
        return out.detach(), *torch.autograd.grad(out, operands, grad)

    def torch_forward() -> Tensor:
        return torch._grouped_mm(x, w.mT, offs)

    def torch_step() -> tuple[Tensor, ...]:
        return torch_forward(), torch._grouped_mm(grad, w, offs), torch._grouped_mm(grad.T, x, offs)

    last = slice(-counts[-1], None)
    out, x_grad, w_grad = step()
    errors = [
        relative_error(out[last], rounded(x[last]).double() @ rounded(w[-1]).double().T),
        relative_error(x_grad[last], rounded(grad[last]).double() @ rounded(w[-1], True).double()),
        relative_error(w_grad[-1], rounded(grad[last], True).double().T @ rounded(x[last], True).double()),
    ]
    errors = [require_correct("mxfp8_grouped_mm", error, 0.006) for error in errors]
    cases: list[tuple[str, int, Call, Call]] = [
        ("forward", 1, partial(mxfp8_grouped_mm, x, w, offs), torch_forward),
        ("forward and backward", 3, step, torch_step),
    ]
    for label, products, ours, theirs in cases:
        times = time_in_turns({"octavo": [ours], TORCH: [theirs]}, device)
        case, operations = f"product, {experts} x ~{rows} x {n} x {k}, {label}", 2 * products * sum(counts) * n * k
        for contender, seconds in times.items():
            error = max(errors[:products]) if contender == "octavo" else None
            rate = operations / seconds / 1e12
            yield Measurement(SUITE, case, contender, seconds, rate, "TFLOP/s", times[TORCH] / seconds, TORCH, error)


def checked_call(
    x: Tensor, options: dict[str, Any], directions: tuple[bool, ...], backend: Backend | str = "auto"
) -> Call:
    """The call to time, once its first and last members have matched the reference's."""
    out = group_quantize_mxfp8(x, **options, backend=backend)
    expected = group_quantize_mxfp8(x, **options, backend="reference")
    for columnwise in directions:
        error = relative_error(_ends(out, columnwise), _ends(expected, columnwise))
        require_correct("group_quantize_mxfp8", error, 1e-3 if "activation" in options else 0)
    if out.dbias is not None and expected.dbias is not None:
        require_correct("dBias", relative_error(out.dbias, expected.dbias), 1e-3)
    return partial(group_quantize_mxfp8, x, **options, out=out, backend=backend)


def _ends(group: MXFP8Group, columnwise: bool) -> Tensor:
    values = []
    for member in (group.member(0), group.member(-1)):
        data = member.columnwise_data if columnwise else member.rowwise_data
        scale = member.columnwise_scale if columnwise else member.rowwise_scale
        assert data is not None and scale is not None
        values.append(mx.dequantize(data, scale, columnwise=columnwise).flatten())
    return torch.cat(values)


def _loop(members: list[Tensor], options: dict[str, Any]) -> Call:
    """Our own kernel, launched once per member."""
    results = [(member, group_quantize_mxfp8(member, **options)) for member in members]
    return lambda: [group_quantize_mxfp8(member, **options, out=out) for member, out in results]


def _torch_quantize(x: Tensor, directions: tuple[bool, ...]) -> list[tuple[Tensor, Tensor]]:
    return [mx.quantize(x, E4M3, columnwise=columnwise) for columnwise in directions]


def quantized_bytes(elements: int, directions: int) -> int:
    return directions * (elements + elements // mx.BLOCK)


def _against_copy(case: str, contender: str, seconds: float, nbytes: int, bandwidth: float) -> Measurement:
    rate = nbytes / seconds
    return Measurement(SUITE, case, contender, seconds, rate / 1e12, "TB/s", rate / bandwidth, "copy bandwidth")
