"""A model's chat format: how to parse its tool calls, and which token ids follow its turn."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any

from ppotune.data.chat_template import ChatRenderer
from ppotune.data.chats import Messages, text_of
from ppotune.data.tokenization import any_of, bare_ids, special_tokens
from ppotune.errors import InputError, optional_import
from ppotune.rollouts import before_stop, decoded
from ppotune.types import Trajectory

_MARK = "PPOTUNE_MARK"
_QUESTION = {"role": "user", "content": "?"}
_RESULT = {"role": "tool", "content": "!"}
# Qwen's and Hermes's form, for tokenizers that have no response template of their own.
_JSON_IN_TAGS = {
    # Of the prompt, only a thinking tag that it leaves open belongs to the turn.
    "start_anchor_pattern": r"(?s)\A.*?(?=(<think>\s*)?\Z)",
    "fields": {
        "content": {"content": "text"},
        "reasoning_content": {"content": "text", "open": "<think>", "close": "</think>"},
        "tool_calls": {
            "content": "json",
            "open_pattern": r"\s*<tool_call>",
            "close_pattern": r"</tool_call>\s*",
            "transform": {"type": "function", "function": "{content}"},
            "repeats": True,
        },
    },
}


@dataclass(frozen=True)
class ChatFormat:
    render: ChatRenderer
    stop_ids: Collection[int] = ()
    template_options: Mapping[str, Any] = field(default_factory=dict)
    """One prompt's options for the chat template, with the tools that it offers."""

    def parse(self, turn: Trajectory, stop_sequences: Sequence[str] = ()) -> dict[str, Any]:
        """The turn as a message. It needs tools or `has_own_parser`, and raises at a bad call."""
        ids, tokenizer, template = (
            list(turn.response),
            self.render.tokenizer,
            self._response_template,
        )
        stop = decoded(tokenizer, ids[-1:], False) if ids[-1] in self.stop_ids else ""
        # The tokenizers' own templates close a turn at its stop token, and ours knows none.
        ids = ids[:-1] if stop and template is _JSON_IN_TAGS else ids
        prompt, response = (decoded(tokenizer, list(each), False) for each in (turn.prompt, ids))
        response = before_stop(response, stop_sequences)
        parsed = tokenizer.parse_response(response, template, prefix=prompt, tools=self._tools)
        for call in parsed.get("tool_calls") or ():
            function = call["function"]
            function["arguments"] = arguments = function.get("arguments") or {}
            if not isinstance(function.get("name"), str) or not isinstance(arguments, dict):
                raise ValueError("a call needs a name, and an object as its arguments")
        # Raises if the message could not be written to the JSON log.
        json.dumps(parsed, ensure_ascii=False, allow_nan=False).encode()
        content = parsed.get("content") or ""
        if stop and isinstance(content, str) and content.endswith(stop):
            content = content.removesuffix(stop).rstrip()
        return {"role": "assistant"} | dict(parsed) | {"content": content}

    def closing_ids(self) -> list[int]:
        """The special tokens that the template ends the model's answer with, and its tool calls."""
        tokenizer, kinds = self.render.tokenizer, [_QUESTION]
        result = _RESULT | {"name": "tool"}
        if self._tools and not self.render.dropped(_chat_with([result]), self.template_options):
            kinds.append(result)
        last: list[int] = []
        for observation in kinds:
            with suppress(InputError):
                closing = self._stand_in([observation])[0].partition(_MARK)[2]
                ids = [
                    t
                    for t in bare_ids(tokenizer, closing)
                    if decoded(tokenizer, [t], False).strip()
                ]
                # Some templates go on past the turn: Phi's to EOS, and others to the next turn.
                ids = ids[:-1] if ids[1:][-1:] == [tokenizer.eos_token_id] else ids
                last += ids[:1] if self.render.has_rendered(closing) else ids[-1:]
        markup = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        # A tag that closes a call, such as </tool_call>, is no special token: another may follow.
        return [each for each in last if each in markup]

    def with_observations(self, turn: Trajectory, observations: Messages) -> list[int]:
        """The turn's ids, then those that close it, show the observations and open the next turn.

        The template's ids come from a stand-in chat. A template may rewrite earlier turns, as by
        dropping their thinking, so rendering the real chat would not give the sampled ids.
        """
        tokenizer, sampled = self.render.tokenizer, list(turn.response)
        special = any_of(special_tokens(tokenizer))
        observations = [
            each | {"content": special.sub(_escaped, text_of(each["content"]))}
            for each in observations
        ]
        if not tokenizer.chat_template:
            return sampled + bare_ids(tokenizer, observations[0]["content"])
        closing, rest = (text.partition(_MARK)[2] for text in self._stand_in(observations))
        stops = [decoded(tokenizer, [stop], False) for stop in self.stop_ids]
        # Where the turn's stop token stands: in the longer chat, or else only at a chat's end.
        places = [rest.find(stop) for stop in stops if 0 <= rest.find(stop) <= len(closing)]
        places = places or [closing.find(stop) for stop in stops if stop in closing]
        is_call, has_stopped = observations[0]["role"] == "tool", sampled[-1] in self.stop_ids
        if is_call or has_stopped:
            # The model has itself written what the template has before that token.
            rest = rest[min(places, default=len(closing) if is_call else 0) :]
        # A template may close an earlier turn with another token than the last, as gpt-oss's does.
        return sampled[: -1 if has_stopped else None] + bare_ids(tokenizer, rest)

    def check(self, described_in: str = "") -> None:
        """Raise unless the model sees the tools, and their calls can be read back.

        Args:
            described_in: A prompt's text. DeepSeek's templates leave it to that to list the tools.
        """
        names = [schema["function"]["name"] for schema in self._tools]
        remedy = "Use a model that was trained with tools, or play the turns through env."
        if not self.render.tokenizer.chat_template:
            raise InputError(f"Tools need a chat template, and the tokenizer has none. {remedy}")
        if self.render.dropped(_chat_with([_RESULT | {"name": names[0]}]), self.template_options):
            raise InputError(f"The chat template drops tool calls or their results. {remedy}")
        prompt = self.render([_QUESTION], self.template_options) + described_in
        if missing := [name for name in names if name not in prompt]:
            raise InputError(
                f"The chat template does not show the tool {missing[0]}. Describe it in "
                "system_prompt, or use a model whose template lists tools."
            )
        if not self._response_template:
            raise InputError(
                "This model's tool calls cannot be read: its tokenizer has no response_template, "
                "and TRL knows none for its chat template. Set tokenizer.response_template, as "
                "transformers' guide to response parsing describes, and pass that tokenizer."
            )

    def _stand_in(self, observations: Messages) -> tuple[str, str]:
        """A chat that ends with a marked turn of the model's, and the same with what follows."""

        def rendered(chat: Messages, *, opens_turn: bool) -> str:
            ending = {"add_generation_prompt": opens_turn, "continue_final_message": False}
            return self.render(chat, self.template_options, **ending)

        chat = _chat_with(observations)
        return rendered(chat[:2], opens_turn=False), rendered(chat, opens_turn=True)

    @property
    def has_own_parser(self) -> bool:
        return bool(getattr(self.render.tokenizer, "response_template", None))

    @property
    def _tools(self) -> list[dict[str, Any]]:
        return list(self.template_options.get("tools") or ())

    @cached_property
    def _response_template(self) -> Any:
        tokenizer = self.render.tokenizer
        if self.has_own_parser:
            return tokenizer.response_template
        call, _ = self._stand_in([_RESULT | {"name": "tool"}])
        if re.search(rf"<tool_call>\s*{{[^<]*{_MARK}", call):
            return _JSON_IN_TAGS
        return _trls_response_template(str(tokenizer.chat_template))


def _chat_with(observations: Messages) -> Messages:
    """A question, a marked turn of the model's that leads to these observations, and those."""
    turn: dict[str, Any] = {"role": "assistant", "content": _MARK}
    if observations[0]["role"] == "tool":
        functions = [{"name": each["name"], "arguments": {}} for each in observations]
        functions[-1]["arguments"] = {"mark": _MARK}
        calls = [{"type": "function", "function": function} for function in functions]
        turn = {"role": "assistant", "content": "", "tool_calls": calls}
    return [_QUESTION, turn, *observations]


@cache
def _trls_response_template(chat_template: str) -> Any:
    """TRL keeps response templates for the families whose tokenizers come without one."""
    trl = optional_import("trl.chat_template_utils", "tools", "Reading this model's tool calls")
    with suppress(ValueError):
        return trl.add_response_schema(
            SimpleNamespace(chat_template=chat_template)
        ).response_template
    return None


def _escaped(token: re.Match[str]) -> str:
    """A zero-width space keeps a special token's spelling from ending or forging a turn."""
    return f"{token[0][0]}\u200b{token[0][1:]}"
