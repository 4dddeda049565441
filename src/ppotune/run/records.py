"""Turns judged samples into the records of a run's logs."""

import math
from collections.abc import Iterable, Mapping
from statistics import fmean, pstdev
from typing import Any

from ppotune.rewards.combined import RewardOutput
from ppotune.rollouts import Batch
from ppotune.run.logs import Record


def reward_metrics(batch: Batch, rewards: RewardOutput) -> Record:
    """A mean is over the samples to which its reward applies."""
    totals = [total for total in rewards.totals if not math.isnan(total)]
    return {
        "reward": _known_mean(totals),
        "reward_std": pstdev(totals) if totals else math.nan,
        **{f"reward/{name}": _known_mean(scores) for name, scores in rewards.parts.items()},
        **{f"metrics/{name}": _known_mean(values) for name, values in rewards.metrics.items()},
        "unscored": len(batch.samples) - len(totals),
        "reply_tokens": batch.mean_trained_tokens,
        "unfinished": fmean(not sample.finished for sample in batch.samples),
        **batch.episode_metrics(),
    }


def text_records(batch: Batch, rewards: RewardOutput) -> list[Record]:
    return [
        {
            "stage": "train" if batch.is_training else "eval",
            "prompt": sample.prompt,
            "reply": sample.response,
            "reward": total,
            "rewards": as_json({name: scores[row] for name, scores in rewards.parts.items()}),
            "finish_reason": "stop" if sample.finished else "length",
            "columns": as_json(sample.source.columns),
        }
        | ({} if sample.messages is None else {"messages": sample.messages})
        | ({"extra": as_json(rewards.extras[row])} if row in rewards.extras else {})
        for row, (sample, total) in enumerate(zip(batch.samples, rewards.totals, strict=True))
    ]


def _known_mean(values: Iterable[float]) -> float:
    return fmean([value for value in values if not math.isnan(value)] or [math.nan])


def as_json(value: Any) -> Any:
    """A cell may hold anything. What JSON has no form for becomes text, and NaN null."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {as_json(str(key)): as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if value is None or isinstance(value, int | float):
        return None if isinstance(value, float) and not math.isfinite(value) else value
    return str(value).encode(errors="backslashreplace").decode()
