"""Chooses what an iteration trains on: by scores, `dynamic_sampling` and `mask_unfinished`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ppotune.rewards.combined import RewardOutput
from ppotune.rollouts import Batch, Sample
from ppotune.run.settings import RunSettings

Judged = tuple[Batch, RewardOutput]


@dataclass(frozen=True)
class Selection:
    """The same on all ranks."""

    batch: Batch
    rewards: RewardOutput
    unfiltered: Judged
    """As it was drawn. Only its rewards are a fair sample of the policy's."""
    replaced_groups: int

    @property
    def has_trained_token(self) -> bool:
        return any(any(sample.trajectory.trained) for sample in self.batch.samples)


def select(collect: Callable[[int, int], Judged], size: int, settings: RunSettings) -> Selection:
    """`size` groups. `collect(start, count)` samples and judges some of the prompts to come."""
    first, replaced = collect(0, size), 0
    batch, rewards = _masked(first, settings)
    for _ in range(settings.dynamic_sampling_rounds if settings.dynamic_sampling else 0):
        groups = np.arange(len(batch.samples)).reshape(size, settings.group_size)
        totals = rewards.totals
        is_equal = [_are_equal(batch, totals, rows.tolist()) for rows in groups]
        if not any(is_equal):
            break
        more, their_rewards = _masked(collect(size + replaced, sum(is_equal)), settings)
        replaced += sum(is_equal)
        groups[is_equal] = groups.size + np.arange(len(more.samples)).reshape(-1, groups.shape[1])
        samples, rows = [*batch.samples, *more.samples], groups.ravel().tolist()
        batch = replace(batch, samples=[samples[row] for row in rows])
        rewards = RewardOutput.joined([rewards, their_rewards]).of_rows(rows)
    return Selection(batch, rewards, first, replaced)


def _are_equal(batch: Batch, totals: list[float], rows: list[int]) -> bool:
    return len({totals[row] for row in rows if any(batch.samples[row].trajectory.trained)}) < 2


def _masked(judged: Judged, settings: RunSettings) -> Judged:
    """A row without a trained token is left out of its group too."""

    def masked(sample: Sample, total: float) -> Sample:
        if not math.isnan(total) and (sample.finished or not settings.mask_unfinished):
            return sample
        nothing = (False,) * len(sample.trajectory.response)
        return replace(sample, trajectory=replace(sample.trajectory, loss_mask=nothing))

    batch, rewards = judged
    return replace(batch, samples=list(map(masked, batch.samples, rewards.totals))), rewards
