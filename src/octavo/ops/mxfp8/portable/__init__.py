"""Launches the Triton kernels of `group_quantize_mxfp8`."""

import contextvars
from collections.abc import Callable

import torch
import triton

from octavo.formats import FP8, mx
from octavo.log import warn_once
from octavo.ops import hardware
from octavo.ops.backends import Backend
from octavo.ops.device_code import launch
from octavo.ops.mxfp8.layout import Layout
from octavo.ops.mxfp8.portable import schedules
from octavo.ops.mxfp8.portable.spec import Spec, Tensors
from octavo.ops.mxfp8.problem import Problem
from octavo.ops.mxfp8.reference import SIGMOID_GATES
from octavo.ops.mxfp8.result import MXFP8Group
from octavo.ops.tiles import Tile

# A direct program scans the sizes for a single chunk. Beyond this many members, that costs more than the chunk.
MANY_MEMBERS = 1024
# A worker's pipeline starts anew in each member, and hardly fills in one of this many elements.
SMALL_MEMBER = 1 << 17
DBIAS_MEMBER_RUNS = 256


def group_quantize(problem: Problem, out: MXFP8Group, backend: Backend) -> None:
    layout, device = problem.layout, problem.x.device
    if not layout.members:
        return
    tile = _choose_tile(problem, out, backend)
    spec = _specify(problem, out, tile)
    chunks = _expected_chunks(layout, spec)
    if tile["schedule"] == "persistent":
        kernel = schedules.quantize_persistent
        # Workers in several waves even out the multiprocessors' speeds, once each has a run that fills its pipeline.
        wave = tile["workers"] * hardware.describe(device).multiprocessors
        waves = max(chunks // (wave * tile["run"]), 1) if tile["run"] else 1
        programs = min(chunks, waves * wave)
    elif layout.representation == "varying_both":
        # The host can only estimate the chunks. With a worker for each, a worker takes more where that was too low.
        kernel, programs = schedules.quantize_persistent, chunks
    else:
        kernel, programs = schedules.quantize_direct, chunks
    outputs: tuple[torch.Tensor | None, ...]
    outputs = out.rowwise_data, out.rowwise_scale, out.columnwise_data, out.columnwise_scale, out._partial_sums
    if spec.mantissa_by_hand:
        outputs = tuple(x.view(torch.uint8) if x is not None and x.dtype in mx.DTYPES else x for x in outputs)
    sizes = layout.members, layout.common_rows, 0 if layout.columns_vary else layout.shape[1], layout.capacity
    options = {"num_warps": tile["warps"], "num_stages": 1}
    if tile["registers"] and hardware.describe(device).architecture.startswith("sm_"):
        # Left alone, ptxas spends registers on a loop's addresses, and too few programs fit to keep memory busy.
        options["maxnreg"] = tile["registers"]

    def run() -> None:
        inputs = Tensors(problem.x, problem.grad, *outputs), problem.first_dims, problem.last_dims, out._sizes
        launch(kernel, (max(programs, 1),), device, *inputs, *sizes, spec, **options)

    if spec.descriptors:
        contextvars.copy_context().run(_with_scratch_memory, run, device)
    else:
        run()
    if out.dbias is not None:
        tile = backend.tile("mxfp8.dbias", device, 0)
        grid = mx.ceil_div(layout.shape[1], tile["columns"]), min(layout.members, DBIAS_MEMBER_RUNS)
        buffers = out._partial_sums, out.dbias, problem.first_dims
        shape = tile["blocks"], tile["columns"]
        launch(schedules.sum_dbias, grid, device, *buffers, *sizes, spec, *shape, num_warps=tile["warps"])


def _with_scratch_memory(run: Callable[[], None], device: torch.device) -> None:
    """Descriptors live in memory from Triton's allocator, a context variable: call this in a copy of the context."""
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.uint8, device=device))
    run()


def _choose_tile(problem: Problem, out: MXFP8Group, backend: Backend) -> Tile:
    layout = problem.layout
    directions = "rowwise" if out.columnwise_data is None else "columnwise" if out.rowwise_data is None else "both"
    tile = backend.tile(
        "mxfp8.quantize",
        problem.x.device,
        0,
        representation=layout.representation,
        directions=directions,
        swizzle=layout.swizzle,
        activation=problem.activation is not None,
        dbias=out.dbias is not None,
        inputs=1 + (problem.grad is not None) + (problem.activation == "swiglu"),
        element_bytes=problem.x.element_size(),
        many_members=layout.members > MANY_MEMBERS and layout.representation != "same_both",
        small_members=layout.capacity <= layout.members * SMALL_MEMBER,
    )
    allowed = {
        "schedule": ("direct", "persistent"),
        "load": ("vector", "descriptor"),
        "rows": (32, 64, 128, 256),
        "columns": (128, 256, 512, 1024),
        "strip": (32, 64, 128),
        "vector": (8, 16),
    }
    for name, values in allowed.items():
        if tile[name] not in values:
            raise ValueError(f"the {name} of an mxfp8.quantize tile must be one of {values}, not {tile[name]!r}")
    if tile["load"] == "descriptor" and (tile["schedule"] != "persistent" or problem.activation == "swiglu"):
        raise ValueError("descriptor loads need the persistent schedule, and do not serve 'swiglu'")
    return tile


def _specify(problem: Problem, out: MXFP8Group, tile: Tile) -> Spec:
    layout = problem.layout
    gate_linear, gate_cubic = SIGMOID_GATES.get(problem.activation or "", (0.0, 0.0))
    card = hardware.describe(problem.x.device)
    return Spec(
        rows_vary=layout.rows_vary,
        columns_vary=layout.columns_vary,
        cumulative=problem.cumulative,
        rowwise=out.rowwise_data is not None,
        columnwise=out.columnwise_data is not None,
        swizzle=layout.swizzle,
        dbias=out.dbias is not None,
        activation=problem.activation,
        gradient=problem.grad is not None,
        gate_linear=gate_linear,
        gate_cubic=gate_cubic,
        inverse_max=1 / torch.finfo(problem.dtype).max,
        mantissa_by_hand=(3 if problem.dtype == FP8 else 2) if card.lacks_fp8 or card.fp8 != FP8 else 0,
        tidy_nans=not card.architecture.startswith("sm_"),
        aligned=_may_be_aligned(problem, tile["vector"]),
        chunk_rows=tile["rows"],
        chunk_columns=tile["columns"],
        strip=tile["strip"],
        vector=tile["vector"],
        lookup=tile["lookup"],
        stages=tile["stages"] if tile["schedule"] == "persistent" else 1,
        descriptors=tile["load"] == "descriptor",
    )


def _may_be_aligned(problem: Problem, vector: int) -> bool:
    """Where the columns vary, the kernel has the last word on each member."""
    inputs = [tensor for tensor in (problem.x, problem.grad) if tensor is not None]
    widths = [] if problem.layout.columns_vary else [problem.layout.shape[1], *(tensor.shape[1] for tensor in inputs)]
    if all(tensor.data_ptr() % 16 == 0 for tensor in inputs) and all(width % vector == 0 for width in widths):
        return True
    warn_once(
        "group_quantize_mxfp8 loads element by element, which is slower: "
        f"vector loads need inputs aligned to 16 bytes, with a multiple of {vector} columns"
    )
    return False


def _expected_chunks(layout: Layout, spec: Spec) -> int:
    """An upper bound, unless both dimensions vary: then an estimate, with room for the members' ragged edges."""
    if layout.representation == "varying_both":
        return layout.capacity * 5 // (4 * spec.chunk_rows * spec.chunk_columns) + layout.members
    height = max(spec.chunk_rows, mx.TILE_LINES) if layout.swizzle else spec.chunk_rows
    return layout.most_tiles(height, spec.chunk_columns) * (height // spec.chunk_rows)
