"""Tries each fast path against the plain forward on a few tokens, and keeps those that agree."""

import logging
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ppotune.config import FastPath
from ppotune.forward import cpu
from ppotune.forward.batching import MicroBatch
from ppotune.forward.head import ChunkedHead
from ppotune.forward.patches import feed_forward_of
from ppotune.forward.runner import ModelRunner
from ppotune.forward.trunk import Trunk
from ppotune.models.anatomy import (
    LanguageModel,
    attention_reach,
    block_stacks,
    decoder_start,
    forward_arguments,
    input_device,
    run_briefly,
    vocabulary_size,
)
from ppotune.models.precision import computes_in_fp32
from ppotune.types import Row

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
        self.expected = observe(ModelRunner(model), self.rows)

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
    ) -> ModelRunner:
        """A reader with each wanted path that passes, in company with those before it."""
        reader = ModelRunner(model)
        for path, attempt in _ATTEMPTS.items():
            candidate = replace(reader, paths=reader.paths | {path})
            if path is FastPath.FROZEN_TRUNK:
                candidate = replace(candidate, trunk=trunk)
            if path in wanted and self.passes(path, partial(attempt, candidate, self.rows)):
                reader = candidate
        return reader


@torch.no_grad()
def observe(reader: ModelRunner, rows: list[Row]) -> Observation:
    seen: dict[int, tuple[Tensor, Tensor]] = {}
    with reader.active():
        for group in reader.split(dict(enumerate(rows)), budget=1024):
            readout = reader.read(reader.layout(group), group.rows)
            lengths = [len(row.response) for row in group.rows]
            parts = zip(readout.states.split(lengths), readout.logits().split(lengths), strict=True)
            seen.update(zip(group.indices, parts, strict=True))
    return [seen[index] for index in range(len(rows))]


def _observe_packed(reader: ModelRunner, rows: list[Row]) -> Observation:
    if decoder_start(reader.model) is not None:
        raise TypeError("the model has an encoder")
    if "position_ids" not in forward_arguments(reader.model):
        raise TypeError("the model takes no position_ids")
    if not any(group.packed for group in reader.split(dict(enumerate(rows)), budget=1024)):
        raise TypeError("the model's window is too short to pack rows in")
    return observe(reader, rows)


@torch.no_grad()
def _observe_head(reader: ModelRunner, rows: list[Row]) -> Observation:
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
def _observe_replayed(reader: ModelRunner, rows: list[Row]) -> Observation:
    if reader.trunk is None:
        raise TypeError("no lower blocks are frozen")
    known = []
    with reader.active():
        for row in rows:
            layout = reader.layout(MicroBatch([0], [row], packed=False))
            _, outputs = reader.read_keeping_trunk(layout)
            known.append(replace(row, trunk=tuple(output[0] for output in outputs)))
    return observe(reader, known)


def _observe_tiled(reader: ModelRunner, rows: list[Row]) -> Observation:
    if FastPath.PACKING not in reader.paths:
        raise TypeError("packing is off")
    # Only a pack of several tiles is tiled, so short rows that share nothing are added.
    vocabulary = vocabulary_size(reader.model)
    fillers = [Row((token % vocabulary,) * 3, (0,)) for token in range(24)]
    return observe(reader, rows + fillers)[: len(rows)]


def _observe_lean(reader: ModelRunner, rows: list[Row]) -> Observation:
    if feed_forward_of(block_stacks(reader.model)[-1][-1]) is None:
        raise TypeError("the last block has no feed-forward module")
    return observe(reader, rows)


def _observe_products(reader: ModelRunner, rows: list[Row]) -> Observation:
    if not cpu.is_available(reader.model):
        raise TypeError("the model is not on an x86 CPU")
    # Packing every weight would take seconds, so the kernels are tried on a small one.
    weight = torch.linspace(-1, 1, 2**18).view(512, 512)
    layer = torch.nn.utils.skip_init(torch.nn.Linear, 512, 512, bias=False).requires_grad_(False)
    layer.weight.copy_(weight)
    with cpu.PackedWeights().in_use(layer, passes=1, rows=8):
        found = layer(weight[:8]), cpu.product(weight[:8], weight, None)
    if not all(torch.allclose(each, weight[:8] @ weight.T, atol=1e-2) for each in found):
        raise TypeError("oneDNN gives other products")
    return observe(reader, rows)


def _observe_on_cpu(reader: ModelRunner, rows: list[Row]) -> Observation:
    if input_device(reader.model).type != "cpu":
        raise TypeError("an accelerator's allocator reuses its memory anyway")
    return observe(reader, rows)


_ATTEMPTS: dict[FastPath, Callable[[ModelRunner, list[Row]], Observation]] = {
    FastPath.BATCHING: observe,
    FastPath.PACKING: _observe_packed,
    FastPath.RESPONSE_HEAD: observe,
    FastPath.CHUNKED_HEAD: _observe_head,
    FastPath.TILED_ATTENTION: _observe_tiled,
    FastPath.LEAN_LAST_BLOCK: _observe_lean,
    FastPath.CPU_PRODUCTS: _observe_products,
    FastPath.IN_PLACE_GRADIENTS: _observe_on_cpu,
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
