"""Judges the policy on held-out prompts."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ppotune import interrupts
from ppotune.core import set_seed
from ppotune.data.prompt_set import PromptSet
from ppotune.errors import InputError
from ppotune.rewards.combined import RewardOutput, guarded
from ppotune.rewards.functions import CallLog
from ppotune.rollouts import Batch, Sample
from ppotune.run.components import RunComponents
from ppotune.run.evaluation.estimates import by_prompt, reward_interval
from ppotune.run.logs import Record
from ppotune.run.records import reward_metrics
from ppotune.run.worker import RolloutWorker
from ppotune.training.state import random_states, set_random_states


def evaluate(
    plan: RunComponents,
    collector: RolloutWorker,
    prompts: PromptSet,
    position: int = 0,
    parts: Iterable[range] | None = None,
) -> tuple[Record, Batch, RewardOutput]:
    """Each evaluation uses the same random numbers, and training's stay put.

    Args:
        parts: The prompts to sample and judge at a time. By default all at once.
    """
    size, columns = plan.settings.eval_samples_per_prompt, prompts.columns | plan.prompts.columns
    samples: list[Sample] = []
    outputs = []
    with own_random_states():
        set_seed(collector.comm.own_seed(plan.settings.seed))
        for part in parts or [range(len(prompts))]:
            rows = [prompts[index] for index in part for _ in range(size)]
            batch = collector.sample(rows, columns, is_training=False)
            batch = replace(batch, position=position, length=plan.settings.length)
            outputs.append(collector.judge(batch))
            samples += batch.samples
        batch, rewards = replace(batch, samples=samples), RewardOutput.joined(outputs)
        metrics = collector.comm.on_main("metric_fn", lambda: _metrics(plan, batch))
    low, high = reward_interval(by_prompt(rewards.totals, size))
    interval = {"reward_low": low, "reward_high": high}
    return reward_metrics(batch, rewards) | interval | metrics, batch, rewards


@contextmanager
def own_random_states() -> Iterator[None]:
    states = random_states()
    try:
        yield
    finally:
        set_random_states(states)


def _metrics(plan: RunComponents, batch: Batch) -> Record:
    if (function := plan.metric_fn) is None:
        return {}
    log = CallLog()
    with interrupts.allowed():
        result = guarded("metric_fn", partial(function, log=log), batch)
    if log.extras:
        raise InputError("metric_fn called log_extra, which is for rewards. Call it in one.")
    if not isinstance(result, Mapping):
        raise InputError(f"metric_fn returned a {type(result).__name__}. Return {{name: values}}.")
    found = {**log.metrics, **result}
    return {f"metrics/{name}": _mean(name, values) for name, values in found.items()}


def _mean(name: str, values: Any) -> float:
    try:
        return torch.as_tensor(values, dtype=torch.float64).mean().item()
    except (TypeError, ValueError, RuntimeError) as failure:
        raise InputError(f"metric_fn's {name!r} is not numbers: {failure}") from failure
