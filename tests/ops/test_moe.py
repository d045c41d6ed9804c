"""`fused_moe` against FP64, and routing against transformers' routers."""

import itertools

import pytest
import torch
from transformers import AutoConfig
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeTopkRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

from octavo.formats import FP8, Scheme, quantize_weight
from octavo.formats.activation import Activation, InputFormat
from octavo.ops import fused_moe
from octavo.ops.backends import Backend
from octavo.ops.moe.problem import Experts, Stack
from octavo.ops.moe.stages import apply_experts, multiply_on_gpu
from octavo.ops.moe_routing import arrange_router, route
from octavo.ops.moe_routing.problem import Routing
from octavo.ops.quant import quantize_input
from tests.support.measures import relative_error

BF16 = torch.bfloat16
FORMATS = "bf16", "fp8", "fp8_block", "mxfp4"
# From rounding the results to BF16, and the two inputs to E4M3's 4 bits.
LIMITS = {"bf16": 0.008, "fp8": 0.07, "fp8_block": 0.07, "mxfp4": 0.008}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def draw_stack(kind, experts, n, k):
    """Stored values, their scales, which differ widely, and the real weights."""
    if kind == "bf16":
        values = (torch.randn(experts, n, k) * k**-0.5).to(BF16)
        return values, None, values.double()
    if kind == "mxfp4":
        values = torch.randint(256, (experts, n, k // 2), dtype=torch.uint8)
        scale = torch.randint(119, 124, (experts, n, k // 32), dtype=torch.uint8)
        codes = torch.stack((values & 15, values >> 4), 3).flatten(2).long()
        return values, scale, E2M1[codes] * 2.0 ** (scale.double() - 127).repeat_interleave(32, 2)
    rows, columns = (128, 128) if kind == "fp8_block" else (1, k)
    values = torch.randn(experts, n, k).to(FP8)
    scale = 2 ** (2 * torch.rand(experts, -(-n // rows), -(-k // columns)) - 1) * k**-0.5
    return values, scale, values.double() * scale.repeat_interleave(rows, 1).repeat_interleave(columns, 2)[:, :n, :k]


class Case:
    """Experts that no token takes hold NaN."""

    def __init__(self, kind, ids, experts, hidden, width, device):
        self.kind = kind
        w1, w1_scale, self.real1 = draw_stack(kind, experts, 2 * width, hidden)
        w2, w2_scale, self.real2 = draw_stack(kind, experts, hidden, width)
        idle = [expert for expert in range(experts) if expert not in ids]
        for stored in (tensor for tensor in (w1, w2, w1_scale, w2_scale) if tensor is not None):
            stored.view(torch.uint8)[idle] = 0xFF
        x = (torch.randn(len(ids), hidden) * (0.5 + torch.rand(len(ids), 1))).to(BF16)
        given = dict(x=x, w1=w1, w2=w2, topk_weights=0.2 + torch.rand(ids.shape), topk_ids=ids)
        given |= dict(w1_scale=w1_scale, w2_scale=w2_scale)
        self.arguments = {name: None if value is None else value.to(device) for name, value in given.items()}

    def run(self, backend="auto", **changes):
        return fused_moe(**self.arguments | changes, backend=backend)

    def error_of_gate_and_up(self, backend):
        """In the worst row, on the inputs as they were rounded."""
        from octavo.ops.moe.portable import sorting

        x, w, scale, ids = (self.arguments[name] for name in ("x", "w1", "w1_scale", "topk_ids"))
        stack = Stack(w, None if scale is None else Scheme(self.kind), scale)
        x = quantize_input(x, InputFormat(True, stack.scheme if stack.rounds_inputs else None))
        out = multiply_on_gpu(x, stack, sorting.group(ids, len(w), backend), BF16, backend).cpu()
        real = (x.quantized.dequantize() if x.quantized else x.plain)[:, : self.real1.shape[2]].cpu().double()
        own = {expert: torch.where(ids.cpu().flatten() == expert)[0] for expert in range(len(w)) if expert in ids}
        exact = [real[pairs // ids.shape[1]] @ self.real1[expert].T for expert, pairs in own.items()]
        return worst_row(out[torch.cat(list(own.values()))], torch.cat(exact))

    def exact(self):
        x, weights, ids = (self.arguments[name].cpu() for name in ("x", "topk_weights", "topk_ids"))
        out = torch.zeros(x.shape, dtype=torch.float64)
        for expert in set(ids.flatten().tolist()) - {-1}:
            tokens, slots = torch.where(ids == expert)
            gate, up = (x[tokens].double() @ self.real1[expert].T).chunk(2, 1)
            out.index_add_(
                0, tokens, (gate * gate.sigmoid() * up) @ self.real2[expert].T * weights[tokens, slots, None]
            )
        return out


def ids_with(counts, slots, dtype=torch.int32):
    """Each expert so many times, in any order and also twice for a token. The remaining places hold -1."""
    ids = torch.repeat_interleave(torch.tensor(counts))
    ids = torch.cat((ids, torch.full((slots + -len(ids) % slots,), -1)))
    return ids[torch.randperm(len(ids))].view(-1, slots).to(dtype)


def worst_row(actual, exact):
    return ((actual.cpu().double() - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-30)).max().item()


def in_tiles_of(rows, name):
    return Backend(name, overrides={"moe.sort": {"rows": rows, "chunk": 128}})


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_ragged_groups_on_the_cpu(backend, kind):
    case = Case(
        kind, ids_with([0, 1, 127, 0, 129, 2, 8, 9], 3, torch.int64), 9, 192, 64 if kind == "mxfp4" else 80, "cpu"
    )
    out = case.run(backend)
    assert relative_error(out, case.exact()) < LIMITS["bf16" if backend == "cpu" else kind]
    assert worst_row(out, case.exact()) < 2 * LIMITS[kind]


@pytest.mark.parametrize(
    ("kind", "rows"), [*itertools.product(FORMATS, [1, 16]), ("fp8", 64), ("fp8_block", 128), ("mxfp4", 128)]
)
def test_ragged_groups_on_the_portable_kernels(device, kind, rows):
    counts = [0, 1, 2, 0] if rows == 1 else [0, 1, rows + 1, 0] if rows == 16 else [0, 1, 4]
    case = Case(kind, ids_with(counts, 3), len(counts), 160, 96, device)
    out = case.run(in_tiles_of(rows, "triton"))
    assert worst_row(out, case.exact()) < 2 * LIMITS[kind]
    assert case.error_of_gate_and_up(in_tiles_of(rows, "triton")) < 0.004


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("kind", "hidden", "width", "rows"),
    [
        *((kind, *sizes, 128) for kind in FORMATS[:3] for sizes in ((2048, 512), (1184, 96), (1184, 160))),
        *(("mxfp4", 1280, 384, rows) for rows in (1, 16, 64, 128)),
    ],
)
def test_ragged_groups_on_hopper(device, kind, hidden, width, rows):
    counts, backend = [0, 1, 127, 0, 129, 64, 65, 128, 2500, 0], in_tiles_of(rows, "hopper")
    case = Case(kind, ids_with(counts, 4), len(counts), hidden, width, device)
    out = case.run(backend)
    assert worst_row(out, case.exact()) < 2 * LIMITS[kind]
    assert case.error_of_gate_and_up(backend) < 0.004
    assert out.equal(case.run(backend))


@pytest.mark.parametrize("kind", ["bf16", "fp8_block"])
def test_sizes_that_nothing_divides(device, kind):
    case = Case(kind, ids_with([2, 0, 3], 2), 3, 130, 7, device)
    for backend in ("reference", "auto", "triton") if kind != "bf16" else ("triton",):
        assert worst_row(case.run(backend), case.exact()) < 3 * LIMITS[kind]


@pytest.mark.parametrize(
    ("scheme", "dtype"), [(Scheme.NVFP4, BF16), (Scheme.MXFP4, torch.float16), (Scheme.INT8_BLOCK, BF16)]
)
def test_what_only_checkpoints_bring_on_the_portable_kernels(device, scheme, dtype):
    def stack(n, k):
        w = quantize_weight(torch.randn(2 * n, k, device=device) * k**-0.5, scheme)
        scales = (None if scale is None else scale.unflatten(0, (2, -1)) for scale in (w.scale, w.row_scale))
        return Stack(w.values.unflatten(0, (2, n)), scheme, *scales)

    x, experts = Activation(torch.randn(1, 128, device=device).to(dtype)), Experts(stack(128, 128), stack(128, 64), 64)
    routes = torch.rand(1, 2, device=device), torch.tensor([[1, 0]], dtype=torch.int32, device=device)
    ours, exact = (apply_experts(x, experts, *routes, backend=in_tiles_of(1, name)) for name in ("triton", "reference"))
    assert relative_error(ours, exact) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [16, 128])
def test_fp8_sums_do_not_drift(device, rows):
    case = Case("fp8", ids_with([70, 3], 2), 2, 7168, 128, device)
    given = case.arguments
    given["x"], given["w1"] = torch.randn_like(given["x"]) + 0.5, (given["w1"].float() + 0.5).to(FP8)
    case.real1 = (given["w1"].double() * given["w1_scale"]).cpu()
    assert case.error_of_gate_and_up(in_tiles_of(rows, "auto")) < 0.004


def test_sorting_is_stable_across_chunks(device):
    sorting = pytest.importorskip("octavo.ops.moe.portable.sorting")
    counts = [0, 1, 127, 0, 129, 16, 150]
    ids = ids_with(counts, 4).to(device)
    used, experts, sizes, pairs = (part.tolist() for part in sorting.group(ids, 7, in_tiles_of(16, "triton")).tiles)
    own = [torch.where(ids.flatten() == expert)[0].tolist() for expert in range(7)]
    expected = [(expert, own[expert][at : at + 16]) for expert in range(7) for at in range(0, counts[expert], 16)]
    assert [(experts[tile], pairs[tile][: sizes[tile]]) for tile in range(used[0])] == expected


@pytest.mark.parametrize("backend", ["reference", "auto", "triton"])
def test_no_tokens_no_experts_and_a_token_of_nan(device, backend):
    case = Case("fp8", torch.tensor([[0, 1, 2], [1, 2, 0]], dtype=torch.int32), 4, 160, 96, device)
    x, weights, ids = (case.arguments[name] for name in ("x", "topk_weights", "topk_ids"))
    backend = in_tiles_of(16, backend)
    assert case.run(backend, x=x[:0], topk_weights=weights[:0], topk_ids=ids[:0]).shape == (0, 160)
    assert case.run(backend, topk_ids=torch.full_like(ids, -1)).count_nonzero() == 0
    spoiled = x.clone()
    spoiled[0] = torch.nan
    assert case.run(backend, x=spoiled)[1].equal(case.run(backend)[1])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 500])
def test_a_graph_replays_with_other_routes(device, tokens):
    case = Case("fp8", torch.arange(4 * tokens, dtype=torch.int32).view(-1, 4) % 8, 8, 2048, 512, device)
    case.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = case.run()
    case.arguments["topk_ids"].random_(-1, 3)
    graph.replay()
    assert out.equal(case.run()) and relative_error(out.cpu(), case.exact()) < LIMITS["fp8"]


def test_it_compiles_as_one_graph():
    case = Case("fp8", ids_with([2, 0, 3], 2), 3, 160, 96, "cpu")
    assert torch.compile(fused_moe, fullgraph=True, backend="aot_eager")(**case.arguments).equal(case.run())


@pytest.mark.parametrize(
    ("kind", "name", "change", "cause"),
    [
        ("bf16", "w1", lambda w: w.half(), "w1 must have dtype bfloat16"),
        ("bf16", "w1", lambda w: w[:, 1:], "a gate and an up of one size"),
        ("bf16", "w1", lambda w: w[:0], "from 1 to 4096 experts"),
        ("bf16", "w2", lambda w: w[..., 1:], r"w2 must have shape \[3, 160, 96\]"),
        ("bf16", "w1_scale", lambda _: torch.ones(3, 192, 1), "takes no w1_scale"),
        ("fp8", "w2_scale", lambda _: None, "needs w2_scale"),
        ("fp8", "w1_scale", lambda scale: scale[:, :2], r"\[3, 192, 1\] or \[3, 2, 2\]"),
        ("mxfp4", "w1_scale", lambda scale: scale.float(), "w1_scale must have dtype uint8"),
        ("mxfp4", "x", lambda x: x[:, :150], "multiple of 32"),
        ("bf16", "topk_ids", lambda ids: ids + 1, "from 0 to 2, or -1 for no expert, not 3"),
        ("bf16", "topk_weights", lambda weights: weights[:, :1], "topk_weights must have shape"),
    ],
)
def test_bad_arguments(kind, name, change, cause):
    case = Case(kind, ids_with([2, 0, 3], 2), 3, 160, 96, "cpu")
    with pytest.raises(ValueError, match=cause):
        case.run(**{name: change(case.arguments[name])})


ROUTINGS = {
    "softmax": Routing(20, 4, shared="gated"),
    "softmax as it is": Routing(7, 7, renormalize=False),
    "sigmoid": Routing(12, 3, "sigmoid", shared="plain"),
    "sigmoid in groups": Routing(30, 4, "sigmoid", True, 2.5, 5, 2),
}


def their_router(routing, hidden):
    settings = dict(hidden_size=hidden, num_experts_per_tok=routing.top_k, norm_topk_prob=routing.renormalize)
    if routing.scoring == "softmax":
        return Qwen3MoeTopKRouter(AutoConfig.for_model("qwen3_moe", num_experts=routing.experts, **settings))
    settings |= dict(routed_scaling_factor=routing.scale, n_group=routing.groups, topk_group=routing.kept_groups)
    router = Glm4MoeTopkRouter(AutoConfig.for_model("glm4_moe", n_routed_experts=routing.experts, **settings))
    router.e_score_correction_bias.normal_(-0.6, 0.3)  # so that many merits are negative
    return router


@pytest.mark.parametrize("backend", ["reference", "auto", "triton"])
@pytest.mark.parametrize("name", ROUTINGS)
@pytest.mark.parametrize("hidden", [300, 304])  # unpadded, a small router takes the thin product
@torch.no_grad()
def test_routing_follows_transformers(device, name, backend, hidden):
    routing, x = ROUTINGS[name], torch.randn(7, hidden).to(BF16)
    theirs, weight = their_router(routing, hidden), (torch.randn(routing.logits, hidden) / 12).to(BF16)
    theirs.weight.copy_(weight[: routing.experts])
    _, their_weights, their_ids = theirs(x[1:].float())
    expected = torch.zeros(6, routing.experts + 1).scatter(1, their_ids, their_weights)
    if routing.shared:
        expected[:, -1] = (x[1:].float() @ weight[-1].float()).sigmoid() if routing.shared == "gated" else 1
    bias = theirs.e_score_correction_bias.to(device) if routing.scoring == "sigmoid" else None
    router = arrange_router(routing, weight.to(device), bias)
    x[0] = torch.nan
    weights, ids = (result.cpu() for result in route(x.to(device), router, backend=backend))
    torch.testing.assert_close(torch.zeros_like(expected).scatter(1, ids[1:].long(), weights[1:]), expected)
    assert len(set(ids[0, : routing.top_k].tolist()) & set(range(routing.experts))) == routing.top_k
    assert router.chosen.nonzero().flatten().tolist() == ids[:, : routing.top_k].unique().tolist()


def run_layer(tokens, kind):
    """The experts of Qwen3.5-35B-A3B, but fewer."""
    x, experts = torch.empty(tokens, 2048, dtype=BF16), 80
    stacks = [[t if t is None else t.new_empty(experts, *t.shape[1:]) for t in draw_stack(kind, 1, *shape)[:2]]
              for shape in ((1024, 2048), (2048, 512))]  # fmt: skip
    (w1, w1_scale), (w2, w2_scale) = stacks
    weights, ids = route(x, arrange_router(Routing(256, 8, shared="gated"), torch.empty(257, 2048, dtype=BF16)))
    fused_moe(x, w1, w2, weights, ids.zero_(), w1_scale=w1_scale, w2_scale=w2_scale)


@pytest.mark.parametrize(("tokens", "kind"), [(1, "fp8"), (1, "mxfp4"), (1024, "fp8_block")])
def test_the_kernels_build_for_hopper(compile_for_sm_90, tokens, kind):
    builds = compile_for_sm_90(run_layer, tokens, kind)
    for build in builds:
        build.check()
    product = "gathering_kernel" if tokens > 1 else "word_kernel" if kind == "mxfp4" else "grouped_kernel"
    instruction = ".f32.bf16.bf16" if kind == "mxfp4" else ".f32.e4m3.e4m3"
    assert [instruction in build.ptx for build in builds if build.name == product] == [True, True]
