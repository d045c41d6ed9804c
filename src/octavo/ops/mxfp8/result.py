"""What `group_quantize_mxfp8` returns."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.formats import mx
from octavo.ops.checks import FLOATS
from octavo.ops.mxfp8.layout import Layout, Place


@dataclass(frozen=True, eq=False)
class MXFP8Member:
    """One matrix: data `[M, K]`, and scale bytes `[M, ceil(K / 32)]` and `[ceil(M / 32), K]`."""

    rowwise_data: Tensor | None
    rowwise_scale: Tensor | None
    columnwise_data: Tensor | None
    columnwise_scale: Tensor | None


@dataclass(frozen=True, eq=False)
class MXFP8Group:
    """Quantized members, back to back. What was not asked for is None.

    Data has the group's logical shape. Scales are flat uint8, each member's padded and perhaps swizzled. Whatever
    follows the last member is not written.
    """

    rowwise_data: Tensor | None
    rowwise_scale: Tensor | None
    columnwise_data: Tensor | None
    columnwise_scale: Tensor | None
    dbias: Tensor | None  # [members, K]
    _partial_sums: Tensor | None  # FP32 column sums per 32 rows
    # [2, members]: the rows and columns that were quantized. The kernel writes them, so a graph's replay renews them.
    _sizes: Tensor
    _layout: Layout

    def __len__(self) -> int:
        return self._layout.members

    def member(self, index: int) -> MXFP8Member:
        """Member `index`, unpadded and unswizzled. Waits for the device, to read the sizes."""
        if not -len(self) <= index < len(self):
            raise IndexError(f"there is no member {index} in a group of {len(self)}")
        place = self._read_places()[index]
        return MXFP8Member(*self._unpack(place, columnwise=False), *self._unpack(place, columnwise=True))

    def dequantize(self, dtype: torch.dtype = torch.float32, *, columnwise: bool | None = None) -> Tensor:
        """The quantized values in the logical shape, with zeros in spare capacity. Waits for the device.

        They come from the rowwise form if there is one, unless `columnwise` says otherwise.
        """
        if dtype not in (*FLOATS, torch.float64):
            raise ValueError(f"dtype must be torch.float32, float64, bfloat16 or float16, not {dtype!r}")
        columnwise = self.rowwise_data is None if columnwise is None else columnwise
        if (self.columnwise_data if columnwise else self.rowwise_data) is None:
            raise ValueError(f"this group was not quantized {'columnwise' if columnwise else 'rowwise'}")
        values = self._sizes.new_zeros(self._layout.capacity, dtype=dtype)
        for place in self._read_places():
            data, scale = self._unpack(place, columnwise)
            assert data is not None and scale is not None
            values[place.data] = mx.dequantize(data, scale, columnwise=columnwise, dtype=dtype).flatten()
        return values.view(self._layout.shape)

    def _read_places(self) -> tuple[Place, ...]:
        return _checked_places(self._layout, *map(tuple, self._sizes.tolist()))

    def _stored(self, place: Place, columnwise: bool) -> tuple[Tensor, Tensor] | None:
        """Views of one member's data and flat scales."""
        if columnwise:
            data, scale, part = self.columnwise_data, self.columnwise_scale, place.columnwise_scale
        else:
            data, scale, part = self.rowwise_data, self.rowwise_scale, place.rowwise_scale
        if data is None or scale is None:
            return None
        return data.view(-1)[place.data].view(place.rows, place.columns), scale[part]

    def _unpack(self, place: Place, columnwise: bool) -> tuple[Tensor | None, Tensor | None]:
        if (stored := self._stored(place, columnwise)) is None:
            return None, None
        data, scale = stored
        swizzle = self._layout.swizzle
        return data, mx.load_scales(scale, place.rows, place.columns, columnwise=columnwise, swizzle=swizzle)


@functools.lru_cache(maxsize=4)
def _checked_places(layout: Layout, rows: tuple[int, ...], columns: tuple[int, ...]) -> tuple[Place, ...]:
    """Cached, so that a loop over `member(i)` does not walk the whole group for each of them."""
    layout.check_sizes(rows, columns)
    return tuple(layout.places(rows, columns))
