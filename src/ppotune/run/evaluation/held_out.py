"""Evaluates the policy on held-out prompts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppotune import interrupts
from ppotune.core import set_seed
from ppotune.data.prompt_set import PromptSet
from ppotune.data.rows import Prompt
from ppotune.errors import InputError
from ppotune.rewards.combined import call_or_explain
from ppotune.rewards.functions import CallLog
from ppotune.rollouts import Rollout
from ppotune.run.components import RunComponents
from ppotune.run.estimates import by_prompt, reward_interval
from ppotune.run.logs import Record
from ppotune.run.records import reward_metrics
from ppotune.run.scoring import Waiting, compute_rewards
from ppotune.run.worker import RolloutWorker
from ppotune.training.state import random_states, set_random_states


class Evaluation(NamedTuple):
    metrics: Record
    rollouts: list[Rollout]
    keys: list[int]
    """For each rollout, a number that all responses to the same prompt share."""
    by_sample: dict[str, list[float]]
    """Those of `metric_fn`'s metrics that have a value for each rollout."""


def evaluate(
    parts: RunComponents,
    worker: RolloutWorker,
    prompts: PromptSet,
    global_step: int = 0,
    chunks: Iterable[range] | None = None,
    waiting: Waiting = nullcontext,
    seed: int | None = None,
) -> Evaluation:
    """Each evaluation uses the same random numbers, and leaves those of training as they were.

    Args:
        chunks: The prompts to sample and score at a time. By default all at once.
        seed: Of the random numbers. By default the run's.
    """
    size, comm, rollouts = parts.settings.eval_samples_per_prompt, worker.comm, list[Rollout]()
    with own_random_states():
        worker.sync()
        set_seed(comm.rank_seed(parts.settings.seed if seed is None else seed))
        for chunk in chunks or [range(len(prompts))]:
            rows = _rows(prompts, chunk, size)
            drawn = worker.result(worker.submit(rows, is_training=False))
            rollouts += compute_rewards(
                parts, comm, drawn, global_step, is_training=False, waiting=waiting
            )
        found = comm.on_main("metric_fn", lambda: _metrics(parts, rollouts, global_step))
    keys = prompts.keys.repeat(size).tolist()
    if parts.environments and len({*keys}) == 1:
        # All rows are alike, so the environment has drawn a task for each episode.
        keys = list(range(len(keys)))
    low, high = reward_interval(by_prompt([each.reward for each in rollouts], keys))
    metrics = reward_metrics(rollouts) | {"reward_low": low, "reward_high": high}
    metrics |= {name: values.mean().item() for name, values in found.items()}
    by_sample = {name: x.tolist() for name, x in found.items() if x.shape == (len(rollouts),)}
    return Evaluation(metrics, rollouts, keys, by_sample)


def score_again(
    parts: RunComponents,
    worker: RolloutWorker,
    prompts: PromptSet,
    global_step: int,
    turns: Sequence[list[list[int]]],
) -> float:
    """The reward that the responses of an earlier evaluation earn now."""
    size, comm = parts.settings.eval_samples_per_prompt, worker.comm
    with own_random_states():
        set_seed(comm.rank_seed(parts.settings.seed))
        rollouts = worker.replay(_rows(prompts, range(len(prompts)), size), turns)
        rollouts = compute_rewards(parts, comm, rollouts, global_step, is_training=False)
    return float(reward_metrics(rollouts)["reward"])


def _rows(prompts: PromptSet, places: range, size: int) -> list[Prompt]:
    """Each prompt `size` times. It is read once, with any images."""
    return [row for place in places for row in [prompts[place]] * size]


@contextmanager
def own_random_states() -> Iterator[None]:
    states = random_states()
    try:
        yield
    finally:
        set_random_states(states)


def _metrics(
    parts: RunComponents, rollouts: Sequence[Rollout], global_step: int
) -> dict[str, Tensor]:
    if (function := parts.metric_fn) is None:
        return {}
    log, context = CallLog(), parts.reward_context(global_step, is_training=False)
    with interrupts.allowed():
        (result,) = call_or_explain(
            {"metric_fn": partial(function, rollouts, context, log)}, rollouts
        )
    if log.extras:
        raise InputError("metric_fn called log_extra, which is for rewards. Call it in one.")
    if not isinstance(result, Mapping):
        raise InputError(f"metric_fn returned a {type(result).__name__}. Return {{name: values}}.")
    found = {**log.metrics, **result}
    return {f"metrics/{name}": _numbers(name, values) for name, values in found.items()}


def _numbers(name: str, values: Any) -> Tensor:
    try:
        return torch.as_tensor(values, dtype=torch.float64).cpu()
    except (TypeError, ValueError, RuntimeError) as failure:
        raise InputError(f"metric_fn's {name!r} is not numbers: {failure}") from failure
