"""Decides which requests run, and in which slot and cells. It touches no tensor."""

from bisect import bisect
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ppotune.forward.attention import Indices
from ppotune.forward.packing import common_prefix_length
from ppotune.sampling.params import Request
from ppotune.types import Tokens


class Prefix(NamedTuple):
    """Tokens whose keys and values are in the cache."""

    tokens: Tokens = ()
    cells: Indices = np.zeros(0, np.int64)


@dataclass
class Row:
    """A request that is running."""

    index: int
    request: Request
    slot: int
    cells: Indices
    """One for each position that it can reach."""
    shared: int
    """How many of its first cells an earlier row fills."""
    checked: int = 0
    """How many of its response tokens have been searched for stop strings."""


def cells_needed(requests: Sequence[Request], slots: int) -> int:
    """Enough cells that only the slots limit how many requests run at once."""
    prompts = sorted(request.prompt for request in requests)
    shared = sum(map(common_prefix_length, prompts, prompts[1:]))
    sizes = sorted((request.max_length for request in requests), reverse=True)
    return min(sum(sizes) - shared + len(sizes), sum(sizes[:slots]))


class Scheduler:
    """Admits requests as slots and cells come free.

    A row reserves all the cells that it can grow to, so none is ever evicted. What a prompt has in
    common with the one before it, or with a `cached` prefix, is stored and read once.
    """

    def __init__(
        self, requests: Sequence[Request], slots: int, cells: int, cached: Sequence[Prefix]
    ) -> None:
        # In this order, each prompt follows the one with which it has the most in common.
        self._waiting = deque(sorted(enumerate(requests), key=lambda item: item[1].prompt))
        self._free_slots = list(reversed(range(slots)))
        self._refcounts = np.zeros(cells, np.int32)
        self._refcounts[0] = 1  # Cell 0 takes the writes of idle slots.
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
        """The rows that join now. Their prompts must be read in this order."""
        admitted: list[Row] = []
        free = Prefix().cells
        while self._waiting and self._free_slots:
            index, request = self._waiting[0]
            is_twin = bool(admitted) and admitted[-1].request.prompt == request.prompt
            # The cache holds no logits, so only a twin can share a prompt's last token.
            self._set_latest(self._longest_known(request.prompt[: None if is_twin else -1]))
            needed = request.max_length - len(self._latest.tokens)
            if needed > len(free):
                free = self._free_cells(needed)
            if needed > len(free):
                break
            cells, free = np.concatenate([self._latest.cells, free[:needed]]), free[needed:]
            self._refcounts[cells] += 1
            self._waiting.popleft()
            slot, shared = self._free_slots.pop(), len(self._latest.tokens)
            admitted.append(Row(index, request, slot, cells, shared))
            self._set_latest(Prefix(request.prompt, cells[: len(request.prompt)]))
        self.running += admitted
        return admitted

    def retire(self, row: Row, kept: Tokens = ()) -> None:
        """The cells of its first tokens, `kept`, stay for a later call while there is room."""
        if kept:
            self._retired.append(self._held(Prefix(kept, row.cells[: len(kept)])))
        self._refcounts[row.cells] -= 1
        self._free_slots.append(row.slot)
        self.running = [other for other in self.running if other is not row]

    def _longest_known(self, tokens: Tokens) -> Prefix:
        place = bisect(self._cached, tokens, key=lambda prefix: prefix.tokens)
        candidates = [self._latest, *self._cached[max(place - 1, 0) : place + 1]]
        lengths = [common_prefix_length(each.tokens, tokens) for each in candidates]
        length = max(lengths)
        return Prefix(tokens[:length], candidates[lengths.index(length)].cells[:length])

    def _free_cells(self, needed: int) -> Indices:
        """Prefixes that might be useful give way to a row that needs their cells."""
        if np.count_nonzero(self._refcounts == 0) < needed:
            for prefix in (*self._cached, *self._retired):
                self._refcounts[prefix.cells] -= 1
            self._cached, self._retired = [], []
        return np.flatnonzero(self._refcounts == 0)

    def _held(self, prefix: Prefix) -> Prefix:
        self._refcounts[prefix.cells] += 1
        return prefix

    def _set_latest(self, prefix: Prefix) -> None:
        self._refcounts[self._latest.cells] -= 1
        self._latest = self._held(prefix)
