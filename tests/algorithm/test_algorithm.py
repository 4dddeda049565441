import pytest
import torch

from ppotune.algorithm.advantages import discounted_sums, gae, normalised_advantages, on_last_token
from ppotune.algorithm.kl import AdaptiveKLController, exact_kl
from ppotune.algorithm.masked import masked_mean, masked_var, masked_whiten
from ppotune.algorithm.scores import RunningMoments, scaled_scores


def test_gae_does_not_decay_across_a_masked_gap():
    mask = torch.tensor([[1, 1, 0, 0, 1]]).bool()
    rewards = on_last_token(torch.ones(1), mask)
    _, returns = gae(rewards, torch.full((1, 5), 0.5), mask, gamma=1, lam=0.95)
    assert returns[mask].tolist() == pytest.approx([0.95125, 0.975, 1])


def test_the_score_lands_on_the_last_trained_token():
    mask = torch.tensor([[1, 1, 0], [0, 1, 1]]).bool()
    assert on_last_token(torch.tensor([5.0, 7.0]), mask).tolist() == [[0, 5, 0], [0, 0, 7]]


@pytest.mark.parametrize("length", [1, 2, 3, 8, 9, 100])
@pytest.mark.parametrize("discount", [0, 0.5, 1])
def test_discounted_sums_equal_their_definition(length, discount):
    terms = torch.randn(2, length, dtype=torch.float64)
    columns = [sum(discount**k * terms[:, t + k] for k in range(length - t)) for t in range(length)]
    torch.testing.assert_close(discounted_sums(terms, discount), torch.stack(columns, 1))


def test_masks_keep_nan_out():
    values, mask = torch.tensor([1.0, torch.nan, 3.0]), torch.tensor([1, 0, 1])
    assert (masked_mean(values, mask), masked_var(values, mask)) == (2, 2)
    assert masked_whiten(values, mask)[[0, 2]].tolist() == pytest.approx([-(0.5**0.5), 0.5**0.5])


@pytest.mark.parametrize("row", [[3.0], [3.0, 3.0], [2.9, 3.0]])
def test_a_lone_row_keeps_its_sign_and_a_modest_size(row):
    found = normalised_advantages(-torch.tensor([row]), torch.ones(1, len(row)).bool())
    assert found[0].tolist() == pytest.approx([-1] * len(row), abs=0.05)


def test_running_moments_equal_those_of_all_scores():
    batches, moments = [1000 + torch.randn(size) for size in (1, 7, 2, 30)], RunningMoments()
    for batch in batches:
        moments = moments.merged(batch)
    everything = torch.cat(batches).double()
    assert (moments.mean, moments.std) == pytest.approx(
        (everything.mean().item(), everything.std().item())
    )


@pytest.mark.parametrize("rows", [1, 5])
def test_scores_without_spread_are_not_blown_up(rows):
    scores, mask = torch.full((rows, 1), 0.1), torch.ones(rows, 1).bool()
    moments = RunningMoments().merged(scores[:, 0])
    assert scaled_scores(scores, mask, moments, centre=False).equal(scores)


def test_exact_kl_allows_impossible_tokens():
    policy, reference = torch.tensor([0.5, 0.5, 0.0]), torch.tensor([0.25, 0.75, 0.0])
    assert exact_kl(policy.log(), reference.log()) == pytest.approx(0.143841, abs=1e-6)


@pytest.mark.parametrize(("kl", "factor"), [(0, 0.98), (6.6, 1.01), (60, 1.02)])
def test_the_adaptive_controller(kl, factor):
    controller = AdaptiveKLController(0.2, target=6, horizon=100)
    controller.update(kl, n_steps=10)
    assert controller.value == pytest.approx(0.2 * factor)
