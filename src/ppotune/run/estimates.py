"""Confidence intervals and pass@k. Prompts, not responses, are the independent samples."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

_COVERAGE = 0.95

Grid = np.ndarray[tuple[int, ...], np.dtype[np.float64]]
"""(prompts, samples of each), with NaN where no reward applied."""


def by_prompt(totals: Sequence[float], samples_per_prompt: int) -> Grid:
    return np.array(totals, dtype=np.float64).reshape(-1, samples_per_prompt)


def is_binary(scores: Grid) -> bool:
    known = scores[~np.isnan(scores)]
    return bool(known.size and np.isin(known, (0, 1)).all())


def reward_interval(scores: Grid) -> tuple[float, float]:
    """The 95% interval of the mean: Student's, or for rewards of 0 and 1 Wilson's.

    Student's interval would have no width if every reward is 0, and reach below 0 if most are.
    """
    mean, error, prompts = _mean_and_error(scores)
    t = _t_quantile(prompts - 1)
    if prompts < 2 or not is_binary(scores):
        return mean - t * error, mean + t * error
    # The number of independent samples that would give this error.
    variance, samples = mean * (1 - mean), np.isfinite(scores).sum().item()
    size = variance / max(error**2, variance / samples) if variance else prompts
    weight = t**2 / size
    centre, half = mean + weight / 2, math.sqrt(weight * variance + weight**2 / 4)
    low, high = (centre - half) / (1 + weight), (centre + half) / (1 + weight)
    # Rounding must not put the mean outside.
    return (low if mean > 0 else 0.0), (high if mean < 1 else 1.0)


def paired_difference(scores: Grid, baseline: Grid) -> tuple[float, float, float]:
    """The mean gain and its 95% interval, over the prompts that have a score on both sides."""
    with np.errstate(invalid="ignore"):
        ours, theirs = (np.nansum(x, 1) / np.isfinite(x).sum(1) for x in (scores, baseline))
    mean, error, prompts = _mean_and_error((ours - theirs)[:, None])
    half = _t_quantile(prompts - 1) * error
    return mean, mean - half, mean + half


def pass_at_k(scores: Grid, k: int) -> float:
    """The chance that any of k responses is right, without bias (Chen et al., 2021)."""
    counts = zip(np.isfinite(scores).sum(1).tolist(), (scores == 0).sum(1).tolist(), strict=True)
    chances = [1 - math.comb(wrong, k) / math.comb(n, k) for n, wrong in counts if n >= k]
    return fmean(chances or [math.nan])


def _mean_and_error(scores: Grid) -> tuple[float, float, int]:
    """The mean, its standard error when clustered by prompt, and the prompts that have a score."""
    sums, counts = np.nansum(scores, 1), np.isfinite(scores).sum(1)
    prompts = int(np.count_nonzero(counts))
    mean = fmean(scores[np.isfinite(scores)].tolist()) if prompts else math.nan
    if prompts < 2:
        return mean, math.nan, prompts
    squares = np.square(sums - mean * counts).sum() * prompts / (prompts - 1)
    return mean, float(math.sqrt(squares) / counts.sum()), prompts


def _t_quantile(degrees: int) -> float:
    """With t = sqrt(degrees) tan(angle), Student's density is a power of cos(angle)."""
    if degrees < 1:
        return math.nan
    edges = np.linspace(0, math.pi / 2, 50_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(_COVERAGE * mass[-1], mass, edges[1:]))
