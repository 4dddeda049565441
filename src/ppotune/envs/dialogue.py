"""The episodes of a run: a chat with tools, with an environment, or with both."""

import reprlib
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ppotune.data.chats import Messages, texts_of, with_texts
from ppotune.data.rows import Prompt
from ppotune.data.tokenization import PromptEncoder
from ppotune.envs.chat_format import ChatFormat
from ppotune.envs.environments import Environment, asked_for
from ppotune.envs.episodes import Episode, shortened
from ppotune.errors import InputError
from ppotune.rollouts import Rollout
from ppotune.training.inputs import checked_score
from ppotune.user_code.concurrency import Call, call_all
from ppotune.user_code.loading import described


@dataclass(frozen=True, kw_only=True)
class Dialogues:
    """Opens and closes the episodes of a batch, and holds what they have in common."""

    environment: Environment
    encoder: PromptEncoder
    chat: ChatFormat
    stop_sequences: Sequence[str]
    max_turns: int
    max_tokens: int | None
    max_observation_chars: int
    timeout: float

    def open(self, prompts: Sequence[Prompt]) -> list["Dialogue"]:
        if (factory := self.environment.factory) is None:
            return [Dialogue(self, prompt, None, None) for prompt in prompts]
        instances = self._required("__init__", [factory] * len(prompts))
        rows = [{"prompt": prompt.content} | prompt.columns for prompt in prompts]
        resets = [
            partial(instance.reset, **asked_for(instance.reset, row))
            for instance, row in zip(instances, rows, strict=True)
        ]
        openings = zip(prompts, instances, self._required("reset", resets), strict=True)
        return [Dialogue(self, *each) for each in openings]

    def close(self, dialogues: Sequence["Dialogue"]) -> list[Rollout]:
        if self.environment.has_get_reward:
            rewards = self._required("get_reward", [d.instance.get_reward for d in dialogues])
            for dialogue, reward in zip(dialogues, rewards, strict=True):
                dialogue.add_reward("get_reward", reward)
        return [dialogue.rollout() for dialogue in dialogues]

    def _required(self, method: str, functions: Sequence[Callable[[], Any]]) -> list[Any]:
        results = call_all(list(map(Call, functions)), self.timeout)
        return [self.checked(method, result) for result in results]

    def checked(self, method: str, result: Any) -> Any:
        """Raise an environment's error. Unlike a tool's, it is a bug and not shown to the model."""
        if isinstance(result, BaseException):
            name = f"{self.environment.name}.{method}"
            raise InputError(f"{name} raised {described(result)}.") from result
        return result


class Dialogue(Episode):
    """One episode. Tool calls get their results; any other turn goes to `env.step` or ends it."""

    def __init__(self, common: Dialogues, row: Prompt, instance: Any, opening: Any) -> None:
        if not isinstance(opening, str | None):
            raise InputError(
                f"{common.environment.name}.reset returned {reprlib.repr(opening)}. Return text "
                "to add to the prompt, or None."
            )
        self._common, self._row, self.instance = common, row, instance
        self._chat = replace(common.chat, template_options=row.template_options)
        ids, self._prompt_text = common.encoder(self._prompt(opening or ""))
        super().__init__(ids, common.max_turns, common.max_tokens)
        self._messages: Messages = []
        self._observations: Messages = []
        """The latest observations. They join `_messages` once the model has responded to them."""
        self._called: list[str] = []
        self._rewards: list[float] = []
        self._tool_errors = 0

    def _prompt(self, opening: str) -> Prompt:
        content, render = self._row.content, self._common.chat.render
        if not isinstance(content, str):
            *earlier, last = texts_of(content)
            return replace(self._row, content=with_texts(content, [*earlier, last + opening]))
        is_plain = not render.frame or content.endswith(render.frame[-1])
        if is_plain and not self._common.environment.schemas:
            return replace(self._row, content=content + opening, parts=())
        return replace(self._row, content=[{"role": "user", "content": content + opening}])

    def calls(self) -> list[Call]:
        common, turn, text = self._common, self.turns[-1], self._last_turn().response
        message: dict[str, Any] = {"role": "assistant", "content": text}
        calls: list[tuple[str, Call]] = []
        try:
            message = common.chat.parse(turn) if common.environment.schemas else message
        except Exception as error:  # The parser may raise anything at what a model writes.
            if turn.finish_reason == "stop":
                calls.append(("unknown", _failing(f"the tool call is malformed: {error}")))
        for call in message.get("tool_calls") or ():
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            calls.append((name, self._tool_call(name, arguments)))
        self._messages += [*self._observations, message]
        self._rewards.append(0.0)
        self._called = [name for name, _ in calls]
        if not calls and common.environment.has_step:
            return [Call(partial(self.instance.step, text))]
        return [call for _, call in calls]

    def _tool_call(self, name: str, arguments: dict[str, Any]) -> Call:
        environment = self._common.environment
        # The message keeps the arguments that the model wrote, whatever the tool does to them.
        arguments = deepcopy(arguments)
        if name in environment.functions:
            return Call(partial(environment.functions[name], **arguments), in_thread=True)
        if name in environment.methods:
            return Call(partial(getattr(self.instance, name), **arguments))
        return _failing(f"there is no tool {name}")

    def observe(self, results: list[Any]) -> list[int] | None:
        if self._called:
            self._tool_errors += sum(isinstance(result, BaseException) for result in results)
            self._observations = [
                {"role": "tool", "name": name, "content": self._text(result)}
                for name, result in zip(self._called, results, strict=True)
            ]
        elif not results:
            return None
        else:
            result = self._common.checked("step", results[0])
            if not isinstance(result, tuple | list) or len(result) != 3:
                raise InputError(
                    f"{self._common.environment.name}.step returned {reprlib.repr(result)}. "
                    "Return (observation, reward, done)."
                )
            observation, reward, done = result
            self.add_reward("step", reward)
            if done:
                return None
            text = "" if observation is None else self._text(observation)
            self._observations = [{"role": "user", "content": text}]
        return self._chat.ids_after(self.turns[-1], self._observations)

    def _text(self, result: Any) -> str:
        is_error = isinstance(result, BaseException)
        text = f"{type(result).__name__}: {result}" if is_error else str(result)
        # No tokenizer takes a lone surrogate, which is what undecodable bytes often become.
        return shortened(text, self._common.max_observation_chars).encode(errors="replace").decode()

    def add_reward(self, method: str, reward: Any) -> None:
        """Add to the reward of the latest turn."""
        name = f"The reward from {self._common.environment.name}.{method}"
        self._rewards[-1] += 0.0 if reward is None else sum(checked_score(reward, name))

    def _last_turn(self) -> Rollout:
        tokenizer, stops = self._common.encoder.tokenizer, self._common.stop_sequences
        turn = self.turns[-1]
        return Rollout.decode(self._row, self._prompt_text, turn, tokenizer, stops, is_causal=True)

    def rollout(self) -> Rollout:
        last, trajectory = self._last_turn(), self.trajectory()
        by_end = dict(zip(self.turn_ends(), self._rewards, strict=True))
        length = len(trajectory.response)
        return replace(
            last,
            trajectory=trajectory,
            finished=last.finished and not self.met_limit,
            messages=self._messages,
            environment=self.instance,
            environment_scores=[by_end.get(end, 0.0) for end in range(1, length + 1)],
            last_turn_start=length - len(last.response_ids),
            tool_errors=self._tool_errors,
        )


def _failing(reason: str) -> Call:
    return Call(partial(ValueError, reason))
