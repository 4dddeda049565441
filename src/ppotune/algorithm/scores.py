"""Scaling of the scores that a reward gives."""

import math
from dataclasses import dataclass

from torch import Tensor

from ppotune.algorithm.advantages import on_last_token

# A std this small relative to the mean is rounding error, and dividing by it would blow scores up.
_NEGLIGIBLE_SPREAD = 1e-6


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
        """These moments with a batch added, by the pairwise formula of Chan, Golub and LeVeque."""
        batch = scores.cpu().double()
        count = self.count + len(batch)
        shift = batch.mean().item() - self.mean
        within = (batch - batch.mean()).square().sum().item()
        between = shift**2 * self.count * len(batch) / count
        return RunningMoments(
            count,
            self.mean + shift * len(batch) / count,
            self.squared_deviations + within + between,
        )


def scaled_scores(scores: Tensor, mask: Tensor, moments: RunningMoments, *, centre: bool) -> Tensor:
    """Divide (rows, tokens) scores by the running std of row totals, unless that is negligible.

    `centre` subtracts the running mean, except from the very first score, which would become 0.
    """
    if centre and moments.count > 1:
        scores = scores - on_last_token(scores.new_full((len(scores),), moments.mean), mask)
    has_spread = moments.std > _NEGLIGIBLE_SPREAD * abs(moments.mean)
    return scores / moments.std if has_spread else scores
