"""A set of prompts. Rows are checked up front, and tokenised only when they are drawn."""

import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ppotune.data.rows import Prompt, RowReader
from ppotune.data.sources import open_table
from ppotune.data.table import Table
from ppotune.errors import InputError
from ppotune.training.loader import shuffled

_ROWS_CHECKED_OF_A_LAZY_SOURCE = 1000
_ROWS_IN_A_CHECKSUM = 1000


@dataclass(frozen=True)
class PromptSet:
    table: Table
    reader: RowReader
    members: Sequence[int]
    """The table's rows that belong to this set."""
    columns: frozenset[str]
    """Every other column that any row has."""

    @classmethod
    def load(cls, source: Any, label: str, reader: RowReader) -> "PromptSet":
        table = open_table(source, label, reader.prompt_columns)
        if not len(table.rows):
            name = source if isinstance(source, str | os.PathLike) else label
            raise InputError(f"{name} holds no prompts. Give at least one.")
        unchecked = cls(table, reader, range(len(table.rows)), frozenset())
        in_memory = isinstance(table.rows, list | tuple)
        checked = unchecked.members[: None if in_memory else _ROWS_CHECKED_OF_A_LAZY_SOURCE]
        columns: set[str] = set()
        for index in checked:
            columns.update(unchecked[index].columns)
        return replace(unchecked, columns=frozenset(columns))

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int) -> Prompt:
        row = int(self.members[index])
        try:
            return self.reader(self.table.rows[row])
        except InputError as fault:
            raise InputError(f"{self.table.where(row)}: {fault}") from None

    def split(self, held_out: int, seed: int) -> tuple["PromptSet", "PromptSet"]:
        """A set to train on, and `held_out` other rows."""
        if held_out >= len(self):
            raise InputError(
                f"eval_size is {held_out}, which leaves none of the {len(self)} prompts to train "
                "on. Lower it, or give eval_prompts."
            )
        order = np.asarray(self.members)[np.random.default_rng(seed).permutation(len(self))]
        rest, chosen = (np.sort(part).tolist() for part in (order[held_out:], order[:held_out]))
        return replace(self, members=rest), replace(self, members=chosen)

    def first(self, count: int) -> "PromptSet":
        return replace(self, members=self.members[:count])

    def draw(self, start: int, count: int, seed: int) -> list[Prompt]:
        """Part of an endless stream that runs through the set in a new order each time."""
        places = [divmod(position, len(self)) for position in range(start, start + count)]
        orders = {epoch: shuffled(len(self), seed, epoch) for epoch in {e for e, _ in places}}
        return [self[orders[epoch][offset]] for epoch, offset in places]

    def checksum(self) -> int:
        """Tells sets apart by their size and an even sample of their prompts."""
        sample = range(0, len(self), max(1, len(self) // _ROWS_IN_A_CHECKSUM))
        return zlib.crc32(repr([len(self), *(self[i].content for i in sample)]).encode())
