"""Checks that the prompts, the chat settings and the model's chat template are compatible."""

import reprlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from ppotune.data.chat_template import ChatRenderer
from ppotune.data.chats import Messages, is_rendered_chat, texts_of
from ppotune.data.prompt_set import PromptSet
from ppotune.errors import InputError, PPOWarning, warn


def check_chats(
    prompts: PromptSet,
    eval_prompts: PromptSet | None,
    tokenizer: Callable[[], Any],
) -> None:
    """Check chats against the template. Needs no model, and calls `tokenizer` only for chats."""
    examples = prompts.examples + (eval_prompts.examples if eval_prompts else ())
    chats = [(p.content, p.template_options) for p in examples if not isinstance(p.content, str)]
    if prompts.reader.chat_template_kwargs and not chats:
        raise InputError(
            "chat_template_kwargs has no effect on prompts of plain text. Use a chat model "
            "without chat=False, or leave it out."
        )
    # Silence the warnings here, since the run's own renderer repeats them.
    with warnings.catch_warnings(action="ignore", category=PPOWarning):
        for messages, options in chats if prompts.reader.is_strict else ():
            _require_whole(ChatRenderer(tokenizer()), messages, options)
    for remark in dict.fromkeys(remark for prompt in examples for remark in prompt.remarks):
        warn(remark)
    is_continued = any("continue_final_message" in options for _, options in chats)
    if prompts.reader.continue_final_message and not is_continued:
        warn("continue_final_message has no effect, since no prompt ends with an assistant's turn.")


def _require_whole(render: ChatRenderer, messages: Messages, options: Mapping[str, Any]) -> None:
    """Raise unless the model would read each turn, call and tool, and the template only once."""
    if not render.shows_tools(messages, options) and options.get("tools"):
        raise InputError(
            "The prompts have tools, but the chat template cannot render them. Use a model that "
            "was trained with tools, or rename the column tools."
        )
    for part in render.dropped(messages, options):
        raise InputError(
            f"The chat template drops {part}, as in {reprlib.repr(messages)}. Use a model that was "
            "trained on such chats, or write that into a user's or an assistant's content."
        )
    for text in filter(render.has_rendered, texts_of(messages)):
        if text.startswith(tuple(render.frame)):
            raise InputError(
                f"The turn {reprlib.repr(text)} is rendered already, and the chat template would "
                "wrap it again. Give it as plain text, without chat or system_prompt."
            )


def is_rendered(tokenizer: Any, text: str) -> bool:
    """Whether the text is a chat that this or another chat template has rendered already."""
    return is_rendered_chat(text) or ChatRenderer(tokenizer).has_rendered(text)
