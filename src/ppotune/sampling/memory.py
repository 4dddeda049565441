"""Remembers what was sampled, so that `step` need not compute it again."""

from collections import deque
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ppotune.models.anatomy import checksum
from ppotune.sampling.kept import Kept
from ppotune.types import Recording, Row, Tokens


def fingerprint(model: nn.Module) -> list[Any]:
    """Changes when the weights do."""
    weights = [p for p in model.parameters() if not p.is_meta and p.numel()]
    sums = [checksum(weight).to(weights[0].device) for weight in weights]
    # PEFT turns requires_grad off in the adapters that it disables.
    return [torch.stack(sums).tolist(), [p.requires_grad for p in weights]]


class SampleMemory:
    """The latest responses, with their temperatures and whatever the decode loop recorded."""

    def __init__(self, model: nn.Module, capacity: int) -> None:
        self._model = model
        self._rows: deque[Row] = deque(maxlen=capacity)
        self._weights: list[Any] | None = None
        self._kept = Kept()
        self._trained_since = False

    def before_sampling(self, *, records: bool) -> Kept:
        """Gives what earlier calls kept. `records` says that sampling will keep more."""
        if self._trained_since:
            self._rows.clear()
            self._trained_since = False
        if records:
            self._forget_if_stale()
        return self._kept

    def remember(self, rows: list[Row]) -> None:
        self._rows.extend(rows)

    def recall(self, pairs: list[tuple[Tokens, Tokens]], temperature: float | None) -> list[Row]:
        """A row for each prompt and response, with all that is known about it.

        A response that was cut short is found too. One that was edited or sampled elsewhere gets
        the latest temperature for its prompt, else `temperature`, else the latest of all, else 1.
        """
        if any(row.recording for row in self._rows):
            self._forget_if_stale()
        return self._matches(pairs, temperature)

    def temperatures(
        self, pairs: list[tuple[Tokens, Tokens]], default: float | None
    ) -> list[float]:
        return [row.temperature for row in self._matches(pairs, default)]

    def _matches(self, pairs: list[tuple[Tokens, Tokens]], temperature: float | None) -> list[Row]:
        by_prompt: dict[Tokens, list[Row]] = {}
        for row in reversed(self._rows):
            by_prompt.setdefault(row.prompt, []).append(row)
        default = temperature or (self._rows[-1].temperature if self._rows else 1.0)
        return [_match(*pair, by_prompt.get(pair[0], []), default) for pair in pairs]

    def drop_trained_copies(self) -> None:
        """A step needs the room."""
        self._kept.packed.drop_trained()

    def note_training(self) -> None:
        """Drop the recordings. Temperatures hold until new responses are sampled."""
        self._forget_recordings()
        self._trained_since = True

    def _forget_if_stale(self) -> None:
        weights = fingerprint(self._model)
        if weights != self._weights:
            self._forget_recordings()
            self._weights = weights

    def _forget_recordings(self) -> None:
        self._kept = self._kept.after_a_change()
        self._rows = deque(map(Row.bare, self._rows), maxlen=self._rows.maxlen)


def _match(prompt: Tokens, response: Tokens, candidates: list[Row], default: float) -> Row:
    length = len(response)
    known = next((row for row in candidates if row.response[:length] == response), None)
    if known is None:
        like = candidates[0] if candidates else Row(prompt, response, default)
        return Row(prompt, response, like.temperature, like.biases)
    if known.recording is None:
        return replace(known, response=response)
    recording = Recording(known.recording.logprobs[:length], known.recording.values[:length])
    trunk = known.trunk and (known.trunk[0][: len(prompt) + length - 1],)
    return replace(known, response=response, recording=recording, trunk=trunk)
