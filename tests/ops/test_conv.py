import itertools

import pytest
import torch

from octavo.ops.conv import causal_conv_silu
from tests.support.delta_rule import exact_convolution
from tests.support.measures import PORTABLE, relative_error


@pytest.mark.parametrize("backend", PORTABLE)
@pytest.mark.parametrize(
    ("dtype", "channels", "width", "limit"),
    [(torch.bfloat16, 272, 4, 3e-3), (torch.float32, 37, 3, 1e-6), (torch.float16, 64, 1, 4e-4)],
)
def test_pieces_on_a_pool_of_nan_equal_the_whole(backend, dtype, channels, width, limit, device):
    """Row 0 keeps its slot, row 1 moves at every step, and row 2 keeps nothing."""
    steps = [(1, 2, 5), (1, 1, 0), (1, 35, 0), (0, 1, 0), (33, 2, 0), (2, 16, 0), (17, 3, 0)]
    weight = torch.randn(channels, width, device=device).to(dtype)
    rows = [torch.randn(sum(lengths), channels + 16, device=device).to(dtype) for lengths in zip(*steps, strict=True)]
    exact = [exact_convolution(x[:, :channels], weight) for x in rows]
    windows = torch.full((5, width, channels), torch.nan, dtype=dtype, device=device)

    done, reads = [0, 0, 0], [0, 0, 0]
    for step, lengths in enumerate(steps):
        spans = [slice(first, first + length) for first, length in zip(done, lengths, strict=True)]
        x = torch.cat([row[span] for row, span in zip(rows, spans, strict=True)])[:, :channels]
        positions = [position for span in spans for position in range(span.start, span.stop)]
        writes = [1, 2 + step % 2, 0]
        indices = [0, *itertools.accumulate(lengths)], positions, reads, writes
        indices = (torch.tensor(values, dtype=torch.int32, device=device) for values in indices)
        source = windows[reads[1]].clone()
        out = causal_conv_silu(x, weight, windows, *indices, backend=backend)
        for piece, whole, span in zip(out.split(lengths), exact, spans, strict=True):
            assert relative_error(piece, whole[span]) < limit
        torch.testing.assert_close(windows[reads[1]], source, rtol=0, atol=0, equal_nan=True)
        done, reads = [span.stop for span in spans], writes
    assert windows[[0, 4]].isnan().all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": torch.zeros(7, 4)}, "weight must have shape"),
        ({"weight": torch.zeros(8, 17)}, "width must be from 1 to 16"),
        ({"windows": torch.zeros(2, 3, 8)}, "windows must have shape"),
        ({"windows": torch.zeros(2, 8, 4).mT}, "contiguous"),
        ({"starts": torch.tensor([0, 1, 3])}, "starts must have shape"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arguments = {
        "x": torch.zeros(3, 8),
        "weight": torch.zeros(8, 4),
        "windows": torch.zeros(2, 4, 8),
        "starts": torch.tensor([0, 3]),
        "positions": torch.arange(3),
        "read_slots": torch.tensor([0]),
        "write_slots": torch.tensor([1]),
    }
    with pytest.raises(ValueError, match=message):
        causal_conv_silu(**arguments | changes)
