from functools import partial

import pytest
import torch

from octavo.layers.branch import Branch
from octavo.ops.backends import Backend

BESIDE = Backend(overrides={"branch": {"beside": True}})


def test_outside_a_capture_work_runs_in_line(device):
    branch, x = Branch(BESIDE, device), torch.ones(4, device=device)
    assert branch.start(lambda: x + 1, 1).tolist() == [2] * 4
    branch.join()


@pytest.mark.gpu
@pytest.mark.parametrize("beside", [True, False])
def test_a_slow_branch_keeps_its_inputs_and_is_awaited(device, beside):
    branch, streams = Branch(Backend(overrides={"branch": {"beside": beside}}), device), []

    def slowly_doubled(x):
        streams.append(torch.cuda.current_stream())
        torch.cuda._sleep(5_000_000)
        return 2 * x

    source, graph = torch.zeros(1024, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = branch.start(partial(slowly_doubled, source + 1), 1)
        other = source + 100  # it would take the memory of the branch's input
        branch.join()
        total = doubled + other
        assert (streams != [torch.cuda.current_stream()]) == beside
    for value in 1, 2:
        source.fill_(value)
        graph.replay()
        assert (total == 2 * (value + 1) + value + 100).all()
