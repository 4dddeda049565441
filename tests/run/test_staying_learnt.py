"""What a run has learnt survives a wild score. benchmarks/stability.py has the long runs."""

import pytest
import stability
import torch

from ppotune.algorithm.scores import RunningMoments, without_wild_batches

pytestmark = [
    pytest.mark.filterwarnings("ignore:KL is negative"),
    pytest.mark.usefixtures("without_charts"),
]


def moments(batches):
    return without_wild_batches([RunningMoments().merged(each) for each in batches])


@pytest.mark.parametrize("size", [1, 32])
@pytest.mark.parametrize("place", [0, 5, 18])
@pytest.mark.parametrize("wild", [-100, 1e4, -1e12])
def test_a_wild_score_leaves_no_trace_in_later_statistics(wild, place, size):
    batches = list(torch.rand(20, size).double())
    others = torch.cat(batches[:place] + batches[place + 1 :])
    batches[place][0] = wild
    found = moments(batches)
    assert (found.mean, found.std) == pytest.approx((others.mean().item(), others.std().item()))
    own = moments([*batches[:place], *batches[place + 1 :], batches[place]])
    assert ((batches[place] - own.mean) / own.std).square().mean() == pytest.approx(1)


@pytest.mark.parametrize("is_binary", [False, True])
def test_learning_is_not_taken_for_a_wild_score(is_binary):
    chances = torch.linspace(-4, 12, 80).sigmoid()[:, None].expand(80, 32)
    batches = (
        (torch.rand(80, 32) < chances).double() if is_binary else chances + torch.randn(80, 32) / 20
    )
    assert moments(batches).count == 80 * 32


@pytest.mark.parametrize("estimator", ["gae", "rloo"])
def test_a_run_goes_on_learning_after_a_wild_score(estimator):
    calm, shaken = (stability.final_reward(estimator, 0, wild, 25) for wild in (None, -1e9))
    assert shaken > 0.9 * calm > 0.35
