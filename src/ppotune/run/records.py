"""Turns scored rollouts into the records of a run's logs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from statistics import fmean, pstdev
from typing import Any

from PIL import Image

from ppotune.data.images import image_key, images_in, thumbnail
from ppotune.data.rows import Prompt
from ppotune.rollouts import Rollout, mean_trained_tokens, scores_by_reward
from ppotune.run.logs import Record


def reward_metrics(rollouts: Sequence[Rollout]) -> Record:
    """A reward's mean is over the rollouts to which it applies."""
    totals = [each.reward for each in rollouts if not math.isnan(each.reward)]
    logged: dict[str, list[float]] = {}
    for each in rollouts:
        for name, values in each.score.metrics.items():
            logged.setdefault(name, []).extend(values)
    return {
        "reward": _known_mean(totals),
        "reward_std": pstdev(totals) if totals else math.nan,
        **{f"reward/{name}": _known_mean(x) for name, x in scores_by_reward(rollouts).items()},
        **{f"metrics/{name}": _known_mean(values) for name, values in logged.items()},
        "unscored": len(rollouts) - len(totals),
        "reply_tokens": mean_trained_tokens(rollouts),
        "unfinished": fmean(not each.finished for each in rollouts),
        **episode_metrics(rollouts),
        **_teacher_metrics(rollouts),
    }


def _teacher_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    if rollouts[0].trajectory.teacher_logprobs is None:
        return {}
    return {"teacher_kl": fmean(each.trajectory.kl_to_teacher().sum().item() for each in rollouts)}


def episode_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Empty unless the rollouts are episodes."""
    if rollouts[0].messages is None:
        return {}
    said = [message for each in rollouts for message in each.messages or ()]
    totals = {
        "episode/turns": sum(message["role"] == "assistant" for message in said),
        "episode/tool_calls": sum(len(message.get("tool_calls") or ()) for message in said),
        "episode/tool_errors": sum(each.tool_errors for each in rollouts),
    }
    return {name: total / len(rollouts) for name, total in totals.items()}


def sample_records(rollouts: Sequence[Rollout]) -> list[Record]:
    """Each rollout's line in samples.jsonl. A group shares the slow work on its row's images."""
    records = []
    for _, group in groupby(rollouts, lambda each: (id(each.row.content), id(each.row.columns))):
        first, *others = group
        row = _row_record(first.row)
        records += [_sample_record(each, row) for each in (first, *others)]
    return records


def _row_record(row: Prompt) -> Record:
    record = {"columns": as_json(row.columns)}
    if not isinstance(row.content, str):
        record["prompt_messages"] = as_json(row.content)
    if images := images_in(row.content):
        record["thumbnails"] = list(map(thumbnail, images))
    return record


def _sample_record(rollout: Rollout, row: Record) -> Record:
    record = {
        "prompt": rollout.prompt,
        "reply": rollout.response,
        "reward": rollout.reward,
        "rewards": as_json(rollout.score.by_reward),
        "finish_reason": "stop" if rollout.finished else "length",
        **row,
    }
    if rollout.messages is not None:
        record["messages"] = rollout.messages
    if rollout.score.extras:
        record["extra"] = as_json(rollout.score.extras)
    return record


def _known_mean(values: Iterable[float]) -> float:
    # Not fmean, which raises where inf meets -inf.
    known = [value for value in values if not math.isnan(value)] or [math.nan]
    return fmean(known) if math.isfinite(sum(known)) else sum(known)


def as_json(value: Any) -> Any:
    """Make any value fit for JSON. Unknown types become text, and NaN becomes null."""
    if isinstance(value, Image.Image):
        return f"image {image_key(value)}"
    if isinstance(value, bytes):
        return f"{len(value)} bytes"
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {as_json(str(key)): as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if value is None or isinstance(value, int | float):
        return None if isinstance(value, float) and not math.isfinite(value) else value
    return str(value).encode(errors="backslashreplace").decode()
