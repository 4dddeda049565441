"""Checks that the prompts, the chat settings and the model's chat template are compatible."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

from ppotune.data.chat_template import ChatRenderer
from ppotune.data.prompt_set import PromptSet
from ppotune.errors import InputError, PPOWarning, warn


def check_chats(
    prompts: PromptSet,
    eval_prompts: PromptSet | None,
    tokenizer: Callable[[], Any],
    *,
    has_begun: bool = False,
) -> None:
    """Check chats against the template. Needs no model, and calls `tokenizer` only for chats.

    Args:
        has_begun: Whether a run is resuming. Tools that the template ignores are then no error.
    """
    examples = prompts.examples + (eval_prompts.examples if eval_prompts else ())
    chats = [(p.content, p.template_options) for p in examples if not isinstance(p.content, str)]
    if prompts.reader.chat_template_kwargs and not chats:
        raise InputError(
            "chat_template_kwargs has no effect on prompts of plain text. Set chat=True (--chat), "
            "or leave it out."
        )
    for messages, options in chats:
        render = ChatRenderer(tokenizer())
        # Silence the warnings here, since the run's own renderer repeats them.
        with warnings.catch_warnings(action="ignore", category=PPOWarning):
            shows_tools = render.shows_tools(messages, options)
        if options.get("tools") and not shows_tools and not has_begun:
            raise InputError(
                "The prompts have tools, but the chat template cannot render them. Use a model "
                "that was trained with tools, or rename the column tools."
            )
    for remark in dict.fromkeys(remark for prompt in examples for remark in prompt.remarks):
        warn(remark)
    is_continued = any("continue_final_message" in options for _, options in chats)
    if prompts.reader.continue_final_message and not is_continued:
        warn("continue_final_message has no effect, since no prompt ends with an assistant's turn.")


def mention_plain_text(prompts: PromptSet, tokenizer: Any) -> None:
    """Log that a chat template goes unused. Not a warning, since many base models have one."""
    texts = [each.content for each in prompts.examples if isinstance(each.content, str)]
    if texts and tokenizer.chat_template:
        frame = ChatRenderer(tokenizer).frame
        if not frame or frame[-1] not in texts[0]:
            logging.getLogger(__name__).warning(
                "The model has a chat template, but gets the prompts as plain text. To make each "
                "a user's turn, set chat=True (--chat) or system_prompt."
            )
