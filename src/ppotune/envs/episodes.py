"""Episodes as token ids: sampled turns, with observations between them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from ppotune.types import Tokens, Trajectory
from ppotune.user_code.concurrency import Call, call_all


class Episode:
    """An episode of one turn. A subclass adds turns by overriding `calls` and `observe`."""

    def __init__(
        self, prompt: Sequence[int], max_turns: int = 1, max_tokens: int | None = None
    ) -> None:
        self.ids: Tokens = tuple(prompt)
        """All token ids so far, which are the prompt of the next turn."""
        self.turns: list[Trajectory] = []
        self.max_turns, self._max_tokens = max_turns, max_tokens
        self.met_limit = False

    def calls(self) -> list[Call]:
        """The calls of tools or of the environment that the latest turn triggers."""
        return []

    def observe(self, results: list[Any]) -> Sequence[int] | None:
        """The ids that follow the latest turn, given what its calls gave. None ends the episode."""
        return None

    def room(self, wanted: int) -> int:
        """How many of the `wanted` tokens still fit into the episode."""
        return wanted if self._max_tokens is None else min(wanted, self._max_tokens - len(self.ids))

    def trajectory(self) -> Trajectory:
        first, last = self.turns[0], self.turns[-1]
        finish_reason = "length" if self.met_limit else last.finish_reason
        if last is first:
            return replace(first, finish_reason=finish_reason)
        response = (last.prompt + last.response)[len(first.prompt) :]
        mask = torch.zeros(len(response), dtype=torch.bool)
        logprobs = torch.full(mask.shape, torch.nan)
        for turn, end in zip(self.turns, self.turn_ends(), strict=True):
            sampled = slice(end - len(turn.response), end)
            # The chat template may have replaced a turn's stop token, which then does not train.
            mask[sampled] = torch.tensor(response[sampled]) == torch.tensor(turn.response)
            logprobs[sampled] = torch.nan if turn.logprobs is None else turn.logprobs
        logprobs[~mask] = torch.nan
        is_one_policy = all(turn.policy_version == first.policy_version for turn in self.turns)
        return replace(
            first.without_states(),
            response=response,
            loss_mask=tuple(mask.tolist()),
            logprobs=None if logprobs.isnan().all() else logprobs,
            finish_reason=finish_reason,
            policy_version=first.policy_version if is_one_policy else None,
        )

    def turn_ends(self) -> list[int]:
        """The length of the whole response after each turn."""
        start = len(self.turns[0].prompt)
        return [len(turn.prompt) + len(turn.response) - start for turn in self.turns]


def advance(
    episodes: Sequence[Episode], turns: Sequence[Trajectory], timeout: float
) -> list[Episode]:
    """Add a turn to each episode and make all their calls together. Gives the unfinished ones."""
    for episode, turn in zip(episodes, turns, strict=True):
        episode.turns.append(turn)
        episode.ids += turn.response
    calls = [episode.calls() for episode in episodes]
    results = iter(call_all([call for own in calls for call in own], timeout))
    running = []
    for episode, own in zip(episodes, calls, strict=True):
        if (observation := episode.observe(list(islice(results, len(own))))) is None:
            continue
        episode.ids += tuple(observation)
        episode.met_limit = len(episode.turns) >= episode.max_turns or episode.room(1) < 1
        if not episode.met_limit:
            running.append(episode)
    return running


def shortened(text: str, most: int) -> str:
    """An observation, cut to `most` characters."""
    return text if len(text) <= most else (text[: max(most - 3, 0)] + "...")[:most]
