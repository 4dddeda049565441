"""PPO's clipped losses, token by token, so that any split of a batch sums to the same total."""

from typing import NamedTuple

import torch
from torch import Tensor


class ClippedLoss(NamedTuple):
    loss: Tensor
    clipped: Tensor
    """Where the clipped term was the larger, so that no gradient flows."""


def _pessimistic(free: Tensor, clipped: Tensor) -> ClippedLoss:
    return ClippedLoss(torch.maximum(free, clipped), clipped > free)


def policy_loss(ratio: Tensor, advantages: Tensor, below: float, above: float) -> ClippedLoss:
    bounded = ratio.clamp(1 - below, 1 + above)
    return _pessimistic(-advantages * ratio, -advantages * bounded)


def value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float
) -> ClippedLoss:
    bounded = values.clamp(old_values - cliprange, old_values + cliprange)
    return _pessimistic((values - returns).square() / 2, (bounded - returns).square() / 2)


def token_weights(mask: Tensor, *, by_sequence: bool) -> Tensor:
    """Each trained token's share of the mean loss of these rows."""
    if by_sequence:
        return mask / (mask.sum(1, keepdim=True).clamp(min=1) * len(mask))
    return mask / mask.sum()
