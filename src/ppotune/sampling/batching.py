"""The built-in decode loop: continuous batching over the model's own forward."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import torch

from ppotune.devices import Hardware, free_bytes
from ppotune.engine_config import FastPath
from ppotune.errors import InputError
from ppotune.forward.cpu import PackedWeights
from ppotune.forward.runner import ModelRunner
from ppotune.models.model_utils import output_size, vocabulary_size
from ppotune.sampling.decoder import Decoder, ValueFunction
from ppotune.sampling.graphs import Graphs, bucket, has_own_hooks
from ppotune.sampling.kv_cache import KVCache
from ppotune.sampling.params import Request, SamplingParams
from ppotune.sampling.scheduler import Prefix, Row, Scheduler, kv_slots_needed
from ppotune.sampling.state_cache import StateCache
from ppotune.sampling.tokens import TokenSampler
from ppotune.types import Trajectory

# The rest of the free memory is left for prefill and for the logits.
CACHES_SHARE_OF_FREE_MEMORY = 0.7
# A hybrid's running rows may take this much before that, and so may the rows kept for later turns.
_STATES_SHARE_OF_FREE_MEMORY = 0.2
_WIDTH_STEP = 256


def _steps_between_syncs(device: torch.device) -> int:
    """Checking for finished rows makes the host wait for an accelerator, so do it less there."""
    return 1 if Hardware.of(device).is_cpu else 8


class DecodeLoop:
    """Starts waiting requests as running ones finish. Call `sample` inside `runner.active()`."""

    def __init__(self, runner: ModelRunner, value_function: ValueFunction | None) -> None:
        self._runner, self._paths = runner, runner.paths
        self._value_function = value_function if FastPath.SAMPLE_REUSE in self._paths else None
        self._cache = KVCache(runner.layers, runner.device)
        self._states = StateCache(runner.mixers)
        self._prefixes: list[Prefix] = []
        self._packed = PackedWeights()
        self._graphs = Graphs(runner.device) if FastPath.CUDA_GRAPHS in self._paths else None
        vocabulary = output_size(runner.model) or vocabulary_size(runner.model)
        self._tokens = TokenSampler(vocabulary, runner.device)
        self._decoder = self._new_decoder(1, 2)

    def forget(self) -> None:
        """Make room for an update: drop the cached prefixes, the states and the packed weights."""
        self._keep([])
        self._states.resize(0)
        self._packed = PackedWeights()

    def sample(
        self,
        requests: Sequence[Request],
        params: SamplingParams,
        batch_slots: int,
        token_budget: int,
    ) -> list[Trajectory]:
        """A trajectory for each request, with at most `batch_slots` of them running at once."""
        done: dict[int, Trajectory] = {}
        affordable = self._affordable_states()
        batch_slots = min(batch_slots, max(affordable, self._states.batch_slots, 1))
        keeps = params.will_continue and len(requests) <= affordable
        # A state that has run past a stop string is of no use to the next turn.
        is_watched = keeps and self._runner.mixers and params.stop_strings is not None
        steps = 1 if is_watched else _steps_between_syncs(self._runner.device)
        with self._ready_for(requests, params, batch_slots) as (scheduler, graphs):
            while scheduler.has_work:
                if admitted := scheduler.admit():
                    self._decoder.start(admitted, token_budget)
                finished, lengths = self._finished(scheduler.running, params)
                for row, each in self._trajectories(finished, lengths, params):
                    done[row.index] = each
                    scheduler.retire(row, self._as_prefix(row, each) if keeps else None)
                if scheduler.running:
                    self._decode(scheduler.running, lengths, graphs, steps)
        return [done[index] for index in range(len(requests))]

    @contextmanager
    def _ready_for(
        self, requests: Sequence[Request], params: SamplingParams, batch_slots: int
    ) -> Iterator[tuple[Scheduler, Graphs | None]]:
        model, longest = self._runner.model, max(request.max_length for request in requests)
        if bucket(batch_slots) > self._decoder.batch_slots or longest > self._decoder.width:
            self._decoder = self._new_decoder(
                max(bucket(batch_slots), self._decoder.batch_slots),
                max(-(-longest // _WIDTH_STEP) * _WIDTH_STEP, self._decoder.width),
            )
        self._tokens.use(params, has_minimum=any(request.min_new_tokens for request in requests))
        if batch_slots > self._states.batch_slots:
            self._states.resize(batch_slots)
        graphs = None if self._graphs is None or has_own_hooks(model) else self._graphs
        if graphs is not None:
            graphs.follow(model, self._decoder, self._runner.compiler.is_on, self._states.addresses)
        passes = max(request.max_new_tokens for request in requests)
        uses_onednn = FastPath.CPU_MATMUL in self._paths
        kv_slots = self._affordable_kv_slots(
            requests, len(requests) if params.will_continue else batch_slots
        )
        kept: list[Prefix] = []
        try:
            self._cache.resize(kv_slots, np.arange(1, self._cache.capacity))
            scheduler = Scheduler(
                requests, batch_slots, kv_slots, self._prefixes, self._runner.mixers
            )
            with (
                self._cache.attached(),
                self._states.attached(),
                self._packed.in_use(model, passes, batch_slots) if uses_onednn else nullcontext(),
            ):
                yield scheduler, graphs
            if FastPath.KEPT_PREFIX in self._paths:
                kept = scheduler.worth_keeping
        finally:
            self._keep(kept)

    def _new_decoder(self, batch_slots: int, width: int) -> Decoder:
        parts = self._runner, self._cache, self._states, self._tokens, self._value_function
        return Decoder(*parts, batch_slots, width)

    def _affordable_states(self) -> int:
        """For how many rows there is room to hold the mixers' states."""
        if not (size := self._states.bytes_per_row):
            return sys.maxsize
        return int(_STATES_SHARE_OF_FREE_MEMORY * free_bytes(self._runner.device)) // size

    def _affordable_kv_slots(self, requests: Sequence[Request], batch_slots: int) -> int:
        free, size = free_bytes(self._runner.device), self._cache.bytes_per_kv_slot
        affordable = int(CACHES_SHARE_OF_FREE_MEMORY * free) // size
        longest = max(requests, key=lambda request: request.max_length)
        if affordable <= longest.max_length:
            raise InputError(
                f"A prompt of {len(longest.prompt)} tokens with {longest.max_new_tokens} new ones "
                f"needs {longest.max_length * size / 2**30:.3g} GB of KV cache, and "
                f"{affordable * size / 2**30:.3g} GB are free for it. Lower max_new_tokens, "
                "shorten the prompt, or train an adapter instead of all weights."
            )
        needed = self._cache.capacity + kv_slots_needed(requests, batch_slots)
        return max(min(needed, affordable), self._cache.capacity)

    def _keep(self, prefixes: list[Prefix]) -> None:
        """Shrink the KV cache to these prefixes, plus the reserved KV slot 0."""
        kv_slots = np.unique(np.concatenate([prefix.kv_slots for prefix in (Prefix(), *prefixes)]))
        self._prefixes = []
        self._cache.resize(1 + len(kv_slots), kv_slots)
        self._prefixes = [
            p._replace(kv_slots=1 + kv_slots.searchsorted(p.kv_slots)) for p in prefixes
        ]

    def _as_prefix(self, row: Row, finished: Trajectory) -> Prefix:
        read = finished.prompt + finished.response[:-1]
        return Prefix(read, row.kv_slots[: len(read)], self._states.save(row.batch_slot))

    def _decode(
        self, rows: list[Row], lengths: list[int], graphs: Graphs | None, steps: int
    ) -> None:
        decoder = self._decoder
        room = max(row.request.max_length - lengths[row.batch_slot] for row in rows)
        longest = max(lengths[row.batch_slot] for row in rows)
        size = len(rows) if graphs is None else bucket(len(rows))
        # The Triton kernel needs the block table's full width, and stops at each row's end itself.
        is_cut = FastPath.DECODE_KERNEL not in self._paths
        decoder.select(rows, size)
        for done in range(min(room, steps)):
            step = partial(decoder.step, size, longest + done if is_cut else decoder.width)
            step() if graphs is None else graphs.run((size, self._tokens.rules), step)

    def _finished(self, rows: list[Row], params: SamplingParams) -> tuple[list[Row], list[int]]:
        """The finished rows, and each batch slot's length. Makes the host wait for the device."""
        state = self._decoder.state
        lengths, is_running = torch.stack([state.lengths, state.is_running]).tolist()
        if params.stop_strings is not None:
            tokens = state.tokens[:, : max(lengths)].cpu()
            for row in rows:
                start = len(row.request.prompt)
                response = tokens[row.batch_slot, start : lengths[row.batch_slot]].tolist()
                if end := params.stop_strings.first_end(response, row.checked):
                    lengths[row.batch_slot], is_running[row.batch_slot] = start + end, False
                    self._decoder.stop(row, start + end)
                row.checked = len(response)
        return [row for row in rows if not is_running[row.batch_slot]], lengths

    def _trajectories(
        self, rows: list[Row], lengths: list[int], params: SamplingParams
    ) -> Iterator[tuple[Row, Trajectory]]:
        if not rows:
            return
        state, batch_slots = self._decoder.state, [row.batch_slot for row in rows]
        tokens, logprobs = state.tokens[batch_slots].cpu(), state.logprobs[batch_slots].cpu()
        for place, row in enumerate(rows):
            own = slice(len(row.request.prompt), lengths[row.batch_slot])
            response, known = tokens[place, own].tolist(), {}
            if self._value_function is not None:
                trunk = self._cache.trunk
                known = {
                    "values": state.values[row.batch_slot, own].clone(),
                    "trunk": None if trunk is None else (trunk[row.kv_slots[: own.stop - 1]],),
                }
            yield row, params.trajectory(row.request, response, logprobs[place, own], **known)
