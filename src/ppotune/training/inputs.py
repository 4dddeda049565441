"""Checks what the caller gives and converts it. Nothing here changes any state of training."""

import reprlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import compress
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppotune.errors import InputError, Notices
from ppotune.models.model_utils import context_length, decoder_start, vocabulary_size
from ppotune.sampling.params import Request, SamplingParams
from ppotune.training.models import Models
from ppotune.types import Tokens, Trajectory

# Beyond this, the squares in the value loss and in Adam's moments overflow fp32.
_LARGEST_SCORE = 1e12
_LOGPROB_ROUNDING = 1e-3


class InputChecker:
    """It accepts only the token ids and the lengths that all the models do."""

    def __init__(self, models: Models, tokenizer: Any) -> None:
        self._policy, self._tokenizer, self._notices = models.policy.model, tokenizer, Notices()
        readers = [runner.model for runner in models.runners.values()]
        self._vocabulary = min(map(vocabulary_size, readers))
        self._context = min(filter(None, map(context_length, readers)), default=None)
        self._decoder_start = decoder_start(self._policy)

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

    def trajectories(self, queries: Any, responses: Any, masks: Any) -> list[Trajectory]:
        """The rows of a step, with their loss masks, and without a decoder's start token."""
        prompts = self.queries(queries)
        rows = self._token_rows(responses, "responses", len(prompts))
        if masks is None:
            masks = [[True] * len(response) for response in rows]
        else:
            masks = _masks(masks, rows, "response_masks")
        checked = []
        for row, (prompt, response, mask) in enumerate(zip(prompts, rows, masks, strict=True)):
            start = int(response[:1] == (self._decoder_start,))
            self._check_length(row, prompt, response[start:])
            checked.append(Trajectory(prompt, response[start:], tuple(mask[start:])))
        self._check_for_echo(checked)
        return checked

    def _token_rows(self, rows: Any, name: str, count: int | None = None) -> list[Tokens]:
        listed = _as_list(rows, name, count)
        return [self._tokens(row, f"{name}[{i}]") for i, row in enumerate(listed)]

    def _tokens(self, row: Any, name: str) -> Tokens:
        remedy = "Give a 1-D tensor or list of token ids, such as tokenizer(text).input_ids."
        ids = _vector(row, name, remedy)
        if ids.size and ids.dtype.kind not in "iu":
            raise InputError(f"{name} holds {ids.dtype} values, not whole numbers. {remedy}")
        if (outside := ids[(ids < 0) | (ids >= self._vocabulary)]).size:
            raise InputError(
                f"{name} holds the id {outside[0]}, but the model's ids run from 0 to "
                f"{self._vocabulary - 1}. Use the model's own tokenizer, and leave tokens "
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
        is_causal = self._decoder_start is None
        length = len(prompt) + len(response) if is_causal else max(len(prompt), len(response))
        if self._context is not None and length > self._context:
            raise InputError(
                f"Row {row}: a query of {len(prompt)} tokens and a response of {len(response)} do "
                f"not fit the model's context of {self._context}. Shorten one of them."
            )

    def _check_for_echo(self, rows: list[Trajectory]) -> None:
        echoes = [t.response[: len(t.prompt)] == t.prompt for t in rows if t.response]
        # A model repeats a short query by chance now and then, but not every query.
        if echoes and all(echoes) and sum(len(each.prompt) for each in rows) > 1:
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


def checked_scores(scores: Any, name: str, count: int | None = None) -> list[list[float]]:
    """For each row, one finite number or several. `count` is the number of rows, if known."""
    if isinstance(scores, Real) or getattr(scores, "ndim", None) == 0:
        scores = [scores]
    listed = _as_list(scores, name, count)
    return [checked_score(score, f"{name}[{i}]") for i, score in enumerate(listed)]


def checked_score(score: Any, name: str) -> list[float]:
    remedy = f"Give a finite number between -{_LARGEST_SCORE:g} and {_LARGEST_SCORE:g}."
    numbers: list[float] = _array(score, name, remedy).astype(float).reshape(-1).tolist()
    for number in numbers:
        if not abs(number) <= _LARGEST_SCORE:
            raise InputError(f"{name} is {number}. {remedy}")
    return numbers


def _as_list(rows: Any, name: str, count: int | None = None) -> list[Any]:
    is_scalar = getattr(rows, "ndim", None) == 0
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable) or is_scalar:
        raise InputError(
            f"{name} is a {type(rows).__name__}. Give a list with one entry for each row."
        )
    if not (listed := list(rows)):
        raise InputError(f"{name} is empty. Give at least one row.")
    if count not in (None, len(listed)):
        raise InputError(
            f"There are {count} queries, but {name} has {len(listed)} entries. Give one for each "
            "query; with num_return_sequences, repeat the query for each of its responses."
        )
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


def _masks(masks: Any, rows: list[Tokens], name: str) -> list[list[bool]]:
    listed = _as_list(masks, name, len(rows))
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


def checked_groups(ids: Any, rows: list[Trajectory], rank: int) -> list[Hashable]:
    """Group ids are local to each rank. Without ids, equal prompts form a group across ranks."""
    if ids is None:
        return [each.prompt for each in rows]
    given = _as_list(ids, "group_ids", len(rows))
    listed = [name.tolist() if hasattr(name, "tolist") else name for name in given]
    for row, name in enumerate(listed):
        if not isinstance(name, int | str):
            raise InputError(
                f"group_ids[{row}] is {reprlib.repr(name)}. Give a whole number or a text."
            )
    return [("id", rank, name) for name in listed]


def checked_logprobs(given: Any, rows: list[Trajectory]) -> list[Tensor | None]:
    """Each row's `sampling_logprobs`, with NaN at masked tokens, which were not sampled."""
    name = "sampling_logprobs"
    listed = [None] * len(rows) if given is None else _as_list(given, name, len(rows))
    return [
        None if entry is None else _logprobs(entry, f"{name}[{row}]", rows[row].trained)
        for row, entry in enumerate(listed)
    ]


def _logprobs(entry: Any, name: str, mask: Sequence[bool]) -> Tensor:
    remedy = f"Give the log-prob of each of its {len(mask)} generated tokens, or None."
    numbers, flags = _vector(entry, name, remedy), np.array(mask, dtype=bool)
    if len(numbers) != len(mask):
        raise InputError(f"{name} has {len(numbers)} entries. {remedy}")
    trained = numbers[flags]
    if not (is_valid := np.isfinite(trained) & (trained <= _LOGPROB_ROUNDING)).all():
        raise InputError(f"{name} holds {trained[~is_valid][0]}. {remedy}")
    return torch.tensor(np.where(flags, numbers, np.nan), dtype=torch.float32)
