"""Small helpers for training scripts."""

import gc
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppotune.algorithm.masked import masked_mean, masked_var, masked_whiten
from ppotune.errors import InputError

__all__ = [
    "LengthSampler",
    "PPODecorators",
    "clip_by_value",
    "convert_to_scalar",
    "entropy_from_logits",
    "flatten_dict",
    "logprobs_from_logits",
    "masked_mean",
    "masked_var",
    "masked_whiten",
    "respond_to_batch",
    "set_seed",
    "stack_dicts",
    "stats_to_np",
    "whiten",
]


def set_seed(seed: int) -> None:
    """Seed Python, NumPy and torch on every device."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class LengthSampler:
    """Each call draws a length from `min_value` up to, but not including, `max_value`."""

    def __init__(self, min_value: int, max_value: int) -> None:
        if max_value <= min_value:
            raise InputError(
                f"LengthSampler({min_value}, {max_value}) has no length to draw: the upper bound "
                f"is excluded. For a fixed length, use LengthSampler({min_value}, {min_value + 1})."
            )
        self.values = range(min_value, max_value)

    def __call__(self) -> int:
        return int(np.random.randint(self.values.start, self.values.stop))


def logprobs_from_logits(logits: Tensor, labels: Tensor | None, gather: bool = True) -> Tensor:
    """The log-prob of each label under (..., vocabulary) logits; without `gather`, all of them."""
    logprobs = logits.float().log_softmax(-1)
    if not gather or labels is None:
        return logprobs
    return logprobs.gather(-1, labels[..., None]).squeeze(-1)


def entropy_from_logits(logits: Tensor) -> Tensor:
    """The entropy of each distribution in (..., vocabulary) logits."""
    logprobs = logits.float().log_softmax(-1).clamp(min=torch.finfo(torch.float32).min)
    return -(logprobs.exp() * logprobs).sum(-1)


def whiten(values: Tensor, shift_mean: bool = True) -> Tensor:
    """Give all entries unit variance, and mean 0 unless `shift_mean` is off."""
    return masked_whiten(values, torch.ones_like(values), shift_mean)


def clip_by_value(x: Tensor, tensor_min: Any, tensor_max: Any) -> Tensor:
    """Clamp between bounds that are numbers or tensors."""
    return x.clamp(min=tensor_min).clamp(max=tensor_max)


def flatten_dict(nested: Mapping[str, Any], sep: str = "/") -> dict[str, Any]:
    """`{"a": {"b": 1}}` becomes `{"a/b": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}{sep}{name}": leaf for name, leaf in flatten_dict(value, sep).items()}
        else:
            flat[key] = value
    return flat


def stack_dicts(stats_dicts: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """For each key, one row from each dict. Shorter rows are filled up with -1."""
    columns = {key: [each[key].flatten() for each in stats_dicts] for key in stats_dicts[0]}
    return {key: nn.utils.rnn.pad_sequence(rows, True, -1) for key, rows in columns.items()}


def stats_to_np(stats_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Tensors become NumPy arrays, and single numbers plain ones."""

    def convert(value: Any) -> Any:
        if isinstance(value, Tensor):
            value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        return value.item() if getattr(value, "ndim", None) == 0 else value

    return {key: convert(value) for key, value in stats_dict.items()}


def convert_to_scalar(stats: Mapping[str, Any]) -> dict[str, Any]:
    """Tensors and arrays that hold one number become that number."""
    single = {k for k, v in stats.items() if getattr(v, "shape", None) in ((), (1,))}
    return {key: value.item() if key in single else value for key, value in stats.items()}


@torch.no_grad()
def respond_to_batch(
    model: Any, queries: Tensor, txt_len: int = 20, top_k: int = 0, top_p: float = 1.0
) -> Tensor:
    """Sample exactly `txt_len` tokens after each row of (rows, tokens) queries."""
    output: Tensor = model.generate(
        input_ids=queries,
        attention_mask=torch.ones_like(queries),
        max_new_tokens=txt_len,
        do_sample=True,
        temperature=1.0,
        repetition_penalty=1.0,
        top_k=int(top_k),
        top_p=top_p,
        eos_token_id=None,
    )
    return output[:, -txt_len:]


class PPODecorators:
    """TRL's decorators, for the methods of a `PPOTrainer` subclass."""

    optimize_device_cache = False

    @classmethod
    @contextmanager
    def empty_device_cache(cls) -> Iterator[None]:
        """Hand cached device memory back afterwards, if the latest trainer's config asks for it."""
        yield
        if cls.optimize_device_cache:
            release_device_memory()

    empty_cuda_cache = empty_device_cache


def release_device_memory() -> None:
    gc.collect()
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()
