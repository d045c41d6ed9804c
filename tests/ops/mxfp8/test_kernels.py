"""The Triton kernels against the reference, byte for byte."""

import random

import pytest
import torch

from octavo.formats import mx
from octavo.log import warn_once
from octavo.ops.mxfp8 import group_quantize_mxfp8
from octavo.ops.mxfp8.problem import ACTIVATIONS
from tests.ops.mxfp8.groups import (
    BOTH,
    GUARD,
    OUTPUTS,
    REPRESENTATIONS,
    VARIANTS,
    Guarded,
    assert_equals_reference,
    expected_for,
    make_group,
    run_beside_reference,
    variant,
)

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on NaN and overflow


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_every_variant(device, representation, name):
    """Members that are aligned, that are not, and that are again; the large chunks also swizzle."""
    x, sizes, _ = make_group(representation, [33, 0, 1, 129, 7], [288, 64, 40, 8, 35], device)
    assert_equals_reference(x, variant(name), **sizes, **BOTH, swizzle="128x128" in name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_every_variant_with_many_chunks_per_worker(device, representation, name):
    draw = random.Random(0)
    rows = [300] + [draw.randint(0, 500) for _ in range(63)]
    columns = [2080] + [32 * draw.randint(0, 128) for _ in range(63)]
    x, sizes, _ = make_group(representation, rows, columns, device)
    assert_equals_reference(x, variant(name), **sizes, **BOTH, swizzle="128x128" in name)


@pytest.mark.parametrize("columnwise", [False, True])
@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_one_direction(device, representation, columnwise):
    x, sizes, _ = make_group(representation, [40, 0, 1], [96, 32, 33], device)
    assert_equals_reference(x, "triton", **sizes, rowwise=not columnwise, columnwise=columnwise)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_drawn_sizes(device, representation, seed):
    draw = random.Random(f"{representation} {seed}")
    count, step = draw.randint(1, 4), draw.choice([1, 32])
    rows = [draw.choice([0, 1, 31, 32, 127, 129, draw.randint(2, 70)]) for _ in range(count)]
    columns = [draw.randint(0, 160) // step * step for _ in range(count)]
    x, sizes, _ = make_group(representation, rows, columns, device, spare=draw.randint(0, 200))
    assert_equals_reference(x, "triton", **sizes, **BOTH, swizzle=seed % 2 == 1)


@pytest.mark.parametrize("count", [1, 64, 65, 512, pytest.param(1500, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_member_counts(device, representation, count):
    draw = random.Random(count)
    rows, columns = [draw.randint(1, 40) for _ in range(count)], [8 * draw.randint(1, 9) for _ in range(count)]
    backend = "triton"
    if device.type == "cpu":
        # The interpreter takes its time over each program and chunk, so it gets few of them.
        if representation == "same_both" and count > 1:
            pytest.skip("no member can be empty, which is too slow for the interpreter")
        backend = variant("persistent")
        for index in set(range(count)) - {0, 63, 64, 127, 128, 511, count - 1}:
            rows[index] = columns[index] = 0
        rows[0] = 3
    x, sizes, _ = make_group(representation, rows, columns, device)
    assert_equals_reference(x, backend, **sizes, **BOTH)


def test_direct_programs_scan_past_one_lookup(device):
    rows = [0] * 34
    rows[3], rows[31], rows[32], rows[33] = 2, 33, 1, 5
    x, sizes, _ = make_group("varying_first", rows, [32], device)
    backend = variant("direct", lookup=32)
    assert_equals_reference(x, backend, offs=sizes["first_dims"].cumsum(0).int(), **BOTH)


@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_all_members_empty(device, representation):
    for spare in (0, 3):
        x, sizes, _ = make_group(representation, [0, 0, 0], [64, 0, 32], device, spare=spare)
        assert_equals_reference(x, "triton", **sizes, **BOTH)


@pytest.mark.parametrize("swizzle", [False, True])
@pytest.mark.parametrize(("rows", "columns"), [([1, 1, 1], [1, 1, 1]), ([129], [1]), ([1], [129])])
def test_scales_of_the_most_wasteful_shapes_fit(device, rows, columns, swizzle):
    x, sizes, _ = make_group("varying_both", rows, columns, device, spare=0)
    assert_equals_reference(x, "triton", **sizes, **BOTH, swizzle=swizzle)


def test_input_that_starts_off_alignment(device, caplog):
    warn_once.cache_clear()
    x = torch.randn(1 + 40 * 64, device=device).bfloat16()[1:].view(40, 64)
    assert_equals_reference(x, "triton", **BOTH)
    assert "element by element" in caplog.text


def edge_values(source, dtype):
    """Blocks, in either direction, of special values, of ties, and with an amax next to each scale's limit."""
    limit, info = torch.finfo(dtype).max, torch.finfo(source)
    integer = torch.int32 if source == torch.float32 else torch.int16
    at_limit = (limit * 2.0 ** torch.tensor([-149, -135, -128, -127, -126, -125, -30, -20, -1, 0, 100, 112.0])).to(
        source
    )
    leaders = torch.cat([(at_limit.view(integer) + ulps).view(source) for ulps in (-2, -1, 0, 1, 2, 3)])
    special = [0.0, -0.0, info.tiny, info.tiny * info.eps, info.max, torch.inf, -torch.inf, torch.nan, -torch.nan]
    leaders = torch.cat([leaders, torch.tensor(special).to(source)])
    blocks = (leaders.float()[:, None] * (torch.rand(len(leaders), 32) * 2 - 1)).to(source)
    blocks[:, 0] = leaders
    mixed = torch.randn(len(special), 32).to(source)
    mixed[:, 5] = leaders[-len(special) :]
    grid = torch.arange(128, dtype=torch.uint8).view(dtype).float()
    grid = grid[grid.isfinite()]
    ties = torch.nn.functional.pad((grid[1:] + grid[:-1]) / 2, (0, 5 * 31 + 1 - len(grid))).view(5, 31)
    ties = torch.cat([torch.full((5, 1), limit), ties], 1).to(source)
    blocks = torch.cat([blocks, mixed, ties, -ties])
    x = torch.zeros(32 + len(blocks), 128, dtype=source)
    x[:32, : len(blocks)], x[32:, :32] = blocks.T, blocks
    return x


@pytest.mark.parametrize("dtype", mx.DTYPES)
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16, torch.float32])
def test_edge_values(device, source, dtype):
    assert_equals_reference(edge_values(source, dtype).to(device), "triton", **BOTH, dtype=dtype)


@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16])
def test_every_16_bit_value(device, source):
    x = torch.arange(-(1 << 15), 1 << 15).short().view(source).view(256, 256)
    assert_equals_reference(x.to(device), "triton", **BOTH)


def assert_activation_matches(x, backend, activation, **options):
    """Exactly without an exponential. With one, a last-bit difference can move a value to its FP8 neighbour."""
    actual, expected = run_beside_reference(x, backend, activation=activation, **options)
    actual.assert_guards_intact()
    if activation in ("relu", "srelu"):
        actual.assert_same_bytes(expected)
    for name in OUTPUTS:
        ours, theirs = (getattr(result.out, name).view(torch.uint8).cpu().int() for result in (actual, expected))
        assert (ours != theirs).float().mean() <= 1e-3, name
        if name.endswith("scale"):
            assert (ours - theirs).abs().max() <= 1, name
    for columnwise in (False, True):
        ours, theirs = (result.out.dequantize(columnwise=columnwise).cpu() for result in (actual, expected))
        torch.testing.assert_close(ours, theirs, rtol=1 / 7, atol=1e-4, equal_nan=True)
    if options.get("dbias"):
        torch.testing.assert_close(actual.out.dbias.cpu(), expected.out.dbias, equal_nan=True)


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(device, activation, gradient):
    x = (torch.randn(80, 80) * 2).bfloat16()
    x[2, 3], x[4, :6], x[74:] = torch.nan, torch.tensor([0.0, -0.0, 1e-40, 50, -50, 3e4]), torch.nan
    grad = torch.randn(80, 40 if activation == "swiglu" else 80, device=device).bfloat16() if gradient else None
    first_dims = torch.tensor([41, 0, 33], device=device)
    assert_activation_matches(x.to(device), "triton", activation, first_dims=first_dims, grad=grad, dbias=True, **BOTH)


@pytest.mark.parametrize("gradient", [False, True])
def test_swiglu_of_an_odd_width(device, gradient):
    x, grad = torch.randn(34, 70, device=device), torch.randn(34, 35, device=device) if gradient else None
    assert_activation_matches(x, "triton", "swiglu", num_groups=2, grad=grad, dbias=True, **BOTH)


@pytest.mark.parametrize("name", ["persistent", "descriptor-128x128"])
def test_gradient_where_the_columns_vary(device, name):
    x, sizes, _ = make_group("varying_both", [33, 2, 5], [64, 35, 8], device)
    assert_activation_matches(x, variant(name), "srelu", **sizes, grad=torch.randn_like(x), **BOTH)


@pytest.mark.parametrize("name", ["direct", "persistent", "descriptor-128x128"])
def test_dbias_repeats_across_many_chunks_and_on_a_used_workspace(device, name):
    rows, columns = ([520, 0, 3], 8) if device.type == "cpu" else ([20_000, 0, 35] + [70] * 300, 1056)
    x, sizes, members = make_group("varying_first", rows, [columns], device, torch.float32)
    options = {"dbias": True, "backend": variant(name)}
    result = group_quantize_mxfp8(x, **sizes, **options)
    first = result.dbias.clone()
    exact = torch.stack([member.double().sum(0) for member in members])
    bound = 1e-6 * torch.stack([member.double().abs().sum(0) for member in members])
    assert ((first.cpu() - exact).abs() <= bound).all()

    group_quantize_mxfp8(x * torch.nan, first_dims=sizes["first_dims"].flip(0), **options, out=result)
    assert torch.equal(group_quantize_mxfp8(x, **sizes, **options, out=result).dbias, first)


BAD_SIZES = [[-1, 8, 8], [8, 1 << 20, 8], [8, 1 << 40, -(1 << 40)], [(1 << 63) - 1] * 3, [1 << 30] * 3]


@pytest.mark.parametrize("name", ["direct", "persistent", "descriptor-128x256"])
@pytest.mark.parametrize("representation", REPRESENTATIONS[1:])
def test_bad_sizes_stay_in_bounds(device, representation, name):
    x, sizes, _ = make_group(representation, [8, 8, 8], [8, 8, 8], device)
    options = BOTH | {"dbias": "last_dims" not in sizes}
    expected = expected_for(x, **sizes, **options).out
    for bad in BAD_SIZES:
        given = dict.fromkeys(sizes, torch.tensor(bad, device=device))
        guarded = Guarded(expected, device)
        group_quantize_mxfp8(x, **given, **options, out=guarded.out, backend=variant(name))
        guarded.assert_guards_intact()
        data = guarded.out.rowwise_data.view(torch.uint8).flatten().cpu()
        assert (data[128:] == GUARD).all()
        if bad[:2] in ([-1, 8], [8, 1 << 20]):
            assert torch.equal(data[:64], expected.rowwise_data.view(torch.uint8).flatten()[:64])
        with pytest.raises(ValueError, match=r"negative|capacity"):
            guarded.out.member(0)


def test_descriptors_leave_the_users_allocator_alone(device):
    import contextvars

    import triton
    from triton.runtime import _allocation

    def theirs(size, alignment, stream):
        raise AssertionError("Octavo used the caller's allocator")

    def call():
        triton.set_allocator(theirs)
        x, sizes, _ = make_group("varying_last", [3], [64], device)
        assert_equals_reference(x, variant("descriptor-128x256"), **sizes, **BOTH)
        return _allocation._allocator.get()

    assert contextvars.copy_context().run(call) is theirs


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["direct", "persistent", "descriptor-128x256"])
@pytest.mark.parametrize("representation", REPRESENTATIONS[1:])
def test_a_graph_replays_with_new_sizes(device, representation, name):
    x, sizes, _ = make_group(representation, [130, 64, 200], [256, 96, 320], device, spare=0)
    options = sizes | BOTH | {"dbias": "last_dims" not in sizes}
    actual, _ = run_beside_reference(x, variant(name), **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        group_quantize_mxfp8(x, **options, out=actual.out, backend=variant(name))
    for new in ([1, 127, 129], [0, 0, 0], [160, 0, 32]):
        for tensor in sizes.values():
            tensor.copy_(torch.tensor(new))
        x.normal_()
        for whole in actual.storage.values():
            whole.fill_(GUARD)
        graph.replay()
        expected = expected_for(x, **options)
        actual.assert_same_bytes(expected)
        if options["dbias"]:
            torch.testing.assert_close(actual.out.dbias.cpu(), expected.out.dbias)


@pytest.mark.gpu
def test_offsets_beyond_32_bits(device):
    rows, columns = (1 << 18) + 40, 1 << 13
    x = torch.zeros(rows, columns, dtype=torch.bfloat16, device=device)
    x[-72:].normal_()
    result = group_quantize_mxfp8(x, first_dims=torch.tensor([rows - 8, 8], device=device), **BOTH)
    for index, part in enumerate((x[-72:-8], x[-8:])):
        for columnwise, names in enumerate((OUTPUTS[:2], OUTPUTS[2:])):
            for name, expected in zip(names, mx.quantize(part, mx.DTYPES[0], columnwise=columnwise), strict=True):
                actual = getattr(result.member(index), name)[-len(expected) :]
                assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8)), name


@pytest.mark.gpu
def test_256_small_members_take_one_launch_and_no_sync(device):
    x, sizes, _ = make_group("varying_first", [index % 65 for index in range(256)], [2048], device)
    group_quantize_mxfp8(x, **sizes, **BOTH)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            group_quantize_mxfp8(x, **sizes, **BOTH)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    assert len([event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]) == 1
