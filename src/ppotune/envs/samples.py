"""Sampled replies, as ids for training and as texts for the reward."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ppotune.data.encoding import EncodedPrompt
from ppotune.data.rows import Prompt
from ppotune.errors import InputError

OFFERED = ("samples", "prompts", "outputs", "output_ids", "tokenizer")


@dataclass(frozen=True)
class Sample:
    source: Prompt
    prompt_ids: list[int]
    output_ids: list[int]
    """As they were drawn. Training uses these, never the text encoded again."""
    prompt: str
    output: str
    """Without special tokens, and cut before any stop sequence."""
    finished: bool
    """Whether it ended by itself, and not at the length limit."""


@dataclass(frozen=True)
class Batch:
    samples: Sequence[Sample]
    columns: Collection[str]
    tokenizer: Any
    is_training: bool
    joint: str = ""
    """What stands between a prompt and its output when they are joined."""

    def arguments(self) -> dict[str, Any]:
        """All that a reward or metric function may ask for, by keyword."""
        ending = (self.tokenizer.eos_token or "") if self.is_training else ""
        outputs = [sample.output + ending * sample.finished for sample in self.samples]
        prompts = [sample.prompt for sample in self.samples]
        columns = {
            c: [sample.source.columns.get(c) for sample in self.samples] for c in self.columns
        }
        return columns | {
            "samples": [self.joint.join(pair) for pair in zip(prompts, outputs, strict=True)],
            "prompts": prompts,
            "outputs": outputs,
            "output_ids": [list(sample.output_ids) for sample in self.samples],
            "tokenizer": self.tokenizer,
        }

    def call(self, function: Callable[..., Any]) -> Any:
        """Call it with the arguments that its signature takes."""
        parameters = inspect.signature(function).parameters
        offered = self.arguments()
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            offered = {name: value for name, value in offered.items() if name in parameters}
        return function(**offered)


def check_signature(function: Callable[..., Any], name: str, columns: Collection[str]) -> None:
    """Raise, before any model is loaded, if the function could not be called."""
    if clash := set(columns) & set(OFFERED):
        raise InputError(
            f"The prompts have a column {clash.pop()}, a name that {name} is given too. Rename it."
        )
    offered = [*OFFERED, *sorted(map(str, columns))]
    for p in inspect.signature(function).parameters.values():
        is_required = p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        if is_required and (p.name not in offered or p.kind is p.POSITIONAL_ONLY):
            raise InputError(
                f"{name} needs an argument {p.name}, but is called by keyword with any of: "
                f"{', '.join(offered)}. Rename the argument, or add such a column to the prompts."
            )


def decoded_sample(
    source: Prompt,
    query: EncodedPrompt,
    output_ids: list[int],
    tokenizer: Any,
    stop_sequences: Sequence[str],
    *,
    ended: bool,
    is_causal: bool,
) -> Sample:
    def decode(ids: list[int]) -> str:
        return str(
            tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    prompt, whole = decode(query.ids), decode(query.ids + output_ids)
    # Decoded alone, an output would lose the space that it begins with under some tokenizers.
    continues = is_causal and whole.startswith(prompt)
    output = whole[len(prompt) :] if continues else decode(output_ids)
    end = min((output.index(stop) for stop in stop_sequences if stop in output), default=None)
    return Sample(source, query.ids, output_ids, query.text, output[:end], ended or end is not None)
