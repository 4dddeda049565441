"""JSON and JSON Lines, told apart by what the file holds and not by its name."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ppotune.data.table import Table, plain_name
from ppotune.errors import InputError

_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"[\s,]*")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(k for k in keys if keys.count(k) > 1)!r} stands twice")
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def read_json(text: str, path: Path, prompt_columns: tuple[str, ...]) -> Table:
    def where(offset: int) -> str:
        return f"{path}, line {text.count(chr(10), 0, offset) + 1}"

    values, offsets, offset = [], [], _skip(_SPACE, text, 0)
    try:
        while offset < len(text):
            value, end = _DECODER.raw_decode(text, offset)
            values.append(value)
            offsets.append(offset)
            offset = _skip(_SEPARATOR, text, end)
    except json.JSONDecodeError as failure:
        raise InputError(
            f"{where(failure.pos)}, column {failure.colno}: {failure.msg}. Mend the JSON there."
        ) from failure
    except (ValueError, RecursionError) as failure:
        raise InputError(f"{where(offset)} or below: {failure}. Mend the JSON there.") from failure

    whole = values[0] if len(values) == 1 else None
    if isinstance(whole, list):
        return Table(whole, lambda row: where(next(islice(_items(text, offsets[0]), row, None))))
    if isinstance(whole, dict) and not any(plain_name(key) in prompt_columns for key in whole):
        lists = [key for key, value in whole.items() if isinstance(value, list)]
        if len(lists) == 1:
            return Table(whole[lists[0]], lambda row: f"{path}, {lists[0]}[{row}]")
    return Table(values, lambda row: where(offsets[row]))


def _skip(pattern: re.Pattern[str], text: str, offset: int) -> int:
    match = pattern.match(text, offset)
    return match.end() if match else offset


def _items(text: str, start: int) -> Iterator[int]:
    """Where each item of the array at `start` begins."""
    end = start + 1
    while True:
        yield (offset := _skip(_SEPARATOR, text, end))
        _, end = _DECODER.raw_decode(text, offset)
