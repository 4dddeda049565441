"""Calls users' reward and metric functions with the arguments that they ask for."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

from ppotune.envs.samples import Batch
from ppotune.errors import InputError

_RESERVED = ("samples", "prompts", "outputs", "output_ids", "tokenizer")
_OFFERED = (*_RESERVED, "finished")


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
        self._parameters = inspect.signature(function).parameters
        if clash := set(columns) & set(_RESERVED):
            raise InputError(
                f"The prompts have a column {clash.pop()}, a name that {name} is given too. "
                "Rename it."
            )
        offered = dict.fromkeys([*_OFFERED, *sorted(map(str, columns))])
        for p in self._parameters.values():
            is_required = p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
            if is_required and (p.name not in offered or p.kind is p.POSITIONAL_ONLY):
                raise InputError(
                    f"{name} needs an argument {p.name}, but is called by keyword with any of: "
                    f"{', '.join(offered)}. Rename the argument, or add such a column to the "
                    "prompts."
                )

    def __call__(self, batch: Batch) -> Any:
        offered = self._arguments(batch)
        if not any(p.kind is p.VAR_KEYWORD for p in self._parameters.values()):
            offered = {name: value for name, value in offered.items() if name in self._parameters}
        return self._function(**offered)

    def texts(self, batch: Batch) -> tuple[list[str], list[str]]:
        """The prompts and the responses, as the function sees them."""
        prompts = [sample.prompt for sample in batch.samples]
        if self._keeps_special_tokens:
            return prompts, [batch.with_special_tokens(sample) for sample in batch.samples]
        return prompts, [sample.response for sample in batch.samples]

    def _arguments(self, batch: Batch) -> dict[str, Any]:
        samples, (prompts, responses) = batch.samples, self.texts(batch)
        return {
            # It comes first, so that a column of the same name takes its place.
            "finished": [sample.finished for sample in samples],
            **{c: [sample.source.columns.get(c) for sample in samples] for c in batch.columns},
            "samples": list(map(batch.joined, prompts, responses)),
            "prompts": prompts,
            "outputs": responses,
            "output_ids": [list(sample.response_ids) for sample in samples],
            "tokenizer": batch.tokenizer,
        }
