"""Episodes of one turn: a prompt and its response."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ppotune.data.rows import Prompt
from ppotune.data.tokenization import PromptEncoder
from ppotune.envs.chat_format import ChatFormat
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
    chat: ChatFormat
    stop_sequences: Sequence[str]
    is_causal: bool

    def open(self, rows: Sequence[Prompt]) -> list[Completion]:
        return [Completion(row, self.encoder) for row in rows]

    def close(self, episodes: Sequence[Completion]) -> list[Rollout]:
        return list(map(self._rollout, episodes))

    def _rollout(self, episode: Completion) -> Rollout:
        row, turn, stops = episode.row, episode.trajectory(), self.stop_sequences
        rollout = Rollout.decode(
            row, episode.prompt, turn, self.encoder.tokenizer, stops, is_causal=self.is_causal
        )
        if isinstance(row.content, str) or "continue_final_message" in row.template_options:
            return rollout
        if self.chat.has_own_parser:
            chat = replace(self.chat, template_options=row.template_options)
            # The parser may raise anything at what a model writes, which then stays plain text.
            with suppress(Exception):
                return replace(rollout, parsed_response=chat.parse(turn, stops))
        return rollout
