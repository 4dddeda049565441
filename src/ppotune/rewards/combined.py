"""Rewards: functions and classifiers, their weighted sum, and the checks on what they return."""

import math
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ppotune.envs.environments import Environments
from ppotune.errors import InputError, Notices, warn
from ppotune.rewards.built_in import BuiltIn, JudgeReward, ReadyReward
from ppotune.rewards.context import RewardContext
from ppotune.rewards.functions import CallLog, UserFunction
from ppotune.rewards.judge import Judge
from ppotune.rewards.ready import (
    READY,
    JsonSchema,
    check_reward_name,
    json_schema,
    names_reward_function,
)
from ppotune.rewards.reward_model import RewardModel
from ppotune.rollouts import Rollout, Score, TokenScores
from ppotune.training.inputs import checked_score
from ppotune.user_code.loading import described, load_function
from ppotune.user_code.retries import call_with_retries
from ppotune.validation import check_value

_Scorer = Callable[[Sequence[Rollout], RewardContext, CallLog], Any]
_CLASSIFIER_DEFAULTS = {
    "reward_label": None,
    "reward_batch_size": 16,
    "reward_truncation_side": "left",
}


@dataclass(frozen=True)
class RewardConfig:
    """The settings that rewards read. `ppotune train --help` describes them."""

    reward: Sequence[str]
    answer_column: str | None
    judge_rubric: str | None
    judge_model: str | None
    judge_url: str | None = field(repr=False)
    judge_concurrency: int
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
    def of(cls, settings: object) -> "RewardConfig":
        return cls(**{each.name: getattr(settings, each.name) for each in fields(cls)})


@dataclass
class _Part:
    name: str
    score: _Scorer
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
        settings: RewardConfig,
        columns: Collection[str],
        caller: type[UserFunction] = UserFunction,
        environments: Environments | None = None,
    ) -> "Reward":
        """From the `reward` argument of `train`, and the rewards that the settings name."""
        entries = _entries(given) + [(None, source, 1.0) for source in settings.reward]
        if settings.reward_model is not None:
            entries.insert(0, (None, settings.reward_model, 1.0))
        if settings.judge_rubric is not None:
            options = str(settings.judge_model), settings.judge_url, settings.judge_concurrency
            entries.append((None, Judge(settings.judge_rubric, *options), 1.0))
        paying = {each.name: each for each in environments or () if each.gives_rewards}
        if not entries and not paying:
            raise InputError(
                "A reward is missing. Give --reward FILE.py:FUNCTION, --reward-model, "
                f"--judge-rubric, or --reward with one of {', '.join(READY)}. A function that "
                "was passed in Python is not saved with its run."
            )
        weights = settings.reward_weights or [1.0] * len(entries)
        if len(weights) != len(entries):
            raise InputError(
                f"reward_weights has {len(weights)} entries. Give {len(entries)}, one a reward."
            )
        # Every function is checked before any classifier loads.
        resolved = [_resolve(source, settings, columns, caller) for _, source, _ in entries]
        functions = [found[1] for found in resolved if found]
        reads_answers = any(isinstance(each, ReadyReward) and each.columns for each in functions)
        if settings.answer_column is not None and not reads_answers:
            raise InputError(
                f"answer_column has no effect without a ready reward ({', '.join(READY)}) that "
                "reads a column. Give one, or leave it out."
            )
        parts: list[_Part] = []

        def unique(name: str) -> str:
            is_taken = any(part.name == name for part in parts)
            return unique(f"{name}_{len(parts) + 1}") if is_taken else name

        for (name, source, weight), factor, found in zip(entries, weights, resolved, strict=True):
            own_name, score = found or ("model", _classifier(source, settings).judge)
            parts.append(_Part(unique(name or own_name), score, weight * factor, source))
        for name, each in paying.items():
            parts.append(_Part(unique(name), partial(_environment_scores, name), 1.0, each.factory))
        for name, default in _CLASSIFIER_DEFAULTS.items() if all(resolved) else ():
            if getattr(settings, name) != default:
                raise InputError(
                    f"{name} has no effect without reward_model, or a classifier's name among the "
                    "rewards. Give one, or leave it out."
                )
        if settings.keep_special_tokens and not any(isinstance(f, caller) for f in functions):
            warn(
                "keep_special_tokens has no effect on a reward model, a judge or a ready reward, "
                "which read plain text."
            )
        limits = settings.reward_retries, settings.reward_timeout
        return cls(parts, settings.unfinished_penalty, *limits)

    @property
    def functions(self) -> dict[str, UserFunction | BuiltIn]:
        """The parts that may read columns, by name."""
        return {p.name: p.score for p in self.parts if isinstance(p.score, UserFunction | BuiltIn)}

    def __call__(self, rollouts: Sequence[Rollout], context: RewardContext) -> list[Score]:
        logs: dict[str, CallLog] = {}

        def attempt(part: _Part) -> Any:
            # What a failed attempt has logged does not count.
            logs[part.name] = log = CallLog()
            return part.score(rollouts, context, log)

        calls = {f"The reward {part.name}": partial(attempt, part) for part in self.parts}
        results = call_or_explain(calls, rollouts, self.retries, self.timeout)
        by_part = [self._scores(*pair, rollouts) for pair in zip(self.parts, results, strict=True)]
        extras, metrics = self._extras(logs, len(rollouts)), dict[str, list[float]]()
        for log in logs.values():
            for name, values in log.metrics.items():
                metrics.setdefault(name, []).extend(values)
        return [
            self._summed(rollout, scores, extras[row], {} if row else metrics)
            for row, (rollout, *scores) in enumerate(zip(rollouts, *by_part, strict=True))
        ]

    def _summed(
        self,
        rollout: Rollout,
        scores: Sequence[TokenScores | None],
        extras: dict[str, Any],
        metrics: dict[str, list[float]],
    ) -> Score:
        pairs = list(zip(self.parts, scores, strict=True))
        by_reward = {part.name: math.nan if x is None else float(x.sum()) for part, x in pairs}
        weighted = [part.weight * x for part, x in pairs if x is not None]
        total = np.sum(weighted, axis=0) if weighted else None
        if total is not None and not rollout.finished:
            total[-1] -= self.unfinished_penalty
        return Score(total, by_reward, extras, metrics)

    def _extras(self, logs: Mapping[str, CallLog], rows: int) -> list[dict[str, Any]]:
        """What was given to `log_extra`, by row."""
        by_row: list[dict[str, Any]] = [{} for _ in range(rows)]
        for name, log in logs.items():
            for column, values in log.extras.items():
                if len(values) != rows:
                    self.notices.warn(
                        f"{name}/{column}",
                        f"The reward {name} gave log_extra {len(values)} values of {column} for "
                        f"{rows} samples, so they are not logged. Give one for each.",
                    )
                    continue
                for extras, value in zip(by_row, values, strict=True):
                    extras[f"{name}/{column}" if column in extras else column] = value
        return by_row

    def _scores(
        self, part: _Part, result: Any, rollouts: Sequence[Rollout]
    ) -> list[TokenScores | None]:
        is_list = isinstance(result, Iterable) and not isinstance(result, str | Mapping)
        listed = list(result) if is_list and getattr(result, "ndim", None) != 0 else None
        if listed is None or len(listed) != len(rollouts):
            found = reprlib.repr(result) if listed is None else f"{len(listed)} scores"
            raise InputError(
                f"The reward {part.name} returned {found} for {len(rollouts)} samples, the "
                f"first being {_quoted(rollouts[0])}. Return a list with a score for each."
            )
        return [self._by_token(part, *pair) for pair in zip(listed, rollouts, strict=True)]

    def _by_token(self, part: _Part, score: Any, rollout: Rollout) -> TokenScores | None:
        if score is None:
            return None
        numbers = checked_score(score, f"The reward {part.name}'s score for {_quoted(rollout)}")
        scores = np.zeros(len(rollout.response_ids))
        if len(numbers) == 1:
            scores[-1] = numbers[0]
            return scores
        if len(numbers) != len(scores):
            if not getattr(part.score, "fits_token_scores", False):
                raise InputError(
                    f"The reward {part.name} gave {len(numbers)} numbers as its score for "
                    f"{_quoted(rollout)}. Give one number, or one for each of that response's "
                    f"{len(scores)} tokens, which the argument output_ids holds."
                )
            self.notices.warn(
                "token count",
                f"The reward {part.name} gave {len(numbers)} scores for a response of "
                f"{len(scores)} tokens. They are laid on from the first, and any excess goes to "
                "the last. For an exact fit, score the argument output_ids.",
            )
        np.add.at(scores, np.arange(len(numbers)).clip(max=len(scores) - 1), numbers)
        return scores


def _environment_scores(name: str, rollouts: Sequence[Rollout], *_: Any) -> list[Any]:
    return [each.environment_scores.get(name) for each in rollouts]


def call_or_explain(
    calls: Mapping[str, Callable[[], Any]],
    rollouts: Sequence[Rollout],
    retries: int = 0,
    timeout: float | None = None,
) -> list[Any]:
    """The results of users' functions, which are called on these rollouts."""
    outcomes = call_with_retries(calls, retries, timeout)
    for name, outcome in outcomes.items():
        if isinstance(outcome, BaseException):
            attempts = f" That was the last of {retries + 1} attempts (see reward_retries)."
            raise InputError(
                f"{name} raised {described(outcome)} on a batch of {len(rollouts)} samples, the "
                f"first being {_quoted(rollouts[0])}.{attempts if retries else ''}"
            ) from outcome
    return list(outcomes.values())


def _quoted(rollout: Rollout) -> str:
    return f"the prompt {rollout.prompt[-300:]!r} with the response {rollout.response[:300]!r}"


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
    check_value("A reward's weight", weight, float)
    return source, weight


def _classifier(name: str | Path, settings: RewardConfig) -> RewardModel:
    return RewardModel(
        name,
        settings.reward_label,
        form=settings.reward_form,
        batch_size=settings.reward_batch_size,
        truncation_side=settings.reward_truncation_side,
        trust_remote_code=settings.trust_remote_code,
    )


def load_reward(name: str) -> Callable[..., Any]:
    check_reward_name(name)
    return READY.get(name) or load_function(name)


def _resolve(
    source: Any, settings: RewardConfig, columns: Collection[str], caller: type[UserFunction]
) -> tuple[str, _Scorer] | None:
    """A reward's name and scoring function, or None for a classifier that is yet to be loaded."""
    if isinstance(source, str) and (names_reward_function(source) or source in settings.reward):
        source = load_reward(source)
    source = json_schema() if source is json_schema else source
    if isinstance(source, JsonSchema) or any(source is each for each in READY.values()):
        return source.__name__, ReadyReward(source, columns, settings.answer_column)
    if isinstance(source, Judge):
        return "judge", JudgeReward(source, columns)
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
