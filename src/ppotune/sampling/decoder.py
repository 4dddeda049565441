"""The running rows on the device, and the step that gives each one more token.

A step has fixed shapes, keeps every tensor at its address and never syncs with the host, so it can
be captured as a CUDA graph.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppotune.devices import Hardware, to_device
from ppotune.engine_config import FastPath
from ppotune.forward.packing import Layout, new_tokens
from ppotune.forward.runner import ModelRunner
from ppotune.sampling.kv_cache import GatheringDecode, KernelDecode, KVCache, Prefill, SparseDecode
from ppotune.sampling.scheduler import Row
from ppotune.sampling.state_cache import StateCache
from ppotune.sampling.tokens import Rules, TokenSampler, choose_tokens

ValueFunction = Callable[[Tensor], Tensor]
"""Maps (tokens, hidden) states to one value per token."""


class State(NamedTuple):
    """One entry per batch slot, plus a last one that is always idle. Columns are positions."""

    block_table: Tensor
    """The KV slot that holds each position."""
    tokens: Tensor
    logprobs: Tensor
    values: Tensor
    noise: Tensor
    lengths: Tensor
    min_lengths: Tensor
    max_lengths: Tensor
    is_running: Tensor
    shifts: Tensor
    """What images add to a row's positions, for a model that does not count their tokens."""

    @classmethod
    def of(cls, batch_slots: int, width: int, device: torch.device) -> "State":
        def grid(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(batch_slots + 1, *shape, dtype=dtype, device=device)

        return cls(
            block_table=grid(torch.int32, width),
            tokens=grid(torch.long, width),
            logprobs=grid(torch.float, width),
            values=grid(torch.float, width),
            noise=grid(torch.float, width, 2) + 1,
            lengths=grid(torch.long) + 1,
            min_lengths=grid(torch.long),
            max_lengths=grid(torch.long),
            is_running=grid(torch.bool),
            shifts=grid(torch.long),
        )


class Decoder:
    def __init__(
        self,
        runner: ModelRunner,
        cache: KVCache,
        states: StateCache,
        sampler: TokenSampler,
        value_function: ValueFunction | None,
        batch_slots: int,
        width: int,
    ) -> None:
        """With a `value_function`, values and trunk outputs are recorded for training to reuse."""
        self._runner, self._cache, self._sampler = runner, cache, sampler
        self._states, self._value_function = states, value_function
        self.batch_slots, self.width = batch_slots, width
        self.state = State.of(batch_slots, width, runner.device)
        self._batch = torch.zeros(batch_slots, dtype=torch.long, device=runner.device)
        self._attention = _decode_attention(runner).of

    def start(self, rows: Sequence[Row], token_budget: int) -> None:
        """Put the rows into their batch slots, and read all but the last token of each prompt.

        That is left to the next step, so a row whose prompt is known joins without a pass.
        """
        self._load(rows)
        passes: list[list[Row]] = []
        tokens = 0
        for row in rows:
            if not passes or (row.unread and tokens + row.unread > token_budget):
                passes.append([])
                tokens = 0
            passes[-1].append(row)
            tokens += row.unread
        for some in passes:
            reading = sorted((row for row in some if row.unread), key=attrgetter("unread"))
            for row in reading:
                self._states.load(row.batch_slot, row.snapshots[0])
            if reading:
                self._prefill(reading)
            for row in some:
                if row.unread:
                    row.snapshots[1].extend(self._states.save(row.batch_slot))
                else:
                    self._states.load(row.batch_slot, row.snapshots[1])
                row.snapshots = [], []

    def select(self, rows: Sequence[Row], size: int) -> None:
        """Choose the rows for the next steps, padded to `size` with the idle batch slot."""
        batch_slots = [row.batch_slot for row in rows] + [self.batch_slots] * (size - len(rows))
        self._batch[:size] = to_device(batch_slots, self._batch.device)

    def step(self, size: int, width: int) -> None:
        """Sample one token per selected row. `width` is at least the longest row's length."""
        compiler, block_table = self._runner.compiler, self.state.block_table[:, :width]
        batch_slots, positions, tokens = compiler.run(_inputs, self.state, self._batch[:size])
        attention = self._attention(block_table, batch_slots, positions)
        self._states.expect([(batch_slots, 1)])
        shifted = (
            positions + self.state.shifts[batch_slots]
            if self._runner.vision.parameters
            else positions
        )
        output = self._runner.run(Layout.one_sequence(tokens, shifted, attention, None))
        if self._value_function is not None:
            self.state.values[batch_slots, positions + 1] = self._value_function(output.states)
            if output.trunk:
                self._cache.store_trunk(block_table[batch_slots, positions], output.trunk[0][0])
        choice = self._sampler.is_stop, self._sampler.numbers, self._sampler.rules
        compiler.run(_append, self.state, batch_slots, output.logits(), *choice)

    def stop(self, row: Row, length: int) -> None:
        self.state.is_running[row.batch_slot], self.state.lengths[row.batch_slot] = False, length

    def _load(self, rows: Sequence[Row]) -> None:
        width = max(len(row.kv_slots) for row in rows)
        block_table = np.zeros((len(rows), width), np.int32)
        noise = np.ones((len(rows), width, 2), np.float32)
        for place, row in enumerate(rows):
            # Seeded per request, so that a response does not depend on the rest of the batch.
            draws = np.random.default_rng(row.request.seed)
            block_table[place, : len(row.kv_slots)] = row.kv_slots
            own = noise[place, len(row.request.prompt) : len(row.kv_slots)]
            own -= draws.random(own.shape, np.float32)
        state, device = self.state, self._runner.device
        shift = functools.cache(self._runner.vision.shift)
        limits = [
            (
                row.batch_slot,
                r.prompt[-1],
                len(r.prompt),
                r.min_new_tokens,
                r.max_length,
                shift(r.prompt),
            )
            for row in rows
            for r in [row.request]
        ]
        batch_slots, last, lengths, least, most, shifts = to_device(limits, device).unbind(1)
        state.tokens[batch_slots, lengths - 1] = last
        state.block_table[batch_slots, :width] = to_device(block_table, device)
        state.noise[batch_slots, :width] = to_device(noise, device)
        state.lengths[batch_slots], state.min_lengths[batch_slots] = lengths, lengths + least
        state.max_lengths[batch_slots], state.shifts[batch_slots] = most, shifts
        state.is_running.index_fill_(0, batch_slots, True)

    def _prefill(self, rows: Sequence[Row]) -> None:
        runner, device = self._runner, self._runner.device
        prompts, shared = [row.request.prompt[:-1] for row in rows], [row.shared for row in rows]
        paths = [row.kv_slots[: len(row.request.prompt) - 1] for row in rows]
        tokens, positions, segments = new_tokens(
            prompts, shared, paths, device, runner.segments(prompts)
        )
        own = [path[known:] for path, known in zip(paths, shared, strict=True)]
        kv_slots = to_device(np.concatenate(own), device)
        self._states.expect(
            (to_device([row.batch_slot for row in alike], device), length)
            for length, alike in groupby(rows, attrgetter("unread"))
        )
        # No token's output is needed, but some layers refuse an empty input.
        attention, predictors = Prefill(kv_slots, segments), tokens.new_zeros(1)
        ends = np.cumsum([row.unread for row in rows])
        places = [
            np.r_[[-1] * r.shared, end - r.unread : end].astype(int)
            for r, end in zip(rows, ends, strict=True)
        ]
        images = runner.vision.placed(prompts, places, (1, len(tokens)))
        output = runner.run(
            Layout.one_sequence(tokens, positions, attention, predictors).with_images(images)
        )
        if self._value_function is not None and output.trunk:
            self._cache.store_trunk(kv_slots, output.trunk[0][0])


def _decode_attention(runner: ModelRunner) -> type[KernelDecode | GatheringDecode]:
    if FastPath.DECODE_KERNEL in runner.paths:
        return KernelDecode
    is_table = all(n.key_size == n.value_size and n.dtype == torch.float32 for n in runner.layers)
    return SparseDecode if is_table and Hardware.of(runner.device).is_cpu else GatheringDecode


def _inputs(state: State, batch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Batch slots, positions and tokens. Rows that have ended are sent to the idle batch slot."""
    batch_slots = torch.where(state.is_running[batch], batch, len(state.is_running) - 1)
    positions = state.lengths[batch_slots] - 1
    return batch_slots, positions, state.tokens[batch_slots, positions]


def _append(
    state: State,
    batch_slots: Tensor,
    logits: Tensor,
    is_stop: Tensor,
    numbers: Tensor,
    rules: Rules,
) -> None:
    lengths, was_running = state.lengths[batch_slots], state.is_running[batch_slots]
    noise, is_early = state.noise[batch_slots, lengths], lengths < state.min_lengths[batch_slots]
    tokens, logprobs = choose_tokens(logits, noise, is_early, is_stop, numbers, rules)
    has_room = lengths + 1 < state.max_lengths[batch_slots]
    state.tokens[batch_slots, lengths], state.logprobs[batch_slots, lengths] = tokens, logprobs
    state.lengths[batch_slots] = lengths + was_running
    state.is_running[batch_slots] = was_running & has_room & ~is_stop[tokens]
