"""JSON and JSON Lines, told apart by what the file holds, and the layouts of rows in them."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from ppotune.data.chats import is_turn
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
    table = unpack(whole, str(path), prompt_columns) if isinstance(whole, dict) else None
    return table or Table(values, lambda row: where(offsets[row]))


def unpack(whole: Mapping[Any, Any], name: str, prompt_columns: tuple[str, ...]) -> Table | None:
    """The rows in an object that holds many, or None if it is a row itself."""
    named = [value for key, value in whole.items() if plain_name(str(key)) in prompt_columns]
    lists = [key for key, value in whole.items() if isinstance(value, list)]
    if not all(map(_is_column, named)):
        return None
    if len(lists) == 1 and (not named or all(map(_is_record, whole[lists[0]]))):
        return Table(whole[lists[0]], lambda row: f"{name}, {lists[0]}[{row}]")
    if named:
        rows = _transposed(whole, name)
    elif {"columns", "data"} <= set(lists):  # pandas' orient="split"
        names, data = list(map(str, whole["columns"])), whole["data"]
        if not all(isinstance(row, list) and len(row) == len(names) for row in data):
            raise InputError(f"{name}: a row of its data does not fit its columns. Save it anew.")
        rows = [dict(zip(names, row, strict=True)) for row in data]
    elif all(isinstance(value, dict) for value in whole.values()):  # orient="index"
        rows = list(whole.values())
    else:
        return None
    return Table(rows, lambda row: f"{name}, row {row + 1}", differs_from_v1=True)


def _is_record(value: Any) -> bool:
    return isinstance(value, dict) and not is_turn(value)


def _is_column(value: Any) -> bool:
    """A list, or pandas' object of values by index; but neither a chat nor one of its turns."""
    return isinstance(value, list | tuple | dict) and not any(map(is_turn, [value, *value]))


def _transposed(whole: Mapping[Any, Any], name: str) -> list[dict[Any, Any]]:
    """A value that is no column belongs to every row."""
    columns = {
        key: value if isinstance(value, dict) else dict(enumerate(value))
        for key, value in whole.items()
        if isinstance(value, list | tuple | dict)
    }
    first, *others = columns
    for other in others:
        if columns[other].keys() != columns[first].keys():
            raise InputError(
                f"{name}: the columns {first} and {other} do not have the same rows. Give each "
                "a value for every row."
            )
    return [{**whole, **{key: columns[key][row] for key in columns}} for row in columns[first]]


def _skip(pattern: re.Pattern[str], text: str, offset: int) -> int:
    match = pattern.match(text, offset)
    return match.end() if match else offset


def _items(text: str, start: int) -> Iterator[int]:
    """Where each item of the array at `start` begins."""
    end = start + 1
    while True:
        yield (offset := _skip(_SEPARATOR, text, end))
        _, end = _DECODER.raw_decode(text, offset)
