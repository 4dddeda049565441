"""Calls users' reward and metric functions with the arguments that they ask for."""

import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ppotune.errors import InputError
from ppotune.rewards.context import RewardContext
from ppotune.rollouts import Rollout, decoded

_OURS = ("samples", "prompts", "outputs", "output_ids", "tokenizer", "finished")
_TRLS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


class TrainerState(NamedTuple):
    global_step: int
    max_steps: int


@dataclass
class CallLog:
    """What one call of a function has logged."""

    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(name, []).append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.extras.setdefault(column, []).extend(values)


class UserFunction:
    """A user's function. Its signature is checked at once, before any model is loaded."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        columns: Collection[str],
        keep_special_tokens: bool = False,
    ) -> None:
        self._function, self._keeps_special_tokens = function, keep_special_tokens
        parameters = inspect.signature(function).parameters
        self._is_trls = bool({"completions", "completion_ids"} & {*parameters} - {*columns})
        # Only these names are reserved. A column overrides any other argument of its name.
        reserved = {"prompts"} if self._is_trls else set(_OURS) - {"finished"}
        if clash := reserved.intersection(columns):
            raise InputError(
                f"The prompts have a column {clash.pop()}, a name that {name} is given too. "
                "Rename it."
            )
        offered = dict.fromkeys([*_OURS, *_TRLS, "environments", *sorted(map(str, columns))])
        for p in parameters.values():
            is_required = p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
            if is_required and (p.name not in offered or p.kind is p.POSITIONAL_ONLY):
                raise InputError(
                    f"{name} needs an argument {p.name}, but is called by keyword with any of: "
                    f"{', '.join(offered)}. Rename the argument, or add such a column to the "
                    "prompts."
                )
        self._named = {n for n, p in parameters.items() if p.kind is not p.VAR_KEYWORD}
        self._takes_all = len(self._named) < len(parameters)

    def __call__(self, rollouts: Sequence[Rollout], context: RewardContext, log: CallLog) -> Any:
        """Call the function. If it is async, the caller must await the result."""
        wanted = set(self._named)
        if self._takes_all:
            wanted.update(_TRLS if self._is_trls else _OURS, context.columns)
            if self._is_trls and any(each.environment is not None for each in rollouts):
                wanted.add("environments")
        offered = self._arguments(rollouts, context, log)
        return self._function(**{name: value for name, value in offered.items() if name in wanted})

    def texts(
        self, rollouts: Sequence[Rollout], context: RewardContext
    ) -> tuple[list[str], list[str]]:
        """The prompts and the responses, as the function sees them."""
        prompts = [rollout.prompt for rollout in rollouts]
        if self._keeps_special_tokens:
            return prompts, [context.with_special_tokens(rollout) for rollout in rollouts]
        return prompts, [rollout.response for rollout in rollouts]

    def _arguments(
        self, rollouts: Sequence[Rollout], context: RewardContext, log: CallLog
    ) -> dict[str, Any]:
        prompts, responses = self.texts(rollouts, context)
        arguments = {
            "samples": list(map(Rollout.joined, rollouts, prompts, responses)),
            "prompts": prompts,
            "outputs": responses,
            "output_ids": [rollout.response_ids for rollout in rollouts],
            "tokenizer": context.tokenizer,
            "finished": [rollout.finished for rollout in rollouts],
            "environments": [rollout.environment for rollout in rollouts],
            "trainer_state": TrainerState(context.global_step, context.max_steps),
            "log_metric": log.log_metric,
            "log_extra": log.log_extra,
        }
        if self._is_trls:
            # Copies, since a reward such as an LLM judge may append to the messages it gets.
            arguments |= {
                "prompts": [deepcopy(rollout.row.content) for rollout in rollouts],
                "completions": [
                    deepcopy(self._completion(context, rollout)) for rollout in rollouts
                ],
                "completion_ids": [rollout.response_ids for rollout in rollouts],
            }
        return arguments | {
            c: [each.row.columns.get(c) for each in rollouts] for c in context.columns
        }

    def _completion(self, context: RewardContext, rollout: Rollout) -> str | list[dict[str, Any]]:
        if rollout.messages is not None:
            return rollout.messages
        text, last = rollout.response, rollout.response_ids[-1:]
        if self._keeps_special_tokens:
            text = context.with_special_tokens(rollout)
            # The token that ends a turn is no part of its content, and would defeat a regex's `$`.
            if rollout.finished and not decoded(context.tokenizer, last):
                text = text.removesuffix(decoded(context.tokenizer, last, skip_special=False))
        is_chat = not isinstance(rollout.row.content, str)
        return [{"role": "assistant", "content": text}] if is_chat else text
