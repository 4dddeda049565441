"""Remembers what `PPOTrainer.generate` sampled, so that `step` can look it up by its tokens."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace

from ppotune.types import Tokens, Trajectory

# Enough that an evaluation between `generate` and `step` does not push the batch out.
_MOST_ROWS = 2**14


class GenerationCache:
    """The trajectories since the last step. Only the latest `with_states` keep their states."""

    def __init__(self, with_states: int) -> None:
        self._entries: deque[tuple[int, Trajectory]] = deque(maxlen=max(_MOST_ROWS, with_states))
        self._with_states, self._calls, self._is_spent = with_states, 0, False

    def remember(self, trajectories: Sequence[Trajectory]) -> None:
        if self._is_spent:
            self._entries.clear()
        self._calls, self._is_spent = self._calls + 1, False
        self._entries.extend((self._calls, each) for each in trajectories)
        end = len(self._entries) - self._with_states
        self._strip(range(max(end - len(trajectories), 0), end))

    def note_training(self) -> None:
        """Drop the cached states. The entries stay until `remember`, for their temperatures."""
        self._strip(range(max(len(self._entries) - self._with_states, 0), len(self._entries)))
        self._is_spent = True

    def recall(
        self, pairs: Sequence[tuple[Tokens, Tokens]], temperature: float | None, version: int
    ) -> list[Trajectory]:
        """A trajectory for each prompt and response, with whatever is still valid at `version`.

        A truncated response is found too, and an extended one keeps its temperature. Any other gets
        `temperature`, else the last one used for its prompt, else the last one used, else 1.
        """
        by_prompt: dict[Tokens, list[tuple[int, Trajectory]]] = {}
        for call, each in reversed(self._entries):
            by_prompt.setdefault(each.prompt, []).append((call, each))
        found = [
            [(call, t) for call, t in by_prompt.get(prompt, []) if t.response[: len(own)] == own]
            for prompt, own in pairs
        ]
        # If several calls sampled the same response, prefer the call that matches the most rows.
        votes = Counter(call for matches in found for call in {call for call, _ in matches})
        latest = self._entries[-1][1].temperature if self._entries else 1.0
        return [
            _cut(max(matches, key=lambda match: votes[match[0]])[1], len(response), version)
            if matches
            else _unknown(
                prompt, response, [t for _, t in by_prompt.get(prompt, [])], temperature, latest
            )
            for (prompt, response), matches in zip(pairs, found, strict=True)
        ]

    def _strip(self, places: range) -> None:
        for place in places:
            call, each = self._entries[place]
            self._entries[place] = call, each.without_states()


def _cut(known: Trajectory, length: int, version: int) -> Trajectory:
    response = known.response[:length]
    if known.policy_version != version or known.logprobs is None:
        return Trajectory(
            known.prompt, response, temperature=known.temperature, biases=known.biases
        )
    return replace(
        known,
        response=response,
        logprobs=known.logprobs[:length],
        values=None if known.values is None else known.values[:length],
    )


def _unknown(
    prompt: Tokens,
    response: Tokens,
    same_prompt: list[Trajectory],
    given: float | None,
    latest: float,
) -> Trajectory:
    # Scripts add an end marker, or put one in the last token's place.
    stems = ((each, each.response[:-1] or each.response) for each in same_prompt)
    like = next((each for each, stem in stems if response[: len(stem)] == stem), None)
    if like is None and given is None and same_prompt:
        like = same_prompt[0]
    if like is None:
        return Trajectory(prompt, response, temperature=given or latest)
    return Trajectory(prompt, response, temperature=like.temperature, biases=like.biases)
