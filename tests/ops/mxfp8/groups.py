"""Builds groups for the tests, and compares results."""

import dataclasses

import torch

from octavo.ops.backends import Backend
from octavo.ops.mxfp8 import group_quantize_mxfp8

REPRESENTATIONS = ["same_both", "varying_first", "varying_last", "varying_both"]
OUTPUTS = ["rowwise_data", "rowwise_scale", "columnwise_data", "columnwise_scale"]
BOTH = {"rowwise": True, "columnwise": True}
GUARD, GUARD_BYTES = 0xA5, 4096

_SMALL = {"rows": 32, "columns": 256, "strip": 64, "vector": 8, "lookup": 128, "warps": 4, "registers": 128}
_LARGE = _SMALL | {"rows": 128, "columns": 128, "warps": 8}
_WIDE = _SMALL | {"rows": 128, "columns": 256, "warps": 16}
_DIRECT = {"schedule": "direct", "load": "vector"}
_PERSISTENT = {"schedule": "persistent", "load": "vector", "stages": 3, "workers": 3, "run": 0}
VARIANTS = {
    "direct": _DIRECT | _SMALL,
    "direct-128x128": _DIRECT | _LARGE,
    "persistent": _PERSISTENT | _SMALL,
    "descriptor-128x128": _PERSISTENT | _LARGE | {"load": "descriptor"},
    "descriptor-128x256": _PERSISTENT | _WIDE | {"load": "descriptor"},
}


def variant(name, **changes):
    return Backend("triton", overrides={"mxfp8.quantize": VARIANTS[name] | changes})


def make_group(representation, rows, columns, device, dtype=torch.bfloat16, spare=3):
    """`x`, its size arguments and its members. A common dimension takes the first size; spare capacity holds NaN."""
    if representation in ("same_both", "varying_last"):
        rows = [rows[0]] * len(rows)
    if representation in ("same_both", "varying_first"):
        columns = [columns[0]] * len(rows)
    members = [
        (torch.randn(m, k) * 2.0 ** torch.randint(-6, 6, (m, 1)) * 2.0 ** torch.randint(-4, 4, (k,))).to(dtype)
        for m, k in zip(rows, columns, strict=True)
    ]
    first_dims, last_dims = torch.tensor(rows, device=device), torch.tensor(columns, device=device)
    used = sum(member.numel() for member in members)
    shape, sizes = {
        "same_both": ((sum(rows), columns[0]), {"num_groups": len(rows)}),
        "varying_first": ((sum(rows) + spare, columns[0]), {"first_dims": first_dims}),
        "varying_last": ((rows[0], sum(columns) + spare), {"last_dims": last_dims}),
        "varying_both": ((1, used + spare), {"first_dims": first_dims, "last_dims": last_dims}),
    }[representation]
    x = torch.full(shape, torch.nan, dtype=dtype)
    x.view(-1)[:used] = torch.cat([member.flatten() for member in members])
    return x.to(device), sizes, members


class Guarded:
    """A result to pass as `out`, whose buffers hold the guard byte and have more of it on both sides."""

    def __init__(self, like, device):
        self.storage, views = {}, {}
        for name, tensor in vars(like).items():
            if isinstance(tensor, torch.Tensor):
                whole = torch.full((tensor.nbytes + 2 * GUARD_BYTES,), GUARD, dtype=torch.uint8, device=device)
                self.storage[name] = whole
                views[name] = whole[GUARD_BYTES:-GUARD_BYTES].view(tensor.dtype).view(tensor.shape)
        self.out = dataclasses.replace(like, **views)

    def assert_guards_intact(self):
        for name, whole in self.storage.items():
            assert (whole[:GUARD_BYTES] == GUARD).all() and (whole[-GUARD_BYTES:] == GUARD).all(), name

    def assert_same_bytes(self, other):
        """Compares whole buffers, so padding and unwritten capacity count too."""
        self.assert_guards_intact()
        for name in self.storage.keys() & {*OUTPUTS, "_sizes"}:
            wrong = (self.storage[name].cpu() != other.storage[name].cpu()).nonzero().flatten() - GUARD_BYTES
            assert not len(wrong), f"{name} differs in {len(wrong)} bytes, first at {wrong[:5].tolist()}"


def on_cpu(options):
    return {name: value.cpu() if isinstance(value, torch.Tensor) else value for name, value in options.items()}


def expected_for(x, **options):
    """The reference's result on a CPU, in guarded buffers."""
    x, options = x.cpu(), on_cpu(options)
    expected = Guarded(group_quantize_mxfp8(x, **options, backend="reference"), x.device)
    group_quantize_mxfp8(x, **options, out=expected.out, backend="reference")
    return expected


def run_beside_reference(x, backend, **options):
    expected = expected_for(x, **options)
    actual = Guarded(expected.out, x.device)
    group_quantize_mxfp8(x, **options, out=actual.out, backend=backend)
    return actual, expected


def assert_equals_reference(x, backend, **options):
    actual, expected = run_beside_reference(x, backend, **options)
    actual.assert_same_bytes(expected)
