"""Sampled responses, as ids for training and as texts for the reward."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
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
    """The new messages of an episode. None for a sample of one turn."""
    environment: Any = None

    @property
    def prompt_ids(self) -> list[int]:
        return list(self.trajectory.prompt)

    @property
    def response_ids(self) -> list[int]:
        return list(self.trajectory.response)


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

    def joined(self, prompt: str, response: str) -> str:
        return prompt + response if self.is_causal else f"{prompt} {response}"

    def with_special_tokens(self, sample: Sample) -> str:
        """Its response, with every token that was sampled before a stop sequence."""
        context = sample.prompt_ids if self.is_causal else []
        text = _continuation(self.tokenizer, context, sample.response_ids, skip_special=False)
        return _before(self.stop_sequences, text)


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
    text = _continuation(tokenizer, context, list(trajectory.response))
    response = _before(stop_sequences, text)
    is_cut = response != text
    finished = trajectory.finish_reason == "stop" or is_cut
    return Sample(source, trajectory, prompt, response, finished, is_cut)


def decoded(tokenizer: Any, ids: list[int], skip_special: bool = True) -> str:
    options = {"skip_special_tokens": skip_special, "clean_up_tokenization_spaces": False}
    return str(tokenizer.decode(ids, **options))


def _continuation(
    tokenizer: Any, context: list[int], ids: list[int], skip_special: bool = True
) -> str:
    """Decoded alone, a response would lose the space that it begins with under some tokenizers."""
    start, whole = (decoded(tokenizer, each, skip_special) for each in (context, context + ids))
    return whole[len(start) :] if whole.startswith(start) else decoded(tokenizer, ids, skip_special)


def _before(stop_sequences: Sequence[str], text: str) -> str:
    return text[: min((text.index(stop) for stop in stop_sequences if stop in text), default=None)]
