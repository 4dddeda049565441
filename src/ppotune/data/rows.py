"""Turns a row into a prompt (plain text, a chat or an instruction) and its other columns."""

import json
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from string import Formatter
from typing import Any

from ppotune.data.cells import as_lists, optional_text, prompt_text, structured
from ppotune.data.chat_template import check_template_options
from ppotune.data.chats import (
    Messages,
    as_messages,
    chat_in_cell,
    is_rendered_chat,
    is_turn,
    media_in,
    parse_cell,
    text_of,
    texts_of,
)
from ppotune.data.images import COLUMNS as IMAGE_COLUMNS
from ppotune.data.images import listed_images, with_images
from ppotune.data.table import ANY_COLUMN, QUESTION_COLUMNS, column_key, is_missing
from ppotune.errors import InputError

_PROMPT_COLUMNS = ("prompt", "messages", "instruction", "conversations", "conversation")
_PARTS_OF_A_QUESTION = (
    *("context", "passage", "paragraph", "article", "story", "document", "table", "body", "input"),
    *("text", "choices", "options", "endings", "a", "option_a", "starter_code"),
)
_MEDIA_COLUMN = re.compile(r"(decoded_)?(image|img|video|audio)s?(_(\d+|urls?|paths?|files?))?")
_FOR_THE_TEMPLATE = ("chat_template_kwargs", "tools")
_WHOLE_CHATS = ("messages", "conversations", "conversation")
"""Columns that normally end with a reference response, so removing it needs no warning."""
_TURN_TAKEN_OFF = (
    "A prompt ends with an assistant's turn. That is taken off, and rewards get it as "
    "original_output. To have the model go on from it, set continue_final_message=True."
)
_OWN_SYSTEM_TURN = (
    "A prompt has a system text of its own, which it keeps in place of system_prompt."
)
_ONLY_DATA = (
    "The column {} goes to the rewards alone. The chat template gets it only if the prompt is a "
    "chat (see chat=True), and tools only as JSON schemas."
)


@dataclass(frozen=True)
class Prompt:
    content: str | Messages
    columns: dict[str, Any]
    """The row's columns that are passed to the reward along with the texts."""
    parts: tuple[str, ...] = field(default=(), compare=False)
    """For templated text: the template's literals and the row's values, alternating."""
    template_options: Mapping[str, Any] = field(default_factory=dict)
    """What `ChatRenderer` needs for this prompt beside the messages, such as its tools."""
    remarks: tuple[str, ...] = field(default=(), compare=False)
    """Warnings about how the row was read."""


@dataclass(frozen=True)
class RowReader:
    """Turns a row into a `Prompt`. Its errors say what is wrong; the caller adds the location."""

    column: str | None = None
    template: str | None = None
    chat: bool = False
    system_prompt: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    environment_reads: Callable[[str], bool] | None = None
    """Whether an environment's `reset` takes a column. With one, a row needs no prompt."""
    is_strict: bool = True
    """Whether to refuse what the model would misread. A resumed run goes on as it began."""
    reads_images: bool = True

    def __post_init__(self) -> None:
        check_template_options(self.chat_template_kwargs)

    @classmethod
    def of(cls, settings: Any, **facts: Any) -> "RowReader":
        chats = ("chat", "system_prompt", "chat_template_kwargs", "continue_final_message")
        options = {name: getattr(settings, name) for name in chats}
        options["chat"] = bool(settings.chat)
        return cls(settings.prompt_column, settings.prompt_template, **options, **facts)

    @property
    def _wraps_text(self) -> bool:
        return self.chat or bool(self.system_prompt)

    @property
    def prompt_columns(self) -> tuple[str, ...]:
        """The columns that may hold a row's prompt, in order of preference."""
        if self.column is not None:
            return (column_key(self.column),)
        if self.template is not None:
            return tuple(map(column_key, _placeholders(self.template)))
        if (reads := self.environment_reads) is None:
            return _PROMPT_COLUMNS + QUESTION_COLUMNS
        # A question that `reset` takes is its own to pose.
        return (*_PROMPT_COLUMNS, *(n for n in QUESTION_COLUMNS if not reads(n)), ANY_COLUMN)

    def __call__(self, row: Any, folder: Path = Path()) -> Prompt:
        """`folder` is what the paths of images are relative to."""
        keyed = {column_key(str(k)): x for k, x in row.items()} if isinstance(row, Mapping) else {}
        images = listed_images(keyed) if self.reads_images else []
        # Only a chat template can show the model an image.
        prompt = (replace(self, chat=True) if images else self)._read(row)  # noqa: SLF001
        cells = {column_key(str(key)): value for key, value in prompt.columns.items()}
        if self.reads_images and not isinstance(chat := prompt.content, str):
            if images or any(media_in(turn["content"]) for turn in chat):
                prompt = replace(prompt, content=with_images(chat, images, folder))
            cells = {name: x for name, x in cells.items() if name not in IMAGE_COLUMNS}
        if self.is_strict:
            _require_readable(
                prompt, {n: x for n, x in cells.items() if n not in self.prompt_columns}
            )
        return self._with_template_options(prompt, cells)

    def _with_template_options(self, prompt: Prompt, cells: dict[str, Any]) -> Prompt:
        """Add what the settings and two columns give the chat template. Plain text has none."""
        given = {n: cells[n] for n in _FOR_THE_TEMPLATE if optional_text(cells.get(n))}
        options = {}
        if not isinstance(prompt.content, str):
            own = structured("chat_template_kwargs", given.pop("chat_template_kwargs", None)) or {}
            check_template_options(own)
            options = {**self.chat_template_kwargs, **own}
            tools = structured("tools", given.get("tools")) or []
            tools = tools if isinstance(tools, list) else [tools]
            if all(isinstance(tool, Mapping) or callable(tool) for tool in tools):
                given.pop("tools", None)
                options |= {"tools": tools} if tools else {}
            if prompt.content[-1]["role"] == "assistant" and self.continue_final_message:
                options["continue_final_message"] = True
        remarks = (*prompt.remarks, *map(_ONLY_DATA.format, given))
        return replace(prompt, template_options=options, remarks=remarks)

    def _read(self, row: Any) -> Prompt:
        if isinstance(row, Mapping):
            return self._from_columns(dict(row))
        if self.column is not None:
            raise InputError(f"the row has no columns, so no {self.column}. Drop prompt_column.")
        if self.template is not None:
            return self._from_columns({"prompt": prompt_text(row)})
        return self._prompt(row, {})

    def _from_columns(self, row: dict[str, Any]) -> Prompt:
        keys = {column_key(str(key)): key for key in row}
        values = {name: row[key] for name, key in keys.items()}
        if self.is_strict and len(keys) < len(row):
            _require_one_spelling(row, keys, self.prompt_columns)
        system = optional_text(values.get("system"))
        if self.template is not None:
            prompt = _joined(_filled_in(self.template, values), row, values)
            system = "" if "system" in self.prompt_columns else system
            return self._chat([_user(prompt.content)], row, system) if self._wraps_text else prompt
        name = next((name for name in self.prompt_columns if name in keys), None)
        if name is None and ANY_COLUMN in self.prompt_columns:
            return self._prompt("", row, system)
        if name is None:
            raise InputError(
                f"there is no column {' or '.join(self.prompt_columns)} among {list(row)}. Name "
                "the right one with prompt_column."
            )
        if name in QUESTION_COLUMNS and self.column is None:
            _require_sole_question(name, values)
            return self._prompt(values[name], row, system)
        if name == "instruction" and self.column is None:
            if not self._wraps_text:
                return _instruction(row, values)
            if "output" in values:
                row.setdefault("original_output", values["output"])
            return self._chat(_instruction_turns(values), row, system)
        content = row.pop(keys[name])
        if name == "messages" and isinstance(content, str):
            with suppress(ValueError, RecursionError):
                content = json.loads(content)
        return self._prompt(content, row, system, is_whole_chat=name in _WHOLE_CHATS)

    def _prompt(
        self, content: Any, columns: dict[str, Any], system: str = "", is_whole_chat: bool = False
    ) -> Prompt:
        in_cell = chat_in_cell(content) if isinstance(content, str) else None
        turns = in_cell or as_lists(content)
        if isinstance(turns, Mapping) and isinstance(as_lists(turns.get("role")), list):
            # A Sequence feature of `datasets` stores a list of dicts as a dict of lists.
            turns = [dict(zip(turns, t, strict=True)) for t in zip(*turns.values(), strict=False)]
        may_be_empty = self.environment_reads is not None
        if may_be_empty and not optional_text(turns):
            turns = content = ""
        if isinstance(turns, str) or not isinstance(turns, Sequence):
            if not self._wraps_text:
                return Prompt(prompt_text(content, may_be_empty), columns)
            turns = [_user(prompt_text(content, may_be_empty))]
        messages, remarks = as_messages(turns), []
        if messages and messages[-1]["role"] == "assistant" and not self.continue_final_message:
            columns = _reference_columns(messages.pop()) | columns
            remarks += [] if is_whole_chat else [_TURN_TAKEN_OFF]
        if may_be_empty and all(each["role"] in ("system", "developer") for each in messages):
            messages.append(_user(""))
        if not any(media_in(each["content"]) for each in messages):
            prompt_text("".join(texts_of(messages)), may_be_empty)
        prompt = self._chat(messages, columns, system)
        return replace(prompt, remarks=(*prompt.remarks, *remarks))

    def _chat(self, messages: Messages, columns: dict[str, Any], system: str) -> Prompt:
        if messages[0]["role"] not in ("system", "developer") and (
            text := system or self.system_prompt
        ):
            messages = [{"role": "system", "content": text}, *messages]
        is_overruled = self.system_prompt and text_of(messages[0]["content"]) != self.system_prompt
        return Prompt(messages, columns, remarks=(_OWN_SYSTEM_TURN,) if is_overruled else ())


def _require_readable(prompt: Prompt, cells: dict[str, Any]) -> None:
    """Refuse a row of which the model would read only a part, or something else."""
    for name in filter(_MEDIA_COLUMN.fullmatch, cells):
        if optional_text(cells[name]):
            raise InputError(
                f"the model would not see the column {name}, since it gets only text and the "
                "column image or images. Rename the column, or remove it."
            )
    for message in () if isinstance(prompt.content, str) else prompt.content:
        if kind := media_in(message["content"], but=("image",)):
            raise InputError(
                f"the model would not see the chat's part of the type {kind}, since it gets only "
                "text and images. Remove that part, or the row."
            )
        if message["role"] == "user" and message["content"] is None:
            raise InputError("a user's turn has null as its content. Fill it in, or remove it.")
        if is_rendered_chat(text := text_of(message["content"])):
            raise InputError(
                f"the turn {reprlib.repr(text)} is a chat that is rendered already, and the chat "
                "template would wrap it again. Give its messages, or give it as plain text, "
                "without chat or system_prompt."
            )


def _require_one_spelling(row: dict[str, Any], keys: dict[str, str], names: Sequence[str]) -> None:
    for key in row:
        if (name := column_key(str(key))) in names and key != keys[name]:
            raise InputError(f"{key!r} and {keys[name]!r} name the same column. Rename one.")


def _require_sole_question(name: str, values: dict[str, Any]) -> None:
    rivals = (*QUESTION_COLUMNS, *_PARTS_OF_A_QUESTION)
    if others := [each for each in rivals if each != name and optional_text(values.get(each))]:
        raise InputError(
            f"the prompt could be in the column {name}, in {others[0]} or in both. Name one with "
            f"prompt_column, or join them, as in prompt_template='{{{others[0]}}} {{{name}}}'."
        )


def _reference_columns(turn: dict[str, Any]) -> dict[str, Any]:
    """The columns through which rewards get a chat's last assistant turn."""
    text = text_of(turn["content"])
    if not (calls := turn.get("tool_calls")):
        return {"original_output": text}
    written = json.dumps([call["function"] for call in calls], ensure_ascii=False, default=str)
    return {"original_output": text or written, "original_tool_calls": calls}


def _user(content: Any) -> dict[str, Any]:
    return {"role": "user", "content": content}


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
        if column_key(name) not in values and name != "input":
            raise InputError(f"prompt_template needs a column {name}, and there are {[*values]}.")
        value = values.get(column_key(name))
        try:
            value = formatter.convert_field("" if is_missing(value) else value, conversion)
            parts += [format(value, spec or ""), ""]
        except (ValueError, TypeError) as failure:
            raise InputError(f"prompt_template cannot format {name}: {failure}.") from None
    return parts


def _instruction(row: dict[str, Any], values: dict[str, Any]) -> Prompt:
    """Format an Alpaca or Dolly row as text, after any system text and earlier exchanges."""
    system, given, context = (optional_text(values.get(n)) for n in ("system", "input", "context"))
    (transcript, pairs), parts = _history(values.get("history")), [""]
    for text in filter(None, [system, transcript]):
        parts += [text, "\n\n"]
    for instruction, response in pairs:
        parts[-1] += "### Instruction:\n"
        parts += [instruction, "\n\n### Response:\n", response, "\n\n"]
    parts[-1] += "### Instruction:\n"
    parts.append(prompt_text(values["instruction"]))
    if given or context:
        parts += ["\n\n### Input:\n", "\n\n".join(filter(None, [context, given]))]
    return _joined([*parts, "\n\n### Response:\n"], row, values)


def _instruction_turns(values: dict[str, Any]) -> Messages:
    """Format an Alpaca or Dolly row as a chat, whose template replaces the "###" headings."""
    (transcript, pairs), turns = _history(values.get("history")), []
    for instruction, response in pairs:
        turns += [_user(instruction), {"role": "assistant", "content": response}]
    inputs = (optional_text(values.get(name)) for name in ("context", "input"))
    texts = filter(None, [transcript, prompt_text(values["instruction"]), *inputs])
    return [*turns, _user("\n\n".join(texts))]


def _history(value: Any) -> tuple[str, list[tuple[str, str]]]:
    """Parse a history cell into either a transcript or (instruction, response) pairs."""
    value = as_lists(parse_cell(value) if isinstance(value, str) else value)
    text = optional_text(value)
    if not text or (isinstance(value, str) and not value.startswith(("[[", "[(", "[{"))):
        return text, []
    if isinstance(value, list) and all(map(is_turn, value)):
        turns = as_messages(value)
        if [turn["role"] for turn in turns] == ["user", "assistant"] * (len(turns) // 2):
            value = [texts_of(turns[start : start + 2]) for start in range(0, len(turns), 2)]
    if not isinstance(value, list) or any(not isinstance(p, list) or len(p) != 2 for p in value):
        raise InputError(
            f"the history is {reprlib.repr(value)}. Give a list of [instruction, response] pairs, "
            "or rename the column."
        )
    return "", [(str(instruction), str(response)) for instruction, response in value]


def _joined(parts: list[str], row: dict[str, Any], values: dict[str, Any]) -> Prompt:
    text = prompt_text("".join(parts))
    if "instruction" in values and "output" in values:
        row.setdefault("original_output", text + optional_text(values["output"]))
    return Prompt(text, row, tuple(parts))
