"""Calls users' reward and metric functions with the arguments that they ask for."""

import inspect
from collections.abc import Callable, Collection, Iterable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ppotune.errors import InputError
from ppotune.rollouts import Batch, Sample, decoded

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
    """Building one raises, before any model is loaded, if the function could not be called."""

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
        # Any other argument gives way to a column of its name.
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

    def __call__(self, batch: Batch, log: CallLog | None = None) -> Any:
        """An async function's result is still to be awaited."""
        wanted = set(self._named)
        if self._takes_all:
            wanted.update(_TRLS if self._is_trls else _OURS, batch.columns)
            if self._is_trls and any(each.environment is not None for each in batch.samples):
                wanted.add("environments")
        offered = self._arguments(batch, log or CallLog())
        return self._function(**{name: value for name, value in offered.items() if name in wanted})

    def texts(self, batch: Batch) -> tuple[list[str], list[str]]:
        """The prompts and the responses, as the function sees them."""
        prompts = [sample.prompt for sample in batch.samples]
        if self._keeps_special_tokens:
            return prompts, [batch.with_special_tokens(sample) for sample in batch.samples]
        return prompts, [sample.response for sample in batch.samples]

    def _arguments(self, batch: Batch, log: CallLog) -> dict[str, Any]:
        samples, (prompts, responses) = batch.samples, self.texts(batch)
        arguments = {
            "samples": list(map(batch.joined, prompts, responses)),
            "prompts": prompts,
            "outputs": responses,
            "output_ids": [sample.response_ids for sample in samples],
            "tokenizer": batch.tokenizer,
            "finished": [sample.finished for sample in samples],
            "environments": [sample.environment for sample in samples],
            "trainer_state": TrainerState(batch.position, batch.length),
            "log_metric": log.log_metric,
            "log_extra": log.log_extra,
        }
        if self._is_trls:
            # Copies, since a judge may well append to the messages that it is given.
            arguments |= {
                "prompts": [deepcopy(sample.source.content) for sample in samples],
                "completions": [deepcopy(self._completion(batch, sample)) for sample in samples],
                "completion_ids": [sample.response_ids for sample in samples],
            }
        return arguments | {
            c: [each.source.columns.get(c) for each in samples] for c in batch.columns
        }

    def _completion(self, batch: Batch, sample: Sample) -> str | list[dict[str, Any]]:
        if sample.messages is not None:
            return sample.messages
        text, last = sample.response, sample.response_ids[-1:]
        if self._keeps_special_tokens:
            text = batch.with_special_tokens(sample)
            # The token that ends a turn is no part of its content, and would defeat a regex's `$`.
            if sample.finished and not decoded(batch.tokenizer, last):
                text = text.removesuffix(decoded(batch.tokenizer, last, skip_special=False))
        is_chat = not isinstance(sample.source.content, str)
        return [{"role": "assistant", "content": text}] if is_chat else text
