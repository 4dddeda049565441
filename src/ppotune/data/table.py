"""Rows as they come from a source, before anything is made of them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

MAX_ROW_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class Table:
    rows: Sequence[Any]
    where: Callable[[int], str]
    """Names a row's place for an error, such as "prompts.csv, line 7"."""


@lru_cache(maxsize=1024)
def plain_name(column: str) -> str:
    """A column's name whatever its case and spacing, fit to be a keyword argument."""
    return re.sub(r"[\s-]+", "_", column.strip().lower())
