"""What the kernels compile to, on GPUs that need not be present."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from octavo.ops import hardware
from octavo.ops.mxfp8 import group_quantize_mxfp8
from octavo.ops.mxfp8_mm import mxfp8_grouped_mm
from tests.ops.mxfp8.groups import BOTH, make_group, variant
from tests.support import compiler


def quantize(representation, backend="auto", gradient=False, **options):
    x, sizes, _ = make_group(representation, [32, 32], [256, 256], "cpu")
    group_quantize_mxfp8(x, **sizes, **options, grad=x if gradient else None, backend=backend)


def train_step():
    x, w = (torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True) for shape in [(64, 256), (2, 256, 256)])
    mxfp8_grouped_mm(x, w, torch.tensor([30, 64], dtype=torch.int32)).sum().backward()


@pytest.mark.parametrize(
    ("representation", "options"),
    [
        ("varying_first", BOTH),
        ("varying_both", BOTH),
        ("same_both", {"activation": "gelu", "gradient": True, "dbias": True}),
    ],
)
def test_quantizer_moves_whole_vectors_and_keeps_subnormals(compile_for_sm_90, representation, options):
    builds = compile_for_sm_90(quantize, representation, **options)
    for build in builds:
        build.check(spilled_bytes=128)
    ptx = builds[0].ptx
    assert "ld.global.v4.b32" in ptx or "cp.async.cg.shared.global" in ptx
    assert "st.global.v2.b32" in ptx or "st.global.v4.b32" in ptx
    assert "cvt.rn.satfinite.e4m3x2.f32" in ptx
    assert "mul.ftz" not in ptx and "max.NaN" not in ptx


def test_descriptors_are_fenced_between_their_update_and_their_use(compile_for_sm_90):
    [build] = compile_for_sm_90(quantize, "varying_last", variant("descriptor-128x256"))
    assert build.shared <= compiler.SHARED_MEMORY_LIMIT
    steps = ["tensormap.replace", "tensormap.cp_fenceproxy", "fence.proxy.tensormap::generic.acquire"]
    places = [build.ptx.rindex(step) for step in steps] + [build.ptx.index("cp.async.bulk.tensor")]
    assert places == sorted(places)


def test_hopper_multiplies_in_bf16(compile_for_sm_90):
    products = [build for build in compile_for_sm_90(train_step) if "_times_" in build.name]
    assert len(products) == 3
    for build in products:
        build.check()
        assert "m64n256k16.f32.bf16.bf16" in build.ptx and "cp.async.cg" in build.ptx


def assembly_of_products(architecture, target):
    import triton
    from triton.backends.compiler import GPUTarget

    from octavo.ops.mxfp8_mm import portable

    triton.runtime.driver.active.get_current_target = lambda: GPUTarget(*target)
    hardware.describe = lambda device: hardware.Hardware(architecture, 128, runs_triton=True)
    portable.group_quantize = lambda *args: None  # compiling takes long, and only the products differ
    train_step()
    return [kernel.asm["ptx" if target[0] == "cuda" else "amdgcn"] for kernel in compiler.launched.values()]


@pytest.mark.parametrize(
    ("architecture", "target", "instruction"),
    [
        ("sm_100", ("cuda", 100, 32), "kind::mxf8f6f4.block_scale"),
        ("gfx950", ("hip", "gfx950", 64), "v_mfma_scale_f32"),
    ],
)
def test_block_scaled_gpus_get_their_own_instructions(architecture, target, instruction):
    pytest.importorskip("triton")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), compiler.pretend_h100) as process:
        products = process.submit(assembly_of_products, architecture, target).result()
    assert len(products) == 3
    assert all(instruction in assembly for assembly in products)
