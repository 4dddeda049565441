"""Brings chats into transformers' form, from the forms that files and other libraries use."""

import ast
import json
import re
import reprlib
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from ppotune.data.table import is_missing
from ppotune.errors import InputError

Messages = list[dict[str, Any]]

RESULT_ROLES = ("tool", "function", "ipython", "observation")
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "ai"), "assistant"),
    "function_response": "tool",
    **{role: role for role in ("system", "developer", "function_call", *RESULT_ROLES)},
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_START_OF_A_CHAT = re.compile(r"""\s*\[\s*\{\s*["']\w+["']\s*:""")
_SPEAKER = re.compile(r"""["'](role|from)["']\s*:\s*["'](user|human|system)["']""")
_TEXT_AFTER_A_LIST = re.compile(r"\}\s*\]\s*[^\s,}\]]")
# A text that opens with a chat template's token, and later closes a turn or opens the model's.
_RENDERED_CHAT = re.compile(
    r"\s*(<[|\uff5c]\S|\u3008\||<(s|bos|start_of_turn)>|\[(INST|gMASK|SYSTEM_PROMPT)\]).*"
    r"(<[|\uff5c]\w*(assistant|chatbot|model|im_end|eot)|<end_of_|<turn\||\[/INST\]|<assistant>)",
    re.DOTALL | re.IGNORECASE,
)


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


def without_arrow_padding(value: Any) -> Any:
    """Lists in place of arrays, and nothing that Arrow or pandas fills missing keys with."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        # A schema's default may truly be None.
        given = (key for key in value if not is_missing(value[key]) or key == "default")
        return {key: without_arrow_padding(value[key]) for key in given}
    return list(map(without_arrow_padding, value)) if isinstance(value, list | tuple) else value


def as_messages(turns: Iterable[Any]) -> Messages:
    """A copy of the turns in transformers' form.

    A content is None, a string, a list of typed parts or a tool's dict, and arguments are a dict.
    """
    return [message for turn in turns for message in _as_messages(turn)]


def _as_messages(turn: Any) -> Messages:
    if not is_turn(turn) or not {"content", "value", "parts", "tool_calls", "function_call"} & {
        *turn
    }:
        raise InputError(
            f"the prompt holds {reprlib.repr(turn)}. Give text, or a list of messages that each "
            "have a role and a content."
        )
    message = without_arrow_padding(turn)
    speaker = str(message.pop("role", None) or message.pop("from", None))
    role = _ROLES.get(speaker.strip().lower(), speaker)
    content = next((message.pop(k) for k in ("content", "value", "parts") if k in message), None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "function_call":
        role, content, calls = "assistant", None, content
    calls, results = _listed(parse_cell(calls) if isinstance(calls, str) else calls), []
    if role in RESULT_ROLES and not is_parts(content):
        # Only ShareGPT's name is replaced: a template may know the others.
        role = role if "role" in turn else "tool"
        content = content if isinstance(content, dict) else _as_text(content)
    elif isinstance(content, list | dict):
        # Anthropic's form has calls, results and thinking among the parts.
        parts, content = list(map(_as_part, _listed(content))), []
        for part in parts:
            if part["type"] == "tool_use":
                function = {"name": part.get("name"), "arguments": part.get("input")}
                calls.append({"id": part.get("id"), "function": function})
            elif part["type"] == "tool_result":
                link = {"role": "tool", "tool_call_id": part.get("tool_use_id")}
                results += _as_messages(link | {"content": part.get("content", "")})
            elif part["type"] == "thinking":
                message["reasoning_content"] = part.get("thinking", "")
            else:
                content.append(part)
    else:
        content = _as_text(content)
    if results and not content:
        return results
    message = {"role": role, "content": "" if content == [] else content} | message
    if calls:
        message |= {"content": content or "", "tool_calls": list(map(_as_call, calls))}
    # In the row's own order of keys, which the checksums of older runs depend on.
    return [*results, {key: message[key] for key in (*turn, *message) if key in message}]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _as_text(value: Any) -> str | None:
    is_text = isinstance(value, str | None)
    return value if is_text else json.dumps(value, ensure_ascii=False, default=str)


def _as_part(part: Any) -> dict[str, Any]:
    if not isinstance(part, dict):
        return {"type": "text", "text": _as_text(part) or ""}
    # Gemini's parts have no type, and their one key says what they are.
    kind = part.get("type") or ("text" if "text" in part else next(iter(part), "text"))
    if kind in _TEXT_PARTS:
        return {"type": "text", "text": _as_text(part.get("text", part.get("content"))) or ""}
    return part | {"type": kind}


def _as_call(call: Any) -> dict[str, Any]:
    call = parse_cell(call) if isinstance(call, str) else call
    function = call.get("function", call) if isinstance(call, dict) else None
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        arguments = function.get("arguments") or function.get("parameters") or function.get("args")
        arguments = parse_cell(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict | None):
            function = {"name": function["name"], "arguments": arguments or {}}
            own_id = {"id": call["id"]} if call.get("id") else {}
            return own_id | {"type": "function", "function": function}
    raise InputError(
        f"the tool call {reprlib.repr(call)} cannot be read. Give it a name, and a JSON object as "
        "its arguments."
    )


def is_parts(value: Any) -> bool:
    """Whether a tool's result is a list of content parts, and not data that is a list."""
    kinds = (*_TEXT_PARTS, "image", "image_url", "audio", "video")
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(isinstance(p, dict) and p.get("type") in kinds for p in value)


def media_in(content: Any, but: tuple[str, ...] = ()) -> str | None:
    """The type of the first part that is not text, such as "image"."""
    kinds = (part["type"] for part in content) if isinstance(content, list) else ()
    return next((str(kind) for kind in kinds if kind not in (*_TEXT_PARTS, *but)), None)


def is_rendered_chat(text: str) -> bool:
    return bool(_RENDERED_CHAT.match(text))


def text_of(content: Any) -> str:
    """A content's text. Parts are joined without a gap, as the templates that read parts do."""
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    return _as_text(content) or ""


def with_texts(messages: Messages, texts: list[str]) -> Messages:
    """A copy of the messages, with one text for each. A changed turn's images come first."""

    def content(old: Any, text: str) -> Any:
        kept = [part for part in old if media_in([part])] if media_in(old) else []
        return [*kept, {"type": "text", "text": text}] if kept else text

    return [
        message
        if text == text_of(old := message.get("content"))
        else message | {"content": content(old, text)}
        for message, text in zip(messages, texts, strict=True)
    ]


def texts_of(messages: Messages) -> list[str]:
    return [text_of(message.get("content")) for message in messages]


def extended(chat: Messages, text: str) -> Messages:
    """The chat with `text` added to its last message, in the form that its content has."""
    content: Any = chat[-1].get("content") or ""
    addition = [{"type": "text", "text": text}] if isinstance(content, list) else text
    return [*chat[:-1], chat[-1] | {"content": content + addition}] if text else chat


def continued(chat: Messages, new: Messages) -> Messages:
    """Append `new` to `chat`, merging the first new message into the chat's last one."""
    content = "".join(texts_of([chat[-1], new[0]]))
    return [*chat[:-1], chat[-1] | new[0] | {"content": content}, *new[1:]]
