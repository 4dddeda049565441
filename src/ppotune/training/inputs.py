"""Checks what the caller gives and converts it. Nothing here changes any state of training."""

import reprlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppotune.errors import InputError, Notices
from ppotune.models.model_utils import LanguageModel, context_length, decoder_start, vocabulary_size
from ppotune.sampling.params import Request, SamplingParams
from ppotune.training.models import Models
from ppotune.types import Tokens, Trajectory

# Beyond this, the squares in the value loss and in Adam's moments overflow fp32.
_LARGEST_SCORE = 1e12
_LOGPROB_ROUNDING = 1e-3


@dataclass(frozen=True)
class StepInputs:
    """The arguments of `step`, as they came."""

    queries: Any
    responses: Any
    scores: Any
    response_masks: Any
    group_ids: Any
    sampling_logprobs: Any


@dataclass(frozen=True)
class Limits:
    """The token ids and the lengths that all the models accept."""

    vocabulary: int
    context: int | None
    decoder_start: int | None

    @classmethod
    def of(cls, *models: LanguageModel) -> "Limits":
        contexts = [length for model in models if (length := context_length(model))]
        vocabulary = min(map(vocabulary_size, models))
        return cls(vocabulary, min(contexts, default=None), decoder_start(models[0]))


class InputChecker:
    def __init__(self, models: Models, tokenizer: Any) -> None:
        self._policy, self._tokenizer, self._notices = models.policy.model, tokenizer, Notices()
        self._limits = Limits.of(*(runner.model for runner in models.runners.values()))

    def sampling_params(self, given: dict[str, Any], temperature: float | None) -> SamplingParams:
        """`temperature` applies unless `given` has one."""
        params = SamplingParams.parse(given, self._policy, self._tokenizer, temperature)
        if params.do_sample and (names := [key for key in params.overruled if key not in given]):
            self._notices.warn(
                "overruled",
                f"The model's generation_config sets {', '.join(names)}, which generate does not "
                "apply: PPO needs the policy's full distribution. To use them, pass them.",
            )
        return params

    def requests(
        self,
        prompts: Sequence[Tokens],
        params: SamplingParams,
        length_sampler: Callable[[], int] | None = None,
    ) -> list[Request]:
        return [
            params.request(row, prompt, self._policy, length_sampler, self._notices)
            for row, prompt in enumerate(prompts)
        ]

    def queries(self, queries: Any, name: str = "queries", masks: Any = None) -> list[Tokens]:
        """With attention `masks`, padding is taken off."""
        checked = self._token_rows(queries, name)
        if masks is not None:
            selected = _masks(masks, checked, "attention_mask")
            checked = [tuple(compress(*pair)) for pair in zip(checked, selected, strict=True)]
        for row, query in enumerate(checked):
            if not query:
                raise InputError(
                    f"{name}[{row}] is empty. The model needs a token to continue from: give the "
                    "tokenizer's BOS or EOS token."
                )
            if masks is None and self._looks_padded(query):
                self._notices.warn(
                    "padding",
                    f"{name}[{row}] seems to be padded, and the model will read the padding as "
                    "text. Tokenize without padding and pass a list of rows.",
                )
        return checked

    def batch(
        self,
        given: StepInputs,
        recall: Callable[[list[tuple[Tokens, Tokens]]], list[Trajectory]],
        temperature: float | None,
        rank: int,
    ) -> tuple[list[Trajectory], list[list[float]], list[Hashable]]:
        """Trajectories, scores and groups. `recall` adds what sampling knows of the rows."""
        prompts = self.queries(given.queries)
        responses = self._token_rows(given.responses, "responses")
        numbers = checked_scores(given.scores, "scores")
        _require_count("responses", responses, len(prompts))
        _require_count("scores", numbers, len(prompts))
        if given.response_masks is None:
            masks = [[True] * len(response) for response in responses]
        else:
            masks = _masks(given.response_masks, responses, "response_masks")
        for row, (prompt, response) in enumerate(zip(prompts, responses, strict=True)):
            if response and response[0] == self._limits.decoder_start:
                responses[row], masks[row] = response[1:], masks[row][1:]
            self._check_length(row, prompt, responses[row])
        self._check_for_echo(prompts, responses)
        groups = _groups(given.group_ids, prompts, rank)
        foreign = _sampling_logprobs(given.sampling_logprobs, masks)
        trajectories = []
        known = recall(list(zip(prompts, responses, strict=True)))
        for each, mask, logprobs in zip(known, masks, foreign, strict=True):
            if logprobs is not None:
                # A row with given log-probs was sampled elsewhere, even if its tokens are cached.
                own = temperature or each.temperature
                each = Trajectory(each.prompt, each.response, None, logprobs, own)
            trajectories.append(replace(each, loss_mask=tuple(mask)))
        return trajectories, numbers, groups

    def _token_rows(self, rows: Any, name: str) -> list[Tokens]:
        return [self._tokens(row, f"{name}[{i}]") for i, row in enumerate(_as_list(rows, name))]

    def _tokens(self, row: Any, name: str) -> Tokens:
        remedy = "Give a 1-D tensor or list of token ids, such as tokenizer(text).input_ids."
        ids = _vector(row, name, remedy)
        if ids.size and ids.dtype.kind not in "iu":
            raise InputError(f"{name} holds {ids.dtype} values, not whole numbers. {remedy}")
        if (outside := ids[(ids < 0) | (ids >= self._limits.vocabulary)]).size:
            raise InputError(
                f"{name} holds the id {outside[0]}, but the model's ids run from 0 to "
                f"{self._limits.vocabulary - 1}. Use the model's own tokenizer, and leave tokens "
                "out of training with response_masks."
            )
        return tuple(ids.tolist())

    def _looks_padded(self, query: Tokens) -> bool:
        pad, *specials = (
            getattr(self._tokenizer, f"{kind}_token_id", None) for kind in ("pad", "eos", "bos")
        )
        # If the pad token is also BOS or EOS, a single one is no sign of padding.
        run = (pad,) * (2 if pad in specials else 1)
        return len(query) > len(run) and run in (query[: len(run)], query[-len(run) :])

    def _check_length(self, row: int, prompt: Tokens, response: Tokens) -> None:
        is_causal = self._limits.decoder_start is None
        length = len(prompt) + len(response) if is_causal else max(len(prompt), len(response))
        if self._limits.context is not None and length > self._limits.context:
            raise InputError(
                f"Row {row}: a query of {len(prompt)} tokens and a response of {len(response)} do "
                f"not fit the model's context of {self._limits.context}. Shorten one of them."
            )

    def _check_for_echo(self, prompts: list[Tokens], responses: list[Tokens]) -> None:
        echoes = [a[: len(p)] == p for p, a in zip(prompts, responses, strict=True) if a]
        # A model repeats a short query by chance now and then, but not every query.
        if echoes and all(echoes) and sum(map(len, prompts)) > 1:
            self._notices.warn(
                "echo",
                "Every response begins with its whole query, so the query is trained on as if "
                "the model had written it. Pass return_prompt=False to generate.",
            )


def is_single_row(queries: Any) -> bool:
    """Whether `queries` is one row of ids, of shape (L,) or (1, L), and no list of rows."""
    if isinstance(queries, Tensor | np.ndarray):
        return queries.ndim == 1 or (queries.ndim == 2 and len(queries) == 1)
    return isinstance(queries, Sequence) and bool(queries) and isinstance(queries[0], Integral)


def checked_scores(scores: Any, name: str) -> list[list[float]]:
    """For each row, one finite number or several."""
    if isinstance(scores, Real) or getattr(scores, "ndim", None) == 0:
        scores = [scores]
    return [checked_score(score, f"{name}[{i}]") for i, score in enumerate(_as_list(scores, name))]


def checked_score(score: Any, name: str) -> list[float]:
    remedy = f"Give a finite number between -{_LARGEST_SCORE:g} and {_LARGEST_SCORE:g}."
    numbers: list[float] = _array(score, name, remedy).astype(float).reshape(-1).tolist()
    for number in numbers:
        if not abs(number) <= _LARGEST_SCORE:
            raise InputError(f"{name} is {number}. {remedy}")
    return numbers


def _as_list(rows: Any, name: str) -> list[Any]:
    is_scalar = getattr(rows, "ndim", None) == 0
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable) or is_scalar:
        raise InputError(
            f"{name} is a {type(rows).__name__}. Give a list with one entry for each row."
        )
    if not (listed := list(rows)):
        raise InputError(f"{name} is empty. Give at least one row.")
    return listed


def _array(value: Any, name: str, remedy: str) -> np.ndarray[Any, Any]:
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        value = (value.double() if value.is_floating_point() else value).numpy()
    if isinstance(value, list | tuple):
        value = [item.tolist() if isinstance(item, Tensor) else item for item in value]
    try:
        array = np.asarray(value)
    except ValueError as ragged:
        raise InputError(f"{name} holds lists of unequal lengths. {remedy}") from ragged
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} is {reprlib.repr(value)}, not numbers. {remedy}")
    return array


def _vector(value: Any, name: str, remedy: str) -> np.ndarray[Any, Any]:
    array = _array(value, name, remedy)
    # squeeze() leaves a one-token row without any axis.
    if array.ndim == 0 and not isinstance(value, Tensor):
        raise InputError(f"{name} is a single number, not a row. {remedy}")
    if array.ndim > 2 or (array.ndim == 2 and len(array) != 1):
        raise InputError(f"{name} has the shape {array.shape}. {remedy}")
    return array.reshape(-1)


def _require_count(name: str, rows: Sequence[Any], count: int) -> None:
    if len(rows) != count:
        raise InputError(
            f"There are {count} queries, but {name} has {len(rows)} entries. Give one for each "
            "query; with num_return_sequences, repeat the query for each of its responses."
        )


def _masks(masks: Any, rows: list[Tokens], name: str) -> list[list[bool]]:
    listed = _as_list(masks, name)
    _require_count(name, listed, len(rows))
    checked = []
    for row, (mask, tokens) in enumerate(zip(listed, rows, strict=True)):
        remedy = f"Give a 0 or a 1 for each of the row's {len(tokens)} tokens."
        flags = _vector(mask, f"{name}[{row}]", remedy)
        if len(flags) != len(tokens):
            raise InputError(f"{name}[{row}] has {len(flags)} entries. {remedy}")
        if not np.isin(flags, (0, 1)).all():
            raise InputError(f"{name}[{row}] holds other values than 0 and 1. {remedy}")
        checked.append(flags.astype(bool).tolist())
    return checked


def _groups(ids: Any, prompts: list[Tokens], rank: int) -> list[Hashable]:
    """Group ids are local to each rank. Without ids, equal prompts form a group across ranks."""
    if ids is None:
        return list(prompts)
    listed = [x.tolist() if hasattr(x, "tolist") else x for x in _as_list(ids, "group_ids")]
    _require_count("group_ids", listed, len(prompts))
    for row, name in enumerate(listed):
        if not isinstance(name, int | str):
            raise InputError(
                f"group_ids[{row}] is {reprlib.repr(name)}. Give a whole number or a text."
            )
    return [("id", rank, name) for name in listed]


def _sampling_logprobs(given: Any, masks: list[list[bool]]) -> list[Tensor | None]:
    """Each row's checked log-probs, with NaN at masked tokens, which were not sampled."""
    listed = [None] * len(masks) if given is None else _as_list(given, "sampling_logprobs")
    _require_count("sampling_logprobs", listed, len(masks))

    def checked(name: str, entry: Any, mask: list[bool]) -> Tensor:
        remedy = f"Give the log-prob of each of its {len(mask)} generated tokens, or None."
        numbers, flags = _vector(entry, name, remedy), np.array(mask, dtype=bool)
        if len(numbers) != len(mask):
            raise InputError(f"{name} has {len(numbers)} entries. {remedy}")
        trained = numbers[flags]
        if not (is_valid := np.isfinite(trained) & (trained <= _LOGPROB_ROUNDING)).all():
            raise InputError(f"{name} holds {trained[~is_valid][0]}. {remedy}")
        return torch.tensor(np.where(flags, numbers, np.nan), dtype=torch.float32)

    return [
        None if entry is None else checked(f"sampling_logprobs[{row}]", entry, mask)
        for row, (entry, mask) in enumerate(zip(listed, masks, strict=True))
    ]
