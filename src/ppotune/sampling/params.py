"""Sampling requests and parameters, parsed from transformers' generation options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ppotune.errors import InputError, Notices
from ppotune.models.generation_config import token_ids
from ppotune.models.model_utils import LanguageModel, context_length, decoder_start, vocabulary_size
from ppotune.types import Tokens, Trajectory
from ppotune.validation import Count, Fraction, Positive, Whole, check_value

UNSAMPLED = "do_sample unset"
_DEFAULT_NEW_TOKENS = 20
_LENGTHS = ("max_new_tokens", "max_length", "min_new_tokens", "min_length")
# Only these come from the checkpoint's generation config. Others would silently bias sampling.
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
_NEUTRAL: dict[str, Any] = GenerationConfig._get_default_generation_params() | {"top_k": 0}  # noqa: SLF001
_NOT_BIASING = ("stopping_criteria", "max_time", "streamer")


@dataclass(frozen=True)
class Request:
    """A prompt to continue."""

    prompt: Tokens
    min_new_tokens: int
    max_new_tokens: int
    seed: int = 0

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.max_new_tokens

    def copy(self, number: int) -> "Request":
        return replace(self, seed=self.seed + number)


@dataclass(frozen=True)
class StopStrings:
    """Texts that end a response, at the token that completes one of them."""

    strings: tuple[str, ...]
    tokenizer: Any

    def end(self, response: Sequence[int]) -> bool:
        # A token is at least one byte, so this tail is long enough. Special tokens are decoded too.
        tail = response[-max(len(string.encode()) for string in self.strings) - 1 :]
        text = self.tokenizer.decode(tail, clean_up_tokenization_spaces=False)
        return any(string in text for string in self.strings)

    def first_end(self, response: Sequence[int], checked: int) -> int | None:
        """The shortest length above `checked` at which a stop string is complete, if any."""
        lengths = range(checked + 1, len(response) + 1)
        return next((length for length in lengths if self.end(response[:length])), None)


@dataclass(frozen=True)
class SamplingParams:
    """What all requests of one call have in common."""

    do_sample: bool | None
    """None if neither the caller nor the checkpoint set it. Decoding is then greedy."""
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    stop_ids: tuple[int, ...] = ()
    stop_strings: StopStrings | None = None
    n: int = 1
    lengths: dict[str, int] = field(default_factory=dict)
    """Whichever of max_new_tokens, max_length, min_new_tokens and min_length were given."""
    hf_kwargs: dict[str, Any] = field(default_factory=dict)
    """Options that only transformers' `generate` implements."""
    overruled: dict[str, Any] = field(default_factory=dict)
    """Neutral values that override the checkpoint's generation config in `generate`."""
    batch_size: int | None = None
    """The most prompts to decode at once."""
    will_continue: bool = False
    """Whether a later call may extend these rows, so that their KV cache is worth keeping."""

    @classmethod
    def parse(
        cls, given: dict[str, Any], model: LanguageModel, tokenizer: Any, temperature: float | None
    ) -> "SamplingParams":
        """Keyword options override a `generation_config`, which overrides the checkpoint's."""
        given = _merged(given)
        batch_size = given.pop("batch_size", None)
        check_value("batch_size", batch_size, Count | None)
        stored = _settings_of(model.generation_config)
        stop_ids = _stop_ids(given, stored, tokenizer, vocabulary_size(model))
        inherited = {key: stored[key] for key in _FROM_CHECKPOINT if key in stored}
        if "max_length" in given:
            inherited.pop("max_new_tokens", None)
        given = inherited | given
        do_sample = given.pop("do_sample", None)
        shaping = _shaping(given, bool(do_sample), temperature)
        n = given.pop("num_return_sequences", 1)
        check_value("num_return_sequences", n, Count)
        lengths = {key: _length(key, given.pop(key)) for key in _LENGTHS if key in given}
        strings = _stop_strings(given.pop("stop_strings", ()), given.pop("tokenizer", tokenizer))
        hf_kwargs = _effective(given)
        if extra := [key for key in _EXTRA_OUTPUTS if key in hf_kwargs]:
            raise InputError(
                f"PPOTrainer.generate returns tokens alone, so it cannot honour {extra[0]}. "
                "Leave it out, or call trainer.model.generate."
            )
        if n > 1 and not do_sample and "num_beams" not in hf_kwargs:
            raise InputError("num_return_sequences above 1 needs do_sample=True or num_beams.")
        preferences = {k: v for k, v in _effective(stored).items() if k not in _FROM_CHECKPOINT}
        overruled = {key: _NEUTRAL.get(key) for key in preferences}
        return cls(
            do_sample, *shaping, stop_ids, strings, n, lengths, hf_kwargs, overruled, batch_size
        )

    @property
    def searches_beams(self) -> bool:
        return bool((self.hf_kwargs.get("num_beams") or 1) > 1)

    @property
    def biases(self) -> tuple[str, ...]:
        """The options that make responses follow another distribution than the policy's."""
        names = [key for key in self.hf_kwargs if key not in _NOT_BIASING]
        names += ["top_k"] * (self.top_k > 0) + ["top_p"] * (self.top_p < 1)
        names += ["min_p"] * (self.min_p > 0)
        names += [k for k, v in self.lengths.items() if k.startswith("min") and v and self.stop_ids]
        greedy = UNSAMPLED if self.do_sample is None else "do_sample=False"
        return tuple(names) if self.do_sample else (greedy, *names)

    def has_ended(self, response: Sequence[int]) -> bool:
        """Whether the last token is a stop token, or completes a stop string."""
        strings = self.stop_strings
        return response[-1] in self.stop_ids or (strings is not None and strings.end(response))

    def cut(self, tokens: list[int]) -> list[int]:
        """The tokens as far as the first stop token, or the end of the first stop string."""
        stops = (length for length, token in enumerate(tokens, 1) if token in self.stop_ids)
        tokens = tokens[: next(stops, None)]
        return tokens[: self.stop_strings.first_end(tokens, 0)] if self.stop_strings else tokens

    def trajectory(
        self, request: Request, response: list[int], logprobs: Tensor | None, **states: Any
    ) -> Trajectory:
        if logprobs is not None and logprobs.isnan().any():
            raise InputError(
                "The model gives NaN logits, so nothing can be sampled. Check its weights. If it "
                "computes in fp16, as on a T4, load it with dtype=float32."
            )
        return Trajectory(
            request.prompt,
            tuple(response),
            logprobs=None if logprobs is None else logprobs.clone(),
            temperature=self.temperature,
            finish_reason="stop" if self.has_ended(response) else "length",
            biases=self.biases,
            **states,
        )

    def request(
        self,
        row: int,
        prompt: Tokens,
        model: LanguageModel,
        length_sampler: Callable[[], int] | None,
        notices: Notices,
    ) -> Request:
        """The request for one prompt. `max_length` includes that prompt's tokens, not padding."""
        lead = len(prompt) if decoder_start(model) is None else 1
        if length_sampler is not None:
            most = length_sampler()
            check_value("The length that length_sampler drew", most, Count)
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
        seed = int(torch.randint(2**62, ())) if self.do_sample else 0
        return Request(prompt, max(least, 0), int(most), seed)


def _merged(given: dict[str, Any]) -> dict[str, Any]:
    given = dict(given)
    config = given.pop("generation_config", None)
    merged = (_settings_of(config) if config is not None else {}) | given
    # None unsets an option, but eos_token_id=None means "never stop" (not in a config's to_dict()).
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
) -> tuple[float, int, float, float]:
    """Pop temperature, top_k, top_p and min_p from the options. Greedy decoding ignores them."""
    temperature = given.pop("temperature", default_temperature or 1.0)
    top_k, top_p = _whole(given.pop("top_k", 0)), given.pop("top_p", 1.0)
    min_p = given.pop("min_p", 0.0)
    if not do_sample:
        return default_temperature or 1.0, 0, 1.0, 0.0
    check_value("temperature", temperature, Positive)
    check_value("top_k", top_k, Whole)
    check_value("top_p", top_p, Fraction)
    check_value("min_p", min_p, Fraction)
    return float(temperature), int(top_k), float(top_p), float(min_p)


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _length(name: str, value: Any) -> int:
    value = _whole(value)
    if name.startswith("min") and value == -1:
        return 0
    check_value(name, value, Whole if name.startswith("min") else Count)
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
    """The stop tokens, less ids outside the vocabulary, which scripts use to mean "never stop"."""
    ids = token_ids(given.get("eos_token_id", stored.get("eos_token_id")))
    if "eos_token_id" not in given and min(ids, default=0) >= 0:
        ids += token_ids(getattr(tokenizer, "eos_token_id", None))
    return tuple(sorted({token for token in ids if 0 <= token < vocabulary}))
