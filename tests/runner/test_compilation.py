import torch

from octavo.ops import group_quantize_mxfp8
from octavo.runner.compilation import compile_counter


def quantize_twice():
    counter = compile_counter()
    before = counter.count
    for _ in range(2):
        group_quantize_mxfp8(torch.empty(96, 160, dtype=torch.float16), num_groups=3, backend="triton")
    assert counter.count == before + 1


def test_counting_leaves_kernels_with_unusual_constants_working(compile_for_sm_90):
    assert len(compile_for_sm_90(quantize_twice)) == 1
