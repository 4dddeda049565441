"""Episodes of one turn: a prompt and its response."""

from collections.abc import Sequence
from dataclasses import dataclass

from ppotune.data.rows import Prompt
from ppotune.data.tokenization import PromptEncoder
from ppotune.envs.episodes import Episode
from ppotune.rollouts import Rollout


class Completion(Episode):
    def __init__(self, row: Prompt, encoder: PromptEncoder) -> None:
        ids, self.prompt = encoder(row)
        super().__init__(ids)
        self.row = row


@dataclass(frozen=True)
class Completions:
    """Opens and closes a batch's completions, as `Dialogues` does for multi-turn episodes."""

    encoder: PromptEncoder
    stop_sequences: Sequence[str]
    is_causal: bool

    def open(self, rows: Sequence[Prompt]) -> list[Completion]:
        return [Completion(row, self.encoder) for row in rows]

    def close(self, episodes: Sequence[Completion]) -> list[Rollout]:
        decoding = self.encoder.tokenizer, self.stop_sequences
        return [
            Rollout.decode(e.row, e.prompt, e.trajectory(), *decoding, is_causal=self.is_causal)
            for e in episodes
        ]
