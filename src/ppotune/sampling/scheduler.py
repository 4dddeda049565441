"""Decides which requests run, and in which slot and cells. It touches no tensor."""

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


def cells_needed(requests: Sequence[Request], slots: int, prefix: Prefix) -> int:
    """Enough cells that only the slots limit how many requests run at once."""
    prompts = sorted(request.prompt for request in requests)
    shared = sum(map(common_prefix_length, prompts, prompts[1:]))
    sizes = sorted((request.max_length for request in requests), reverse=True)
    return 1 + len(prefix.tokens) + min(sum(sizes) - shared + len(sizes), sum(sizes[:slots]))


class Scheduler:
    """Admits requests as slots and cells come free. A row reserves all that it can grow to, so none
    is ever evicted.
    """

    def __init__(self, requests: Sequence[Request], slots: int, cells: int, prefix: Prefix) -> None:
        # In this order, each prompt follows the one with which it has the most in common.
        self._waiting = deque(sorted(enumerate(requests), key=lambda item: item[1].prompt))
        self._free_slots = list(reversed(range(slots)))
        self._users = np.zeros(cells, np.int32)
        self._users[0] = 1
        self.running: list[Row] = []
        self.prefix = Prefix()
        self._hold(prefix)

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self.running)

    def admit(self) -> list[Row]:
        """The rows that join now. Each must be prefilled, in this order."""
        admitted: list[Row] = []
        free = self._users[:0].astype(np.int64)
        while self._waiting and self._free_slots:
            index, request = self._waiting[0]
            prompt, shared = (
                request.prompt,
                common_prefix_length(self.prefix.tokens, request.prompt),
            )
            if not admitted or admitted[-1].request.prompt != prompt:
                # The cache holds no logits, so a prompt's last token is read again.
                shared = min(shared, len(prompt) - 1)
            self._hold(Prefix(prompt[:shared], self.prefix.cells[:shared]))
            needed = request.max_length - shared
            if needed > len(free):
                free = np.flatnonzero(self._users == 0)
            if needed > len(free):
                break
            cells, free = np.concatenate([self.prefix.cells, free[:needed]]), free[needed:]
            self._users[cells] += 1
            self._hold(Prefix(prompt, cells[: len(prompt)]))
            self._waiting.popleft()
            admitted.append(Row(index, request, self._free_slots.pop(), cells, shared))
        self.running += admitted
        return admitted

    def retire(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._users[row.cells] -= 1
            self._free_slots.append(row.slot)
        gone = {row.slot for row in rows}
        self.running = [row for row in self.running if row.slot not in gone]

    def _hold(self, prefix: Prefix) -> None:
        """Keep these cells for the next prompt, even once their own row has left."""
        self._users[self.prefix.cells] -= 1
        self._users[prefix.cells] += 1
        self.prefix = prefix
