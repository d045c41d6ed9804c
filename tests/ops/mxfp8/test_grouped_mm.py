import pytest
import torch

from octavo.formats import mx
from octavo.ops.backends import Backend
from octavo.ops.mxfp8_mm import mxfp8_grouped_mm
from tests.support.measures import PORTABLE, relative_error

BLOCK_SCALED = {"operands": "fp8", "rows": 128, "columns": 128, "depth": 128, "warps": 8, "stages": 2}


def rounded(matrix, columnwise=False):
    data, scale = mx.quantize(matrix.detach().cpu(), torch.float8_e4m3fn, columnwise=columnwise)
    return mx.dequantize(data, scale, columnwise=columnwise, dtype=torch.float64)


def make_operands(counts, n, k, device, dtype=torch.bfloat16, spare=0):
    """Magnitudes vary along every dimension, so that a wrong scale or direction shows. Unused memory holds NaN."""

    def draw(*shape):
        values = torch.randn(shape) * 2.0 ** torch.randint(-2, 3, (*shape[:-1], 1))
        return (values * 2.0 ** torch.randint(-2, 3, shape[-1:])).to(device, dtype)

    used = sum(counts)
    x, w, grad = draw(used + spare, k), draw(len(counts), n, k) / 8, draw(used + spare, n)
    x[used:] = grad[used:] = w[torch.tensor(counts) == 0] = torch.nan
    offs = torch.tensor(counts, device=device).cumsum(0).int()
    return x.requires_grad_(), w.requires_grad_(), offs, grad


def assert_matches_fp64(x, w, offs, grad, results):
    exact = [torch.zeros(tensor.shape, dtype=torch.float64) for tensor in (grad, x, w)]
    ends = offs.tolist()
    for expert, rows in enumerate(map(slice, [0, *ends], ends)):
        exact[0][rows] = rounded(x[rows]) @ rounded(w[expert]).T
        exact[1][rows] = rounded(grad[rows]) @ rounded(w[expert], True)
        exact[2][expert] = rounded(grad[rows], True).T @ rounded(x[rows], True)
    for name, actual, expected in zip(("out", "x.grad", "w.grad"), results, exact, strict=True):
        assert actual.dtype == x.dtype
        assert relative_error(actual.cpu(), expected) < (1e-5 if x.dtype == torch.float32 else 0.003), name


def step(x, w, offs, grad, backend="auto", product=mxfp8_grouped_mm):
    out = product(x, w, offs, backend=backend)
    return out.detach(), *torch.autograd.grad(out, (x, w), grad)


@pytest.mark.parametrize("backend", PORTABLE)
@pytest.mark.parametrize(
    ("counts", "n", "k", "dtype", "spare"),
    [
        ([0, 1, 127, 0, 129], 144, 96, torch.bfloat16, 130),
        ([33, 2], 35, 50, torch.float32, 0),
        ([5], 1, 1, torch.float16, 0),
        ([0, 0], 32, 32, torch.bfloat16, 0),
        ([0, 0], 32, 32, torch.bfloat16, 4),
    ],
)
def test_output_and_gradients_match_fp64_on_the_quantized_operands(device, backend, counts, n, k, dtype, spare):
    operands = make_operands(counts, n, k, device, dtype, spare)
    assert_matches_fp64(*operands, step(*operands, backend))


@pytest.mark.gpu
def test_many_experts_and_long_sums(device):
    operands = make_operands([5000] + [index % 7 * 9 for index in range(199)], 272, 1040, device, spare=300)
    assert_matches_fp64(*operands, step(*operands))


def test_block_scaled_kernels(device, monkeypatch):
    """Triton emulates the instruction on a GPU that lacks it. The interpreter does not, so there the test does."""
    tl = pytest.importorskip("triton.language")

    def dot_scaled(a, a_scale, a_format, b, b_scale, b_format, sums):
        def spread(scale):
            powers = tl.exp2(scale.to(tl.float32) - 127)[:, :, None]
            return tl.broadcast_to(powers, *scale.shape, 32).reshape(scale.shape[0], scale.shape[1] * 32)

        return tl.dot(a.to(tl.float32) * spread(a_scale), b.to(tl.float32) * tl.trans(spread(b_scale)), sums)

    if device.type == "cpu":
        monkeypatch.setattr(tl, "dot_scaled", dot_scaled)
    operands = make_operands([33, 0, 130], 144, 176, device, spare=2)
    assert_matches_fp64(*operands, step(*operands, Backend("triton", overrides={"mxfp8.product": BLOCK_SCALED})))


@pytest.mark.parametrize("backend", PORTABLE)
def test_one_gradient_alone_from_strided_tensors(device, backend):
    x, w, offs, _ = make_operands([3, 4], 32, 32, device)
    _, x_grad, w_grad = step(x, w, offs, x.new_ones(7, 32), backend)
    strided = w.detach().mT.contiguous().mT
    mxfp8_grouped_mm(x, strided, offs, backend=backend).sum().backward()
    mxfp8_grouped_mm(x.detach(), w, offs, backend=backend).sum().backward()
    assert torch.equal(x.grad, x_grad) and torch.equal(w.grad, w_grad)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_changes_nothing(device, dtype):
    x, w, offs, grad = make_operands([33, 2], 35, 50, device, torch.float32)
    operands = x * 1e5, w, offs, grad
    with torch.autocast(device.type, dtype):
        results = step(*operands)
    assert_matches_fp64(*operands, results)


@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize("ends", [[4, 1 << 30], [4, -5]])
def test_kernels_leave_out_experts_with_bad_offsets(device, backend, ends):
    x, w, offs, grad = make_operands([4, 0], 32, 32, device, spare=5)
    assert_matches_fp64(x, w, offs, grad, step(x, w, offs.new_tensor(ends), grad, backend))


def test_compiles_into_one_graph(device):
    operands = make_operands([3, 40], 32, 64, device)
    compiled = torch.compile(mxfp8_grouped_mm, fullgraph=True, backend="aot_eager")
    assert_matches_fp64(*operands, step(*operands, product=compiled))


@pytest.mark.gpu
def test_a_captured_step_replays_with_new_offsets(device):
    x, w, offs, grad = make_operands([100, 60, 140], 144, 96, device)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step(x, w, offs, grad)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = step(x, w, offs, grad)
    offs.copy_(torch.tensor([0, 129, 250]))
    graph.replay()
    assert_matches_fp64(x, w, offs, grad, results)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(2, 4, 32)}, "x must have shape"),
        ({"w": torch.zeros(2, 32, 16)}, "w must have shape"),
        ({"w": torch.zeros(2, 16, 32).half()}, "w must have dtype"),
        ({"offs": torch.tensor([8])}, "offs must have shape"),
        ({"offs": torch.tensor([4.0, 8.0])}, "offs must have dtype"),
        ({"offs": torch.tensor([5, 4])}, "decrease"),
        ({"offs": torch.tensor([-1, 4])}, "negative"),
        ({"offs": torch.tensor([4, 9])}, "capacity"),
        ({"w": torch.zeros(0, 16, 32), "offs": torch.zeros(0).int()}, "at least one expert"),
    ],
)
def test_bad_input(change, message):
    good = {"x": torch.zeros(8, 32), "w": torch.zeros(2, 16, 32), "offs": torch.tensor([4, 8])}
    with pytest.raises(ValueError, match=message):
        mxfp8_grouped_mm(**good | change)
