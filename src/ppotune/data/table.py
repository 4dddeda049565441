"""The raw rows of a source, before they are turned into prompts."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real
from pathlib import Path
from typing import Any

MAX_ROW_CHARACTERS = 1_000_000
QUESTION_COLUMNS = ("question", "problem", "query")
"""One of these is the prompt if no other column could be the prompt or a part of it."""
ANY_COLUMN = "*"
"""Among the columns that may hold the prompt, it means that a row needs none of them."""


@dataclass(frozen=True)
class Table:
    rows: Sequence[Any]
    where: Callable[[int], str]
    """Maps a row's index to its location for error messages, such as "prompts.csv, line 7"."""
    folder: Callable[[int], Path] = lambda _: Path()
    """Maps a row's index to the folder that its images' paths are relative to."""


@lru_cache(maxsize=1024)
def column_key(column: str) -> str:
    """Normalise a column name's case and spacing, so that it can be a keyword argument."""
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def is_missing(cell: Any) -> bool:
    """pandas gives an empty cell as NaN, which alone differs from itself."""
    return cell is None or (isinstance(cell, Real) and bool(cell != cell))


def by_preference(columns: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The sets of columns to look for in turn: a question is the prompt only if nothing else is."""
    first = tuple(name for name in columns if name not in (*QUESTION_COLUMNS, ANY_COLUMN))
    return [first, columns] if "prompt" in first else [columns]
