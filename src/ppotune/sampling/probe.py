"""Tries the decode loop against the plain forward."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ppotune.config import FastPath
from ppotune.forward.probe import Observation, Probe, observe
from ppotune.forward.runner import ModelRunner
from ppotune.models.anatomy import decoder_start
from ppotune.models.precision import computes_in_fp32
from ppotune.sampling.kept import Kept
from ppotune.sampling.loop import decode
from ppotune.types import Row


def with_sampling_paths(
    reader: ModelRunner, probe: Probe, wanted: frozenset[FastPath]
) -> ModelRunner:
    """The reader with each wanted sampling path that passes."""
    attempts = {
        FastPath.DECODE_LOOP: _observe_decoding,
        FastPath.PACKED_PREFILL: _observe_packed_prefill,
        FastPath.KEPT_PREFIX: _observe_kept_prefix,
        FastPath.SAMPLE_REUSE: _observe_reuse,
    }
    for path, attempt in attempts.items():
        candidate = replace(reader, paths=reader.paths | {path})
        if path in wanted and probe.passes(path, partial(attempt, candidate, probe.rows)):
            reader = candidate
        elif path is FastPath.DECODE_LOOP:
            break
    return reader


def _forced(
    reader: ModelRunner, rows: list[Row], kept: Kept | None = None
) -> tuple[Observation, list[Tensor | None]]:
    """Make the loop "draw" the rows' own responses; give what it saw and its trunk states."""
    if decoder_start(reader.model) is not None:
        raise TypeError("the model has an encoder")
    seen: list[list[Tensor]] = [[] for _ in rows]

    def choose(logits: Tensor, numbers: Tensor, step: int) -> tuple[Tensor, Tensor, Tensor]:
        responses = [rows[number].response for number in numbers.tolist()]
        for number, row_logits in zip(numbers.tolist(), logits, strict=True):
            seen[number].append(row_logits)
        tokens = [response[min(step, len(response) - 1)] for response in responses]
        is_last = [step + 1 >= len(response) for response in responses]
        return numbers.new_tensor(tokens), logits[:, 0], numbers.new_tensor(is_last).bool()

    longest = max(len(row.response) for row in rows)
    # The products have their own probe, and packing every weight would take seconds.
    reader = replace(reader, paths=reader.paths - {FastPath.CPU_PRODUCTS})
    with reader.active():
        prompts = [row.prompt for row in rows]
        decoded = decode(reader, prompts, choose, longest, 1024, kept or Kept())
    observation = [
        (each.states, torch.stack(logits[: len(each.tokens)]))
        for each, logits in zip(decoded, seen, strict=True)
    ]
    return observation, [each.trunk for each in decoded]


def _observe_decoding(reader: ModelRunner, rows: list[Row]) -> Observation:
    return _forced(reader, rows)[0]


def _observe_packed_prefill(reader: ModelRunner, rows: list[Row]) -> Observation:
    if FastPath.PACKING not in reader.paths:
        raise TypeError("packing is off")
    return _observe_decoding(reader, rows)


def _observe_kept_prefix(reader: ModelRunner, rows: list[Row]) -> Observation:
    if FastPath.PACKED_PREFILL not in reader.paths:
        raise TypeError("packed prefill is off")
    # Of the probe's rows, the third alone begins differently.
    kept = Kept()
    (third,), _ = _forced(reader, rows[2:3], kept)
    (first,), _ = _forced(reader, rows[:1], kept)
    (second, fourth), _ = _forced(reader, rows[1::2], kept)
    return [first, second, third, fourth]


def _observe_reuse(reader: ModelRunner, rows: list[Row]) -> Observation:
    if not computes_in_fp32(reader.model):
        # Rounding would differ from the reference's pass, and pass for KL.
        raise TypeError("the model computes in low precision")
    observation, trunks = _forced(reader, rows)
    if reader.trunk is None:
        return observation
    pairs = zip(rows, trunks, strict=True)
    return observe(
        reader, [replace(row, trunk=(trunk,)) for row, trunk in pairs if trunk is not None]
    )
