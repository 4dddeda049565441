"""Prompts from an iterable without a length, which may be infinite."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from itertools import chain, islice, starmap, tee
from typing import Any

import numpy as np

from ppotune.errors import InputError

_Read = Callable[[int, Any], Any]
"""Reads a row, given its index in the source. None skips the row."""


class Stream:
    """Cycles through a source in its own order. The first rows, `head`, are read up front.

    No state is checkpointed: a resumed run reads the source again up to its position.
    """

    def __init__(self, source: Iterable[Any], head_size: int) -> None:
        self._source, rest = source, iter(source)
        self.head = list(islice(rest, head_size))
        self.is_short = len(self.head) < head_size
        # An iterator cannot be restarted, so `tee` buffers the rows that it has yielded.
        self._rest = tee(rest, 1)[0] if isinstance(source, Iterator) else rest
        self._rows: Iterator[Any] | None = None
        self._position = 0
        self._random_states = _random_states()

    def take(self, start: int, count: int, read: _Read) -> list[Any]:
        """`count` rows as `read` gives them. `start` does not count the rows that it skips."""
        if self._rows is None or start < self._position:
            self._rows, self._position = self._passes(read, self._rows is None), 0
        skipped, self._position = start - self._position, start + count
        with self._own_randomness():
            return list(islice(self._rows, skipped, skipped + count))

    def _passes(self, read: _Read, is_first: bool) -> Iterator[Any]:
        while True:
            if isinstance(self._source, Iterator):
                rows: Iterable[Any] = chain(self.head, copy(self._rest))
            else:
                rows = chain(self.head, self._rest) if is_first else self._source
            is_first, is_empty = False, True
            for row in filter(None, starmap(read, enumerate(rows))):
                is_empty = False
                yield row
            if is_empty:
                raise InputError(
                    "The stream of prompts ended, and does not start again. Extend it."
                )

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """Use the stream's own RNG states: ranks are seeded differently, but need equal rows."""
        outer = _random_states()
        for restore, state in self._random_states:
            restore(state)
        try:
            yield
        finally:
            self._random_states = _random_states()
            for restore, state in outer:
                restore(state)


def _random_states() -> list[tuple[Callable[[Any], Any], Any]]:
    states: list[Any] = [
        (random.setstate, random.getstate()),
        (np.random.set_state, np.random.get_state()),
    ]
    if torch := sys.modules.get("torch"):
        states.append((torch.set_rng_state, torch.get_rng_state()))
    return states
