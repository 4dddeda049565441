"""TRL 0.11.4's `TextEnvironment` and `TextHistory`, built on ppotune's multi-turn episodes."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import rich
import torch
from accelerate.utils import extract_model_from_parallel
from rich.text import Text
from torch import Tensor

from ppotune.envs.episodes import Episode, advance, shortened
from ppotune.errors import InputError, Notices
from ppotune.forward.runner import ModelRunner
from ppotune.models.model_utils import context_length, is_sharded
from ppotune.models.wrappers import language_model
from ppotune.rollouts import continuation
from ppotune.sampling.fallback import TransformersSampler
from ppotune.sampling.params import SamplingParams
from ppotune.types import Trajectory
from ppotune.user_code.concurrency import Call

_ROWS_AT_ONCE = 16


class TextHistory:
    """An episode's segments, as text and ids. System segments are those the model did not write."""

    prompt_color, system_color = "black on grey85", "black on cyan3"
    model_color, reward_color = "black on deep_sky_blue1", "black on plum1"

    def __init__(self, text: str, tokens: Tensor, system: bool = True) -> None:
        self.text, self.reward, self.completed, self.truncated = "", 0.0, False, False
        self.tokens = self.token_masks = tokens.new_empty(0, dtype=torch.long)
        self.text_spans: list[tuple[int, int]] = []
        self.token_spans: list[tuple[int, int]] = []
        self.system_spans: list[bool] = []
        self.append_segment(text, tokens, system)

    def append_segment(self, text: str, tokens: Tensor, system: bool = True) -> None:
        if not len(tokens):
            raise InputError("A segment needs at least one token.")
        self.text_spans.append((len(self.text), len(self.text) + len(text)))
        self.token_spans.append((len(self.tokens), len(self.tokens) + len(tokens)))
        self.system_spans.append(system)
        self.text, self.tokens = self.text + text, torch.cat([self.tokens, tokens])
        self.token_masks = torch.cat([self.token_masks, torch.full_like(tokens, not system)])

    def complete(self, truncated: bool = False) -> None:
        self.completed, self.truncated = True, truncated

    @property
    def last_text_segment(self) -> str:
        return self.text[self.text_spans[-1][0] :]

    def split_query_response_tokens(self) -> tuple[Tensor, Tensor, Tensor]:
        _, end = self.token_spans[0]
        return self.tokens[:end], self.tokens[end:], self.token_masks[end:]

    def show_text(self, show_legend: bool = False) -> None:
        self._show([self.text[start:end] for start, end in self.text_spans], show_legend)

    def show_tokens(self, tokenizer: Any, show_legend: bool = False) -> None:
        names = tokenizer.convert_ids_to_tokens(self.tokens.tolist())
        self._show([" ".join(names[a:b]) + " " for a, b in self.token_spans], show_legend)

    def show_colour_legend(self) -> None:
        kinds = ("Prompt", "System", "Model", "Reward")
        rich.print(Text(" ").join(Text(k, getattr(self, f"{k.lower()}_color")) for k in kinds))

    def _show(self, segments: list[str], show_legend: bool) -> None:
        colors = [self.system_color if each else self.model_color for each in self.system_spans]
        pieces = zip(segments, [self.prompt_color, *colors[1:]], strict=True)
        rich.print(Text.assemble(*pieces, (f"\n\nReward: {self.reward}", self.reward_color)))
        if show_legend:
            self.show_colour_legend()


class TextEnvironment:
    """The model writes `<request><Tool>query<call>`, and reads `result<response>`."""

    request_token, call_token = "<request>", "<call>"
    response_token, submit_token = "<response>", "<submit>"
    tool_timeout = 60.0

    def __init__(
        self,
        model: Any = None,
        tokenizer: Any = None,
        tools: Any = None,
        reward_fn: Any = None,
        prompt: str | None = None,
        max_turns: int = 4,
        max_tool_reponse: int = 100,  # TRL's spelling.
        max_length: int | None = None,
        generation_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.model, self.tokenizer, self.reward_fn = model, tokenizer, reward_fn
        self.tools: Mapping[str, Callable[[str], Any]] = (
            tools if isinstance(tools, Mapping) else {type(t).__name__: t for t in tools or ()}
        )
        self.prompt, self.max_turns, self.max_length = prompt, max_turns, max_length
        self.max_tool_response, self.generation_kwargs = max_tool_reponse, generation_kwargs or {}
        self._runner = ModelRunner.of(language_model(extract_model_from_parallel(model)))
        self._notices = Notices()

    def run(self, queries: list[str], **rewards_kwargs: Any) -> tuple[list[Any], ...]:
        """Return queries, responses, masks and rewards for `PPOTrainer.step`, and the histories."""
        texts = [(self.prompt or "") + query for query in queries]
        histories = [TextHistory(t, self._tensor(self.tokenizer.encode(t))) for t in texts]
        running: list[Any] = [_Task(self, history) for history in histories]
        while running:
            self.tasks_end_check(self.generate([task.history for task in running]))
            running = advance(running, [task.last_turn() for task in running], self.tool_timeout)
        self.compute_reward(histories, **rewards_kwargs)
        splits = [history.split_query_response_tokens() for history in histories]
        return (*map(list, zip(*splits, strict=True)), [h.reward for h in histories], histories)

    def generate(self, histories: list[TextHistory]) -> list[TextHistory]:
        model, running = self._runner.model, [each for each in histories if not each.completed]
        if is_sharded(model):
            raise InputError("TextEnvironment cannot sample under FSDP2 or ZeRO 3. Use ZeRO 2.")
        options = self.generation_kwargs | {"stop_strings": [self.call_token, self.submit_token]}
        params = SamplingParams.parse(options, model, self.tokenizer, None)
        prompts = enumerate(tuple(history.tokens.tolist()) for history in running)
        requests = [params.request(*each, model, None, self._notices) for each in prompts]
        with self._runner.active():
            turns = TransformersSampler(self._runner).sample(requests, params, _ROWS_AT_ONCE)
        for history, turn in zip(running, turns, strict=True):
            text = continuation(self.tokenizer, list(turn.prompt), list(turn.response), False)
            history.append_segment(text, self._tensor(turn.response), system=False)
        return histories

    def step(self, history: TextHistory) -> TextHistory:
        """Run the tool that the last segment calls, unless the episode has ended."""
        if self.tasks_end_check([history])[0].completed:
            return history
        tool, query = self.parse_tool_call(history.last_text_segment)
        if tool is None or query is None:
            return self.respond(history, f"Unknown tool call: {history.last_text_segment}")
        if tool not in self.tools:
            return self.respond(history, f"Unknown tool {tool}.")
        try:
            return self.respond(history, str(self.tools[tool](query)))
        except Exception as error:
            return self.respond(history, f"Tool error: {error}")

    def respond(self, history: TextHistory, result: str) -> TextHistory:
        text = shortened(result, self.max_tool_response) + self.response_token
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        history.append_segment(text, self._tensor(ids))
        return history

    def parse_tool_call(self, text: str) -> tuple[str | None, str | None]:
        start, end = re.escape(self.request_token), re.escape(self.call_token)
        request = re.search(f"{start}(.*?){end}", text, re.DOTALL)
        call = request and re.search(r"<([^>\n]*)>(.*)", request[1], re.DOTALL)
        return (call[1], call[2]) if call else (None, None)

    def compute_reward(self, histories: list[TextHistory], **options: Any) -> list[TextHistory]:
        rewards = self.reward_fn([history.last_text_segment for history in histories], **options)
        for history, reward in zip(histories, rewards, strict=True):
            history.reward = reward
        return histories

    def tasks_end_check(
        self, histories: list[TextHistory], model_turn: bool = True
    ) -> list[TextHistory]:
        for history in histories:
            truncated, ended = self.task_end_check(history, model_turn=model_turn)
            if ended and not history.completed:
                history.complete(truncated)
        return histories

    def task_end_check(self, history: TextHistory, model_turn: bool = True) -> tuple[bool, bool]:
        """Return (truncated, ended): whether the episode is too long, and whether it ends now."""
        if history.completed:
            return False, False
        limits = filter(None, [self.max_length, (context_length(self._runner.model) or 1) - 1])
        if any(len(history.tokens) > limit for limit in limits):
            return True, True
        text = history.last_text_segment
        has_ended = any(
            end and end in text for end in (self.tokenizer.eos_token, self.submit_token)
        )
        has_call = self.request_token in text and self.call_token in text
        return False, has_ended or (model_turn and not has_call)

    def _tensor(self, ids: Any) -> Tensor:
        return torch.tensor(ids, dtype=torch.long, device=self._runner.device)


class _Task(Episode):
    """An episode that calls the environment's public methods, since scripts override them."""

    def __init__(self, environment: TextEnvironment, history: TextHistory) -> None:
        super().__init__(history.tokens.tolist(), environment.max_turns, None)
        self._environment, self.history = environment, history

    def last_turn(self) -> Trajectory:
        return Trajectory(self.ids, tuple(self.history.tokens[len(self.ids) :].tolist()))

    def calls(self) -> list[Call]:
        return [Call(partial(self._environment.step, self.history))]

    def observe(self, results: list[Any]) -> list[int] | None:
        if isinstance(result := results[0], TimeoutError | SystemExit):
            self._environment.respond(self.history, f"Tool error: {result}")
        elif isinstance(result, Exception):
            raise result
        self._environment.tasks_end_check([self.history], model_turn=False)
        return None if self.history.completed else self.history.tokens[len(self.ids) :].tolist()
