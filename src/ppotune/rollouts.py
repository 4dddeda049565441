"""`Rollout`: the one record that goes from the sampler, through the rewards, to the log."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from ppotune.data.rows import Prompt
from ppotune.types import Tokens, Trajectory

TokenScores = np.ndarray[Any, Any]
"""A score for each token of a response."""


class Score(NamedTuple):
    """All rewards' results for one response."""

    by_token: TokenScores | None
    """The rewards' weighted sum. None if every reward gave None."""
    by_reward: Mapping[str, float]
    """Each reward's own total, before weighting. NaN where it does not apply."""
    extras: Mapping[str, Any]
    """From `log_extra`."""
    metrics: Mapping[str, list[float]]
    """From `log_metric`. The first response of each call holds those of the whole call."""


_UNSCORED = Score(None, {}, {}, {})


@dataclass(frozen=True)
class Rollout:
    """A row of the prompts, with one response or one whole episode."""

    row: Prompt
    """With whatever an environment's `reset` has added to the prompt."""
    trajectory: Trajectory
    """The token ids as they were sampled. Training uses these, and never tokenises the text."""
    prompt: str
    response: str
    """Without special tokens, and cut before any stop sequence."""
    finished: bool
    """Whether the response ended by itself, and not at the length limit."""
    met_stop_sequence: bool
    is_causal: bool = True
    """Whether the response continues the prompt. An encoder-decoder's is a text of its own."""
    score: Score = _UNSCORED
    parsed_response: dict[str, Any] | None = None
    """The response as a message, with its reasoning apart, if the tokenizer can parse it."""

    messages: list[dict[str, Any]] | None = None
    """What an episode added to the chat. `response` is then the text of its last turn."""
    environment: Any = None
    """An episode's own instance. It stays on the rank that played the episode."""
    environment_scores: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """The environment's reward at each token of the response, under the name of its class."""
    earlier_turns: Sequence[Tokens] = ()
    """The ids that were sampled in each turn before the last."""
    last_turn_start: int = 0
    tool_errors: int = 0

    @classmethod
    def decode(
        cls,
        row: Prompt,
        prompt: str,
        trajectory: Trajectory,
        tokenizer: Any,
        stop_sequences: Sequence[str],
        *,
        is_causal: bool,
    ) -> "Rollout":
        context = list(trajectory.prompt) if is_causal else []
        text = continuation(tokenizer, context, list(trajectory.response))
        response = before_stop(text, stop_sequences)
        is_cut = response != text
        finished = trajectory.finish_reason == "stop" or is_cut
        return cls(row, trajectory, prompt, response, finished, is_cut, is_causal)

    @property
    def prompt_ids(self) -> list[int]:
        return list(self.trajectory.prompt)

    @property
    def response_ids(self) -> list[int]:
        return list(self.trajectory.response)

    @property
    def turns(self) -> list[list[int]]:
        return [*map(list, self.earlier_turns), self.response_ids[self.last_turn_start :]]

    @property
    def reward(self) -> float:
        """The total, or NaN if no reward applies."""
        return math.nan if self.score.by_token is None else float(self.score.by_token.sum())

    @property
    def new_messages(self) -> list[dict[str, Any]]:
        """What the response or the episode adds to a chat."""
        plain = {"role": "assistant", "content": self.response}
        return self.messages or [self.parsed_response or plain]

    @property
    def trained_tokens(self) -> int:
        return sum(self.trajectory.trained)

    def joined(self, prompt: str, response: str) -> str:
        return prompt + response if self.is_causal else f"{prompt} {response}"

    def untrained(self) -> "Rollout":
        """A copy with every token masked out. The engine then leaves it out of its group too."""
        nothing = (False,) * len(self.trajectory.response)
        return replace(self, trajectory=replace(self.trajectory, loss_mask=nothing))

    def for_other_ranks(self) -> "Rollout":
        """A copy to send. Other ranks have the row, and an environment may not be picklable."""
        trajectory = self.trajectory.without_states()
        return replace(
            self, row=Prompt(self.row.content, {}), trajectory=trajectory, environment=None
        )

    def of_row(self, row: Prompt) -> "Rollout":
        """A copy with the row's columns and options, which `for_other_ranks` leaves out."""
        return replace(self, row=replace(row, content=self.row.content))


def mean_trained_tokens(rollouts: Sequence[Rollout]) -> float:
    return fmean(each.trained_tokens for each in rollouts)


def scores_by_reward(rollouts: Sequence[Rollout]) -> dict[str, list[float]]:
    names = rollouts[0].score.by_reward
    return {name: [each.score.by_reward[name] for each in rollouts] for name in names}


def decoded(tokenizer: Any, ids: list[int], skip_special: bool = True) -> str:
    options = {"skip_special_tokens": skip_special, "clean_up_tokenization_spaces": False}
    return str(tokenizer.decode(ids, **options))


def continuation(
    tokenizer: Any, context: list[int], ids: list[int], skip_special: bool = True
) -> str:
    """Decode `ids` after `context`. Decoded alone, they may lose a leading space."""
    start, whole = (decoded(tokenizer, each, skip_special) for each in (context, context + ids))
    return whole[len(start) :] if whole.startswith(start) else decoded(tokenizer, ids, skip_special)


def before_stop(text: str, stop_sequences: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stop_sequences if stop in text), default=None)]
