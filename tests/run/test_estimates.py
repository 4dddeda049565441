import math
from itertools import combinations

import numpy as np
import pytest

from ppotune.run.estimates import (
    by_prompt,
    paired_difference,
    pass_at_k,
    reward_interval,
)

NAN = math.nan


def grid(scores, samples):
    return by_prompt(scores, [place // samples for place in range(len(scores))])


@pytest.mark.parametrize(
    ("prompts", "t"), [(2, 12.7062), (3, 4.3027), (11, 2.2281), (101, 1.9840), (100_001, 1.96)]
)
def test_the_interval_is_students_over_the_prompts_means(prompts, t):
    scores = np.random.default_rng(0).normal(size=(prompts, 3))
    half = t * scores.mean(1).std(ddof=1) / math.sqrt(prompts)
    low, high = reward_interval(scores)
    assert ((low + high) / 2, (high - low) / 2) == pytest.approx((scores.mean(), half), rel=1e-4)


@pytest.mark.parametrize("totals", [[0.5, 2, 3, 1], [0, 1, 1, 1], [0, 0, 0, 0]])
def test_copies_of_a_sample_do_not_narrow_it(totals):
    once = grid(totals, 1)
    assert reward_interval(once.repeat(8, 1)) == pytest.approx(reward_interval(once))


@pytest.mark.parametrize(("shape", "samples"), [((1, 30), 1), ((0.3, 0.3), 8), ((0.2, 3), 4)])
def test_it_covers_the_true_rate_of_success(shape, samples):
    rng, truth = np.random.default_rng(0), shape[0] / sum(shape)
    chances = rng.beta(*shape, size=(300, 40, 1))
    intervals = map(reward_interval, (rng.random((300, 40, samples)) < chances).astype(float))
    assert 0.91 < np.mean([0 <= low <= truth <= high <= 1 for low, high in intervals]) < 0.995


def test_samples_without_a_score_are_left_out():
    scores = grid([2, NAN, NAN, NAN, 5, NAN, 3, NAN], 2)
    assert reward_interval(scores) == pytest.approx(reward_interval(grid([2, 5, 3], 1)))
    assert all(map(math.isnan, reward_interval(scores[:2]) + reward_interval(scores[1:2])))
    assert pass_at_k(grid([1, NAN, 0, 0], 2), 1) == 0.5


@pytest.mark.parametrize("k", [1, 2, 3, 5])
def test_pass_at_k_is_the_mean_over_all_subsets(k):
    scores = np.array([[0, 0, 0, 0, 0], [0, 1, 0, 0, 0], [1, 0, 1, 1, 0]], dtype=float)
    expected = np.mean([max(subset) for row in scores for subset in combinations(row, k)])
    assert pass_at_k(scores, k) == pytest.approx(expected)


def test_pairing_takes_out_what_the_prompts_differ_in():
    baseline = grid([0, 100, 200, NAN], 1)
    half = 4.3027 / math.sqrt(3)
    found = paired_difference(grid([1, 102, 203, 7], 1), baseline)
    assert found == pytest.approx((2, 2 - half, 2 + half), abs=1e-3)


def coverage(intervals, truth):
    return np.mean([low <= truth <= high for low, high in intervals])


@pytest.mark.parametrize("is_binary", [False, True])
def test_equal_prompts_are_one_cluster(is_binary):
    """20 prompts, each 5 times, on which two models differ although their means are equal."""
    rng, keys, means, differences = np.random.default_rng(0), list(range(20)) * 5, [], []
    for _ in range(400):
        chances = np.tile(rng.beta(0.3, 0.3, (2, 20)), 5)
        scores = rng.random((2, 100)) < chances if is_binary else rng.normal(chances, 0.1)
        ours, theirs = (by_prompt(each.tolist(), keys) for each in scores)
        means.append(reward_interval(ours))
        differences.append(paired_difference(ours, theirs)[1:])
    assert coverage(means, 0.5) >= 0.9
    assert coverage(differences, 0) >= 0.9
    assert np.mean([low > 0 for low, _ in differences]) <= 0.05


@pytest.mark.parametrize("outcomes", [(0, 1), (-1, 1), (-5, 5), (-1, 0)])
@pytest.mark.parametrize("shares", [(0.02, 0), (0.05, 0.02), (0.1, 0), (0.5, 0.4)])
def test_rare_successes_are_covered_whatever_their_score(shares, outcomes):
    rng, span = np.random.default_rng(0), outcomes[1] - outcomes[0]
    scores = outcomes[0] + span * (rng.random((300, 2, 50, 1)) < np.reshape(shares, (2, 1, 1)))
    pairs = scores.astype(float)
    differences = [paired_difference(*pair)[1:] for pair in pairs]
    assert all(low < high for low, high in differences)
    assert coverage(differences, span * (shares[0] - shares[1])) >= 0.9
    means = [reward_interval(ours) for ours, _ in pairs]
    assert coverage(means, outcomes[0] + span * shares[0]) >= 0.9
