"""How the members of a group lie in its buffers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from octavo.formats import mx

# Within these limits the kernels count rows, columns and chunks in 32 bits.
MAX_DIMENSION = 1 << 30
MAX_ELEMENTS = 1 << 35
MAX_MEMBERS = 1 << 20


@dataclass(frozen=True)
class Place:
    """One member's shape, and its part of each flat buffer."""

    rows: int
    columns: int
    data: slice
    rowwise_scale: slice
    columnwise_scale: slice


@dataclass(frozen=True)
class Layout:
    """What the host knows of a group. `shape` is the logical shape of the quantized values."""

    shape: tuple[int, int]
    members: int
    rows_vary: bool
    columns_vary: bool
    swizzle: bool

    @property
    def representation(self) -> str:
        if self.rows_vary:
            return "varying_both" if self.columns_vary else "varying_first"
        return "varying_last" if self.columns_vary else "same_both"

    @property
    def capacity(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def common_rows(self) -> int:
        """Each member's rows, unless they vary."""
        return self.shape[0] if self.columns_vary else self.shape[0] // max(self.members, 1)

    def most_tiles(self, height: int, width: int) -> int:
        """How many tiles of `height` x `width` it can take to cover each member on its own, whatever the sizes."""
        rows, columns = self.shape
        if self.rows_vary and self.columns_vary:
            # Members of one row, or of one column, waste the most.
            return self.capacity // min(height, width) + self.members
        if self.rows_vary:
            return (rows + self.members * (height - 1)) // height * mx.ceil_div(columns, width)
        if self.columns_vary:
            return mx.ceil_div(rows, height) * ((columns + self.members * (width - 1)) // width)
        return self.members * mx.ceil_div(self.common_rows, height) * mx.ceil_div(columns, width)

    def scale_capacity(self, *, columnwise: bool) -> int:
        """Bytes that hold one direction's scales, whatever the sizes."""
        if self.swizzle:
            return self.most_tiles(mx.TILE_LINES, mx.TILE_LINES) * mx.TILE_LINES * mx.TILE_BLOCKS
        if columnwise:
            return self.most_tiles(mx.BLOCK, mx.TILE_LINES) * mx.TILE_LINES
        return self.most_tiles(1, mx.BLOCK * mx.TILE_BLOCKS) * mx.TILE_BLOCKS

    def check_sizes(self, rows: Sequence[int], columns: Sequence[int]) -> None:
        for name, sizes in (("rows", rows), ("columns", columns)):
            for index, size in enumerate(sizes):
                if size < 0:
                    raise ValueError(f"member {index} has {size} {name}: sizes must not be negative, nor offs decrease")
        if self.rows_vary and self.columns_vary:
            unit, needed, capacity = "elements", sum(m * k for m, k in zip(rows, columns, strict=True)), self.capacity
        elif self.columns_vary:
            unit, needed, capacity = "columns", sum(columns), self.shape[1]
        else:
            unit, needed, capacity = "rows", sum(rows), self.shape[0]
        if needed > capacity:
            raise ValueError(f"the members have {needed} {unit} in all, beyond x's capacity of {capacity}")
        if (largest := max([0, *rows, *columns])) > MAX_DIMENSION:
            raise ValueError(f"a member has {largest} rows or columns; the limit is {MAX_DIMENSION}")

    def places(self, rows: Sequence[int], columns: Sequence[int]) -> Iterator[Place]:
        """Where members of these sizes lie."""
        data = rowwise = columnwise = slice(0, 0)
        for m, k in zip(rows, columns, strict=True):
            data = _after(data, (m, k))
            rowwise = _after(rowwise, mx.stored_scale_shape(m, k, columnwise=False, swizzle=self.swizzle))
            columnwise = _after(columnwise, mx.stored_scale_shape(m, k, columnwise=True, swizzle=self.swizzle))
            yield Place(m, k, data, rowwise, columnwise)


def _after(previous: slice, shape: tuple[int, int]) -> slice:
    return slice(previous.stop, previous.stop + math.prod(shape))
