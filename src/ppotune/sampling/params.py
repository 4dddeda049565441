"""Turns transformers' generation options into one checked request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig

from ppotune.errors import InputError, Notices
from ppotune.models.anatomy import LanguageModel, context_length, decoder_start, vocabulary_size
from ppotune.rules import COUNT, FRACTION, POSITIVE, WHOLE
from ppotune.types import Tokens

UNSAMPLED = "do_sample unset"
_DEFAULT_NEW_TOKENS = 20
_LENGTHS = ("max_new_tokens", "max_length", "min_new_tokens", "min_length")
# A checkpoint's other preferences would narrow the distribution behind the caller's back.
_FROM_CHECKPOINT = ("do_sample", *_LENGTHS)
_WITHOUT_EFFECT_HERE = (
    "bos_token_id",
    "decoder_start_token_id",
    "eos_token_id",
    "pad_token_id",
    "use_cache",
    "synced_gpus",
    "transformers_version",
    "_from_model_config",
    "_commit_hash",
)
_EXTRA_OUTPUTS = (
    "return_dict_in_generate",
    "output_scores",
    "output_logits",
    "output_attentions",
    "output_hidden_states",
)
_NEUTRAL: dict[str, Any] = GenerationConfig._get_default_generation_params() | {"top_k": 0}
_NOT_BIASING = ("stopping_criteria", "max_time", "streamer")


@dataclass(frozen=True)
class Job:
    """One response to draw."""

    prompt: Tokens
    min_new_tokens: int
    max_new_tokens: int


@dataclass(frozen=True)
class StopStrings:
    """Texts that end a response, at the token that completes one of them."""

    strings: tuple[str, ...]
    tokenizer: Any

    def end(self, response: Sequence[int]) -> bool:
        # Special tokens stay in, and no token is shorter than a byte.
        tail = response[-max(len(string.encode()) for string in self.strings) - 1 :]
        text = self.tokenizer.decode(tail, clean_up_tokenization_spaces=False)
        return any(string in text for string in self.strings)


@dataclass(frozen=True)
class SamplingOptions:
    do_sample: bool | None
    """None where nobody chose, which decodes greedily."""
    temperature: float
    top_k: int
    top_p: float
    stop_ids: tuple[int, ...]
    stop_strings: StopStrings | None
    copies: int
    lengths: dict[str, int]
    """Those of transformers' four length limits that were given."""
    foreign: dict[str, Any]
    """Options that only transformers' `generate` implements."""
    overruled: dict[str, Any]
    """Neutral values for the checkpoint's own preferences."""

    @classmethod
    def parse(
        cls, given: dict[str, Any], model: LanguageModel, tokenizer: Any, temperature: float | None
    ) -> "SamplingOptions":
        """Read keyword options, over any `generation_config` among them, over the checkpoint's."""
        given = _merged(given)
        stored = _settings_of(model.generation_config)
        stop_ids = _stop_ids(given, stored, tokenizer, vocabulary_size(model))
        inherited = {key: stored[key] for key in _FROM_CHECKPOINT if key in stored}
        if "max_length" in given:
            inherited.pop("max_new_tokens", None)
        given = inherited | given
        do_sample = given.pop("do_sample", None)
        shaping = _shaping(given, bool(do_sample), temperature)
        copies = given.pop("num_return_sequences", 1)
        COUNT.enforce("num_return_sequences", copies)
        lengths = {key: _length(key, given.pop(key)) for key in _LENGTHS if key in given}
        strings = _stop_strings(given.pop("stop_strings", ()), given.pop("tokenizer", tokenizer))
        foreign = _effective(given)
        if extra := [key for key in _EXTRA_OUTPUTS if key in foreign]:
            raise InputError(
                f"PPOTrainer.generate returns tokens alone, so it cannot honour {extra[0]}. "
                "Leave it out, or call trainer.model.generate."
            )
        if copies > 1 and not do_sample and "num_beams" not in foreign:
            raise InputError("num_return_sequences above 1 needs do_sample=True or num_beams.")
        preferences = {k: v for k, v in _effective(stored).items() if k not in _FROM_CHECKPOINT}
        overruled = {key: _NEUTRAL.get(key) for key in preferences}
        return cls(do_sample, *shaping, stop_ids, strings, copies, lengths, foreign, overruled)

    @property
    def biases(self) -> tuple[str, ...]:
        """The options that make responses follow another distribution than the policy's."""
        names = [key for key in self.foreign if key not in _NOT_BIASING]
        names += ["top_k"] * (self.top_k > 0) + ["top_p"] * (self.top_p < 1)
        names += [k for k, v in self.lengths.items() if k.startswith("min") and v and self.stop_ids]
        greedy = UNSAMPLED if self.do_sample is None else "do_sample=False"
        return tuple(names) if self.do_sample else (greedy, *names)

    def has_ended(self, response: Sequence[int]) -> bool:
        """Whether its last token is a stop token, or completes a stop string."""
        strings = self.stop_strings
        return response[-1] in self.stop_ids or (strings is not None and strings.end(response))

    def cut(self, tokens: Tokens) -> Tokens:
        ends = (length for length in range(1, len(tokens)) if self.has_ended(tokens[:length]))
        return tokens[: next(ends, None)]

    def job(
        self,
        row: int,
        prompt: Tokens,
        model: LanguageModel,
        length_sampler: Callable[[], int] | None,
        notices: Notices,
    ) -> Job:
        """The limits for one prompt. `max_length` counts that prompt's own tokens."""
        lead = len(prompt) if decoder_start(model) is None else 1
        if length_sampler is not None:
            most = length_sampler()
            COUNT.enforce("The length that length_sampler drew", most)
        elif "max_new_tokens" in self.lengths:
            most = self.lengths["max_new_tokens"]
        else:
            most = self.lengths.get("max_length", lead + _DEFAULT_NEW_TOKENS) - lead
        if most < 1:
            raise InputError(
                f"Row {row}: the query has {lead} tokens, which leaves no room under "
                f"max_length={self.lengths['max_length']}. Use max_new_tokens instead."
            )
        limit = context_length(model)
        if limit is not None and lead + most > limit:
            if lead >= limit:
                raise InputError(
                    f"Row {row}: the query has {lead} tokens and fills the model's context of "
                    f"{limit}. Shorten it."
                )
            notices.warn(
                "context",
                f"Row {row}: the response may have only {limit - lead} tokens, not {most}, since "
                f"the model's context ends at {limit}. Shorten the queries.",
            )
            most = limit - lead
        least = self.lengths.get("min_new_tokens", self.lengths.get("min_length", 0) - lead)
        return Job(prompt, max(least, 0), int(most))


def _merged(given: dict[str, Any]) -> dict[str, Any]:
    given = dict(given)
    config = given.pop("generation_config", None)
    merged = (_settings_of(config) if config is not None else {}) | given
    # None unsets an option, except that no stop token is a choice.
    never_stop = "eos_token_id" in given and "transformers_version" not in given
    unset: dict[str, Any] = {"eos_token_id": []} if never_stop else {}
    return unset | {key: value for key, value in merged.items() if value is not None}


def _settings_of(config: GenerationConfig) -> dict[str, Any]:
    return {k: v for k, v in vars(config).items() if v is not None and not k.startswith("_")}


def _effective(options: dict[str, Any]) -> dict[str, Any]:
    def is_neutral(key: str, value: Any) -> bool:
        if key in _NEUTRAL:
            return bool(value == _NEUTRAL[key])
        known = key in vars(GenerationConfig()) or key in ("logits_processor", "stopping_criteria")
        return known and isinstance(value, int | float | list | dict) and not value

    return {
        key: value
        for key, value in options.items()
        if key not in _WITHOUT_EFFECT_HERE and not is_neutral(key, value)
    }


def _shaping(
    given: dict[str, Any], do_sample: bool, default_temperature: float | None
) -> tuple[float, int, float]:
    """Take temperature, top_k and top_p out of the options. None of them moves a greedy choice."""
    temperature = given.pop("temperature", default_temperature or 1.0)
    top_k, top_p = _whole(given.pop("top_k", 0)), given.pop("top_p", 1.0)
    if not do_sample:
        return default_temperature or 1.0, 0, 1.0
    POSITIVE.enforce("temperature", temperature)
    WHOLE.enforce("top_k", top_k)
    FRACTION.enforce("top_p", top_p)
    return float(temperature), int(top_k), float(top_p)


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _length(name: str, value: Any) -> int:
    value = _whole(value)
    if name.startswith("min") and value == -1:
        return 0
    (WHOLE if name.startswith("min") else COUNT).enforce(name, value)
    return int(value)


def _stop_strings(given: str | Sequence[str], tokenizer: Any) -> StopStrings | None:
    strings = (given,) if isinstance(given, str) else tuple(given)
    if not all(isinstance(string, str) and string for string in strings):
        raise InputError(f"Stop strings must be texts that are not empty, but are {given!r}.")
    if strings and tokenizer is None:
        raise InputError("stop_strings needs a tokenizer. Give one to the trainer.")
    return StopStrings(strings, tokenizer) if strings else None


def _stop_ids(
    given: dict[str, Any], stored: dict[str, Any], tokenizer: Any, vocabulary: int
) -> tuple[int, ...]:
    """An id outside the vocabulary can never be drawn, which is how scripts say "never stop"."""

    def as_list(ids: Any) -> list[int]:
        return [] if ids is None else torch.as_tensor(ids, dtype=torch.long).flatten().tolist()

    ids = as_list(given.get("eos_token_id", stored.get("eos_token_id")))
    if "eos_token_id" not in given and min(ids, default=0) >= 0:
        ids += as_list(getattr(tokenizer, "eos_token_id", None))
    return tuple(sorted({token for token in ids if 0 <= token < vocabulary}))
