"""The episodes of a run: a chat with tools, with an environment, or with both."""

import reprlib
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ppotune.data.chats import (
    Messages,
    extended,
    is_parts,
    is_rendered_chat,
    media_in,
    text_of,
    texts_of,
)
from ppotune.data.rows import Prompt
from ppotune.data.tokenization import PromptEncoder
from ppotune.envs.chat_format import ChatFormat
from ppotune.envs.environments import Environment, Environments
from ppotune.envs.episodes import Episode, shortened
from ppotune.errors import InputError
from ppotune.rollouts import Rollout
from ppotune.training.inputs import checked_score
from ppotune.user_code.concurrency import Call, call_all
from ppotune.user_code.loading import described


@dataclass(frozen=True, kw_only=True)
class Dialogues:
    """Opens and closes the episodes of a batch, and holds what they have in common."""

    environments: Environments
    encoder: PromptEncoder
    chat: ChatFormat
    stop_sequences: Sequence[str]
    max_turns: int
    max_tokens: int | None
    max_response_tokens: int | None
    max_observation_chars: int
    timeout: float

    def open(self, rows: Sequence[Prompt]) -> list["Dialogue"]:
        kinds = [self.environments.of(row) for row in rows]
        if not self.environments.has_instances:
            return [Dialogue(self, *each, None, None) for each in zip(kinds, rows, strict=True)]
        instances = self._required("__init__", kinds, [kind.factory for kind in kinds])
        resets = [
            partial(instance.reset, **self.environments.reset_arguments(row, instance.reset))
            for instance, row in zip(instances, rows, strict=True)
        ]
        openings = self._required("reset", kinds, resets)
        return [
            Dialogue(self, *each) for each in zip(kinds, rows, instances, openings, strict=True)
        ]

    def close(self, dialogues: Sequence["Dialogue"]) -> list[Rollout]:
        asked = [each for each in dialogues if each.environment.has_get_reward]
        kinds, methods = [d.environment for d in asked], [d.instance.get_reward for d in asked]
        for dialogue, reward in zip(
            asked, self._required("get_reward", kinds, methods), strict=True
        ):
            dialogue.add_reward("get_reward", reward)
        return [dialogue.rollout() for dialogue in dialogues]

    def _required(self, method: str, kinds: list[Environment], functions: list[Any]) -> list[Any]:
        results = call_all(list(map(Call, functions)), self.timeout)
        return [_checked(f"{k.name}.{method}", r) for k, r in zip(kinds, results, strict=True)]


class Dialogue(Episode):
    """One episode. Tool calls get their results; any other turn goes to `env.step` or ends it."""

    def __init__(
        self, common: Dialogues, environment: Environment, row: Prompt, instance: Any, opening: Any
    ) -> None:
        self._common, self.environment, self.instance = common, environment, instance
        self._row = _with_opening(row, opening, f"{environment.name}.reset")
        tools = [*environment.schemas, *row.template_options.get("tools", ())]
        options = {**row.template_options, "tools": tools} if tools else row.template_options
        self._chat = replace(common.chat, template_options=options)
        content, render = self._row.content, common.chat.render
        if isinstance(content, str) and (render.has_rendered(content) or is_rendered_chat(content)):
            if environment.schemas:
                raise InputError(
                    f"The prompt {reprlib.repr(content)} is a chat that is rendered already, so "
                    "the chat template cannot add the tools to it. Give its messages."
                )
        elif isinstance(content, str) and (render.frame or environment.schemas):
            content = [{"role": "user", "content": content}]
        shown = replace(self._row, content=content, template_options=options)
        ids, self._prompt_text = common.encoder(shown)
        limits = (
            common.max_tokens,
            common.max_response_tokens and len(ids) + common.max_response_tokens,
        )
        super().__init__(ids, common.max_turns, min(filter(None, limits), default=None))
        self._messages: Messages = []
        self._observations: Messages = []
        """The latest observations. They join `_messages` once the model has responded to them."""
        self._called: list[str] = []
        self._rewards: list[float] = []
        self._tool_errors = 0

    def calls(self) -> list[Call]:
        turn, text, has_tools = self.turns[-1], self._last_turn().response, self.environment.schemas
        message: dict[str, Any] = {"role": "assistant", "content": text}
        calls: list[tuple[str, Call]] = []
        try:
            # A stop sequence may be a call's closing tag, which the parser needs.
            stops = () if has_tools else self._common.stop_sequences
            if has_tools or self._chat.has_own_parser:
                message = self._chat.parse(turn, stops)
        except Exception as error:  # The parser may raise anything at what a model writes.
            if has_tools and turn.finish_reason == "stop":
                calls.append(("unknown", _failing(f"The tool call is malformed: {error}")))
        for call in (has_tools and message.get("tool_calls")) or ():
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            calls.append((name, self._tool_call(name, arguments)))
        self._messages += [*self._observations, message]
        self._rewards.append(0.0)
        self._called = [name for name, _ in calls]
        if not calls and self.environment.has_step:
            return [Call(partial(self.instance.step, text))]
        return [call for _, call in calls]

    def _tool_call(self, name: str, arguments: dict[str, Any]) -> Call:
        environment = self.environment
        # The message keeps the arguments that the model wrote, whatever the tool does to them.
        arguments = deepcopy(arguments)
        if name in environment.functions:
            return Call(partial(environment.functions[name], **arguments), in_thread=True)
        if name in environment.methods:
            return Call(partial(getattr(self.instance, name), **arguments))
        return _failing(f"Tool {name} not found.")

    def observe(self, results: list[Any]) -> list[int] | None:
        if self._called:
            self._tool_errors += sum(isinstance(result, BaseException) for result in results)
            self._observations = [
                {"role": "tool", "name": name, "content": self._content(result)}
                for name, result in zip(self._called, results, strict=True)
            ]
        elif not results:
            return None
        else:
            result = _checked(f"{self.environment.name}.step", results[0])
            if not isinstance(result, tuple | list) or len(result) != 3:
                raise InputError(
                    f"{self.environment.name}.step returned {reprlib.repr(result)}. "
                    "Return (observation, reward, done)."
                )
            observation, reward, done = result
            self.add_reward("step", reward)
            if done:
                return None
            text = "" if observation is None else self._content(observation)
            self._observations = [{"role": "user", "content": text}]
        self.ids = self.turns[-1].prompt
        return self._chat.with_observations(self.turns[-1], self._observations)

    def _content(self, result: Any) -> str | list[dict[str, Any]]:
        """A result as a message's content. An error has the form that TRL trains models on."""
        if isinstance(result, BaseException):
            result = {"error": str(result) or type(result).__name__}
        text = _text_in(result, "A tool or an environment") if is_parts(result) else str(result)
        # No tokenizer takes a lone surrogate, which is what undecodable bytes often become.
        text = shortened(text, self._common.max_observation_chars).encode(errors="replace").decode()
        return [{"type": "text", "text": text}] if is_parts(result) else text

    def add_reward(self, method: str, reward: Any) -> None:
        """Add to the reward of the latest turn."""
        name = f"The reward from {self.environment.name}.{method}"
        self._rewards[-1] += 0.0 if reward is None else sum(checked_score(reward, name))

    def _last_turn(self) -> Rollout:
        tokenizer, stops = self._common.encoder.tokenizer, self._common.stop_sequences
        turn = self.turns[-1]
        return Rollout.decode(self._row, self._prompt_text, turn, tokenizer, stops, is_causal=True)

    def rollout(self) -> Rollout:
        last, trajectory = self._last_turn(), self.trajectory()
        by_end = dict(zip(self.turn_ends(), self._rewards, strict=True))
        length = len(trajectory.response)
        scores = [by_end.get(end, 0.0) for end in range(1, length + 1)]
        return replace(
            last,
            trajectory=trajectory,
            finished=last.finished and not self.met_limit,
            messages=self._messages,
            environment=self.instance,
            environment_scores={self.environment.name: scores},
            earlier_turns=[turn.response for turn in self.turns[:-1]],
            last_turn_start=length - len(last.response_ids),
            tool_errors=self._tool_errors,
        )


def _checked(method: str, result: Any) -> Any:
    """Raise an environment's error. Unlike a tool's, it is a bug and not shown to the model."""
    if isinstance(result, BaseException):
        raise InputError(f"{method} raised {described(result)}.") from result
    return result


def _text_in(parts: list[dict[str, Any]], source: str) -> str:
    if kind := media_in(parts):
        raise InputError(
            f"{source} returned a part of the type {kind}, which the model would not see, since "
            "ppotune trains on text alone. Return text."
        )
    return text_of(parts)


def _with_opening(row: Prompt, opening: Any, reset: str) -> Prompt:
    """The row with what `reset` returned at the end of its prompt."""
    opening = _text_in(opening, reset) if is_parts(opening) else opening
    if not isinstance(opening, str | None):
        raise InputError(
            f"{reset} returned {reprlib.repr(opening)}. Return text to add to the prompt, or None."
        )
    if isinstance(row.content, str):
        row = replace(row, content=row.content + opening, parts=()) if opening else row
    else:
        row = replace(row, content=extended(row.content, opening or ""))
    said = row.content
    if not isinstance(said, str):
        said = "".join(texts_of([each for each in said if each["role"] != "system"]))
    if not said.strip():
        raise InputError(
            f"A row has no prompt, and {reset} returned none. Have it return one, or name a "
            "column with prompt_column."
        )
    return row


def _failing(reason: str) -> Call:
    return Call(partial(ValueError, reason))
