"""The one place that chooses which implementation of an op runs, and with which tiles."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from octavo.log import warn_once
from octavo.ops import hardware, tiles

NAMES = ("auto", "reference", "cpu", "triton", "hopper")
# Gluon's API moves between releases; the Hopper kernels are known to build on these.
GLUON_RELEASES = ("3.6", "3.7", "3.8", "3.9")

Implementation = Literal["reference", "cpu", "triton", "hopper"]
Refusal = Callable[[], str | None]


@dataclass(frozen=True)
class Backend:
    """What a caller asks for. Ops also take the name alone.

    `tuned=False` takes the default tiles, and ignores the tables of the architecture, the card and the user.
    `overrides` replaces fields of a kernel's tile, for tests and for tuning: `{"gemm.hopper": {"stages": 3}}`.
    """

    name: str = "auto"
    tuned: bool = True
    overrides: Mapping[str, tiles.Tile] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.name not in NAMES:
            raise ValueError(f"backend must be one of {', '.join(NAMES)}, not {self.name!r}")

    @staticmethod
    def of(backend: "Backend | str") -> "Backend":
        return backend if isinstance(backend, Backend) else Backend(backend)

    def require(self, device: torch.device) -> None:
        """Raise unless this backend runs on `device`, and its tile table is sound."""
        self.table(device)
        card = hardware.describe(device)
        if self.name == "cpu" and device.type != "cpu":
            raise ValueError(f"backend 'cpu' needs tensors on the CPU, not on {device}")
        if self.name == "triton" and not card.runs_triton:
            raise ValueError(f"backend 'triton' needs a GPU, not {device}")
        if self.name == "hopper" and card.architecture != "sm_90":
            raise ValueError(f"backend 'hopper' needs an H100 or H200 (sm_90), not {card.architecture}")

    def choose(
        self, op: str, device: torch.device, *, hopper: Refusal | None = None, cpu: Refusal | None = None
    ) -> Implementation:
        """The implementation of `op` that runs on `device`.

        An op with a Hopper or CPU kernel passes a function that says why the kernel refuses the problem, or None.
        A refusal is an error where the kernel was asked for by name, and is logged once otherwise.
        """
        self.require(device)
        if self.name == "reference":
            return "reference"
        if self.name == "triton":
            return "triton"
        architecture = hardware.describe(device).architecture
        if architecture == "cpu":
            return "cpu" if cpu and self._accepts(op, "cpu", cpu(), "torch's own ops") else "reference"
        if not hardware.describe(device).runs_triton:
            raise ValueError(f"{op} runs on CPU and CUDA tensors, not on {device}")
        if architecture != "sm_90" or hopper is None:
            return "triton"
        return (
            "hopper" if self._accepts(op, "hopper", _gluon_refusal() or hopper(), "the portable kernel") else "triton"
        )

    def table(self, device: torch.device) -> tiles.Table:
        return tiles.tuned_table(hardware.describe(device)) if self.tuned else tiles.architecture_table("default")

    def tile(self, kernel: str, device: torch.device, tokens: int, **traits: Any) -> tiles.Tile:
        tile = tiles.look_up(self.table(device), kernel, tokens, **traits)
        return {**tile, **self.overrides[kernel]} if kernel in self.overrides else tile

    def _accepts(self, op: str, kernel: str, refusal: str | None, fallback: str) -> bool:
        if refusal is None:
            return True
        if self.name == kernel:
            raise ValueError(f"backend {kernel!r} cannot run this {op}: {refusal}")
        warn_once(f"{op} runs on {fallback} instead of the faster {kernel} kernel: {refusal}")
        return False


@functools.cache
def _gluon_refusal() -> str | None:
    import triton

    release = ".".join(triton.__version__.split(".")[:2])
    if release in GLUON_RELEASES:
        return None
    return f"it builds on Triton {', '.join(GLUON_RELEASES)}, and {triton.__version__} is installed"
