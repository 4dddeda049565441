"""A model's chat format: how to parse its tool calls, and which token ids follow its turn."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ppotune.data.chat_template import ChatRenderer
from ppotune.data.chats import Messages
from ppotune.data.tokenization import any_of, bare_ids, special_tokens
from ppotune.errors import InputError
from ppotune.rollouts import decoded
from ppotune.types import Trajectory

_MARK = "PPOTUNE_MARK"
_QUESTION = {"role": "user", "content": "?"}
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
    template_options: Mapping[str, Any] | None = None
    """One prompt's options for the chat template."""

    def with_tools(self, schemas: list[dict[str, Any]]) -> "ChatFormat":
        options = {**self.render.options, "tools": schemas}
        return replace(self, render=replace(self.render, options=options)) if schemas else self

    def parse(self, turn: Trajectory) -> dict[str, Any]:
        """The turn as a message. It raises if a tool call is malformed."""
        ids = list(turn.response)
        if not self._response_template and ids[-1] in self.stop_ids:
            ids.pop()
        tokenizer, template = self.render.tokenizer, self._response_template or _JSON_IN_TAGS
        prompt, response = (decoded(tokenizer, list(each), False) for each in (turn.prompt, ids))
        tools = self.render.options["tools"]
        parsed = tokenizer.parse_response(response, template, prefix=prompt, tools=tools)
        for call in parsed.get("tool_calls") or ():
            arguments = call["function"].setdefault("arguments", {})
            if not isinstance(call["function"].get("name"), str) or not isinstance(arguments, dict):
                raise ValueError("a call needs a name, and an object as its arguments")
        # Raises if the message could not be written to the JSON log.
        json.dumps(parsed, ensure_ascii=False, allow_nan=False).encode()
        return {"role": "assistant", "content": ""} | dict(parsed)

    def ids_after(self, turn: Trajectory, observations: Messages) -> list[int]:
        """The ids that close the turn, show the observations and open the next turn.

        They come from a stand-in chat. A template may rewrite earlier turns, as by dropping their
        thinking, so rendering the real one would not give the ids that were sampled.
        """
        tokenizer = self.render.tokenizer
        special = any_of(special_tokens(tokenizer))
        observations = [o | {"content": special.sub(_escaped, o["content"])} for o in observations]
        if not tokenizer.chat_template:
            return bare_ids(tokenizer, observations[0]["content"])
        closing, rest = (text.partition(_MARK)[2] for text in self._stand_in(observations))
        stops = [rest.find(decoded(tokenizer, [stop], False)) for stop in self.stop_ids]
        end = min((place for place in stops if 0 <= place <= len(closing)), default=None)
        if end is None:
            is_call = observations[0]["role"] == "tool"
            return bare_ids(tokenizer, rest.removeprefix(closing) if is_call else rest)
        if turn.response[-1] in self.stop_ids:
            return bare_ids(tokenizer, rest[end:])[1:]
        return bare_ids(tokenizer, rest[end:] if observations[0]["role"] == "tool" else rest)

    def check(self) -> None:
        """Raise unless the template shows the tools, and their calls can be read back."""
        if not (schemas := self.render.options.get("tools")):
            return
        names = [schema["function"]["name"] for schema in schemas]
        remedy = "Use a model that was trained with tools, or play the turns through env."
        if not self.render.tokenizer.chat_template:
            raise InputError(f"Tools need a chat template, and the tokenizer has none. {remedy}")
        prompt = self.render([_QUESTION])
        if missing := [name for name in names if name not in prompt]:
            raise InputError(f"The chat template does not show the tool {missing[0]}. {remedy}")
        call, whole = self._stand_in([{"role": "tool", "name": names[0], "content": _MARK.lower()}])
        if _MARK not in call or _MARK.lower() not in whole:
            raise InputError(f"The chat template drops tool calls or their results. {remedy}")
        if not self._response_template and not re.search(rf"<tool_call>\s*{{[^<]*{_MARK}", call):
            raise InputError(
                "This model's tool calls cannot be read: its tokenizer has no response_template, "
                "and they are not JSON between <tool_call> tags. Set tokenizer.response_template, "
                "as transformers' guide to response parsing describes, and pass that tokenizer."
            )

    def _stand_in(self, observations: Messages) -> tuple[str, str]:
        """A chat that ends with a marked turn of the model's, and the same with what follows."""
        turn: dict[str, Any] = {"role": "assistant", "content": _MARK}
        if observations[0]["role"] == "tool":
            # Some templates demand ids, and Mistral's that they have nine characters.
            observations = [o | {"tool_call_id": f"{n:09}"} for n, o in enumerate(observations)]
            functions = [{"name": each["name"], "arguments": {}} for each in observations]
            functions[-1]["arguments"] = {"mark": _MARK}
            calls = [
                {"id": each["tool_call_id"], "type": "function", "function": function}
                for each, function in zip(observations, functions, strict=True)
            ]
            turn = {"role": "assistant", "tool_calls": calls}

        def rendered(chat: Messages, *, opens_turn: bool) -> str:
            ending = {"add_generation_prompt": opens_turn, "continue_final_message": False}
            return self.render(chat, self.template_options, **ending)

        chat = [_QUESTION, turn]
        return rendered(chat, opens_turn=False), rendered(chat + observations, opens_turn=True)

    @property
    def _response_template(self) -> Any:
        return getattr(self.render.tokenizer, "response_template", None)


def _escaped(token: re.Match[str]) -> str:
    """A zero-width space keeps a special token's spelling from ending or forging a turn."""
    return f"{token[0][0]}\u200b{token[0][1:]}"
