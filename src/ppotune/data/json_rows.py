"""Reads JSON and JSON Lines, told apart by content, in row-wise and column-wise layouts."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from ppotune.data.chats import is_turn
from ppotune.data.table import Table, by_preference, column_key
from ppotune.errors import InputError

_START_OF_A_VALUE = re.compile(r"[^\s,]")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(k for k in keys if keys.count(k) > 1)!r} stands twice")
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def read_json(text: str, path: Path, columns: tuple[str, ...]) -> Table:
    def where(offset: int) -> str:
        return f"{path}, line {text.count(chr(10), 0, offset) + 1}"

    def values_from(end: int) -> Iterator[tuple[int, Any]]:
        while start := _START_OF_A_VALUE.search(text, end):
            try:
                value, end = _DECODER.raw_decode(text, start.start())
            except json.JSONDecodeError as failure:
                cause = f"{where(failure.pos)}, column {failure.colno}: {failure.msg}"
                raise InputError(f"{cause}. Mend the JSON there.") from failure
            except (ValueError, RecursionError) as failure:
                cause = f"{where(start.start())} or below: {failure}"
                raise InputError(f"{cause}. Mend the JSON there.") from failure
            yield start.start(), value

    values = dict(values_from(0))
    offsets, rows = list(values), list(values.values())
    whole = rows[0] if len(rows) == 1 else None
    if isinstance(whole, list):
        return Table(whole, lambda n: where(next(islice(values_from(offsets[0] + 1), n, None))[0]))
    return unpack(whole, str(path), columns) or Table(rows, lambda row: where(offsets[row]))


def unpack(whole: Any, name: str, columns: tuple[str, ...]) -> Table | None:
    """Extract the rows from a mapping that holds many. None for a single row or a non-mapping."""
    if not isinstance(whole, Mapping):
        return None
    lists = [key for key, value in whole.items() if isinstance(value, list)]
    # Beside the one list of rows, a key such as "query" describes the file.
    for wanted in by_preference(columns)[: 1 if len(lists) == 1 else None]:
        if named := [value for key, value in whole.items() if column_key(str(key)) in wanted]:
            break
    # A chat is a list and its turns are dicts, but neither is a column.
    if any(not isinstance(x, list | dict) or any(map(is_turn, [x, *x])) for x in named):
        return None
    if len(lists) == 1 and (not named or all(map(_is_record, whole[lists[0]]))):
        return Table(whole[lists[0]], lambda row: f"{name}, {lists[0]}[{row}]")
    if named:
        rows = _transposed(whole, name, dict if isinstance(named[0], dict) else list)
    elif {"columns", "data"} <= set(lists):  # pandas' orient="split"
        names, data = list(map(str, whole["columns"])), whole["data"]
        if not all(isinstance(row, list) and len(row) == len(names) for row in data):
            raise InputError(f"{name}: a row of its data does not fit its columns. Save it anew.")
        rows = [dict(zip(names, row, strict=True)) for row in data]
    elif all(isinstance(value, dict) for value in whole.values()):  # orient="index"
        rows = list(whole.values())
    else:
        return None
    return Table(rows, lambda row: f"{name}, row {row + 1}")


def _is_record(value: Any) -> bool:
    return isinstance(value, dict) and not is_turn(value)


def _transposed(whole: Mapping[Any, Any], name: str, kind: type[Any]) -> list[dict[Any, Any]]:
    """Turn columns of type `kind` (lists or pandas' dicts) into rows, repeating other values."""
    found = {key: value for key, value in whole.items() if isinstance(value, kind)}
    columns = found if kind is dict else {key: dict(enumerate(found[key])) for key in found}
    first = next(iter(columns))
    if uneven := [key for key in columns if columns[key].keys() != columns[first].keys()]:
        raise InputError(
            f"{name}: the columns {first} and {uneven[0]} do not have the same rows. Give each a "
            "value for every row."
        )
    return [{**whole, **{key: columns[key][row] for key in columns}} for row in columns[first]]
