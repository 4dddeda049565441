"""What a row means: plain text, a chat, or an Alpaca instruction, and its other columns."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from string import Formatter
from typing import Any

from ppotune.data.table import MAX_ROW_CHARACTERS, plain_name
from ppotune.errors import InputError

Messages = list[dict[str, Any]]

ALPACA_TEMPLATE = "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
ALPACA_TEMPLATE_WITHOUT_INPUT = "### Instruction:\n{instruction}\n\n### Response:\n"
_PROMPT_COLUMNS = ("prompt", "messages", "instruction")


@dataclass(frozen=True)
class Prompt:
    content: str | Messages
    columns: dict[str, Any]
    """What the reward gets beside the texts."""


@dataclass(frozen=True)
class RowReader:
    """Errors say what is wrong with a row; the caller adds where it is."""

    column: str | None = None
    template: str | None = None

    @property
    def prompt_columns(self) -> tuple[str, ...]:
        """The columns that mark a row's prompt, the first that is present winning."""
        if self.column is not None:
            return (plain_name(self.column),)
        if self.template is not None:
            return tuple(map(plain_name, _placeholders(self.template)))
        return _PROMPT_COLUMNS

    def __call__(self, row: Any) -> Prompt:
        if isinstance(row, Mapping):
            return self._from_columns(dict(row))
        if self.column is not None:
            raise InputError(f"the row has no columns, so no {self.column}. Drop prompt_column.")
        if self.template is not None:
            return self._from_columns({"prompt": _text(row)})
        return _prompt(row, {})

    def _from_columns(self, row: dict[str, Any]) -> Prompt:
        keys = {plain_name(str(key)): key for key in row}
        if self.template is not None:
            return _templated(self.template, row, keys)
        name = next((name for name in self.prompt_columns if name in keys), None)
        if name is None:
            raise InputError(
                f"there is no column {' or '.join(self.prompt_columns)} among {list(row)}. Name "
                "the right one with prompt_column."
            )
        if name == "instruction" and self.column is None:
            _text(row[keys[name]])
            has_input = str(row.get(keys.get("input", "")) or "").strip()
            return _templated(
                ALPACA_TEMPLATE if has_input else ALPACA_TEMPLATE_WITHOUT_INPUT, row, keys
            )
        content = row.pop(keys[name])
        if name == "messages" and isinstance(content, str):
            # A CSV cell holds a chat as JSON.
            with suppress(ValueError):
                content = json.loads(content)
        return _prompt(content, row)


@cache
def _placeholders(template: str) -> list[str]:
    try:
        names = [name for _, name, _, _ in Formatter().parse(template) if name is not None]
    except ValueError as failure:
        raise InputError(f"prompt_template is broken: {failure}. Double literal braces.") from None
    if not names or not all(name.isidentifier() for name in names):
        raise InputError("prompt_template must name columns in braces, as in 'Q: {prompt} A:'.")
    return names


def _templated(template: str, row: dict[str, Any], keys: dict[str, str]) -> Prompt:
    values = {}
    for name in _placeholders(template):
        if plain_name(name) not in keys and name != "input":
            raise InputError(f"prompt_template needs a column {name}, and there are {list(row)}.")
        value = row.get(keys.get(plain_name(name), ""))
        values[name] = "" if value is None else value
    text = _text(template.format(**values))
    if "instruction" in keys and "output" in keys:
        row.setdefault("original_output", text + str(row[keys["output"]] or ""))
    return Prompt(text, row)


def _prompt(content: Any, columns: dict[str, Any]) -> Prompt:
    if isinstance(content, str) or not isinstance(content, Sequence):
        return Prompt(_text(content), columns)
    if not all(
        isinstance(turn, Mapping) and {"role", "content"} <= turn.keys() for turn in content
    ):
        raise InputError(
            f"the prompt is {reprlib.repr(content)}. Give text, or a list of messages that each "
            "have a role and a content."
        )
    messages = [dict(turn) for turn in content]
    if messages and messages[-1]["role"] == "assistant":
        columns.setdefault("original_output", messages.pop()["content"])
    _text("".join(str(turn["content"]) for turn in messages))
    return Prompt(messages, columns)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"the prompt is {reprlib.repr(value)}, not text. Put it in quotes.")
    if len(value) > MAX_ROW_CHARACTERS:
        raise InputError(
            f"the prompt has {len(value):,} characters, over the limit of "
            f"{MAX_ROW_CHARACTERS:,}. Shorten or split it."
        )
    if not value.strip():
        raise InputError("the prompt is empty. Fill it in, or remove the row.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError("the prompt holds half of a surrogate pair. Remove it.") from None
    return value
