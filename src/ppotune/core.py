"""Small helpers for training scripts."""

import random

import numpy as np
import torch
from torch import Tensor

from ppotune.algorithm.masked import masked_mean, masked_var, masked_whiten
from ppotune.errors import InputError

__all__ = [
    "LengthSampler",
    "entropy_from_logits",
    "logprobs_from_logits",
    "masked_mean",
    "masked_var",
    "masked_whiten",
    "set_seed",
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
