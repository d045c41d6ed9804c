import math

import pytest
import torch

from octavo.formats import mx

E4M3, E5M2 = mx.DTYPES


def bytes_of(tensor):
    return tensor.view(torch.uint8)


@pytest.mark.parametrize("dtype", mx.DTYPES)
@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16])
def test_equals_torchao_on_random_data(dtype, source):
    mx_tensor = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = (torch.randn(96, 256) * 2.0 ** torch.randint(-30, 30, (96, 1))).to(source)
    for columnwise in (False, True):
        turn = (lambda t: t.T.contiguous()) if columnwise else (lambda t: t)
        their_scale, their_data = mx_tensor.to_mx(turn(x), dtype, 32, mx_tensor.ScaleCalculationMode.RCEIL)
        data, scale = mx.quantize(x, dtype, columnwise=columnwise)
        assert torch.equal(turn(scale), bytes_of(their_scale))
        assert torch.equal(turn(bytes_of(data)), bytes_of(their_data))


def test_swizzle_equals_torchao():
    utils = pytest.importorskip("torchao.prototype.mx_formats.utils")
    scale = torch.randint(255, (130, 9), dtype=torch.uint8)
    theirs = utils.to_blocked(scale).flatten()
    assert torch.equal(mx.store_scales(scale, 130, 288, columnwise=False, swizzle=True), theirs)
    assert torch.equal(mx.store_scales(scale.T, 288, 130, columnwise=True, swizzle=True), theirs)


@pytest.mark.parametrize("columnwise", [False, True])
def test_swizzle_follows_the_formula_and_pads_with_zeros(columnwise):
    lines, blocks, tiles_across = 130, 5, 2
    scale = torch.randint(1, 255, (lines, blocks), dtype=torch.uint8)
    i, j = torch.meshgrid(torch.arange(lines), torch.arange(blocks), indexing="ij")
    expected = torch.zeros(256 * 8, dtype=torch.uint8)
    expected[((i // 128) * tiles_across + j // 4) * 512 + (i % 32) * 16 + ((i % 128) // 32) * 4 + j % 4] = scale
    scale, shape = (scale.T, (150, lines)) if columnwise else (scale, (lines, 150))
    assert torch.equal(mx.store_scales(scale, *shape, columnwise=columnwise, swizzle=True), expected)
    assert torch.equal(mx.load_scales(expected, *shape, columnwise=columnwise, swizzle=True), scale)


def test_plain_scales_are_padded_to_4_blocks_or_128_columns():
    assert mx.stored_scale_shape(33, 130, columnwise=False, swizzle=False) == (33, 8)
    assert mx.stored_scale_shape(33, 130, columnwise=True, swizzle=False) == (2, 256)


@pytest.mark.parametrize(
    ("block", "scale", "data"),
    [
        ([0.0, -0.0], 0, [0x00, 0x80]),
        ([448.0, 17.0, 19.0], 127, [0x7E, 0x58, 0x5A]),  # ties go to 16 and 20
        ([448.0001, 1.0], 128, [0x76, 0x30]),
        ([2.0**-127, 2.0**-136, 2.0**-149], 0, [0x38, 0x01, 0x00]),
        ([448 * 2.0**-127], 0, [0x7E]),
        ([512 * 2.0**-127], 1, [0x78]),
        ([math.inf, -math.inf, 2.0**127, 1.0], 254, [0x7E, 0xFE, 0x38, 0x00]),
        ([math.nan, -math.nan, 448.0], 127, [0x7F, 0x7F, 0x7E]),
        ([math.nan], 0, [0x7F]),
    ],
)
def test_edge_values(block, scale, data):
    actual_data, actual_scale = mx.quantize(torch.tensor([block]), E4M3)
    assert actual_scale.tolist() == [[scale]]
    assert bytes_of(actual_data).tolist() == [data]


def test_e5m2_saturates_instead_of_giving_infinity():
    data, _ = mx.quantize(torch.tensor([[math.inf, -math.inf, -math.nan]]), E5M2)
    assert bytes_of(data).tolist() == [[0x7B, 0xFB, 0x7F]]


@pytest.mark.parametrize("dtype", mx.DTYPES)
@pytest.mark.parametrize("columnwise", [False, True])
def test_dequantize_is_exact(dtype, columnwise):
    magnitudes = 2.0 ** torch.linspace(-140, 120, 70)
    x = torch.randn(70, 70) * (magnitudes if columnwise else magnitudes[:, None])
    data, scale = mx.quantize(x, dtype, columnwise=columnwise)
    spread = scale.repeat_interleave(32, 0 if columnwise else 1)[:70, :70]
    exact = data.double() * 2.0 ** (spread.double() - 127)
    assert torch.equal(mx.dequantize(data, scale, columnwise=columnwise).double(), exact)
