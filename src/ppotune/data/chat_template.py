"""Renders chats with a tokenizer's chat template."""

import re
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ppotune.data.chats import Messages
from ppotune.errors import InputError, Notices

_MARK = "\ue000"


@dataclass
class ChatRenderer:
    """The one caller of a tokenizer's chat template."""

    tokenizer: Any
    options: Mapping[str, Any] = field(default_factory=lambda: {"add_generation_prompt": True})
    """Arguments of `apply_chat_template`."""
    _notices: Notices = field(default_factory=Notices, init=False, repr=False)

    def __call__(
        self, messages: Messages, own: Mapping[str, Any] | None = None, **overrides: Any
    ) -> str:
        """Render any messages.

        Args:
            own: A prompt's `template_options`. They override `options`, but tools are combined.
            **overrides: Take precedence over both, as in `add_generation_prompt=False`.
        """
        own = own or {}
        tools = [*(self.options.get("tools") or ()), *(own.get("tools") or ())]
        options = {**self.options, **own, "tools": tools or None, **overrides}
        is_open = options.get("add_generation_prompt") and messages[-1]["role"] == "assistant"
        if options.pop("continue_final_message", False) and is_open:
            options |= {"continue_final_message": True, "add_generation_prompt": False}
        template = str(options.get("chat_template") or self.tokenizer.chat_template or "")
        if not template:
            raise InputError(
                "The prompts are chat messages, but the tokenizer has no chat template. Use a "
                "chat model, or give the prompts as text."
            )
        for name in own.keys() - {"chat_template", "continue_final_message"}:
            if not re.search(rf"\b{re.escape(name)}\b", template):
                self._notices.warn(
                    name,
                    f"The chat template does not read {name}, so that has no effect. Check the "
                    "spelling, or leave it out.",
                )
        # Arrow fills missing keys with None, and templates test whether a key is present.
        turns = [{k: v for k, v in message.items() if v is not None} for message in messages]
        if "tool_calls" not in template and any("tool_calls" in turn for turn in turns):
            self._notices.warn(
                "tool_calls",
                "The chat template has no place for tool_calls, so the model does not see them. "
                "Use a model that was trained with tools, or write the calls into the content.",
            )
        # Most templates fail on a None content or print it, but some detect tool calls by it.
        blank = None if re.search(r"content\W* is none", template) else ""
        turns = [{"content": blank} | turn for turn in turns]
        try:
            return str(self.tokenizer.apply_chat_template(turns, tokenize=False, **options))
        except Exception as failure:  # A template is a program, and may raise anything.
            raise InputError(
                f"The chat template fails on {reprlib.repr(messages)}: {failure}. Give the chat "
                "the roles and the order that this model expects."
            ) from failure

    def shows_tools(self, messages: Messages, own: Mapping[str, Any] | None = None) -> bool:
        return self(messages, own) != self(messages, own, tools=None)

    @cached_property
    def frame(self) -> list[str]:
        """The template's own text around message contents. The last piece ends a rendered chat."""
        pieces = []
        for roles in (("system", "user"), ("user", "assistant", "user"), ("user",)):
            with suppress(InputError):
                pieces += self([{"role": role, "content": _MARK} for role in roles]).split(_MARK)
        return [piece for piece in pieces if piece.strip()]
