"""What a reward may need to know beside the rollouts themselves."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ppotune.rollouts import Rollout, before_stop, continuation


@dataclass(frozen=True, kw_only=True)
class RewardContext:
    tokenizer: Any
    columns: Collection[str]
    """The names of all columns that any row of the prompts has."""
    present_columns: Collection[str]
    """Those that this stage's prompts have. `**kwargs` gets no other, so a lookup fails by name."""
    stop_sequences: Sequence[str]
    is_training: bool
    global_step: int
    max_steps: int

    def with_special_tokens(self, rollout: Rollout) -> str:
        """The rollout's response with its special tokens, cut before any stop sequence."""
        ids, start = rollout.response_ids, rollout.last_turn_start
        context = rollout.prompt_ids + ids[:start] if rollout.is_causal else []
        text = continuation(self.tokenizer, context, ids[start:], skip_special=False)
        return before_stop(text, self.stop_sequences)
