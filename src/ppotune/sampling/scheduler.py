"""Decides which requests run, and assigns their batch slots and KV slots."""

from bisect import bisect
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ppotune.forward.attention import Indices
from ppotune.forward.mixers import Mixer
from ppotune.forward.packing import common_prefix_length
from ppotune.sampling.params import Request
from ppotune.sampling.state_cache import Snapshot
from ppotune.types import Tokens


class Prefix(NamedTuple):
    """Tokens whose keys and values are in the cache."""

    tokens: Tokens = ()
    kv_slots: Indices = np.zeros(0, np.int64)
    state: Snapshot | None = None
    """A hybrid's states after these tokens. The row that prefills them fills it in."""


@dataclass
class Row:
    """A request that is running."""

    index: int
    request: Request
    batch_slot: int
    kv_slots: Indices
    """One KV slot for each position up to the request's `max_length`."""
    shared: int
    """How many leading KV slots an earlier row fills, so that this row need not prefill them."""
    snapshots: tuple[Snapshot, Snapshot]
    """Until the row is prefilled: the states that its prefill starts from, and ends with."""
    checked: int = 0
    """How many response tokens have been searched for stop strings."""

    @property
    def unread(self) -> int:
        """How many tokens to prefill. A decode step reads the prompt's last."""
        return len(self.request.prompt) - 1 - self.shared


def kv_slots_needed(requests: Sequence[Request], batch_slots: int) -> int:
    """Enough KV slots that only the batch slots limit how many requests run at once."""
    prompts = sorted(request.prompt for request in requests)
    shared = sum(map(common_prefix_length, prompts, prompts[1:]))
    sizes = sorted((request.max_length for request in requests), reverse=True)
    return min(sum(sizes) - shared + len(sizes), sum(sizes[:batch_slots]))


class Scheduler:
    """Admits requests as batch slots and KV slots come free.

    A row reserves all the KV slots that it can grow to, so none is ever evicted. A prefix that a
    prompt shares with the one before it, or with a `cached` prefix, is stored and prefilled once.
    The states of `mixers` cannot be cut back, so a hybrid shares only whole prefixes.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        batch_slots: int,
        kv_slots: int,
        cached: Sequence[Prefix],
        mixers: Sequence[Mixer],
    ) -> None:
        self._has_states, self._resumes = bool(mixers), all(mixer.resumes for mixer in mixers)
        # Sorting puts prompts with a common prefix next to each other.
        self._waiting = deque(sorted(enumerate(requests), key=lambda item: item[1].prompt))
        self._free_batch_slots = list(reversed(range(batch_slots)))
        self._refcounts = np.zeros(kv_slots, np.int32)
        self._refcounts[0] = 1  # KV slot 0 takes the writes of idle batch slots.
        self._cached = sorted(map(self._held, cached), key=lambda prefix: prefix.tokens)
        self._latest, self._retired = Prefix(), list[Prefix]()
        self.running: list[Row] = []

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self.running)

    @property
    def worth_keeping(self) -> list[Prefix]:
        return [self._latest, *self._retired]

    def admit(self) -> list[Row]:
        """Start the waiting requests that fit. Prefill the new rows in the order returned."""
        admitted: list[Row] = []
        free = Prefix().kv_slots
        while self._waiting and self._free_batch_slots:
            index, request = self._waiting[0]
            self._set_latest(self._longest_known(read := request.prompt[:-1]))
            needed = request.max_length - len(self._latest.tokens)
            if needed > len(free):
                free = self._free_kv_slots(needed)
            if needed > len(free):
                break
            kv_slots, free = np.concatenate([self._latest.kv_slots, free[:needed]]), free[needed:]
            self._refcounts[kv_slots] += 1
            self._waiting.popleft()
            batch_slot, shared = self._free_batch_slots.pop(), len(self._latest.tokens)
            start = [] if self._latest.state is None else self._latest.state
            end = start if shared == len(read) else []
            admitted.append(Row(index, request, batch_slot, kv_slots, shared, (start, end)))
            self._set_latest(Prefix(read, kv_slots[: len(read)], end))
        self.running += admitted
        return admitted

    def retire(self, row: Row, kept: Prefix | None) -> None:
        """Free the row. Its leading tokens, `kept`, stay cached for later while there is room."""
        if kept is not None:
            self._retired.append(self._held(kept))
        self._refcounts[row.kv_slots] -= 1
        self._free_batch_slots.append(row.batch_slot)
        self.running = [other for other in self.running if other is not row]

    def _longest_known(self, tokens: Tokens) -> Prefix:
        place = bisect(self._cached, tokens, key=lambda prefix: prefix.tokens)
        candidates = [self._latest, *self._cached[max(place - 1, 0) : place + 1]]
        best = max(candidates, key=lambda prefix: self._shareable(prefix, tokens))
        length = self._shareable(best, tokens)
        is_whole = length == len(best.tokens)
        return best if is_whole else Prefix(tokens[:length], best.kv_slots[:length])

    def _shareable(self, prefix: Prefix, tokens: Tokens) -> int:
        length = common_prefix_length(prefix.tokens, tokens)
        # A state that the coming prefill has yet to fill in serves only rows with no prefill.
        serves = length == len(tokens) or (self._resumes and prefix.state)
        return length if not self._has_states or (serves and length == len(prefix.tokens)) else 0

    def _free_kv_slots(self, needed: int) -> Indices:
        """The unused KV slots. If there are fewer than `needed`, evict cached prefixes first."""
        if np.count_nonzero(self._refcounts == 0) < needed:
            for prefix in (*self._cached, *self._retired):
                self._refcounts[prefix.kv_slots] -= 1
            self._cached, self._retired = [], []
        return np.flatnonzero(self._refcounts == 0)

    def _held(self, prefix: Prefix) -> Prefix:
        self._refcounts[prefix.kv_slots] += 1
        return prefix

    def _set_latest(self, prefix: Prefix) -> None:
        self._refcounts[self._latest.kv_slots] -= 1
        self._latest = self._held(prefix)
