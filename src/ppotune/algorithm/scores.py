"""Scaling of the scores that a reward gives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_low

from torch import Tensor

from ppotune.algorithm.advantages import on_last_token

# A std this small relative to the mean is rounding error, and dividing by it would blow scores up.
_NEGLIGIBLE_SPREAD = 1e-6
_WILD_GAP, _BATCHES_FOR_EACH_WILD = 3.0, 5


@dataclass(frozen=True)
class RunningMoments:
    """The mean and standard deviation of every score so far."""

    count: int = 0
    mean: float = 0.0
    squared_deviations: float = 0.0

    @property
    def std(self) -> float:
        return math.sqrt(self.squared_deviations / max(self.count - 1, 1))

    def merged(self, scores: Tensor) -> "RunningMoments":
        """These moments with a batch added."""
        batch = scores.cpu().double()
        within = (batch - batch.mean()).square().sum().item()
        return self + RunningMoments(len(batch), batch.mean().item(), within)

    def __add__(self, other: "RunningMoments") -> "RunningMoments":
        """The moments of both, by the pairwise formula of Chan, Golub and LeVeque."""
        count, shift = self.count + other.count, other.mean - self.mean
        between = shift**2 * self.count * other.count / count
        return RunningMoments(
            count,
            self.mean + shift * other.count / count,
            self.squared_deviations + other.squared_deviations + between,
        )


def without_wild_batches(batches: Sequence[RunningMoments]) -> RunningMoments:
    """The moments to scale the last batch by, which no wild score in an earlier one can spoil.

    A batch is wild if its scores lie several times further from the median than those of nearly
    all other batches. Learning moves them gradually, and leaves no such gap.
    """
    centre = median_low(each.mean for each in batches)
    sizes = [math.sqrt(b.squared_deviations / b.count + (b.mean - centre) ** 2) for b in batches]
    ranked = sorted(filter(None, sizes), reverse=True)[: 2 + len(batches) // _BATCHES_FOR_EACH_WILD]
    limit = min((low for high, low in pairwise(ranked) if high > _WILD_GAP * low), default=math.inf)
    if sizes[-1] > limit:
        # Scaled by its own size, the wild batch makes a step of ordinary length.
        return RunningMoments(2, centre, sizes[-1] ** 2)
    usual = (each for each, size in zip(batches, sizes, strict=True) if size <= limit)
    return sum(usual, RunningMoments())


def scaled_scores(scores: Tensor, mask: Tensor, moments: RunningMoments, *, centre: bool) -> Tensor:
    """Divide (rows, tokens) scores by the running std of row totals, unless that is negligible.

    `centre` subtracts the running mean, except from the very first score, which would become 0.
    """
    if centre and moments.count > 1:
        scores = scores - on_last_token(scores.new_full((len(scores),), moments.mean), mask)
    has_spread = moments.std > _NEGLIGIBLE_SPREAD * abs(moments.mean)
    return scores / moments.std if has_spread else scores
