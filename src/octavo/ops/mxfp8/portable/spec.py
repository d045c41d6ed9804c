"""The arguments that the kernels pass around."""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Spec:
    """All that a kernel is compiled for."""

    rows_vary: bool
    columns_vary: bool
    cumulative: bool
    rowwise: bool
    columnwise: bool
    swizzle: bool
    dbias: bool
    activation: str | None
    gradient: bool
    gate_linear: float  # a and b of a smooth activation, x * sigmoid(a * x + b * x**3)
    gate_cubic: float
    inverse_max: float  # of the FP8 format
    # NVIDIA's maximum skips every NaN and its products return the positive one. Other devices need help.
    tidy_nans: bool
    aligned: bool  # whether the host sees nothing against vector accesses
    chunk_rows: int
    chunk_columns: int
    strip: int  # columns per warp
    vector: int  # adjacent elements per thread
    lookup: int  # members whose sizes are scanned at once
    stages: int
    descriptors: bool


class Tensors(NamedTuple):
    x: Any
    grad: Any
    rowwise_data: Any
    rowwise_scale: Any
    columnwise_data: Any
    columnwise_scale: Any
    partial_sums: Any


class Group(NamedTuple):
    """The sizes of all members. `rows` and `columns` serve where they are common."""

    first_dims: Any
    last_dims: Any
    members: Any
    rows: Any
    columns: Any
    capacity: Any


class Offsets(NamedTuple):
    """Where a member starts in each buffer, in elements."""

    data: Any
    rowwise_scale: Any
    columnwise_scale: Any
    partial_sums: Any
