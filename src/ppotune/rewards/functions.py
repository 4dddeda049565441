"""Calls users' reward and metric functions with the arguments that they ask for."""

import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from ppotune.errors import InputError
from ppotune.rewards.context import RewardContext
from ppotune.rollouts import Rollout, decoded
from ppotune.text import printable
from ppotune.user_code.copies import own_copy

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
        self.metrics.setdefault(printable(str(name)), []).append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.extras.setdefault(column, []).extend(values)


class UserFunction:
    """A user's function. Its signature is checked at once, before any model is loaded."""

    fits_token_scores = False
    """Whether a list of scores that is not as long as the response is made to fit it."""
    only_trls_arguments = False
    """Whether names such as `tokenizer` are left to the function's own defaults."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        columns: Collection[str],
        keep_special_tokens: bool = False,
    ) -> None:
        self._function, self._keeps_special_tokens = function, keep_special_tokens
        parameters = inspect.signature(function).parameters
        trls_own = {"completions", "completion_ids"} & {*parameters} - {*columns}
        self._is_trls = self.only_trls_arguments or bool(trls_own)
        # Only these names are reserved. A column overrides any other argument of its name.
        reserved = {"prompts"} if self._is_trls else set(_OURS) - {"finished"}
        if clash := reserved.intersection(columns):
            raise InputError(
                f"The prompts have a column {clash.pop()}, a name that {name} is given too. "
                "Rename it."
            )
        ours = () if self.only_trls_arguments else _OURS
        offered = dict.fromkeys([*ours, *_TRLS, "environments", *sorted(map(str, columns))])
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
        self._named -= {*_OURS} - offered.keys()

    def __call__(self, rollouts: Sequence[Rollout], context: RewardContext, log: CallLog) -> Any:
        """Call the function. If it is async, the caller must await the result."""
        wanted = set(self._named)
        if self._takes_all:
            wanted.update(_TRLS if self._is_trls else _OURS, context.present_columns)
            if self._is_trls and any(each.environment is not None for each in rollouts):
                wanted.add("environments")
        offered = self._arguments(rollouts, context, log)
        # Each sample gets its own copy, since a reward may pop from a list or append to a chat.
        of_rows: dict[str, Callable[[Rollout], Any]] = {}
        if self._is_trls:
            of_rows["prompts"] = lambda rollout: rollout.row.content
            of_rows["completions"] = partial(self._completion, context)
        of_rows |= {name: partial(_cell, name) for name in context.columns}
        for name in wanted & of_rows.keys():
            offered[name] = [own_copy(of_rows[name](rollout)) for rollout in rollouts]
        return self._function(**{name: value for name, value in offered.items() if name in wanted})

    def reads(self, column: str) -> bool:
        """Whether the function takes this column by name, or spells it to look in `**kwargs`."""
        code = getattr(inspect.unwrap(self._function), "__code__", None)
        return column in self._named or (
            self._takes_all and column in getattr(code, "co_consts", ())
        )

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
        return {
            "samples": list(map(Rollout.joined, rollouts, prompts, responses)),
            "prompts": prompts,
            "outputs": responses,
            "output_ids": [rollout.response_ids for rollout in rollouts],
            "completion_ids": [rollout.response_ids for rollout in rollouts],
            "tokenizer": context.tokenizer,
            "finished": [rollout.finished for rollout in rollouts],
            "environments": [rollout.environment for rollout in rollouts],
            "trainer_state": TrainerState(context.global_step, context.max_steps),
            "log_metric": log.log_metric,
            "log_extra": log.log_extra,
        }

    def _completion(self, context: RewardContext, rollout: Rollout) -> str | list[dict[str, Any]]:
        is_chat = not isinstance(rollout.row.content, str)
        if rollout.messages is not None or (is_chat and not self._keeps_special_tokens):
            return rollout.new_messages
        text, last = rollout.response, rollout.response_ids[-1:]
        if self._keeps_special_tokens:
            text = context.with_special_tokens(rollout)
            # The token that ends a turn is no part of its content, and would defeat a regex's `$`.
            if rollout.finished and not decoded(context.tokenizer, last):
                text = text.removesuffix(decoded(context.tokenizer, last, skip_special=False))
        return [{"role": "assistant", "content": text}] if is_chat else text


def _cell(column: str, rollout: Rollout) -> Any:
    return rollout.row.columns.get(column)
