"""Judges the policy on held-out prompts, and turns judged samples into log records."""

from collections.abc import Mapping
from statistics import fmean, pstdev
from typing import Any

import torch

from ppotune import interrupts
from ppotune.core import set_seed
from ppotune.data.prompt_set import PromptSet
from ppotune.envs.rewards import RewardOutput, guarded
from ppotune.envs.samples import Batch
from ppotune.errors import InputError
from ppotune.run.collector import Collector
from ppotune.run.folder import Record
from ppotune.run.plan import Plan
from ppotune.training.state import random_states, set_random_states


def evaluate(plan: Plan, collector: Collector, prompts: PromptSet) -> tuple[Record, list[Record]]:
    """Metrics and texts. Each evaluation uses the same random numbers, and training's stay put."""
    states = random_states()
    try:
        set_seed(collector.comm.own_seed(plan.settings.seed))
        rows = [prompts[index] for index in range(len(prompts))]
        batch = collector.sample(rows, prompts.columns | plan.prompts.columns, is_training=False)
        rewards = collector.judge(batch)
        metrics = collector.comm.on_main("metric_fn", lambda: _metrics(plan, batch))
    finally:
        set_random_states(states)
    return reward_metrics(batch, rewards) | metrics, text_records(batch, rewards)


def reward_metrics(batch: Batch, rewards: RewardOutput) -> Record:
    return {
        "reward": fmean(rewards.totals),
        "reward_std": pstdev(rewards.totals),
        **{f"reward/{name}": fmean(scores) for name, scores in rewards.parts.items()},
        "reply_tokens": fmean(sum(sample.trajectory.trained) for sample in batch.samples),
        "unfinished": fmean(not sample.finished for sample in batch.samples),
        **batch.episode_metrics(),
    }


def text_records(batch: Batch, rewards: RewardOutput) -> list[Record]:
    stage = "train" if batch.is_training else "eval"
    return [
        {"stage": stage, "prompt": sample.prompt, "reply": sample.response, "reward": reward}
        | ({} if sample.messages is None else {"messages": sample.messages})
        for sample, reward in zip(batch.samples, rewards.totals, strict=True)
    ]


def _metrics(plan: Plan, batch: Batch) -> Record:
    if (function := plan.metric_fn) is None:
        return {}
    with interrupts.allowed():
        result = guarded("metric_fn", function, batch)
    if not isinstance(result, Mapping):
        raise InputError(f"metric_fn returned a {type(result).__name__}. Return {{name: values}}.")
    return {f"metrics/{name}": _mean(name, values) for name, values in result.items()}


def _mean(name: str, values: Any) -> float:
    try:
        return torch.as_tensor(values, dtype=torch.float64).mean().item()
    except (TypeError, ValueError, RuntimeError) as failure:
        raise InputError(f"metric_fn's {name!r} is not numbers: {failure}") from failure
