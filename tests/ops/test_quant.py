import pytest
import torch

from octavo.formats import FP8
from octavo.ops import scaled_fp8_quant
from tests.support.measures import PORTABLE


def nearest_fp8(x):
    return x.clamp(-448, 448).to(FP8).view(torch.uint8)


@pytest.mark.parametrize("backend", PORTABLE)
@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize(("columns", "dtype"), [(1, torch.float32), (696, torch.bfloat16), (2200, torch.float16)])
def test_dynamic_scales(device, backend, per_token, columns, dtype):
    x = (torch.randn(4, columns + 8, device=device) * 30).to(dtype)[:, :columns]
    values, scale = scaled_fp8_quant(x, use_per_token_if_dynamic=per_token, backend=backend)
    amax = x.double().abs().amax(1, keepdim=True)
    assert torch.equal(scale, ((amax if per_token else amax.amax(0)) / 448).float())
    assert values.dtype == FP8 and torch.equal(values.view(torch.uint8), nearest_fp8((x.double() / scale).float()))


@pytest.mark.parametrize("backend", PORTABLE)
@pytest.mark.parametrize("shape", [(), (1,), (3, 1)])
def test_a_given_scale_saturates(device, backend, shape):
    x, scale = torch.randn(3, 64, device=device), torch.rand(shape, device=device) / 1000 + 1e-3
    x[0, :2] = torch.tensor([torch.inf, -1e30])
    values, returned = scaled_fp8_quant(x, scale, backend=backend)
    assert returned is scale and values[0, :2].float().tolist() == [448, -448]
    assert torch.equal(values.view(torch.uint8), nearest_fp8((x.double() / scale.double()).float()))


@pytest.mark.parametrize("backend", PORTABLE)
@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("rows", [0, 2])
def test_zeros_and_no_rows(device, backend, per_token, rows):
    values, scale = scaled_fp8_quant(
        torch.zeros(rows, 64, device=device), use_per_token_if_dynamic=per_token, backend=backend
    )
    assert values.shape == (rows, 64) and scale.shape == ((rows, 1) if per_token else (1,))
    assert (values.float() == 0).all() and (scale > 0).all()


@pytest.mark.parametrize(
    ("x", "scale", "message"),
    [
        (torch.zeros(4), None, "x must have shape"),
        (torch.zeros(2, 4, dtype=torch.int32), None, "x must have dtype"),
        (torch.zeros(2, 0), None, "column"),
        (torch.zeros(2, 4), torch.ones(3, 1), "scale must have shape"),
        (torch.zeros(2, 4), torch.ones(1, dtype=torch.float64), "scale must have dtype"),
        (torch.zeros(2, 4), 1.0, "scale must be a tensor"),
    ],
)
def test_bad_arguments(x, scale, message):
    with pytest.raises(ValueError, match=message):
        scaled_fp8_quant(x, scale)
