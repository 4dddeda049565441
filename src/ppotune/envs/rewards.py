"""Rewards: functions and classifiers, their weighted sum, and the checks on what they return."""

import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from ppotune.envs.functions import UserFunction
from ppotune.envs.reward_model import RewardModel
from ppotune.envs.samples import Batch, Sample
from ppotune.envs.user_code import described, load_function, names_function
from ppotune.errors import InputError, Notices, warn
from ppotune.rules import FINITE
from ppotune.training.inputs import checked_score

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
    """Each reward's own totals, before weighting."""

    @classmethod
    def joined(cls, some: list["RewardOutput"]) -> "RewardOutput":
        parts = {name: [x for each in some for x in each.parts[name]] for name in some[0].parts}
        return cls([scores for each in some for scores in each.scores], parts)

    def of_rows(self, rows: Sequence[int]) -> "RewardOutput":
        parts = {name: [totals[row] for row in rows] for name, totals in self.parts.items()}
        return replace(self, scores=[self.scores[row] for row in rows], parts=parts)

    @property
    def totals(self) -> list[float]:
        return [float(scores.sum()) for scores in self.scores]


@dataclass(frozen=True)
class _Part:
    name: str
    judge: Callable[[Batch], Any]
    weight: float
    source: Any
    """The reward as it was given."""


@dataclass(frozen=True)
class Reward:
    parts: list[_Part]
    unfinished_penalty: float
    notices: Notices = field(default_factory=Notices)

    @classmethod
    def build(
        cls,
        given: Any,
        settings: RewardSettings,
        columns: Collection[str],
        caller: type[UserFunction] = UserFunction,
    ) -> "Reward":
        """From the `reward` argument of `train`, and the rewards that the settings name."""
        entries = _entries(given) + [(None, source, 1.0) for source in settings.reward]
        if settings.reward_model is not None:
            entries.insert(0, (None, settings.reward_model, 1.0))
        if not entries:
            raise InputError(
                "A reward is missing. Give --reward FILE.py:FUNCTION or --reward-model."
            )
        weights = settings.reward_weights or [1.0] * len(entries)
        if len(weights) != len(entries):
            raise InputError(
                f"reward_weights has {len(weights)} entries. Give {len(entries)}, one a reward."
            )
        parts: list[_Part] = []
        for (name, source, weight), factor in zip(entries, weights, strict=True):
            own_name, judge = _resolve(source, settings, columns, caller)
            name = name or own_name
            if any(part.name == name for part in parts):
                name = f"{name}_{len(parts) + 1}"
            parts.append(_Part(name, judge, weight * factor, source))
        if settings.keep_special_tokens and not any(isinstance(p.judge, caller) for p in parts):
            warn("keep_special_tokens has no effect on a reward model, which reads plain text.")
        return cls(parts, settings.unfinished_penalty)

    def __call__(self, batch: Batch) -> RewardOutput:
        scores = [np.zeros(len(sample.response_ids)) for sample in batch.samples]
        totals = {}
        for part in self.parts:
            own = self._scores(part, batch)
            totals[part.name] = [float(each.sum()) for each in own]
            scores = [total + part.weight * each for total, each in zip(scores, own, strict=True)]
        for sample, total in zip(batch.samples, scores, strict=True):
            total[-1] -= 0 if sample.finished else self.unfinished_penalty
        return RewardOutput(scores, totals)

    def _scores(self, part: _Part, batch: Batch) -> list[Scores]:
        result = guarded(f"The reward {part.name}", part.judge, batch)
        is_list = isinstance(result, Iterable) and not isinstance(result, str | Mapping)
        listed = list(result) if is_list and getattr(result, "ndim", None) != 0 else None
        if listed is None or len(listed) != len(batch.samples):
            found = reprlib.repr(result) if listed is None else f"{len(listed)} scores"
            raise InputError(
                f"The reward {part.name} returned {found} for {len(batch.samples)} samples, the "
                f"first being {_quoted(batch.samples[0])}. Return a list with a score for each."
            )
        return [self._by_token(part, *pair) for pair in zip(listed, batch.samples, strict=True)]

    def _by_token(self, part: _Part, score: Any, sample: Sample) -> Scores:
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


def guarded(name: str, judge: Callable[[Batch], Any], batch: Batch) -> Any:
    """Call a user's function. If it raises, look for the sample that makes it."""
    try:
        return judge(batch)
    except Exception as failure:
        alone = (replace(batch, samples=[sample]) for sample in batch.samples)
        culprit = next((one for one in alone if _fails_alike(judge, one, failure)), None)
        where = _quoted(culprit.samples[0]) if culprit else "the batch, though on no sample alone"
        raise InputError(f"{name} raised {described(failure)} on {where}.") from failure


def _fails_alike(judge: Callable[[Batch], Any], batch: Batch, failure: Exception) -> bool:
    try:
        judge(batch)
    except Exception as other:
        return type(other) is type(failure)
    return False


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


def _resolve(
    source: Any, settings: RewardSettings, columns: Collection[str], caller: type[UserFunction]
) -> tuple[str, Callable[[Batch], Any]]:
    if isinstance(source, str) and (names_function(source) or source in settings.reward):
        source = load_function(source)
    if isinstance(source, str | Path):
        source = RewardModel(
            source,
            settings.reward_label,
            form=settings.reward_form,
            batch_size=settings.reward_batch_size,
            truncation_side=settings.reward_truncation_side,
            trust_remote_code=settings.trust_remote_code,
        )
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
