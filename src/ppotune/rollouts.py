"""Sampled responses, as ids for training and as texts for the reward."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from ppotune.data.rows import Prompt
from ppotune.types import Trajectory


@dataclass(frozen=True)
class Sample:
    source: Prompt
    trajectory: Trajectory
    """The ids as they were drawn. Training uses these, never the text encoded again."""
    prompt: str
    response: str
    """Without special tokens, and cut before any stop sequence."""
    finished: bool
    """Whether it ended by itself, and not at the length limit."""
    met_stop_sequence: bool
    messages: list[dict[str, Any]] | None = None
    """What an episode added to the chat. `response` is then the text of its last turn."""
    environment: Any = None
    """An episode's own instance. It stays on the rank that played the episode."""
    environment_scores: Sequence[float] = ()
    """The environment's reward at each token of the response."""
    last_turn_start: int = 0
    tool_errors: int = 0

    @property
    def prompt_ids(self) -> list[int]:
        return list(self.trajectory.prompt)

    @property
    def response_ids(self) -> list[int]:
        return list(self.trajectory.response)

    def for_other_ranks(self) -> "Sample":
        """They have the row already, and an environment may not be picklable."""
        trajectory = self.trajectory.without_states()
        return replace(self, source=Prompt("", {}), trajectory=trajectory, environment=None)


@dataclass(frozen=True)
class Batch:
    samples: Sequence[Sample]
    columns: Collection[str]
    tokenizer: Any
    is_training: bool
    is_causal: bool
    stop_sequences: Sequence[str]
    position: int = 0
    length: int = 0
    """How far the run is, and how far it will go."""

    @property
    def mean_trained_tokens(self) -> float:
        return fmean(sum(sample.trajectory.trained) for sample in self.samples)

    def joined(self, prompt: str, response: str) -> str:
        return prompt + response if self.is_causal else f"{prompt} {response}"

    def with_special_tokens(self, sample: Sample) -> str:
        """Its response, with every token that was sampled before a stop sequence."""
        ids, start = sample.response_ids, sample.last_turn_start
        context = sample.prompt_ids + ids[:start] if self.is_causal else []
        text = continuation(self.tokenizer, context, ids[start:], skip_special=False)
        return _before(self.stop_sequences, text)

    def episode_metrics(self) -> dict[str, float]:
        """Means over the episodes, if the samples are such."""
        if self.samples[0].messages is None:
            return {}
        said = [message for sample in self.samples for message in sample.messages or ()]
        totals = {
            "episode/turns": sum(message["role"] == "assistant" for message in said),
            "episode/tool_calls": sum(len(message.get("tool_calls") or ()) for message in said),
            "episode/tool_errors": sum(sample.tool_errors for sample in self.samples),
        }
        return {name: total / len(self.samples) for name, total in totals.items()}


def decoded_sample(
    source: Prompt,
    prompt: str,
    trajectory: Trajectory,
    tokenizer: Any,
    stop_sequences: Sequence[str],
    *,
    is_causal: bool,
) -> Sample:
    context = list(trajectory.prompt) if is_causal else []
    text = continuation(tokenizer, context, list(trajectory.response))
    response = _before(stop_sequences, text)
    is_cut = response != text
    finished = trajectory.finish_reason == "stop" or is_cut
    return Sample(source, trajectory, prompt, response, finished, is_cut)


def decoded(tokenizer: Any, ids: list[int], skip_special: bool = True) -> str:
    options = {"skip_special_tokens": skip_special, "clean_up_tokenization_spaces": False}
    return str(tokenizer.decode(ids, **options))


def continuation(
    tokenizer: Any, context: list[int], ids: list[int], skip_special: bool = True
) -> str:
    """Decoded alone, a response would lose the space that it begins with under some tokenizers."""
    start, whole = (decoded(tokenizer, each, skip_special) for each in (context, context + ids))
    return whole[len(start) :] if whole.startswith(start) else decoded(tokenizer, ids, skip_special)


def _before(stop_sequences: Sequence[str], text: str) -> str:
    return text[: min((text.index(stop) for stop in stop_sequences if stop in text), default=None)]
