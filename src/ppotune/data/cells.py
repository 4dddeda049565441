"""Reads one cell of a row, whichever file or library it came from."""

import re
import reprlib
from typing import Any

from ppotune.data.chats import parse_cell, without_arrow_padding
from ppotune.data.table import MAX_ROW_CHARACTERS, is_missing
from ppotune.errors import InputError


def prompt_text(value: Any, may_be_empty: bool = False) -> str:
    if not isinstance(value, str):
        raise InputError(f"the prompt is {reprlib.repr(value)}, not text. Put it in quotes.")
    if len(value) > MAX_ROW_CHARACTERS:
        raise InputError(
            f"the prompt has {len(value):,} characters, over the limit of "
            f"{MAX_ROW_CHARACTERS:,}. Shorten or split it."
        )
    if not (value.strip() or may_be_empty):
        raise InputError("the prompt is empty. Fill it in, or remove the row.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError("the prompt holds half of a surrogate pair. Remove it.") from None
    return value


def optional_text(cell: Any) -> str:
    """A column's text, or "" for an empty cell. A zero is not empty."""
    value = as_lists(cell)
    is_filled = not is_missing(value) and (value or isinstance(value, int | float))
    return str(value) if is_filled and str(value).strip() else ""


def as_lists(value: Any) -> Any:
    """Convert arrays and tuples to lists, since pandas holds nested lists as NumPy arrays."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return [*map(as_lists, value)] if isinstance(value, list | tuple) else value


def structured(column: str, cell: Any) -> Any:
    """A cell's value as lists and dicts, parsing it if it is a JSON string."""
    cell = as_lists(cell)
    if isinstance(cell, str) and re.match(r"\s*(\[\s*)?(\{|\]\s*$)", cell):
        if isinstance(parsed := parse_cell(cell), str):
            raise InputError(f"{column} is {reprlib.repr(cell)}, which is broken JSON. Mend it.")
        return parsed
    return (
        [structured(column, each) for each in cell]
        if isinstance(cell, list)
        else without_arrow_padding(cell)
    )
