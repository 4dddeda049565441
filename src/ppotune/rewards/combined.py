"""Rewards: functions and classifiers, their weighted sum, and the checks on what they return."""

import math
import reprlib
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ppotune.envs.environments import Environment
from ppotune.errors import InputError, Notices, warn
from ppotune.rewards.functions import CallLog, UserFunction
from ppotune.rewards.reward_model import RewardModel
from ppotune.rollouts import Batch, Sample
from ppotune.training.inputs import checked_score
from ppotune.user_code.loading import described, load_function, names_function
from ppotune.user_code.retries import call_with_retries
from ppotune.validation import FINITE

Scores = np.ndarray[Any, Any]
"""A sample's score at each of its response's tokens."""


@dataclass(frozen=True)
class RewardSettings:
    """The settings that rewards read. `ppotune train --help` describes them."""

    reward: Sequence[str]
    reward_weights: Sequence[float]
    reward_model: str | None
    reward_label: str | None
    reward_form: str
    reward_batch_size: int
    reward_truncation_side: str
    reward_retries: int
    reward_timeout: float | None
    unfinished_penalty: float
    keep_special_tokens: bool
    trust_remote_code: bool

    @classmethod
    def of(cls, settings: object) -> "RewardSettings":
        return cls(**{each.name: getattr(settings, each.name) for each in fields(cls)})


@dataclass(frozen=True)
class RewardOutput:
    scores: list[Scores]
    parts: dict[str, list[float]]
    """Each reward's own totals, before weighting. NaN where it does not apply."""
    metrics: dict[str, list[float]] = field(default_factory=dict)
    """All that the rewards gave to `log_metric`."""
    extras: dict[int, dict[str, Any]] = field(default_factory=dict)
    """What they gave to `log_extra`, by row."""

    @classmethod
    def joined(cls, some: list["RewardOutput"]) -> "RewardOutput":
        whole = cls([], {})
        for each in some:
            whole.extras.update({len(whole.scores) + row: x for row, x in each.extras.items()})
            whole.scores.extend(each.scores)
            _extend(whole.parts, each.parts)
            _extend(whole.metrics, each.metrics)
        return whole

    def of_rows(self, rows: Sequence[int]) -> "RewardOutput":
        parts = {name: [totals[row] for row in rows] for name, totals in self.parts.items()}
        extras = {new: self.extras[old] for new, old in enumerate(rows) if old in self.extras}
        return RewardOutput([self.scores[row] for row in rows], parts, self.metrics, extras)

    @property
    def totals(self) -> list[float]:
        """NaN for a sample to which no reward applies."""
        rows = zip(self.scores, *self.parts.values(), strict=True)
        return [
            math.nan if own and all(map(math.isnan, own)) else float(scores.sum())
            for scores, *own in rows
        ]

    @property
    def scored_rows(self) -> list[int]:
        return [row for row, total in enumerate(self.totals) if not math.isnan(total)]


def _extend(lists: dict[str, list[float]], more: dict[str, list[float]]) -> None:
    for name, values in more.items():
        lists.setdefault(name, []).extend(values)


@dataclass(frozen=True)
class _Part:
    name: str
    judge: Callable[..., Any]
    weight: float
    source: Any
    """The reward as it was given."""


@dataclass(frozen=True)
class Reward:
    parts: list[_Part]
    unfinished_penalty: float
    retries: int = 0
    timeout: float | None = None
    notices: Notices = field(default_factory=Notices)

    @classmethod
    def build(
        cls,
        given: Any,
        settings: RewardSettings,
        columns: Collection[str],
        caller: type[UserFunction] = UserFunction,
        environment: Environment | None = None,
    ) -> "Reward":
        """From the `reward` argument of `train`, and the rewards that the settings name."""
        entries = _entries(given) + [(None, source, 1.0) for source in settings.reward]
        if settings.reward_model is not None:
            entries.insert(0, (None, settings.reward_model, 1.0))
        if not entries and not (environment and environment.gives_rewards):
            raise InputError(
                "A reward is missing. Give --reward FILE.py:FUNCTION or --reward-model."
            )
        weights = settings.reward_weights or [1.0] * len(entries)
        if len(weights) != len(entries):
            raise InputError(
                f"reward_weights has {len(weights)} entries. Give {len(entries)}, one a reward."
            )
        # Every function is checked before any classifier loads.
        resolved = [_resolve(source, settings, columns, caller) for _, source, _ in entries]
        parts: list[_Part] = []

        def unique(name: str) -> str:
            is_taken = any(part.name == name for part in parts)
            return unique(f"{name}_{len(parts) + 1}") if is_taken else name

        for (name, source, weight), factor, found in zip(entries, weights, resolved, strict=True):
            own_name, judge = found or ("model", _classifier(source, settings).judge)
            parts.append(_Part(unique(name or own_name), judge, weight * factor, source))
        if environment and environment.gives_rewards:
            name = unique(environment.name)
            parts.append(_Part(name, _environment_scores, 1.0, environment.factory))
        if settings.keep_special_tokens and not any(isinstance(p.judge, caller) for p in parts):
            warn("keep_special_tokens has no effect on a reward model, which reads plain text.")
        limits = settings.reward_retries, settings.reward_timeout
        return cls(parts, settings.unfinished_penalty, *limits)

    def __call__(self, batch: Batch) -> RewardOutput:
        logs: dict[str, CallLog] = {}

        def attempt(part: _Part) -> Any:
            # What a failed attempt has logged does not count.
            logs[part.name] = log = CallLog()
            is_function = isinstance(part.judge, UserFunction)
            return part.judge(batch, log) if is_function else part.judge(batch)

        calls = {f"The reward {part.name}": partial(attempt, part) for part in self.parts}
        results = _results(calls, batch, self.retries, self.timeout)
        output = RewardOutput([np.zeros(len(sample.response_ids)) for sample in batch.samples], {})
        for part, result in zip(self.parts, results, strict=True):
            own = self._scores(part, result, batch)
            output.parts[part.name] = [math.nan if x is None else float(x.sum()) for x in own]
            for total, each in zip(output.scores, own, strict=True):
                total += 0 if each is None else part.weight * each
            self._add_log(output, part.name, logs[part.name])
        for sample, total in zip(batch.samples, output.scores, strict=True):
            total[-1] -= 0 if sample.finished else self.unfinished_penalty
        return output

    def _add_log(self, output: RewardOutput, name: str, log: CallLog) -> None:
        _extend(output.metrics, log.metrics)
        for column, values in log.extras.items():
            if len(values) != len(output.scores):
                self.notices.warn(
                    f"{name}/{column}",
                    f"The reward {name} gave log_extra {len(values)} values of {column} for "
                    f"{len(output.scores)} samples, so they are not logged. Give one for each.",
                )
                continue
            for row, value in enumerate(values):
                extras = output.extras.setdefault(row, {})
                extras[f"{name}/{column}" if column in extras else column] = value

    def _scores(self, part: _Part, result: Any, batch: Batch) -> list[Scores | None]:
        is_list = isinstance(result, Iterable) and not isinstance(result, str | Mapping)
        listed = list(result) if is_list and getattr(result, "ndim", None) != 0 else None
        if listed is None or len(listed) != len(batch.samples):
            found = reprlib.repr(result) if listed is None else f"{len(listed)} scores"
            raise InputError(
                f"The reward {part.name} returned {found} for {len(batch.samples)} samples, the "
                f"first being {_quoted(batch.samples[0])}. Return a list with a score for each."
            )
        return [self._by_token(part, *pair) for pair in zip(listed, batch.samples, strict=True)]

    def _by_token(self, part: _Part, score: Any, sample: Sample) -> Scores | None:
        if score is None:
            return None
        numbers = checked_score(score, f"The reward {part.name}'s score for {_quoted(sample)}")
        scores = np.zeros(len(sample.response_ids))
        if len(numbers) == 1:
            scores[-1] = numbers[0]
            return scores
        if len(numbers) != len(scores):
            self.notices.warn(
                "token count",
                f"The reward {part.name} gave {len(numbers)} scores for a response of "
                f"{len(scores)} tokens. They are laid on from the first, and any excess goes to "
                "the last. For an exact fit, score the argument output_ids.",
            )
        np.add.at(scores, np.arange(len(numbers)).clip(max=len(scores) - 1), numbers)
        return scores


def _environment_scores(batch: Batch) -> list[Sequence[float]]:
    return [sample.environment_scores for sample in batch.samples]


def guarded(name: str, judge: Callable[[Batch], Any], batch: Batch) -> Any:
    """Call a user's function once, and explain its failure."""
    return _results({name: partial(judge, batch)}, batch, 0, None)[0]


def _results(
    calls: Mapping[str, Callable[[], Any]], batch: Batch, retries: int, timeout: float | None
) -> list[Any]:
    outcomes = call_with_retries(calls, retries, timeout)
    for name, outcome in outcomes.items():
        if isinstance(outcome, Exception):
            attempts = f" That was the last of {retries + 1} attempts (see reward_retries)."
            raise InputError(
                f"{name} raised {described(outcome)} on {_culprit(outcome, batch)}."
                + (attempts if retries else "")
            ) from outcome
    return list(outcomes.values())


def _culprit(failure: Exception, batch: Batch) -> str:
    """Read off the failed call's variables, since a call for each sample may cost money."""
    for frame, _ in reversed(list(traceback.walk_tb(failure.__traceback__))):
        # Python shares the shortest strings, so their identity tells nothing.
        held = {id(x) for x in frame.f_locals.values() if isinstance(x, str) and len(x) > 1}
        samples = {_quoted(each) for each in batch.samples if id(each.response) in held}
        prompts = {f"the prompt {s.prompt[-300:]!r}" for s in batch.samples if id(s.prompt) in held}
        if len(found := samples or prompts) == 1:
            return f"{found.pop()}, going by its variables"
    return f"a batch of {len(batch.samples)} samples, the first being {_quoted(batch.samples[0])}"


def _quoted(sample: Sample) -> str:
    return f"the prompt {sample.prompt[-300:]!r} with the response {sample.response[:300]!r}"


def _entries(given: Any) -> list[tuple[str | None, Any, float]]:
    """Names, rewards and weights from a reward, a pair with a weight, or a list or dict of them."""
    if given is None:
        return []
    if isinstance(given, Mapping):
        return [(str(name), *_weighted(entry)) for name, entry in given.items()]
    is_several = isinstance(given, list | tuple) and not _is_pair(given)
    return [(None, *_weighted(entry)) for entry in (given if is_several else [given])]


def _is_pair(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[1], int | float)


def _weighted(entry: Any) -> tuple[Any, float]:
    source, weight = entry if _is_pair(entry) else (entry, 1.0)
    FINITE.enforce("A reward's weight", weight)
    return source, weight


def _classifier(name: str | Path, settings: RewardSettings) -> RewardModel:
    return RewardModel(
        name,
        settings.reward_label,
        form=settings.reward_form,
        batch_size=settings.reward_batch_size,
        truncation_side=settings.reward_truncation_side,
        trust_remote_code=settings.trust_remote_code,
    )


def _resolve(
    source: Any, settings: RewardSettings, columns: Collection[str], caller: type[UserFunction]
) -> tuple[str, Callable[..., Any]] | None:
    """A reward's name and judge, or None for a classifier that is yet to be loaded."""
    if isinstance(source, str) and (names_function(source) or source in settings.reward):
        source = load_function(source)
    if isinstance(source, str | Path):
        return None
    if isinstance(source, RewardModel):
        return "model", source.judge
    if hasattr(source, "config") and hasattr(source, "forward"):
        raise InputError("Give a loaded reward model as RewardModel(model, tokenizer=tokenizer).")
    if not callable(source):
        raise InputError(
            f"A reward is a function, a model's name or a RewardModel, not {source!r}."
        )
    name = getattr(source, "__name__", type(source).__name__).strip("<>")
    return name, caller(source, f"The reward {name}", columns, settings.keep_special_tokens)
