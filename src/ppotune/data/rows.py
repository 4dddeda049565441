"""What a row means: plain text, a chat, or an instruction, and its other columns."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from string import Formatter
from typing import Any

from ppotune.data.chats import Messages, as_messages, chat_in_cell, is_turn, parse_cell
from ppotune.data.table import MAX_ROW_CHARACTERS, plain_name
from ppotune.errors import InputError

_PROMPT_COLUMNS = ("prompt", "messages", "instruction", "conversations", "conversation")


@dataclass(frozen=True)
class Prompt:
    content: str | Messages
    columns: dict[str, Any]
    """What the reward gets beside the texts."""
    parts: tuple[str, ...] = field(default=(), compare=False)
    """A text that a template made: the template's own words and the row's, in turn."""
    differs_from_v1: bool = field(default=False, compare=False)
    """Whether a run with a version 1 checkpoint made another prompt of this row."""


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
        values = {name: row[key] for name, key in keys.items()}
        if self.template is not None:
            return _joined(_filled_in(self.template, values), row, values)
        name = next((name for name in self.prompt_columns if name in keys), None)
        if name is None:
            raise InputError(
                f"there is no column {' or '.join(self.prompt_columns)} among {list(row)}. Name "
                "the right one with prompt_column."
            )
        if name == "instruction" and self.column is None:
            return _instruction(row, values)
        content = row.pop(keys[name])
        if name == "messages" and isinstance(content, str):
            with suppress(ValueError, RecursionError):
                content = json.loads(content)
        return _prompt(content, row, _optional(values.get("system")))


@cache
def _placeholders(template: str) -> list[str]:
    try:
        names = [name for _, name, _, _ in Formatter().parse(template) if name is not None]
    except ValueError as failure:
        raise InputError(f"prompt_template is broken: {failure}. Double literal braces.") from None
    if not names or not all(name.isidentifier() for name in names):
        raise InputError("prompt_template must name columns in braces, as in 'Q: {prompt} A:'.")
    return names


def _filled_in(template: str, values: dict[str, Any]) -> list[str]:
    parts, formatter = [""], Formatter()
    for literal, name, spec, conversion in formatter.parse(template):
        parts[-1] += literal
        if name is None:
            continue
        if plain_name(name) not in values and name != "input":
            raise InputError(f"prompt_template needs a column {name}, and there are {[*values]}.")
        value = values.get(plain_name(name))
        try:
            value = formatter.convert_field("" if value is None else value, conversion)
            parts += [format(value, spec or ""), ""]
        except (ValueError, TypeError) as failure:
            raise InputError(f"prompt_template cannot format {name}: {failure}.") from None
    return parts


def _instruction(row: dict[str, Any], values: dict[str, Any]) -> Prompt:
    """Alpaca's and Dolly's rows. A system text and earlier exchanges stand before the last."""
    system, history = _optional(values.get("system")), _history(values.get("history"))
    given, context = _optional(values.get("input")), _optional(values.get("context"))
    parts = ["", system, "\n\n"] if system else [""]
    if isinstance(history, str):
        parts += [history, "\n\n"]
    else:
        for instruction, response in history:
            parts[-1] += "### Instruction:\n"
            parts += [instruction, "\n\n### Response:\n", response, "\n\n"]
    parts[-1] += "### Instruction:\n"
    parts.append(_text(values["instruction"]))
    if given or context:
        parts += ["\n\n### Input:\n", "\n\n".join(filter(None, [context, given]))]
    prompt = _joined([*parts, "\n\n### Response:\n"], row, values)
    is_nan = isinstance(values.get("input"), float) and not given
    return replace(prompt, differs_from_v1=bool(system or history or context or is_nan))


def _history(value: Any) -> list[tuple[str, str]] | str:
    """Pairs of an instruction and its response, or a transcript."""
    value = _plain(parse_cell(value) if isinstance(value, str) else value)
    if not _optional(value):
        return []
    if isinstance(value, str) and not value.startswith(("[[", "[(", "[{")):
        return value
    if isinstance(value, list) and all(map(is_turn, value)):
        said = [message.get("content") for message in as_messages(value)]
        value = [said[start : start + 2] for start in range(0, len(said), 2)]
    if not isinstance(value, list) or any(not isinstance(p, list) or len(p) != 2 for p in value):
        raise InputError(
            f"the history is {reprlib.repr(value)}. Give a list of [instruction, response] pairs, "
            "or rename the column."
        )
    return [(str(instruction), str(response)) for instruction, response in value]


def _optional(value: Any) -> str:
    """A column's text, or "" for an empty cell, which pandas gives as NaN."""
    value = _plain(value)
    return str(value) if value and value == value and str(value).strip() else ""


def _plain(value: Any) -> Any:
    """pandas holds nested lists as NumPy arrays."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return [*map(_plain, value)] if isinstance(value, list | tuple) else value


def _joined(parts: list[str], row: dict[str, Any], values: dict[str, Any]) -> Prompt:
    text = _text("".join(parts))
    if "instruction" in values and "output" in values:
        row.setdefault("original_output", text + str(values["output"] or ""))
    return Prompt(text, row, tuple(parts))


def _prompt(content: Any, columns: dict[str, Any], system: str = "") -> Prompt:
    in_cell = chat_in_cell(content) if isinstance(content, str) else None
    turns = in_cell or _plain(content)
    if isinstance(turns, str) or not isinstance(turns, Sequence):
        return Prompt(_text(content), columns)
    messages = as_messages(turns)
    if messages and messages[-1]["role"] == "assistant":
        columns.setdefault("original_output", messages.pop().get("content"))
    _text("".join(str(message.get("content", "")) for message in messages))
    lead = [{"role": "system", "content": system}] if system else []
    lead = [] if messages[0]["role"] == "system" else lead
    return Prompt(lead + messages, columns, differs_from_v1=bool(in_cell or lead))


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
