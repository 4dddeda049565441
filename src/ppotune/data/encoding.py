"""From prompts to token ids."""

from dataclasses import dataclass, field
from typing import Any

from ppotune.data.rows import Prompt
from ppotune.errors import InputError, warn


@dataclass
class PromptEncoder:
    tokenizer: Any
    max_tokens: int | None
    truncation_side: str
    add_special_tokens: bool = True
    _cut: set[int] = field(default_factory=set)

    def __call__(self, prompt: Prompt) -> list[int]:
        is_text = isinstance(prompt.content, str)
        text = prompt.content if is_text else self._rendered(prompt)
        # A chat template writes its own special tokens.
        encoded = self.tokenizer(
            text,
            add_special_tokens=is_text and self.add_special_tokens,
            return_special_tokens_mask=True,
            verbose=False,
        )
        ids: list[int] = encoded["input_ids"]
        excess = len(ids) - (self.max_tokens or len(ids))
        if excess <= 0:
            return ids
        self._cut.add(hash(text))
        # The tokens that the tokenizer added, such as BOS, stay.
        own = [i for i, added in enumerate(encoded["special_tokens_mask"]) if not added]
        dropped = set(own[:excess] if self.truncation_side == "left" else own[-excess:])
        return [token for i, token in enumerate(ids) if i not in dropped]

    def _rendered(self, prompt: Prompt) -> str:
        if not self.tokenizer.chat_template:
            raise InputError(
                "The prompts are chat messages, but the tokenizer has no chat template. Use a "
                "chat model, or give the prompts as text."
            )
        options = {"tokenize": False, "add_generation_prompt": True}
        return str(self.tokenizer.apply_chat_template(prompt.content, **options))

    def report_cuts(self) -> None:
        if self._cut:
            warn(
                f"{len(self._cut)} of the prompts that were drawn had over {self.max_tokens} "
                f"tokens and were cut on the {self.truncation_side}. See max_prompt_tokens and "
                "truncation_side."
            )
