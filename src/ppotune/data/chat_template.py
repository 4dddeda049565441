"""Renders chats with a tokenizer's chat template, in whichever form that template reads."""

import json
import re
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import product, starmap
from typing import Any, NamedTuple

from ppotune.data.chats import RESULT_ROLES, Messages, text_of
from ppotune.data.images import images_in
from ppotune.errors import InputError, Notices

_MARK = "PPOTUNE_TEXT"
_SET_BY_THE_RUN = {
    *("conversation", "messages", "add_generation_prompt", "continue_final_message", "tokenize"),
    *("padding", "truncation", "max_length", "return_tensors", "return_assistant_tokens_mask"),
}


class _Form(NamedTuple):
    """The ways in which templates differ in what they read. Most want none of them."""

    content_in_parts: bool
    arguments_as_json: bool
    none_beside_calls: bool
    numbered_calls: bool


_FORMS = sorted(starmap(_Form, product((False, True), repeat=4)), key=sum)


@dataclass
class ChatRenderer:
    """The one caller of a tokenizer's chat template."""

    tokenizer: Any
    options: Mapping[str, Any] = field(default_factory=lambda: {"add_generation_prompt": True})
    """Arguments of `apply_chat_template`."""
    shows_images: bool = False
    """If not, only the text of a turn is rendered."""
    _notices: Notices = field(default_factory=Notices, init=False, repr=False)
    _probes: dict[Any, tuple[_Form, list[str]]] = field(
        default_factory=dict, init=False, repr=False
    )

    def __call__(
        self, messages: Messages, own: Mapping[str, Any] | None = None, **overrides: Any
    ) -> str:
        """Render any messages.

        Args:
            own: A prompt's `template_options`. They override `options`.
            **overrides: Take precedence over both, as in `add_generation_prompt=False`.
        """
        options = self._options(messages, {**(own or {}), **overrides})
        for name in (own or {}).keys() - {"chat_template", "continue_final_message", "tools"}:
            if not re.search(rf"\b{re.escape(name)}\b", self._template(options)):
                self._notices.warn(
                    name,
                    f"The chat template does not read {name}, so that has no effect. Check the "
                    "spelling, or leave it out.",
                )
        form, lost = self._probe(messages, options)
        try:
            text = self._render(messages, form, options)
        except Exception as failure:  # A template is a program, and may raise anything.
            raise InputError(
                f"The chat template fails on {reprlib.repr(messages)}: {failure}. Give the chat "
                "the roles and the order that this model expects."
            ) from failure
        for part in lost:
            self._notices.warn(part, f"The chat template drops {part}, so its model sees none.")
        return text

    def dropped(self, messages: Messages, own: Mapping[str, Any] | None = None) -> list[str]:
        """What the template would leave out of this chat, such as "tool calls"."""
        return self._probe(messages, self._options(messages, own or {}))[1]

    def shows_tools(self, messages: Messages, own: Mapping[str, Any] | None = None) -> bool:
        return self(messages, own) != self(messages, own, tools=None)

    @cached_property
    def frame(self) -> list[str]:
        """The template's own text around message contents. The last piece ends a rendered chat."""
        pieces = []
        for roles in (("system", "user"), ("user", "assistant", "user"), ("user",)):
            with suppress(InputError):
                chat = [{"role": role, "content": _MARK} for role in roles]
                pieces += [] if self.dropped(chat) else self(chat).split(_MARK)
        return [piece for piece in pieces if piece.strip()]

    @property
    def needs_parts(self) -> bool:
        """Whether the template reads a content only as a list of parts."""
        chat = [{"role": "user", "content": _MARK}]
        return bool(self.frame) and self._probe(chat, self._options(chat, {}))[0].content_in_parts

    def has_rendered(self, text: str) -> bool:
        """Whether the text is a chat that this template has rendered for the model to answer."""
        return bool(self.frame) and text.endswith(self.frame[-1])

    @cached_property
    def _writes_results_as_json(self) -> bool:
        """Such a template takes a tool's dict as it is, and would encode its JSON a second time."""
        call = {"type": "function", "function": {"name": "tool", "arguments": {}}}
        chat: Messages = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "tool_calls": [call]},
        ]
        with suppress(Exception):
            result = {"role": "tool", "content": f'"{_MARK}'}
            return f'\\"{_MARK}' in self._render([*chat, result], _FORMS[0], {})
        return False

    def _options(self, messages: Messages, own: Mapping[str, Any]) -> dict[str, Any]:
        options = {**self.options, **own}
        is_open = options.get("add_generation_prompt") and messages[-1]["role"] == "assistant"
        if options.pop("continue_final_message", False) and is_open:
            options |= {"continue_final_message": True, "add_generation_prompt": False}
        if not self._template(options):
            raise InputError(
                "The prompts are chat messages, but the tokenizer has no chat template. Use a "
                "chat model, or give the prompts as text."
            )
        return options

    def _template(self, options: Mapping[str, Any]) -> str:
        return str(options.get("chat_template") or self.tokenizer.chat_template or "")

    def _probe(self, messages: Messages, options: dict[str, Any]) -> tuple[_Form, list[str]]:
        """The form in which the template shows the most of such a chat, and what it still drops."""
        shape = [
            (m["role"], len(m.get("tool_calls") or ()), not m.get("content")) for m in messages
        ]
        ids = {len(str(m.get("tool_call_id"))) for m in messages}
        key = self._template(options), bool(options.get("tools")), *shape, *sorted(ids)
        if key not in self._probes:
            marked, marks = _marked(messages)
            found = []
            for form in _FORMS:
                with suppress(Exception):
                    text = self._render(marked, form, options)
                    found.append((form, [part for mark, part in marks.items() if mark not in text]))
                    if not found[-1][1]:
                        break
            self._probes[key] = min(found, key=lambda each: len(each[1]), default=(_FORMS[0], []))
        return self._probes[key]

    def _render(self, messages: Messages, form: _Form, options: dict[str, Any]) -> str:
        turns = [_in_form(message, form) for message in _linked(messages, form.numbered_calls)]
        named = _quoted_words(self._template(options))
        for turn, message in zip(turns, messages, strict=True):
            if turn["role"] == "developer" and "developer" not in named:
                turn["role"] = "system"
            # "function" is also a key of every call, so it shows nothing of the roles.
            elif turn["role"] in {*RESULT_ROLES} - (named - {"function"}) and "tool" in named:
                turn["role"] = "tool"
            if self.shows_images and images_in([message]):
                turn["content"] = message["content"]
            if isinstance(message.get("content"), dict) and self._writes_results_as_json:
                turn["content"] = message["content"]
        return str(self.tokenizer.apply_chat_template(turns, tokenize=False, **options))


def check_template_options(options: Any) -> None:
    if not isinstance(options, Mapping):
        raise InputError(
            f"chat_template_kwargs is {reprlib.repr(options)}. Give a dict, or one as JSON."
        )
    for name in _SET_BY_THE_RUN.intersection(options):
        remedy = "Give it as a setting" if name == "continue_final_message" else "Leave it out"
        raise InputError(f"chat_template_kwargs cannot set {name}: the run does. {remedy}.")


@lru_cache(maxsize=16)
def _quoted_words(template: str) -> set[str]:
    """They include the roles that the template knows."""
    return set(re.findall(r"""["'](\w+)["']""", template))


def _marked(messages: Messages) -> tuple[Messages, dict[str, str]]:
    """The chat with a mark in place of each text and call, and what each mark stands for."""
    marked, marks = [], dict[str, str]()
    for place, message in enumerate(messages):
        mark = f"{_MARK}_{place}_"
        if calls := message.get("tool_calls"):
            # Text beside a call is not marked: a model whose template drops it never writes any.
            marks |= {f"{mark}{n}_": "tool calls" for n in range(len(calls))}
            calls = [
                call | {"function": call["function"] | {"arguments": {"text": f"{mark}{n}_"}}}
                for n, call in enumerate(calls)
            ]
            message = message | {"tool_calls": calls}
        elif message.get("content"):
            marks[mark] = f"a turn with the role {message['role']!r}"
            message = message | {"content": mark}
        marked.append(message)
    return marked, marks


def _linked(messages: Messages, renumber: bool) -> Messages:
    """Give each tool's result its call's name. Mistral's templates need ids of nine characters."""
    linked: Messages = []
    unanswered: list[tuple[Any, dict[str, Any]]] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            numbered = [c | {"id": f"{len(linked):05}{n:04}"} for n, c in enumerate(calls)]
            unanswered = [(c.get("id"), new) for c, new in zip(calls, numbered, strict=True)]
            message = message | {"tool_calls": numbered if renumber else calls}
        elif message["role"] in RESULT_ROLES and unanswered:
            ids, own = [given for given, _ in unanswered], message.get("tool_call_id")
            _, call = unanswered.pop(ids.index(own) if own in ids else 0)
            message = {"name": call["function"]["name"]} | message
            message |= {"tool_call_id": call["id"]} if renumber else {}
        linked.append(message)
    return linked


def _in_form(message: dict[str, Any], form: _Form) -> dict[str, Any]:
    text, calls = text_of(message.get("content")), message.get("tool_calls")
    turn = message | {
        "content": [{"type": "text", "text": text}] if form.content_in_parts else text
    }
    if calls and form.none_beside_calls and not text:
        turn["content"] = None
    if calls and form.arguments_as_json:
        turn["tool_calls"] = [call | {"function": _with_json(call["function"])} for call in calls]
    return turn


def _with_json(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
