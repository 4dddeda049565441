"""Tries each fast path against the plain forward on a few tokens, and keeps those that agree."""

import logging
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ppotune.config import FastPath
from ppotune.models.anatomy import (
    LanguageModel,
    attention_reach,
    decoder_start,
    forward_arguments,
    run_briefly,
    vocabulary_size,
)
from ppotune.models.precision import computes_in_fp32
from ppotune.rollout import Row
from ppotune.scoring.batching import Group
from ppotune.scoring.head import ChunkedHead
from ppotune.scoring.reader import Reader
from ppotune.scoring.trunk import Trunk

logger = logging.getLogger(__name__)

_FP32_TOLERANCE = 2e-3
_LOW_PRECISION_TOLERANCE = 0.08

Observation = list[tuple[Tensor, Tensor]]
"""For each row: the hidden states and the logits that predict its response."""


class Probe:
    """A few uneven rows that share a prefix, and what the plain forward makes of them."""

    def __init__(self, model: LanguageModel) -> None:
        self.rows = _probe_rows(model)
        self.tolerance = _FP32_TOLERANCE if computes_in_fp32(model) else _LOW_PRECISION_TOLERANCE
        self.expected = observe(Reader(model), self.rows)

    def passes(self, path: FastPath, attempt: Callable[[], Observation]) -> bool:
        """Whether `attempt`, which uses `path`, sees what the plain forward saw."""
        try:
            error = _largest_error(attempt(), self.expected)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:
            # A model may refuse unfamiliar inputs in any way at all.
            logger.info("The fast path %s is off: %r", path, failure)
            return False
        if not error <= self.tolerance:
            logger.info("The fast path %s is off: it differs by %.2g", path, error)
        return error <= self.tolerance

    def reader(
        self, model: LanguageModel, wanted: frozenset[FastPath], trunk: Trunk | None
    ) -> Reader:
        """A reader with each wanted path that passes, in company with those before it."""
        reader = Reader(model)
        for path, attempt in _ATTEMPTS.items():
            candidate = replace(reader, paths=reader.paths | {path})
            if path is FastPath.FROZEN_TRUNK:
                candidate = replace(candidate, trunk=trunk)
            if path in wanted and self.passes(path, partial(attempt, candidate, self.rows)):
                reader = candidate
        return reader


@torch.no_grad()
def observe(reader: Reader, rows: list[Row]) -> Observation:
    seen: dict[int, tuple[Tensor, Tensor]] = {}
    with reader.active():
        for group in reader.split(dict(enumerate(rows)), budget=1024):
            readout = reader.read(group.layout(reader.model), group.rows)
            lengths = [len(row.response) for row in group.rows]
            parts = zip(readout.states.split(lengths), readout.logits().split(lengths), strict=True)
            seen.update(zip(group.indices, parts, strict=True))
    return [seen[index] for index in range(len(rows))]


def _observe_packed(reader: Reader, rows: list[Row]) -> Observation:
    if decoder_start(reader.model) is not None:
        raise TypeError("the model has an encoder")
    if "position_ids" not in forward_arguments(reader.model):
        raise TypeError("the model takes no position_ids")
    if not any(group.packed for group in reader.split(dict(enumerate(rows)), budget=1024)):
        raise TypeError("the model's window is too short to pack rows in")
    return observe(reader, rows)


@torch.no_grad()
def _observe_head(reader: Reader, rows: list[Row]) -> Observation:
    # Ordinary logits are too small to reveal a cap, so the model is handed large ones.
    head = ChunkedHead.of(reader.model)
    planted: list[Tensor] = []

    def plant(_: torch.nn.Module, __: object, output: Tensor) -> Tensor:
        ramp = torch.linspace(-200, 200, output.shape[-1]).to(output)
        planted.append(ramp.expand_as(output).clone())
        return planted[0].clone()

    with head.layer.register_forward_hook(plant):
        logits = run_briefly(reader.model).logits
    if not torch.allclose(head.finish(planted[0]), logits.float(), rtol=1e-2, atol=1e-3):
        raise TypeError("the model transforms its logits in a way of its own")
    return observe(reader, rows)


@torch.no_grad()
def _observe_replayed(reader: Reader, rows: list[Row]) -> Observation:
    if reader.trunk is None:
        raise TypeError("no lower blocks are frozen")
    known = []
    with reader.active():
        for row in rows:
            layout = Group([0], [row], packed=False).layout(reader.model)
            _, outputs = reader.read_keeping_trunk(layout)
            known.append(replace(row, trunk=tuple(output[0] for output in outputs)))
    return observe(reader, known)


_ATTEMPTS: dict[FastPath, Callable[[Reader, list[Row]], Observation]] = {
    FastPath.BATCHING: observe,
    FastPath.PACKING: _observe_packed,
    FastPath.RESPONSE_HEAD: observe,
    FastPath.CHUNKED_HEAD: _observe_head,
    FastPath.FUSED_ACTIVATIONS: observe,
    FastPath.FROZEN_TRUNK: _observe_replayed,
}


def _probe_rows(model: LanguageModel) -> list[Row]:
    rng = random.Random(0)
    vocabulary = min(vocabulary_size(model), 5000)
    long = 9 if (attention_reach(model) or 32) >= 32 else 2

    def draw(count: int) -> tuple[int, ...]:
        return tuple(rng.randrange(vocabulary) for _ in range(count))

    shared = draw(2)
    prompt = shared + draw(long)
    # Uneven responses make rows leave a decode loop; a repeated prompt is prefilled once.
    return [
        Row(prompt, draw(2)),
        Row(shared + draw(1), draw(3)),
        Row(draw(1), draw(1)),
        Row(prompt, draw(3)),
    ]


def _largest_error(found: Observation, expected: Observation) -> float:
    """The largest error of any token's vector, relative to that vector's spread."""
    errors = []
    for found_row, expected_row in zip(found, expected, strict=True):
        for ours, plain in zip(found_row, expected_row, strict=True):
            if ours.shape != plain.shape:
                raise ValueError(f"shape {ours.shape} where {plain.shape} is right")
            difference = ours.float() - plain.float()
            errors.append((difference.std(-1) / plain.float().std(-1).clamp(min=1e-12)).cpu())
    return torch.cat(errors).max().item()
