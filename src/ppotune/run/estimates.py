"""Confidence intervals and pass@k. Prompts, not responses, are the independent samples."""

import math
from collections.abc import Hashable, Sequence
from statistics import fmean

import numpy as np

_COVERAGE = 0.95

Grid = np.ndarray[tuple[int, ...], np.dtype[np.float64]]
"""(prompts, samples of each), with NaN where no reward applied."""


def by_prompt(scores: Sequence[float], prompts: Sequence[Hashable]) -> Grid:
    """A row for each distinct prompt, in order. `prompts` has each score's, or a key for it."""
    rows: dict[Hashable, list[float]] = {}
    for prompt, score in zip(prompts, scores, strict=True):
        rows.setdefault(prompt, []).append(score)
    grid = np.full((len(rows), max(map(len, rows.values()), default=0)), np.nan)
    for place, row in enumerate(rows.values()):
        grid[place, : len(row)] = row
    return grid


def is_binary(scores: Grid) -> bool:
    known = scores[~np.isnan(scores)]
    return bool(known.size and np.isin(known, (0, 1)).all())


def reward_interval(scores: Grid) -> tuple[float, float]:
    """The 95% interval of the mean: Student's, or for a reward with two outcomes Wilson's.

    Student's interval would have no width if all scores are equal, and too little if most are.
    """
    mean, error, prompts = _mean_and_error(scores)
    t = _t_quantile(prompts - 1)
    if prompts < 2 or not (outcomes := _two_outcomes(scores)):
        return mean - t * error, mean + t * error
    worst, span = outcomes[0], outcomes[1] - outcomes[0]
    share, error = min(max((mean - worst) / span, 0), 1), error / span
    # The number of independent samples that would give this error.
    variance, samples = share * (1 - share), np.isfinite(scores).sum().item()
    size = variance / max(error**2, variance / samples) if variance else prompts
    weight = t**2 / size
    centre, half = share + weight / 2, math.sqrt(weight * variance + weight**2 / 4)
    low, high = (worst + span * (centre + sign * half) / (1 + weight) for sign in (-1, 1))
    # Rounding must not put the mean outside.
    return (low if share > 0 else mean), (high if share < 1 else mean)


def paired_difference(scores: Grid, baseline: Grid) -> tuple[float, float, float]:
    """The mean gain and its 95% interval, over the prompts that have a score on both sides."""
    with np.errstate(invalid="ignore"):
        ours, theirs = (np.nansum(x, 1) / np.isfinite(x).sum(1) for x in (scores, baseline))
    gains = (ours - theirs)[np.isfinite(ours - theirs)]
    mean, error, prompts = _mean_and_error(gains[:, None])
    centre, both = mean, np.concatenate([scores.ravel(), baseline.ravel()])
    outcomes = _two_outcomes(both)
    if prompts > 1 and (outcomes or np.count_nonzero(gains) < prompts / 2):
        # Where few prompts differ, their variance is too small by chance. So add a whole gain and
        # a whole loss, as Bonett and Price (2012) do for paired shares.
        low, high = outcomes or (np.nanmin(both), np.nanmax(both))
        centre, error, _ = _mean_and_error(np.append(gains, [high - low, low - high])[:, None])
    half = _t_quantile(prompts - 1) * error
    return mean, min(centre - half, mean), max(centre + half, mean)


def pass_at_k(scores: Grid, k: int) -> float:
    """The chance that any of k responses is right, without bias (Chen et al., 2021)."""
    counts = zip(np.isfinite(scores).sum(1).tolist(), (scores == 0).sum(1).tolist(), strict=True)
    chances = [1 - math.comb(wrong, k) / math.comb(n, k) for n, wrong in counts if n >= k]
    return fmean(chances or [math.nan])


def _two_outcomes(scores: Grid) -> tuple[float, float] | None:
    """The lower and the higher score, if there are at most two. A lone one suggests the other."""
    seen = np.unique(scores[np.isfinite(scores)]).tolist()
    if len(seen) == 1:
        seen = sorted([seen[0], 0.0 if seen[0] > 0 else -seen[0] or 1.0])
    return (seen[0], seen[1]) if len(seen) == 2 else None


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
