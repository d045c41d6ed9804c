"""The other backends' tests of the sampler and of a GDN step, on the CPU kernels."""

import pytest
import torch

from tests.layers import test_gdn_mixer as mixer
from tests.ops import test_sampling as sampler

CPU = torch.device("cpu")


@pytest.mark.parametrize("settings", sampler.SETTINGS.values(), ids=sampler.SETTINGS)
def test_the_winner_is_exact(settings):
    sampler.test_the_winner_is_exact(CPU, "cpu", settings)


@pytest.mark.parametrize("filler", [torch.nan, -torch.inf, torch.inf, 0.0, -0.0])
def test_broken_or_tied_logits(filler):
    sampler.test_broken_or_tied_logits_and_extreme_settings_give_valid_tokens(CPU, "cpu", filler)


def test_draws_commit_and_no_rows_are_legal():
    sampler.test_a_draw_commits_and_a_finished_row_stays_as_it_is(CPU, "cpu")
    sampler.test_no_rows_are_legal_and_wrong_shapes_are_not(CPU, "cpu")


@pytest.mark.parametrize(
    ("dtype", "heads", "dims", "width"), [(torch.bfloat16, (1, 3), (128, 128), 4), (torch.float32, (2, 4), (12, 20), 3)]
)
def test_gdn_steps_equal_whole_sequences(dtype, heads, dims, width):
    mixer.test_mixed_steps_equal_whole_sequences("cpu", dtype, heads, dims, width, CPU)
