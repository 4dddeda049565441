"""A set of prompts. Rows are validated up front, and tokenized only when they are drawn."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
from PIL import Image

from ppotune.data.chats import texts_of
from ppotune.data.fingerprints import fingerprint
from ppotune.data.images import image_key, images_in
from ppotune.data.rows import Prompt, RowReader
from ppotune.data.sources import is_stream, open_table
from ppotune.data.stream import Stream
from ppotune.data.table import Table
from ppotune.errors import InputError

# How many rows of a stream to read up front. A stream that ends sooner is treated as a list. A
# generator usually wraps a list, which needs shuffling; an IterableDataset is usually slow to read.
_HEAD_OF_A_DATASET = 4096
_HEAD_OF_AN_ITERATOR = 50_000
_MOST_STREAMED_FOR_EVALUATION = 100_000

Order = Callable[[int, int, int], Sequence[int]]
"""From the number of prompts, the seed and the epoch to the prompts that the epoch goes through."""
Keys = np.ndarray[Any, np.dtype[np.uint64]]


def _shuffled(size: int, seed: int, epoch: int) -> Any:
    return np.random.default_rng([seed, epoch]).permutation(size)


@dataclass(frozen=True, eq=False)
class PromptSet:
    table: Table
    reader: RowReader
    members: Sequence[int]
    """The indices of the table's rows that belong to this set."""
    columns: frozenset[str]
    """The names of the columns, from any row, that are passed on to the reward."""
    table_keys: Keys
    """A number for each of the table's rows. Rows that pose the same task have the same one."""
    table_fingerprint: int
    """It changes if any cell of any row does."""
    examples: tuple[Prompt, ...]
    """The first row of each kind that a chat template may treat differently."""
    rows_with_images: tuple[int, ...]
    """For each rough shape of a row's images, the table's row in which they are largest."""
    stream: Stream | None = None
    """The stream that training draws from, if the table holds only its first rows."""
    held_out_keys: frozenset[int] = field(default_factory=frozenset)
    """The tasks that are skipped wherever they come in the stream."""
    order: Order = _shuffled
    """It may leave prompts out, but equally many in each epoch."""

    @classmethod
    def load(
        cls,
        source: Any,
        label: str,
        reader: RowReader,
        encoding: str | None = None,
        least_head: int = 0,
        needs_template: Callable[[str], bool] | None = None,
    ) -> "PromptSet":
        """`label` names the source in errors. At least `least_head` rows of a stream are read.

        Args:
            needs_template: Says of the first prompt's text whether all texts become users' turns.
        """
        stream = None
        if is_stream(source):
            size = _HEAD_OF_AN_ITERATOR if isinstance(source, Iterator) else _HEAD_OF_A_DATASET
            stream = Stream(source, max(size, min(least_head, _MOST_STREAMED_FOR_EVALUATION)))
            source, stream = stream.head, None if stream.is_short else stream
        table = open_table(source, label, reader.prompt_columns, encoding, reader.is_strict)
        if not (size := len(table.rows)):
            name = source if isinstance(source, str | os.PathLike) else label
            raise InputError(f"{name} holds no prompts. Give at least one.")
        with _naming(table, 0):
            first = reader(table.rows[0], table.folder(0)).content
        if needs_template and isinstance(first, str) and needs_template(first):
            reader = replace(reader, chat=True)
        columns: set[str] = set()
        examples: dict[object, Prompt] = {}
        largest: dict[object, tuple[int, int]] = {}
        keys, whole = np.empty(size, np.uint64), 0
        # By its length, since a map-style data set need not raise at its end.
        rows = iter(table.rows)
        for number in range(size):
            with _naming(table, number):
                prompt = reader(row := next(rows), table.folder(number))
            keys[number], whole = _key(prompt, reader), fingerprint([whole, row])
            columns.update(prompt.columns)
            examples.setdefault(_kind(prompt), prompt)
            if sizes := [image.size for image in images_in(prompt.content)]:
                shape = len(sizes), *sorted({round(math.log2(w / h)) for w, h in sizes})
                pixels = sum(map(math.prod, sizes))
                largest[shape] = max(largest.get(shape, (0, 0)), (pixels, number))
        found = frozenset(columns), keys, whole, tuple(examples.values())
        return cls(
            table, reader, range(size), *found, tuple(n for _, n in largest.values()), stream
        )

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

    @property
    def keys(self) -> Keys:
        return self.table_keys.take(list(self.members))

    def subset(self, places: Sequence[int]) -> "PromptSet":
        return replace(self, members=[self.members[place] for place in places], stream=None)

    def draw(self, start: int, count: int, seed: int) -> list[Prompt]:
        """Draw `count` prompts from position `start`, reshuffling each epoch unless streaming.

        The order follows from the seed alone, so a run can resume anywhere.
        """
        if self.stream:
            skipped = set(range(len(self.table.rows))).difference(self.members)

            def unless_held_out(number: int, row: Any) -> Prompt | None:
                prompt = self._read(number, row)
                is_held_out = number in skipped or _key(prompt, self.reader) in self.held_out_keys
                return None if is_held_out else prompt

            return self.stream.take(start, count, unless_held_out)
        order = cache(partial(self.order, len(self), seed))
        places = [divmod(position, len(order(0))) for position in range(start, start + count)]
        return [self[order(epoch)[offset]] for epoch, offset in places]

    @property
    def holds_messages(self) -> bool:
        """Whether the prompts are lists of messages. A chat that is rendered already is text."""
        return not isinstance(self.examples[0].content, str)

    def try_images(self, encode: Callable[[Prompt], Any]) -> None:
        """Raise now, and name the row, if a row's images would not fit into a prompt."""
        for number in self.rows_with_images:
            with _naming(self.table, number):
                encode(self.reader(self.table.rows[number], self.table.folder(number)))

    def checksum(self) -> int:
        """A fingerprint of the tasks that this set poses, in their order."""
        return fingerprint(self.keys)

    def _read(self, number: int, row: Any) -> Prompt:
        with _naming(self.table, number):
            return self.reader(row, self.table.folder(number))


@contextmanager
def _naming(table: Table, number: int) -> Iterator[None]:
    try:
        yield
    except InputError as fault:
        raise InputError(f"{table.where(number)}: {fault}") from None
    except (OSError, Image.DecompressionBombError) as failure:
        # `datasets` decodes a row's images as it gives the row.
        raise InputError(
            f"{table.where(number)}: the row cannot be read ({failure}). Mend it, or remove it."
        ) from failure


def _key(prompt: Prompt, reader: RowReader) -> int:
    """A task is what the model reads, together with the columns that an environment reads."""
    if isinstance(chat := prompt.content, str):
        said: Any = chat.strip()
    else:
        turns = zip(chat, texts_of(chat), strict=True)
        said = [[turn["role"], text.strip(), turn.get("tool_calls")] for turn, text in turns]
        said += map(image_key, images_in(chat)) if reader.reads_images else ()
    reads = reader.environment_reads
    given = {name: value for name, value in prompt.columns.items() if reads and reads(name)}
    return fingerprint([said, prompt.template_options.get("tools"), given])


def _kind(prompt: Prompt) -> object:
    chat = [] if isinstance(prompt.content, str) else prompt.content
    turns = [(turn["role"], len(turn.get("tool_calls") or ())) for turn in chat]
    return frozenset(pairwise([None, *turns])), *prompt.template_options, *prompt.remarks
