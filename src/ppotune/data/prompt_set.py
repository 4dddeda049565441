"""A set of prompts. Rows are validated up front, and tokenized only when they are drawn."""

import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ppotune.data.files import is_text
from ppotune.data.rows import Prompt, RowReader
from ppotune.data.sources import is_stream, locate, open_table
from ppotune.data.stream import Stream
from ppotune.data.table import Table
from ppotune.errors import InputError, warn

_ROWS_CHECKED_OF_A_LAZY_SOURCE = 1000
_ROWS_IN_A_CHECKSUM = 1000
_MOST_HELD_OUT = 64
_FEWEST_TO_SPLIT = 20
# How many rows of a stream to read up front. A stream that ends sooner is treated as a list. A
# generator usually wraps a list, which needs shuffling; an IterableDataset is usually slow to read.
_HEAD_OF_A_DATASET = 4096
_HEAD_OF_AN_ITERATOR = 50_000
_MOST_STREAMED_FOR_EVALUATION = 100_000


@dataclass(frozen=True)
class PromptSet:
    table: Table
    reader: RowReader
    members: Sequence[int]
    """The indices of the table's rows that belong to this set."""
    columns: frozenset[str]
    """The names of the columns, from any row, that are passed on to the reward."""
    stream: Stream | None = None
    """The stream that training draws from, if the table holds only its first rows."""
    examples: tuple[Prompt, ...] = ()
    """The first row of each kind that a chat template may treat differently."""

    @classmethod
    def load(
        cls,
        source: Any,
        label: str,
        reader: RowReader,
        encoding: str | None = None,
        least_head: int = 0,
    ) -> "PromptSet":
        """`label` names the source in errors. At least `least_head` rows of a stream are read."""
        stream = None
        if is_stream(source):
            size = _HEAD_OF_AN_ITERATOR if isinstance(source, Iterator) else _HEAD_OF_A_DATASET
            stream = Stream(source, max(size, least_head))
            source, stream = stream.head, None if stream.is_short else stream
        table = open_table(source, label, reader.prompt_columns, encoding)
        if not len(table.rows):
            name = source if isinstance(source, str | os.PathLike) else label
            raise InputError(f"{name} holds no prompts. Give at least one.")
        unchecked = cls(table, reader, range(len(table.rows)), frozenset(), stream)
        in_memory = isinstance(table.rows, list | tuple)
        checked = unchecked.members[: None if in_memory else _ROWS_CHECKED_OF_A_LAZY_SOURCE]
        columns: set[str] = set()
        examples: dict[object, Prompt] = {}
        for prompt in map(unchecked.__getitem__, checked):
            columns.update(prompt.columns)
            opener = None if isinstance(prompt.content, str) else str(prompt.content[0]["role"])
            examples.setdefault((opener, *prompt.template_options, *prompt.remarks), prompt)
        return replace(unchecked, columns=frozenset(columns), examples=tuple(examples.values()))

    @classmethod
    def load_for_evaluation(
        cls, source: Any, reader: RowReader, encoding: str | None = None
    ) -> "PromptSet":
        prompts = cls.load(source, "eval_prompts", reader, encoding, _MOST_STREAMED_FOR_EVALUATION)
        if prompts.stream:
            raise InputError(
                f"eval_prompts is a stream that has not ended after {len(prompts):,} rows, and "
                "each evaluation takes all. Give a part of it, such as dataset.take(64)."
            )
        return prompts

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int) -> Prompt:
        number = int(self.members[index])
        return self._read(number, self.table.rows[number])

    def _read(self, number: int, row: Any) -> Prompt:
        try:
            return self.reader(row)
        except InputError as fault:
            raise InputError(f"{self.table.where(number)}: {fault}") from None

    def split(self, held_out: int, seed: int) -> tuple["PromptSet", "PromptSet"]:
        """Split at random into a training set and `held_out` rows for evaluation."""
        if held_out >= len(self):
            raise InputError(
                f"eval_size is {held_out}, which leaves none of the {len(self)} prompts to train "
                "on. Lower it, or give eval_prompts."
            )
        order = np.asarray(self.members)[np.random.default_rng(seed).permutation(len(self))]
        rest, chosen = (np.sort(part).tolist() for part in (order[held_out:], order[:held_out]))
        return replace(self, members=rest), replace(self, members=chosen, stream=None)

    def first(self, count: int) -> "PromptSet":
        return replace(self, members=self.members[:count], stream=None)

    def draw(self, start: int, count: int, seed: int) -> list[Prompt]:
        """Draw `count` prompts from position `start`, reshuffling each epoch unless streaming.

        The order follows from the seed alone, so a run can resume anywhere.
        """
        if self.stream:
            held_out = set(range(len(self.table.rows))).difference(self.members)
            return [self._read(*row) for row in self.stream.take(start, count, held_out)]
        places = [divmod(position, len(self)) for position in range(start, start + count)]
        epochs = {epoch for epoch, _ in places}
        orders = {e: np.random.default_rng([seed, e]).permutation(len(self)) for e in epochs}
        return [self[orders[epoch][offset]] for epoch, offset in places]

    def checksum(self) -> int:
        """A fingerprint of the set's size and of an evenly spaced sample of its prompts."""
        return zlib.crc32(repr([len(self), *(each.content for each in self._sample())]).encode())

    def _sample(self) -> Iterator[Prompt]:
        return (self[i] for i in range(0, len(self), max(1, len(self) // _ROWS_IN_A_CHECKSUM)))


def load_prompt_sets(
    source: Any,
    eval_source: Any,
    reader: RowReader,
    *,
    eval_size: int | None,
    seed: int,
    encoding: str | None = None,
) -> tuple[PromptSet, PromptSet | None]:
    """The prompts to train on, and any to evaluate on."""
    if eval_source is not None and eval_size is not None:
        raise InputError("eval_prompts and eval_size exclude each other. Give one of them.")
    if encoding and not any(map(_names_text_files, (source, eval_source))):
        raise InputError("encoding is for text files, and the prompts are in none. Leave it out.")
    least_head = min(eval_size or 0, _MOST_STREAMED_FOR_EVALUATION) + 1
    prompts = PromptSet.load(source, "prompts", reader, encoding, least_head)
    if eval_source is not None:
        return prompts, PromptSet.load_for_evaluation(eval_source, reader, encoding)
    if eval_size == 0:
        return prompts, None
    if eval_size is None and len(prompts) < _FEWEST_TO_SPLIT:
        warn(
            f"With only {len(prompts)} prompts none is held out, so evaluation uses the training "
            "prompts. Give eval_prompts or eval_size to judge on unseen ones."
        )
        return prompts, prompts
    return prompts.split(eval_size or min(len(prompts) // 10, _MOST_HELD_OUT), seed)


def _names_text_files(source: Any) -> bool:
    place = locate(source, "prompts") if isinstance(source, str | os.PathLike) else None
    return isinstance(place, list) and any(not p.is_dir() and is_text(p) for p in place)
