"""Parses the common storage formats of chats."""

import ast
import json
import re
import reprlib
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from ppotune.errors import InputError

Messages = list[dict[str, Any]]

_ROLES = {"system", "developer", "user", "assistant", "tool", "function", "ipython"}
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    "observation": "tool",
}
_START_OF_A_CHAT = re.compile(r"""\s*\[\s*\{\s*["']\w+["']\s*:""")
_SPEAKER = re.compile(r"""["'](role|from)["']\s*:\s*["'](user|human|system)["']""")
_TEXT_AFTER_A_LIST = re.compile(r"\}\s*\]\s*[^\s,}\]]")
_SET_BY_THE_RUN = {
    *("conversation", "messages", "add_generation_prompt", "continue_final_message", "tokenize"),
    *("padding", "truncation", "max_length", "return_tensors", "return_assistant_tokens_mask"),
}


def is_turn(value: Any) -> bool:
    return isinstance(value, Mapping) and ("role" in value or {"from", "value"} <= value.keys())


def parse_cell(text: str) -> Any:
    """Parse a cell as JSON or as a Python literal. Return the text itself if it is neither."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    failures = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
    with suppress(*failures), warnings.catch_warnings(action="ignore"):
        # NumPy prints an array's items with line breaks in place of commas.
        return ast.literal_eval(re.sub(r"\}\n\s*\{", "}, {", text.strip()))
    return text


def chat_in_cell(text: str) -> list[Any] | None:
    """Parse a table cell that holds a serialised chat. Return None for any other text."""
    if not _START_OF_A_CHAT.match(text) or not _SPEAKER.search(text):
        return None
    value = parse_cell(text)
    if isinstance(value, str) and not _TEXT_AFTER_A_LIST.search(text):
        raise InputError(
            f"the prompt {reprlib.repr(text)} looks like a chat, but is neither JSON nor a Python "
            "list. Mend it, or save the chats as JSON Lines."
        )
    return value if isinstance(value, list) and any(map(is_turn, value)) else None


def as_messages(turns: Iterable[Any]) -> Messages:
    """Copy the turns, converting ShareGPT's from/value keys to role/content."""
    messages = []
    for turn in turns:
        message = dict(turn) if is_turn(turn) else {}
        if message and "role" not in message:
            speaker = str(message["from"]).lower()
            message = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message["value"]}
        if "content" not in message and "tool_calls" not in message:
            raise InputError(
                f"the prompt holds {reprlib.repr(turn)}. Give text, or a list of messages that "
                "each have a role and a content."
            )
        messages.append(message)
    return messages


def message_warnings(messages: Messages) -> list[str]:
    """Warnings about turns that a chat template may silently drop or render as empty."""
    odd = [role for message in messages if (role := str(message["role"])) not in _ROLES]
    doubts = [
        f"A template may skip turns with the role {role!r}. Check its spelling." for role in odd
    ]
    if any(each["role"] == "user" and each.get("content") is None for each in messages):
        doubts.append("A user's turn has null as its content, so it is empty. Fill it in.")
    return doubts


def continued(chat: Messages, new: Messages) -> Messages:
    """Append `new` to `chat`, merging the first new message into the chat's last one."""
    content = "".join(texts_of([chat[-1], new[0]]))
    return [*chat[:-1], chat[-1] | new[0] | {"content": content}, *new[1:]]


def check_template_options(options: Any) -> None:
    if not isinstance(options, Mapping):
        raise InputError(
            f"chat_template_kwargs is {reprlib.repr(options)}. Give a dict, or one as JSON."
        )
    for name in _SET_BY_THE_RUN.intersection(options):
        remedy = "Give it as a setting" if name == "continue_final_message" else "Leave it out"
        raise InputError(f"chat_template_kwargs cannot set {name}: the run does. {remedy}.")


def texts_of(messages: Messages) -> list[str]:
    """The messages' texts. A content is a string, or a list of parts that may hold text."""
    return [holder[key] for holder, key in _text_slots(messages)]


def with_texts(messages: Messages, texts: list[str]) -> Messages:
    """A copy of the messages with their texts replaced by `texts`."""
    copies = [dict(message) for message in messages]
    for message in copies:
        if isinstance(parts := message.get("content"), list):
            message["content"] = [dict(p) if isinstance(p, dict) else p for p in parts]
    for (holder, key), text in zip(_text_slots(copies), texts, strict=True):
        holder[key] = text
    return copies


def _text_slots(messages: Messages) -> list[tuple[dict[str, Any], str]]:
    slots = []
    for message in messages:
        parts = message.get("content")
        slots.append((message, "content"))
        if isinstance(parts, list):
            slots += [(part, "text") for part in parts if isinstance(part, dict)]
    return [(holder, key) for holder, key in slots if isinstance(holder.get(key), str)]
