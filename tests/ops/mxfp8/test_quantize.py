"""The public call and its result, on the reference."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional

from octavo.formats import mx
from octavo.ops.mxfp8 import group_quantize_mxfp8, reference
from octavo.ops.mxfp8.layout import Layout
from octavo.ops.mxfp8.reference import activate
from tests.ops.mxfp8.groups import BOTH, GUARD, OUTPUTS, REPRESENTATIONS, expected_for, make_group

ORACLES = {
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "relu": functional.relu,
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "srelu": lambda x: functional.relu(x) ** 2,
    "swiglu": lambda x: functional.silu(x[:, :32]) * x[:, 32:],
}


def same_bytes(a, b):
    return a.shape == b.shape and torch.equal(a.view(torch.uint8), b.view(torch.uint8))


@pytest.mark.parametrize(("seed", "count"), list(enumerate([1, 2, 3, 5, 7, 9, 64, 65, 512])))
@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_members_equal_each_alone_and_lie_back_to_back(representation, seed, count):
    draw = random.Random(f"{representation} {seed}")
    dtype, swizzle = draw.choice(mx.DTYPES), seed % 2 == 1
    rows, columns = ([draw.choice([0, 1, 127, 128, 129, draw.randrange(200)]) for _ in range(count)] for _ in range(2))
    if count > 9:
        rows[0], columns[0] = 33, 40  # the common sizes, which must not be empty
    x, sizes, members = make_group(representation, rows, columns, "cpu")
    result = expected_for(x, **sizes, **BOTH, dtype=dtype, swizzle=swizzle).out
    assert len(result) == count and result.rowwise_data.shape == x.shape and result.dbias is None
    for columnwise, (data_name, scale_name) in zip((False, True), (OUTPUTS[:2], OUTPUTS[2:]), strict=True):
        expected = {data_name: [], scale_name: []}
        values = []
        for index, member in enumerate(members):
            data, scale = mx.quantize(member, dtype, columnwise=columnwise)
            assert same_bytes(getattr(result.member(index), data_name), data)
            assert same_bytes(getattr(result.member(index), scale_name), scale)
            expected[data_name].append(data.view(torch.uint8).flatten())
            expected[scale_name].append(mx.store_scales(scale, *member.shape, columnwise=columnwise, swizzle=swizzle))
            values.append(mx.dequantize(data, scale, columnwise=columnwise).flatten())
        for name, parts in expected.items():
            active, whole = torch.cat(parts), getattr(result, name).view(torch.uint8).flatten()
            assert torch.equal(whole[: len(active)], active) and (whole[len(active) :] == GUARD).all()
        values = torch.cat(values)
        values = functional.pad(values, (0, x.numel() - len(values))).view(x.shape)
        assert torch.equal(result.dequantize(columnwise=columnwise), values)


@pytest.mark.parametrize("swizzle", [False, True])
def test_scale_buffers_hold_any_sizes_that_fit(swizzle):
    """The kernels check only the data against its capacity, and rely on this for the rest."""
    draw = random.Random(0)
    for _ in range(2000):
        count = draw.randint(1, 4)
        rows, columns = ([draw.choice([0, 1, 2, 33, 128, 129, 4097]) for _ in range(count)] for _ in range(2))
        elements = sum(m * k for m, k in zip(rows, columns, strict=True))
        for shape, vary, sizes in [
            ((1, elements), (True, True), (rows, columns)),
            ((sum(rows), columns[0]), (True, False), (rows, columns[:1] * count)),
            ((rows[0], sum(columns)), (False, True), (rows[:1] * count, columns)),
        ]:
            layout = Layout(shape, count, *vary, swizzle)
            *_, last = layout.places(*sizes)
            assert last.rowwise_scale.stop <= layout.scale_capacity(columnwise=False)
            assert last.columnwise_scale.stop <= layout.scale_capacity(columnwise=True)


@pytest.mark.parametrize("activation", ORACLES)
def test_activations_and_gradients_match_fp64_autograd(activation):
    x = torch.randn(50, 64) * 3
    exact_x = x.double().requires_grad_()
    exact = ORACLES[activation](exact_x)
    grad = torch.randn(exact.shape)
    exact.backward(grad.double())
    torch.testing.assert_close(activate(x, None, activation), exact.float())
    torch.testing.assert_close(activate(x, grad, activation), exact_x.grad.float())
    for given in (None, grad):
        assert activate(x * torch.nan, given, activation).isnan().all()


def test_amax_follows_the_rounding_to_the_input_dtype_and_dbias_precedes_it():
    x = torch.rand(3, 256).bfloat16()
    result = group_quantize_mxfp8(x, first_dims=torch.tensor([0, 2]), activation="srelu", dbias=True)
    assert torch.equal(result.dbias, torch.stack([x[0] * 0, (x[:2].float() ** 2).sum(0).bfloat16()]))
    assert not torch.equal(result.dbias[1], (x[:2] ** 2).float().sum(0).bfloat16())
    # 2 * 14.9375 * 15 is 448.125, which needs the next scale unless it is rounded first.
    x, grad = (torch.full((1, 32), value, dtype=torch.bfloat16) for value in (14.9375, 15.0))
    assert group_quantize_mxfp8(x, activation="srelu", grad=grad).member(0).rowwise_scale.tolist() == [[127]]


@pytest.mark.parametrize("swizzle", [False, True])
def test_bands_of_a_large_member_change_no_byte(monkeypatch, swizzle):
    x, grad = torch.randn(200, 70).bfloat16(), torch.randn(200, 70).bfloat16()
    options = BOTH | {"offs": torch.tensor([130, 197]), "activation": "srelu", "grad": grad, "dbias": True}
    whole = expected_for(x, **options, swizzle=swizzle)
    monkeypatch.setattr(reference, "BAND_ELEMENTS", 1000)
    banded = expected_for(x, **options, swizzle=swizzle)
    banded.assert_same_bytes(whole)
    torch.testing.assert_close(banded.out.dbias, whole.out.dbias)


def test_a_loop_over_members_walks_the_group_once(monkeypatch):
    result, walks, places = group_quantize_mxfp8(torch.ones(23, 3), num_groups=np.int64(23)), [], Layout.places
    monkeypatch.setattr(Layout, "places", lambda *args: walks.append(args) or places(*args))
    assert [result.member(index).rowwise_data.shape for index in range(23)] == [(1, 3)] * 23
    assert len(walks) <= 1


def test_dequantize_needs_fp64_only_past_the_largest_fp32():
    result = group_quantize_mxfp8(torch.tensor([[3.4e38, 2.0**127]]))
    assert result.dequantize().tolist() == [[torch.inf, 2.0**127]]
    assert result.dequantize(torch.float64).tolist() == [[2.0**128, 2.0**127]]
    for dtype in (torch.int32, torch.float8_e4m3fn, True):
        with pytest.raises(ValueError, match="dtype must be"):
            result.dequantize(dtype)


def test_out_is_reused_with_new_sizes():
    x = torch.randn(70, 64)
    first = group_quantize_mxfp8(x, first_dims=torch.tensor([30, 40]))
    assert len(first.member(-1).rowwise_data) == 40
    address, offs = first.rowwise_data.data_ptr(), torch.tensor([1, 50], dtype=torch.int32)
    second = group_quantize_mxfp8(x, offs=offs, out=first)
    offs.zero_()
    assert second.rowwise_data.data_ptr() == address
    assert same_bytes(second.member(-1).rowwise_data, mx.quantize(x[1:50], mx.DTYPES[0])[0])


def test_strided_input_that_requires_grad():
    x = torch.randn(64, 40, requires_grad=True).T
    result = group_quantize_mxfp8(x, rowwise=False, columnwise=True)
    assert result.rowwise_data is None and result.member(0).rowwise_scale is None
    assert torch.equal(
        result.dequantize(), mx.dequantize(*mx.quantize(x, mx.DTYPES[0], columnwise=True), columnwise=True)
    )
    with pytest.raises(ValueError, match="not quantized rowwise"):
        result.dequantize(columnwise=False)
    with pytest.raises(IndexError, match="no member 1"):
        result.member(1)


def test_no_members(device):
    result = group_quantize_mxfp8(torch.ones(4, 32, device=device), first_dims=torch.zeros(0, device=device).int())
    assert len(result) == 0 and not result.dequantize().any()


def test_compiles_into_one_graph(device):
    x, sizes, _ = make_group("varying_first", [33, 0, 5], [64], device, spare=0)

    def quantize(x, first_dims, out=None):
        return group_quantize_mxfp8(x, first_dims=first_dims, **BOTH, activation="relu", dbias=True, out=out)

    compiled = torch.compile(quantize, fullgraph=True, backend="inductor" if x.is_cuda else "aot_eager")
    expected, reused = quantize(x, **sizes), quantize(-x, **sizes)
    compiled(x, **sizes, out=reused)
    for result in (compiled(x, **sizes), reused):
        assert torch.equal(result.dbias, expected.dbias)
        assert torch.equal(result.dequantize(columnwise=True), expected.dequantize(columnwise=True))


X, SIZES = torch.zeros(8, 64), torch.tensor([4, 4])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": X.double()}, "x must have dtype"),
        ({"x": X[None]}, "x must have shape"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"num_groups": 3}, "do not divide"),
        ({"num_groups": 0}, "positive integer"),
        ({"num_groups": 2.0}, "positive integer"),
        ({"num_groups": 3, "first_dims": SIZES}, r"first_dims must have shape \[3\]"),
        ({"num_groups": 1 << 21}, "limit"),
        ({"first_dims": [4, 4]}, "must be a tensor"),
        ({"first_dims": SIZES.float()}, "first_dims must have dtype"),
        ({"first_dims": SIZES[None]}, "first_dims must have shape"),
        ({"first_dims": SIZES.to("meta")}, "must be on cpu"),
        ({"first_dims": SIZES, "offs": SIZES}, "not both"),
        ({"first_dims": SIZES, "last_dims": SIZES[:1]}, "last_dims must have shape"),
        ({"first_dims": SIZES, "last_dims": SIZES}, r"\[1, capacity\]"),
        ({"rowwise": False}, "no direction"),
        ({"dbias": X[0]}, "dbias must be True or False"),
        ({"columnwise": "no"}, "columnwise must be True or False"),
        ({"activation": "tanh"}, "activation must be one of"),
        ({"grad": X}, "grad needs the activation"),
        ({"activation": "gelu", "grad": X[:4]}, "grad must have shape"),
        ({"activation": "gelu", "grad": X.half()}, "grad must have dtype"),
        ({"activation": "swiglu", "grad": X}, r"grad must have shape \[8, 32\]"),
        ({"activation": "swiglu", "x": X[:, :63]}, "even number"),
        ({"activation": "swiglu", "last_dims": SIZES}, "common last dimension"),
        ({"dbias": True, "last_dims": SIZES}, "common last dimension"),
        ({"first_dims": torch.tensor([4, -1])}, "member 1 has -1 rows"),
        ({"offs": torch.tensor([4, 3])}, "member 1 has -1 rows"),
        ({"last_dims": torch.tensor([-2])}, "member 0 has -2 columns"),
        ({"first_dims": SIZES + 1}, "10 rows in all, beyond x's capacity of 8"),
        ({"last_dims": SIZES * 9}, "72 columns in all"),
        ({"x": X.view(1, -1), "first_dims": SIZES, "last_dims": SIZES * 17}, "544 elements in all"),
        ({"x": X[:1, :1].expand(1 << 31, 1)}, "limit"),
        ({"out": X}, "earlier result"),
        ({"out": group_quantize_mxfp8(X[:4])}, "made with shape"),
        ({"out": group_quantize_mxfp8(X, swizzle=True)}, "made with swizzle"),
        ({"out": group_quantize_mxfp8(X), "columnwise": True}, "without columnwise_data"),
        ({"out": group_quantize_mxfp8(X), "dtype": torch.float8_e5m2}, "out.rowwise_data must have dtype"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        group_quantize_mxfp8(**{"x": X} | options)
