"""The engine's side of the products: weights laid out once, for the backend that will read them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo.formats import BLOCK, QuantizedTensor, Scheme
from octavo.formats.activation import COLUMN_MULTIPLE, PLAIN, Activation, InputFormat
from octavo.ops import hardware
from octavo.ops.backends import Backend
from octavo.ops.checks import with_dense_rows
from octavo.ops.cpu import refusal as cpu_refusal
from octavo.ops.cpu.huge_pages import in_huge_pages
from octavo.ops.gemm import multiply
from octavo.ops.gemm.product import Product
from octavo.ops.gemm.shuffle import ROWS, pad_matrix, shuffle_weight
from octavo.ops.quant import quantize_input
from octavo.ops.tiles import Tile

# A program of the thin product holds its row in registers. Only long rows keep enough bytes in flight to stream.
THIN_COLUMNS, LONG_ROW = 8192, 4096


@dataclass(frozen=True)
class ArrangedWeight:
    """A `[N, K]` weight. A quantized one is padded to 16 rows and 32 columns with zeros of scale 1.

    A format with a product of its own is a subclass, whose `values` also has a row for each row of the weight.
    """

    values: Tensor
    scale: Tensor | None = None
    scheme: Scheme | None = None
    shuffled: bool = False
    input_format: InputFormat = PLAIN
    for_cpu_kernel: bool = False  # which takes plain inputs, whatever the scheme

    @property
    def columns(self) -> int:
        return self.values.shape[1]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.scale is None else self.scale.nbytes)

    def rows(self, start: int, stop: int) -> "ArrangedWeight":
        """A view of these rows, and of the padding that completes their last group."""
        if self.scale is None:
            return replace(self, values=self.values[start:stop])
        if start % row_multiple(self.scheme):
            raise ValueError(
                f"a view of {self.scheme} weights starts at a multiple of {row_multiple(self.scheme)} rows"
            )
        stop += -stop % ROWS
        per_scale = self.scheme.block_rows if self.scheme else 1
        return replace(
            self, values=self.values[start:stop], scale=self.scale[start // per_scale : -(-stop // per_scale)]
        )

    def multiply(self, x: Activation, bias: Tensor | None, dtype: torch.dtype, backend: Backend) -> Tensor:
        if self.for_cpu_kernel:
            return _cpu_product(x.require_plain(), self, bias, dtype)
        if self.scale is None or self.scheme is None:
            inputs = x.require_plain()
            if is_thin(inputs, self.values, backend):
                from octavo.ops.gemm import thin

                return thin.multiply(inputs, self.values, bias, dtype)
            return _plain_product(inputs, self.values, bias, dtype)
        quantized = x.quantized
        if quantized is None or quantized.scheme is not self.scheme:
            quantized = quantize_input(x.require_plain(), self.input_format, backend=backend).quantized
            assert quantized is not None
        operands = quantized.values, self.values, quantized.scale, self.scale
        product = Product(*operands, bias, dtype, self.shuffled, self.scheme.blocked, constant_weights=True)
        if self.scheme is Scheme.FP8_BLOCK and (tile := _lone_tile(product, backend)):
            from octavo.ops.gemm import lone

            return lone.multiply(product, tile)
        return multiply(product, backend)


def row_multiple(scheme: Scheme | None) -> int:
    """Rows that cannot be parted: they share a scale or a shuffled tile."""
    return BLOCK if scheme and scheme.blocked else ROWS


def arrange_weight(
    weight: Tensor | QuantizedTensor, *, backend: Backend | str = "auto", preshuffle: bool = True
) -> ArrangedWeight:
    """For unquantized and 8-bit weights."""
    stored = weight if isinstance(weight, Tensor) else weight.values
    for_cpu = stored.is_cpu and Backend.of(backend).choose("gemm", stored.device, cpu=cpu_refusal) == "cpu"
    if isinstance(weight, Tensor):
        if for_cpu and weight.shape[0] % ROWS == weight.shape[1] % ROWS == 0:
            return ArrangedWeight(in_huge_pages(weight, _narrowest(weight)), for_cpu_kernel=True)
        return ArrangedWeight(weight)
    weight = weight.in_encoding(hardware.describe(stored.device).fp8)
    n, k = weight.values.shape
    values, scale = pad_matrix(weight.values, n + -n % ROWS, k + -k % COLUMN_MULTIPLE), weight.scale
    shuffled = preshuffle and not weight.scheme.blocked
    if not weight.scheme.blocked:
        scale = pad(scale, (0, 0, 0, -n % ROWS), value=1.0)
    values = shuffle_weight(values) if shuffled else values.contiguous()
    if for_cpu:
        values = in_huge_pages(values, values.dtype)
    input_format = PLAIN if for_cpu else InputFormat(False, weight.scheme)
    return ArrangedWeight(values, scale.contiguous(), weight.scheme, shuffled, input_format, for_cpu)


def _narrowest(weight: Tensor) -> torch.dtype:
    """16 bits if that loses nothing, as with a 16-bit checkpoint run in FP32. Decoding then reads half as much."""
    if weight.dtype == torch.float32:
        for dtype in torch.bfloat16, torch.float16:
            if all(rows.to(dtype).float().equal(rows) for rows in weight.split(1024)):
                return dtype
    return weight.dtype


def linear(
    x: Activation,
    weight: ArrangedWeight,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype,
    backend: Backend | str = "auto",
) -> Tensor:
    """`x @ weight.T + bias` in `dtype`, with a column for each row of the weight, padding included."""
    if bias is not None and len(bias) != len(weight.values):
        raise ValueError(f"bias must be padded like its weight, to {len(weight.values)} entries, not {len(bias)}")
    return weight.multiply(x, bias, dtype, Backend.of(backend))


def _cpu_product(x: Tensor, weight: ArrangedWeight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    from octavo.ops.gemm import cpu

    w = weight.values
    if x.shape[1] > w.shape[1] or len(w) % ROWS or not x.is_cpu:
        raise ValueError(f"a CPU weight of shape {list(w.shape)} cannot take {list(x.shape)} on {x.device}")
    if x.dtype == w.dtype == dtype and cpu.torch_is_faster(len(x), dtype):
        return _plain_product(x, w, bias, dtype)
    bias = None if bias is None else bias.contiguous()
    blocked = weight.scheme is not None and weight.scheme.blocked
    return cpu.multiply(with_dense_rows(x), w, weight.scale, bias, dtype, weight.shuffled, blocked)


def is_thin(x: Tensor, w: Tensor, backend: Backend) -> bool:
    if not x.shape[1] == w.shape[1] <= THIN_COLUMNS or backend.choose("the thin product", x.device) != "triton":
        return False
    return bool(len(w) <= backend.tile("gemm.thin", x.device, len(x), long=w.shape[1] >= LONG_ROW)["most_rows"])


def _lone_tile(product: Product, backend: Backend) -> Tile | None:
    x, w = product.x, product.w
    if x.shape != (1, w.shape[1]) or backend.choose("the lone product", x.device) != "triton":
        return None
    tile = backend.tile("gemm.lone", x.device, 1, n=len(w), k=w.shape[1])
    return tile if tile["height"] else None


def _plain_product(x: Tensor, w: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if dtype == x.dtype or not x.is_cuda:
        return torch.nn.functional.linear(x, w, None if bias is None else bias.to(x.dtype)).to(dtype)
    out = torch.mm(x, w.T, out_dtype=dtype)  # cuBLAS keeps its FP32 sums
    return out if bias is None else out + bias
