"""Scores rollouts on all ranks, and picks out what the engine trains on."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import chain

from ppotune import interrupts
from ppotune.distributed.comm import Comm
from ppotune.errors import InputError, Notices
from ppotune.rollouts import Rollout, Score
from ppotune.run.components import RunComponents
from ppotune.run.history import History
from ppotune.run.settings import RunSettings
from ppotune.types import Trajectory

_MOST_UNSCORED_ITERATIONS = 20

Waiting = Callable[[], AbstractContextManager[None]]
"""Gives a context that every rank enters for as long as its rewards run."""


def compute_rewards(
    parts: RunComponents,
    comm: Comm,
    rollouts: Sequence[Rollout],
    global_step: int,
    *,
    is_training: bool,
    waiting: Waiting = nullcontext,
) -> list[Rollout]:
    """Each rank scores its share, or the main rank scores everything. All ranks get all scores."""
    own = rollouts if parts.settings.reward_on_main else rollouts[comm.local_slice(len(rollouts))]
    context = parts.reward_context(global_step, is_training=is_training)

    def own_scores() -> list[Score]:
        with waiting(), interrupts.allowed():
            return parts.reward(own, context) if parts.reward and own else []

    if teacher := parts.teacher:
        share = [each.trajectory for each in rollouts[comm.local_slice(len(rollouts))]]
        logprobs = chain(*comm.on_each_rank("the teacher", lambda: teacher.logprobs(share)))
        rollouts = [teacher.added_to(*pair) for pair in zip(rollouts, logprobs, strict=True)]
        if teacher.is_the_reward:
            return rollouts
    scores = chain(*comm.on_each_rank("the reward", own_scores))
    return [replace(each, score=score) for each, score in zip(rollouts, scores, strict=True)]


def trainable_groups(rollouts: Sequence[Rollout], settings: RunSettings) -> list[list[Rollout]]:
    """Group by prompt. Responses are masked if unscored, or cut off under `mask_unfinished`."""

    def masked(each: Rollout) -> Rollout:
        is_cut_off = settings.mask_unfinished and not each.finished
        return each.untrained() if is_cut_off or math.isnan(each.reward) else each

    size = settings.group_size
    return [list(map(masked, rollouts[at : at + size])) for at in range(0, len(rollouts), size)]


def has_no_signal(group: Sequence[Rollout]) -> bool:
    return len({each.reward for each in group if each.trained_tokens}) < 2


def warn_if_untrainable(rollouts: Sequence[Rollout], history: History, notices: Notices) -> None:
    """Warn if nothing can train. Raise once all rewards have given None for many iterations."""
    if all(math.isnan(each.reward) for each in rollouts):
        recent = history.series("reward")[-_MOST_UNSCORED_ITERATIONS:]
        if sum(map(math.isnan, recent)) == _MOST_UNSCORED_ITERATIONS:
            raise InputError(
                f"Every reward has given None for all samples of over {len(recent)} iterations in "
                "a row, so there is nothing to learn from. Check the rewards and their columns."
            )
        notices.warn(
            "unscored", "Every reward gave None for a whole batch. Such an iteration has no update."
        )
    elif not any(each.trained_tokens for each in rollouts):
        notices.warn(
            "unfinished",
            "Every response of an iteration was cut off, so mask_unfinished left it without an "
            "update. Raise max_new_tokens.",
        )


def local_rows(
    parts: RunComponents, comm: Comm, rollouts: Sequence[Rollout]
) -> tuple[list[Trajectory], list[list[float]], list[Hashable]]:
    """This rank's trajectories, scores and groups, as `Engine.step` takes them."""
    given = {row: x for row, each in enumerate(rollouts) if (x := each.score.by_token) is not None}
    scores = dict(zip(given, parts.transform_scores(list(given.values())), strict=True))
    own = range(len(rollouts))[comm.local_slice(len(rollouts))]
    return (
        [rollouts[row].trajectory for row in own],
        # A row without a score is masked, so its zero is never read.
        [scores[row].tolist() if row in scores else [0.0] for row in own],
        # Group by index, since rows with equal prompts may differ in columns that a reward reads.
        [row // parts.settings.group_size for row in own],
    )
